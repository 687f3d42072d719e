"""Layer norm, activations, embedding and the fused losses, forward plus backward."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Shape, ShapeSampler, Variants, format_shape, run_benchmark
from bench.harness.processes import Configuration

ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "leaky_relu", "elu", "selu", "softplus", "mish")
LOSS_CHUNK_ROWS = 256


class Case(NamedTuple):
    """`shape` is (rows, features), (rows, n_in, n_out), or (indices, table rows, width)."""

    group: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.group} {format_shape(self.shape)}"

    def create_inputs(self, dtype: str) -> tuple[list[Any], Any]:
        """Returns the differentiable inputs, and the others: dy, the labels, or (indices, dy)."""
        generator = np.random.default_rng(0)

        def draw_normal(*shape: int) -> Any:
            return generator.standard_normal(shape, np.dtype(dtype))

        rows, width = self.shape[0], self.shape[-1]
        if self.group == "embedding":
            indices = generator.integers(self.shape[1], size=rows)
            return [draw_normal(*self.shape[1:])], (indices, draw_normal(rows, width))
        inputs = [draw_normal(*self.shape[:2])]
        if self.group.startswith("linear"):
            inputs += [draw_normal(*self.shape[1:]) / self.shape[1] ** 0.5, draw_normal(width)]
        elif self.group.endswith("norm"):
            inputs += list(draw_normal(1 + (self.group == "layer_norm"), width))
        if self.group == "linear_cross_entropy":
            return inputs, generator.integers(width, size=rows)
        return inputs, draw_normal(rows, width)


def draw_cases(sampler: ShapeSampler) -> list[Case]:
    ranges = {
        "layer_norm": ((32, 32), (8192, 2048), None),
        "rms_norm": ((32, 32), (8192, 2048), 3),
        "linear_gelu": ((32, 32, 32), (2048, 1024, 1024), None),
        "linear_cross_entropy": ((256, 64, 2000), (3000, 400, 40000), 4),
        "embedding": ((256, 100, 8), (50000, 100000, 256), 4),
        **dict.fromkeys(ACTIVATIONS, ((32, 32), (4096, 2048), 2)),
    }
    return [
        Case(group, shape)
        for group, (low, high, count) in ranges.items()
        for shape in sampler.draw_shapes(low, high, group, count)
    ]


def with_fastnn(case: Case, dtype: str) -> Variants:
    import fastnn

    inputs, other = case.create_inputs(dtype)
    if case.group == "linear_cross_entropy":
        return [partial(fastnn.linear_cross_entropy, *inputs, other)]
    if case.group == "linear_gelu":
        return [lambda: fastnn.linear_backward(other, fastnn.linear(*inputs, activation="gelu")[1])]
    if case.group == "embedding":
        inputs, other = [other[0], *inputs], other[1]
    forward, backward = getattr(fastnn, case.group), getattr(fastnn, f"{case.group}_backward")

    def variant() -> tuple[Any, Any]:
        y, cache = forward(*inputs)
        return y, backward(other, cache)

    return [variant]


def with_torch(case: Case, dtype: str) -> Variants:
    """Through autograd, and where PyTorch has one backward operator, without autograd too."""
    import torch
    from torch.nn import functional

    arrays, other = case.create_inputs(dtype)
    if case.group.startswith("linear"):
        arrays[1] = arrays[1].T.copy()
    plain = [torch.tensor(array) for array in arrays]
    inputs = [tensor.clone().requires_grad_() for tensor in plain]
    aten, width = torch.ops.aten, case.shape[-1:]

    def differentiate(forward: Callable[..., Any], dy: Any = None) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(forward(*inputs), inputs, dy)

    if case.group == "linear_cross_entropy":
        labels = torch.tensor(other)
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=LOSS_CHUNK_ROWS)
        return [
            differentiate(lambda *xs: functional.cross_entropy(functional.linear(*xs), labels)),
            differentiate(
                lambda x, w, b: functional.linear_cross_entropy(
                    x, w, labels, linear_bias=b, options=options
                )
            ),
        ]
    if case.group == "embedding":
        indices, dy = map(torch.tensor, other)
        return [differentiate(partial(functional.embedding, indices), dy)]
    dy = torch.tensor(other)

    def run_layer_norm() -> Any:
        x, gamma, beta = plain
        y, mean, inverse_std = torch.native_layer_norm(x, width, gamma, beta, 1e-5)
        return y, aten.native_layer_norm_backward.default(
            dy, x, width, mean, inverse_std, gamma, beta, [True] * 3
        )

    def run_linear_gelu() -> Any:
        x, w, b = plain
        z = functional.linear(x, w, b)
        y, dz = functional.gelu(z), aten.gelu_backward.default(dy, z)
        return y, dz @ w, dz.T @ x, dz.sum(0)

    forward = {
        "layer_norm": lambda x, gamma, beta: functional.layer_norm(x, width, gamma, beta),
        "rms_norm": lambda x, gamma: functional.rms_norm(x, width, gamma, 1e-5),
        "linear_gelu": lambda *xs: functional.gelu(functional.linear(*xs)),
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    }.get(case.group) or getattr(functional, case.group)
    direct = {"layer_norm": [run_layer_norm], "linear_gelu": [run_linear_gelu]}
    return [differentiate(forward, dy), *direct.get(case.group, [])]


def with_jax(case: Case, dtype: str) -> Variants:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    inputs, other = jax.device_put(case.create_inputs(dtype))

    def compute_loss(inputs: list[Any], labels: Any) -> Any:
        logits = inputs[0] @ inputs[1] + inputs[2]
        picked = jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]
        return (jax.nn.logsumexp(logits, 1) - picked).mean()

    def normalize(x: Any, gamma: Any) -> Any:
        return x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-5) * gamma

    def run_both_passes(inputs: list[Any], other: Any) -> Any:
        if case.group == "linear_cross_entropy":
            return jax.value_and_grad(compute_loss)(inputs, other)
        indices, dy = other if case.group == "embedding" else (None, other)
        forward = {
            "layer_norm": lambda x, g, b: normalize(x - x.mean(1, keepdims=True), g) + b,
            "rms_norm": normalize,
            "linear_gelu": lambda x, w, b: jax.nn.gelu(x @ w + b, approximate=False),
            "embedding": lambda table: table[indices],
            "gelu": partial(jax.nn.gelu, approximate=False),
            "gelu_tanh": jax.nn.gelu,
        }.get(case.group) or getattr(jax.nn, case.group)
        y, pullback = jax.vjp(forward, *inputs)
        return y, pullback(dy)

    compiled = jax.jit(run_both_passes)
    return [lambda: jax.block_until_ready(compiled(inputs, other))]


def measure_limit(case: Case, config: Configuration) -> float | None:
    from bench.harness import limits

    if case.group.startswith("linear"):  # three products: y, dx and dw
        return 3 * 2 * math.prod(case.shape) / limits.measure_peak_flops(config)
    if case.group == "embedding":
        return None
    return limits.measure_streaming_time(math.prod(case.shape), True, config)


if __name__ == "__main__":
    implementations = {"fastnn": with_fastnn, "torch": with_torch, "jax": with_jax}
    run_benchmark(
        __doc__, draw_cases, implementations, ["torch", "jax"], measure_limit=measure_limit
    )
