"""What a network's outputs stand for: from a user's targets to the loss's, and from scores back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastnn._data.columns import (
    INT64,
    Column,
    RowStorage,
    convert_rows,
    count_rows,
    iterate_chunks,
    read_rows,
)
from fastnn._data.labels import LabelEncoder, check_class_count, convert_labels, find_classes
from fastnn._data.tables import ColumnSchema, convert_keyed, get_schema
from fastnn._dispatch import kernels
from fastnn._inference.definition import OutputHead
from fastnn._network.batches import Batch, BatchSource
from fastnn._ops.loss_validation import check_targets
from fastnn._ops.sparse import is_sparse, validate_sparse
from fastnn._training.losses import get_loss_info
from fastnn._types import Array, DType, Shape

MAX_SEPARATE_UNITS = 64  # more target columns are taken to have one unit, as pixels do
UNBOUNDED_LOSSES = ("squared_error", "absolute_error", "huber", "quantile")


@dataclass(frozen=True)
class Task:
    """With `labels`, a row's target is a class. Otherwise it is an array of `target_shape`."""

    loss: str
    labels: LabelEncoder | None = None
    target_shape: Shape = ()
    output_shape: Shape = ()  # of a row's prediction, without labels
    schema: ColumnSchema | None = None  # of the targets
    label_values: Array | None = None  # what stands for no and yes in a multi-label target
    predicts_values: bool = False  # also under a loss for yes or no
    has_common_unit: bool = False

    @cached_property
    def output_count(self) -> int:
        if self.labels is None:
            return math.prod(self.output_shape)
        return 1 if self.is_binary else len(self.labels.classes)

    @cached_property
    def is_binary(self) -> bool:
        return self.labels is not None and get_loss_info(self.loss).family == "binary"

    @cached_property
    def head(self) -> OutputHead:
        """Without the tree, which reads the model's arrays."""
        family, _, link = get_loss_info(self.loss)
        if self.labels is not None:
            link = "softmax" if family == "custom" else link
            return OutputHead(
                "binary" if self.is_binary else "multiclass", link, self.labels.classes
            )
        shape = self.output_shape if len(self.output_shape) > 1 else None
        if family == "binary" and not self.predicts_values:
            return OutputHead("multilabel", link, self.label_values, prediction_shape=shape)
        is_flat = not self.output_shape
        return OutputHead("regression", link or "identity", None, is_flat, prediction_shape=shape)

    @cached_property
    def encoded_head(self) -> OutputHead:
        """It predicts class indices, or a matrix."""
        return replace(self.head, classes=None, flat=False, prediction_shape=None)

    @cached_property
    def score_name(self) -> str:
        return "r2" if self.head.task == "regression" else "accuracy"

    def encode_targets(self, batch: Batch, dtype: DType, options: Mapping[str, Any]) -> Column:
        """Validate the targets of the rows that have weight. `options` are the loss's."""
        if self.labels is not None and not _holds_probabilities(self.loss, batch):
            codes = self.labels.encode("y", _read_labels(batch))
            if not isinstance(batch.rows, int):
                codes, present_codes = np.zeros(batch.x.shape[0], codes.dtype), codes
                codes[batch.rows] = present_codes
            return Column(codes, dtype if self.is_binary else INT64)
        shape = self.target_shape if self.labels is None else (self.output_count,)
        column = Column(_read_numbers(batch, self.schema), dtype, schema=self.schema)
        if (
            batch.target_shape not in (shape, (math.prod(shape),))
            and column.width * math.prod(shape) > 1
        ):
            raise ValueError(
                f"y must have rows of shape {shape}, as in the first fit, got {batch.target_shape}"
            )
        if get_loss_info(self.loss).family != "custom":
            check_numeric_targets("y", self.loss, column, batch.sample_weight, options)
        return column

    def resolve_loss_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Check the options against the outputs, and order output weights that are keyed."""
        if self.labels is None and self.output_shape != _get_output_shape(
            self.target_shape, options
        ):
            raise ValueError("loss_options cannot change the number of outputs after the first fit")
        if (weights := options.get("output_weight")) is None:
            return dict(options)
        width = math.prod(self.target_shape)
        if isinstance(weights, dict):
            names = self.schema.keys if self.schema else list(map(str, range(width)))
            weights = convert_keyed("output_weight", weights, np.array(names, object), 1.0).tolist()
        if len(weights) != width or not any(weights):
            raise ValueError(
                f"output_weight must have {width} values, one per target column and not all 0, "
                f"got {weights!s:.200}"
            )
        return {**options, "output_weight": weights}


def check_numeric_targets(
    name: str, loss: str, column: Column, weights: Array | None, options: Mapping[str, Any]
) -> None:
    """Rows without weight are exempt, and so is NaN if the loss masks it."""
    is_plain = column.is_zero_copy and column.dtype.kind == "f" and loss in UNBOUNDED_LOSSES
    if is_plain and kernels[column.dtype].are_finite([column.values]):
        return
    for span in iterate_chunks(int(column.values.shape[0]), column.width):
        assert isinstance(span, slice)
        chunk = column.read(span).reshape(-1, column.width)
        valid_value = 1 / column.width if loss == "cross_entropy" else 1
        if weights is not None:
            chunk = np.where(weights[span, None] > 0, chunk, valid_value)
        if options.get("mask_missing"):
            chunk = np.where(np.isnan(chunk), valid_value, chunk)
        try:
            check_targets(loss, name, chunk, span.start)
        except ValueError as error:
            raise ValueError(f"{error}{_create_advice(loss, column, chunk)}") from None


def _create_advice(loss: str, column: Column, chunk: Array) -> str:
    if loss == "cross_entropy":
        return ". Several labels a row need loss='sigmoid_cross_entropy', and numbers another loss"
    if np.isfinite(chunk).all() or not column.schema:
        return ""
    return f" (column {column.schema.names[int(np.isfinite(chunk).argmin()) % column.width]!r:.80})"


def infer_task(
    loss: str,
    options: Mapping[str, Any],
    first: Batch,
    source: BatchSource,
    classes: Iterable[object] | None,
) -> Task:
    """`first` is the first batch of `source` that has rows."""
    family = get_loss_info(loss).family
    if _holds_probabilities(loss, first):
        labels = LabelEncoder(_get_column_classes(first.target_shape[0], classes))
        return Task(loss, labels, schema=get_schema(first.y, "y"))
    if family == "custom" and classes is None:
        is_vector = not first.target_shape and "output_count" not in options
        holds_labels = is_vector and np.asarray(first.y).dtype.kind != "f"
    else:
        holds_labels = family in ("classes", "custom") or (
            family == "binary" and not first.target_shape
        )
    if holds_labels:
        return Task(loss, LabelEncoder(_find_all_classes(family, source, classes)))
    if classes is not None:
        raise ValueError("classes= goes with one label per row, which y does not hold")

    shape = first.target_shape
    if 0 in shape:
        raise ValueError(f"y must have at least one value per row, got rows of shape {shape}")
    task = Task(loss, None, shape, _get_output_shape(shape, options), get_schema(first.y, "y"))
    targets = _read_numbers(first, None)
    index = np.arange(min(first.rows, 8)) if isinstance(first.rows, int) else first.rows[:8]
    x_values, y_values = (read_rows(values, index).ravel() for values in (first.x, targets))
    is_autoencoder = np.array_equal(x_values, y_values)
    if family != "binary":
        has_common_unit = is_autoencoder or len(shape) > 1 or math.prod(shape) > MAX_SEPARATE_UNITS
        return replace(task, has_common_unit=has_common_unit)
    found = set[str]().union(*source.map(_classify_values))
    if loss == "sigmoid_cross_entropy" and (is_autoencoder or "fraction" in found):
        return replace(task, predicts_values=True)
    if "negative" in found or targets.dtype == bool:
        return replace(
            task, label_values=np.array([-1, 1] if "negative" in found else [False, True])
        )
    return task


def _get_output_shape(target_shape: Shape, options: Mapping[str, Any]) -> Shape:
    if "output_count" in options:
        return (options["output_count"],)
    return (*target_shape, *np.shape(options.get("quantile", 0)))


def _holds_probabilities(loss: str, batch: Batch) -> bool:
    return loss == "cross_entropy" and len(batch.target_shape) == 1 and batch.target_shape[0] > 1


def _read_labels(batch: Batch) -> Array:
    """Return the labels of the rows that have weight."""
    y = batch.y
    if isinstance(batch.rows, int):
        return convert_labels("y", y)
    if isinstance(y, (list, tuple)):
        return convert_labels("y", [y[row] for row in batch.rows])
    return convert_labels("y", np.asanyarray(y)[batch.rows])


def _read_numbers(batch: Batch, schema: ColumnSchema | None) -> RowStorage:
    y = batch.y
    return validate_sparse("y", y) if is_sparse(y) else convert_rows("y", y, schema)


def _classify_values(batch: Batch) -> set[str]:
    found, targets = set(), _read_numbers(batch, None)
    for index in iterate_chunks(batch.rows, math.prod(batch.target_shape)):
        chunk = read_rows(targets, index)
        if (chunk < 0).any():
            found.add("negative")
        if ((chunk > 0) & (chunk < 1)).any():
            found.add("fraction")
    return found


def _find_all_classes(family: str, source: BatchSource, classes: Iterable[object] | None) -> Array:
    name = "y" if classes is None else "classes"
    if classes is None:
        parts: list[Array] = []
        row_count = 0
        for part, count in source.map(lambda b: (_find_batch_classes(b), count_rows(b.rows))):
            parts += [part] if count else []
            row_count += count
            if sum(map(len, parts)) > 2 * len(parts[0] if parts else ()):
                parts = [find_classes(name, np.concatenate(parts))]
        found = parts[0] if len(parts) == 1 else find_classes(name, np.concatenate(parts))
        check_class_count(name, found, row_count)
    else:
        found = find_classes(name, convert_labels(name, classes))
    if len(found) < 2:
        raise ValueError(f"{name} has only the classes {found}; list two or more in classes=")
    if family == "binary" and len(found) > 2:
        raise ValueError(
            f"{name} has {len(found)} classes, but this loss takes two, or a matrix with a column "
            "for each label"
        )
    return found


def _find_batch_classes(batch: Batch) -> Array:
    return find_classes("y", _read_labels(batch))


def _get_column_classes(column_count: int, classes: Iterable[object] | None) -> Array:
    if classes is None:
        return np.arange(column_count)
    given = convert_labels("classes", classes)
    found = find_classes("classes", given)
    if len(given) != column_count or not np.array_equal(given, found):
        raise ValueError("classes must name y's columns, and be distinct and sorted")
    return found
