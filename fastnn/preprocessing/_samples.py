"""Validates samples, and passes them to the kernels in blocks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fastnn._data.tables import (
    ColumnSchema,
    convert_numeric,
    describe_column,
    get_schema,
    is_out_of_core,
)
from fastnn._ops.arrays import as_contiguous
from fastnn._types import FLOAT32, FLOAT64, Array, DType, Shape

BLOCK_ELEMENTS = 2**22
MIN_BLOCK_ROWS = 64
UINT8 = np.dtype(np.uint8)


class Layout(NamedTuple):
    """The shape of one sample, and the column names if the step was fitted on a table."""

    shape: Shape
    schema: ColumnSchema | None


def convert_samples(x: Any) -> Array:
    """Return an array of real numbers, or an out-of-core array, which supports only slicing."""
    if type(x) is np.ndarray and x.dtype.char in "fdB" and x.ndim > 1:
        return x
    if type(x) is np.ndarray and x.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: x must hold real numbers, got {x.dtype}")
    samples: Array = x if is_out_of_core(x) else convert_numeric("x", x)
    if samples.ndim < 2:
        raise ValueError(
            f"x must have shape (samples, features, ...), got {samples.shape}. Reshape your data: "
            "x[None] is one sample, and x[:, None] one feature"
        )
    return samples


def match_samples(x: Any, layout: Layout, step: object) -> Array:
    """Convert `x` and check it against `layout`. Either shape may be the other one flattened."""
    if type(x) is np.ndarray and x.dtype.char in "fdB" and x.shape[1:] == layout.shape:
        return x
    if layout.schema is not None and (schema := get_schema(x)) is not None:
        layout.schema.check_equal("x", schema)
    samples = convert_samples(x)
    shape = samples.shape[1:]
    if shape != layout.shape and (
        prod(shape) != prod(layout.shape) or min(len(shape), len(layout.shape)) > 1
    ):
        raise ValueError(
            f"X has {prod(shape)} features, but {type(step).__name__} is expecting "
            f"{prod(layout.shape)} features as input: samples of shape {layout.shape}, "
            f"got shape {shape}"
        )
    return samples


def get_result_dtype(x: Array) -> DType:
    """Return float32 for the dtypes that it represents exactly, and otherwise float64."""
    dtype = x.dtype
    return FLOAT32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else FLOAT64


def has_kernel_layout(x: Array, dtype: DType) -> bool:
    """Return whether the kernels of `dtype` can read `x` without a copy."""
    if not isinstance(x, np.ndarray):
        return False
    flags = x.flags
    if x.dtype == dtype:
        is_column_major = x.ndim == 2 and x.strides[0] == x.itemsize < x.strides[1]
        return flags.aligned and (flags.c_contiguous or is_column_major)
    return x.dtype == UINT8 and flags.c_contiguous


def to_kernel_layout(x: Array, dtype: DType) -> Array:
    x = np.asarray(x)
    if has_kernel_layout(x, dtype):
        return x
    if x.ndim == 2 and x.strides[0] == x.itemsize and x.dtype != UINT8:
        return as_contiguous(x.T, dtype).T  # the kernels transpose faster than NumPy
    return as_contiguous(x, UINT8 if x.dtype == UINT8 else dtype)


def iterate_blocks(x: Array, dtype: DType) -> Iterator[tuple[slice, Array]]:
    """Yield (rows, block). The boundaries depend only on the shape, not on the memory layout."""
    max_rows = max(BLOCK_ELEMENTS // prod(x.shape[1:]), MIN_BLOCK_ROWS)
    block_rows = 1 << max_rows.bit_length() - 1
    for start in range(0, x.shape[0], block_rows):
        rows = slice(start, start + block_rows)
        yield rows, to_kernel_layout(x[rows], dtype)


def iterate_weighted_blocks(
    x: Array, dtype: DType, weights: Array | None
) -> Iterator[tuple[Array, Array | None]]:
    """Yield (block, its weights), without the rows of weight 0."""
    for rows, block in iterate_blocks(x, dtype):
        if weights is None:
            yield block, None
        elif (is_present := weights[rows] > 0).all():
            yield block, weights[rows]
        elif is_present.any():
            yield to_kernel_layout(block[is_present], dtype), weights[rows][is_present]


def check_magnitudes(
    x: Array, schema: ColumnSchema | None, weights: Array | None = None, limit: float = np.inf
) -> None:
    """Raise for the first value of positive weight that is not finite or exceeds `limit`."""
    dtype = get_result_dtype(x)
    for rows, block in iterate_blocks(x, dtype):
        block = block.reshape(len(block), -1)
        is_invalid = ~(abs(block) <= dtype.type(min(limit, float(np.finfo(dtype).max))))
        if weights is not None:
            is_invalid[weights[rows] == 0] = False
        if is_invalid.any():
            row, index = divmod(int(is_invalid.argmax()), block.shape[1])
            value = block[row, index]
            raise ValueError(
                f"x must be {f'below {limit:.0e}' if np.isfinite(value) else 'finite'}, but sample "
                f"{rows.start + row} has {'NaN' if np.isnan(value) else value} in "
                + (describe_column(schema, index) if schema else f"feature {index}")
            )
