"""The MLP estimators' validation split: scikit-learn's, unless an earlier split restricts it."""

from __future__ import annotations

import math
import zlib
from dataclasses import replace

import numpy as np
from sklearn.model_selection import train_test_split

from fastnn._data.dataset import Dataset
from fastnn._data.split import hash_dataset, merge_trained_hashes, split_rows
from fastnn._types import Array
from fastnn.sklearn._models import EstimatorModel

MIN_VALIDATION_ROWS = 2  # R2 is undefined for fewer


def split_dataset(
    model: EstimatorModel, data: Dataset, fraction: float, random: np.random.RandomState
) -> tuple[Dataset, Dataset]:
    """Return the training and validation sets, and record the split in `model`."""
    row_count, held_count = data.row_count, math.ceil(fraction * data.row_count)
    rows, hashes = data.create_order(), hash_dataset(data)
    key = row_count, held_count, zlib.crc32(hashes.data)
    trained_hashes, held = model.statistics.trained_hashes, np.empty(0, np.int64)
    if model.last_split and model.last_split[0] == key:  # hashes cannot tell duplicates apart
        held = model.last_split[1]
    elif trained_hashes is not None and MIN_VALIDATION_ROWS <= held_count < row_count:
        split = split_rows(data, held_count / row_count, model.seed, 0, trained_hashes)
        held = rows.searchsorted(split.validation_rows)
    if len(held) >= MIN_VALIDATION_ROWS:
        training = random.permutation(np.delete(np.arange(row_count), held))
    else:
        training, held = _draw_sklearn_split(model, data, held_count, random)
    if not MIN_VALIDATION_ROWS <= held_count < row_count:  # scikit-learn's errors come first
        raise ValueError(
            "early stopping needs two rows to validate on and one to train on, but "
            f"validation_fraction={fraction} of n_samples={row_count} is {held_count}"
        )
    is_held = np.zeros(row_count, bool)
    is_held[held] = True
    trained_hashes = merge_trained_hashes(hashes, is_held, trained_hashes)
    model.statistics = replace(model.statistics, trained_hashes=trained_hashes)
    model.last_split = key, held.copy()  # a view would keep the whole permutation alive
    return replace(data, rows=rows[training]), replace(data, rows=rows[held])


def _draw_sklearn_split(
    model: EstimatorModel, data: Dataset, held_count: int, random: np.random.RandomState
) -> tuple[Array, Array]:
    """Return training and validation indices into `data.rows`, stratified only for two classes."""
    if not (model.task.is_binary and 0 < held_count < data.row_count):
        order = random.permutation(data.row_count)
        return order[held_count:], order[:held_count]
    labels = data.targets.read_stored(slice(None) if isinstance(data.rows, int) else data.rows)
    training, held = train_test_split(
        np.arange(data.row_count), test_size=held_count, stratify=labels, random_state=random
    )
    return training, held
