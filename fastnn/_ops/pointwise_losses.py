"""The losses that compare each score with a target of its own: multi-label and regression."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.losses import compute_loss
from fastnn._ops.scalars import FLOAT_MIN, validate_float
from fastnn._types import Array, LossResult, Reduction

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@fill_docstring
def sigmoid_cross_entropy(
    scores: ArrayLike,
    targets: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """Compute the cross-entropy of independent binary labels, and its gradient.

    A row's loss is the sum of `-t * log(p) - (1 - t) * log(1 - p)`, with `p = logistic(score)`.

    Parameters
    ----------
    scores : array_like of shape (rows, ...)
        The network's output.
    targets : array_like of shape (rows, ...)
        In [0, 1]. Shapes (rows,) and (rows, 1) are equivalent.
    $sample_weight
    $reduction
    $loss_results

    $raises
    """
    return compute_loss(
        "sigmoid_cross_entropy",
        0.0,
        scores,
        targets,
        sample_weight,
        None,
        None,
        reduction,
        need_grad,
        out,
    )


@fill_docstring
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
    """Compute the hinge loss of independent binary labels, and its gradient.

    A row's loss is the sum of `max(0, margin - sign * score)`, with the target as the sign.

    Parameters
    ----------
    scores : array_like of shape (rows, ...)
        The network's output.
    targets : array_like of shape (rows, ...)
        All 0 or 1, or else all -1 or 1. Shapes (rows,) and (rows, 1) are equivalent.
    margin : float, default 1
        Finite and at least 0.
    squared : bool, default False
        Square each term.
    $sample_weight
    $reduction
    $loss_results

    $raises
    """
    margin = validate_float("margin", margin)
    kind = "squared_binary_hinge" if squared else "binary_hinge"
    return compute_loss(
        kind, margin, scores, targets, sample_weight, None, None, reduction, need_grad, out
    )


@fill_docstring
def squared_error(
    pred: ArrayLike,
    target: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """Compute the squared error, and its gradient.

    A row's loss is the sum of `(pred - target)**2`.

    Parameters
    ----------
    pred : array_like of shape (rows, ...)
        The network's output.
    target : array_like of shape (rows, ...)
        Finite. Shapes (rows,) and (rows, 1) are equivalent.
    $sample_weight
    $reduction
    $loss_results

    $raises
    """
    return compute_loss(
        "squared_error", 0.0, pred, target, sample_weight, None, None, reduction, need_grad, out
    )


@fill_docstring
def absolute_error(
    pred: ArrayLike,
    target: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "mean",
    need_grad: bool = True,
    out: Array | None = None,
) -> LossResult:
    """Compute the absolute error, and its gradient.

    A row's loss is the sum of `abs(pred - target)`.

    Parameters
    ----------
    pred : array_like of shape (rows, ...)
        The network's output.
    target : array_like of shape (rows, ...)
        Finite. Shapes (rows,) and (rows, 1) are equivalent.
    $sample_weight
    $reduction
    $loss_results

    $raises
    """
    return compute_loss(
        "absolute_error", 0.0, pred, target, sample_weight, None, None, reduction, need_grad, out
    )


@fill_docstring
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
    """Compute the Huber loss, and its gradient.

    A row's loss is the sum of `e**2 / 2` for `e = abs(pred - target) <= delta`,
    and of `delta * (e - delta / 2)` beyond.

    Parameters
    ----------
    pred : array_like of shape (rows, ...)
        The network's output.
    target : array_like of shape (rows, ...)
        Finite. Shapes (rows,) and (rows, 1) are equivalent.
    delta : float, default 1
        Finite and above 0.
    $sample_weight
    $reduction
    $loss_results

    $raises
    """
    delta = validate_float("delta", delta, FLOAT_MIN)
    return compute_loss(
        "huber", delta, pred, target, sample_weight, None, None, reduction, need_grad, out
    )


@fill_docstring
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
    """Compute the Poisson negative log-likelihood, and its gradient.

    A row's loss is the sum of `exp(pred) - target * pred`, which omits `log(target!)`.
    `pred` is the logarithm of the rate.

    Parameters
    ----------
    pred : array_like of shape (rows, ...)
        The network's output.
    target : array_like of shape (rows, ...)
        Finite and at least 0. Shapes (rows,) and (rows, 1) are equivalent.
    half_deviance : bool, default False
        Add `target * log(target) - target`, so that a perfect fit has loss 0.
    $sample_weight
    $reduction
    $loss_results

    $raises
    """
    parameter = 1.0 if half_deviance else 0.0
    return compute_loss(
        "poisson", parameter, pred, target, sample_weight, None, None, reduction, need_grad, out
    )


@fill_docstring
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
    """Compute the quantile (pinball) loss, and its gradient.

    A row's loss is the sum of `quantile * (target - pred)` below the target,
    and of `(1 - quantile) * (pred - target)` above it.

    Parameters
    ----------
    pred : array_like of shape (rows, ...)
        The network's output.
    target : array_like of shape (rows, ...)
        Finite. Shapes (rows,) and (rows, 1) are equivalent.
    quantile : float, default 0.5
        In [0, 1].
    $sample_weight
    $reduction
    $loss_results

    $raises
    """
    quantile = validate_float("quantile", quantile, 0.0, 1.0)
    return compute_loss(
        "quantile", quantile, pred, target, sample_weight, None, None, reduction, need_grad, out
    )
