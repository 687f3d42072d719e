"""The loop over epochs: schedule, validation, early stopping and callback."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass

import numpy as np

from fastnn._data.dataset import DataSource
from fastnn._ops.scalars import validate_float
from fastnn._training.batch_norm import Recalibration
from fastnn._training.early_stopping import EarlyStopping
from fastnn._training.history import Record
from fastnn._training.trainer import Trainer
from fastnn._types import Array
from fastnn.schedules import Schedule, StepSchedule


@dataclass(slots=True)
class EpochLoop:
    """Runs up to `epochs` epochs. Each is recorded in the model's history, or else undone.

    After KeyboardInterrupt the model keeps the steps made so far. A loop with the same `resume_key`
    begins by finishing that epoch.
    """

    trainer: Trainer
    data: DataSource
    epochs: int
    _: KW_ONLY
    shuffles: bool = True
    get_order: Callable[[], Array] | None = None  # each epoch's int64 row indices
    get_learning_rate: Callable[[], float] | None = None  # instead of the optimizer's
    schedule: Schedule | None = None
    first_comparable_epoch: int = 0  # where the losses that a schedule may compare begin
    # From an epoch's loss and penalty to more values, which the history does not record.
    measure: Callable[[float, float], Record] | None = None
    validate: Callable[[], Record] | None = None  # the record's "validation_" entries
    early_stopping: EarlyStopping | None = None
    callback: Callable[[Record], object] | None = None  # stops the loop by returning True
    callback_reads_model: bool = True
    on_rows: Callable[[int], object] | None = None
    is_incremental: bool = False  # `data` is one piece of a larger data set
    resume_key: str = ""
    _recalibration: Recalibration | None = None
    _has_stale_statistics: bool = False

    def run(self) -> None:
        model, stopping = self.trainer.model, self.early_stopping
        if not self.epochs:
            return
        if model.has_batch_norm:
            self._recalibration = Recalibration(model, self.data, self.is_incremental)
        if stopping:
            self._start_early_stopping(stopping)
        reads_each_epoch = bool(
            self.validate
            or (stopping and stopping.keeps_best)
            or (self.callback and self.callback_reads_model)
        )
        try:
            for remaining_epochs in reversed(range(self.epochs)):
                record = self._run_epoch(reads_each_epoch or not remaining_epochs)
                answer = self.callback and self.callback(record)
                if answer is True or answer is np.True_ or (stopping and stopping.should_stop):
                    break
        except BaseException:
            if self._recalibration and self._has_stale_statistics:
                with suppress(Exception):
                    self._recalibration.apply_after_interrupt()
            raise
        finally:
            if self.epochs > 1:
                self.trainer.release_large_buffers()
        self._update_statistics()
        if stopping and stopping.keeps_best:
            stopping.restore_best(model)

    def _start_early_stopping(self, stopping: EarlyStopping) -> None:
        model = self.trainer.model
        if stopping.key and model.checkpoint and model.checkpoint.key == stopping.key:
            stopping.state = model.checkpoint
        elif stopping.includes_start and self.validate:
            with suppress(FloatingPointError):  # weights that overflow are no candidate
                stopping.update(model, self.validate()[stopping.metric])

    def _run_epoch(self, updates_statistics: bool) -> Record:
        trainer, model, stopping = self.trainer, self.trainer.model, self.early_stopping
        rate = self.get_learning_rate() if self.get_learning_rate else model.optimizer.learning_rate
        recorded_rate = rate * self._get_schedule_factor() if self.schedule else rate
        per_step = self.schedule if isinstance(self.schedule, StepSchedule) else None
        order = self.get_order() if self.get_order else None
        was_stale, self._has_stale_statistics = self._has_stale_statistics, True
        try:
            loss, penalty = trainer.run_epoch(
                self.data,
                rate if per_step else recorded_rate,
                self.shuffles,
                order,
                per_step,
                self.resume_key,
                self.on_rows,
            )
            record = {"loss": loss, "learning_rate": recorded_rate}
            try:
                if updates_statistics:
                    self._update_statistics()
                if self.validate:
                    record.update(self.validate())
            except FloatingPointError:
                raise trainer.make_divergence_error() from None
            values = record | self.measure(loss, penalty) if self.measure else record
            if stopping:
                stopping.update(model, values[stopping.metric])
        except Exception:
            trainer.undo_epoch()
            self._has_stale_statistics = was_stale
            raise
        with model.parameters.lock.lock:
            model.history.append(record)
            model.checkpoint = stopping.state if stopping and stopping.key else None
        return values

    def _get_schedule_factor(self) -> float:
        assert self.schedule is not None
        history, loss_name = self.trainer.model.history, "loss"
        if self.validate:
            loss_name = "validation_loss"
        table = history.get_schedule_history(self.first_comparable_epoch, loss_name)
        return validate_float("the schedule's factor", self.schedule(history.epoch_count, table))

    def _update_statistics(self) -> None:
        if self._recalibration and self._has_stale_statistics:
            self._recalibration.apply()
            self._has_stale_statistics = False
