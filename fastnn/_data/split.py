"""Validation splits that are stratified, and hold out no row that an earlier split trained on."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from fastnn._data.columns import INT64, Column, RowIndex, iterate_chunks, read_rows
from fastnn._data.dataset import Dataset
from fastnn._dispatch import kernels
from fastnn._types import FLOAT32, Array

MAX_HASHED_COLUMNS = 128  # of a dense row


class Split(NamedTuple):
    training_rows: Array
    validation_rows: Array
    trained_hashes: Array  # sorted uint32, of the training rows of this and all earlier splits


def split_rows(
    data: Dataset, fraction: float, seed: int, class_count: int, trained_hashes: Array | None
) -> Split:
    """Hold out `fraction` of the rows, of each class unless `class_count` is 0.

    Rows are recognized by content, so the data may have grown or been reordered since the split
    that returned `trained_hashes`. The same data gets the same split.
    """
    row_count = data.row_count
    held_count = max(1, round(row_count * fraction))
    if held_count >= row_count:
        raise ValueError(f"validation={fraction} leaves none of the {row_count} rows for training")
    hashes, labels = hash_dataset(data), None
    quotas = np.array([held_count])
    if 0 < class_count <= row_count // 2:
        labels = data.targets.values
        labels = labels if isinstance(data.rows, int) else labels[data.rows]
        counts = Dataset({}, Column(labels, INT64)).sum_class_weights(class_count)
        quotas = _allocate_quotas(counts.astype(INT64), held_count)
    is_held = _choose_rows(hashes, labels, quotas, seed, trained_hashes)
    if not is_held.any():  # every row equals a trained one
        is_held = _choose_rows(hashes, labels, quotas, seed, None)

    hashes = merge_trained_hashes(hashes, is_held, trained_hashes)
    rows = data.rows
    if isinstance(rows, int):
        rows = np.arange(rows, dtype=np.int32 if rows < 2**31 else INT64)
    return Split(rows[~is_held], rows[is_held], hashes)


def merge_trained_hashes(hashes: Array, is_held: Array, trained_hashes: Array | None) -> Array:
    """Return the sorted union of `trained_hashes` and the `hashes` that are not held out."""
    held_hashes, hashes = hashes[is_held], hashes[~is_held]
    if trained_hashes is not None:
        hashes = np.concatenate([hashes, trained_hashes])
    hashes.sort()
    held_hashes.sort()
    # A held-out row that has a duplicate among the training rows stays eligible.
    is_kept = np.concatenate([[True], hashes[1:] != hashes[:-1]])
    for index in iterate_chunks(len(hashes)):
        is_kept[index] &= ~_contains(held_hashes, hashes[index])
    return np.asarray(hashes[is_kept])


def split_by_hash(data: Dataset, fraction: float, seed: int) -> tuple[Array, Array]:
    """Return training and validation rows. A row's content decides, whichever batch it is in."""
    rows = data.create_order()
    chunks = [hash_rows(data, index) for index in iterate_chunks(rows, data.row_width)]
    hashes = _mix(np.concatenate([np.empty(0, np.uint32), *chunks]) ^ np.uint32(seed % 2**32))
    is_held = hashes < fraction * 2**32
    return rows[~is_held], rows[is_held]


def hash_dataset(data: Dataset) -> Array:
    """Return `hash_rows` of all of `data.rows`, computed in chunks."""
    hashes, stop = np.empty(data.row_count, np.uint32), 0
    for index in iterate_chunks(data.rows, 2 * data.row_width):
        chunk = hash_rows(data, index)
        hashes[stop : (stop := stop + len(chunk))] = chunk
    return hashes


def hash_rows(data: Dataset, index: RowIndex) -> Array:
    """Return a uint32 per row that depends on its values, and not on their dtype or layout."""
    hashes = np.zeros((), np.uint32)
    for column in data.columns:
        if column.is_sparse:
            rows = column.values[index]
            terms = _mix(_get_bits(rows.data) * (2 * rows.indices.astype(np.uint32) + 1))
            totals = np.r_[np.uint32(0), terms.cumsum(dtype=np.uint32)]
            sums = np.diff(totals[rows.indptr])
        else:
            values = read_rows(column.values, index).reshape(-1, column.width)
            bits = _get_bits(values[:, :: -(-column.width // MAX_HASHED_COLUMNS)])
            sums = (bits * _get_multipliers()[: bits.shape[1]]).sum(axis=1, dtype=np.uint32)
        hashes = _mix(hashes + sums)
    return hashes


@cache
def _get_multipliers() -> Array:
    return _mix(np.arange(1, MAX_HASHED_COLUMNS + 1, dtype=np.uint32)) | np.uint32(1)


def _get_bits(values: Array) -> Array:
    with np.errstate(over="ignore"):
        bits: Array = values.astype(FLOAT32).view(np.uint32)
    bits ^= bits >> 15  # a small whole number has no low bits set
    return bits


def _mix(bits: Array) -> Array:
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return np.asarray(bits ^ (bits >> 16))


def _contains(sorted_values: Array, values: Array) -> Array:
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return np.asarray(sorted_values[sorted_values[:-1].searchsorted(values)] == values)


def _allocate_quotas(counts: Array, held_count: int) -> Array:
    """Divide `held_count` in proportion. Each class keeps a row, and if possible gives one."""
    exact = counts * (held_count / counts.sum())
    quotas: Array = exact.astype(INT64)
    if np.count_nonzero(counts > 1) <= held_count:
        quotas = np.maximum(quotas, counts > 1)
    is_open = quotas < counts - 1
    by_remainder = np.flatnonzero(is_open)[np.argsort((quotas - exact)[is_open], kind="stable")]
    quotas[by_remainder[: max(0, held_count - quotas.sum())]] += 1
    return np.asarray(np.clip(quotas, 0, np.maximum(counts - 1, 0)))


def _choose_rows(
    hashes: Array, labels: Array | None, quotas: Array, seed: int, excluded: Array | None
) -> Array:
    """Mark each class's first eligible rows in a random order, up to its quota."""
    order, remaining = np.arange(len(hashes), dtype=INT64), quotas.copy()
    is_held = np.zeros(len(hashes), bool)
    for span in iterate_chunks(len(order), 32, min_rows=len(quotas)):
        assert isinstance(span, slice)
        kernels[FLOAT32].shuffle(order, span.start, span.stop, seed)
        rows = order[span]
        if excluded is not None:
            rows = rows[~_contains(excluded, hashes[rows])]
        classes = np.zeros(len(rows), INT64) if labels is None else labels[rows].astype(INT64)
        by_class = np.argsort(classes, kind="stable")
        rows, classes = rows[by_class], classes[by_class]
        is_chosen = np.arange(len(rows)) - classes.searchsorted(classes) < remaining[classes]
        is_held[rows[is_chosen]] = True
        remaining -= np.bincount(classes[is_chosen], minlength=len(remaining))
        if not remaining.any():
            break
    return is_held
