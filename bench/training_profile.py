"""Splits a training step by kernel, and models the speedup that it allows on more threads.

The model divides the work as the kernels would for N threads, times each task on the available
cores, and replays the tasks on N threads under the pool's scheduling. It adds the measured serial
time and a dispatch latency per parallel job. It knows nothing of memory bandwidth, of cores that
share no cache, or of the clock rate of a loaded socket, so it is an upper bound.
"""

import argparse
import heapq
import math
import time
from dataclasses import dataclass, field

import numpy as np

import fastnn
from bench.epochs import Epoch
from bench.harness.limits import measure_peak_flops
from bench.harness.processes import Configuration
from fastnn._graph import Graph, ParameterSpec, StepOptions, TrainingPlan
from fastnn._graph.memory import copy_aligned
from fastnn._native.runtime import UpdateRule

ADAM = (UpdateRule.RULE_ADAM, 1e-3, 0.9, 0.999, 1e-8, 0.0, 0.0, 0.0, math.inf)
GATHER_PHASE, UPDATE_PHASE, PHASE_EVENT, JOB_EVENT = -1, -2, -1, -2  # src/executor/tracing.pxi
MODELED_THREAD_COUNTS = (2, 4, 8, 16, 32, 64)
FLOAT32 = np.dtype(np.float32)


@dataclass
class Job:
    thread_count: int
    seconds: float
    task_seconds: list[float] = field(default_factory=list)

    def get_wait_seconds(self) -> float:
        """The mean time that a thread spends outside tasks."""
        threads = min(self.thread_count, fastnn.get_num_threads())
        return self.seconds - sum(self.task_seconds) / threads

    def model_seconds(self, dispatch_seconds: float) -> float:
        """Each task goes to the thread that is free first, as work stealing has it."""
        finish_times = [0.0] * min(self.thread_count, len(self.task_seconds))
        for seconds in self.task_seconds:
            heapq.heapreplace(finish_times, finish_times[0] + seconds)
        return max(finish_times) + dispatch_seconds * math.log2(len(finish_times))


@dataclass
class Phase:
    seconds: float = 0.0
    jobs: list[Job] = field(default_factory=list)

    def get_serial_seconds(self) -> float:
        return self.seconds - sum(job.seconds for job in self.jobs)


class TrainingStep:
    """The step that `Network` takes with batch norm, dropout and Adam."""

    def __init__(self, case: Epoch) -> None:
        self.case = case
        graph, rng, arrays = Graph(), np.random.default_rng(0), {}

        def add_parameter(array: np.ndarray, trainable: bool = True) -> str:
            name = f"parameter{len(arrays)}"
            arrays[name] = copy_aligned(array, FLOAT32)
            return graph.add_parameter(name, ParameterSpec(array.shape, trainable=trainable))

        x = graph.add_input("x", case.sizes[:1])
        for index, size in enumerate(case.sizes[1:], 1):
            inputs = case.sizes[index - 1]
            weight = add_parameter(rng.normal(0, (2 / inputs) ** 0.5, (inputs, size)))
            if index == len(case.sizes) - 1:
                x = graph.add_node("linear", x, weight, add_parameter(np.zeros(size)))
                break
            starts = (1.0, True), (0.0, True), (0.0, False), (1.0, False)
            norm = [add_parameter(np.full(size, value), trained) for value, trained in starts]
            x = graph.add_node("batch_norm", graph.add_node("linear", x, weight), *norm)
            x = graph.add_node("dropout", graph.add_node("activation", x), drop_prob=case.dropout)
        graph.outputs = [graph.add_node("loss", x, graph.add_input("labels", (), "index"))]
        moments = [{name: copy_aligned(0 * a, FLOAT32) for name, a in arrays.items()} for _ in "mv"]
        self.plan = TrainingPlan(graph, FLOAT32, arrays, *moments, case.batch)
        self.x, self.labels = case.create_data(FLOAT32)
        self.order, self.counters = rng.permutation(case.rows), np.zeros(5)
        self.step_count = case.rows // case.batch

    def run(self, **settings: object) -> None:
        options = StepOptions(ADAM, **{"allows_replicas": False, **settings})
        sources = {"x": (self.x, self.order), "labels": (self.labels, self.order)}
        row_count = self.step_count * self.case.batch
        self.plan.run(sources, row_count, self.counters, options)

    def measure_seconds(self, thread_count: int) -> float:
        times, original_count = [], fastnn.get_num_threads()
        fastnn.set_num_threads(thread_count)
        for _ in range(3):
            start = time.perf_counter()
            self.run()
            times.append(time.perf_counter() - start)
        fastnn.set_num_threads(original_count)
        return min(times) / self.step_count

    def trace(self, thread_count: int) -> list[dict[int, Phase]]:
        """The phases of each step but the first and the last."""
        events = np.zeros((self.step_count * 200 * (8 + thread_count), 5), np.int64)
        self.run(trace_events=events, traced_thread_count=thread_count)
        steps: list[dict[int, Phase]] = []
        phase, phase_start = Phase(), 0
        for index, task, threads, start, stop in events[events[:, 3] > 0].tolist():
            if task == PHASE_EVENT:
                phase.seconds = (start - phase_start) / 1e9
                if index == GATHER_PHASE:
                    steps.append({})
                phase = steps[-1][index] = Phase()
                phase_start = start
            elif task == JOB_EVENT:
                phase.jobs.append(Job(threads, (stop - start) / 1e9))
            else:
                phase.jobs[-1].task_seconds.append((stop - start) / 1e9)
        return steps[1:-1]

    def describe_phase(self, index: int) -> tuple[str, float]:
        """Its name, and its dense floating-point operations."""
        if index < 0:
            return {GATHER_PHASE: "gather", UPDATE_PHASE: "update"}[index], 0.0
        step = self.plan.steps[index]
        name = f"{step.kernel} {'backward' if step.is_backward else 'forward'}"
        if step.kernel != "linear":
            return name, 0.0
        inputs, outputs = step.inputs[1].value.shape
        products = sum(bool(each.gradient) for each in step.inputs[:2]) if step.is_backward else 1
        return f"{name} {inputs}x{outputs}", 2.0 * products * self.case.batch * inputs * outputs


