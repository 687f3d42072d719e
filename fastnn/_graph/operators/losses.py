"""Softmax, and the operators that end a training graph in a scalar loss.

`row_weights` holds one float64 weight per batch row, and a mean divides by their sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from fastnn._graph.operators.base import (
    Inputs,
    Operator,
    check_optional,
    require,
    require_value,
)
from fastnn._graph.values import Attributes, Value
from fastnn._native.runtime import LossKind, Reduction

SCALAR = Value((), batched=False)
CLASS_LOSSES = ("cross_entropy", "hinge", "squared_hinge")
POINTWISE_LOSSES = (
    *("sigmoid_cross_entropy", "binary_hinge", "squared_binary_hinge"),
    *("squared_error", "absolute_error", "huber", "poisson", "quantile"),
)


class Softmax(Operator):
    """Along the last axis."""

    name = "softmax"
    backward_reads = ("output",)

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], min_rank=1)
        require(x.width < 2**31, f"softmax takes fewer than 2**31 classes, got {x.width}")
        return x


class LossOperator(Operator):
    differentiates_in_forward = True

    def is_row_wise(self, attributes: Attributes) -> bool:
        return False

    def describe_failure(self, inputs: Inputs, attributes: Attributes, detail: int) -> Exception:
        return ValueError(f"{self.name} received an invalid label, target or weight")


class Loss(LossOperator):
    """`gain` times the loss `kind`, whose option (margin, delta...) is `parameter`.

    `targets` holds an index per row, or floats of the scores' size. Pointwise losses take a weight
    and a quantile per column, and with `masks_missing_targets` they skip NaN targets.
    """

    name = "loss"
    input_names = (
        "scores",
        "targets",
        "row_weights",
        "class_weights",
        "output_weights",
        "quantiles",
    )
    required_input_count = 2
    defaults: ClassVar[Attributes] = {
        "kind": "cross_entropy",
        "parameter": 0.0,
        "reduction": "mean",
        "gain": 1.0,
        "ignore_index": None,
        "masks_missing_targets": False,
    }
    differentiable_inputs = ("scores",)

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        scores = require_value("scores", inputs[0], batched=True)
        targets = require_value("targets", inputs[1], ("index", "float"), batched=True)
        kind, reduction = attributes["kind"], attributes["reduction"]
        require(kind in CLASS_LOSSES + POINTWISE_LOSSES, f"unknown loss {kind!r:.80}")
        require(reduction in ("mean", "sum", "none"), f"unknown reduction {reduction!r:.80}")
        if targets.element_type == "index":
            is_valid = kind in CLASS_LOSSES and targets.size == 1 and scores.size < 2**31
        else:
            is_valid = kind in ("cross_entropy", *POINTWISE_LOSSES) and targets.size == scores.size
        require(is_valid, f"targets {targets} do not fit scores {scores} and loss {kind!r}")
        check_optional("row_weights", inputs[2], (), True, "float64")
        for name, value in zip(self.input_names[3:], inputs[3:], strict=True):
            check_optional(name, value, (scores.size,))
        return Value(()) if reduction == "none" else SCALAR

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        ignore_index = attributes["ignore_index"]
        return (
            LossKind[attributes["kind"].upper()],
            attributes["parameter"],
            Reduction[attributes["reduction"].upper()],
            attributes["gain"],
            ignore_index is not None,
            ignore_index or 0,
            attributes["masks_missing_targets"],
        )


class CustomLoss(LossOperator):
    """The mean loss that the training plan's `loss_function` returns."""

    name = "custom_loss"
    input_names = ("scores", "targets", "row_weights")
    required_input_count = 2
    differentiable_inputs = ("scores",)

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        require_value("scores", inputs[0], batched=True)
        require_value("targets", inputs[1], ("index", "float"), batched=True)
        check_optional("row_weights", inputs[2], (), True, "float64")
        return SCALAR


class HierarchicalSoftmax(LossOperator):
    """The mean loss along the training plan's `class_tree`. `weight` has a row per inner node."""

    name = "hierarchical_softmax"
    input_names = ("x", "weight", "bias", "labels", "row_weights")
    required_input_count = 4
    defaults: ClassVar[Attributes] = {"max_depth": 1}
    differentiable_inputs = ("x", "weight", "bias")
    sparse_gradients = required_gradients = ("weight", "bias")

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], batched=True)
        node_count = require_value("weight", inputs[1], min_rank=2).shape[0]
        check_optional("weight", inputs[1], (node_count, x.size))
        check_optional("bias", inputs[2], (node_count,))
        check_optional("labels", inputs[3], (), True, "index")
        check_optional("row_weights", inputs[4], (), True, "float64")
        require(0 < attributes["max_depth"] <= node_count, "max_depth does not fit weight")
        return SCALAR

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        return (attributes["max_depth"],)

    def get_max_sparse_rows(self, inputs: Inputs, attributes: Attributes) -> int:
        return int(attributes["max_depth"])
