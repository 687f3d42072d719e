"""Argument validation for the functions that map each element on its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy import ndarray

from fastnn._ops.cache import check_output_gradient
from fastnn._ops.inputs import convert_float_inputs
from fastnn._ops.native import are_plain_floats, empty, to_c_order
from fastnn._ops.outputs import prepare_output

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._ops.cache import Cache
    from fastnn._types import Array


def prepare_elementwise(name: str, given: ArrayLike, out: Array | None) -> tuple[Array, Array]:
    """Return the input, and the array for a result of its shape, which may replace it."""
    if are_plain_floats(given):
        x = given
    elif out is None and type(given) is ndarray and (copy := to_c_order(given)) is not given:
        return copy, copy
    else:
        (x,) = convert_float_inputs((), (), **{name: given})
    if out is None:
        return x, empty(x.shape, x.dtype)
    return x, prepare_output("out", out, x.shape, x.dtype, {name: given}, name)


def prepare_activation_backward(
    given_dy: ArrayLike, cache: Cache[None], out: Array | None
) -> tuple[Array, Array, Array]:
    """Return dy, the cache's source, and the array for dx, which may replace dy."""
    source = cache.source
    if are_plain_floats(given_dy, source):
        dy = given_dy
    else:
        dy, source = convert_float_inputs(dy=given_dy, cache=source)
    assert source is not None
    check_output_gradient(cache, dy)
    if out is None:
        return dy, source, empty(dy.shape, dy.dtype)
    inputs = {"dy": given_dy, "the cached output": cache.source}
    return dy, source, prepare_output("out", out, dy.shape, dy.dtype, inputs, "dy")
