"""The operands of an ONNX graph during import, and the graph that they are lowered to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from fastnn._graph import Graph, Node, ParameterSpec
from fastnn._graph.operators.base import require
from fastnn._io.container import MAX_ROW_SIZE
from fastnn._types import Array, Shape

# Stands for the batch size in the result of Shape, which only rearranging operators accept.
BATCH_EXTENT = -(2**62)
MAX_LIST_LENGTH = 4096  # of shapes, axes and split sizes
# Constants may be reused and folded up to this multiple of their stored size, plus the allowance.
MAX_EXPANSION = 32
EXPANSION_ALLOWANCE = 2**26


@dataclass(frozen=True)
class Tensor:
    """A value of the graph. Its first ONNX axis is the batch axis.

    The graph holds "bool" values, and floats that were cast to an integer type, as floats.
    """

    name: str
    kind: Literal["float", "index", "bool", "cast_to_integer"] = "float"


@dataclass(frozen=True)
class Labels:
    """The element of `classes` with the largest score."""

    scores: str
    classes: Array


@dataclass(frozen=True)
class MergedBatch:
    """A value reshaped to `(-1, *shape)`, which can only be an output."""

    name: str
    shape: Shape


Operand: TypeAlias = "Array | Tensor | Labels | MergedBatch"
Converter = TypeVar("Converter", bound=Callable[..., "Operand | list[Operand]"])

# By operator name. Positional parameters are the inputs, and keyword-only ones the attributes.
CONVERTERS: dict[str, Callable[..., Operand | list[Operand]]] = {}


def register_converter(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def require_constant(name: str, operand: Operand | None, kinds: str = "f") -> Array:
    """`kinds` lists the allowed `dtype.kind` codes."""
    if not isinstance(operand, np.ndarray):
        raise ValueError(f"{name} must be a constant")
    require(operand.dtype.kind in kinds, f"{name} has the unsupported type {operand.dtype}")
    return operand


def require_integers(name: str, operand: Operand | list[int] | None) -> list[int]:
    """Return a list attribute or an integer constant as a list."""
    array = require_constant(
        name, np.array(operand, np.int64) if isinstance(operand, list) else operand, "i"
    )
    require(array.size <= MAX_LIST_LENGTH, f"{name} has more than {MAX_LIST_LENGTH} elements")
    return list(map(int, array.reshape(-1)))


def require_scalar(name: str, operand: Operand | None) -> float:
    constant = require_constant(name, operand, "fiub")
    require(constant.size == 1, f"{name} must be a scalar, got shape {constant.shape}")
    return float(constant.item())


def require_float(name: str, operand: Operand | None) -> str:
    """Return the name of a float value that depends on the model's inputs."""
    if isinstance(operand, MergedBatch):
        raise ValueError(f"{name} was reshaped across the batch axis")
    if not (isinstance(operand, Tensor) and operand.kind == "float"):
        raise ValueError(f"{name} must be a float tensor that is computed from the model's inputs")
    return operand.name


class ImportState:
    def __init__(self, opset: int, stored_byte_count: int) -> None:
        self.opset = opset
        self.graph = Graph()
        self.arrays: dict[str, Array] = {}
        self.producers: dict[str, Node] = {}
        self.static_batch_size: int | None = None  # that the exporter traced; any size is accepted
        self.operator = ""  # of the node that is being converted, and its output count
        self.output_count = 1
        self._remaining_bytes = MAX_EXPANSION * stored_byte_count + EXPANSION_ALLOWANCE

    def reserve_bytes(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        require(
            self._remaining_bytes >= 0,
            f"the constants expand to more than {MAX_EXPANSION} times their stored size",
        )

    def get_shape(self, name: str) -> Shape:
        """Without the batch axis."""
        return self.graph.values[name].shape

    def get_row_axis(self, name: str, axis: int, added_count: int = 0) -> int:
        """Convert an ONNX axis to an axis of one batch row, after `added_count` are inserted."""
        rank = 1 + len(self.get_shape(name)) + added_count
        require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        require(axis % rank != 0, f"axis={axis} is the batch axis, which is not supported")
        return axis % rank - 1

    def add_constant(self, array: Array) -> str:
        self.reserve_bytes(array.nbytes)
        name = self.graph.get_unique_name("constant")
        self.arrays[name] = array
        return self.graph.add_parameter(name, ParameterSpec(array.shape, trainable=False))

    def add_node(self, operator: str, *inputs: str | None, **attributes: object) -> str:
        name = self.graph.add_node(operator, *inputs, output=None, **attributes)
        size = self.graph.values[name].size
        require(size <= MAX_ROW_SIZE, f"a row of {size} elements is above {MAX_ROW_SIZE}")
        self.producers[name] = self.graph.nodes[-1]
        return name

    def add_reshape(self, name: str, shape: Shape) -> str:
        is_same = self.get_shape(name) == shape
        return name if is_same else self.add_node("reshape", name, shape=shape)

    def add_affine(self, name: str, scale: float, shift: float = 0.0) -> str:
        factor, name = self.split_factor(name)
        if (scale * factor, shift) == (1, 0):
            return name
        return self.add_node("affine", name, scale=scale * factor, shift=shift)

    def split_factor(self, name: str) -> tuple[float, str]:
        """Return `(factor, base)`, whose product is the value."""
        node = self.producers.get(name)
        if node and node.operator == "affine" and node.attributes["shift"] == 0:
            return node.attributes["scale"], node.sources[0]
        return 1.0, name

    def find_argument(self, name: str | None, function: str) -> str | None:
        """Return `x` if the value is `function(x)`, of an activation or a unary node."""
        node = self.producers.get(name or "")
        return node.inputs[0] if node and node.attributes.get("function") == function else None
