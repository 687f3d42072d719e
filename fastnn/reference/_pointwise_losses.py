"""The losses that compare each score with a target of its own: multi-label and regression."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.scalars import FLOAT_MIN, validate_float
from fastnn._types import Array, LossResult, Reduction
from fastnn.reference._activation_formulas import compute_logistic
from fastnn.reference._common import ignore_float_errors, multiply_nonzero
from fastnn.reference._loss_inputs import LossInputs

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@ignore_float_errors
def sigmoid_cross_entropy(
    scores: ArrayLike,
    targets: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.sigmoid_cross_entropy`."""
    inputs = LossInputs(
        "sigmoid_cross_entropy",
        scores,
        targets,
        sample_weight,
        None,
        None,
        reduction,
        need_grad,
        out,
    )
    positive, negative = inputs.targets, 1 - inputs.targets
    z = inputs.scores
    losses = multiply_nonzero(positive, np.logaddexp(0, -z)) + multiply_nonzero(
        negative, np.logaddexp(0, z)
    )
    return inputs.reduce_terms(
        losses, negative * compute_logistic(z) - positive * compute_logistic(-z)
    )


@ignore_float_errors
def binary_hinge_loss(
    scores: ArrayLike,
    targets: ArrayLike,
    *,
    margin: float = 1.0,
    squared: bool = False,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.binary_hinge_loss`."""
    margin = validate_float("margin", margin)
    inputs = LossInputs(
        "binary_hinge", scores, targets, sample_weight, None, None, reduction, need_grad, out
    )
    signs = np.where(inputs.targets > 0, 1, -1)
    excess = np.maximum(margin - signs * inputs.scores, 0)
    derivatives = 2 * excess if squared else np.sign(excess)
    return inputs.reduce_terms(excess**2 if squared else excess, -signs * derivatives)


@ignore_float_errors
def squared_error(
    pred: ArrayLike,
    target: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.squared_error`."""
    inputs = LossInputs(
        "squared_error", pred, target, sample_weight, None, None, reduction, need_grad, out
    )
    errors = inputs.scores - inputs.targets
    return inputs.reduce_terms(errors**2, 2 * errors)


@ignore_float_errors
def absolute_error(
    pred: ArrayLike,
    target: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.absolute_error`."""
    inputs = LossInputs(
        "absolute_error", pred, target, sample_weight, None, None, reduction, need_grad, out
    )
    errors = inputs.scores - inputs.targets
    return inputs.reduce_terms(abs(errors), np.sign(errors))


@ignore_float_errors
def huber_loss(
    pred: ArrayLike,
    target: ArrayLike,
    *,
    delta: float = 1.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.huber_loss`."""
    delta = validate_float("delta", delta, FLOAT_MIN)
    inputs = LossInputs("huber", pred, target, sample_weight, None, None, reduction, need_grad, out)
    errors = inputs.scores - inputs.targets
    losses = np.where(abs(errors) <= delta, errors**2 / 2, delta * (abs(errors) - delta / 2))
    return inputs.reduce_terms(losses, np.clip(errors, -delta, delta))


@ignore_float_errors
def poisson_loss(
    pred: ArrayLike,
    target: ArrayLike,
    *,
    half_deviance: bool = False,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.poisson_loss`."""
    inputs = LossInputs(
        "poisson", pred, target, sample_weight, None, None, reduction, need_grad, out
    )
    rates, counts = np.exp(inputs.scores), inputs.targets
    if half_deviance:
        differences = inputs.scores - np.log(counts)
        near = counts * (np.expm1(differences) - differences)
        losses = np.where(
            abs(differences) < 1, near, rates - counts - multiply_nonzero(counts, differences)
        )
    else:
        losses = rates - multiply_nonzero(counts, inputs.scores)
    return inputs.reduce_terms(np.where(rates == np.inf, np.inf, losses), rates - counts)


@ignore_float_errors
def quantile_loss(
    pred: ArrayLike,
    target: ArrayLike,
    *,
    quantile: float = 0.5,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.quantile_loss`."""
    quantile = validate_float("quantile", quantile, 0.0, 1.0)
    inputs = LossInputs(
        "quantile", pred, target, sample_weight, None, None, reduction, need_grad, out
    )
    errors = inputs.scores - inputs.targets
    derivatives = np.sign(errors) * np.where(errors < 0, quantile, 1 - quantile)
    return inputs.reduce_terms(multiply_nonzero(derivatives, errors), derivatives)
