"""The whole epoch as one jitted scan, with its state donated."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.cases import DECAY, EPS
from bench.epochs import Epoch
from bench.harness import Variants


def create_variants(case: Epoch, dtype: str) -> Variants:
    x, labels = jax.device_put(case.create_data(dtype))
    return [
        create_variant(case, x, labels, generator) for generator in ("threefry2x32", "unsafe_rbg")
    ]


def create_variant(
    case: Epoch, x: jax.Array, labels: jax.Array, generator: str
) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    hidden = case.sizes[1:-1]
    parameters = {
        "w": [rng.normal(0, (2 / n) ** 0.5, (n, m)) for n, m in pairwise(case.sizes)],
        "gamma": [np.ones(units) for units in hidden],
        "beta": [np.zeros(units) for units in case.sizes[1:]],  # the last is the output's bias
    }
    running = [(np.zeros(units), np.ones(units)) for units in hidden]
    zeros = jax.tree.map(np.zeros_like, parameters)
    state = jax.tree.map(lambda a: jnp.array(a, x.dtype), (parameters, zeros, zeros, running, 0))

    @partial(jax.jit, donate_argnums=0)
    def scan(state: Any, x: jax.Array, labels: jax.Array, batches: jax.Array, key: Any) -> Any:
        def scan_step(state: Any, batch: Any) -> Any:
            return run_step(case, state, x[batch[0]], labels[batch[0]], batch[1])

        return jax.lax.scan(scan_step, state, (batches, jax.random.split(key, len(batches))))

    def run_epoch() -> object:
        nonlocal state
        # A scan needs batches of one size, so the last few rows are left out.
        order = rng.permutation(case.rows)[: case.rows - case.rows % case.batch]
        key = jax.random.key(rng.integers(2**31), impl=generator)
        state, losses = scan(state, x, labels, order.reshape(-1, case.batch), key)
        return float(np.mean(np.asarray(losses)))

    return run_epoch


def run_step(case: Epoch, state: Any, x: jax.Array, labels: jax.Array, key: Any) -> Any:
    parameters, first, second, running, count = state
    hidden = case.sizes[1:-1]
    # One draw for all layers, of 16 bits an element.
    words = jax.random.bits(key, (len(x), -(-sum(hidden) // 2)), jnp.uint32)
    bits = jax.lax.bitcast_convert_type(words, jnp.uint16).reshape(len(x), -1)
    masks = jnp.split(bits >= round(case.dropout * 2**16), np.cumsum(hidden), axis=1)

    def compute_loss(parameters: Any) -> Any:
        h, batch = x, []
        for layer in range(len(hidden)):
            h = h @ parameters["w"][layer]
            mean, var = h.mean(0), h.var(0)
            h = (h - mean) * (parameters["gamma"][layer] * jax.lax.rsqrt(var + EPS))
            h = jax.nn.relu(h + parameters["beta"][layer])
            h = jnp.where(masks[layer], h / (1 - case.dropout), 0)
            batch.append((mean, var))
        log_probs = jax.nn.log_softmax(h @ parameters["w"][-1] + parameters["beta"][-1])
        return -jnp.take_along_axis(log_probs, labels[:, None], 1).mean(), batch

    (value, batch), grads = jax.value_and_grad(compute_loss, has_aux=True)(parameters)
    count += 1
    rate = 1e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
    parameters = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), parameters, first, second
    )
    running = jax.tree.map(lambda old, new: DECAY * old + (1 - DECAY) * new, running, batch)
    return (parameters, first, second, running, count), value
