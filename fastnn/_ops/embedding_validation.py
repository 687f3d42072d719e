"""The embedding lookup's arguments, and its sparse gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.cache import Cache, check_output_gradient
from fastnn._ops.inputs import convert_float_inputs, convert_indices
from fastnn._ops.native import are_plain_floats, empty, is_plain_index_array
from fastnn._ops.outputs import prepare_output
from fastnn._ops.post_ops import NO_POST_OPS

if TYPE_CHECKING:
    from fastnn._types import Array, DType, Shape

# The state is (a private copy of the indices, the table's shape, its dtype).
EmbeddingCache: TypeAlias = "Cache[tuple[Array, Shape, DType]]"


class RowGradient(NamedTuple):
    """A gradient that is 0 outside some rows. The optimizers update only those rows.

    Attributes
    ----------
    indices : ndarray of shape (count,)
        Distinct row indices.
    rows : ndarray of shape (count, ...)
        The gradient of each of those rows.
    """

    indices: Array
    rows: Array


class IndexRangeError(IndexError, ValueError):
    """An IndexError as in NumPy, and a ValueError like every other invalid value."""


def check_indices(indices: Array, row_count: int, name: str = "indices") -> None:
    is_invalid = (indices < 0) | (indices >= row_count)
    if is_invalid.any():
        position = np.unravel_index(is_invalid.argmax(), indices.shape)
        raise IndexRangeError(
            f"{name}[{', '.join(map(str, position))}] = {indices[position]} is out of range for "
            f"a table of {row_count} rows"
        )


def prepare_embedding_forward(
    indices: Any, table: Any, need_grad: bool, out: Array | None
) -> tuple[Array, Array, Array]:
    """Return the int64 indices, the table and the array for y."""
    inputs = None if out is None else {"indices": indices, "table": table}
    if not is_plain_index_array(indices):
        indices = convert_indices("indices", indices)
    if not are_plain_floats(table):
        (table,) = convert_float_inputs(table=table)
    if table.ndim != 2:
        raise make_shape_error("table", table, "(table_rows, width)")
    shape = (*indices.shape, table.shape[1])
    y = (
        empty(shape, table.dtype)
        if inputs is None
        else prepare_output("out", out, shape, table.dtype, inputs)
    )
    return indices.copy() if need_grad else indices, table, y


def make_embedding_cache(indices: Array, table: Array, y: Array) -> EmbeddingCache:
    return Cache("embedding", (), (indices, table.shape, y.dtype), y, "identity", NO_POST_OPS)


def prepare_embedding_backward(
    given_dy: Any, cache: EmbeddingCache, sparse: bool, out: Array | None
) -> tuple[Array, Array | None]:
    """Return dy, and the array for a dense gradient."""
    dy, (_, shape, dtype) = given_dy, cache.state
    if not (are_plain_floats(dy) and dy.dtype == dtype):
        dy, _ = convert_float_inputs(dy=dy, table=np.empty(0, dtype))
    check_output_gradient(cache, dy)
    if out is None:
        return dy, None if sparse else empty(shape, dy.dtype)
    if sparse:
        raise ValueError("out is for a dense gradient, so it must be None with sparse=True")
    return dy, prepare_output("out", out, shape, dy.dtype, {"dy": given_dy})
