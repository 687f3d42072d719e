"""Dropout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.cache import make_cache_type_error
from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.elementwise import prepare_elementwise
from fastnn._ops.native import kernels
from fastnn._ops.outputs import copy_to_output
from fastnn._ops.scalars import resolve_dropout

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array, Shape


class DropoutCache:
    """Holds no mask: backward generates it again from `settings`, (drop_prob, scale, seed)."""

    __slots__ = ("settings", "shape")

    def __init__(self, shape: Shape, settings: tuple[float, float, int]) -> None:
        self.shape = shape
        self.settings = settings

    def __repr__(self) -> str:
        return "<cache of dropout>"


@fill_docstring
def dropout(
    x: ArrayLike,
    *,
    drop_prob: float,
    seed: int | None = None,
    training: bool = True,
    inverted: bool = True,
    out: Array | None = None,
) -> tuple[Array, DropoutCache]:
    """Zero each element with probability `drop_prob`.

    Parameters
    ----------
    x : array_like
        Of any shape.
    $dropout
    training : bool, default True
        With False, no element is zeroed.
    inverted : bool, default True
        Divide by `1 - drop_prob` in training. With False, multiply by it outside training.
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `x`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape.
    cache : DropoutCache
        For `dropout_backward`.

    $raises
    """
    settings = resolve_dropout(drop_prob, seed, training, inverted)
    x, y = prepare_elementwise("x", x, out)
    kernels[y.dtype].elementwise(x, y, (0, 0.0, *settings, None, None))
    return copy_to_output(out, y), DropoutCache(y.shape, settings)


@fill_docstring
def dropout_backward(dy: ArrayLike, cache: DropoutCache, *, out: Array | None = None) -> Array:
    """Compute the gradient of `dropout`.

    Parameters
    ----------
    $backward
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `dy`.

    Returns
    -------
    dx : ndarray
        Of `dy`'s shape.

    $raises
    """
    dy, dx = prepare_dropout_backward(dy, cache, out)
    kernels[dx.dtype].elementwise(dy, dx, (0, 0.0, *cache.settings, None, None))
    return copy_to_output(out, dx)


def prepare_dropout_backward(
    dy: ArrayLike, cache: DropoutCache, out: Array | None
) -> tuple[Array, Array]:
    """Return dy, and the array for dx."""
    if type(cache) is not DropoutCache:
        raise make_cache_type_error(cache, "dropout")
    dy, dx = prepare_elementwise("dy", dy, out)
    if dy.shape != cache.shape:
        raise make_shape_error(
            "dy", dy, cache.shape, "that of the output that goes with this cache"
        )
    return dy, dx
