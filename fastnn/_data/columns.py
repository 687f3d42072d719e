"""Users' arrays, read a bounded chunk at a time in the form that kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from fastnn._data.tables import (
    ColumnSchema,
    convert_numeric,
    describe_column,
    is_out_of_core,
    is_table,
)
from fastnn._dispatch import kernels
from fastnn._native.runtime import are_plain_floats
from fastnn._ops.arrays import as_contiguous, make_shape_error
from fastnn._ops.sparse import is_sparse, validate_sparse
from fastnn._types import Array, DType

CHUNK_SIZE = 2**19  # values converted at once
MAX_CSR_DENSITY = 0.07  # below it, multiplying sparse rows is faster than densifying them
INT64 = np.dtype(np.int64)

Rows: TypeAlias = "int | Array"  # a row count, meaning all rows, or row indices
RowIndex: TypeAlias = "slice | Array"
# An ndarray, a CSR matrix, or an h5py, zarr or Dask array. These share no base class.
RowStorage: TypeAlias = Any


def is_plain_matrix(x: object) -> TypeGuard[Array]:
    """Is `x` a C-contiguous float matrix with columns, which needs no conversion?"""
    return are_plain_floats(x) and x.ndim == 2 and x.shape[1] > 0


def convert_features(name: str, x: Any, schema: ColumnSchema | None = None) -> RowStorage:
    """Return `x` as rows of real numbers. Arrays are neither copied nor loaded."""
    if is_plain_matrix(x):
        return x
    features = validate_sparse(name, x) if is_sparse(x) else convert_rows(name, x, schema)
    if features.ndim < 2 or 0 in features.shape[1:]:
        raise make_shape_error(name, features, "(rows, features)", "one row is x[None]")
    return features


def convert_rows(name: str, values: Any, schema: ColumnSchema | None = None) -> RowStorage:
    """Return a numeric array, or `values` if it is out of core and larger than a chunk."""
    if type(values) is np.ndarray:
        return convert_numeric(name, values)
    if is_out_of_core(values):
        if len(values.shape) > 1 and math.prod(values.shape) > CHUNK_SIZE:
            return values
        values = values[...]
    array = convert_numeric(name, values, schema)
    # A table is stored by columns, and gathering rows from that layout is slow.
    return as_contiguous(array, array.dtype) if is_table(values) else array


def count_rows(rows: Rows) -> int:
    return rows if isinstance(rows, int) else len(rows)


def iterate_chunks(
    rows: Rows, width: int = 8, min_rows: int = 1, max_rows: int = CHUNK_SIZE
) -> Iterator[RowIndex]:
    """Divide `rows` into chunks of about `CHUNK_SIZE` values, for rows of `width` values."""
    step, count = max(min_rows, min(CHUNK_SIZE // width, max_rows)), count_rows(rows)
    for start in range(0, count, step):
        chunk = slice(start, min(start + step, count))
        yield chunk if isinstance(rows, int) else rows[chunk]


def iterate_spans(start: int, end: int, size: int, min_size: int) -> Iterator[tuple[int, int]]:
    """Divide a range into spans of `size`. A remainder below `min_size` joins the last span."""
    while start < end:
        stop = start + size if start + size + min_size <= end else end
        yield start, stop
        start = stop


def get_row_number(index: RowIndex, position: int) -> int:
    return int(index.start + position if isinstance(index, slice) else index[position])


def read_rows(values: RowStorage, index: RowIndex) -> Array:
    """Return the rows as a dense array, in their stored dtype."""
    if isinstance(values, np.ndarray):
        return values[index]
    if is_sparse(values):
        return np.asarray(values[index].toarray())
    if isinstance(index, slice):
        return np.asarray(values[index])
    # One contiguous read per block, because these libraries are slow at scattered reads.
    result = np.empty((len(index), *values.shape[1:]), values.dtype)
    block_rows = max(1, 2 * CHUNK_SIZE // math.prod(values.shape[1:]))
    order = np.argsort(index, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(index[order] // block_rows)) + 1):
        if len(rows := index[positions]):
            block = np.asarray(values[int(rows[0]) : int(rows[-1]) + 1])
            result[positions] = block[rows - rows[0]]
    return result


class Column:
    """The rows of one graph input, which become `dtype` after an optional `transform`."""

    is_zero_copy = is_sparse = is_very_sparse = is_out_of_core = False

    def __init__(
        self,
        values: RowStorage,
        dtype: DType,
        transform: Callable[[Array], Array] | None = None,
        schema: ColumnSchema | None = None,
    ) -> None:
        self.values, self.dtype, self.transform, self.schema = values, dtype, transform, schema
        self.width: int = math.prod(values.shape[1:])
        if isinstance(values, np.ndarray):
            flags = values.flags
            is_plain = values.dtype == dtype and flags.c_contiguous and flags.aligned
            self.is_zero_copy = is_plain and transform is None
        elif is_sparse(values):
            self.is_sparse = True
            max_count = MAX_CSR_DENSITY * values.shape[0] * self.width
            self.is_very_sparse = transform is None and values.nnz < max_count
        else:
            self.is_out_of_core = True

    def read(self, index: RowIndex) -> Array:
        """Return the rows as a C-contiguous matrix, or as a vector if `values` is one."""
        if self.is_zero_copy and self.values.ndim <= 2:
            is_view = isinstance(index, slice)
            return self.values[index] if is_view else self.values.take(index, axis=0)  # type: ignore[no-any-return]
        chunk = read_rows(self.values, index)
        if self.transform:
            chunk = self.transform(chunk)
        if not (chunk.dtype == self.dtype and are_plain_floats(chunk)):
            with np.errstate(over="ignore"):  # `check_finite` reports the infinity with its row
                chunk = as_contiguous(chunk, self.dtype)
        return chunk if chunk.ndim <= 2 else chunk.reshape(len(chunk), math.prod(chunk.shape[1:]))

    def read_stored(self, index: RowIndex) -> Array:
        """Return the rows like `read`, but in their stored dtype and without the transform."""
        chunk = read_rows(self.values, index)
        return chunk if chunk.ndim <= 2 else chunk.reshape(len(chunk), self.width)

    def read_csr(self, index: RowIndex) -> tuple[Array, Array, Array]:
        rows = self.values[index]
        with np.errstate(over="ignore"):
            values = as_contiguous(rows.data, self.dtype)
        return values, as_contiguous(rows.indices, INT64), as_contiguous(rows.indptr, INT64)

    def get_source(self, order: Array) -> tuple[Array, Array | None]:
        """Return an array, and the order in which the native loop gathers its rows."""
        return (self.values, order) if self.is_zero_copy else (self.read(order), None)

    def get_staged_width(self, as_csr: bool) -> int:
        """Return how many values per row are copied before a native call."""
        if as_csr:
            return 1 + 4 * int(self.values.nnz) // int(self.values.shape[0])
        return 0 if self.is_zero_copy else self.width

    def check_finite(self, name: str, rows: Rows) -> None:
        """Raise a ValueError that names the first NaN or infinity in `rows`, if there is one."""
        if self.dtype.kind != "f":
            return
        if self.transform:
            Column(self.values, np.dtype(float), None, self.schema).check_finite(name, rows)
        as_csr = self.is_sparse and not self.transform
        for index in iterate_chunks(rows, self.get_staged_width(True) if as_csr else self.width):
            chunk, *structure = self.read_csr(index) if as_csr else [self.read(index)]
            if kernels[self.dtype].are_finite([chunk]):
                continue
            position = int(np.isfinite(chunk).argmin())
            row, column = divmod(position, chunk.size // len(chunk))
            if structure:
                column = int(structure[0][position])
                row = int(structure[1].searchsorted(position, "right")) - 1
            where = describe_column(None if self.transform else self.schema, column)
            raise ValueError(
                f"{name} must be finite in {self.dtype}, but has {chunk.flat[position]} in row "
                f"{get_row_number(index, row)}, {where}"
                + (" after preprocessing" if self.transform else "")
            )
