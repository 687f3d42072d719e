"""The linear layer on inputs that are mostly zeros, and with few rows or columns."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module

import numpy as np

from bench.cases import Array, Case
from bench.harness import Shape, ShapeSampler, Variants, run_benchmark


@dataclass(frozen=True)
class Workload:
    """A "step" is `linear_relu_dropout` and its backward, and a "forward" is `linear` alone."""

    kind: str
    shape: Shape  # rows, in_features, out_features
    density: float = 1.0
    order: str = "C"  # of the weights

    @property
    def group(self) -> str:
        return f"{self.kind}, x {self.density:.0%} dense"

    def __str__(self) -> str:
        size = "x".join(map(str, self.shape))
        return f"{self.kind} {size} {self.order}, x {self.density:.0%} dense"

    def create_inputs(self, dtype: str) -> list[Array]:
        x, w, b, dy = Case("linear", self.shape).create_inputs(dtype)
        x[np.random.default_rng(1).random(x.shape) >= self.density] = 0
        return [x, np.asfortranarray(w) if self.order == "F" else w, b, dy]


SKINNY_SHAPES = [
    (1, 784, 256),
    (1, 2048, 2048),
    (4, 1000, 333),
    (16, 784, 256),
    (512, 512, 1),
    (10000, 20, 3),
    (4096, 256, 10),
]


def draw_cases(sampler: ShapeSampler) -> list[Workload]:
    shapes = sampler.draw_shapes((256, 512, 512), (2048, 2048, 2048))
    return [
        *(Workload("step", shape, 0.25) for shape in shapes),
        *(Workload("step", (512, 1024, 1024), density) for density in (0.05, 0.5, 1.0)),
        *(Workload("forward", shape, order=order) for shape in SKINNY_SHAPES for order in "CF"),
    ]


def forward_in_fastnn(x: Array, w: Array, b: Array) -> Variants:
    import fastnn

    return [partial(fastnn.linear, x, w, b, need_grad=False)]


def forward_in_numpy(x: Array, w: Array, b: Array) -> Variants:
    def in_place() -> Array:
        y = x @ w
        y += b
        return y

    return [in_place]


def forward_in_torch(x: Array, w: Array, b: Array) -> Variants:
    import torch

    from bench.libraries.with_torch import to_tensors

    return [partial(torch.addmm, *to_tensors(b, x, w))]


def forward_in_jax(x: Array, w: Array, b: Array) -> Variants:
    from bench.libraries.with_jax import jit_variant

    return [jit_variant(lambda x, w, b: (x @ w + b,), x, w, b)]


FORWARDS = {
    "fastnn": forward_in_fastnn,
    "numpy": forward_in_numpy,
    "torch": forward_in_torch,
    "jax": forward_in_jax,
}


def create_variants(library: str, workload: Workload, dtype: str) -> Variants:
    x, w, b, dy = workload.create_inputs(dtype)
    if workload.kind == "forward":
        return FORWARDS[library](x, w, b)
    steps: Variants = import_module(f"bench.libraries.with_{library}").linear(x, w, b, dy)
    return steps


if __name__ == "__main__":
    implementations = {library: partial(create_variants, library) for library in FORWARDS}
    run_benchmark(
        "Sparse and skinny linear layers", draw_cases, implementations, ["numpy", "torch", "jax"]
    )
