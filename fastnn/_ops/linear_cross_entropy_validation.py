"""The arguments of `linear_cross_entropy`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from fastnn._ops.arrays import as_contiguous, make_shape_error
from fastnn._ops.inputs import convert_float_inputs, convert_indices, convert_input
from fastnn._ops.linear_validation import (
    allocate_like_weights,
    check_linear_shapes,
    flatten_batch,
    prepare_linear_gradients,
)
from fastnn._ops.loss_validation import MAX_CLASSES, prepare_loss_options
from fastnn._ops.native import are_plain_floats, empty, is_plain_index_array
from fastnn._types import FLOAT64

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array, Outs, Shape

# The loss is a float, or an array with reduction="none". Then (dx, dw, db), or None.
LinearLossResult: TypeAlias = tuple[Any, Any]


class LinearLossInputs(NamedTuple):
    """The kernel's first arguments, with one batch axis. One of `labels` and `targets` is None."""

    x: Array
    w: Array
    b: Array | None
    labels: Array | None
    targets: Array | None
    sample_weight: Array | None
    class_weight: Array | None
    ignore_index: int | None


def prepare_linear_loss(
    given: dict[str, ArrayLike | None],
    ignore_index: int | None,
    reduction: str,
    need_grad: bool,
    need_dx: bool,
    out: Outs | None,
) -> tuple[LinearLossInputs, Shape, list[Array | None]]:
    """Return the inputs, the batch shape, and the arrays for dx, dw and db.

    `given` holds x, w, b, labels, sample_weight and class_weight. Their values are not checked.
    """
    x: Any
    w: Any
    b: Any
    x, w, b = given["x"], given["w"], given["b"]
    if not are_plain_floats(x, w, w if b is None else b):
        x, w, b = convert_float_inputs(("b",), ("x", "w"), x=x, w=w, b=b)
    shape = check_linear_shapes(x, w, b)
    batch_shape = shape[:-1]
    if not 0 < shape[-1] <= MAX_CLASSES:
        raise make_shape_error("w", w, "(n_in, classes)", f"1 to {MAX_CLASSES} classes")
    given_labels: Any = given["labels"]
    labels = targets = None
    if not (has_plain_labels := is_plain_index_array(given_labels)):
        given_labels = convert_input("labels", given_labels)
    if given_labels.shape == batch_shape:
        labels = given_labels if has_plain_labels else convert_indices("labels", given_labels)
        labels = labels.reshape(-1)
    elif given_labels.shape == shape:
        targets = flatten_batch(as_contiguous(given_labels, w.dtype))
    else:
        raise make_shape_error("labels", given_labels, batch_shape, f"or {shape} for probabilities")
    sample_weight = given["sample_weight"]
    if sample_weight is not None:
        weights = as_contiguous(convert_input("sample_weight", sample_weight), FLOAT64)
        if weights.shape != batch_shape:
            raise make_shape_error("sample_weight", weights, batch_shape, "one per row of x")
        sample_weight = weights.reshape(-1)
    _, class_weight, ignore_index = prepare_loss_options(
        w, None, given["class_weight"], ignore_index, reduction
    )
    gradients: list[Array | None] = [None] * 3
    if need_grad and out is None:
        dx = empty(x.shape, w.dtype) if need_dx else None
        gradients = [dx, allocate_like_weights(w), None if b is None else empty(b.shape, w.dtype)]
    elif need_grad:
        dx_shape = x.shape if need_dx else None
        gradients = prepare_linear_gradients(out, dx_shape, w, b is not None, dict(given))
    elif out is not None:
        raise ValueError("out is for the gradients, which need_grad=False leaves out")
    x = x if x.ndim == 2 else flatten_batch(x)
    inputs = LinearLossInputs(x, w, b, labels, targets, sample_weight, class_weight, ignore_index)
    return inputs, batch_shape, gradients
