"""The types of timed callables, and the timers for warm-up and variant selection."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

Variant = Callable[[], object]  # one way to compute a case in one library
Variants = Sequence[Variant]
# Maps (case, dtype) to the library's variants. An empty result skips the case.
Implementation = Callable[[Any, str], Variants]

IDLE_POLL_SECONDS = 0.01
IDLE_TIMEOUT_SECONDS = 1.0


def wait_until_idle() -> None:
    """Waits until the worker threads of this process stop spinning, or the timeout expires."""
    for _ in range(round(IDLE_TIMEOUT_SECONDS / IDLE_POLL_SECONDS)):
        cpu_seconds = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - cpu_seconds < IDLE_POLL_SECONDS / 10:
            return


def measure_durations(variant: Variant, seconds: float) -> list[float]:
    """Calls `variant` at least once and for about `seconds`, and returns each call's duration."""
    timestamps = [time.perf_counter()]
    while len(timestamps) == 1 or timestamps[-1] - timestamps[0] < seconds:
        variant()
        timestamps.append(time.perf_counter())
    return [end - start for start, end in pairwise(timestamps)]
