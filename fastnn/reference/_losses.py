"""Softmax and the losses over classes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.loss_validation import prepare_softmax
from fastnn._ops.scalars import validate_float
from fastnn._types import Array, LossResult, Reduction
from fastnn.reference._common import ignore_float_errors, multiply_nonzero, write_output
from fastnn.reference._loss_inputs import LossInputs

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@ignore_float_errors
def softmax(scores: ArrayLike, *, out: Array | None = None) -> Array:
    """See `fastnn.softmax`."""
    scores, probs = prepare_softmax(scores, out)
    exponentials = np.exp(
        scores.astype(float) - scores.max(axis=-1, keepdims=True, initial=-np.inf)
    )
    return write_output(out, probs, exponentials / exponentials.sum(axis=-1, keepdims=True))


@ignore_float_errors
def softmax_cross_entropy(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.softmax_cross_entropy`."""
    smoothing = validate_float("label_smoothing", label_smoothing, 0.0, 1.0)
    inputs = LossInputs(
        "cross_entropy",
        scores,
        labels,
        sample_weight,
        class_weight,
        ignore_index,
        reduction,
        need_grad,
        out,
    )
    classes = inputs.scores.shape[1]
    target = inputs.class_weight * ((1 - smoothing) * inputs.targets + smoothing / classes)

    differences = inputs.scores - inputs.scores.max(axis=1, keepdims=True)  # (rows, classes)
    is_maximum = np.arange(classes) == differences.argmax(axis=1)[:, None]
    # Summing all but the maximum preserves the precision of a tiny loss.
    remainder = np.where(is_maximum, differences, np.exp(differences)).sum(axis=1, keepdims=True)
    log_probs = differences - np.log1p(remainder)
    losses = multiply_nonzero(target, -log_probs).sum(axis=1)  # (rows,)
    grad = target.sum(axis=1, keepdims=True) * np.exp(differences) / (1 + remainder) - target
    # A probability near 1 would cancel its target, but each row sums to 0.
    grad = np.where(
        is_maximum & (remainder < 0.5),
        -np.where(is_maximum, 0, grad).sum(axis=1, keepdims=True),
        grad,
    )
    return inputs.reduce_rows(
        losses, np.where(np.isnan(log_probs), np.nan, grad), target.any(axis=1)
    )


@ignore_float_errors
def hinge_loss(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    margin: float = 1.0,
    squared: bool = False,
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """See `fastnn.hinge_loss`."""
    margin = validate_float("margin", margin)
    inputs = LossInputs(
        "hinge",
        scores,
        labels,
        sample_weight,
        class_weight,
        ignore_index,
        reduction,
        need_grad,
        out,
    )
    correct = np.where(inputs.targets, inputs.scores, 0).sum(axis=1, keepdims=True)
    excess = np.where(inputs.targets, 0, np.maximum(inputs.scores - correct + margin, 0))
    losses = (excess**2 if squared else excess).sum(axis=1)  # (rows,)
    derivatives = 2 * excess if squared else np.sign(excess)  # (rows, classes)
    grad = np.where(inputs.targets, -derivatives.sum(axis=1, keepdims=True), derivatives)
    class_weights = inputs.targets @ inputs.class_weight
    return inputs.reduce_rows(
        class_weights * losses, class_weights[:, None] * grad, class_weights != 0
    )
