"""The weighted scatter matrix of the samples, or a factor of it if the samples are wide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from fastnn._dispatch import kernels
from fastnn._ops.linear import linear
from fastnn._ops.native import empty
from fastnn._types import FLOAT32, FLOAT64, Array, DType
from fastnn.preprocessing._eigen import compute_leading_eigenpairs
from fastnn.preprocessing._maps import SLAB_BYTES, make_kernel_terms
from fastnn.preprocessing._moments import Moments
from fastnn.preprocessing._samples import (
    BLOCK_ELEMENTS,
    get_result_dtype,
    iterate_blocks,
    iterate_weighted_blocks,
    to_kernel_layout,
)

SLAB_DEPTH = 512  # as in src/ops/preprocessing/components.pxi
SLABS_PER_RUN = 64  # accumulated in sequence; bounds the rounding error of the float64 sums
MAX_SLICE_COUNT = 16
MAX_SLICED_FEATURES = 2048  # in all slices together
# The standard deviations whose squares each dtype can sum.
FLOAT32_DEVIATIONS = (1e-12, 1e12)
FLOAT64_DEVIATIONS = (1e-140, 1e140)


class Contrasts(NamedTuple):
    """The rows `sqrt(weights) * (x - mean - offset)[rows]`, computed on demand."""

    x: Array
    rows: Array | slice
    weights: Array | None
    mean: Array
    offset: Array

    def read_columns(self, columns: slice, dtype: DType) -> Array:
        block = to_kernel_layout(np.asarray(self.x[:, columns])[self.rows], dtype)
        mean = self.mean[columns]
        terms = make_kernel_terms(dtype, mean.shape, mean, self.offset[columns], 1.0)
        return _center_rows(block, terms, None if self.weights is None else self.weights[self.rows])


@dataclass(frozen=True)
class Scatter:
    """Either `matrix`, of which the lower triangle is valid, or a factor F with F.T @ F = matrix.

    The factor is used while there are fewer rows than features. It is `blocks` stacked vertically,
    and has one row less than the samples.
    """

    matrix: Array | None
    blocks: tuple[Array | Contrasts, ...]
    data_dtype: DType  # the least precise dtype of the samples
    sum_dtype: DType  # the least precise dtype of the products

    def __reduce__(self) -> tuple[type[Scatter], tuple[object, ...]]:
        factor = self.compute_canonical_factor() if self.blocks else None
        blocks = () if factor is None else (factor,)
        return type(self), (self.matrix, blocks, self.data_dtype, self.sum_dtype)

    def iterate_columns(self, dtype: DType) -> Iterator[tuple[slice, Array]]:
        """Yield (columns, F[:, columns]) in blocks of bounded size."""
        arrays = [block.x if isinstance(block, Contrasts) else block for block in self.blocks]
        row_count = max(sum(array.shape[0] for array in arrays), 1)
        width = max(BLOCK_ELEMENTS // row_count // SLAB_DEPTH, 1) * SLAB_DEPTH
        for start in range(0, arrays[0].shape[1], width):
            columns = slice(start, start + width)
            parts = [
                block.read_columns(columns, dtype)
                if isinstance(block, Contrasts)
                else np.ascontiguousarray(block[:, columns], dtype)
                for block in self.blocks
            ]
            yield columns, np.concatenate(parts) if len(parts) > 1 else parts[0]

    def compute_gram_matrix(self, dtype: DType, row_count: int, feature_count: int) -> Array:
        """Return F @ F.T, in the lower triangle."""
        parts = (block.T for _, block in self.iterate_columns(dtype))
        return _sum_products(parts, feature_count, np.zeros((3, row_count), dtype))

    def read_factor(self) -> Array:
        return np.concatenate([block for _, block in self.iterate_columns(FLOAT64)], axis=1)

    def compute_canonical_factor(self) -> Array:
        """Return F rotated to its singular vectors, from which no sample can be recovered."""
        factor = self.read_factor()
        if len(factor) < 2:
            return factor
        gram = replace(self, blocks=(factor,)).compute_gram_matrix(FLOAT64, *factor.shape)
        return np.array(linear(compute_leading_eigenpairs(gram, len(gram))[1], factor)[0])

    def detach(self, dtype: DType) -> Scatter:
        """Return an equal scatter that does not refer to the caller's samples."""
        blocks = tuple(
            block.read_columns(slice(None), dtype) if isinstance(block, Contrasts) else block
            for block in self.blocks
        )
        return replace(self, blocks=blocks)


NO_SCATTER = Scatter(None, (), FLOAT64, FLOAT64)


