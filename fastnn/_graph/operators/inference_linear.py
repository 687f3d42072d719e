"""The linear layers that only prediction uses. Packed weights are specific to the kernel module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, check_optional, require, require_value
from fastnn._graph.values import Attributes, Value
from fastnn._ops.native import kernels
from fastnn._types import FLOAT32

MAX_FIXED_ORDER_INPUTS = 16384
MAX_INT8_INPUTS = 65536
INT8_GROUP_DEPTH = 16


class InferenceLinear(Operator):
    """A linear layer whose `weight` is opaque. Only passes create it, and no file holds it."""

    input_names = ("x", "weight", "bias")
    required_input_count = 2
    defaults: ClassVar[Attributes] = {"out_features": 1}
    takes_post_ops = True
    max_input_count: ClassVar[int] = 2**40

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x, out_features = require_value("x", inputs[0], min_rank=1), attributes["out_features"]
        require(x.width <= self.max_input_count, f"x has more than {self.max_input_count} columns")
        require_value("weight", inputs[1], batched=False)
        check_optional("bias", inputs[2], (out_features,))
        return Value((*x.shape[:-1], out_features), x.batched)


class FixedOrderLinear(InferenceLinear):
    """A row's result is bitwise identical in every batch, whether or not `weight` is `packed`."""

    name = "fixed_order_linear"
    defaults: ClassVar[Attributes] = {"out_features": 1, "transposed": False, "packed": False}
    max_input_count = MAX_FIXED_ORDER_INPUTS

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        return attributes["transposed"], attributes["packed"]


class Bf16Linear(InferenceLinear):
    name = "bf16_linear"

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        require(kernels[FLOAT32].runs_bf16(), "this CPU has no fast bf16 instructions")
        return super().infer_output(inputs, attributes)


class Int8Linear(InferenceLinear):
    """`weight` includes the scales and the bias."""

    name = "int8_linear"
    max_input_count = MAX_INT8_INPUTS
