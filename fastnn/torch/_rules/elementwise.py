"""Activations, dropout and arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from fastnn._types import Shape
from fastnn.torch._rules.registry import register_functional, register_rule, validate_number
from fastnn.torch._tracer import BATCH_FIRST, Operand, Tracer, UnsupportedOperation, require

Term: TypeAlias = Operand | float

# Above this threshold PyTorch's softplus is the identity, which is within 2.1e-9 of the exact one.
SOFTPLUS_THRESHOLD = 20


def add_activation(
    function: str, tracer: Tracer, input: Operand, *, parameter: float | None = None
) -> Operand:
    return tracer.add_elementwise("activation", input, function=function, parameter=parameter)


for _name in ("relu", "tanh", "silu", "selu", "mish"):
    register_rule(_name)(partial(add_activation, _name))
register_rule("sigmoid")(partial(add_activation, "logistic"))


@register_rule("gelu")
def lower_gelu(tracer: Tracer, input: Operand, approximate: str = "none") -> Operand:
    require(approximate in ("none", "tanh"), f"approximate={approximate!r}")
    return add_activation("gelu" if approximate == "none" else "gelu_tanh", tracer, input)


@register_rule("leaky_relu")
def lower_leaky_relu(tracer: Tracer, input: Operand, negative_slope: float = 0.01) -> Operand:
    slope = validate_number("negative_slope", negative_slope)
    return add_activation("leaky_relu", tracer, input, parameter=slope)


@register_rule("elu")
def lower_elu(tracer: Tracer, input: Operand, alpha: float = 1.0) -> Operand:
    return add_activation("elu", tracer, input, parameter=validate_number("alpha", alpha))


@register_rule("softplus")
def lower_softplus(
    tracer: Tracer, input: Operand, beta: float = 1.0, threshold: float = 20.0
) -> Operand:
    validate_number("threshold", threshold, SOFTPLUS_THRESHOLD)
    if beta == 1:
        return add_activation("softplus", tracer, input)
    scaled = add_activation("softplus", tracer, lower_multiply(tracer, input, beta))
    return lower_divide(tracer, scaled, beta)


@register_functional("logsigmoid")
def lower_log_sigmoid(tracer: Tracer, input: Operand) -> Operand:
    return lower_negate(tracer, add_activation("softplus", tracer, lower_negate(tracer, input)))


@register_functional("dropout")
def lower_dropout(tracer: Tracer, input: Operand, p: float = 0.5, training: bool = True) -> Operand:
    if validate_number("p", p, 0, 1) == 0 or not training:
        return replace(input)
    require(input.position.axis == 0, "its mask would follow another order of the axes")
    return tracer.add_elementwise("dropout", input, drop_prob=p)


@register_rule("clone")
def lower_clone(tracer: Tracer, input: Operand) -> Operand:
    return tracer.add_elementwise("identity", input)


@register_rule("contiguous")
def lower_contiguous(tracer: Tracer, input: Operand) -> Operand:
    return replace(input)


@register_rule("to")
def lower_to(tracer: Tracer, input: Operand, dtype: object) -> Operand:
    require(dtype in (input.dtype, "cpu", torch.device("cpu")), "converts its input")
    return replace(input)


register_rule("float", namespaces=[torch.Tensor])(partial(lower_to, dtype=torch.float32))
register_rule("double", namespaces=[torch.Tensor])(partial(lower_to, dtype=torch.float64))
register_rule("long", namespaces=[torch.Tensor])(partial(lower_to, dtype=torch.int64))


def add_affine(tracer: Tracer, x: Term, scale: Term = 1.0, shift: Term = 0.0) -> Operand:
    if not isinstance(x, Operand):
        raise UnsupportedOperation("no operand is a tensor")
    scale, shift = validate_number("the factor", scale), validate_number("the term", shift)
    return tracer.add_elementwise("affine", x, scale=scale, shift=shift)


def add_binary(tracer: Tracer, operator: str, a: Operand, b: Operand) -> Operand:
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise UnsupportedOperation(f"cannot broadcast {a.shape} with {b.shape}") from None
    if a.position != BATCH_FIRST or b.position != BATCH_FIRST:
        return _add_binary_in_position(tracer, operator, (a, b), shape)
    roles = [_has_batch_axes(tracer, operand, shape) for operand in (a, b)]
    names = [tracer.read(operand, role) for operand, role in zip((a, b), roles, strict=True)]
    if any(roles) and not all(roles):
        # The operand without a batch must not reach the batch axes, except with a length of 1.
        index = roles.index(False)
        other_shape = (a, b)[index].shape
        excess = max(0, len(other_shape) - len(shape) + tracer.batch_rank)
        require(set(other_shape[:excess]) <= {1}, "broadcasts along the batch axis")
        if excess:
            names[index] = tracer.read(
                tracer.add_node("reshape", names[index], shape=other_shape[excess:])
            )
    result = tracer.add_node(operator, *names)
    require(result.shape == shape, "broadcasts along the batch axis")
    return result


def _add_binary_in_position(
    tracer: Tracer, operator: str, operands: Sequence[Operand], shape: Shape
) -> Operand:
    """An operand has the other's batch position, or no batch and a length of 1 in that position."""
    position = max(operand.position for operand in operands)
    names = []
    for operand in operands:
        if operand.position == position:
            require(operand.ndim == len(shape), "broadcasts along the batch axis")
            names.append(tracer.read_in_any_position(operand))
            continue
        row_shape = [1] * (len(shape) - operand.ndim) + [*operand.shape]
        require(row_shape.pop(position.axis) == 1, "broadcasts along the batch axis")
        name = tracer.read(operand, batched=False)
        names.append(tracer.read(tracer.add_node("reshape", name, shape=row_shape)))
    result = tracer.add_node(operator, *names, position=position)
    require(result.shape == shape, "broadcasts along the batch axis")
    return result