def update_scatter(
    x: Array,
    weights: Array | None,
    moments: Moments,
    previous: tuple[Moments, Scatter] | None,
    min_dtype: DType = FLOAT32,
) -> Scatter:
    """Return the scatter of `x` and the previous samples. It may refer to `x` until `detach`."""
    deviation = moments.deviation.max()
    if deviation and not FLOAT64_DEVIATIONS[0] < deviation < FLOAT64_DEVIATIONS[1]:
        raise ValueError(
            f"x's largest standard deviation is {deviation:.3g}, but PCA needs one between "
            f"{FLOAT64_DEVIATIONS[0]} and {FLOAT64_DEVIATIONS[1]}; apply MaxAbs or Standardize"
        )
    data_dtype = get_result_dtype(x)
    dtype = choose_working_dtype(moments, FLOAT64 if min_dtype is FLOAT64 else data_dtype)
    if weights is not None:
        dtype = FLOAT64
    old = previous[1] if previous else NO_SCATTER
    dtypes = data_dtype, dtype
    feature_count, offset = len(moments.mean), moments.residual
    if previous:
        dtypes = min(data_dtype, old.data_dtype), min(dtype, old.sum_dtype)
        offset = _compute_offset(moments, previous[0].total_weight, *previous[0][2:4])

    if moments.row_count < feature_count:
        matrix = x if x.ndim == 2 else np.asarray(x).reshape(x.shape[0], feature_count)
        rows = slice(0 if previous else 1, None) if weights is None else np.flatnonzero(weights)
        if not previous:
            first, rows = (0, rows) if isinstance(rows, slice) else (int(rows[0]), rows[1:])
            weight = 1.0 if weights is None else weights[first]
            offset = _compute_offset(moments, weight, np.asarray(matrix[first], FLOAT64), 0.0)
        contrasts = Contrasts(matrix, rows, weights, moments.mean, offset)
        return Scatter(None, (*old.blocks, contrasts), *dtypes)

    terms = make_kernel_terms(dtype, (feature_count,), moments.mean, offset, 1.0)
    if weights is None:
        total = _sum_products((block for _, block in iterate_blocks(x, dtype)), x.shape[0], terms)
    else:
        blocks = iterate_weighted_blocks(x, dtype, weights)
        parts = (_center_rows(block, terms, block_weights) for block, block_weights in blocks)
        total = _sum_products(parts, x.shape[0], np.zeros_like(terms))
    if old.matrix is not None:
        total += old.matrix
    elif old.blocks and len(factor := old.read_factor()):
        total += _sum_products([factor], len(factor), np.zeros(terms.shape))
    return Scatter(total, (), *dtypes)


def _compute_offset(moments: Moments, weight: float, mean: Array, residual: Array | float) -> Array:
    """Return the center, relative to `moments.mean`, that accounts for one more weighted point.

    The weighted deviations from the mean sum to 0. A Householder reflection therefore eliminates
    one point (the previous mean, or the first row) by shifting the center of all others.
    """
    deviation = (mean - moments.mean) + (residual - moments.residual)
    fraction = sqrt(weight) / (sqrt(moments.total_weight) + sqrt(weight))
    return np.asarray(moments.residual + deviation * fraction)


def choose_working_dtype(moments: Moments, dtype: DType) -> DType:
    """Return `dtype`, or float64 if weighted squares could leave the range of float32."""
    low, high = FLOAT32_DEVIATIONS
    deviations = moments.deviation
    is_in_range = moments.peak.max() < high and not ((deviations > 0) & (deviations < low)).any()
    return dtype if is_in_range and moments.total_weight == moments.row_count else FLOAT64


def _center_rows(block: Array, terms: Array, weights: Array | None) -> Array:
    centered = empty((len(block), prod(block.shape[1:])), terms.dtype)
    if len(block):
        kernels[terms.dtype].rescale(block, terms, centered)
    if weights is not None:
        centered *= np.sqrt(weights)[:, None]
    return centered


def _sum_products(parts: Iterable[Array], row_count: int, terms: Array) -> Array:
    """Return the sum of C.T @ C in the lower triangle, where C is a part centered by `terms`."""
    dtype, feature_count = terms.dtype, terms.shape[1]
    width = SLAB_BYTES // dtype.itemsize
    side = -(-feature_count // width) * width
    # Each slice of the rows has its own sums, for cache affinity.
    max_slices = max(1, min(MAX_SLICE_COUNT, MAX_SLICED_FEATURES // side, row_count // SLAB_DEPTH))
    slice_count = 1 << max_slices.bit_length() - 1
    totals = empty((slice_count, side, side), FLOAT64)
    totals.fill(0)
    packed = empty((slice_count, side, SLAB_DEPTH), dtype)
    sums, flushed = totals[:, :feature_count, :feature_count], 0.0
    run_rows, pending_rows = SLABS_PER_RUN * SLAB_DEPTH * slice_count, 0
    for part in parts:
        for start in range(0, len(part), run_rows):
            if pending_rows >= run_rows:
                flushed, pending_rows = flushed + sums.sum(axis=0), 0
                totals.fill(0)
            block = part[start : start + run_rows]
            kernels[dtype].add_scatter(block, terms, totals, packed)
            pending_rows += len(block)
    total: Array = sums.sum(axis=0)
    total += flushed
    return total
