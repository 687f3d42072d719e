"""The hierarchical softmax's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastnn._ops.arrays import as_contiguous, make_shape_error
from fastnn._ops.hierarchical.tree import Tree
from fastnn._ops.inputs import convert_float_inputs, convert_indices, convert_input
from fastnn._ops.loss_validation import (
    check_elements,
    check_labels,
    check_weights,
    prepare_loss_options,
)
from fastnn._ops.native import are_plain_floats, empty, is_plain_index_array, is_plain_output
from fastnn._ops.optimizers import Optimizer
from fastnn._ops.outputs import prepare_output
from fastnn._types import FLOAT64, Array, Shape

if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_ROWS = 2**31 - 1


class Layer(NamedTuple):
    tree: Tree
    weights: Array
    bias: Array


class Batch(NamedTuple):
    x: Array
    labels: Array
    sample_weight: Array | None
    reduction: str


def validate_layer(tree: Any, weights: Any, bias: Any) -> Layer:
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a HierarchicalSoftmax.Tree, got {type(tree).__name__}")
    if not are_plain_floats(weights, bias):
        weights, bias = convert_float_inputs(weights=weights, bias=bias)
    nodes = tree.n_classes - 1
    if weights.ndim != 2 or len(weights) != nodes or not weights.size:
        raise make_shape_error("weights", weights, f"({nodes}, features)", "a row per node")
    if bias.shape != (nodes,):
        raise make_shape_error("bias", bias, (nodes,), "one per node")
    return Layer(tree, weights, bias)


def prepare_features(layer: Layer, x: Any) -> Array:
    """In the weights' dtype, since promoting those would cost more than the call."""
    if not are_plain_floats(layer.weights, x):
        x = as_contiguous(convert_input("x", x), layer.weights.dtype)
    if x.ndim != 2 or x.shape[1] != layer.weights.shape[1] or len(x) > MAX_ROWS:
        raise make_shape_error("x", x, f"(rows, {layer.weights.shape[1]})")
    return x  # type: ignore[no-any-return]


def prepare_batch(layer: Layer, x: Any, labels: Any, sample_weight: Any, reduction: str) -> Batch:
    """The labels' and weights' values are left to `check_batch`."""
    x = prepare_features(layer, x)
    if not is_plain_index_array(labels):
        labels = convert_input("labels", labels)
    if labels.shape != x.shape[:1]:
        raise make_shape_error("labels", labels, x.shape[:1], "one per row of x")
    if not is_plain_index_array(labels):
        labels = convert_indices("labels", labels)
    sample_weight, _, _ = prepare_loss_options(x, sample_weight, None, None, reduction)
    return Batch(
        x,
        labels,
        None if sample_weight is None else as_contiguous(sample_weight, FLOAT64),
        reduction,
    )


def check_batch(layer: Layer, batch: Batch) -> None:
    check_labels("labels", batch.labels, layer.tree.n_classes)
    check_weights("sample_weight", batch.sample_weight)


def prepare_result(layer: Layer, out: Any, shape: Shape, **inputs: Any) -> Array:
    if out is None:
        return empty(shape, layer.weights.dtype)
    inputs.update(weights=layer.weights, bias=layer.bias)
    return prepare_output("out", out, shape, layer.weights.dtype, inputs)


def check_optimizer(layer: Layer, optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be from fastnn.optim, got {type(optimizer).__name__}")
    params = optimizer.params
    if len(params) != 2 or params[0] is not layer.weights or params[1] is not layer.bias:
        raise ValueError(
            "optimizer must be made from this layer's `params` alone, and those must be "
            "C-ordered arrays of one dtype"
        )
    for arrays in optimizer._get_written_arrays():
        if len(arrays) != 2 or not (
            is_plain_output(arrays[0], layer.weights.shape, layer.weights.dtype, {}, None)
            and is_plain_output(arrays[1], layer.bias.shape, layer.bias.dtype, {}, None)
        ):
            optimizer._check_state(range(2))
            if not all(array.flags.carray for array in arrays):
                raise ValueError("optimizer's moments must be C-ordered and aligned")


def copy_if_aliased(layer: Layer, array: Array) -> Array:
    """Copy `array` if the update could overwrite it."""
    shared = np.may_share_memory(array, layer.weights) or np.may_share_memory(array, layer.bias)
    return array.copy() if shared else array


def validate_node_gradients(layer: Layer, grads: Sequence[Any]) -> tuple[Array, Array, Array]:
    if not isinstance(grads, (tuple, list)) or len(grads) != 4:
        raise TypeError("grads must be (dx, nodes, dw, db), as `loss` returns them")
    _, nodes, dw, db = grads
    nodes = convert_input("nodes", nodes)
    if nodes.ndim != 1:
        raise make_shape_error("nodes", nodes, "(visited,)")
    nodes = convert_indices("nodes", nodes).copy()
    check_elements("nodes", nodes, (nodes < 0) | (nodes >= len(layer.bias)), "is not in the tree")
    check_elements("nodes", nodes, np.diff(nodes, prepend=-1) <= 0, "must exceed the one before")
    checked = []
    for name, grad, like in (("dw", dw, layer.weights), ("db", db, layer.bias)):
        array = as_contiguous(convert_input(name, grad), like.dtype)
        if array.shape != (len(nodes), *like.shape[1:]):
            raise make_shape_error(
                name, array, (len(nodes), *like.shape[1:]), "one per node listed"
            )
        checked.append(copy_if_aliased(layer, array))
    return nodes, checked[0], checked[1]
