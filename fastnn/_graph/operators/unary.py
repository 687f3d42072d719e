"""Functions of one input that no layer fuses as its activation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, check_optional, require, require_value
from fastnn._graph.values import Attributes, Value
from fastnn._native.runtime import UnaryFunction

FUNCTION_CODES = {code.name.removeprefix("UNARY_").lower(): code for code in UnaryFunction}


class Unary(Operator):
    """An elementwise function by its NumPy name, or one of these.

    "clip" limits x to [low, high], "greater" is 1 where x > low and else 0, and "log_softmax"
    applies along the last axis. "hardtanh" is "clip" with a gradient of 0 at the limits.
    """

    name = "unary"
    defaults: ClassVar[Attributes] = {"function": "exp", "low": -math.inf, "high": math.inf}
    backward_reads = ("x", "output")

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        function = attributes["function"]
        require(function in FUNCTION_CODES, f"unknown function {function!r:.80}")
        return require_value("x", inputs[0])

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        return FUNCTION_CODES[attributes["function"]], attributes["low"], attributes["high"]


class Float64Affine(Operator):
    """`x * scale + shift` per column, computed in float64 and then rounded to the plan's dtype."""

    name = "float64_affine"
    input_names = ("x", "scale", "shift")
    required_input_count = 3

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], ("float64",), batched=True)
        check_optional("scale", inputs[1], (x.width,), element_type="float64")
        check_optional("shift", inputs[2], (x.width,), element_type="float64")
        return Value(x.shape)

    def describe_failure(self, inputs: Inputs, attributes: Attributes, detail: int) -> Exception:
        return FloatingPointError("a scaled input is NaN or infinite")
