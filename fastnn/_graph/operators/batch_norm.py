"""Batch norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, check_optional, require, require_value
from fastnn._graph.values import Attributes, ByteCount, Value


class BatchNorm(Operator):
    """Normalizes each channel, which is the first axis after the batch axis.

    In training it updates the running statistics in place, if it has them, and the float64
    `row_weights` are repeat counts.
    """

    name = "batch_norm"
    input_names = ("x", "gamma", "beta", "running_mean", "running_var", "row_weights")
    defaults: ClassVar[Attributes] = {"training": True, "decay": 0.9, "eps": 1e-5}
    backward_reads = ("x", "gamma", "row_weights")
    differentiable_inputs = ("x", "gamma", "beta")
    takes_post_ops = True

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], min_rank=1, batched=True)
        for name, value in zip(self.input_names[1:5], inputs[1:5], strict=True):
            check_optional(name, value, x.shape[:1])
        check_optional("row_weights", inputs[5], (), True, "float64")
        require(inputs[3] == inputs[4], "running_mean and running_var must be given together")
        require(attributes["training"] or inputs[3], "training=False needs running statistics")
        require(inputs[5] is None or x.size == x.shape[0], "row_weights needs x of shape (N, C)")
        return x

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        channel_count = require_value("x", inputs[0]).shape[0]
        return attributes["training"], attributes["decay"], attributes["eps"], channel_count

    def get_modified_inputs(self, attributes: Attributes) -> tuple[str, ...]:
        return ("running_mean", "running_var") if attributes["training"] else ()

    def get_state_size(self, inputs: Inputs, attributes: Attributes, itemsize: int) -> ByteCount:
        """Each channel's mean and inverse standard deviation, in float64."""
        return ByteCount(fixed=16 * require_value("x", inputs[0]).shape[0])

    def is_row_wise(self, attributes: Attributes) -> bool:
        return not attributes["training"]

    def describe_failure(self, inputs: Inputs, attributes: Attributes, detail: int) -> Exception:
        if detail < 0:
            return ValueError("batch norm needs at least 2 values per channel in training, got 1")
        source = "batch" if attributes["training"] else "running"
        return FloatingPointError(
            f"batch norm's {source} statistics of channel {detail} are invalid"
        )
