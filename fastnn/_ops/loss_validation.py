"""The losses' arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.arrays import as_contiguous, get_float_dtype, make_shape_error
from fastnn._ops.elementwise import prepare_elementwise
from fastnn._ops.inputs import check_label_order, convert_indices, convert_input, convert_per_class
from fastnn._ops.native import are_plain_floats, empty, is_plain_index_array
from fastnn._ops.outputs import prepare_output
from fastnn._ops.scalars import validate_integer
from fastnn._types import FLOAT64, Array, DType

if TYPE_CHECKING:
    from collections.abc import Container

CLASS_LOSSES = ("cross_entropy", "hinge", "squared_hinge")
REGRESSION_LOSSES = ("squared_error", "absolute_error", "huber", "poisson", "quantile")
MAX_CLASSES = 2**31 - 1
PROBABILITY_TOLERANCE = 0.01  # as in src/ops/losses/weights.pxi; passes rows rounded to float16
# The kernel converts these itself, in src/ops/losses/targets.pxi.
NATIVE_TARGET_DTYPES = frozenset(map(np.dtype, ("bool", "int8", "uint8", "int32", "int64")))


def prepare_softmax(scores: Any, out: Array | None) -> tuple[Array, Array]:
    scores, probs = prepare_elementwise("scores", scores, out)
    if scores.ndim == 0:
        raise make_shape_error("scores", scores, "(..., classes)")
    return scores, probs


def prepare_class_inputs(
    scores: Any, labels: Any, takes_probabilities: bool
) -> tuple[Array, Array | None, Array | None]:
    """Returns (scores, int64 labels, None), or (scores, None, probabilities)."""
    if are_plain_floats(scores) and is_plain_index_array(labels):
        shape = scores.shape
        if len(shape) == 2 and labels.shape == shape[:1] and 0 < shape[1] <= MAX_CLASSES:
            return scores, labels, None
    check_label_order({"scores": scores, "labels": labels})
    scores, labels = convert_input("scores", scores), convert_input("labels", labels)
    if scores.ndim != 2 or not 0 < scores.shape[1] <= MAX_CLASSES:
        raise make_shape_error("scores", scores, "(rows, classes)", f"1 to {MAX_CLASSES} classes")
    if takes_probabilities and labels.shape == scores.shape:
        scores, targets = promote_with_targets(scores, labels)
        return scores, None, targets
    if labels.shape != scores.shape[:1]:
        other = f", or {scores.shape} for probabilities" if takes_probabilities else ""
        raise make_shape_error("labels", labels, scores.shape[:1], f"one per row of scores{other}")
    return as_contiguous(scores, get_float_dtype([scores])), convert_indices("labels", labels), None


def get_argument_names(kind: str) -> tuple[str, str]:
    if kind in REGRESSION_LOSSES:
        return "pred", "target"
    return "scores", "labels" if kind in CLASS_LOSSES else "targets"


def prepare_pointwise_inputs(kind: str, scores: Any, targets: Any) -> tuple[Array, Array]:
    """Shapes (rows,) and (rows, 1) are the same column. Nothing is broadcast."""
    if are_plain_floats(scores, targets) and scores.shape == targets.shape != ():
        return scores, targets
    name, target_name = get_argument_names(kind)
    check_label_order({name: scores, target_name: targets})
    scores, targets = convert_input(name, scores), convert_input(target_name, targets)
    if scores.ndim == 0:
        raise make_shape_error(name, scores, "(rows, ...)")
    column = scores.shape[:1], (len(scores), 1)
    if targets.shape != scores.shape and not (scores.shape in column and targets.shape in column):
        raise make_shape_error(target_name, targets, scores.shape, f"that of {name}")
    return promote_with_targets(scores, targets, NATIVE_TARGET_DTYPES)


def promote_with_targets(
    scores: Array, targets: Array, native_dtypes: Container[DType] = ()
) -> tuple[Array, Array]:
    """Integer and bool targets are labels rather than data, so they promote nothing."""
    dtype = get_float_dtype([scores, targets] if targets.dtype.kind == "f" else [scores])
    return as_contiguous(scores, dtype), as_contiguous(
        targets, targets.dtype if targets.dtype in native_dtypes else dtype
    )


def prepare_loss_options(
    scores: Array, sample_weight: Any, class_weight: Any, ignore_index: Any, reduction: str
) -> tuple[Array | None, Array | None, int | None]:
    """Returns the options in the kernel's form. Their values are left to `check_values`."""
    if sample_weight is not None:
        if not are_plain_floats(scores, sample_weight):
            sample_weight = as_contiguous(convert_input("sample_weight", sample_weight), FLOAT64)
        if sample_weight.shape != scores.shape[:1]:
            raise make_shape_error("sample_weight", sample_weight, scores.shape[:1], "one per row")
    if class_weight is not None:
        class_weight = convert_per_class("class_weight", class_weight, scores.shape[1], 1.0)
        class_weight = as_contiguous(class_weight, scores.dtype)
        if class_weight.shape != scores.shape[1:]:
            raise make_shape_error("class_weight", class_weight, scores.shape[1:], "one per class")
    if ignore_index is not None:
        ignore_index = validate_integer("ignore_index", ignore_index, -(2**63))
    if not (isinstance(reduction, str) and reduction in ("mean", "sum", "none")):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return sample_weight, class_weight, ignore_index


