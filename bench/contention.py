"""fastnn beside another library's thread pool, and beside another fastnn process."""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from subprocess import Popen

import fastnn
from bench.contention_loops import SHAPES
from bench.harness.output import (
    OUTPUT_DIRECTORY,
    describe_platform,
    format_duration,
    format_table,
    write_report,
)
from bench.harness.processes import start_python, wait_for_output

# (The peer, the imports in order.) PyTorch brings an OpenMP runtime even when it is idle.
SCENARIOS = [
    ("numpy", "numpy, fastnn"),
    ("numpy", "fastnn, numpy"),
    ("numpy", "torch, fastnn"),
    ("numpy", "fastnn, torch"),
    ("torch", "torch, fastnn"),
    ("torch", "fastnn, torch"),
]


def start_loop(imports: str, call: str) -> Popen[str]:
    code = f"import {imports}; from bench import contention_loops; contention_loops.{call}"
    return start_python("-c", code)


def measure_alternation_rows(seconds: float) -> Iterator[list[str]]:
    for peer, imports in SCENARIOS:
        output = wait_for_output(
            start_loop(imports, f"print_alternation_times({peer!r}, {seconds})")
        )
        for fastnn_time, peer_time, combined_time in json.loads(output):
            times = map(format_duration, (fastnn_time, peer_time, combined_time))
            yield [peer, imports, *times, f"{combined_time / (fastnn_time + peer_time):.2f}x"]


def read_reply(worker: Popen[str]) -> str:
    assert worker.stdout
    return worker.stdout.readline() or wait_for_output(worker)


def time_concurrent_calls(workers: list[Popen[str]], calls: int) -> float:
    start_time = time.perf_counter()
    for worker in workers:
        print(calls, file=worker.stdin, flush=True)
    for worker in workers:
        read_reply(worker)
    return time.perf_counter() - start_time


def measure_sharing_row(shape: tuple[int, ...], seconds: float) -> list[str]:
    with ExitStack() as stack:
        workers, alone = [], []
        for _ in range(2):
            workers.append(stack.enter_context(start_loop("fastnn", f"serve_calls({shape}, 0.05)")))
            alone.append(float(read_reply(workers[-1])))
        calls = max(1, round(seconds / min(alone)))
        sequential_time = sum(time_concurrent_calls([worker], calls) for worker in workers)
        concurrent_time = time_concurrent_calls(workers, calls)
    return [
        *map(format_duration, (min(alone), sequential_time, concurrent_time)),
        f"{concurrent_time / sequential_time:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.contention", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.25, help="per loop: %(default)s")
    seconds = parser.parse_args().seconds
    alternation = ["peer", "imports", "fastnn alone", "peer alone", "alternating"]
    write_report(
        OUTPUT_DIRECTORY / "contention.md",
        "# Contention",
        describe_platform(["numpy", "torch"]),
        f"Default settings, {fastnn.get_num_threads()} threads. Mean time of a loop that "
        "alternates\n`linear_relu_dropout` with a peer's product of the same shape:",
        format_table(
            [*alternation, "over the sum"], measure_alternation_rows(seconds), text_column_count=2
        ),
        "Two fastnn processes on the same cores, each making the same number of calls:",
        format_table(
            ["one call", "sequential", "concurrent", "slowdown"],
            [measure_sharing_row(shape, seconds) for shape in SHAPES],
            text_column_count=0,
        ),
    )


if __name__ == "__main__":
    main()
