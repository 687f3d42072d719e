"""Batch norm's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.cache import Cache, check_output_gradient, select_cached_inputs
from fastnn._ops.inputs import convert_float_inputs
from fastnn._ops.native import are_plain_floats, empty
from fastnn._ops.outputs import prepare_output, prepare_outputs
from fastnn._ops.post_ops import check_residual

if TYPE_CHECKING:
    from fastnn._types import Array, Outs

# The state is (each channel's float64 mean and 1 / std, training). The inputs are x and gamma.
BatchNormCache: TypeAlias = "Cache[tuple[Array, bool]]"


def prepare_batch_norm_forward(
    x: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    training: bool,
    residual: Any,
    out: Array | None,
) -> tuple[Any, ...]:
    """Return x, gamma, beta, the running statistics, the residual, y, and the cache's inputs."""
    given = (x, gamma)
    inputs = {"x": x, "gamma": gamma, "beta": beta, "residual": residual}
    if (mean is None) != (var is None):
        raise ValueError("running_mean and running_var must be given together")
    other = x if residual is None else residual
    if training:
        if not are_plain_floats(x, gamma, beta, other):
            x, gamma, beta, residual = convert_float_inputs(("residual",), (), **inputs)
    elif mean is None:
        raise ValueError("running_mean and running_var are needed when training=False")
    else:
        inputs["running_mean"], inputs["running_var"] = mean, var
        if not are_plain_floats(x, gamma, beta, other, mean, var):
            x, gamma, beta, residual, mean, var = convert_float_inputs(("residual",), (), **inputs)

    shape, dtype = x.shape, x.dtype
    if len(shape) < 2:
        raise make_shape_error("x", x, "(rows, features) or (rows, channels, ...)")
    check_residual(residual, shape)
    per_channel = shape[1:2]
    if gamma.shape != per_channel or beta.shape != per_channel:
        _check_per_channel(x, gamma=gamma, beta=beta)
    if not training:
        _check_per_channel(x, running_mean=mean, running_var=var)
    elif shape[0] == 1 and 0 < x.size == shape[1]:
        raise ValueError(
            f"x must have at least two values per channel in training, got shape {shape}"
        )
    elif mean is not None:
        given_mean, mean = mean, prepare_output("running_mean", mean, per_channel, dtype, inputs)
        inputs["running_mean"] = given_mean
        given_var, var = var, prepare_output("running_var", var, per_channel, dtype, inputs)
        inputs["running_var"] = given_var
    y = empty(shape, dtype) if out is None else prepare_output("out", out, shape, dtype, inputs)
    return x, gamma, beta, mean, var, residual, y, select_cached_inputs(given, (x, gamma))


def _check_per_channel(x: Array, **arrays: Array) -> None:
    for name, array in arrays.items():
        if array.shape != x.shape[1:2]:
            raise make_shape_error(name, array, x.shape[1:2], f"x has shape {x.shape}")


def make_channel_error(
    channel: int, x: Array, mean: Array, var: Array, training: bool
) -> ValueError:
    if not training:
        return ValueError(
            "running_mean must be finite, and running_var finite and at least 0, but channel "
            f"{channel} has {mean[channel]} and {var[channel]}"
        )
    values = x[:, channel]
    invalid = np.argwhere(~np.isfinite(values))
    if len(invalid):
        cause = f"x holds {values[tuple(invalid[0])]} in row {invalid[0][0]}, channel {channel}"
    else:
        cause = f"the variance of x's channel {channel} overflows {x.dtype}"
    return ValueError(f"{cause}; nothing was written, and no running statistic changed")


def prepare_batch_norm_backward(
    dy: Any, cache: BatchNormCache, out: Outs | None
) -> tuple[Any, ...]:
    """Return dy, x, gamma, the cache's source, and the arrays for dx, dgamma and dbeta."""
    (x, gamma), source = cache.inputs, cache.source
    inputs = None if out is None else {"dy": dy, "x": x, "gamma": gamma, "y": source}
    if not are_plain_floats(dy, x, gamma, x if source is None else source):
        dy, x, gamma, source = convert_float_inputs(("y",), dy=dy, x=x, gamma=gamma, y=source)
    check_output_gradient(cache, dy)
    shape, dtype = cache.shape, dy.dtype
    per_channel = shape[1:2]
    if inputs is None:
        dx = empty(shape, dtype)
        return dy, x, gamma, source, dx, empty(per_channel, dtype), empty(per_channel, dtype)
    shapes = {"out's dx": shape, "out's dgamma": per_channel, "out's dbeta": per_channel}
    return dy, x, gamma, source, *prepare_outputs(out, shapes, dtype, inputs, "dy")
