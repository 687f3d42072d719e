"""One epoch, in native calls that are short enough for Ctrl-C and for readers of the weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastnn._data.columns import CHUNK_SIZE, iterate_spans
from fastnn._data.dataset import Dataset, DataSource
from fastnn._dispatch import kernels
from fastnn._graph import StepOptions, StepStatus, TrainingPlan
from fastnn._graph.training import RowSource
from fastnn._training.graph import get_training_graph
from fastnn._training.losses import ROW_WEIGHTS, TARGETS, TargetSpec
from fastnn._training.model import (
    DROPOUT_STREAM,
    LOSS,
    ROWS,
    SHUFFLE_STREAM,
    WEIGHT,
    TrainableModel,
    derive_seed,
)
from fastnn._training.snapshot import Snapshot
from fastnn._types import FLOAT64, Array

if TYPE_CHECKING:
    from fastnn.schedules import StepSchedule

# Multiply-adds in one native call: 3 ms with AVX-512, and 0.1 s with slow scalar code.
CALL_WORK = 6e8
MAX_CACHED_PLAN_WORK = 3e8
_OK = StepStatus.OK
_GRADIENT_ONLY = StepOptions(None)


class Conventions(NamedTuple):
    """How steps are taken. `StepOptions` documents all fields but the first."""

    # The momentum sums steps rather than gradients, so a new rate does not apply to it.
    scales_momentum: bool = False
    divides_penalty_by_weight: bool = False
    corrects_epsilon: bool = False
    averages_by_rows: bool = False
    measures_penalty: bool = False
    allows_replicas: bool = True


DEFAULT_CONVENTIONS = Conventions()


@dataclass(slots=True)
class CachedPlan:
    plan: TrainingPlan
    key: tuple[object, ...]
    moments: dict[str, Array] | None
    csr_inputs: tuple[str, ...]
    step_work: int  # per row


def get_target_spec(data: Dataset) -> TargetSpec:
    return TargetSpec(data.targets.dtype.kind == "i", data.targets.width)


class Trainer:
    """Trains `model` in place. It follows changes that are made to the model between epochs."""

    def __init__(
        self, model: TrainableModel, batch_size: int, conventions: Conventions = DEFAULT_CONVENTIONS
    ) -> None:
        self.model, self.batch_size = model, batch_size
        self.conventions = conventions
        self.min_row_count = 2 if model.has_batch_norm else 1
        # A smaller last batch joins the one before: batch norm would make its step mostly noise.
        self.min_batch_size = max(2, batch_size // 4) if model.has_batch_norm else 1
        self._undo_state: tuple[Snapshot, list[float], str] | None = None

    def run_epoch(
        self,
        data: DataSource,
        learning_rate: float,
        shuffles: bool = False,
        order: Array | None = None,
        schedule: StepSchedule | None = None,
        resume_key: str = "",
        on_rows: Callable[[int], object] | None = None,
    ) -> tuple[float, float]:
        """Return the mean loss and penalty. After an exception, call `undo_epoch`, or resume.

        `order` replaces the order of a `Dataset`'s rows. If the same epoch was interrupted under
        the same `resume_key`, only its remainder runs.
        """
        model, row_count, batch_size = self.model, data.row_count, self.batch_size
        epoch, counters, self._undo_state = model.history.epoch_count, model.counters, None
        batch_rows = min(batch_size, row_count)
        if batch_rows < self.min_row_count:
            raise ValueError(
                f"batch norm needs two rows in a batch, got n_samples={row_count} and a batch "
                f"size of {batch_size}"
            )
        key = resume_key and f"{epoch} {resume_key}"
        snapshot, resumed_rows = model.parameters.write(self._begin_epoch, data, learning_rate, key)
        options, shuffle_seed = self._get_step_options(learning_rate, data.mean_weight)
        seed, offset = (shuffle_seed + epoch) % 2**64 if shuffles else None, 0
        if on_rows and resumed_rows:
            on_rows(resumed_rows)
        for piece in data.iterate_pieces(batch_size, seed):
            rows = piece.create_order() if order is None else order
            cached, end = self._get_plan(piece, batch_rows, True), len(rows)
            shuffle, call_rows = cached.plan.kernels.shuffle, cached.plan.batch_size
            if end > call_rows:
                call_rows = self._get_call_rows(cached, piece)
            piece_seed = seed and (seed + (offset << 24)) % 2**64
            start = min(resumed_rows - offset, end) if resumed_rows > offset else 0
            if end - start < self.min_row_count:
                start = end
                counters[ROWS] = max(resumed_rows, offset + end)
            if start and piece_seed is not None:
                shuffle(rows, 0, start, piece_seed)
            while start < end:
                stop = start + call_rows if start + call_rows + self.min_batch_size <= end else end
                if piece_seed is not None:
                    shuffle(rows, start, stop, piece_seed)
                if schedule:
                    starts = np.arange(start, stop, batch_size)
                    centers = (starts + np.minimum(starts + batch_size, stop)) / 2
                    factors = schedule.compute_factors(epoch + (offset + centers) / row_count)
                    options = options._replace(factors=factors)
                self._run(data, piece, cached, rows[start:stop], counters, options)
                if on_rows:
                    on_rows(stop - start)
                start = stop
            offset += end
        if not snapshot.are_arrays_finite():
            raise self.make_divergence_error()
        _, _, weight, loss, penalty = counters.tolist()
        if not (weight or isinstance(data, Dataset)):
            raise ValueError("batch norm needs two rows in a batch, but every batch has one")
        return loss / (weight or 1.0), penalty / (weight or 1.0)

    def undo_epoch(self) -> None:
        """Return the model to where the last `run_epoch` call found it."""
        if self._undo_state:
            self.model.parameters.write(self._restore, *self._undo_state)

    def release_large_buffers(self) -> None:
        """Keep the plan only for a small model, where planning costs more than an epoch."""
        cached: CachedPlan | None = self.model.cache.get(CachedPlan)
        size = sum(array.size for array in self.model.parameters.arrays.values())
        if cached and 3 * size * (cached.plan.batch_size + 100) > MAX_CACHED_PLAN_WORK:
            self.model.cache.pop(CachedPlan, None)
            self.model.cache.pop(Snapshot, None)

    def compute_gradient(self, data: Dataset, order: Array) -> tuple[float, dict[str, Array]]:
        """Return the mean loss of the rows in `order`, and its gradient in float64.

        The next call may overwrite the gradient's arrays.
        """
        cached = self._get_plan(data, min(self.batch_size, len(order)), False)
        plan = cached.plan
        counters, options = np.zeros(len(self.model.counters)), _GRADIENT_ONLY
        if len(order) <= self.batch_size and plan.dtype == FLOAT64 and not data.is_weighted:
            self._run(data, data, cached, order, counters, options)
            return float(counters[LOSS] / counters[WEIGHT]), plan.gradients
        sums = {name: np.zeros(gradient.shape) for name, gradient in plan.gradients.items()}
        for start, stop in iterate_spans(0, len(order), self.batch_size, self.min_batch_size):
            earlier_weight = counters[WEIGHT]
            self._run(data, data, cached, order[start:stop], counters, options)
            if weight := float(counters[WEIGHT] - earlier_weight):
                for name, gradient in plan.gradients.items():
                    sums[name] += weight * gradient
        total = counters[WEIGHT] or 1.0
        return float(counters[LOSS] / total), {name: sums[name] / total for name in sums}

    def make_divergence_error(self) -> FloatingPointError:
        return FloatingPointError(
            f"training diverged in epoch {self.model.history.epoch_count + 1}: the loss or the "
            "weights are no longer finite. The network is as it was before that epoch. Lower the "
            "learning rate, or standardize the inputs."
        )

    def _get_step_options(
        self, learning_rate: float, mean_weight: float
    ) -> tuple[StepOptions, int]:
        """Return the options, and the seed of the shuffles."""
        model, optimizer = self.model, self.model.optimizer
        key = learning_rate, mean_weight, optimizer, self.conventions, model.seed
        cached = model.cache.get(StepOptions)
        if cached is None or cached[0] != key:
            conventions = self.conventions._asdict()
            del conventions["scales_momentum"]
            options = StepOptions(
                optimizer.get_native_settings(learning_rate),
                derive_seed(model.seed, DROPOUT_STREAM),
                mean_weight=mean_weight,
                clip_norm=optimizer.clip_norm,
                average_decay=optimizer.average_decay,
                **conventions,
            )
            cached = key, (options, derive_seed(model.seed, SHUFFLE_STREAM))
            model.cache[StepOptions] = cached
        result: tuple[StepOptions, int] = cached[1]
        return result

    def _begin_epoch(
        self, data: DataSource, learning_rate: float, key: str
    ) -> tuple[Snapshot, int]:
        """Return the snapshot, and the rows that an interrupted epoch has done."""
        model = self.model
        snapshot: Snapshot | None = model.cache.get(Snapshot)
        if not (
            snapshot
            and snapshot.layout is model.parameters.layout
            and snapshot.moments is model.moments
        ):
            model.match_moments()
            snapshot = model.cache[Snapshot] = Snapshot(model)
        snapshot.save(data)
        self._undo_state = snapshot, model.counters.tolist(), model.epoch_key
        if key and key == model.epoch_key:
            return snapshot, int(model.counters[ROWS])
        model.counters[ROWS:], model.epoch_key = 0.0, key
        if self.conventions.scales_momentum and model.history.epoch_count:
            last_rate = model.history.columns["learning_rate"][model.history.epoch_count - 1]
            for velocity in model.moments.values() if last_rate != learning_rate else ():
                velocity *= last_rate / learning_rate
        return snapshot, 0

    def _restore(self, snapshot: Snapshot, counters: list[float], epoch_key: str) -> None:
        snapshot.restore()
        self.model.counters[:], self.model.epoch_key = counters, epoch_key

    def _get_plan(self, data: Dataset, batch_rows: int, updates: bool) -> CachedPlan:
        model, store = self.model, self.model.parameters
        moments, csr_inputs = model.moments if updates else None, model.find_csr_inputs(data)
        key = store.layout, kernels[model.dtype], data.targets.dtype, csr_inputs, self.batch_size
        cached: CachedPlan | None = model.cache.get(CachedPlan)
        if (
            cached
            and cached.key == key
            and cached.moments is moments
            and batch_rows <= cached.plan.batch_size
        ):
            return cached
        graph, constants = get_training_graph(model, get_target_spec(data), csr_inputs)
        first, second = (
            {n.removeprefix(prefix): m for n, m in (moments or {}).items() if n.startswith(prefix)}
            for prefix in ("first.", "second.")
        )
        plan = TrainingPlan(
            *(graph, model.dtype, store.arrays | constants, first, second, batch_rows),
            min_batch_size=min(self.min_batch_size, batch_rows),
            weight_input=ROW_WEIGHTS,
            averages=store.averages,
            class_tree=model.loss.tree,
            loss_function=model.loss.function,
        )
        step_work = plan.row_work + 1000 * len(plan.graph.nodes)
        cached = model.cache[CachedPlan] = CachedPlan(plan, key, moments, csr_inputs, step_work)
        return cached

    def _get_call_rows(self, cached: CachedPlan, data: Dataset) -> int:
        batch_size, csr_inputs = cached.plan.batch_size, cached.csr_inputs
        width = 1 + data.targets.get_staged_width(False)
        width += sum(c.get_staged_width(name in csr_inputs) for name, c in data.features.items())
        by_work = int(CALL_WORK / ((3 * batch_size + 50) * cached.step_work))
        return batch_size * max(1, min(by_work, CHUNK_SIZE // (batch_size * width)))

    def _run(
        self,
        data: DataSource,
        piece: Dataset,
        cached: CachedPlan,
        order: Array,
        counters: Array,
        options: StepOptions,
    ) -> None:
        sources = _get_sources(piece, order, cached.csr_inputs)
        status = self.model.parameters.write(
            cached.plan.run, sources, len(order), counters, options
        )
        if status is not _OK:
            if status == StepStatus.INVALID_INPUT:
                data.check_finite()
            raise self.make_divergence_error()


def _get_sources(data: Dataset, order: Array, csr_inputs: tuple[str, ...]) -> dict[str, RowSource]:
    sources: dict[str, RowSource] = {
        TARGETS: data.targets.get_source(order),
        ROW_WEIGHTS: (data.get_weights(order), None),
    }
    for name, column in data.features.items():
        sources[name] = column.read_csr(order) if name in csr_inputs else column.get_source(order)
    return sources
