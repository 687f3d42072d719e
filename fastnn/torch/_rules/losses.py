"""Losses. The graph sums a row's loss over its columns, where PyTorch's means divide by them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from fastnn.torch._rules.registry import register_functional, validate_number
from fastnn.torch._tracer import Operand, Tracer, require

MAX_EXACT_INTEGER = 2**53  # a kernel's scalar arguments are float64
MIN_HUBER_DELTA = 1e-12  # its square is a normal float32


def _add_loss(
    tracer: Tracer,
    scores: Operand,
    target: Operand,
    class_weights: Operand | None,
    reduction: str,
    has_weighted_mean: bool = True,
    **attributes: Any,
) -> Operand:
    """Without `has_weighted_mean`, a mean divides by the row count, whatever the rows weigh."""
    require(isinstance(target, Operand), "the target is not a tensor")
    element_type = "float" if target.dtype.is_floating_point else "index"
    inputs = tracer.read(scores, batched=True), tracer.read(target, True, element_type)  # type: ignore[arg-type]
    weights = tracer.read_optional(class_weights)
    require(
        tracer.gradient_names.isdisjoint((inputs[1], weights)),
        "the target or the class weights require a gradient",
    )
    if reduction != "mean" or has_weighted_mean:
        return tracer.add_node("loss", *inputs, None, weights, reduction=reduction, **attributes)
    row_losses = tracer.add_node("loss", *inputs, None, weights, reduction="none", **attributes)
    return tracer.add_node("reduce", row_losses.name, mean=True, over_batch=True)


def _require_current_arguments(size_average: object, reduce: object) -> None:
    require(size_average is None and reduce is None, "the deprecated size_average or reduce")


@register_functional("cross_entropy")
def lower_cross_entropy(
    tracer: Tracer,
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    size_average: object = None,
    ignore_index: int = -100,
    reduce: object = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Operand:
    _require_current_arguments(size_average, reduce)
    require(input.ndim == 2, "the scores' shape is not (rows, classes)")
    require(type(ignore_index) is int and abs(ignore_index) < MAX_EXACT_INTEGER, "ignore_index")
    has_labels = isinstance(target, Operand) and not target.dtype.is_floating_point
    require(has_labels or ignore_index < 0, "ignore_index with probabilities")
    require(getattr(target, "shape", None) == input.shape[: 2 - has_labels], "the target's shape")
    return _add_loss(
        *(tracer, input, target, weight, reduction, has_labels),
        kind="cross_entropy",
        parameter=validate_number("label_smoothing", label_smoothing, 0, 1),
        ignore_index=ignore_index if has_labels else None,
    )


@register_functional("multi_margin_loss")
def lower_multi_margin_loss(
    tracer: Tracer,
    input: Operand,
    target: Operand,
    p: int = 1,
    margin: float = 1.0,
    weight: Operand | None = None,
    size_average: object = None,
    reduce: object = None,
    reduction: str = "mean",
) -> Operand:
    _require_current_arguments(size_average, reduce)
    require(input.ndim == 2 and p in (1, 2), "the scores' shape is not (rows, classes)")
    require(getattr(target, "shape", None) == input.shape[:1], "the target's shape")
    return _add_loss(
        *(tracer, input, target, weight, reduction, weight is None),
        kind="hinge" if p == 1 else "squared_hinge",
        parameter=validate_number("margin", margin, 0),
        gain=1 / max(1, input.shape[1]),
    )


def _add_pointwise_loss(
    tracer: Tracer,
    kind: str,
    input: Operand,
    target: Operand,
    weight: object,
    reduction: str,
    parameter: float = 0.0,
    gain: float = 1.0,
) -> Operand:
    require(weight is None, "weights")
    require(getattr(target, "shape", None) == input.shape, "the target is broadcast")
    require(target.dtype is input.dtype, f"a target of {target.dtype}")
    tracer.read(input, batched=True)
    row_shape = input.shape[tracer.batch_rank :]
    require(reduction != "none" or not row_shape, 'reduction="none" with several outputs')
    gain /= math.prod(row_shape) if reduction == "mean" else 1
    return _add_loss(
        tracer, input, target, None, reduction, kind=kind, parameter=parameter, gain=gain
    )


@register_functional("mse_loss")
def lower_mse_loss(
    tracer: Tracer,
    input: Operand,
    target: Operand,
    size_average: object = None,
    reduce: object = None,
    reduction: str = "mean",
    weight: object = None,
    *,
    kind: str = "squared_error",
) -> Operand:
    _require_current_arguments(size_average, reduce)
    return _add_pointwise_loss(tracer, kind, input, target, weight, reduction)


register_functional("l1_loss")(partial(lower_mse_loss, kind="absolute_error"))


@register_functional("huber_loss")
def lower_huber_loss(
    tracer: Tracer,
    input: Operand,
    target: Operand,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: object = None,
) -> Operand:
    delta = validate_number("delta", delta, MIN_HUBER_DELTA, 1 / MIN_HUBER_DELTA)
    return _add_pointwise_loss(tracer, "huber", input, target, weight, reduction, delta)


@register_functional("smooth_l1_loss")
def lower_smooth_l1_loss(
    tracer: Tracer,
    input: Operand,
    target: Operand,
    size_average: object = None,
    reduce: object = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Operand:
    _require_current_arguments(size_average, reduce)
    beta = validate_number("beta", beta, MIN_HUBER_DELTA, 1 / MIN_HUBER_DELTA)
    return _add_pointwise_loss(tracer, "huber", input, target, None, reduction, beta, 1 / beta)


@register_functional("binary_cross_entropy_with_logits")
def lower_binary_cross_entropy(
    tracer: Tracer,
    input: Operand,
    target: Operand,
    weight: object = None,
    size_average: object = None,
    reduce: object = None,
    reduction: str = "mean",
    pos_weight: object = None,
) -> Operand:
    _require_current_arguments(size_average, reduce)
    require(pos_weight is None, "pos_weight")
    return _add_pointwise_loss(tracer, "sigmoid_cross_entropy", input, target, weight, reduction)
