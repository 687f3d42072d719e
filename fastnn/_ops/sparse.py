"""Validation of SciPy sparse input. Neither SciPy's conversions nor the kernels check bounds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fastnn._ops.arrays import as_contiguous, as_numeric_array, make_shape_error
from fastnn._ops.native import are_plain_floats, is_plain_csr

if TYPE_CHECKING:
    from fastnn._types import Array, DType

SparseMatrix: TypeAlias = Any  # SciPy ships no type annotations


class CsrArrays(NamedTuple):
    """A CSR matrix as the kernels take it: contiguous, with int64 `indices` and `indptr`."""

    values: Array
    indices: Array
    indptr: Array


def is_sparse(value: object) -> bool:
    """Return whether `value` is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(type(value), "tocsr")


def is_csr(value: SparseMatrix) -> bool:
    return hasattr(type(value), "tocsr") and value.format == "csr"


def validate_sparse(name: str, matrix: SparseMatrix) -> SparseMatrix:
    """Return `matrix` in CSR format, or raise ValueError if its structure is malformed.

    `matrix` is not modified, and a CSR matrix is not copied. Indices may be unsorted or repeated.
    """
    if matrix.ndim != 2:
        raise make_shape_error(name, matrix, "(rows, columns)")
    if matrix.format == "csr" and is_plain_csr(
        matrix.data, matrix.indices, matrix.indptr, *matrix.shape
    ):
        return matrix
    try:
        _check_structure(matrix)
        if matrix.format != "csr":
            matrix = matrix.tocsr()
            _check_structure(matrix)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from None
    as_numeric_array(name, matrix.data)
    return matrix


def copy_csr_arrays(matrix: SparseMatrix, dtype: DType) -> CsrArrays:
    """Return the arrays of a validated CSR matrix. Only `values` may share its memory."""
    values, indices, indptr = matrix.data, matrix.indices, matrix.indptr
    if (stored_count := indptr.item(-1)) < len(values):
        values, indices = values[:stored_count], indices[:stored_count]
    if not (values.dtype is dtype and are_plain_floats(values)):
        values = as_contiguous(values, dtype)
    return CsrArrays(values, indices.astype(np.int64), indptr.astype(np.int64))


def _check_structure(matrix: SparseMatrix) -> None:
    row_count, column_count = matrix.shape
    if matrix.format == "csr":
        _check_compressed(matrix, row_count, column_count, 1)
    elif matrix.format == "csc":
        _check_compressed(matrix, column_count, row_count, 1)
    elif matrix.format == "bsr":
        _check_rank("data", matrix.data, 3)
        height, width = matrix.blocksize
        if 0 in (height, width) or row_count % height or column_count % width:
            raise ValueError(f"blocksize {matrix.blocksize} does not divide shape {matrix.shape}")
        _check_compressed(matrix, row_count // height, column_count // width, 3)
    elif matrix.format == "coo":
        _check_rank("data", matrix.data, 1)
        for name, indices, size in (
            ("row", matrix.row, row_count),
            ("col", matrix.col, column_count),
        ):
            _check_index_array(name, indices, len(matrix.data))
            _check_bounds(name, indices, size)
    elif matrix.format == "dia":
        _check_rank("data", matrix.data, 2)
        _check_index_array("offsets", matrix.offsets, len(matrix.data))
    elif matrix.format == "lil":
        lengths = list(map(len, matrix.rows))
        if len(lengths) != row_count or lengths != list(map(len, matrix.data)):
            raise ValueError(f"rows and data must each hold {row_count} lists of equal lengths")


def _check_compressed(
    matrix: SparseMatrix, major_size: int, minor_size: int, data_rank: int
) -> None:
    indptr = matrix.indptr
    _check_rank("data", matrix.data, data_rank)
    _check_index_array("indptr", indptr, major_size + 1)
    _check_index_array("indices", matrix.indices, len(matrix.data))
    if indptr[0] != 0 or indptr[-1] > len(matrix.data):
        raise ValueError(
            f"indptr must run from 0 to at most {len(matrix.data)}, got {indptr[0]} to {indptr[-1]}"
        )
    decreases = indptr[1:] < indptr[:-1]
    if decreases.any():
        row = decreases.argmax()
        raise ValueError(
            f"indptr must not decrease, got indptr[{row}] = {indptr[row]}, then {indptr[row + 1]}"
        )
    _check_bounds("indices", matrix.indices[: indptr[-1]], minor_size)


def _check_rank(name: str, array: object, rank: int) -> None:
    if not isinstance(array, np.ndarray) or array.ndim != rank:
        raise ValueError(f"{name} must be a {rank}-dimensional array")


def _check_index_array(name: str, array: Array, length: int) -> None:
    _check_rank(name, array, 1)
    if array.dtype.kind not in "iu" or len(array) != length:
        raise ValueError(f"{name} must hold {length} integers, got {len(array)} of {array.dtype}")


def _check_bounds(name: str, indices: Array, size: int) -> None:
    if len(indices) and not 0 <= indices.min() <= indices.max() < size:
        position = ((indices < 0) | (indices >= size)).argmax()
        raise ValueError(f"{name}[{position}] = {indices[position]} is outside [0, {size})")
