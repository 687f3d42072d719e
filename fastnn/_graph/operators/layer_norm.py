"""Layer norm and RMS norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, check_optional, require, require_value
from fastnn._graph.values import Attributes, ByteCount, Value


class LayerNorm(Operator):
    """Normalizes along the last axis. Without `centered` it is RMS norm."""

    name = "layer_norm"
    input_names = ("x", "gamma", "beta")
    defaults: ClassVar[Attributes] = {"eps": 1e-5, "centered": True}
    backward_reads = ("x", "gamma")
    takes_post_ops = True

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], min_rank=1)
        check_optional("gamma", inputs[1], x.shape[-1:])
        check_optional("beta", inputs[2], x.shape[-1:])
        require(
            0 <= attributes["eps"] < math.inf,
            f"eps must be finite and at least 0, got {attributes['eps']}",
        )
        return x

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        return attributes["eps"], attributes["centered"]

    def get_state_size(self, inputs: Inputs, attributes: Attributes, itemsize: int) -> ByteCount:
        """Three statistics per normalized vector."""
        x = require_value("x", inputs[0])
        byte_count = 3 * itemsize * (x.size // x.width)
        return ByteCount(byte_count, 0) if x.batched else ByteCount(0, byte_count)
