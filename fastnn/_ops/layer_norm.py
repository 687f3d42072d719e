"""Layer norm and RMS norm, with optional post-ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy import ndarray

from fastnn._ops.activation_table import GRADIENT_CODES
from fastnn._ops.cache import Cache, check_cache
from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.layer_norm_validation import (
    LayerNormCache,
    allocate_statistics,
    prepare_layer_norm_backward,
    prepare_layer_norm_forward,
)
from fastnn._ops.native import kernels
from fastnn._ops.outputs import copy_to_output
from fastnn._ops.post_ops import resolve_post_ops
from fastnn._ops.scalars import FLOAT_MIN, validate_float

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._ops.post_ops import PostOps
    from fastnn._types import Array, Outs


@fill_docstring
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
    """Normalize along the last axis: `z = (x - mean) / sqrt(var + eps) * gamma + beta`.

    The result is `dropout(activation(z)) + residual`. The variance is the biased one, and is
    accurate even if the mean is far above the spread. A row that holds inf or NaN gives NaN.

    Parameters
    ----------
    x : array_like of shape (..., features)
        The input.
    gamma, beta : array_like of shape (features,), optional
        The scale and the shift.
    eps : float, default 1e-5
        Finite and above 0.
    $activation
    $dropout
    training : bool, default True
        With False, dropout is skipped.
    $residual
    $need_cache
    $out

    Returns
    -------
    y : ndarray of shape (..., features)
        The output.
    $cache

    $raises
    """
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    return _run_forward("layer_norm", x, gamma, beta, eps, post_ops, residual, need_grad, out)


@fill_docstring
def layer_norm_backward(
    dy: ArrayLike, cache: LayerNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array | None, Array | None]:
    """Compute the gradients of `layer_norm`.

    Parameters
    ----------
    $backward
    $outs

    Returns
    -------
    dx : ndarray of shape (..., features)
        Its entry in `out` may be `dy`.
    dgamma, dbeta : ndarray of shape (features,), or None
        None if the forward call omitted that parameter.

    $backward_raises
    """
    return _run_backward(dy, check_cache(cache, "layer_norm"), out)


@fill_docstring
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
    """Scale along the last axis: `z = x / sqrt(mean(x**2) + eps) * gamma`.

    The result is `dropout(activation(z)) + residual`. A row that holds inf or NaN gives NaN.

    Parameters
    ----------
    x : array_like of shape (..., features)
        The input.
    gamma : array_like of shape (features,), optional
        The scale.
    eps : float, default 1e-5
        Finite and above 0.
    $activation
    $dropout
    training : bool, default True
        With False, dropout is skipped.
    $residual
    $need_cache
    $out

    Returns
    -------
    y : ndarray of shape (..., features)
        The output.
    $cache

    $raises
    """
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    return _run_forward("rms_norm", x, gamma, None, eps, post_ops, residual, need_grad, out)


@fill_docstring
def rms_norm_backward(
    dy: ArrayLike, cache: LayerNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array | None]:
    """Compute the gradients of `rms_norm`.

    Parameters
    ----------
    $backward
    $outs

    Returns
    -------
    dx : ndarray of shape (..., features)
        Its entry in `out` may be `dy`.
    dgamma : ndarray of shape (features,), or None
        None if the forward call omitted that parameter.

    $backward_raises
    """
    return _run_backward(dy, check_cache(cache, "rms_norm"), out)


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
    centered, activation = name == "layer_norm", post_ops.activation
    if (
        out is residual is None
        and need_grad
        and not post_ops.saves_derivative
        and type(x) is ndarray
        and (module := kernels.get(x.dtype))
        and (
            arrays := module.try_layer_norm_forward(
                x, gamma, beta, centered, eps, post_ops.arguments
            )
        )
    ):
        y, state = arrays[0], (arrays[1], beta is not None, eps)
        return y, Cache(name, (x, gamma), state, y, activation, post_ops.arguments)  # type: ignore[arg-type]
    x, gamma, beta, residual, y, cached = prepare_layer_norm_forward(x, gamma, beta, residual, out)
    arguments = post_ops.bind_arrays(y, residual, need_grad)
    statistics = allocate_statistics(x) if need_grad else None
    kernels[y.dtype].layer_norm_forward(x, gamma, beta, statistics, y, centered, eps, arguments)
    result = y if out is None else copy_to_output(out, y)
    if statistics is None:
        return result, None
    state = (statistics, beta is not None, eps)
    return result, Cache(name, cached, state, y, activation, arguments)


def _run_backward(dy: ArrayLike, cache: LayerNormCache, out: Outs | None) -> tuple[Any, ...]:
    code, centered = GRADIENT_CODES[cache.gradient_kind], cache.name == "layer_norm"
    if out is None and cache.accepts_gradient(dy) and (module := kernels.get(dy.dtype)):
        (x, gamma), (statistics, has_beta, _) = cache.inputs, cache.state
        result = module.try_layer_norm_backward(
            dy, x, gamma, statistics, centered, cache.source, code, cache.scale, has_beta
        )
        if result:
            return result
    dy, x, gamma, statistics, source, gradients = prepare_layer_norm_backward(dy, cache, out)
    kernels[dy.dtype].layer_norm_backward(
        dy, x, gamma, statistics, centered, source, code, cache.scale, *gradients
    )
    return tuple(gradients if out is None else map(copy_to_output, out, gradients))
