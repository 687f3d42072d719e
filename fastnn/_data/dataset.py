"""Features with their targets and weights, as training and evaluation read them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastnn._data.columns import (
    INT64,
    Column,
    RowIndex,
    Rows,
    iterate_chunks,
    iterate_spans,
    read_rows,
)
from fastnn._data.tables import convert_keyed
from fastnn._ops.arrays import as_contiguous
from fastnn._ops.loss_validation import check_weights
from fastnn._types import FLOAT64, Array

ClassWeight: TypeAlias = str | Mapping[Any, float] | ArrayLike  # "balanced", by label or by index

WINDOW_BYTES = 2**25  # of out-of-core rows that are loaded and shuffled together
GOLDEN_RATIO = (5**0.5 - 1) / 2


class DataSource(Protocol):
    """A `Dataset` or a `BatchStream`."""

    # The mean of the rows' weights, which makes them repeat counts. With 0, each batch is divided
    # by its own weight.
    mean_weight: float

    @property
    def row_count(self) -> int: ...

    def iterate_pieces(self, batch_size: int = 0, seed: int | None = None) -> Iterable[Dataset]:
        """Yield all rows once. With a `batch_size`, each piece is in memory."""

    def draw_sample(self, row_count: int) -> Dataset:
        """Return at most `row_count` rows from all parts of the data, the same in each call."""

    def compute_fingerprint(self) -> str:
        """Return a string that tells data sets apart, by their size and a few of their rows."""

    def check_finite(self) -> None:
        """Raise a ValueError that names the first feature that is NaN or infinite."""


@dataclass(slots=True)
class Dataset:
    """`rows` of columns of equal length, all validated except for the features' values.

    `features` has a column per graph input. `targets` holds a class index or numbers per row.
    """

    features: Mapping[str, Column]
    targets: Column
    sample_weight: Array | None = None
    class_weight: Array | None = None
    rows: Rows = -1  # all
    mean_weight: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.rows, int) and self.rows < 0:
            self.rows = int(self.targets.values.shape[0])

    @property
    def row_count(self) -> int:
        return self.rows if isinstance(self.rows, int) else len(self.rows)

    @property
    def is_weighted(self) -> bool:
        return self.sample_weight is not None or self.class_weight is not None

    @property
    def columns(self) -> list[Column]:
        return [*self.features.values(), self.targets]

    @property
    def is_out_of_core(self) -> bool:
        return any(column.is_out_of_core for column in self.columns)

    @property
    def row_width(self) -> int:
        """About how many values a copy of one row holds."""
        return sum(c.get_staged_width(c.is_sparse) or c.width for c in self.columns)

    def select(self, rows: Rows) -> Dataset:
        """Return those of `rows` that have weight, with `mean_weight` set. No column is copied."""
        subset = Dataset(self.features, self.targets, self.sample_weight, self.class_weight, rows)
        if not self.is_weighted:
            return subset
        total, masks, is_binary = 0.0, [], self.class_weight is None
        for weights in subset.iterate_weights():
            total += float(weights.sum())
            masks.append(weights > 0)
            is_binary = is_binary and bool((weights == masks[-1]).all())
        if is_binary:  # the results are then bitwise those of the remaining rows alone
            subset.sample_weight = None
        if not all(mask.all() for mask in masks):
            has_weight = np.concatenate(masks)
            subset.rows = np.flatnonzero(has_weight) if isinstance(rows, int) else rows[has_weight]
        subset.mean_weight = total / max(subset.row_count, 1)
        return subset

    def get_weights(self, index: RowIndex) -> Array | None:
        """Return the product of the sample and class weights in float64, or None without any."""
        weights = self.sample_weight
        weights = None if weights is None else as_contiguous(weights[index], FLOAT64)
        if self.class_weight is None:
            return weights
        by_class: Array = self.class_weight[self.targets.values[index]]
        return by_class if weights is None else by_class * weights

    def iterate_weights(self) -> Iterator[Array]:
        """Yield the rows' weights in chunks, or nothing without weights."""
        for index in iterate_chunks(self.rows):
            if (weights := self.get_weights(index)) is not None:
                yield weights

    def sum_class_weights(self, class_count: int) -> Array:
        """Return each class's total weight."""
        totals = np.zeros(class_count)
        for index in iterate_chunks(self.rows, min_rows=class_count):
            labels = self.targets.values[index].astype(INT64)
            totals += np.bincount(labels, self.get_weights(index), class_count)
        return totals

    def create_order(self) -> Array:
        """Return the row indices as a new int64 array."""
        rows = self.rows
        return np.arange(rows, dtype=INT64) if isinstance(rows, int) else rows.astype(INT64)

    def load_rows(self, index: RowIndex) -> Dataset:
        """Return a copy of these rows, converted and in memory. Sparse rows stay sparse."""

        def load(column: Column) -> Column:
            stays_sparse = column.is_sparse and not column.transform
            return Column(
                column.values[index] if stays_sparse else column.read(index), column.dtype
            )

        features = {name: load(column) for name, column in self.features.items()}
        return Dataset(features, load(self.targets), self.get_weights(index))

    def iterate_pieces(self, batch_size: int = 0, seed: int | None = None) -> Iterable[Dataset]:
        for column in (self.targets, *self.features.values()):
            if column.is_out_of_core and batch_size:
                return self._load_windows(batch_size, seed)
        return (self,)

    def _load_windows(self, batch_size: int, seed: int | None) -> Iterator[Dataset]:
        row_bytes = sum(column.width * column.dtype.itemsize for column in self.columns)
        window_rows = batch_size * max(1, WINDOW_BYTES // (row_bytes * batch_size))
        order = self.create_order()
        if seed is not None:
            # A window consists of blocks from all over the array, which may be sorted by class.
            blocks = np.array_split(order, 1 + 64 * len(order) // max(window_rows, 64))
            permutation = np.random.default_rng(seed).permutation(len(blocks))
            order = np.concatenate([blocks[index] for index in permutation])
        for start, stop in iterate_spans(0, len(order), window_rows, max(2, batch_size // 4)):
            yield self.load_rows(np.sort(order[start:stop]))

    def draw_sample(self, row_count: int) -> Dataset:
        if self.row_count <= row_count:
            return self
        positions = (_get_sample_fractions(row_count) * self.row_count).astype(INT64)
        return replace(self, rows=positions if isinstance(self.rows, int) else self.rows[positions])

    def compute_fingerprint(self) -> str:
        count = self.row_count
        positions = (np.arange(min(count, 256)) * max((count - 1) / 255, 1)).astype(INT64)
        positions[-1] = count - 1
        index = positions if isinstance(self.rows, int) else self.rows[positions]
        # Before preprocessing, whose rounding depends on the instruction set.
        parts = [read_rows(column.values, index[:4]) for column in self.features.values()]
        parts.append(self.targets.read(index))
        if (weights := self.get_weights(index)) is not None:
            parts.append(weights)
        checksums = (zlib.crc32(as_contiguous(part, FLOAT64).data) for part in parts)
        return "-".join(map(str, [count, *checksums]))

    def check_finite(self) -> None:
        for name, column in self.features.items():
            column.check_finite(name, self.rows)


@lru_cache(8)
def _get_sample_fractions(count: int) -> Array:
    """Unlike a fixed stride, this sequence in [0, 1) resonates with no period of the data."""
    return np.sort(np.arange(count) * GOLDEN_RATIO % 1)


def convert_class_weight(class_weight: ClassWeight, classes: Array) -> Array:
    """Return one weight per class, from a mapping by label or a sequence."""
    if isinstance(class_weight, str):
        raise ValueError(f"class_weight must be 'balanced', a dict or a list, got {class_weight!r}")
    weights = convert_keyed("class_weight", class_weight, classes, 1.0)
    check_weights("class_weight", weights)
    return weights


def balance_classes(totals: Array) -> Array:
    """Return the class weights that equalize the classes' `totals` and keep their sum."""
    weights: Array = totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, 1))
    return weights
