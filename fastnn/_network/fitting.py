"""One call of `fit` or `partial_fit`: from a user's data to the epoch loop."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnn._data.columns import count_rows, is_plain_matrix
from fastnn._data.dataset import (
    ClassWeight,
    Dataset,
    DataSource,
    balance_classes,
    convert_class_weight,
)
from fastnn._data.labels import convert_labels, find_classes
from fastnn._data.split import split_by_hash, split_rows
from fastnn._data.stream import BatchStream
from fastnn._network.batches import Batch, BatchSource, is_batch_source, prefix_errors
from fastnn._network.building import adapt_model, create_model, create_pipeline, sum_class_weights
from fastnn._network.evaluation import DEFAULT_METRIC, Metric, evaluate_model
from fastnn._network.features import INPUT, FeaturePipeline
from fastnn._network.model import DataStatistics, NetworkModel
from fastnn._network.settings import Settings
from fastnn._network.task import Task, infer_task
from fastnn._ops.hierarchical.tree import Tree
from fastnn._ops.scalars import validate_float, validate_integer
from fastnn._training import EarlyStopping, EpochLoop, Trainer, open_progress_bar
from fastnn._training.history import Record
from fastnn._training.model import SPLIT_STREAM, derive_seed
from fastnn._types import Array
from fastnn.preprocessing import Step
from fastnn.schedules import Schedule

MAX_POOLED_ROWS = 10_000  # in the mean weight of `partial_fit` calls, which may drift
EMPTY_STATISTICS = DataStatistics()


@dataclass(slots=True)
class FitOptions:
    """`Network.fit` documents the fields."""

    epochs: int
    batch_size: int
    shuffle: bool
    class_weight: ClassWeight | None
    classes: Iterable[object] | None
    validation: Any = None
    metric: Metric = DEFAULT_METRIC
    patience: int | None = None
    min_delta: float = 0.0
    schedule: Schedule | None = None
    callback: Callable[[Record], object] | None = None
    progress: bool | None = False
    is_incremental: bool = True

    def __post_init__(self) -> None:
        self.epochs = validate_integer("epochs", self.epochs, 0)
        self.batch_size = validate_integer("batch_size", self.batch_size, 1)
        self.min_delta = validate_float("min_delta", self.min_delta)
        if self.patience is not None:
            self.patience = validate_integer("patience", self.patience, 1)
        if not (self.schedule is None or callable(self.schedule)):
            raise TypeError(
                f"schedule must be a function such as fastnn.schedules.cosine({self.epochs}), "
                f"got {self.schedule!r}"
            )


@dataclass(slots=True)
class Encoder:
    """Turns batches into data sets."""

    settings: Settings
    task: Task
    features: FeaturePipeline
    class_weight: Array | None = None

    def encode(self, batch: Batch) -> Dataset:
        column = self.features.create_column(batch.x, batch.schema)
        targets = self.task.encode_targets(batch, column.dtype, self.settings.loss_options)
        return self.apply_weights(
            Dataset({INPUT: column}, targets, batch.sample_weight, None, batch.rows)
        )

    def apply_weights(self, data: Dataset) -> Dataset:
        data.class_weight = self.class_weight
        if self.class_weight is not None and data.targets.values.ndim != 1:
            raise ValueError("class_weight needs one label per row; use sample_weight")
        return data.select(data.rows) if data.is_weighted else data

    def read(self, source: BatchSource) -> DataSource:
        if source.is_stream:
            return BatchStream(lambda: source.map(self.encode))
        return next(source.map(self.encode))


def try_plain_partial_fit(
    model: NetworkModel, x: object, y: object, batch_size: int, shuffle: bool, classes: object
) -> bool:
    """Train on unweighted arrays, unless the call has to update more than the weights.

    For one small batch, the general path takes longer than the step.
    """
    statistics, labels = model.statistics, model.task.labels
    if not (
        is_plain_matrix(x)
        and type(y) is np.ndarray
        and y.shape[:1] == x.shape[:1] != (0,)
        and not (statistics.warmup_rows or statistics.weighted_rows or statistics.loss_key)
        and (classes is None or (labels and labels.has_classes(classes)))
    ):
        return False
    batch = Batch(x, None, y, y.shape[1:], None, len(x))
    targets = model.task.encode_targets(batch, model.dtype, model.settings.loss_options)
    data = Dataset({INPUT: model.features.create_column(x, None)}, targets, None, None, len(x))
    trainer = Trainer(model, validate_integer("batch_size", batch_size, 1))
    EpochLoop(trainer, data, 1, shuffles=shuffle, is_incremental=True).run()
    return True


class Fit:
    """Prepares the data. `run` then either completes an epoch or leaves `model` as it was."""

    def __init__(
        self,
        options: FitOptions,
        source: BatchSource,
        settings: Settings,
        model: NetworkModel | None,
        steps: Sequence[Step],
    ) -> None:
        self.options, self.source, self.model = options, source, model
        self.statistics = model.statistics if model else EMPTY_STATISTICS
        if model:
            self.seed, self.encoder = model.seed, Encoder(settings, model.task, model.features)
            if options.classes is not None:
                _check_classes(model.task, options.classes)
        else:
            self.seed = int.from_bytes(os.urandom(8)) if settings.seed is None else settings.seed
            first = next((b for b in source.map(lambda b: b) if count_rows(b.rows)), None)
            if first is None:
                raise _make_empty_error(source)
            task = infer_task(
                settings.loss_name, settings.loss_options, first, source, options.classes
            )
            self.encoder = Encoder(settings, task, create_pipeline(settings, task, first, steps))
        if options.metric is not DEFAULT_METRIC:
            options.metric.check(self.encoder.task)
        self.training, self.validation = self._read_data()

    def create_model(self, tree: Tree | str) -> NetworkModel:
        encoder = self.encoder
        model = create_model(
            *(encoder.settings, encoder.task, encoder.features, tree, self.seed),
            *(self.training, self.options.is_incremental),
        )
        warmup = {n: getattr(model.statistics, n) for n in ("warmup_rows", "target_moments")}
        self.statistics = replace(self.statistics, **warmup)
        return model

    def run(self, model: NetworkModel) -> None:
        old_state, epoch_count = vars(model).copy(), model.history.epoch_count
        undo: list[Callable[[], None]] = []
        try:
            model.statistics = self.statistics
            if self.model:
                adapt_model(model, self.training, self.options.is_incremental, undo)
            if self.validation:
                with prefix_errors(self.validation_prefix):
                    self.validation.check_finite()
            self._run_loop(model)
        except Exception:
            if model.history.epoch_count == epoch_count:
                vars(model).update(old_state)
                for function in reversed(undo):
                    function()
            raise

    @property
    def validation_prefix(self) -> str:
        given = self.options.validation
        is_data = np.iterable(given) and not isinstance(given, str)
        return "in validation: " if is_data else ""

    def _read_data(self) -> tuple[DataSource, DataSource | None]:
        options, encoder, source = self.options, self.encoder, self.source
        given, fraction = options.validation, 0.0
        if not (given is None or self.validation_prefix):
            fraction = validate_float("validation", given, 0.0, 1.0)
        is_balanced = isinstance(options.class_weight, str) and options.class_weight == "balanced"
        labels = encoder.task.labels
        if options.class_weight is not None:
            if labels is None:
                raise ValueError("class_weight needs one label per row; use sample_weight")
            encoder.class_weight = np.ones(len(labels.classes))
            if not is_balanced:
                encoder.class_weight = convert_class_weight(options.class_weight, labels.classes)
        training, validation = self._split(fraction) if fraction else (encoder.read(source), None)
        if not training.row_count:
            raise _make_empty_error(source)
        if is_balanced and labels:
            totals = sum_class_weights(training, len(labels.classes))
            if options.is_incremental and self.statistics.class_totals is not None:
                totals += self.statistics.class_totals
            self.statistics = replace(self.statistics, class_totals=totals)
            encoder.class_weight = balance_classes(totals)
            training, validation = (
                self._reweight(training),
                validation and self._reweight(validation),
            )
        if given is not None and self.validation_prefix:
            with prefix_errors(self.validation_prefix):
                validation = self._read_validation()
        if validation and not validation.row_count:
            raise ValueError("the validation rows have no weight, or there are none")
        if not validation and options.metric.name != "loss":
            raise ValueError("a metric other than 'loss' needs validation=")
        if training.mean_weight or self.statistics.weighted_rows:
            self._pool_mean_weight(training)
        return training, validation

    def _split(self, fraction: float) -> tuple[DataSource, DataSource]:
        seed, encoder = derive_seed(self.seed, SPLIT_STREAM), self.encoder
        if self.source.is_stream:

            def read_part(part: int) -> Iterator[Dataset]:
                for data in self.source.map(encoder.encode):
                    yield data.select(split_by_hash(data, fraction, seed)[part])

            return BatchStream(lambda: read_part(0)), BatchStream(lambda: read_part(1))
        data, labels = next(self.source.map(encoder.encode)), encoder.task.labels
        hashes = self.statistics.trained_hashes
        class_count = len(labels.classes) if labels and data.targets.values.ndim == 1 else 0
        if self.model and self.model.statistics.has_unstratified_split:
            class_count = 0
        split = split_rows(data, fraction, seed, class_count, hashes)
        self.statistics = replace(self.statistics, trained_hashes=split.trained_hashes)
        return data.select(split.training_rows), data.select(split.validation_rows)

    def _reweight(self, data: DataSource) -> DataSource:
        if isinstance(data, BatchStream):  # its batches are encoded in each pass
            return BatchStream(data.read_batches)
        assert isinstance(data, Dataset)
        return self.encoder.apply_weights(data)

    def _read_validation(self) -> DataSource:
        given = self.options.validation
        if is_batch_source(given):
            return self.encoder.read(BatchSource(given))
        if len(given) not in (2, 3) or given[1] is None:
            raise ValueError("expected (x, y), (x, y, sample_weight), batches or a fraction")
        return self.encoder.read(BatchSource(*given))

    def _pool_mean_weight(self, data: DataSource) -> None:
        """Compare weights with those of earlier pieces too: within one row, they would cancel."""
        old, row_count, total = self.statistics, 0.0, 0.0
        if data.mean_weight and self.options.is_incremental:
            kept_rows = min(old.weighted_rows, MAX_POOLED_ROWS)
            row_count = kept_rows + data.row_count
            total = data.row_count * data.mean_weight
            total += kept_rows and old.total_weight * (kept_rows / old.weighted_rows)
            data.mean_weight = total / row_count
        self.statistics = replace(old, weighted_rows=row_count, total_weight=total)

    def _run_loop(self, model: NetworkModel) -> None:
        options, training, validation = self.options, self.training, self.validation
        loop = EpochLoop(Trainer(model, options.batch_size), training, options.epochs)
        loop.shuffles, loop.is_incremental = options.shuffle, options.is_incremental
        if options.is_incremental:
            self._set_loss_key(model, "")
            loop.run()
            return
        fingerprints = [data.compute_fingerprint() for data in (training, validation) if data]
        watched = f"validation_{options.metric.name}" if validation else "loss"
        self._set_loss_key(
            model, f"{bool(validation)} {fingerprints[-1]}" if options.schedule else ""
        )
        loop.resume_key = f"{fingerprints[0]} {bool(options.shuffle)}"
        loop.schedule = options.schedule
        loop.first_comparable_epoch = model.statistics.first_comparable_epoch
        if validation:
            loop.validate = lambda: self._validate(model, validation)
        if options.patience is not None:
            function = options.metric.function
            key = [watched, *fingerprints]
            key += [getattr(function, "__qualname__", "")] if callable(function) else []
            loop.early_stopping = EarlyStopping(
                *(watched, options.patience, options.min_delta, options.metric.maximizes),
                # Random weights can tie with trained ones on a coarse metric such as accuracy.
                includes_start=self.model is not None or options.metric.name == "loss",
                key=" ".join(key),
            )
        with open_progress_bar(options.progress, options.epochs * training.row_count) as bar:

            def finish_epoch(record: Record) -> object:
                if bar is not None:
                    bar.set_postfix(
                        epoch=model.history.epoch_count, **_format_record(record), refresh=False
                    )
                return options.callback and options.callback(record)

            loop.callback, loop.callback_reads_model = finish_epoch, options.callback is not None
            loop.on_rows = None if bar is None else bar.update
            loop.run()

    def _set_loss_key(self, model: NetworkModel, key: str) -> None:
        if key != model.statistics.loss_key and self.options.epochs:
            epoch = model.history.epoch_count
            model.statistics = replace(model.statistics, loss_key=key, first_comparable_epoch=epoch)

    def _validate(self, model: NetworkModel, data: DataSource) -> Record:
        metric = self.options.metric
        results = model.parameters.read(evaluate_model, model, data, metric)
        if self.options.patience is not None and math.isnan(results[metric.name]):
            raise ValueError(f"early stopping cannot watch validation_{metric.name}, which is NaN")
        return {f"validation_{name}": value for name, value in results.items()}


def _check_classes(task: Task, classes: Iterable[object]) -> None:
    known = task.labels.classes if task.labels else None
    if task.labels and task.labels.has_classes(classes):
        return
    if known is None or not np.array_equal(
        find_classes("classes", convert_labels("classes", classes)), known
    ):
        raise ValueError(f"classes must be those of the first fit, {known!s:.200}")


def _make_empty_error(source: BatchSource) -> ValueError:
    if any(source.map(lambda batch: batch.x.shape[0])):
        return ValueError("the training rows have no weight: their weights are all zeros")
    return ValueError("x has no rows")


def _format_record(record: Record) -> dict[str, str]:
    return {
        name.replace("validation_", "val_"): f"{value:.4g}"
        for name, value in record.items()
        if name != "learning_rate"
    }
