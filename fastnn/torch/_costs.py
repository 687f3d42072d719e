"""Estimates whether a region is faster on the executor than as PyTorch's separate operations.

A region costs one autograd node written in Python, and saves the overhead of each operation that
it replaces. All times are rough measurements in microseconds.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fastnn._graph import Graph, Node


class Saving(NamedTuple):
    """The time saved by one call, as a function of the batch size."""

    fixed: float = 0.0
    per_row: float = 0.0


class _OperatorSaving(NamedTuple):
    forward: float  # PyTorch's overhead without autograd
    training: float  # its overhead for both passes
    per_element: float = 0.0  # of the first input; per multiply-add for "linear"


REGION_FORWARD_COST = 7.0
REGION_TRAINING_COST = 45.0
# Of a linear layer, without and with gradients. It decides at small batch sizes.
SAVINGS_PER_WEIGHT = (1e-4, 3e-5)
PRODUCT_SAVING_PER_ROW = 1.2  # from about 8 rows on, PyTorch's products have a higher fixed cost
_DEFAULT_SAVING = _OperatorSaving(1.5, 9.0)
_SAVINGS = {  # by operator, or by the variant of one
    "batch_norm": _OperatorSaving(25.0, 38.0, 1e-4),
    "concatenate": _OperatorSaving(3.0, 12.0),
    "cross_entropy": _OperatorSaving(5.0, 10.0, 6e-4),
    "dropout": _OperatorSaving(6.0, 16.0, 1e-3),
    "embedding": _OperatorSaving(5.0, 26.0),
    "gelu": _OperatorSaving(15.0, 80.0),
    "gelu_tanh": _OperatorSaving(2.0, 10.0, 1e-3),
    "grouped_linear": _OperatorSaving(10.0, 60.0, 1e-4),
    "hinge": _OperatorSaving(5.0, 10.0, 2e-3),
    "layer_norm": _OperatorSaving(6.0, 23.0, 1e-4),
    "linear": _OperatorSaving(6.0, 36.0, 4e-6),
    "loss": _OperatorSaving(14.0, 25.0, 2e-4),
    "matmul": _OperatorSaving(8.0, 50.0, 1e-4),
    "mish": _OperatorSaving(2.0, 10.0, 2e-3),
    "multiply": _OperatorSaving(1.5, 12.0),
    "reduce": _OperatorSaving(4.0, 16.0),
    "rms_norm": _OperatorSaving(20.0, 130.0),
    "sigmoid_cross_entropy": _OperatorSaving(18.0, 43.0, 2e-3),
    "softmax": _OperatorSaving(2.0, 10.0, 2e-4),
    "softplus": _OperatorSaving(2.0, 10.0, 1e-3),
    "squared_hinge": _OperatorSaving(5.0, 10.0, 2e-3),
    "tanh": _OperatorSaving(2.0, 12.0, 8e-4),
}


def _get_operator_saving(node: Node) -> _OperatorSaving:
    if node.attributes.get("centered") is False:
        return _SAVINGS["rms_norm"]
    variant = node.attributes.get("function") or node.attributes.get("kind", "")
    return _SAVINGS.get(variant) or _SAVINGS.get(node.operator, _DEFAULT_SAVING)


def estimate_saving(graph: Graph, is_training: bool) -> Saving:
    """The sum over the nodes, without the region's own cost."""
    fixed = per_row = 0.0
    for node in graph.nodes:
        saving, output = _get_operator_saving(node), graph.values[node.output]
        fixed += saving.training if is_training else saving.forward
        x = graph.values[node.sources[0]]
        work = x.size
        if node.operator == "linear":
            work *= output.width - 1  # PyTorch's matrix-vector product is as fast as fastnn's
            per_row += x.batched * (output.width > 1) * PRODUCT_SAVING_PER_ROW
            fixed += x.width * output.width * SAVINGS_PER_WEIGHT[is_training]
        per_row += x.batched * work * saving.per_element
    return Saving(fixed, per_row)


def compute_min_batch_size(saving: Saving, is_training: bool) -> float:
    """The batch size from which the region is faster. It can be infinite."""
    deficit = (REGION_TRAINING_COST if is_training else REGION_FORWARD_COST) - saving.fixed
    if deficit <= 0:
        return 1
    return max(1, deficit / saving.per_row) if saving.per_row else math.inf
