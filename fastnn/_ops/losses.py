"""Softmax, the losses over classes, and the call that every loss makes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy import ndarray

from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.loss_validation import (
    check_values,
    prepare_gradient,
    prepare_loss_inputs,
    prepare_loss_options,
    prepare_softmax,
)
from fastnn._ops.native import LOSS_CODES, REDUCTION_CODES, empty, kernels
from fastnn._ops.outputs import copy_to_output
from fastnn._ops.scalars import validate_float
from fastnn._types import Array, LossResult, Reduction

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@fill_docstring
def softmax(scores: ArrayLike, *, out: Array | None = None) -> Array:
    """Compute probabilities along the last axis.

    Parameters
    ----------
    scores : array_like of shape (..., classes)
        A score of -inf gives probability 0.
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `scores`.

    Returns
    -------
    probabilities : ndarray of shape (..., classes)
        Each vector sums to 1.

    $raises
    """
    if out is None and type(scores) is ndarray and (module := kernels.get(scores.dtype)):
        result = module.try_softmax(scores)
        if result is not None:
            return result
    scores, probs = prepare_softmax(scores, out)
    if probs.size:
        rows = scores.reshape(-1, scores.shape[-1])
        kernels[probs.dtype].evaluate_loss(
            LOSS_CODES["softmax"],
            0.0,
            rows,
            None,
            None,
            None,
            None,
            None,
            REDUCTION_CODES["sum"],
            probs,
            None,
        )
    return copy_to_output(out, probs)


@fill_docstring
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
    """Compute the cross-entropy of `softmax(scores)`, and its gradient.

    Parameters
    ----------
    scores : array_like of shape (rows, classes)
        A score of -inf masks its class.
    labels : array_like of shape (rows,) or (rows, classes)
        Class indices, or probabilities whose rows sum to 1 within 0.01.
    label_smoothing : float, default 0
        In [0, 1]. The target is `(1 - label_smoothing) * labels + label_smoothing / classes`.
    $sample_weight
    $class_options
    $reduction
    $loss_results

    $raises
    """
    smoothing = validate_float("label_smoothing", label_smoothing, 0.0, 1.0)
    return compute_loss(
        "cross_entropy",
        smoothing,
        scores,
        labels,
        sample_weight,
        class_weight,
        ignore_index,
        reduction,
        need_grad,
        out,
    )


@fill_docstring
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
    """Compute the multiclass hinge loss, and its gradient.

    A row's loss is the sum over its wrong classes of `max(0, score - label's score + margin)`.

    Parameters
    ----------
    scores : array_like of shape (rows, classes)
        One score per class.
    labels : array_like of shape (rows,)
        Class indices.
    margin : float, default 1
        Finite and at least 0.
    squared : bool, default False
        Square each term.
    $sample_weight
    $class_options
    $reduction
    $loss_results

    $raises
    """
    return compute_loss(
        "squared_hinge" if squared else "hinge",
        validate_float("margin", margin),
        scores,
        labels,
        sample_weight,
        class_weight,
        ignore_index,
        reduction,
        need_grad,
        out,
    )


def compute_loss(
    kind: str,
    parameter: float,
    given_scores: ArrayLike,
    given_targets: ArrayLike,
    sample_weight: ArrayLike | None,
    class_weight: ArrayLike | None,
    ignore_index: int | None,
    reduction: str,
    need_grad: bool,
    out: Array | None,
) -> LossResult:
    if (
        sample_weight is class_weight is None
        and ignore_index is None
        and type(given_scores) is ndarray
        and (module := kernels.get(given_scores.dtype))
        and (
            result := module.try_loss(
                LOSS_CODES[kind], parameter, given_scores, given_targets, reduction, need_grad, out
            )
        )
    ):
        return result
    scores, labels, targets = prepare_loss_inputs(kind, given_scores, given_targets)
    grad = prepare_gradient(
        kind, scores, need_grad, out, given_scores, given_targets, sample_weight, class_weight
    )
    row_weights, class_weights, ignored = prepare_loss_options(
        scores, sample_weight, class_weight, ignore_index, reduction
    )
    row_losses = empty(scores.shape[:1], scores.dtype) if reduction == "none" else None
    loss = kernels[scores.dtype].evaluate_loss(
        LOSS_CODES[kind],
        parameter,
        scores,
        labels,
        targets,
        row_weights,
        class_weights,
        ignored,
        REDUCTION_CODES[reduction],
        grad,
        row_losses,
    )
    if loss is None:
        check_values(kind, scores, labels, targets, row_weights, class_weights, ignored)
        raise ValueError("the sum of the rows' weights overflows; scale sample_weight down")
    return loss if row_losses is None else row_losses, None if grad is None else copy_to_output(
        out, grad
    )
