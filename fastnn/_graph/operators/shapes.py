"""Operators that rearrange or reduce elements. An `axis` does not count the batch axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, require, require_value
from fastnn._graph.values import Attributes, Value


def _get_axis(value: Value, axis: int) -> int:
    rank = len(value.shape)
    require(-rank <= axis < rank, f"axis {axis} is out of range for shape {value.shape}")
    return axis % rank


def _with_extent(value: Value, axis: int, extent: int) -> Value:
    return replace(value, shape=(*value.shape[:axis], extent, *value.shape[axis + 1 :]))


class Reshape(Operator):
    """Changes the shape of each batch row."""

    name = "reshape"
    defaults: ClassVar[Attributes] = {"shape": ()}
    is_view = True

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x, shape = require_value("x", inputs[0], ("float", "index")), attributes["shape"]
        require(math.prod(shape) == x.size, f"cannot reshape {x.shape} to {shape}")
        return replace(x, shape=shape)


class Concatenate(Operator):
    name = "concatenate"
    input_names = ()
    defaults: ClassVar[Attributes] = {"axis": -1}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        parts = [require_value("each input", value) for value in inputs]
        axis = _get_axis(parts[0], attributes["axis"])
        require(
            len({(len(part.shape), _with_extent(part, axis, 1)) for part in parts}) == 1,
            f"the inputs may differ only in axis {axis}, got {parts!s:.400}",
        )
        return _with_extent(parts[0], axis, sum(part.shape[axis] for part in parts))

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        """The product of the extents before `axis`."""
        first = require_value("each input", inputs[0])
        return (math.prod(first.shape[: attributes["axis"]]),)


class Slice(Operator):
    """`start:stop` along `axis`, of floats or indices."""

    name = "slice"
    defaults: ClassVar[Attributes] = {"start": 0, "stop": 1, "axis": -1}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], ("float", "index"))
        axis, start, stop = (
            _get_axis(x, attributes["axis"]),
            attributes["start"],
            attributes["stop"],
        )
        require(0 <= start < stop <= x.shape[axis], f"{start}:{stop} is outside shape {x.shape}")
        return _with_extent(x, axis, stop - start)

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        """The product of the extents before `axis`, and the slice's offset in elements."""
        x = require_value("x", inputs[0], ("float", "index"))
        axis = _get_axis(x, attributes["axis"])
        return math.prod(x.shape[:axis]), attributes["start"] * math.prod(x.shape[axis + 1 :])


class Reduce(Operator):
    """The sum or mean over the axes `start:stop`, which are removed.

    `over_batch` reduces the batch axis too, and needs `start` to be 0.
    """

    name = "reduce"
    defaults: ClassVar[Attributes] = {"start": 0, "stop": 0, "mean": False, "over_batch": False}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x, start, stop = require_value("x", inputs[0]), attributes["start"], attributes["stop"]
        require(0 <= start <= stop <= len(x.shape), f"axes {start}:{stop} are outside {x.shape}")
        over_batch = attributes["over_batch"]
        require(
            not over_batch or (x.batched and start == 0), "over_batch needs a batch and start=0"
        )
        return Value(x.shape[:start] + x.shape[stop:], x.batched and not over_batch)

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        """The product of the extents after the reduced axes, and `mean`."""
        shape = require_value("x", inputs[0]).shape
        return math.prod(shape[attributes["stop"] :]), attributes["mean"]

    def is_row_wise(self, attributes: Attributes) -> bool:
        return not attributes["over_batch"]
