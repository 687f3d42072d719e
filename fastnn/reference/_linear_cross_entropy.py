"""The output layer and its cross-entropy, on the whole logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn._ops.linear_cross_entropy_validation import LinearLossResult, prepare_linear_loss
from fastnn._ops.scalars import validate_float
from fastnn.reference._common import write_outputs
from fastnn.reference._linear import linear, linear_backward
from fastnn.reference._losses import softmax_cross_entropy

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Outs, Reduction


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
    """See `fastnn.linear_cross_entropy`."""
    smoothing = validate_float("label_smoothing", label_smoothing, 0.0, 1.0)
    given = {"x": x, "w": w, "b": b, "labels": labels}
    given |= {"sample_weight": sample_weight, "class_weight": class_weight}
    inputs, batch_shape, gradients = prepare_linear_loss(
        given, ignore_index, reduction, need_grad, need_dx, out
    )
    targets = inputs.targets if inputs.labels is None else inputs.labels
    assert targets is not None
    logits, cache = linear(*inputs[:3], precision=precision)
    loss, dlogits = softmax_cross_entropy(
        logits,
        targets,
        label_smoothing=smoothing,
        sample_weight=inputs.sample_weight,
        class_weight=inputs.class_weight,
        ignore_index=ignore_index,
        reduction=reduction,
    )
    loss = loss.reshape(batch_shape) if reduction == "none" else loss
    if not need_grad:
        return loss, None
    dx, dw, db = linear_backward(dlogits, cache)
    dx = None if dx is None else dx.reshape(*batch_shape, len(dw))
    return loss, write_outputs(out, gradients, (dx, dw, db))
