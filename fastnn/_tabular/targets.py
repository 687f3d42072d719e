"""The kinds of targets: their encoding, their loss, and the meaning of an ensemble's scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from fastnn._data.labels import LabelEncoder, check_class_count, convert_labels, find_classes
from fastnn._data.raw_columns import read_table
from fastnn._data.tables import (
    ColumnSchema,
    convert_numeric,
    describe_column,
    is_table,
    select_columns,
)
from fastnn._inference.definition import OutputHead
from fastnn._types import FLOAT32, FLOAT64, Array, DType
from fastnn.preprocessing import Standardize

REGRESSION_ADVICE = "Unknown label type: use TabularRegressor for a numeric target"
MIN_PRIOR = 1e-6


def is_matrix(y: Any) -> bool:
    if is_table(y):
        return True
    return len(y.shape if hasattr(y, "shape") else np.asarray(y, object).shape) == 2


def read_labels(name: str, y: object, schema: ColumnSchema | None) -> list[Array]:
    """Return the labels of each output."""
    y = select_columns(name, y, schema)
    if not is_matrix(y):
        return [convert_labels(name, y)]
    columns = read_table(y).columns
    return [
        convert_labels(name, c if isinstance(c, np.ndarray) else c.to_native()) for c in columns
    ]


def read_values(name: str, y: object, schema: ColumnSchema | None) -> list[Array]:
    """Return the float64 values of each output."""
    values = np.asarray(convert_numeric(name, y, schema), FLOAT64)
    if values.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), got {values.shape}")
    return [values] if values.ndim == 1 else list(values.T)


def check_values(name: str, columns: list[Array], rows: Array, schema: ColumnSchema | None) -> None:
    """Raise if a number is not finite. `rows` has the row number of each element."""
    for index, values in enumerate(columns):
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            position = is_finite.argmin()
            value = "NaN" if np.isnan(values[position]) else values[position]
            where = f", {describe_column(schema, index)}" if len(columns) > 1 else ""
            raise ValueError(
                f"{name} must be finite, but has {value} in row {rows[position]}{where}"
            )


@dataclass(frozen=True)
class ValueTarget:
    """Numbers, standardized per output."""

    loss_name: ClassVar[str] = "squared_error"
    mean: Array
    scale: Array
    is_flat: bool

    def fit_scaling(self, matrix: Array, weights: Array | None) -> ValueTarget:
        scaler = Standardize().fit(matrix, sample_weight=weights)
        return ValueTarget(np.array(scaler.mean_), np.array(scaler.scale_), self.is_flat)

    def encode(self, name: str, columns: list[Array]) -> Array:
        _check_output_count(name, columns, len(self.mean))
        return np.stack(columns, axis=1)

    def standardize(self, matrix: Array) -> Array:
        return np.ascontiguousarray((matrix - self.mean) / self.scale, FLOAT32)

    def compute_prior(self, targets: Array, weights: Array | None) -> Array:
        return np.asarray(np.average(targets.astype(FLOAT64), 0, weights))

    def get_head(self) -> OutputHead:
        return OutputHead("regression", "identity", flat=self.is_flat)


@dataclass(frozen=True)
class ClassTarget:
    """One class per row, with a softmax over the classes."""

    loss_name: ClassVar[str] = "cross_entropy"
    encoder: LabelEncoder

    @property
    def classes(self) -> Array:
        return self.encoder.classes

    @property
    def encoders(self) -> tuple[LabelEncoder, ...]:
        return (self.encoder,)

    def encode(self, name: str, labels: list[Array]) -> Array:
        _check_output_count(name, labels, 1)
        return self.encoder.encode(name, labels[0]).astype(np.int64)

    def compute_prior(self, targets: Array, weights: Array | None) -> Array:
        totals = np.bincount(targets, weights, len(self.classes))
        return np.asarray(np.log(np.maximum(totals / totals.sum(), MIN_PRIOR)))

    def get_head(self) -> OutputHead:
        return OutputHead("multiclass", "softmax", self.classes)


@dataclass(frozen=True)
class MultilabelTarget:
    """A matrix of 0 and 1, with a logistic score per column."""

    loss_name: ClassVar[str] = "sigmoid_cross_entropy"
    output_count: int
    dtype: DType

    @property
    def classes(self) -> Array:
        return np.arange(self.output_count)

    @property
    def encoders(self) -> tuple[LabelEncoder, ...]:
        return (LabelEncoder(np.arange(2)),) * self.output_count

    def encode(self, name: str, labels: list[Array]) -> Array:
        _check_output_count(name, labels, self.output_count)
        encoder = self.encoders[0]
        return np.stack([encoder.encode(name, column) for column in labels], 1).astype(FLOAT32)

    def compute_prior(self, targets: Array, weights: Array | None) -> Array:
        return _compute_log_odds(targets, weights)

    def get_head(self) -> OutputHead:
        classes = None if self.dtype == np.int64 else np.arange(2).astype(self.dtype)
        return OutputHead("multilabel", "logistic", classes)


@dataclass(frozen=True)
class MultioutputTarget:
    """A class per row and output, with a logistic score for each class of each output."""

    loss_name: ClassVar[str] = "sigmoid_cross_entropy"
    encoders: tuple[LabelEncoder, ...]

    @property
    def classes(self) -> list[Array]:
        return [encoder.classes for encoder in self.encoders]

    def encode(self, name: str, labels: list[Array]) -> Array:
        _check_output_count(name, labels, len(self.encoders))
        indicators = [
            encoder.encode(name, column)[:, None] == np.arange(len(encoder.classes))
            for encoder, column in zip(self.encoders, labels, strict=True)
        ]
        return np.concatenate(indicators, axis=1).astype(FLOAT32)

    def compute_prior(self, targets: Array, weights: Array | None) -> Array:
        return _compute_log_odds(targets, weights)

    def get_head(self) -> OutputHead:
        return OutputHead("multioutput", "logistic", output_classes=tuple(self.classes))


LabelTarget: TypeAlias = ClassTarget | MultilabelTarget | MultioutputTarget
Target: TypeAlias = ValueTarget | LabelTarget


def fit_label_target(labels: list[Array]) -> LabelTarget:
    classes = [find_classes("y", column, REGRESSION_ADVICE) for column in labels]
    for values in classes:
        check_class_count("y", values, len(labels[0]), f"{REGRESSION_ADVICE}, or strings as labels")
    if len(labels) == 1:
        return ClassTarget(LabelEncoder(classes[0]))
    if all(c.dtype.kind in "biuf" and c[0] >= 0 and c[-1] <= 1 for c in classes):
        return MultilabelTarget(len(labels), np.result_type(*classes))
    return MultioutputTarget(tuple(map(LabelEncoder, classes)))


def _check_output_count(name: str, labels: list[Array], count: int) -> None:
    if len(labels) != count:
        raise ValueError(f"{name} must have {count} outputs, got {len(labels)}")


def _compute_log_odds(targets: Array, weights: Array | None) -> Array:
    fractions = np.clip(np.average(targets.astype(FLOAT64), 0, weights), MIN_PRIOR, 1 - MIN_PRIOR)
    return np.asarray(np.log(fractions / (1 - fractions)))
