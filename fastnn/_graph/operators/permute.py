"""Operators that reorder or repeat the elements of each batch row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from fastnn._graph.operators.base import Inputs, Operator, get_operator, require, require_value
from fastnn._graph.values import Attributes, Value

PERMUTATION_RANK = 4  # the kernel's loops within a batch row


class StridedAxis(NamedTuple):
    extent: int
    stride: int  # in elements


def get_permuted_axes(value: Value, axes: Sequence[int]) -> list[StridedAxis]:
    """The axes of a view of `value`'s row, in the order `axes`."""
    shape = value.shape
    require(sorted(axes) == [*range(len(shape))], f"{axes!s:.80} does not permute shape {shape}")
    return [StridedAxis(shape[axis], math.prod(shape[axis + 1 :])) for axis in axes]


def merge_strided_axes(axes: Sequence[StridedAxis]) -> list[StridedAxis]:
    """Omits the axes of length 1, and merges those that are also adjacent in memory."""
    merged: list[StridedAxis] = []
    for extent, stride in axes:
        if merged and merged[-1].stride == extent * stride:
            merged[-1] = StridedAxis(merged[-1].extent * extent, stride)
        elif extent > 1:
            merged.append(StridedAxis(extent, stride))
    return merged


class Permute(Operator):
    """Axis i of the output is axis `axes[i]` of `x`. Neither counts the batch axis."""

    name = "permute"
    defaults: ClassVar[Attributes] = {"axes": ()}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0])
        axes = get_permuted_axes(x, attributes["axes"])
        require(
            len(merge_strided_axes(axes)) <= PERMUTATION_RANK,
            f"{attributes['axes']} separates more than {PERMUTATION_RANK} runs of axes",
        )
        return replace(x, shape=tuple(axis.extent for axis in axes))

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        """The extents of the loops, then their strides in `x` and in the output."""
        x = require_value("x", inputs[0])
        axes = merge_strided_axes(get_permuted_axes(x, attributes["axes"])) or [StridedAxis(1, 1)]
        loops = [
            (extent, stride, math.prod(axis.extent for axis in axes[index + 1 :]))
            for index, (extent, stride) in enumerate(axes)
        ]
        # The last two loops include the axes along which `x` and the output are contiguous.
        loops[:-1] = sorted(loops[:-1], key=lambda loop: loop[1] == 1)
        loops[:0] = [(1, 0, 0)] * (PERMUTATION_RANK - len(loops))
        return [number for numbers in zip(*loops, strict=True) for number in numbers]


class Expand(Operator):
    """Repeats `x` along its axes of length 1, to `shape`.

    It runs on the kernels of `add`, so it has a second input, which must be absent.
    """

    name = "expand"
    input_names = ("x", "absent")
    defaults: ClassVar[Attributes] = {"shape": ()}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0])
        output = replace(x, shape=attributes["shape"])
        require(
            inputs[1] is None and get_operator("add").infer_output([x, output], {}) == output,
            f"cannot expand {x.shape} to {output.shape}",
        )
        return output

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        operands = [inputs[0], self.infer_output(inputs, attributes)]
        return get_operator("add").get_arguments(operands, {})
