"""Initial values for `(n_in, n_out)` weights and their biases.

Weights have mean 0. They are Gaussian, or with `uniform=True` uniform of the same variance.
`seed` is an integer, a `numpy.random.Generator` to draw from, or None for fresh entropy.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.scalars import validate_float, validate_integer
from fastnn._types import FLOAT32, FLOAT64, Array, DType

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeAlias

    from numpy.typing import DTypeLike

    Seed: TypeAlias = int | np.random.Generator | None

__all__ = ["BY_NAME", "bias", "glorot", "he", "lecun", "small_gaussian"]


@fill_docstring
def small_gaussian(
    n_in: int, n_out: int, *, std: float = 0.01, seed: Seed = None, dtype: DTypeLike = np.float32
) -> Array:
    """Draw weights of a fixed standard deviation, for shallow networks or batch norm.

    Parameters
    ----------
    n_in, n_out : int
        The layer's input and output widths.
    std : float, default 0.01
        The standard deviation.
    $weight_options
    """
    std = validate_float("std", std, 0.0, float(np.finfo(_validate_dtype(dtype)).max))
    return _draw_weights(_validate_shape(n_in, n_out), std, False, seed, dtype)


@fill_docstring
def lecun(
    n_in: int,
    n_out: int,
    *,
    uniform: bool = False,
    seed: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Draw weights of variance `1 / n_in`, for linear and SELU units.

    Parameters
    ----------
    n_in, n_out : int
        The layer's input and output widths.
    uniform : bool, default False
        Draw from a uniform distribution of the same variance, not a Gaussian one.
    $weight_options
    """
    shape = _validate_shape(n_in, n_out)
    return _draw_weights(shape, math.sqrt(1 / shape[0]), uniform, seed, dtype)


@fill_docstring
def glorot(
    n_in: int,
    n_out: int,
    *,
    uniform: bool = False,
    seed: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Draw weights of variance `2 / (n_in + n_out)`, for tanh and logistic units.

    Parameters
    ----------
    n_in, n_out : int
        The layer's input and output widths.
    uniform : bool, default False
        Draw from a uniform distribution of the same variance, not a Gaussian one.
    $weight_options
    """
    shape = _validate_shape(n_in, n_out)
    return _draw_weights(shape, math.sqrt(2 / sum(shape)), uniform, seed, dtype)


@fill_docstring
def he(
    n_in: int,
    n_out: int,
    *,
    uniform: bool = False,
    seed: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Draw weights of variance `2 / n_in`, for ReLU and similar units.

    Parameters
    ----------
    n_in, n_out : int
        The layer's input and output widths.
    uniform : bool, default False
        Draw from a uniform distribution of the same variance, not a Gaussian one.
    $weight_options
    """
    shape = _validate_shape(n_in, n_out)
    return _draw_weights(shape, math.sqrt(2 / shape[0]), uniform, seed, dtype)


def bias(n_out: int, value: float = 0.0, *, dtype: DTypeLike = np.float32) -> Array:
    """Create a constant bias.

    Parameters
    ----------
    n_out : int
        The length.
    value : float, default 0
        Each element's value.
    dtype : {float32, float64}, default float32
        The result's dtype.

    Returns
    -------
    ndarray of shape (n_out,)
        The bias.

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid.
    """
    dtype = _validate_dtype(dtype)
    largest = float(np.finfo(dtype).max)
    return np.full(
        validate_integer("n_out", n_out, 1),
        validate_float("value", value, -largest, largest),
        dtype,
    )


BY_NAME: dict[str, Callable[..., Array]] = {
    function.__name__: function for function in (small_gaussian, lecun, glorot, he)
}


def _validate_shape(n_in: int, n_out: int) -> tuple[int, int]:
    return validate_integer("n_in", n_in, 1), validate_integer("n_out", n_out, 1)


def _validate_dtype(dtype: DTypeLike) -> DType:
    if dtype not in (FLOAT32, FLOAT64):
        raise TypeError(f"dtype must be float32 or float64, got {dtype!r}")
    return np.dtype(dtype)


def _draw_weights(
    shape: tuple[int, int], std: float, uniform: bool, seed: Seed, dtype: DTypeLike
) -> Array:
    dtype = _validate_dtype(dtype)
    if not (seed is None or isinstance(seed, np.random.Generator)):
        seed = validate_integer("seed", seed, 0, 2**64 - 1)
    generator = np.random.default_rng(seed)
    weights: Array
    if uniform:
        weights = generator.random(shape, dtype)
        weights -= 0.5
        weights *= std * math.sqrt(12)
    else:
        weights = generator.standard_normal(shape, dtype)
        weights *= std
    return weights
