"""The survey's workloads that no other benchmark has. Layers run forward and backward."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.cases import DECAY, DROP_PROB, EPS, KEEP_SCALE, Array
from bench.harness import Variants
from bench.libraries import DROP_THRESHOLD

INPUTS = {  # the kernel of bench.cases whose inputs each takes
    "linear": "linear",
    "dropout": "batch_norm",
    "batch_norm_inference": "batch_norm",
    "batch_norm_relu_dropout": "batch_norm",
    "softmax": "cross_entropy",
}


def with_fastnn(family: str, inputs: list[Array]) -> Variants:
    import fastnn

    x, dy = inputs[0], inputs[-1]

    def linear(w: Array, b: Array) -> object:
        y, cache = fastnn.linear(x, w, b)
        return y, fastnn.linear_backward(dy, cache)

    def dropout(*_: Array) -> object:
        y, cache = fastnn.dropout(x, drop_prob=DROP_PROB, seed=1)
        return y, fastnn.dropout_backward(dy, cache)

    def batch_norm_inference(gamma: Array, beta: Array, mean: Array, var: Array) -> object:
        return fastnn.batch_norm(x, gamma, beta, running_mean=mean, running_var=var, training=False)

    def batch_norm_relu_dropout(gamma: Array, beta: Array, mean: Array, var: Array) -> object:
        y, cache = fastnn.batch_norm_relu_dropout(
            x, gamma, beta, drop_prob=DROP_PROB, seed=1, running_mean=mean, running_var=var
        )
        return y, fastnn.batch_norm_relu_dropout_backward(dy, cache)

    def softmax() -> object:
        return fastnn.softmax(x)

    return bind_parameters(locals().get(family), inputs)


def with_numpy(family: str, inputs: list[Array]) -> Variants:
    x, dy, generator = inputs[0], inputs[-1], np.random.SFC64(0)

    def linear(w: Array, b: Array) -> object:
        y = x @ w
        y += b
        return y, dy @ w.T, x.T @ dy, dy.sum(0)

    def dropout(*_: Array) -> object:
        bits = generator.random_raw(-(-x.size // 4)).view(np.uint16)[: x.size]
        kept = bits.reshape(x.shape, order="A" if x.flags.c_contiguous else "F") >= DROP_THRESHOLD
        factors = kept * x.dtype.type(KEEP_SCALE)
        return x * factors, np.multiply(factors, dy, out=factors)

    def batch_norm_inference(gamma: Array, beta: Array, mean: Array, var: Array) -> object:
        channel_scale = gamma / np.sqrt(var + EPS)
        y = x * channel_scale
        y += beta - mean * channel_scale
        return y

    def softmax() -> object:
        exponentials = x - x.max(1, keepdims=True)
        np.exp(exponentials, out=exponentials)
        exponentials *= (1 / np.einsum("nc->n", exponentials))[:, None]
        return exponentials

    return bind_parameters(locals().get(family), inputs)


def with_torch(family: str, inputs: list[Array]) -> Variants:
    import torch

    from bench.libraries.with_torch import aten, to_tensors

    normalize: Any = torch.native_batch_norm
    tensors = to_tensors(*inputs)
    x, dy = tensors[0], tensors[-1]

    def linear(w: Any, b: Any) -> object:
        return torch.addmm(b, x, w), dy @ w.T, x.T @ dy, dy.sum(0)

    def dropout(*_: Any) -> object:
        y, kept = torch.native_dropout(x, DROP_PROB, True)
        return y, aten.native_dropout_backward.default(dy, kept, KEEP_SCALE)

    def batch_norm_inference(*channels: Any) -> object:
        return normalize(x, *channels, False, 0.0, EPS)

    def batch_norm_relu_dropout(gamma: Any, beta: Any, *running: Any) -> object:
        z, *saved = normalize(x, gamma, beta, *running, True, 1 - DECAY, EPS)
        y = torch.dropout_(z.relu_(), DROP_PROB, True)
        dz = aten.threshold_backward.default(dy, y, 0).mul_(KEEP_SCALE)
        return y, aten.native_batch_norm_backward.default(
            dz, x, gamma, *running, *saved, True, EPS, [True] * 3
        )

    def softmax() -> object:
        return x.softmax(1)

    return bind_parameters(locals().get(family), tensors)


def with_jax(family: str, inputs: list[Array]) -> Variants:
    import jax

    from bench.libraries.with_jax import jit_variant

    def linear(x: Any, w: Any, b: Any, dy: Any) -> Any:
        return x @ w + b, dy @ w.T, x.T @ dy, dy.sum(0)

    def batch_norm_inference(x: Any, gamma: Any, beta: Any, mean: Any, var: Any, _: Any) -> Any:
        return [(x - mean) * (gamma * jax.lax.rsqrt(var + EPS)) + beta]

    def softmax(x: Any, _: Any) -> Any:
        return [jax.nn.softmax(x)]

    step = locals().get(family)
    return [jit_variant(step, *inputs)] if step else []


def bind_parameters(variant: Callable[..., object] | None, inputs: list[Any]) -> Variants:
    """Binds `variant` to the inputs between x and dy."""
    parameters = inputs[1:-1]
    return [lambda: variant(*parameters)] if variant else []
