"""Plain dense `linear`, forward alone and with backward, as a fraction of the FMA limit."""

import math
from dataclasses import dataclass
from functools import partial

from bench.cases import Case
from bench.harness import Shape, ShapeSampler, Variants, format_shape, run_benchmark
from bench.harness.processes import Configuration
from bench.skipping import FORWARDS


@dataclass(frozen=True)
class Workload:
    group: str  # "forward", or "step" for forward and backward
    shape: Shape

    def __str__(self) -> str:
        return f"{self.group} {format_shape(self.shape)}"


def draw_cases(sampler: ShapeSampler) -> list[Workload]:
    shapes = sampler.draw_shapes((512, 512, 512), (2048, 2048, 2048))
    return [Workload(group, shape) for group in ("forward", "step") for shape in shapes]


def create_variants(library: str, workload: Workload, dtype: str) -> Variants:
    x, w, b, dy = Case("linear", workload.shape).create_inputs(dtype)
    (forward,) = FORWARDS[library](x, w, b)
    if workload.group == "forward":
        return [forward]
    if library == "numpy":
        return [lambda: (forward(), dy @ w.T, x.T @ dy, dy.sum(0))]
    import fastnn

    return [lambda: fastnn.linear_backward(dy, fastnn.linear(x, w, b)[1])]


def measure_limit(workload: Workload, config: Configuration) -> float:
    from bench.harness import limits

    product_count = 1 if workload.group == "forward" else 3
    return product_count * 2 * math.prod(workload.shape) / limits.measure_peak_flops(config)


implementations = {library: partial(create_variants, library) for library in ("fastnn", "numpy")}

if __name__ == "__main__":
    run_benchmark(__doc__, draw_cases, implementations, ["numpy"], measure_limit=measure_limit)