def prepare_gradient(
    kind: str,
    scores: Array,
    need_grad: bool,
    out: Any,
    given_scores: Any,
    given_targets: Any,
    sample_weight: Any,
    class_weight: Any,
) -> Array | None:
    """`out` may replace the scores that the user gave, and no other argument."""
    if out is None:
        return empty(scores.shape, scores.dtype) if need_grad else None
    if not need_grad:
        raise ValueError("out is for the gradient, which need_grad=False leaves out")
    name, target_name = get_argument_names(kind)
    inputs = {
        name: given_scores,
        target_name: given_targets,
        "sample_weight": sample_weight,
        "class_weight": class_weight,
    }
    return prepare_output("out", out, scores.shape, scores.dtype, inputs, name)


def prepare_loss_inputs(
    kind: str, scores: Any, given_labels: Any
) -> tuple[Array, Array | None, Array | None]:
    """Returns (scores, labels, targets), with one of the last two None."""
    if kind in CLASS_LOSSES:
        return prepare_class_inputs(scores, given_labels, kind == "cross_entropy")
    scores, targets = prepare_pointwise_inputs(kind, scores, given_labels)
    return scores, None, targets


def check_elements(
    name: str, values: Array, is_invalid: Array, problem: str, first_row: int = 0
) -> None:
    """Raise ValueError for the first element where `is_invalid` holds."""
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        position = ", ".join(map(str, (first_row + index[0], *index[1:])))
        row = "" if name == "class_weight" else f" (row {first_row + index[0]})"
        raise ValueError(f"{name}[{position}] = {values[index]}{row} {problem}")


def check_targets(kind: str, name: str, targets: Array, first_row: int = 0) -> None:
    """For a pointwise loss's targets or cross-entropy's probabilities, from `first_row` on."""
    if kind == "cross_entropy":
        is_valid, problem = targets >= 0, "is not a probability"
    elif kind == "sigmoid_cross_entropy":
        is_valid, problem = (targets >= 0) & (targets <= 1), "must be between 0 and 1"
    elif kind in ("binary_hinge", "squared_binary_hinge"):
        is_valid = targets == 1
        signed = not is_valid.all() and targets.flat[is_valid.argmin()] == -1
        is_valid |= targets == (-1 if signed else 0)
        problem = "does not fit: all must be 0 or 1, or else all -1 or 1"
    elif kind == "poisson":
        is_valid, problem = (targets >= 0) & (targets < np.inf), "must be finite and at least 0"
    else:
        is_valid, problem = np.isfinite(targets), "must be finite"
    check_elements(name, targets, ~is_valid, problem, first_row)
    if kind == "cross_entropy":
        sums = targets.sum(axis=1, dtype=np.float64)
        is_unnormalized = ~(abs(sums - 1) <= PROBABILITY_TOLERANCE)
        if is_unnormalized.any():
            row = is_unnormalized.argmax()
            owner = f"{name}'" if name.endswith("s") else f"{name}'s"
            raise ValueError(
                f"{owner} row {first_row + row} must sum to 1, as probabilities, got {sums[row]}"
            )


def check_labels(
    name: str, labels: Array, classes: int, ignore_index: int | None = None, first_row: int = 0
) -> None:
    is_invalid = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    check_elements(name, labels, is_invalid, f"is out of range for {classes} classes", first_row)


def check_weights(name: str, weights: Array | None, first_row: int = 0) -> None:
    if weights is not None:
        is_invalid = ~((weights >= 0) & (weights < np.inf))
        check_elements(name, weights, is_invalid, "must be finite and at least 0", first_row)


def check_values(
    kind: str,
    scores: Array,
    labels: Array | None,
    targets: Array | None,
    sample_weight: Array | None,
    class_weight: Array | None,
    ignore_index: int | None,
) -> None:
    """Raise the error for the first invalid value. The kernel only reports that there is one."""
    _, name = get_argument_names(kind)
    if labels is not None:
        check_labels(name, labels, scores.shape[1], ignore_index)
    if targets is not None:
        check_targets(kind, name, targets)
    check_weights("sample_weight", sample_weight)
    check_weights("class_weight", class_weight)
