"""Elementwise functions other than activations, and the functions that are composed of them."""

from __future__ import annotations

import math
from functools import partial

import torch

from fastnn.torch._rules.elementwise import Term, add_activation, lower_add, lower_multiply
from fastnn.torch._rules.registry import register_rule, validate_number
from fastnn.torch._rules.shapes import add_reshape
from fastnn.torch._tracer import Operand, Tracer, require


def add_unary(function: str, tracer: Tracer, input: Operand) -> Operand:
    # The kernel calls the C library for these, which is slower than PyTorch's vector code.
    require(tracer.is_for_inference or function not in ("cos", "erf", "sin"), "no such kernel")
    return tracer.add_elementwise("unary", input, function=function)


for _name in ("abs", "cos", "erf", "exp", "log", "reciprocal", "sin", "sqrt"):
    register_rule(_name)(partial(add_unary, _name))


def _add_clip(
    function: str, tracer: Tracer, input: Operand, min: float | None, max: float | None
) -> Operand:
    low = -math.inf if min is None else validate_number("min", min)
    high = math.inf if max is None else validate_number("max", max)
    require(low < high or tracer.is_for_inference, "min is not below max")
    return tracer.add_elementwise("unary", input, function=function, low=low, high=high)


@register_rule("clamp", "clip", "clamp_min")
def lower_clamp(
    tracer: Tracer, input: Operand, min: float | None = None, max: float | None = None
) -> Operand:
    return _add_clip("clip", tracer, input, min, max)


@register_rule("clamp_max")
def lower_clamp_max(tracer: Tracer, input: Operand, max: float) -> Operand:
    return lower_clamp(tracer, input, max=max)


@register_rule("hardtanh")
def lower_hardtanh(
    tracer: Tracer, input: Operand, min_val: float = -1.0, max_val: float = 1.0
) -> Operand:
    function = "clip" if tracer.is_for_inference else "hardtanh"
    return _add_clip(function, tracer, input, min_val, max_val)


register_rule("relu6")(partial(lower_hardtanh, min_val=0, max_val=6))


@register_rule("prelu")
def lower_prelu(tracer: Tracer, input: Operand, weight: Operand) -> Operand:
    tracer.read(input, batched=True)
    tracer.read(weight, batched=False)
    channel_count = math.prod(weight.shape)
    require(weight.ndim <= 1 and channel_count in (1, *input.shape[1:2]), "the weight's shape")
    shape = () if channel_count == 1 else (channel_count, *[1] * (input.ndim - 2))
    slopes = add_reshape(tracer, weight, shape)
    negative_part = lower_multiply(tracer, lower_clamp(tracer, input, max=0), slopes)
    return lower_add(tracer, negative_part, add_activation("relu", tracer, input))


@register_rule("__rdiv__", "__rtruediv__", namespaces=[torch.Tensor])
def lower_reversed_divide(tracer: Tracer, input: Operand, other: Term) -> Operand:
    return lower_multiply(tracer, add_unary("reciprocal", tracer, input), other)


@register_rule("rsqrt")
def lower_reciprocal_root(tracer: Tracer, input: Operand) -> Operand:
    return add_unary("reciprocal", tracer, add_unary("sqrt", tracer, input))


@register_rule("square", "pow", "__pow__")
def lower_power(tracer: Tracer, input: Operand, exponent: Term = 2) -> Operand:
    require(isinstance(input, Operand), "the base is not a tensor")
    if exponent == -1:
        return add_unary("reciprocal", tracer, input)
    if exponent == -0.5:
        return lower_reciprocal_root(tracer, input)
    if exponent == 0.5:
        return add_unary("sqrt", tracer, input)
    require(exponent in (2, 3), "an exponent other than -1, -0.5, 0.5, 2 or 3")
    square = lower_multiply(tracer, input, input)
    return square if exponent == 2 else lower_multiply(tracer, square, input)
