"""One epoch with batch norm, dropout and Adam."""

from importlib import import_module

from bench.epochs import Epoch
from bench.harness import Implementation, ShapeSampler, Variants, run_benchmark

MULTIPLY_ADDS_PER_EPOCH = 5e9  # of the forward passes, which sets a large network's row count


def draw_cases(sampler: ShapeSampler) -> list[Epoch]:
    count = min(sampler.shape_count, 5)
    small = sampler.draw_shapes((8, 24, 24, 2, 32), (99, 99, 99, 20, 256), "small", count)
    large = sampler.draw_shapes((100, 100, 64), (1100, 1100, 512), "large", count)
    cases = [Epoch(shape[:-1], shape[-1], 60000) for shape in small]
    for first, second, batch in [(300, 100, 100), *large]:
        row_count = int(MULTIPLY_ADDS_PER_EPOCH / (first * (784 + second)))
        cases.append(Epoch((784, first, second, 10), batch, min(40000, round(row_count, -3))))
    return cases


def create_implementation(
    library: str, function: str = "create_variants", **options: object
) -> Implementation:
    def create_variants(case: Epoch, dtype: str) -> Variants:
        module = import_module(f"bench.epochs.with_{library}")
        return getattr(module, function)(case, dtype, **options)

    return create_variants


IMPLEMENTATIONS = {
    "fastnn-network": create_implementation("fastnn", "with_network"),
    "fastnn-estimator": create_implementation("fastnn", "with_estimator"),
    "torch": create_implementation("torch", compiled=False),
    "torch-compiled": create_implementation("torch", compiled=True),
    "jax": create_implementation("jax"),
}

if __name__ == "__main__":
    run_benchmark(__doc__, draw_cases, IMPLEMENTATIONS, ["torch", "jax"])
