"""The output layer and its cross-entropy in one call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.linear_cross_entropy_validation import LinearLossResult, prepare_linear_loss
from fastnn._ops.loss_validation import check_values
from fastnn._ops.native import REDUCTION_CODES, empty, kernels
from fastnn._ops.outputs import copy_to_outputs
from fastnn._ops.scalars import is_bf16_requested, validate_float

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Outs, Reduction


@fill_docstring
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    sample_weight: ArrayLike | None = None,
    class_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    precision: str | None = None,
    need_grad: bool = True,
    need_dx: bool = True,
    out: Outs | None = None,
) -> LinearLossResult:
    """Compute `softmax_cross_entropy(x @ w + b, labels)` and its gradients, in bounded memory.

    The logits exist for one chunk of rows at a time: at most 50 MiB, or 12 rows if those are more.

    Parameters
    ----------
    x : array_like of shape (rows, ..., n_in)
        The features.
    w : array_like of shape (n_in, classes)
        The weights. A transposed array is not copied.
    b : array_like of shape (classes,), or None
        The bias.
    labels : array_like of shape (rows, ...) or (rows, ..., classes)
        Class indices, or probabilities.
    label_smoothing : float, default 0
        In [0, 1]. The target is `(1 - label_smoothing) * labels + label_smoothing / classes`.
    sample_weight : array_like of shape (rows, ...), optional
        Finite and at least 0.
    $class_options
    $reduction
    precision : {None, "bf16"}
        As for `linear`.
    need_dx : bool, default True
        With False, `dx` is not computed.
    $outs

    Returns
    -------
    loss : float, or ndarray of shape (rows, ...) with reduction="none"
        The loss.
    gradients : tuple (dx, dw, db), or None with need_grad=False
        As `linear_backward` returns them.

    $raises
    """
    smoothing = validate_float("label_smoothing", label_smoothing, 0.0, 1.0)
    given = {"x": x, "w": w, "b": b, "labels": labels}
    given |= {"sample_weight": sample_weight, "class_weight": class_weight}
    inputs, batch_shape, gradients = prepare_linear_loss(
        given, ignore_index, reduction, need_grad, need_dx, out
    )
    dtype = inputs.w.dtype
    bf16 = is_bf16_requested(precision, dtype)
    row_losses = empty(batch_shape, dtype) if reduction == "none" else None
    loss = kernels[dtype].linear_cross_entropy(
        *inputs, smoothing, REDUCTION_CODES[reduction], bf16, row_losses, *gradients
    )
    if loss is None:
        check_values("cross_entropy", inputs.w, *inputs[3:])
        raise ValueError("the sum of the rows' weights overflows; scale sample_weight down")
    results = copy_to_outputs(out, *gradients) if need_grad else None
    return loss if row_losses is None else row_losses, results
