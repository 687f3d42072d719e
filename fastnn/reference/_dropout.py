"""Dropout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn._ops.dropout import DropoutCache, prepare_dropout_backward
from fastnn._ops.elementwise import prepare_elementwise
from fastnn._ops.scalars import resolve_dropout
from fastnn._types import Array
from fastnn.reference._common import ignore_float_errors, write_output
from fastnn.reference._random import apply_dropout

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@ignore_float_errors
def dropout(
    x: ArrayLike,
    *,
    drop_prob: float,
    seed: int | None = None,
    training: bool = True,
    inverted: bool = True,
    out: Array | None = None,
) -> tuple[Array, DropoutCache]:
    """See `fastnn.dropout`."""
    settings = resolve_dropout(drop_prob, seed, training, inverted)
    x, y = prepare_elementwise("x", x, out)
    return write_output(out, y, apply_dropout(x, *settings)), DropoutCache(y.shape, settings)


@ignore_float_errors
def dropout_backward(dy: ArrayLike, cache: DropoutCache, *, out: Array | None = None) -> Array:
    """See `fastnn.dropout_backward`."""
    dy, dx = prepare_dropout_backward(dy, cache, out)
    return write_output(out, dx, apply_dropout(dy, *cache.settings))
