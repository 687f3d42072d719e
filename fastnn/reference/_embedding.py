"""Embedding lookup."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.cache import check_cache
from fastnn._ops.embedding_validation import (
    EmbeddingCache,
    RowGradient,
    check_indices,
    make_embedding_cache,
    prepare_embedding_backward,
    prepare_embedding_forward,
)
from fastnn.reference._common import ignore_float_errors, write_output

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array


def embedding(
    indices: ArrayLike, table: ArrayLike, *, need_grad: bool = True, out: Array | None = None
) -> tuple[Array, EmbeddingCache | None]:
    """See `fastnn.embedding`."""
    indices, table, y = prepare_embedding_forward(indices, table, need_grad, out)
    check_indices(indices, len(table))
    result = write_output(out, y, table[indices])
    return result, make_embedding_cache(indices, table, y) if need_grad else None


@ignore_float_errors
def embedding_backward(
    dy: ArrayLike, cache: EmbeddingCache | None, *, sparse: bool = False, out: Array | None = None
) -> Array | RowGradient:
    """See `fastnn.embedding_backward`."""
    cache = check_cache(cache, "embedding")
    dy, dtable = prepare_embedding_backward(dy, cache, sparse, out)
    indices, shape, _ = cache.state
    distinct, first_positions, groups = np.unique(indices.ravel(), True, True)
    rows = np.zeros((len(distinct), shape[1]))
    np.add.at(rows, groups, dy.reshape(indices.size, shape[1]))
    if dtable is None:
        order = first_positions.argsort()
        return RowGradient(distinct[order], rows[order].astype(dy.dtype))
    dense = np.zeros(shape, dy.dtype)
    dense[distinct] = rows
    return write_output(out, dtable, dense)
