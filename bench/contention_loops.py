"""The loops that `bench.contention` runs, each in a fresh process."""

import json
import sys
from collections.abc import Callable
from statistics import fmean

import numpy as np

import fastnn
from bench.cases import DROP_PROB, Case
from bench.harness.timing import measure_durations, wait_until_idle

# Rows, in_features and out_features: about 100 us and about 1 ms on two recent cores.
SHAPES = [(128, 784, 256), (512, 768, 640)]


def create_operation(library: str, shape: tuple[int, ...]) -> Callable[[], object]:
    """Returns a product of this shape, large enough that every library runs it on its threads."""
    x, w, b, _ = Case("linear", shape).create_inputs(np.float32)
    if library == "fastnn":
        return lambda: fastnn.linear_relu_dropout(x, w, b, drop_prob=DROP_PROB, seed=1)
    if library == "torch":
        import torch  # only where the scenario has it

        tensors = torch.tensor(b), torch.tensor(x), torch.tensor(w)
        return lambda: torch.addmm(*tensors).relu_()
    return lambda: x @ w


def measure_mean_time(call: Callable[[], object], seconds: float) -> float:
    # The mean, because the stalls between thread pools are rare and long: a median hides them.
    wait_until_idle()
    measure_durations(call, seconds / 10)
    return fmean(measure_durations(call, seconds))


def measure_alternation_times(peer: str, shape: tuple[int, ...], seconds: float) -> list[float]:
    run_fastnn, run_peer = create_operation("fastnn", shape), create_operation(peer, shape)

    def run_both() -> None:
        run_fastnn()
        run_peer()

    return [measure_mean_time(call, seconds) for call in (run_fastnn, run_peer, run_both)]


def print_alternation_times(peer: str, seconds: float) -> None:
    """Prints, for each shape, the time of fastnn alone, its peer alone, and both in turn."""
    print(json.dumps([measure_alternation_times(peer, shape, seconds) for shape in SHAPES]))


def serve_calls(shape: tuple[int, ...], seconds: float) -> None:
    """Prints the time of one call. Then, for each count that it reads, makes that many calls."""
    call = create_operation("fastnn", shape)
    print(measure_mean_time(call, seconds), flush=True)
    for line in sys.stdin:
        for _ in range(int(line)):
            call()
        print("done", flush=True)
