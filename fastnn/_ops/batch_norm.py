"""Batch norm, with optional post-ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy import ndarray

from fastnn._ops.activation_table import GRADIENT_CODES
from fastnn._ops.batch_norm_validation import (
    BatchNormCache,
    make_channel_error,
    prepare_batch_norm_backward,
    prepare_batch_norm_forward,
)
from fastnn._ops.cache import Cache, check_cache
from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.native import empty, kernels
from fastnn._ops.outputs import copy_to_output, copy_to_outputs
from fastnn._ops.post_ops import PostOps, resolve_post_ops
from fastnn._ops.scalars import FLOAT_MIN, validate_float
from fastnn._types import FLOAT64, Array, Outs

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

DEFAULT_DECAY, DEFAULT_EPS = 0.9, 1e-5


@fill_docstring
def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    decay: float = DEFAULT_DECAY,
    eps: float = DEFAULT_EPS,
    activation: str | None = None,
    activation_parameter: float | None = None,
    drop_prob: float = 0.0,
    seed: int | None = None,
    residual: ArrayLike | None = None,
    need_grad: bool = True,
    out: Array | None = None,
) -> tuple[Array, BatchNormCache | None]:
    """Normalize each channel over the batch: `z = gamma * (x - mean) / sqrt(var + eps) + beta`.

    The result is `dropout(activation(z)) + residual`.

    Parameters
    ----------
    x : array_like of shape (rows, channels, ...)
        Training needs at least two values per channel.
    gamma, beta : array_like of shape (channels,)
        The scale and the shift.
    running_mean, running_var : ndarray of shape (channels,), optional
        Training updates them in place, with the unbiased variance.
    training : bool, default True
        Use the batch's mean and biased variance. With False, use the running statistics, and
        skip dropout.
    decay : float, default 0.9
        In [0, 1]: `new = decay * old + (1 - decay) * batch`.
    eps : float, default 1e-5
        Finite and above 0.
    $activation
    $dropout
    $residual
    $need_cache
    $out

    Returns
    -------
    y : ndarray of `x`'s shape
        The output.
    $cache

    $raises
        Also if inf, NaN or an overflow in `x` would reach the running statistics.
    """
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    options = (running_mean, running_var, training, decay, eps)
    return _run_forward("batch_norm", x, gamma, beta, options, post_ops, residual, need_grad, out)


@fill_docstring
def batch_norm_backward(
    dy: ArrayLike, cache: BatchNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array, Array]:
    """Compute the gradients of `batch_norm`.

    Parameters
    ----------
    $backward
    $outs

    Returns
    -------
    dx : ndarray of `x`'s shape
        Its entry in `out` may be `dy`.
    dgamma, dbeta : ndarray of shape (channels,)
        The parameters' gradients.

    $backward_raises
    """
    return _run_backward(dy, check_cache(cache, "batch_norm"), out)


@fill_docstring
def batch_norm_relu_dropout(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    drop_prob: float,
    seed: int | None = None,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    decay: float = DEFAULT_DECAY,
    eps: float = DEFAULT_EPS,
    out: Array | None = None,
) -> tuple[Array, BatchNormCache | None]:
    """Compute `dropout(relu(batch_norm(x)))`, as `batch_norm` does with `activation="relu"`.

    Parameters
    ----------
    x, gamma, beta, running_mean, running_var, training, decay, eps
        As for `batch_norm`.
    $dropout
    $out

    Returns
    -------
    y : ndarray of `x`'s shape
        The output.
    cache : Cache
        For `batch_norm_relu_dropout_backward`.

    $raises
    """
    post_ops = resolve_post_ops("relu", None, drop_prob, seed, training)
    options = (running_mean, running_var, training, decay, eps)
    return _run_forward(
        "batch_norm_relu_dropout", x, gamma, beta, options, post_ops, None, True, out
    )


@fill_docstring
def batch_norm_relu_dropout_backward(
    dy: ArrayLike, cache: BatchNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array, Array]:
    """Compute the gradients of `batch_norm_relu_dropout`.

    Parameters
    ----------
    $backward
    $outs

    Returns
    -------
    dx : ndarray of `x`'s shape
        Its entry in `out` may be `dy`.
    dgamma, dbeta : ndarray of shape (channels,)
        The parameters' gradients.

    $backward_raises
    """
    return _run_backward(dy, check_cache(cache, "batch_norm_relu_dropout"), out)


def _run_forward(
    name: str,
    x: ArrayLike,
    gamma: Any,
    beta: ArrayLike,
    options: tuple[Array | None, Array | None, bool, float, float],
    post_ops: PostOps,
    residual: ArrayLike | None,
    need_grad: bool,
    out: Array | None,
) -> tuple[Array, BatchNormCache | None]:
    running_mean, running_var, training, decay, eps = options
    if decay is not DEFAULT_DECAY or eps is not DEFAULT_EPS:
        decay, eps = validate_float("decay", decay, 0.0, 1.0), validate_float("eps", eps, FLOAT_MIN)
    arguments, activation = post_ops.arguments, post_ops.activation
    if (
        residual is None
        and not (post_ops.saves_derivative and need_grad)
        and type(x) is ndarray
        and (module := kernels.get(x.dtype))
    ):
        result = module.try_batch_norm_forward(
            x, gamma, beta, running_mean, running_var, training, decay, eps, arguments, out
        )
        if result:
            y, state = result[0], (result[1], training)
            return y, Cache(
                name, (x, gamma), state, y, activation, arguments
            ) if need_grad else None
    x, gamma, beta, mean, var, residual, y, cached = prepare_batch_norm_forward(
        x, gamma, beta, running_mean, running_var, training, residual, out
    )
    statistics = empty((2, len(gamma)), FLOAT64)
    arguments = post_ops.bind_arrays(y, residual, need_grad)
    channel = kernels[y.dtype].batch_norm_forward(
        x, gamma, beta, mean, var, statistics, y, training, decay, eps, arguments, out is not None
    )
    if channel >= 0:
        raise make_channel_error(channel, x, mean, var, training)
    if training and mean is not None:
        copy_to_output(running_mean, mean)
        copy_to_output(running_var, var)
    cache = (
        Cache(name, cached, (statistics, training), y, activation, arguments) if need_grad else None
    )
    return copy_to_output(out, y), cache


def _run_backward(
    dy: ArrayLike, cache: BatchNormCache, out: Outs | None
) -> tuple[Array, Array, Array]:
    code = GRADIENT_CODES[cache.gradient_kind]
    if cache.accepts_gradient(dy) and (module := kernels.get(dy.dtype)):
        gradients = module.try_batch_norm_backward(
            dy, cache.inputs, cache.state, cache.source, code, cache.scale, out
        )
        if gradients:
            return gradients
    statistics, training = cache.state
    dy, x, gamma, source, dx, dgamma, dbeta = prepare_batch_norm_backward(dy, cache, out)
    kernels[dy.dtype].batch_norm_backward(
        dy, x, gamma, statistics, source, training, code, cache.scale, dx, dgamma, dbeta
    )
    return copy_to_outputs(out, dx, dgamma, dbeta)
