"""The workloads in JAX: forward and backward in one jit, on arrays already on the device."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp

from bench.cases import DECAY, EPS, KEEP_SCALE, Array
from bench.libraries import DROP_THRESHOLD, KernelVariant, expand_channels, get_reduction_axes

Step = Callable[..., Sequence[jax.Array]]

# Asynchronous dispatch only adds latency to a call whose result is awaited.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def jit_variant(step: Step, *inputs: Any) -> KernelVariant:
    compiled, on_device = jax.jit(step), jax.device_put(inputs)

    @wraps(step)
    def variant() -> Sequence[jax.Array]:
        outputs = compiled(*on_device)
        outputs[0].block_until_ready()  # one computation: its outputs are ready together
        return outputs

    return variant


def linear(*inputs: Array) -> list[KernelVariant]:
    def step(generator: str, seed: jax.Array, *arrays: jax.Array) -> Sequence[jax.Array]:
        x, w, b, dy = arrays
        key = jax.random.wrap_key_data(seed, impl=generator)
        words = jax.random.bits(key, (-(-dy.size // 2),), jnp.uint32)
        bits = jax.lax.bitcast_convert_type(words, jnp.uint16).ravel()[: dy.size]
        kept = bits.reshape(dy.shape) >= DROP_THRESHOLD
        y = jnp.where(kept, jnp.maximum(x @ w + b, 0) * KEEP_SCALE, 0)
        dz = jnp.where(y > 0, dy * KEEP_SCALE, 0)
        return y, dz @ w.T, x.T @ dz, dz.sum(0)

    def create_variant(generator: str) -> KernelVariant:
        seed = jax.random.key_data(jax.random.key(0, impl=generator))
        variant = jit_variant(partial(step, generator), seed, *inputs)
        variant.__name__ = generator
        return variant

    return [create_variant("threefry2x32"), create_variant("unsafe_rbg")]


def batch_norm(*inputs: Array) -> list[KernelVariant]:
    ndim, count = inputs[0].ndim, inputs[0].size // len(inputs[1])
    axes, expand = get_reduction_axes(ndim), partial(expand_channels, ndim=ndim)

    def forward(x: jax.Array, gamma: jax.Array, beta: jax.Array) -> tuple[jax.Array, Any]:
        mean = x.mean(axes)
        centered = x - expand(mean)
        var = jnp.square(centered).mean(axes)
        return centered * expand(gamma * jax.lax.rsqrt(var + EPS)) + expand(beta), (mean, var)

    def update_running(
        running: Sequence[jax.Array], mean: jax.Array, var: jax.Array
    ) -> list[jax.Array]:
        batch = mean, var * (count / (count - 1))
        return [DECAY * old + (1 - DECAY) * new for old, new in zip(running, batch, strict=True)]

    def autodiff(*arrays: jax.Array) -> Sequence[jax.Array]:
        x, gamma, beta, *running, dy = arrays
        y, backward, batch = jax.vjp(forward, x, gamma, beta, has_aux=True)
        return y, *backward(dy), *update_running(running, *batch)

    def manual(*arrays: jax.Array) -> Sequence[jax.Array]:
        x, gamma, beta, *running, dy = arrays
        y, (mean, var) = forward(x, gamma, beta)
        inverse_std, centered = jax.lax.rsqrt(var + EPS), x - expand(mean)
        dgamma, dbeta = (dy * centered).sum(axes) * inverse_std, dy.sum(axes)
        dx = dy - expand(dbeta / count) - centered * expand(dgamma * inverse_std / count)
        return (
            y,
            dx * expand(gamma * inverse_std),
            dgamma,
            dbeta,
            *update_running(running, mean, var),
        )

    return [jit_variant(autodiff, *inputs), jit_variant(manual, *inputs)]


def gather_labels(values: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, labels[:, None], 1, mode="promise_in_bounds")


def is_label(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return labels[:, None] == jnp.arange(scores.shape[1])


def cross_entropy(*inputs: Array) -> list[KernelVariant]:
    @jax.value_and_grad
    def autodiff(scores: jax.Array, labels: jax.Array) -> jax.Array:
        return -gather_labels(jax.nn.log_softmax(scores), labels).mean()

    def manual(scores: jax.Array, labels: jax.Array) -> Sequence[jax.Array]:
        row_max = scores.max(1, keepdims=True)
        exponentials = jnp.exp(scores - row_max)
        row_sums = exponentials.sum(1, keepdims=True)
        loss = (jnp.log(row_sums) + row_max - gather_labels(scores, labels)).mean()
        return loss, (exponentials * (1 / row_sums) - is_label(scores, labels)) / len(labels)

    return [jit_variant(autodiff, *inputs), jit_variant(manual, *inputs)]


def hinge(*inputs: Array) -> list[KernelVariant]:
    def compute_margins(scores: jax.Array, labels: jax.Array) -> jax.Array:
        terms = jax.nn.relu(scores - (gather_labels(scores, labels) - 1))
        return jnp.where(is_label(scores, labels), 0, terms)

    @jax.value_and_grad
    def autodiff(scores: jax.Array, labels: jax.Array) -> jax.Array:
        return compute_margins(scores, labels).sum(1).mean()

    def manual(scores: jax.Array, labels: jax.Array) -> Sequence[jax.Array]:
        terms = compute_margins(scores, labels)
        slopes = (terms > 0).astype(scores.dtype) / len(labels)
        grad = jnp.where(is_label(scores, labels), -slopes.sum(1, keepdims=True), slopes)
        return terms.sum(1).mean(), grad

    return [jit_variant(autodiff, *inputs), jit_variant(manual, *inputs)]
