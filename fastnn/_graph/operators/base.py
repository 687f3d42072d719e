"""The schema of an operator: what the passes must know about its native kernel."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import ClassVar, TypeAlias

from fastnn._graph.values import Attributes, ByteCount, ElementType, Value
from fastnn._types import Shape

Inputs: TypeAlias = Sequence[Value | None]

_OPERATORS: dict[str, Operator] = {}


class Operator:
    """A subclass with a `name` registers itself. The native kernel has the same name.

    Kernels trust their operands, and graphs come from files, so `infer_output` must reject every
    combination of shapes and attributes that the kernel cannot run.
    """

    name: ClassVar[str]
    input_names: ClassVar[tuple[str, ...]] = ("x",)  # empty: any number of inputs
    required_input_count: ClassVar[int] = 1
    defaults: ClassVar[Attributes] = {}
    backward_reads: ClassVar[tuple[str, ...]] = ()  # of `input_names`, and "output"
    differentiable_inputs: ClassVar[tuple[str, ...] | None] = None  # None: all float inputs
    required_gradients: ClassVar[tuple[str, ...]] = ()  # backward needs a buffer even if unused
    sparse_gradients: ClassVar[tuple[str, ...]] = ()  # backward can write these row by row
    takes_post_ops: ClassVar[bool] = False
    is_view: ClassVar[bool] = False  # the output is the first input's memory, and no kernel runs
    # Forward writes the gradients for an output gradient of 1, and there is no backward kernel.
    differentiates_in_forward: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _OPERATORS[cls.name] = cls()

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        """Validates the node, and returns its output. Raises ValueError."""
        raise NotImplementedError

    def get_arguments(self, inputs: Inputs, attributes: Attributes) -> Sequence[float]:
        """The kernel's scalar arguments."""
        return ()

    def get_state_size(self, inputs: Inputs, attributes: Attributes, itemsize: int) -> ByteCount:
        """The size of the buffer that forward writes for backward."""
        return ByteCount()

    def get_backward_reads(self, gradients: Collection[str]) -> Collection[str]:
        """What backward reads to compute the gradients of these inputs."""
        return self.backward_reads

    def get_modified_inputs(self, attributes: Attributes) -> tuple[str, ...]:
        """The inputs that forward updates in place."""
        return ()

    def get_max_sparse_rows(self, inputs: Inputs, attributes: Attributes) -> int:
        """How many rows of a sparse gradient one batch row can access."""
        raise NotImplementedError

    def passes_gradient(self, input_index: int, inputs: Inputs, attributes: Attributes) -> bool:
        """Is this input's gradient the output's gradient, so that no kernel need write it?"""
        return self.is_view

    def is_row_wise(self, attributes: Attributes) -> bool:
        """Does each row of the output depend only on the same row of the batched inputs?"""
        return True

    def describe_failure(self, inputs: Inputs, attributes: Attributes, detail: int) -> Exception:
        """The error for a forward call that failed with this `detail`."""
        return ValueError(f"{self.name} received invalid input")


def get_operator(name: str) -> Operator:
    if name not in _OPERATORS:
        raise ValueError(f"unknown operator {name!r:.80}")
    return _OPERATORS[name]


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_value(
    name: str,
    value: Value | None,
    element_types: Sequence[ElementType] = ("float",),
    min_rank: int = 0,
    batched: bool | None = None,
) -> Value:
    """`min_rank` does not count the batch axis."""
    if value is None:
        raise ValueError(f"{name} is required")
    if value.element_type not in element_types:
        raise ValueError(f"{name} must be {' or '.join(element_types)}, got {value.element_type}")
    require(len(value.shape) >= min_rank, f"{name} needs {min_rank} axes, got {value.shape}")
    require(batched in (None, value.batched), f"{name} must have batched={batched}")
    return value


def check_optional(
    name: str,
    value: Value | None,
    shape: Shape,
    batched: bool = False,
    element_type: ElementType = "float",
) -> None:
    expected = Value(shape, batched, element_type)
    require(value is None or value == expected, f"{name} must be {expected}, got {value}")


def get_tensor_size(value: Value, itemsize: int) -> ByteCount:
    """`itemsize` is the plan's dtype's."""
    byte_count = value.size * (itemsize if value.element_type == "float" else 8)
    return ByteCount(byte_count, 0) if value.batched else ByteCount(0, byte_count)
