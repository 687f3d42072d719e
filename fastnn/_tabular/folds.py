"""Divides the rows among the members, so that no validation row has a copy in the training rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn._types import Array

MAX_MERGED_SIZE = 2**22  # features; sorting whole rows is slow, and larger tables overfit less
MIN_DISTINCT_FRACTION = 0.9
MIN_FOLD_COUNT = 4  # with fewer members, some rows are never held out
MIN_FOLD_ROWS = 2


class MergedRows(NamedTuple):
    representatives: Array  # the index of one copy of each distinct row
    inverse: Array  # for each row, its position in `representatives`
    weights: Array | None


def merge_copies(
    arrays: Sequence[Array], continuous_count: int, weights: Array | None
) -> MergedRows | None:
    """Replace identical rows by one weighted row, and sort the rows by their content.

    `arrays` are the encoded inputs and the targets. Identical rows are copies, as oversampling
    makes them, only if a continuous feature tells nearly all other rows apart. Otherwise they are
    independent observations of discrete features, and None is returned.
    """
    row_count = len(arrays[0])
    if not continuous_count or arrays[0].size > MAX_MERGED_SIZE:
        return None
    parts = [np.ascontiguousarray(a).reshape(row_count, -1).view(np.uint8) for a in arrays]
    content = np.concatenate(parts, axis=1)
    keys = content.view(f"V{content.shape[1]}")[:, 0]
    _, representatives, inverse = np.unique(keys, return_index=True, return_inverse=True)
    ordered = np.sort(arrays[0][representatives, :continuous_count], axis=0)
    distinct_count = 1 + (ordered[1:] != ordered[:-1]).sum(axis=0).max()
    if distinct_count < max(MIN_DISTINCT_FRACTION * len(ordered), MIN_FOLD_COUNT):
        return None
    totals = np.bincount(inverse, weights).astype(np.float64)
    return MergedRows(representatives, inverse, None if (totals == 1).all() else totals)


def assign_folds(targets: Array, member_count: int, rng: np.random.Generator) -> Array | None:
    """Return each row's fold, stratified by the first output, or None if there are too few rows."""
    fold_count, row_count = max(member_count, MIN_FOLD_COUNT), len(targets)
    if row_count < MIN_FOLD_ROWS * fold_count:
        return None
    shuffled = rng.permutation(row_count)
    order = shuffled[targets.reshape(row_count, -1)[shuffled, 0].argsort(kind="stable")]
    folds = np.empty(row_count, np.min_scalar_type(fold_count))
    folds[order] = np.arange(row_count) % fold_count
    return folds
