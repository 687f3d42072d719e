"""Reshapes, slices, concatenation and reductions. None of them may split the batch axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fastnn._graph.values import ElementType
from fastnn._types import Shape
from fastnn.torch._rules.elementwise import (
    add_activation,
    lower_divide,
    lower_multiply,
    lower_subtract,
)
from fastnn.torch._rules.registry import register_functional, register_rule
from fastnn.torch._tracer import (
    BATCH_FIRST,
    BatchPosition,
    Operand,
    Tracer,
    UnsupportedOperation,
    require,
)


def _read_any(tracer: Tracer, operand: Operand) -> str:
    element_type: ElementType = "index" if operand.dtype is torch.int64 else "float"
    return tracer.read_in_any_position(operand, None, element_type)


def _find_batch_position(input: Operand, shape: Shape) -> BatchPosition:
    """After a reshape, which must keep the elements before the batch axis apart from the others."""
    batch_axis, factor = input.position
    batch_size, outer_size = input.shape[batch_axis] // factor, math.prod(input.shape[:batch_axis])
    if outer_size == 1 and shape and shape[0] % batch_size == 0:
        return BatchPosition(factor=shape[0] // batch_size)
    for axis, extent in enumerate(shape):
        if extent == batch_size and math.prod(shape[:axis]) == outer_size:
            return BatchPosition(axis)
    raise UnsupportedOperation("changes the batch axis")


def add_reshape(tracer: Tracer, input: Operand, shape: Shape) -> Operand:
    name = _read_any(tracer, input)
    value, position = tracer.graph.values[name], BATCH_FIRST
    if value.batched:
        require(tracer.batch_rank == 1, "changes the batch axis")
        position = _find_batch_position(input, shape)
        shape = position.get_value_shape(shape)[1:]
    if shape != value.shape:
        name = _read_any(tracer, tracer.add_node("reshape", name, shape=shape))
    return tracer.create_view(input, name, position)


def _lower_reshape(
    method: Callable[..., Tensor], tracer: Tracer, input: Operand, *args: object, **kwargs: object
) -> Operand:
    """PyTorch computes the new shape."""
    try:
        result = method(torch.empty(input.shape, dtype=input.dtype, device="meta"), *args, **kwargs)
    except (IndexError, RuntimeError) as error:
        raise UnsupportedOperation(str(error)) from None
    require(result.dtype is input.dtype, "reinterprets the dtype")
    return add_reshape(tracer, input, tuple(result.shape))


for _name in ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"):
    register_rule(_name)(partial(_lower_reshape, getattr(Tensor, _name)))


def _add_leading_axes(
    tracer: Tracer, input: Operand, sizes: Sequence[Any]
) -> tuple[Operand, Shape]:
    """Unpacks the arguments of `expand` or `repeat`, and gives `input` as many axes."""
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    require(len(sizes) >= input.ndim, "too few sizes")
    tracer.read_in_any_position(input, batched=True)
    return add_reshape(tracer, input, (1,) * (len(sizes) - input.ndim) + input.shape), (*sizes,)


@register_rule("expand", namespaces=[Tensor])
def lower_expand(tracer: Tracer, input: Operand, *arguments: Any) -> Operand:
    input, sizes = _add_leading_axes(tracer, input, arguments)
    shape = tuple(old if new == -1 else new for old, new in zip(input.shape, sizes, strict=True))
    position = input.position
    require(shape[position.axis] == input.shape[position.axis], "changes the batch axis")
    row_shape = position.get_value_shape(shape)[1:]
    result = tracer.add_node("expand", _read_any(tracer, input), shape=row_shape)
    return tracer.create_view(input, tracer.read(result), position)


@register_rule("repeat", namespaces=[Tensor])
def lower_repeat(tracer: Tracer, input: Operand, *arguments: Any) -> Operand:
    input, counts = _add_leading_axes(tracer, input, arguments)
    shape = [extent * count for extent, count in zip(input.shape, counts, strict=True)]
    return tracer.create_operand(
        _read_any(tracer, lower_expand(tracer, input, shape)), input.position
    )


def _add_slice(tracer: Tracer, input: Operand, dim: int, start: int, stop: int) -> Operand:
    name = _read_any(tracer, input)
    axis = tracer.get_axis(input, dim)
    if stop - start == input.shape[dim]:
        return replace(input)
    part = tracer.add_node("slice", name, start=start, stop=stop, axis=axis)
    return tracer.create_view(input, _read_any(tracer, part), input.position)


@register_rule("__getitem__")
def lower_index(tracer: Tracer, input: Operand, index: object) -> Operand:
    items: list[Any] = list(index) if isinstance(index, tuple) else [index]
    require(
        all(type(item) in (int, slice, type(None), type(...)) for item in items),
        "advanced indexing",
    )
    omitted_count = input.ndim - sum(type(item) in (int, slice) for item in items)
    require(omitted_count >= 0 and items.count(...) <= 1, "too many indices")
    position = items.index(...) if ... in items else len(items)
    items[position : position + 1] = [slice(None)] * omitted_count
    shape, dim = [], 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = input.shape[dim]
        if isinstance(item, slice):
            start, stop, step = item.indices(length)
            require(step == 1, "a slice with a step")
            shape.append(stop - start)
        else:
            require(-length <= item < length, f"index {item} is out of range")
            start, stop = item % length, item % length + 1
        if item != slice(None):
            input = _add_slice(tracer, input, dim, start, stop)
        dim += 1
    return replace(input) if tuple(shape) == input.shape else add_reshape(tracer, input, (*shape,))


def _get_length(input: Operand, dim: int) -> int:
    require(type(dim) is int and -input.ndim <= dim < input.ndim, f"dim {dim!r}")
    return input.shape[dim]


@register_rule("split")
def lower_split(
    tracer: Tracer, input: Operand, split_size: int | Sequence[int], dim: int = 0
) -> tuple[Operand, ...]:
    length = _get_length(input, dim)
    if isinstance(split_size, int):
        require(split_size > 0, f"split_size {split_size}")
        bounds = [*range(0, length, split_size), length]
    else:
        bounds = [0, *accumulate(split_size)]
        require(bounds[-1] == length, f"the sizes do not sum to {length}")
    return tuple(_add_slice(tracer, input, dim, *bound) for bound in pairwise(bounds))


@register_rule("chunk")
def lower_chunk(tracer: Tracer, input: Operand, chunks: int, dim: int = 0) -> tuple[Operand, ...]:
    require(chunks > 0, f"{chunks} chunks")
    return lower_split(tracer, input, math.ceil(_get_length(input, dim) / chunks), dim)


@register_rule("unbind")
def lower_unbind(tracer: Tracer, input: Operand, dim: int = 0) -> tuple[Operand, ...]:
    parts = lower_split(tracer, input, 1, dim)
    return tuple(_lower_reshape(Tensor.squeeze, tracer, part, dim) for part in parts)


@register_functional("glu")
def lower_glu(tracer: Tracer, input: Operand, dim: int = -1) -> Operand:
    require(_get_length(input, dim) % 2 == 0, "an odd length")
    value, gate = lower_chunk(tracer, input, 2, dim)
    return lower_multiply(tracer, value, add_activation("logistic", tracer, gate))


@register_rule("cat", "concat", "concatenate")
def lower_concatenate(
    tracer: Tracer, tensors: Sequence[Operand], dim: int = 0, *, axis: int | None = None
) -> Operand:
    names = [tracer.read_in_any_position(tensor) for tensor in tensors]
    position, *other_positions = {tensor.position for tensor in tensors}
    require(not other_positions, "mixes batch and other axes")
    axis = tracer.get_axis(tensors[0], dim if axis is None else axis)
    if len(names) == 1:  # the graph needs no copy, as it modifies no value
        return tracer.create_operand(names[0], position)
    return tracer.add_node("concatenate", *names, position=position, axis=axis)


@register_rule("hstack", "column_stack")
def lower_column_stack(tracer: Tracer, tensors: Sequence[Operand]) -> Operand:
    require(all(tensor.ndim > 1 for tensor in tensors), "a vector")
    return lower_concatenate(tracer, tensors, 1)


@register_rule("stack")
def lower_stack(tracer: Tracer, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    parts = [_lower_reshape(Tensor.unsqueeze, tracer, tensor, dim) for tensor in tensors]
    return lower_concatenate(tracer, parts, dim)


def lower_reduction(
    is_mean: bool,
    tracer: Tracer,
    input: Operand,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Operand:
    name = tracer.read_in_any_position(input)
    dims = [dim] if isinstance(dim, int) else dim or range(input.ndim)
    require(dims and all(-input.ndim <= d < input.ndim for d in dims), f"dim {dim!r}")
    dims = sorted(d % input.ndim for d in dims)
    start, stop = dims[0], dims[-1] + 1
    require(dims == [*range(start, stop)], "the reduced axes are not adjacent")
    shape = (*input.shape[:start], *[1] * len(dims), *input.shape[stop:])
    if input.position != BATCH_FIRST:
        first, *_, last = [tracer.get_axis(input, dim) for dim in (*dims, dims[-1])]
        result = tracer.add_node("reduce", name, start=first, stop=last + 1, mean=is_mean)
        position = input.position
        if keepdim:
            row_shape = position.get_value_shape(shape)[1:]
            return tracer.add_node("reshape", result.name, position=position, shape=row_shape)
        if start < position.axis:
            position = BatchPosition(position.axis - len(dims))
        return tracer.create_operand(tracer.read(result), position)
    offset = tracer.batch_rank if tracer.graph.values[name].batched else 0
    over_batch = start < offset
    require(not over_batch or (start == 0 and stop >= offset), "reduces a part of the batch")
    result = tracer.add_node(
        *("reduce", name),
        start=max(0, start - offset),
        stop=stop - offset,
        mean=is_mean,
        over_batch=over_batch,
    )
    if not keepdim:
        return result
    return tracer.add_node("reshape", result.name, shape=shape if over_batch else shape[offset:])


register_rule("sum")(partial(lower_reduction, False))
register_rule("mean")(partial(lower_reduction, True))


@register_rule("var")
def lower_variance(
    tracer: Tracer,
    input: Operand,
    dim: int,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Operand:
    divisor = _get_length(input, dim) - (unbiased if correction is None else correction)
    tracer.read_vectors(input)
    tracer.get_axis(input, dim)  # rejects the batch, whose length varies
    require(divisor > 0, "too few elements")
    deviation = lower_subtract(tracer, input, lower_reduction(True, tracer, input, dim, True))
    squares = lower_multiply(tracer, deviation, deviation)
    return lower_divide(tracer, lower_reduction(False, tracer, squares, dim, keepdim), divisor)
