"""int8 weights: quantization, validation and packing. src/gemm/int8.pxi describes the kernel."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastnn._dispatch import kernels
from fastnn._graph.memory import allocate_aligned
from fastnn._graph.operators.inference_linear import INT8_GROUP_DEPTH
from fastnn._types import FLOAT32, Array

MAX_LEVEL = 127
# The kernel adds 8 products in one int16 lane, and activations are in [0, 127]. So the positive
# weights of a lane may add up to this, and so may the negative ones.
MAX_LANE_SUM = 32767 // MAX_LEVEL
LANE_ROUNDING_MARGIN = 4  # rounding adds at most 0.5 to each of the 8 weights


class Int8Weight(NamedTuple):
    """The matrix `levels * scales`, of int8 (inputs, outputs) and float32 (outputs,)."""

    levels: Array
    scales: Array

    def dequantize(self) -> Array:
        return np.asarray(self.levels * self.scales)


def _pad_matrix(matrix: Array, row_multiple: int, column_multiple: int) -> Array:
    rows, columns = matrix.shape
    return np.pad(matrix, ((0, -rows % row_multiple), (0, -columns % column_multiple)))


def _find_max_lane_sums(weight: Array, dtype: type[np.generic]) -> Array:
    """A lane holds the first two or the last two of every four rows in a group."""
    shape = -1, INT8_GROUP_DEPTH // 4, 2, 2, weight.shape[1]
    lanes = _pad_matrix(weight, INT8_GROUP_DEPTH, 1).reshape(shape)
    positive = np.maximum(lanes, 0).sum(axis=(1, 3), dtype=dtype)
    negative = np.minimum(lanes, 0).sum(axis=(1, 3), dtype=dtype)
    return np.asarray(np.maximum(positive, -negative).max(axis=(0, 1)))


def quantize_weight(weight: Array) -> Int8Weight:
    """Quantize symmetrically, with the smallest scale per column that the kernel allows."""
    lane_scales = _find_max_lane_sums(weight, np.float64) / (MAX_LANE_SUM - LANE_ROUNDING_MARGIN)
    scales = np.maximum(np.abs(weight).max(axis=0) / MAX_LEVEL, lane_scales).astype(FLOAT32)
    scales = np.maximum(scales, np.finfo(FLOAT32).tiny)
    return Int8Weight(np.rint(weight / scales).astype(np.int8, order="C"), scales)


def fits_kernel(weight: Int8Weight) -> bool:
    return bool(_find_max_lane_sums(weight.levels, np.int16).max() <= MAX_LANE_SUM)


def pack_weight(weight: Int8Weight, bias: Array | None) -> Array:
    """Return the kernel's layout, as float32 elements of four weights each."""
    strip_width = kernels[FLOAT32].get_int8_strip_width()
    levels = _pad_matrix(weight.levels, INT8_GROUP_DEPTH, strip_width)
    terms = np.zeros((3, levels.shape[1]), FLOAT32)
    sums = weight.levels.sum(axis=0, dtype=np.int32) * weight.scales.astype(np.float64)
    terms[:, : len(sums)] = weight.scales, sums, np.zeros_like(sums) if bias is None else bias
    strips = levels.reshape(len(levels) // 4, 4, -1, strip_width).transpose(2, 0, 3, 1)
    packed = allocate_aligned((levels.size // 4 + terms.size,), FLOAT32)
    packed[: -terms.size].view(np.int8).reshape(strips.shape)[...] = strips
    packed[-terms.size :] = terms.reshape(-1)
    return packed
