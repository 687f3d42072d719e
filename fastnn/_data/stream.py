"""Data that arrives as a re-iterable source of batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastnn._data.columns import CHUNK_SIZE, Column
from fastnn._data.dataset import GOLDEN_RATIO, Dataset


class BatchStream:
    """A `DataSource` that holds one batch at a time. Creating it takes one pass over the batches.

    `read_batches` starts a pass, and yields a `Dataset` for each batch.
    """

    def __init__(self, read_batches: Callable[[], Iterator[Dataset]]) -> None:
        self.read_batches = read_batches
        self.row_count, total_weight, is_weighted = 0, 0.0, False
        self._first_fingerprint = ""
        self._samples: dict[int, Dataset] = {}
        for piece in read_batches():
            if piece.row_count and not self.row_count:
                self._first_fingerprint = piece.compute_fingerprint()
            self.row_count += piece.row_count
            total_weight += piece.row_count * (piece.mean_weight or 1.0)
            is_weighted |= piece.is_weighted
        self.mean_weight = total_weight / max(self.row_count, 1) if is_weighted else 0.0

    def iterate_pieces(self, batch_size: int = 0, seed: int | None = None) -> Iterator[Dataset]:
        is_empty = True
        for batch in self.read_batches():
            if batch.row_count:
                is_empty = False
                yield from batch.iterate_pieces(batch_size, seed)
        if is_empty:
            raise ValueError("the source of batches yielded no rows in a later pass")

    def draw_sample(self, row_count: int) -> Dataset:
        if row_count not in self._samples:
            parts, offset = [], 0
            for piece in self.iterate_pieces():
                max_rows = max(256, 8 * CHUNK_SIZE // piece.row_width)
                fraction = min(row_count, max_rows) / self.row_count
                positions = np.arange(offset, offset := offset + piece.row_count)
                index = piece.create_order()[positions * GOLDEN_RATIO % 1 < fraction]
                if len(index):
                    parts.append(piece.load_rows(index))
            self._samples[row_count] = _concatenate_datasets(parts)
        return self._samples[row_count]

    def compute_fingerprint(self) -> str:
        return f"{self.row_count}-{self._first_fingerprint}"

    def check_finite(self) -> None:
        for index, batch in enumerate(self.read_batches()):
            try:
                batch.check_finite()
            except ValueError as error:
                raise ValueError(f"in batch {index}: {error}") from None


def _concatenate_datasets(parts: list[Dataset]) -> Dataset:
    features = {
        name: _concatenate_columns([part.features[name] for part in parts])
        for name in parts[0].features
    }
    weights = None
    if any(part.is_weighted for part in parts):
        weights = np.concatenate(
            [np.ones(p.row_count) if p.sample_weight is None else p.sample_weight for p in parts]
        )
    return Dataset(features, _concatenate_columns([part.targets for part in parts]), weights)


def _concatenate_columns(columns: list[Column]) -> Column:
    values: Any = [column.values for column in columns]
    if any(column.is_sparse for column in columns):
        from scipy import sparse

        return Column(sparse.vstack(list(map(sparse.csr_array, values)), "csr"), columns[0].dtype)
    return Column(np.concatenate(values), columns[0].dtype)
