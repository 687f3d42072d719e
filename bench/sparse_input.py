"""`linear` on a CSR input, forward alone and with the weight and bias gradients, against SciPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.cases import Array, Case
from bench.harness import Shape, Variants, format_shape, run_benchmark


@dataclass(frozen=True)
class Workload:
    group: str  # "forward", or "step" for forward and backward
    shape: Shape  # rows, in_features, out_features
    density: float

    def __str__(self) -> str:
        return f"{self.group} {format_shape(self.shape)}, {self.density:.1%} dense"

    def create_inputs(self, dtype: str) -> tuple[Any, Array, Array, Array]:
        import scipy.sparse

        x, w, b, dy = Case("linear", self.shape).create_inputs(dtype)
        x[np.random.default_rng(1).random(x.shape) >= self.density] = 0
        return scipy.sparse.csr_array(x), w, b, dy


SHAPES = {
    (1, 1000, 32): 0.02,
    (16, 200, 10): 0.05,
    (64, 2000, 64): 0.01,
    (1000, 5000, 1): 0.005,
    (256, 30000, 100): 0.003,
}
WORKLOADS = [Workload(group, *item) for group in ("forward", "step") for item in SHAPES.items()]


def with_fastnn(workload: Workload, dtype: str) -> Variants:
    import fastnn

    x, w, b, dy = workload.create_inputs(dtype)
    if workload.group == "forward":
        return [lambda: fastnn.linear(x, w, b, need_grad=False)]
    return [lambda: fastnn.linear_backward(dy, fastnn.linear(x, w, b)[1], need_dx=False)]


def with_scipy(workload: Workload, dtype: str) -> Variants:
    x, w, b, dy = workload.create_inputs(dtype)

    def run_forward() -> Array:
        y: Array = x @ w
        y += b
        return y

    if workload.group == "forward":
        return [run_forward]
    return [lambda: (run_forward(), x.T @ dy, dy.sum(0))]


if __name__ == "__main__":
    run_benchmark(__doc__, WORKLOADS, {"fastnn": with_fastnn, "scipy": with_scipy}, ["scipy"])
