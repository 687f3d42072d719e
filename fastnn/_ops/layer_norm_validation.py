"""The arguments of layer norm and RMS norm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.cache import Cache, check_output_gradient, select_cached_inputs
from fastnn._ops.inputs import convert_float_inputs
from fastnn._ops.native import are_plain_floats, empty
from fastnn._ops.outputs import prepare_output, prepare_outputs
from fastnn._ops.post_ops import check_residual

if TYPE_CHECKING:
    from fastnn._types import Array, Outs

# The state is (statistics, has a beta, eps). The inputs are x and gamma. A row of the statistics
# is (shift, inverse_std, offset), with normalized = (x - shift) * inverse_std + offset.
LayerNormCache: TypeAlias = "Cache[tuple[Array, bool, float]]"


def prepare_layer_norm_forward(
    x: Any, gamma: Any, beta: Any, residual: Any, out: Array | None
) -> tuple[Array, Array | None, Array | None, Array | None, Array, tuple[Array | None, ...]]:
    """Return x, gamma, beta, the residual, the array for y, and the cache's inputs."""
    cached: tuple[Array | None, ...] = (x, gamma)
    inputs = None if out is None else {"x": x, "gamma": gamma, "beta": beta, "residual": residual}
    if not are_plain_floats(
        x,
        x if gamma is None else gamma,
        x if beta is None else beta,
        x if residual is None else residual,
    ):
        x, gamma, beta, residual = convert_float_inputs(
            ("gamma", "beta", "residual"), x=x, gamma=gamma, beta=beta, residual=residual
        )
        cached = select_cached_inputs(cached, (x, gamma))
    shape = x.shape
    vector_shape = shape[-1:]
    if not shape:
        raise make_shape_error("x", x, "(..., features)")
    if gamma is not None and gamma.shape != vector_shape:
        raise make_shape_error("gamma", gamma, vector_shape, f"x has shape {shape}")
    if beta is not None and beta.shape != vector_shape:
        raise make_shape_error("beta", beta, vector_shape, f"x has shape {shape}")
    if residual is not None:
        check_residual(residual, shape)
    if inputs is None:
        return x, gamma, beta, residual, empty(shape, x.dtype), cached
    return x, gamma, beta, residual, prepare_output("out", out, shape, x.dtype, inputs), cached


def allocate_statistics(x: Array) -> Array:
    return empty((x.size // (x.shape[-1] or 1), 3), x.dtype)


def prepare_layer_norm_backward(
    dy: Any, cache: LayerNormCache, out: Outs | None
) -> tuple[Any, ...]:
    """Return dy, x, gamma, the statistics, the cache's source, and a list for the gradients."""
    x: Any
    (x, gamma), source, (statistics, has_beta, _) = cache.inputs, cache.source, cache.state
    inputs = None if out is None else {"dy": dy, "x": x, "gamma": gamma, "y": source}
    if not are_plain_floats(
        dy, x, statistics, x if gamma is None else gamma, x if source is None else source
    ):
        dy, x, gamma, statistics, source = convert_float_inputs(
            ("gamma", "y"), dy=dy, x=x, gamma=gamma, statistics=statistics, y=source
        )
    check_output_gradient(cache, dy)
    shape, dtype = cache.shape, x.dtype
    dgamma_shape = None if gamma is None else shape[-1:]
    if inputs is None:
        gradients = [empty(shape, dtype), dgamma_shape and empty(dgamma_shape, dtype)]
        if cache.name == "layer_norm":
            gradients.append(empty(shape[-1:], dtype) if has_beta else None)
    else:
        shapes = {"out's dx": shape, "out's dgamma": dgamma_shape}
        if cache.name == "layer_norm":
            shapes["out's dbeta"] = shape[-1:] if has_beta else None
        gradients = prepare_outputs(out, shapes, dtype, inputs, "dy")
    return dy, x, gamma, statistics, source, gradients
