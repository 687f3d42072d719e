"""The benchmark harness: each library is timed by pytest-benchmark in a process of its own.

A benchmark is a module of `bench` that lists its cases, defines one implementation per library,
and calls `run_benchmark`:

    def with_numpy(shape: Shape, dtype: str) -> Variants:
        x = np.ones(shape, dtype)  # setup is not timed
        return [lambda: np.maximum(x, 0), lambda: x * (x > 0)]  # the fastest variant counts

    def create_cases(sampler: ShapeSampler) -> list[Shape]:
        return sampler.draw_shapes((32, 64), (8192, 2048))

    if __name__ == "__main__":
        run_benchmark("ReLU", create_cases, {"fastnn": with_fastnn, "numpy": with_numpy})

An implementation imports its library inside the function, so that no process loads the thread
pool of a library that it does not time.
"""

from bench.harness.runner import run_benchmark
from bench.harness.shapes import Shape, ShapeSampler, format_shape
from bench.harness.timing import Implementation, Variant, Variants

__all__ = [
    "Implementation",
    "Shape",
    "ShapeSampler",
    "Variant",
    "Variants",
    "format_shape",
    "run_benchmark",
]
