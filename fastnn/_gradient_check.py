"""Checks a hand-written gradient against central differences."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.inputs import convert_input
from fastnn._ops.scalars import FLOAT_MIN, validate_float
from fastnn._types import FLOAT64, Array

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import ArrayLike


def numerical_gradient(
    f: Callable[[Array], object], x: ArrayLike, dy: ArrayLike | None = None, *, step: float = 1e-6
) -> Array:
    """Estimate a gradient by central differences, with two calls of `f` per element.

    Parameters
    ----------
    f : callable
        Maps a float64 copy of `x` to a number, or to an array of `dy`'s shape. It must work in
        float64 and be deterministic, so give dropout a seed.
    x : array_like
        The point, of any shape.
    dy : array_like of the shape of `f(x)`, optional
        Needed if `f` returns an array. The gradient is then that of `sum(f(x) * dy)`.
    step : float, default 1e-6
        Each element moves by `step * max(1, abs(element))`.

    Returns
    -------
    ndarray of `x`'s shape
        The gradient, in float64.

    Raises
    ------
    TypeError, ValueError
        If `f` does not return float64 values of `dy`'s shape, or an argument is invalid.
    """
    step = validate_float("step", step, FLOAT_MIN)
    point = convert_input("x", x).astype(FLOAT64)
    weights = None if dy is None else convert_input("dy", dy)
    gradient = np.empty(point.shape)
    for index in np.ndindex(point.shape):
        above, below = point.copy(), point.copy()
        shift = step * max(1.0, abs(float(point[index])))
        above[index] += shift
        below[index] -= shift
        distance = above[index] - below[index]  # as rounded, and before `f` can modify them
        difference = _evaluate_function(f, above, weights) - _evaluate_function(f, below, weights)
        gradient[index] = np.sum(difference if weights is None else difference * weights) / distance
    return gradient


def check_gradient(
    f: Callable[[Array], object],
    x: ArrayLike,
    grad: ArrayLike,
    dy: ArrayLike | None = None,
    *,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> None:
    """Compare a gradient with `numerical_gradient`.

    A correct gradient can fail within `step` of a point without a derivative, such as ReLU's 0.

    Parameters
    ----------
    f : callable
        Maps a float64 copy of `x` to a number, or to an array of `dy`'s shape. It must work in
        float64 and be deterministic, so give dropout a seed.
    x : array_like
        The point, of any shape.
    grad : array_like of `x`'s shape
        The gradient to check.
    dy : array_like of the shape of `f(x)`, optional
        Needed if `f` returns an array. The gradient is then that of `sum(f(x) * dy)`.
    step : float, default 1e-6
        Each element moves by `step * max(1, abs(element))`.
    rtol, atol : float, default 1e-5 and 1e-7
        Each element may differ by `atol + rtol * abs(numerical)`.

    Raises
    ------
    AssertionError
        If the gradients differ. The message names the worst element.
    TypeError, ValueError
        If `f` does not return float64 values of `dy`'s shape, or an argument is invalid.

    Examples
    --------
    >>> fastnn.check_gradient(np.tanh, [0.0], grad=[1.0], dy=[1.0])
    """
    rtol, atol = validate_float("rtol", rtol), validate_float("atol", atol)
    x, given = convert_input("x", x), convert_input("grad", grad).astype(FLOAT64)
    if given.shape != x.shape:
        raise make_shape_error("grad", given, x.shape, "that of x")
    numerical = numerical_gradient(f, x, dy, step=step)
    with np.errstate(invalid="ignore"):
        excess = abs(given - numerical) - (atol + rtol * abs(numerical))
    is_mismatch = ~(excess <= 0)  # true for NaN
    if is_mismatch.any():
        worst = np.unravel_index(excess.argmax(), excess.shape)
        raise AssertionError(
            f"grad differs from the numerical gradient in {is_mismatch.sum()} of {given.size} "
            f"elements (rtol={rtol:g}, atol={atol:g}). "
            f"The worst is grad[{', '.join(map(str, worst))}] = "
            f"{given[worst]:.9g}, where central differences give {numerical[worst]:.9g}."
        )


def _evaluate_function(f: Callable[[Array], object], x: Array, dy: Array | None) -> Array:
    result = f(x)
    if isinstance(result, tuple):
        raise TypeError("f returned a tuple; return only the output or the loss, as in f(x)[0]")
    value = convert_input("f(x)", result)
    if value.dtype.kind == "f" and value.itemsize < 8:
        raise TypeError(f"f must work in float64, for differences to show, but gave {value.dtype}")
    if dy is None and value.ndim:
        raise ValueError(f"dy is needed, because f returned an array of shape {value.shape}")
    if dy is not None and dy.shape != value.shape:
        raise make_shape_error("dy", dy, value.shape, "that of f(x)")
    return value.astype(FLOAT64)  # a copy, in case `f` reuses its output
