"""Layer norm and RMS norm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.cache import Cache, check_cache
from fastnn._ops.layer_norm_validation import (
    LayerNormCache,
    allocate_statistics,
    prepare_layer_norm_backward,
    prepare_layer_norm_forward,
)
from fastnn._ops.linear_validation import flatten_batch
from fastnn._ops.scalars import FLOAT_MIN, validate_float
from fastnn.reference._common import ignore_float_errors, write_output, write_outputs
from fastnn.reference._post_ops import apply_derivative, apply_post_ops, resolve_post_ops

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._ops.post_ops import PostOps
    from fastnn._types import Array, Outs


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    activation_parameter: float | None = None,
    drop_prob: float = 0.0,
    seed: int | None = None,
    training: bool = True,
    residual: ArrayLike | None = None,
    need_grad: bool = True,
    out: Array | None = None,
) -> tuple[Array, LayerNormCache | None]:
    """See `fastnn.layer_norm`."""
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    return _run_forward("layer_norm", x, gamma, beta, eps, post_ops, residual, need_grad, out)


def layer_norm_backward(
    dy: ArrayLike, cache: LayerNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array | None, Array | None]:
    """See `fastnn.layer_norm_backward`."""
    return _run_backward(dy, check_cache(cache, "layer_norm"), out)


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    activation_parameter: float | None = None,
    drop_prob: float = 0.0,
    seed: int | None = None,
    training: bool = True,
    residual: ArrayLike | None = None,
    need_grad: bool = True,
    out: Array | None = None,
) -> tuple[Array, LayerNormCache | None]:
    """See `fastnn.rms_norm`."""
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    return _run_forward("rms_norm", x, gamma, None, eps, post_ops, residual, need_grad, out)


def rms_norm_backward(
    dy: ArrayLike, cache: LayerNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array | None]:
    """See `fastnn.rms_norm_backward`."""
    return _run_backward(dy, check_cache(cache, "rms_norm"), out)


def _normalize_rows(x: Array, centered: bool, eps: float) -> tuple[Array, Array, Array]:
    """Return the normalized rows, and columns of their means and inverse standard deviations."""
    rows = flatten_batch(x).astype(float)  # (rows, features)
    mean = rows[:, :1].sum(axis=1, keepdims=True) * centered
    deviations = rows - mean
    for _ in range(2 * centered):  # the second pass removes the first one's rounding error
        correction = _average_rows(deviations)
        mean, deviations = mean + correction, deviations - correction
    largest = abs(deviations).max(axis=1, keepdims=True, initial=FLOAT_MIN)
    std = largest * np.sqrt(_average_rows((deviations / largest) ** 2))
    inverse_std = 1 / np.hypot(std, np.sqrt(eps))
    return deviations * inverse_std, mean, inverse_std


def _average_rows(rows: Array) -> Array:
    means: Array = rows.sum(axis=1, keepdims=True) / rows.shape[1]
    return means


@ignore_float_errors
def _run_forward(
    name: str,
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    eps: float,
    post_ops: PostOps,
    residual: ArrayLike | None,
    need_grad: bool,
    out: Array | None,
) -> tuple[Array, LayerNormCache | None]:
    eps = validate_float("eps", eps, FLOAT_MIN)
    x, gamma, beta, residual, y, cached = prepare_layer_norm_forward(x, gamma, beta, residual, out)
    arguments = post_ops.bind_arrays(y, residual, need_grad)
    normalized, mean, inverse_std = _normalize_rows(x, name == "layer_norm", eps)
    z = normalized.reshape(x.shape) * (1 if gamma is None else gamma) + (
        0 if beta is None else beta
    )
    result = write_output(out, y, apply_post_ops(post_ops.activation, arguments, z))
    if not need_grad:
        return result, None
    statistics, shift = allocate_statistics(x), mean.astype(x.dtype)
    statistics[...] = np.hstack([shift, inverse_std, (shift - mean) * inverse_std])[
        : len(statistics)
    ]
    state = (statistics, beta is not None, eps)
    return result, Cache(name, cached, state, y, post_ops.activation, arguments)


@ignore_float_errors
def _run_backward(dy: ArrayLike, cache: LayerNormCache, out: Outs | None) -> tuple[Any, ...]:
    dy, x, gamma, _, source, gradients = prepare_layer_norm_backward(dy, cache, out)
    centered = cache.name == "layer_norm"
    normalized, _, inverse_std = _normalize_rows(x, centered, cache.state[2])
    dz = flatten_batch(apply_derivative(cache, dy.astype(float), source))  # (rows, features)
    g = dz if gamma is None else dz * gamma
    dx = g - normalized * _average_rows(g * normalized) - (_average_rows(g) if centered else 0)
    # NumPy sums pairwise, without drift, only along a contiguous axis.
    dgamma, dbeta = (np.asfortranarray(terms).sum(axis=0) for terms in (dz * normalized, dz))
    values = ((dx * inverse_std).reshape(x.shape), dgamma, dbeta)
    return write_outputs(out, gradients, values[: len(gradients)])
