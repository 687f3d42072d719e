"""The workloads, and the inputs that every library gets for them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bench.harness import Shape, ShapeSampler, format_shape

Array = NDArray[Any]

DROP_PROB = 0.5
KEEP_SCALE = 1 / (1 - DROP_PROB)
DECAY = 0.9
EPS = 1e-5

SHAPE_RANGES: dict[str, tuple[Shape, Shape]] = {
    "linear": ((24, 50, 70), (2048, 2048, 2048)),  # rows, in_features, out_features
    "batch_norm": ((32, 64), (8192, 2048)),  # rows, channels
    "cross_entropy": ((128, 7), (2048, 22000)),  # rows, classes
    "hinge": ((128, 7), (2048, 22000)),
}


@dataclass(frozen=True)
class Case:
    kernel: str
    shape: Shape

    @property
    def group(self) -> str:
        return self.kernel

    def __str__(self) -> str:
        return f"{self.kernel} {format_shape(self.shape)}"

    def create_inputs(self, dtype: DTypeLike) -> list[Array]:
        """Returns the arguments of the function named `kernel` in `bench.libraries`."""
        rng = np.random.default_rng(0)

        def draw_normal(*shape: int) -> Array:
            return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)

        if self.kernel == "linear":
            rows, in_features, out_features = self.shape
            w = draw_normal(in_features, out_features) / math.sqrt(in_features)
            return [
                draw_normal(rows, in_features),
                w,
                draw_normal(out_features) / 10,
                draw_normal(rows, out_features),
            ]
        if self.kernel == "batch_norm":
            channels = self.shape[1]
            gamma, beta = 1 + draw_normal(channels) / 10, draw_normal(channels)
            running = np.zeros(channels, dtype), np.ones(channels, dtype)
            return [draw_normal(*self.shape), gamma, beta, *running, draw_normal(*self.shape)]
        rows, classes = self.shape
        return [draw_normal(rows, classes), rng.integers(classes, size=rows)]


def draw_cases(sampler: ShapeSampler) -> list[Case]:
    return [
        Case(kernel, shape)
        for kernel, (low, high) in SHAPE_RANGES.items()
        for shape in sampler.draw_shapes(low, high, kernel)
    ]
