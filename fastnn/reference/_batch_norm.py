"""Batch norm."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.batch_norm_validation import (
    BatchNormCache,
    make_channel_error,
    prepare_batch_norm_backward,
    prepare_batch_norm_forward,
)
from fastnn._ops.cache import Cache, check_cache
from fastnn._ops.scalars import FLOAT_MIN, validate_float
from fastnn.reference._common import ignore_float_errors, write_output, write_outputs
from fastnn.reference._post_ops import apply_derivative, apply_post_ops, resolve_post_ops

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._ops.post_ops import PostOps
    from fastnn._types import Array, Outs


def batch_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    training: bool = True,
    decay: float = 0.9,
    eps: float = 1e-5,
    activation: str | None = None,
    activation_parameter: float | None = None,
    drop_prob: float = 0.0,
    seed: int | None = None,
    residual: ArrayLike | None = None,
    need_grad: bool = True,
    out: Array | None = None,
) -> tuple[Array, BatchNormCache | None]:
    """See `fastnn.batch_norm`."""
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    options = (running_mean, running_var, training, decay, eps)
    return _run_forward("batch_norm", x, gamma, beta, options, post_ops, residual, need_grad, out)


def batch_norm_backward(
    dy: ArrayLike, cache: BatchNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array, Array]:
    """See `fastnn.batch_norm_backward`."""
    return _run_backward(dy, check_cache(cache, "batch_norm"), out)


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
    decay: float = 0.9,
    eps: float = 1e-5,
    out: Array | None = None,
) -> tuple[Array, BatchNormCache | None]:
    """See `fastnn.batch_norm_relu_dropout`."""
    post_ops = resolve_post_ops("relu", None, drop_prob, seed, training)
    options = (running_mean, running_var, training, decay, eps)
    return _run_forward(
        "batch_norm_relu_dropout", x, gamma, beta, options, post_ops, None, True, out
    )


def batch_norm_relu_dropout_backward(
    dy: ArrayLike, cache: BatchNormCache | None, *, out: Outs | None = None
) -> tuple[Array, Array, Array]:
    """See `fastnn.batch_norm_relu_dropout_backward`."""
    return _run_backward(dy, check_cache(cache, "batch_norm_relu_dropout"), out)


@ignore_float_errors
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
    decay, eps = validate_float("decay", decay, 0.0, 1.0), validate_float("eps", eps, FLOAT_MIN)
    x, gamma, beta, old_mean, old_var, residual, y, cached = prepare_batch_norm_forward(
        x, gamma, beta, running_mean, running_var, training, residual, out
    )
    values = _move_channels_last(x)  # (count, channels)
    count = len(values)
    if count == 0:
        mean = var = np.zeros(len(gamma))
    elif training:
        mean = values[0] + (values - values[0]).mean(axis=0)  # exact for a constant channel
        mean += (values - mean).mean(axis=0)  # in case the first value was an outlier
        var = (_compute_deviations(values, mean, training) ** 2).mean(axis=0)
        if old_mean is None:
            _check_channels(np.isinf(var) & np.isfinite(mean), x, mean, var, training)
        else:
            _check_channels(~(var <= np.finfo(x.dtype).max / 2), x, mean, var, training)
            unbiased = var * count / (count - 1)
            write_output(
                running_mean, old_mean, decay * old_mean.astype(float) + (1 - decay) * mean
            )
            write_output(
                running_var, old_var, decay * old_var.astype(float) + (1 - decay) * unbiased
            )
    else:
        mean, var = old_mean.astype(float), old_var.astype(float)
        _check_channels(~(np.isfinite(mean + var) & (var >= 0)), x, mean, var, training)

    inverse_std = 1 / np.sqrt(var + eps)
    z = _restore_shape(gamma * _compute_deviations(values, mean, training) * inverse_std + beta, x)
    activation, arguments = post_ops.activation, post_ops.bind_arrays(y, residual, need_grad)
    result = write_output(out, y, apply_post_ops(activation, arguments, z))
    state = (np.stack([mean, inverse_std]), training)
    return result, Cache(name, cached, state, y, activation, arguments) if need_grad else None


@ignore_float_errors
def _run_backward(dy: ArrayLike, cache: BatchNormCache, out: Outs | None) -> tuple[Any, ...]:
    dy, x, gamma, source, *results = prepare_batch_norm_backward(dy, cache, out)
    (mean, inverse_std), training = cache.state
    dz = _move_channels_last(apply_derivative(cache, dy, source))  # (count, channels)
    normalized = _compute_deviations(_move_channels_last(x), mean, training) * inverse_std
    dgamma = (dz * normalized).sum(axis=0)  # (channels,)
    dbeta = dz.sum(axis=0)
    if training:  # the mean and the variance depend on x too
        dz = dz - (dbeta + normalized * dgamma) / len(dz)
    return write_outputs(out, results, (_restore_shape(dz * gamma * inverse_std, x), dgamma, dbeta))


def _compute_deviations(values: Array, mean: Array, training: bool) -> Array:
    """In training, also subtracts the rounding error of the batch's mean."""
    deviations: Array = values - mean
    if training:
        deviations -= deviations.sum(axis=0) / len(values)
    return deviations


def _move_channels_last(x: Array) -> Array:
    """Each channel is contiguous, because only then does NumPy sum pairwise, without drift."""
    moved = np.moveaxis(x, 1, -1)
    return moved.reshape(math.prod(moved.shape[:-1]), x.shape[1]).astype(float, order="F")


def _restore_shape(values: Array, like: Array) -> Array:
    return np.moveaxis(values.reshape(np.moveaxis(like, 1, -1).shape), -1, 1)


def _check_channels(is_invalid: Array, x: Array, mean: Array, var: Array, training: bool) -> None:
    if is_invalid.any():
        raise make_channel_error(int(is_invalid.argmax()), x, mean, var, training)
