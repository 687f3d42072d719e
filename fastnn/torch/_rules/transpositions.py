"""Permutations of the axes. Moving the batch axis only changes an operand's `position`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastnn._graph.operators.permute import get_permuted_axes, merge_strided_axes
from fastnn._types import Shape
from fastnn.torch._rules.registry import register_rule
from fastnn.torch._tracer import BatchPosition, Operand, Tracer, require


@register_rule("t", "T")
def lower_stored_transpose(tracer: Tracer, input: Operand) -> Operand:
    require(input.ndim == 2 and input.name is None, "not a stored matrix")
    return replace(input, shape=input.shape[::-1], is_transposed=not input.is_transposed)


def find_permutation_source(tracer: Tracer, name: str) -> tuple[str, Shape]:
    """The value that `name` is a permutation of, which can be itself, and the order of its axes."""
    for node in reversed(tracer.graph.nodes):
        if node.output == name and node.operator == "permute":
            return node.sources[0], node.attributes["axes"]
    return name, tuple(range(len(tracer.graph.values[name].shape)))


def _validate_dim(input: Operand, dim: int) -> int:
    require(type(dim) is int and -input.ndim <= dim < input.ndim, f"dim {dim!r}")
    return dim % input.ndim


@register_rule("permute")
def lower_permute(
    tracer: Tracer, input: Operand, *arguments: Any, dims: Sequence[int] | None = None
) -> Operand:
    if dims is None:
        dims = arguments[0] if arguments and isinstance(arguments[0], Sequence) else arguments
    axes = [_validate_dim(input, dim) for dim in dims]
    require(sorted(axes) == [*range(input.ndim)], f"dims {dims!r}")
    name, position = tracer.read_in_any_position(input), input.position
    if position.factor > 1:
        require(axes[0] == 0, "changes the batch axis")
    elif tracer.graph.values[name].batched:
        require(tracer.batch_rank == 1, "changes the batch axis")
        batch_axis = position.axis
        position = BatchPosition(axes.index(batch_axis))
        axes = [axis - (axis > batch_axis) for axis in axes if axis != batch_axis]
    name, previous_axes = find_permutation_source(tracer, name)
    axes = [previous_axes[axis] for axis in axes]
    view = get_permuted_axes(tracer.graph.values[name], axes)
    if len(merge_strided_axes(view)) > 1:
        name = tracer.read(tracer.add_node("permute", name, axes=axes))
    elif axes != sorted(axes):
        name = tracer.read(tracer.add_node("reshape", name, shape=[axis.extent for axis in view]))
    return tracer.create_view(input, name, position)


def lower_transpose(tracer: Tracer, input: Operand, dim0: int = -2, dim1: int = -1) -> Operand:
    dims = [*range(input.ndim)]
    first, second = _validate_dim(input, dim0), _validate_dim(input, dim1)
    dims[first], dims[second] = second, first
    return lower_permute(tracer, input, dims)


register_rule("transpose", "swapaxes", "swapdims", "mT", has_in_place_variant=False)(
    lower_transpose
)
