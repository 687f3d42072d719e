"""Hierarchical softmax."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._dispatch import kernels
from fastnn._ops.hierarchical.layer import TreeLayer
from fastnn._ops.hierarchical.validation import Batch, Layer, check_batch
from fastnn._ops.linear import linear
from fastnn._ops.native import REDUCTION_CODES, empty
from fastnn._types import Array

if TYPE_CHECKING:
    from fastnn._ops.optimizers import Optimizer

# Rows are scored a block at a time: enough to keep the product efficient, with bounded memory.
MAX_BLOCK_SCORES = 2**23
MIN_BLOCK_ROWS = 32


class HierarchicalSoftmax(TreeLayer):
    """An output layer for very many classes, which are the leaves of a binary tree.

    Node i takes its second child with probability `logistic(x @ weights[i] + bias[i])`. A class's
    probability is the product along its path, so the loss and a step visit only that path.

    Parameters
    ----------
    n_features : int
        The width of `x`.
    n_classes : int, optional
        Alone, it selects a balanced tree.
    counts : array_like of shape (n_classes,) or mapping, optional
        Class frequencies, which select a Huffman tree. Keys are class indices.
    tree : Tree or array_like of shape (n_classes - 1, 2), optional
        A tree, or its `children`.
    dtype : {float32, float64}, default float32
        The weights' dtype. `x` is converted to it.

    Attributes
    ----------
    tree : Tree
        The classes' tree.
    weights : ndarray of shape (n_classes - 1, n_features)
        Initially 0.
    bias : ndarray of shape (n_classes - 1,)
        Initially 0.

    Raises
    ------
    TypeError, ValueError
        If the arguments are invalid, or contradict each other.
    """

    def _compute_loss(
        self, layer: Layer, batch: Batch, dx: Array | None, optimizer: Optimizer | None
    ) -> tuple[Any, Any]:
        tree, weights, bias = layer
        dtype = weights.dtype

        def allocate_gradients(count: int) -> tuple[Array, Array, Array]:
            dw = empty((count, weights.shape[1]), dtype)
            return np.empty(count, np.int64), dw, np.empty(count, dtype)

        row_losses = empty(batch.labels.shape, dtype) if batch.reduction == "none" else None
        update = None if optimizer is None else _get_update_arguments(optimizer)
        allocator = allocate_gradients if dx is not None and update is None else None
        result = kernels[dtype].tree_loss(
            tree.get_native_arrays(),
            weights,
            bias,
            *batch[:3],
            REDUCTION_CODES[batch.reduction],
            dx,
            row_losses,
            allocator,
            update,
        )
        if result is None:
            check_batch(layer, batch)
            raise ValueError("labels or sample_weight changed during the call")
        return result if row_losses is None else (row_losses, result[1])

    def _update_nodes(self, optimizer: Optimizer, nodes: Array, dw: Array, db: Array) -> None:
        kernels[dw.dtype].tree_update(nodes, dw, db, _get_update_arguments(optimizer))

    def _compute_probabilities(self, layer: Layer, x: Array, log: bool, result: Array) -> None:
        _score_all_nodes(layer, x, log, None, result)

    def _find_top_k(self, layer: Layer, x: Array, log: bool, classes: Array, values: Array) -> None:
        tree, weights, bias = layer
        kernels[x.dtype].tree_search(
            tree.get_native_arrays(), weights, bias, x, log, classes, values
        )
        unfinished_rows = np.flatnonzero(classes[:, 0] < 0)
        if unfinished_rows.size:
            results = classes[unfinished_rows], values[unfinished_rows]
            _score_all_nodes(layer, x[unfinished_rows], log, *results)
            classes[unfinished_rows], values[unfinished_rows] = results


def _get_update_arguments(optimizer: Optimizer) -> tuple[Any, ...]:
    state = (optimizer.params, optimizer.first, optimizer.second, optimizer.regularised)
    return (optimizer.get_native_settings(), optimizer.steps + 1, *state)


def _score_all_nodes(
    layer: Layer, x: Array, log: bool, classes: Array | None, values: Array
) -> None:
    tree, weights, bias = layer
    block_rows = max(MIN_BLOCK_ROWS, MAX_BLOCK_SCORES // len(bias))
    for start in range(0, len(x), block_rows):
        rows = slice(start, start + block_rows)
        scores, _ = linear(x[rows], weights.T, bias, need_grad=False)
        top_classes = None if classes is None else classes[rows]
        kernels[x.dtype].tree_scan(tree.get_native_arrays(), scores, log, top_classes, values[rows])
