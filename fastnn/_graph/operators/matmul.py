"""Sets of independent matrix products."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, require, require_value
from fastnn._graph.operators.permute import StridedAxis, get_permuted_axes, merge_strided_axes
from fastnn._graph.values import Attributes, Value


def find_matrix_strides(axes: Sequence[StridedAxis]) -> tuple[int, int, int] | None:
    """The strides between matrices, rows and columns, or None if the view needs a copy."""
    *groups, rows, columns = axes
    groups = merge_strided_axes(groups)
    if len(groups) > 1 or 1 not in (rows.stride, columns.stride):
        return None
    return groups[0].stride if groups else 0, rows.stride, columns.stride


class Matmul(Operator):
    """`a @ b` over the last two axes of two batches, whose other axes are equal.

    It reads each input as if `a_axes` or `b_axes` had permuted it. An empty tuple keeps the order.
    """

    name = "matmul"
    input_names = ("a", "b")
    required_input_count = 2
    defaults: ClassVar[Attributes] = {"a_axes": (), "b_axes": ()}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        views = self._get_views(inputs, attributes)
        a, b = (tuple(axis.extent for axis in view) for view in views)
        require((*a[:-2], a[-1]) == b[:-1], f"cannot multiply shape {a} by shape {b}")
        require(all(map(find_matrix_strides, views)), "a_axes or b_axes needs a copy of its input")
        return Value((*a[:-1], b[-1]))

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        """The matrix count per batch row, m, k and n, and the three strides of each input."""
        a, b = self._get_views(inputs, attributes)
        strides = [stride for view in (a, b) for stride in find_matrix_strides(view) or ()]
        group_count = math.prod(axis.extent for axis in a[:-2])
        return group_count, a[-2].extent, a[-1].extent, b[-1].extent, *strides

    def get_backward_reads(self, gradients: Collection[str]) -> Collection[str]:
        return ["b" if name == "a" else "a" for name in gradients]

    def _get_views(self, inputs: Inputs, attributes: Attributes) -> list[list[StridedAxis]]:
        views = []
        for name, value in zip(self.input_names, inputs, strict=True):
            value = require_value(name, value, min_rank=2, batched=True)
            axes = attributes[f"{name}_axes"] or range(len(value.shape))
            views.append(get_permuted_axes(value, axes))
        return views


class GroupedLinear(Operator):
    """`x[:, g] @ weight[g]` for each group g, as in the members of an ensemble.

    `weight` is (groups, inputs, outputs), or (groups, outputs, inputs) if `transposed`.
    """

    name = "grouped_linear"
    input_names = ("x", "weight")
    required_input_count = 2
    defaults: ClassVar[Attributes] = {"transposed": False}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], batched=True)
        weight = require_value("weight", inputs[1], min_rank=3, batched=False)
        group_count, *widths = weight.shape
        *input_widths, output_width = widths[::-1] if attributes["transposed"] else widths
        require(
            len(widths) == 2 and x.shape == (group_count, *input_widths),
            f"weight {weight.shape} does not fit x {x.shape}",
        )
        return Value((group_count, output_width))

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        return require_value("x", inputs[0]).shape[0], attributes["transposed"]

    def get_backward_reads(self, gradients: Collection[str]) -> Collection[str]:
        return ["weight" if name == "x" else "x" for name in gradients]
