"""The kernels, forward plus backward, on random shapes. `linear` includes ReLU and dropout."""

import math
from functools import partial

from bench.agreement import verify_outputs
from bench.cases import Case, draw_cases
from bench.harness import Variants, run_benchmark
from bench.harness.processes import Configuration
from bench.libraries import LIBRARIES, create_variants


def create_case_variants(library: str, case: Case, dtype: str) -> Variants:
    return create_variants(library, case.kernel, case.create_inputs(dtype))


def measure_limit(case: Case, config: Configuration) -> float:
    """`linear` counts dense FLOPs; a loss needs one pass, and batch norm two each way."""
    from bench.harness import limits

    if case.kernel == "linear":  # three products: y, dx and dw
        return 3 * 2 * math.prod(case.shape) / limits.measure_peak_flops(config)
    is_norm = case.kernel == "batch_norm"
    return limits.measure_streaming_time(math.prod(case.shape), is_norm, config, is_norm)


if __name__ == "__main__":
    run_benchmark(
        __doc__,
        draw_cases,
        {library: partial(create_case_variants, library) for library in LIBRARIES},
        ["numpy", "torch", "jax"],
        verify=verify_outputs,
        measure_limit=measure_limit,
    )
