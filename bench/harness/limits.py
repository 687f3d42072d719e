"""Measures the minimum time that this machine's arithmetic or memory allows for a workload."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import numpy as np

from bench.compile_loops import load_loops
from bench.harness.processes import Configuration

CACHE_LINE_BYTES = 64
PAGE_BYTES = 4096
BANDWIDTH_TRIAL_COUNT = 3
FMA_TRIAL_COUNT = 25  # the clock rate varies, and an underestimate would inflate the fractions
TRIAL_SECONDS = 0.02  # long enough to amortize the start of the Python threads


def measure_iteration_time(
    loop: Callable[[int, int], object], thread_count: int, trial_count: int
) -> float:
    """Returns the best time per iteration of `loop(thread_index, iterations)` on all threads."""
    barrier = Barrier(thread_count)

    def time_thread(thread_index: int, iteration_count: int) -> tuple[float, float]:
        barrier.wait()
        start = time.perf_counter()
        loop(thread_index, iteration_count)
        return start, time.perf_counter()

    with ThreadPoolExecutor(thread_count) as pool:

        def run_trial(iteration_count: int) -> float:
            spans = pool.map(time_thread, range(thread_count), [iteration_count] * thread_count)
            starts, ends = zip(*spans, strict=True)
            return max(ends) - min(starts)

        iteration_count = 1
        while run_trial(iteration_count) < TRIAL_SECONDS:
            iteration_count *= 2
        return min(run_trial(iteration_count) for _ in range(trial_count)) / iteration_count


@cache
def measure_peak_flops(config: Configuration) -> float:
    """Returns the FMA limit in FLOP/s."""
    loops = load_loops(config.isa, config.dtype)
    operation_count, _ = loops.multiply_adds(0.5, 1)
    seconds = measure_iteration_time(
        lambda _, iterations: loops.multiply_adds(0.5, iterations),
        config.thread_count,
        FMA_TRIAL_COUNT,
    )
    return config.thread_count * operation_count / seconds


def measure_streaming_time(
    element_count: int, backward: bool, config: Configuration, sums_first: bool = False
) -> float:
    """Returns the time to read x and write y; with `backward`, also to read x, dy and write dx.

    With `sums_first`, each direction reads its inputs twice, as batch norm must.
    """
    loops = load_loops(config.isa, config.dtype)
    itemsize = np.dtype(config.dtype).itemsize
    line_length = CACHE_LINE_BYTES // itemsize
    length = math.ceil(element_count / config.thread_count / line_length) * line_length
    # Whole pages apart, so that a load never follows a store to the same page offset.
    stride = math.ceil(length * itemsize / PAGE_BYTES) * PAGE_BYTES // itemsize
    buffers = [np.ones(4 * stride + line_length, config.dtype) for _ in range(config.thread_count)]
    addresses = [each.ctypes.data + -each.ctypes.data % CACHE_LINE_BYTES for each in buffers]
    return measure_iteration_time(
        lambda thread, iterations: loops.stream(
            addresses[thread], length, stride, backward, sums_first, iterations
        ),
        config.thread_count,
        BANDWIDTH_TRIAL_COUNT,
    )
