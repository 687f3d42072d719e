"""`fastnn.HierarchicalSoftmax`, as plain NumPy formulas."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.hierarchical.layer import TreeLayer
from fastnn._ops.hierarchical.validation import Batch, Layer, check_batch
from fastnn._ops.optimizers import ParameterUpdate
from fastnn._types import Array
from fastnn.reference._common import ignore_float_errors
from fastnn.reference.optim import apply_update

if TYPE_CHECKING:
    from fastnn._ops.hierarchical.tree import Tree
    from fastnn._ops.optimizers import Optimizer

__all__ = ["HierarchicalSoftmax"]


def _compute_log_logistic(z: Array) -> Any:
    return -np.logaddexp(0, -z)


def _find_path(tree: Tree, label: int) -> tuple[Array, Array]:
    """Return a class's ancestors, and for each 1 if the path takes its second child, else -1."""
    _, parent_edges, depths, _ = tree.get_native_arrays()
    edges, vertex = np.empty(depths[label], np.int64), label
    for i in range(len(edges)):
        edges[i] = parent_edges[vertex]
        vertex = tree.n_classes + edges[i] // 2
    return edges // 2, edges % 2 * 2 - 1


def _compute_log_probabilities(layer: Layer, x: Array) -> Array:
    tree, weights, bias = layer
    scores = weights.astype(np.float64) @ x.T + bias[:, None]
    log_probabilities = np.zeros((2 * tree.n_classes - 1, len(x)))
    for node, (first, second) in reversed(list(enumerate(tree.children))):
        log_probabilities[first] = log_probabilities[tree.n_classes + node] + _compute_log_logistic(
            -scores[node]
        )
        log_probabilities[second] = log_probabilities[
            tree.n_classes + node
        ] + _compute_log_logistic(scores[node])
    return log_probabilities[: tree.n_classes].T


class HierarchicalSoftmax(TreeLayer):
    """See `fastnn.HierarchicalSoftmax`."""

    @ignore_float_errors
    def _compute_loss(
        self, layer: Layer, batch: Batch, dx: Array | None, optimizer: Optimizer | None
    ) -> tuple[Any, Any]:
        check_batch(layer, batch)
        tree, weights, bias = layer
        x, labels, given, reduction = batch
        row_weights = np.ones(len(x)) if given is None else given
        if reduction == "mean" and row_weights.any():
            row_weights = row_weights / row_weights.sum()
        losses, dx_sum = np.zeros(len(x)), np.zeros(x.shape)
        dw, db, visited = np.zeros(weights.shape), np.zeros(bias.shape), np.zeros(bias.shape, bool)
        for row in np.flatnonzero(row_weights):
            path, signs = _find_path(tree, labels[row])
            margins = signs * (weights[path] @ x[row].astype(np.float64) + bias[path])
            losses[row] = -row_weights[row] * _compute_log_logistic(margins).sum()
            derivatives = -row_weights[row] * signs * np.exp(_compute_log_logistic(-margins))
            dx_sum[row] = derivatives @ weights[path]
            dw[path] += np.outer(derivatives, x[row])
            db[path] += derivatives
            visited[path] = True
        nodes = np.flatnonzero(visited)
        grads = nodes, dw[nodes].astype(x.dtype), db[nodes].astype(x.dtype)
        if dx is not None:
            dx[...] = dx_sum
        if optimizer is not None:
            self._update_nodes(optimizer, *grads)
        is_per_row = reduction == "none"
        return losses.astype(x.dtype) if is_per_row else float(losses.sum()), grads

    def _update_nodes(self, optimizer: Optimizer, nodes: Array, dw: Array, db: Array) -> None:
        for i, grad in enumerate((dw, db)):
            arrays = (optimizer.params[i], optimizer.first[i], optimizer.second[i])
            # Transposed, as a node's incoming weights are a row.
            gathered: list[Any] = [None if array is None else array[nodes].T for array in arrays]
            settings = optimizer._settings._replace(max_norm=np.inf) if i else optimizer._settings
            value, first, second = gathered
            options = optimizer.regularised[i], optimizer.steps + 1
            apply_update(settings, ParameterUpdate(value, grad.T, first, second, *options))
            for array, rows in zip(arrays, gathered, strict=True):
                if array is not None:
                    array[nodes] = rows.T

    @ignore_float_errors
    def _compute_probabilities(self, layer: Layer, x: Array, log: bool, result: Array) -> None:
        log_probabilities = _compute_log_probabilities(layer, x)
        result[...] = log_probabilities if log else np.exp(log_probabilities)

    @ignore_float_errors
    def _find_top_k(self, layer: Layer, x: Array, log: bool, classes: Array, values: Array) -> None:
        log_probabilities = _compute_log_probabilities(layer, x)
        order = np.argsort(
            np.where(np.isnan(log_probabilities), -np.inf, -log_probabilities),
            axis=1,
            kind="stable",
        )
        classes[...] = order[:, : classes.shape[1]]
        best = np.take_along_axis(log_probabilities, classes, axis=1)
        values[...] = best if log else np.exp(best)