def _has_batch_axes(tracer: Tracer, operand: Operand, result_shape: Shape) -> bool:
    if operand.name or not tracer.is_batched(operand):
        return tracer.is_batched(operand)
    batch_shape = tracer.choose_batch_shape(result_shape)
    return operand.ndim == len(result_shape) and operand.shape[: len(batch_shape)] == batch_shape


@register_rule("add")
def lower_add(tracer: Tracer, input: Term, other: Term) -> Operand:
    if not isinstance(input, Operand):
        return add_affine(tracer, other, shift=input)
    if not isinstance(other, Operand):
        return add_affine(tracer, input, shift=other)
    return add_binary(tracer, "add", input, other)


@register_rule("sub", "subtract")
def lower_subtract(tracer: Tracer, input: Term, other: Term) -> Operand:
    if not isinstance(input, Operand):
        return add_affine(tracer, other, -1.0, input)
    if not isinstance(other, Operand):
        return add_affine(tracer, input, shift=-other)
    return add_binary(tracer, "subtract", input, other)


@register_rule("rsub", "__rsub__")
def lower_reversed_subtract(tracer: Tracer, input: Operand, other: Term) -> Operand:
    return lower_subtract(tracer, other, input)


@register_rule("mul", "multiply")
def lower_multiply(tracer: Tracer, input: Term, other: Term) -> Operand:
    if not isinstance(input, Operand):
        return add_affine(tracer, other, input)
    if not isinstance(other, Operand):
        return add_affine(tracer, input, other)
    return add_binary(tracer, "multiply", input, other)


@register_rule("div", "divide", "true_divide")
def lower_divide(tracer: Tracer, input: Operand, other: Term) -> Operand:
    if isinstance(other, Operand):
        require(isinstance(input, Operand), "the dividend is not a tensor")
        return add_binary(tracer, "divide", input, other)
    # Within this range the reciprocal is a normal float32.
    validate_number("the divisor's magnitude", abs(other), 1e-37, 1e37)
    return add_affine(tracer, input, 1 / other)


@register_rule("neg", "negative")
def lower_negate(tracer: Tracer, input: Operand) -> Operand:
    return add_affine(tracer, input, -1.0)


@register_rule("addcmul")
def lower_addcmul(tracer: Tracer, input: Operand, tensor1: Operand, tensor2: Operand) -> Operand:
    return lower_add(tracer, lower_multiply(tracer, tensor1, tensor2), input)
