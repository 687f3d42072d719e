"""The linear layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, check_optional, require, require_value
from fastnn._graph.values import Attributes, Value


class Linear(Operator):
    """`x @ weight + bias` along the last axis. `x` may be a CSR input.

    `weight` is (inputs, outputs), or (outputs, inputs) if `transposed`. `bf16` lets the products
    round their operands.
    """

    name = "linear"
    input_names = ("x", "weight", "bias")
    required_input_count = 2
    defaults: ClassVar[Attributes] = {"transposed": False, "bf16": False}
    takes_post_ops = True

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], ("float", "csr"), min_rank=1)
        weight = require_value("weight", inputs[1], batched=False)
        shape = weight.shape[::-1] if attributes["transposed"] else weight.shape
        require(shape[:-1] == (x.width,), f"weight {weight.shape} does not fit x {x.shape}")
        require(
            x.element_type != "csr" or not attributes["transposed"],
            "a CSR input needs transposed=False",
        )
        check_optional("bias", inputs[2], shape[1:])
        return Value((*x.shape[:-1], shape[1]), x.batched)

    def get_backward_reads(self, gradients: Collection[str]) -> Collection[str]:
        if "x" not in gradients:
            return ("x",)
        return ("x", "weight") if "weight" in gradients else ("weight",)

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        return attributes["transposed"], attributes["bf16"]