def print_profile(step: TrainingStep, peak_flops: float) -> None:
    steps = step.trace(fastnn.get_num_threads())
    print(
        "| Phase | Time | FMA floor | Parallel jobs | Waiting | Serial |\n|---|--:|--:|--:|--:|--:|"
    )
    totals = np.zeros(5)
    for index in steps[0]:
        name, flops = step.describe_phase(index)
        samples = [
            (
                *(phase.seconds, flops / peak_flops, len(phase.jobs)),
                *(sum(job.get_wait_seconds() for job in phase.jobs), phase.get_serial_seconds()),
            )
            for phase in (phases[index] for phases in steps)
        ]
        row = np.median(samples, axis=0)
        totals += row
        print(format_profile_row(name, row))
    print(format_profile_row("**step**", totals))


def format_profile_row(name: str, row: np.ndarray) -> str:
    cells = [f"{value:.0f}" if i == 2 else f"{value * 1e6:.1f} us" for i, value in enumerate(row)]
    return f"| {name} | {' | '.join(cells)} |"


def print_scaling_model(step: TrainingStep) -> None:
    serial_seconds = step.measure_seconds(1)
    available = fastnn.get_num_threads()
    measured = serial_seconds / step.measure_seconds(available)
    jobs = [job for phases in step.trace(available) for p in phases.values() for job in p.jobs]
    # The jobs that waited least show the cost of dispatch alone, without any imbalance.
    dispatch = np.quantile([job.get_wait_seconds() for job in jobs], 0.1) if jobs else 0.0
    print(f"\nMeasured speedup on {available} threads: {measured:.2f}x.")
    print(f"Dispatch latency: {dispatch * 1e6:.1f} us.")
    print("\n| Threads | Modeled speedup | Parallel jobs | Serial time |\n|--:|--:|--:|--:|")
    for thread_count in MODELED_THREAD_COUNTS:
        samples = []
        for phases in step.trace(thread_count):
            jobs = [job for phase in phases.values() for job in phase.jobs]
            serial = sum(phase.get_serial_seconds() for phase in phases.values())
            samples.append(
                (serial + sum(job.model_seconds(dispatch) for job in jobs), len(jobs), serial)
            )
        seconds, job_count, serial = np.median(samples, axis=0)
        speedup = serial_seconds / seconds
        print(f"| {thread_count} | {speedup:.2f}x | {job_count:.0f} | {serial * 1e6:.0f} us |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="?", default="784-1024-1024-10")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--dropout", type=float, default=0.2)
    parser.add_argument("--no-model", action="store_true", help="print only the profile")
    options = parser.parse_args()
    sizes = tuple(map(int, options.sizes.split("-")))
    case = Epoch(sizes, options.batch, options.batch * options.steps, options.dropout)
    step = TrainingStep(case)
    step.run()
    print(f"{case}\n")
    configuration = Configuration.from_options("float32", None, None)
    print_profile(step, measure_peak_flops(configuration))
    if not options.no_model:
        print_scaling_model(step)


if __name__ == "__main__":
    main()
