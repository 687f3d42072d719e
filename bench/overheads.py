"""The fixed costs: each public call on a tiny input, and the import."""

import argparse
from statistics import median
from timeit import Timer

import numpy as np

import fastnn
from bench.harness.output import (
    OUTPUT_DIRECTORY,
    describe_platform,
    format_duration,
    format_table,
    write_report,
)
from bench.harness.processes import start_python, wait_for_output

SIDE = 4
CALLS_PER_ROUND, ROUND_COUNT, IMPORT_COUNT = 1000, 31, 9

# Function: (its arguments, its `out`). A backward follows its forward, whose cache it takes.
CALLS = {
    "linear": ("x, w, b", "y"),
    "linear_backward": ("dy, cache", "(dx, dw, db)"),
    "linear_relu_dropout": ("x, w, b, drop_prob=0.5, seed=1", "y"),
    "linear_relu_dropout_backward": ("dy, cache", "(dx, dw, db)"),
    "dropout": ("x, drop_prob=0.5, seed=1", "y"),
    "dropout_backward": ("dy, cache", "dx"),
    "relu": ("x", "y"),
    "relu_backward": ("dy, cache", "dx"),
    "batch_norm": ("x, gamma, b, running_mean=mean, running_var=var", "y"),
    "batch_norm_backward": ("dy, cache", "(dx, dgamma, db)"),
    "batch_norm_relu_dropout": (
        "x, gamma, b, drop_prob=0.5, seed=1, running_mean=mean, running_var=var",
        "y",
    ),
    "batch_norm_relu_dropout_backward": ("dy, cache", "(dx, dgamma, db)"),
    "softmax": ("x", "y"),
    "softmax_cross_entropy": ("x, labels", "dx"),
    "hinge_loss": ("x, labels", "dx"),
    "sigmoid_cross_entropy": ("x, w", "dx"),
    "squared_error": ("x, w", "dx"),
}

IMPORT_TIMER = """
import time, numpy
start = time.perf_counter()
import fastnn
print(time.perf_counter() - start)
"""


def create_tiny_arrays() -> dict[str, object]:
    rng = np.random.default_rng(0)
    matrices, vectors = "x w y dy dx dw", "b gamma mean var db dgamma"
    return {
        **{name: rng.random((SIDE, SIDE), np.float32) for name in matrices.split()},
        **{name: rng.random(SIDE, np.float32) for name in vectors.split()},
        "labels": np.arange(SIDE),
    }


def measure_call_time(function: str, arguments: str) -> float:
    # Statements, not lambdas, whose own call would be a visible fraction of the time.
    setup = ""
    if (forward := function.removesuffix("_backward")) != function:
        setup = f"_, cache = fastnn.{forward}({CALLS[forward][0]})"
    names = {"fastnn": fastnn, **create_tiny_arrays()}
    timer = Timer(f"fastnn.{function}({arguments})", setup, globals=names)
    return median(timer.repeat(ROUND_COUNT, CALLS_PER_ROUND)) / CALLS_PER_ROUND


def measure_import_time() -> float:
    return median(
        float(wait_for_output(start_python("-c", IMPORT_TIMER))) for _ in range(IMPORT_COUNT)
    )


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.overheads", description=__doc__).parse_args()
    rows = [
        [
            name,
            *(
                format_duration(measure_call_time(name, text))
                for text in (arguments, f"{arguments}, out={out}")
            ),
        ]
        for name, (arguments, out) in CALLS.items()
    ]
    write_report(
        OUTPUT_DIRECTORY / "overheads.md",
        "# Overheads",
        describe_platform(["numpy"]),
        f"Median time of one call on {SIDE}x{SIDE} float32 arrays:",
        format_table(["function", "allocating", "with `out=`"], rows),
        f"`import fastnn` adds {format_duration(measure_import_time())} to NumPy's import "
        f"(median of {IMPORT_COUNT}).",
    )


if __name__ == "__main__":
    main()
