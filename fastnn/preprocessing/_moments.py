"""Running mean, standard deviation and maximum magnitude of each feature."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastnn._data.tables import ColumnSchema
from fastnn._dispatch import kernels
from fastnn._types import FLOAT64, Array, Shape
from fastnn.preprocessing._samples import (
    check_magnitudes,
    get_result_dtype,
    iterate_weighted_blocks,
)

MAX_MAGNITUDE = 2.0**1022  # no difference of two such values overflows
# A standard deviation of a few float64 roundings of the mean is noise. float32's epsilon would be
# too coarse: 1e7, 1e7 + 1 and 1e7 + 2 are adjacent there.
CONSTANT_TOLERANCE = 2 * np.finfo(np.float64).eps


class Moments(NamedTuple):
    row_count: int  # of rows with a positive weight
    total_weight: float
    mean: Array
    residual: Array  # the rounding error of `mean`
    deviation: Array  # the biased standard deviation
    peak: Array

    @property
    def sample_count(self) -> int:
        """The row count after repeating each row by its weight, and at least once."""
        return max(self.row_count, int(self.total_weight))

    def is_varying(self) -> Array:
        is_varying: Array = self.deviation > CONSTANT_TOLERANCE * abs(self.mean)
        return is_varying


def compute_moments(
    x: Array, weights: Array | None, previous: Moments | None, schema: ColumnSchema | None
) -> Moments:
    """Merge `x` into a copy of `previous`. `schema` names the columns in errors."""
    dtype = get_result_dtype(x)
    row_count, total_weight = previous[:2] if previous else (0, 0.0)
    table = np.array(previous[2:]) if previous else np.zeros((4, math.prod(x.shape[1:])))
    for block, block_weights in iterate_weighted_blocks(x, dtype, weights):
        scale, weight = 1.0, float(len(block))
        if block_weights is not None:
            # Scaling by a power of two is exact, and keeps the weights in the range of `dtype`.
            scale = math.ldexp(1.0, math.frexp(block_weights.max())[1])
            block_weights = (block_weights / scale).astype(dtype)
            weight = float(block_weights.sum(dtype=FLOAT64))
        kernels[dtype].add_moments(block, block_weights, weight, total_weight / scale, table)
        row_count, total_weight = row_count + len(block), total_weight + weight * scale
        if not abs(table).max() <= MAX_MAGNITUDE:
            check_magnitudes(x, schema, weights, MAX_MAGNITUDE)
            raise ValueError("the statistics of x overflow: sample_weight spans too wide a range")
    return Moments(row_count, total_weight, *table)


def pool_moments(moments: Moments, shape: Shape, axes: tuple[int, ...]) -> Moments:
    """Reshape the statistics to `shape`, and merge the features along `axes`."""
    mean, residual, deviation, peak = (row.reshape(shape) for row in moments[2:])
    if not axes:
        return Moments(*moments[:2], mean, residual, deviation, peak)
    peak = peak.max(axes, keepdims=True)
    scale = np.ldexp(0.5, np.frexp(peak)[1])  # keeps sums and squares in range
    estimate = (mean / scale).mean(axes, keepdims=True)
    deltas = (mean / scale - estimate) + residual / scale
    offset = deltas.mean(axes, keepdims=True)
    variance = ((deviation / scale) ** 2 + (deltas - offset) ** 2).mean(axes, keepdims=True)
    mean = estimate + offset
    residual = (estimate - mean) + offset
    return Moments(*moments[:2], mean * scale, residual * scale, np.sqrt(variance) * scale, peak)
