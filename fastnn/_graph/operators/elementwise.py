"""Operators that map each element on its own, with NumPy's broadcasting for two inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import groupby, zip_longest
from typing import ClassVar

from fastnn._graph.operators.base import Inputs, Operator, require, require_value
from fastnn._graph.values import Attributes, Value
from fastnn._ops.activation_table import get_activation

BROADCAST_RANK = 3  # the kernel's loops within a batch row


class Identity(Operator):
    """A copy. Fusion turns an activation or dropout that has no producer to join into this."""

    name = "identity"
    takes_post_ops = True

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        return require_value("x", inputs[0])


class Activation(Identity):
    """`parameter` is leaky ReLU's slope or ELU's alpha, and None is the function's default."""

    name = "activation"
    takes_post_ops = False
    defaults: ClassVar[Attributes] = {"function": "relu", "parameter": None}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        get_activation(attributes["function"])
        return super().infer_output(inputs, attributes)


class Dropout(Identity):
    """Inverted dropout."""

    name = "dropout"
    takes_post_ops = False
    defaults: ClassVar[Attributes] = {"drop_prob": 0.5}

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        drop_prob = attributes["drop_prob"]
        require(0 <= drop_prob <= 1, f"drop_prob must be in [0, 1], got {drop_prob}")
        return super().infer_output(inputs, attributes)


class Affine(Identity):
    """`x * scale + shift` with scalar constants."""

    name = "affine"
    takes_post_ops = False
    defaults: ClassVar[Attributes] = {"scale": 1.0, "shift": 0.0}

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        return attributes["scale"], attributes["shift"]

    def passes_gradient(self, input_index: int, inputs: Inputs, attributes: Attributes) -> bool:
        return bool(attributes["scale"] == 1)


class BinaryOperator(Operator):
    """Batched inputs have equal ranks, and an unbatched one does not reach the batch axis."""

    input_names = ("a", "b")
    required_input_count = 2

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        a, b = require_value("a", inputs[0]), require_value("b", inputs[1])
        axes = _align_axes(a, b)
        require(
            all(m == n or 1 in (m, n) for m, n in axes)
            and all(len(value.shape) == len(axes) for value in (a, b) if value.batched),
            f"cannot broadcast {a} with {b}",
        )
        require(len(_merge_axes(a, b)) <= BROADCAST_RANK, f"{a} and {b} alternate in too many axes")
        return Value(tuple(map(max, axes)), a.batched or b.batched)

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        """The output's three merged extents, then the strides of a and of b along them."""
        axes = _merge_axes(require_value("a", inputs[0]), require_value("b", inputs[1]))
        axes = [(1, 1)] * (BROADCAST_RANK - len(axes)) + axes
        strides = [
            math.prod(extents[axis + 1 :]) if extents[axis] == max(axes[axis]) else 0
            for extents in zip(*axes, strict=True)
            for axis in range(BROADCAST_RANK)
        ]
        return *map(max, axes), *strides


def _align_axes(a: Value, b: Value) -> list[tuple[int, int]]:
    return list(zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]


def _merge_axes(a: Value, b: Value) -> list[tuple[int, int]]:
    """Merges adjacent axes that broadcast alike."""
    axes = [extents for extents in _align_axes(a, b) if extents != (1, 1)]
    groups = [list(group) for _, group in groupby(axes, lambda pair: (pair[0] > 1, pair[1] > 1))]
    return [(math.prod(m for m, _ in group), math.prod(n for _, n in group)) for group in groups]


class Add(BinaryOperator):
    name = "add"

    def passes_gradient(self, input_index: int, inputs: Inputs, attributes: Attributes) -> bool:
        return inputs[input_index] == self.infer_output(inputs, attributes)


class Subtract(BinaryOperator):
    name = "subtract"

    def passes_gradient(self, input_index: int, inputs: Inputs, attributes: Attributes) -> bool:
        return input_index == 0 and inputs[0] == self.infer_output(inputs, attributes)


class Multiply(BinaryOperator):
    name = "multiply"

    def get_backward_reads(self, gradients: Collection[str]) -> Collection[str]:
        return ["b" if name == "a" else "a" for name in gradients]


class Divide(BinaryOperator):
    name = "divide"

    def get_backward_reads(self, gradients: Collection[str]) -> Collection[str]:
        return ("a", "b") if "b" in gradients else ("b",)
