"""The periodic embedding of numbers."""

from __future__ import annotations

from fastnn._graph.operators.base import Inputs, Operator, check_optional, require, require_value
from fastnn._graph.values import Attributes, Value

MAX_FREQUENCY_COUNT = 256  # both bound the kernel's scratch memory
MAX_UNITS = 64


class PeriodicEmbedding(Operator):
    """Along the last axis, with `angle[f, k] = 2 * pi * frequency[f, k] * x[f] + phase[f, k]`:

    y[f * units + d] = sum_k weight[f, k, d] * cos(angle[f, k])
    """

    name = "periodic_embedding"
    input_names = backward_reads = ("x", "frequency", "phase", "weight")
    required_input_count = 4

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], min_rank=1)
        shape = require_value("weight", inputs[3], batched=False).shape
        require(
            len(shape) == 3
            and shape[0] == x.width
            and shape[1] <= MAX_FREQUENCY_COUNT
            and shape[2] <= MAX_UNITS,
            f"weight must have shape ({x.width}, at most {MAX_FREQUENCY_COUNT}, at most "
            f"{MAX_UNITS}), got {shape}",
        )
        check_optional("frequency", inputs[1], shape[:2])
        check_optional("phase", inputs[2], shape[:2])
        return Value((*x.shape[:-1], x.width * shape[2]), x.batched)
