"""Linear layers, and the other matrix products."""

from __future__ import annotations

import torch

from fastnn._graph.operators.matmul import find_matrix_strides
from fastnn._graph.operators.permute import get_permuted_axes
from fastnn._types import Shape
from fastnn.torch._rules.elementwise import lower_add
from fastnn.torch._rules.registry import register_functional, register_rule
from fastnn.torch._rules.shapes import add_reshape
from fastnn.torch._rules.transpositions import (
    find_permutation_source,
    lower_permute,
    lower_stored_transpose,
    lower_transpose,
)
from fastnn.torch._tracer import BatchPosition, Operand, Tracer, require


def _add_linear(
    tracer: Tracer, x: Operand, weight: Operand, bias: Operand | None, transposed: bool
) -> Operand:
    require(isinstance(x, Operand) and isinstance(weight, Operand), "an operand is not a tensor")
    require(weight.ndim == 2, f"a weight with {weight.ndim} axes")
    if weight.is_transposed:
        weight, transposed = lower_stored_transpose(tracer, weight), not transposed
    inputs = tracer.read_vectors(x), tracer.read(weight, batched=False), tracer.read_optional(bias)
    return tracer.add_node("linear", *inputs, position=x.position, transposed=transposed)


@register_functional("linear")
def lower_linear(
    tracer: Tracer, input: Operand, weight: Operand, bias: Operand | None = None
) -> Operand:
    return _add_linear(tracer, input, weight, bias, transposed=True)


def _read_matrices(tracer: Tracer, operand: Operand) -> tuple[str, Shape]:
    """Returns a value and the order of its axes. That avoids a permutation's copy where it can."""
    name = tracer.read_in_any_position(operand, batched=True)
    require(tracer.batch_rank == 1 and operand.position.axis == 0, "works along the batch axis")
    source, axes = find_permutation_source(tracer, name)
    is_readable = find_matrix_strides(get_permuted_axes(tracer.graph.values[source], axes))
    return (source, axes) if is_readable else (name, ())


def _add_grouped_linear(tracer: Tracer, x: Operand, weight: Operand) -> Operand:
    """`x` is (groups, batch, inputs)."""
    name = tracer.read_in_any_position(x)
    source, axes = find_permutation_source(
        tracer, weight_name := tracer.read(weight, batched=False)
    )
    transposed = axes == (0, 2, 1)
    inputs = name, source if transposed else weight_name
    return tracer.add_node("grouped_linear", *inputs, position=x.position, transposed=transposed)


@register_rule("matmul", "mm", "mv", "bmm", "__matmul__")
def lower_matmul(tracer: Tracer, input: Operand, other: Operand) -> Operand:
    require(isinstance(input, Operand) and isinstance(other, Operand), "an operand is not a tensor")
    if other.ndim == 1:
        row = tracer.add_node("reshape", tracer.read(other, batched=False), shape=(1, *other.shape))
        return add_reshape(tracer, _add_linear(tracer, input, row, None, True), input.shape[:-1])
    if other.ndim <= 2:
        return _add_linear(tracer, input, other, None, transposed=False)
    if input.ndim == 2:
        transposed = _add_linear(tracer, lower_transpose(tracer, other), input, None, True)
        return lower_transpose(tracer, transposed)
    require(input.ndim == other.ndim, "broadcasts its matrices")
    if input.ndim == 3 and input.position == BatchPosition(axis=1):
        return _add_grouped_linear(tracer, input, other)
    require(input.position == other.position, "mixes batch and other axes")
    (a, a_axes), (b, b_axes) = _read_matrices(tracer, input), _read_matrices(tracer, other)
    return tracer.add_node("matmul", a, b, position=input.position, a_axes=a_axes, b_axes=b_axes)


@register_rule("addmm", "baddbmm")
def lower_product_with_bias(tracer: Tracer, input: Operand, a: Operand, b: Operand) -> Operand:
    if b.ndim == 2 and input.shape == b.shape[1:]:
        return _add_linear(tracer, a, b, input, transposed=False)
    return lower_add(tracer, lower_matmul(tracer, a, b), input)


@register_rule("einsum", namespaces=[torch])
def lower_einsum(tracer: Tracer, equation: str, *operands: Operand) -> Operand:
    """Two operands with one summed axis. The first axis of the result is taken to be the batch."""
    require(isinstance(equation, str) and len(operands) == 2, "not a product of two tensors")
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(
        all(term.isalpha() and len(set(term)) == len(term) for term in (*terms, output)),
        "an ellipsis, a repeated subscript or an implicit result",
    )
    pairs = sorted(zip(terms, operands, strict=True), key=lambda pair: pair[0][0] != output[0])
    for term, operand in pairs:
        require(len(term) == operand.ndim and output[0] not in term[1:], "changes the batch axis")
        tracer.read(operand, batched=output[0] in term)
    (a_term, a), (b_term, b) = pairs
    groups = [axis for axis in output if axis in a_term and axis in b_term]
    rows, columns = ([axis for axis in output if axis not in term] for term in (b_term, a_term))
    summed = [axis for axis in a_term if axis not in output]
    require(
        len(summed) == len(columns) == 1 and (len(rows) == 1 or not groups),
        "not a matrix product",
    )
    require(set(b_term) == {*groups, *summed, *columns}, "not a matrix product")
    a = lower_permute(tracer, a, [a_term.index(axis) for axis in groups + rows + summed])
    if not groups:
        product = _add_linear(tracer, a, b, None, transposed=b_term[1] in summed)
    else:
        b = lower_permute(tracer, b, [b_term.index(axis) for axis in groups + summed + columns])
        product = lower_matmul(tracer, a, b)
    return lower_permute(
        tracer, product, [(groups + rows + columns).index(axis) for axis in output]
    )
