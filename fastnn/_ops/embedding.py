"""Embedding lookup."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.cache import check_cache
from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.embedding_validation import (
    EmbeddingCache,
    RowGradient,
    check_indices,
    make_embedding_cache,
    prepare_embedding_backward,
    prepare_embedding_forward,
)
from fastnn._ops.native import empty, kernels
from fastnn._ops.outputs import copy_to_output

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array


@fill_docstring
def embedding(
    indices: ArrayLike, table: ArrayLike, *, need_grad: bool = True, out: Array | None = None
) -> tuple[Array, EmbeddingCache | None]:
    """Look up rows: `table[indices]`.

    Parameters
    ----------
    indices : array_like of integers
        Of any shape, each in [0, table_rows).
    table : array_like of shape (table_rows, width)
        It may be updated before backward, which does not read it.
    $need_cache
    $out

    Returns
    -------
    y : ndarray of shape (*indices.shape, width)
        The rows.
    cache : Cache or None
        For `embedding_backward`. It holds a copy of `indices`.

    $raises
    IndexError
        If an index is out of range. The message names it, and the error is a ValueError too.
    """
    indices, table, y = prepare_embedding_forward(indices, table, need_grad, out)
    if not kernels[y.dtype].embedding_forward(indices, table, y):
        check_indices(indices, len(table))
    return copy_to_output(out, y), make_embedding_cache(indices, table, y) if need_grad else None


@fill_docstring
def embedding_backward(
    dy: ArrayLike, cache: EmbeddingCache | None, *, sparse: bool = False, out: Array | None = None
) -> Array | RowGradient:
    """Compute the gradient of `embedding` with respect to the table.

    Repeated indices are summed in a fixed order, so the result is deterministic.

    Parameters
    ----------
    $backward
    sparse : bool, default False
        Return only the rows that were looked up. The cost of this call, and of an optimizer's
        step with its result, then does not depend on the table's size.
    out : ndarray, optional
        Receives the dense result, and must have its shape and dtype.

    Returns
    -------
    dtable : ndarray of shape (table_rows, width), or RowGradient
        With `sparse=True`, the pair (distinct indices in order of first occurrence, their rows).

    $raises
    """
    cache = check_cache(cache, "embedding")
    indices, (row_count, width), _ = cache.state
    dy, dtable = prepare_embedding_backward(dy, cache, sparse, out)
    module = kernels[dy.dtype]
    if dtable is not None:
        module.embedding_backward(dy, indices, row_count, dtable, None)
        return copy_to_output(out, dtable)
    capacity = min(indices.size, row_count)
    row_indices, rows = np.empty(capacity, np.int64), empty((capacity, width), dy.dtype)
    count = module.embedding_backward(dy, indices, row_count, rows, row_indices)
    return RowGradient(row_indices[:count], rows[:count])
