"""Trains an ensemble's networks, each on one thread."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastnn._data.dataset import Dataset
from fastnn._graph import Graph
from fastnn._native import runtime
from fastnn._tabular.recipe import Recipe
from fastnn._threads import get_num_threads
from fastnn._training import (
    EarlyStopping,
    EpochLoop,
    Loss,
    ParameterStore,
    TrainableModel,
    Trainer,
    compute_mean_loss,
    open_progress_bar,
)
from fastnn._training.trainer import Conventions
from fastnn._types import FLOAT32, Array
from fastnn.layers._builder import initialize_parameters
from fastnn.schedules import StepSchedule

VALIDATION_ROW_RANGE = (2000, 10_000)  # per round; within it, a quarter of the training rows
POLL_INTERVAL = 0.05  # seconds between updates of the progress bar


class Job(NamedTuple):
    """One network. With `is_held_out`, a mask, both data sets are the same and it splits them."""

    recipe: Recipe
    graph: Graph
    training: Dataset
    validation: Dataset
    is_held_out: Array | None

    def split_data(self) -> tuple[Dataset, Dataset]:
        if (mask := self.is_held_out) is None:
            return self.training, self.validation
        return self.training.select(np.flatnonzero(~mask)), self.validation.select(
            np.flatnonzero(mask)
        )


class TrainedNetwork(NamedTuple):
    arrays: dict[str, Array]
    history: dict[str, list[float]]
    validation_scores: Array


class StopTraining(BaseException):
    """Ends a network's training within a round. An Exception would undo the round."""


class RowSampler:
    """Cuts consecutive permutations of `rows` into rounds of equal length."""

    def __init__(self, rows: Array, round_rows: int, rng: np.random.Generator) -> None:
        self.rows, self.round_rows, self.rng = rows, round_rows, rng
        self.pending = rows[:0]

    def draw_round(self) -> Array:
        if (shortage := self.round_rows - len(self.pending)) > 0:
            epochs = np.tile(self.rows, (math.ceil(shortage / len(self.rows)), 1))
            self.pending = np.append(self.pending, self.rng.permuted(epochs, axis=1, out=epochs))
        order, self.pending = self.pending[: self.round_rows], self.pending[self.round_rows :]
        return order


class EnsembleTrainer:
    """For one call of `train_networks`. `prior` is the best constant score, where training starts.

    The epoch loop runs rounds of a fixed number of steps, so validation is about as frequent on 100
    rows as on 10 million.
    """

    def __init__(self, loss: Loss, prior: Array, deadline: float) -> None:
        self.loss, self.prior, self.deadline = loss, prior, deadline
        self._is_cancelled = threading.Event()
        self._step_counts: dict[int, int] = {}

    def train_networks(
        self, jobs: Sequence[Job], seed: int, shows_progress: bool | None
    ) -> list[TrainedNetwork]:
        thread_count = min(get_num_threads(), len(jobs))
        # Networks start in groups of `thread_count`, which divide the time by their step counts.
        group_ends = np.cumsum([job.recipe.step_count for job in jobs[::thread_count]])
        start = time.monotonic()
        deadlines = (start + (self.deadline - start) * group_ends / group_ends[-1]).repeat(
            thread_count
        )
        self._step_counts = dict.fromkeys(range(len(jobs)), 0)
        total = sum(job.recipe.step_count for job in jobs)
        with (
            open_progress_bar(shows_progress, total, "step") as bar,
            ThreadPoolExecutor(
                thread_count, "fastnn-ensemble", runtime.set_thread_limit, (1,)
            ) as pool,
        ):
            try:
                futures = [
                    pool.submit(self._train_network, job, index, seed, float(deadlines[index]))
                    for index, job in enumerate(jobs)
                ]
                pending = set(futures)
                while pending:
                    done, pending = wait(pending, POLL_INTERVAL, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if bar is not None:
                        bar.update(sum(self._step_counts.values()) - bar.n)
                return [future.result() for future in futures]
            finally:
                self._is_cancelled.set()
                pool.shutdown(cancel_futures=True)

    def _create_model(self, job: Job, rng: np.random.Generator) -> TrainableModel:
        graph = job.graph
        arrays = initialize_parameters(graph, FLOAT32, rng)
        arrays[graph.nodes[-1].sources[2]][...] = self.prior
        averages = {
            name: arrays[name] for name, spec in graph.parameters.items() if not spec.sparse
        }
        store, seed = ParameterStore(arrays, averages), int(rng.integers(2**63))
        return TrainableModel(graph, FLOAT32, store, self.loss, job.recipe.create_optimizer(), seed)

    def _train_network(self, job: Job, index: int, seed: int, deadline: float) -> TrainedNetwork:
        recipe, rng, start = job.recipe, np.random.default_rng([index + 1, seed]), time.monotonic()
        model, (training, held_out) = self._create_model(job, rng), job.split_data()
        round_rows = recipe.round_steps * recipe.batch_size
        sampler = RowSampler(training.create_order(), round_rows, rng)
        validation = held_out.draw_sample(int(np.clip(round_rows // 4, *VALIDATION_ROW_RANGE)))

        def compute_factors(rounds: Array) -> Array:
            # A time limit compresses the schedule, so that the learning rate still decays to 0.
            elapsed = (time.monotonic() - start) / max(deadline - start, 1e-9)
            return recipe.compute_factors(np.clip(rounds / recipe.round_count, min(elapsed, 1), 1))

        def count_steps(row_count: int) -> None:
            self._step_counts[index] += row_count // recipe.batch_size
            if self._is_cancelled.is_set() or time.monotonic() > deadline:
                raise StopTraining

        stopping = EarlyStopping("validation_loss", recipe.max_stalled_rounds, includes_start=True)
        try:
            EpochLoop(
                # The members occupy the cores.
                Trainer(model, recipe.batch_size, Conventions(allows_replicas=False)),
                replace(training, rows=round_rows),  # `get_order` gives the rows
                recipe.round_count,
                shuffles=False,
                get_order=sampler.draw_round,
                schedule=StepSchedule(compute_factors),
                validate=lambda: {"validation_loss": compute_mean_loss(model, validation)},
                early_stopping=stopping,
                on_rows=count_steps,
            ).run()
        except StopTraining:
            if self._is_cancelled.is_set():
                raise
            with suppress(FloatingPointError):
                stopping.update(model, compute_mean_loss(model, validation))
            stopping.restore_best(model)
        self._step_counts[index] = recipe.step_count
        chunks = []
        for _, chunk in model.iterate_scores(held_out):
            if self._is_cancelled.is_set():
                raise StopTraining
            chunks.append(chunk)
        table = model.history.get_table()
        history = {name: list(table.get(name, ())) for name in ("loss", "validation_loss")}
        rounds = np.arange(1, len(history["loss"]) + 1)
        history["epoch"] = (rounds * round_rows / training.row_count).tolist()
        return TrainedNetwork(dict(model.parameters.public), history, np.concatenate(chunks))
