"""The output layer fused with its cross-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, check_optional, require, require_value
from fastnn._graph.operators.linear import Linear
from fastnn._graph.operators.losses import SCALAR, LossOperator
from fastnn._graph.values import Attributes, Value


class LinearCrossEntropy(LossOperator):
    """`gain` times the cross-entropy of `x @ weight + bias`, with bounded scratch memory.

    `targets` holds an index per vector of `x`, or probabilities. `parameter` is the label
    smoothing. The other attributes are those of "linear" and "loss".
    """

    name = "linear_cross_entropy"
    input_names = ("x", "weight", "bias", "targets", "row_weights", "class_weights")
    required_input_count = 2
    defaults: ClassVar[Attributes] = {
        **Linear.defaults,
        "parameter": 0.0,
        "reduction": "mean",
        "gain": 1.0,
        "ignore_index": None,
    }
    differentiable_inputs = ("x", "weight", "bias")

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        require_value("x", inputs[0], batched=True)
        scores = Linear().infer_output(inputs[:3], attributes)
        targets = require_value("targets", inputs[3], ("index", "float"), batched=True)
        size = scores.size // scores.width if targets.element_type == "index" else scores.size
        require(targets.size == size, f"targets {targets} do not fit scores {scores}")
        require(scores.width < 2**31, f"there must be fewer than 2**31 classes, got {scores.width}")
        require(attributes["reduction"] in ("mean", "sum"), "reduction must be 'mean' or 'sum'")
        require(
            inputs[4] is None or scores.size == scores.width,
            "row_weights need one vector of x per batch row",
        )
        check_optional("row_weights", inputs[4], (), True, "float64")
        check_optional("class_weights", inputs[5], (scores.width,))
        return SCALAR

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        ignore_index = attributes["ignore_index"]
        return (
            attributes["transposed"],
            attributes["bf16"],
            attributes["parameter"],
            attributes["reduction"] == "mean",
            attributes["gain"],
            ignore_index is not None,
            ignore_index or 0,
        )
