"""Norms, embeddings and softmax."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence

import torch

from fastnn.torch._rules.elementwise import lower_divide, lower_multiply
from fastnn.torch._rules.registry import register_functional, register_rule, validate_number
from fastnn.torch._rules.shapes import add_reshape, lower_reduction
from fastnn.torch._rules.transpositions import lower_transpose
from fastnn.torch._rules.unary import add_unary, lower_clamp
from fastnn.torch._tracer import Operand, Tracer, UnsupportedOperation, require

MIN_EPS = sys.float_info.min
NORMALIZE_EPS_RANGE = (1e-18, 1e18)  # its square is a normal float32


@register_functional("batch_norm")
def lower_batch_norm(
    tracer: Tracer,
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operand:
    x = tracer.read(input, batched=True)
    require(tracer.batch_rank == 1 and input.ndim > 1, "the channels are not axis 1")
    statistics = tracer.read_optional(running_mean), tracer.read_optional(running_var)
    for statistic in filter(None, (running_mean, running_var)):
        require(not statistic.requires_grad, "a running statistic requires a gradient")
        if training:
            if statistic.source is None:
                raise UnsupportedOperation("a running statistic is a computed tensor")
            tracer.running_statistics.add(statistic.source)
    return tracer.add_node(
        "batch_norm",
        *(x, tracer.read_optional(weight), tracer.read_optional(bias), *statistics),
        training=training,
        decay=1 - validate_number("momentum", momentum, 0, 1),
        eps=validate_number("eps", eps, MIN_EPS),
    )


@register_rule("layer_norm")
def lower_layer_norm(
    tracer: Tracer,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    *,
    centered: bool = True,
) -> Operand:
    shape = tuple(normalized_shape)
    require(
        shape and input.shape[-len(shape) :] == shape,
        f"normalized_shape {shape} does not fit {input.shape}",
    )
    require(all(p is None or p.shape == shape for p in (weight, bias)), "a parameter's shape")
    eps = validate_number("eps", eps, MIN_EPS)
    if len(shape) == 1:
        inputs = tracer.read_vectors(input), *map(tracer.read_optional, (weight, bias))
        return tracer.add_node(
            "layer_norm", *inputs, position=input.position, eps=eps, centered=centered
        )
    flat_shape = (math.prod(shape),)
    x = add_reshape(tracer, input, input.shape[: -len(shape)] + flat_shape)
    weight, bias = (
        p and tracer.add_node("reshape", tracer.read_optional(p), shape=flat_shape)
        for p in (weight, bias)
    )
    y = lower_layer_norm(tracer, x, flat_shape, weight, bias, eps, centered=centered)
    return add_reshape(tracer, y, input.shape)


@register_rule("rms_norm")
def lower_rms_norm(
    tracer: Tracer,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Operand:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return lower_layer_norm(tracer, input, normalized_shape, weight, None, eps, centered=False)


@register_functional("embedding")
def lower_embedding(
    tracer: Tracer,
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Operand:
    require(max_norm is None, "max_norm")
    if tracer.merges_axes and tracer.batch_shape is None:
        tracer.batch_shape = input.shape
    indices, table = tracer.read(input, None, "index"), tracer.read(weight, batched=False)
    if weight.requires_grad:
        require(padding_idx is None, "padding_idx")
        require(not (scale_grad_by_freq or sparse), "sparse or scaled gradients")
    return tracer.add_node("embedding", indices, table)


@register_rule("embedding", namespaces=[torch])
def lower_table_lookup(tracer: Tracer, weight: Operand, indices: Operand) -> Operand:
    return lower_embedding(tracer, indices, weight)


def _add_along_axis(
    add: Callable[[Operand], Operand], tracer: Tracer, input: Operand, dim: int, dtype: object
) -> Operand:
    """Applies `add`, which works along the last axis, along `dim`."""
    require(dtype in (None, input.dtype), "converts its input")
    require(type(dim) is int and -input.ndim <= dim < input.ndim, f"dim {dim!r}")
    if dim % input.ndim == input.ndim - 1:
        return add(input)
    return lower_transpose(tracer, add(lower_transpose(tracer, input, dim, -1)), dim, -1)


@register_rule("softmax")
def lower_softmax(
    tracer: Tracer, input: Operand, dim: int, _stacklevel: int = 3, dtype: object = None
) -> Operand:
    def add_softmax(x: Operand) -> Operand:
        return tracer.add_node("softmax", tracer.read_vectors(x), position=x.position)

    return _add_along_axis(add_softmax, tracer, input, dim, dtype)


@register_rule("log_softmax")
def lower_log_softmax(
    tracer: Tracer, input: Operand, dim: int, _stacklevel: int = 3, dtype: object = None
) -> Operand:
    def add_log_softmax(x: Operand) -> Operand:
        require(tracer.graph.values[tracer.read_vectors(x)].shape, "works along the batch axis")
        return add_unary("log_softmax", tracer, x)

    return _add_along_axis(add_log_softmax, tracer, input, dim, dtype)


@register_functional("normalize")
def lower_normalize(
    tracer: Tracer,
    input: Operand,
    p: float = 2.0,
    dim: int = 1,
    eps: float = 1e-12,
    out: None = None,
) -> Operand:
    require(p == 2 and out is None, "a norm other than 2")
    eps = validate_number("eps", eps, *NORMALIZE_EPS_RANGE)
    squared_norm = lower_reduction(False, tracer, lower_multiply(tracer, input, input), dim, True)
    norm = add_unary("sqrt", tracer, lower_clamp(tracer, squared_norm, min=eps**2))
    return lower_divide(tracer, input, norm)
