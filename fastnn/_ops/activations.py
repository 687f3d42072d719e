"""Activations on their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy import ndarray

from fastnn._ops.activation_functions import ActivationFactory, ForwardResult
from fastnn._ops.activation_table import GRADIENT_CODES
from fastnn._ops.cache import Cache, check_cache
from fastnn._ops.elementwise import prepare_activation_backward, prepare_elementwise
from fastnn._ops.native import kernels
from fastnn._ops.outputs import copy_to_output
from fastnn._ops.post_ops import NATIVE_POST_OPS, PostOps

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array

MIN_NORMAL_SLOPE = 2.0**-126  # a smaller one may be 0 in float32, which makes -inf NaN


def _run_forward(
    post_ops: PostOps, x: ArrayLike, need_grad: bool, out: Array | None
) -> ForwardResult:
    name, slope = post_ops.activation, post_ops.arguments[1]
    if need_grad and name == "leaky_relu" and slope >= MIN_NORMAL_SLOPE:
        # The output determines the derivative, which saves an array.
        y, _ = _run_forward(post_ops, x, False, out)
        return y, Cache(name, (), None, y, name, (0, 0.0, 0.0, slope, 0, None, None))
    if (
        out is None
        and type(x) is ndarray
        and (module := kernels.get(x.dtype))
        and (
            result := module.try_activation(
                x, post_ops.arguments, need_grad and post_ops.saves_derivative
            )
        )
    ):
        y, arguments = result
        return y, Cache(name, (), None, y, name, arguments) if need_grad else None
    x, y = prepare_elementwise("x", x, out)
    arguments = post_ops.bind_arrays(y, None, need_grad)
    kernels[y.dtype].elementwise(x, y, arguments)
    return copy_to_output(out, y), Cache(name, (), None, y, name, arguments) if need_grad else None


def _run_backward(name: str, dy: ArrayLike, cache: Cache[None] | None, out: Array | None) -> Array:
    cache = check_cache(cache, name)
    code, source = GRADIENT_CODES[cache.gradient_kind], cache.source
    if out is None and source is not None and cache.accepts_gradient(dy):
        dx = kernels[source.dtype].try_activation_backward(dy, source, code, cache.scale)
        if dx is not None:
            return dx
    dy, source, dx = prepare_activation_backward(dy, cache, out)
    kernels[dx.dtype].elementwise_backward(dy, source, dx, code, cache.scale)
    return copy_to_output(out, dx)


_factory = ActivationFactory(__name__, NATIVE_POST_OPS, _run_forward, _run_backward)
relu, relu_backward = _factory.define_functions("relu")
tanh, tanh_backward = _factory.define_functions("tanh")
logistic, logistic_backward = _factory.define_functions("logistic")
gelu, gelu_backward = _factory.define_functions("gelu")
gelu_tanh, gelu_tanh_backward = _factory.define_functions("gelu_tanh")
silu, silu_backward = _factory.define_functions("silu")
leaky_relu, leaky_relu_backward = _factory.define_leaky_relu()
elu, elu_backward = _factory.define_elu()
selu, selu_backward = _factory.define_functions("selu")
softplus, softplus_backward = _factory.define_functions("softplus")
mish, mish_backward = _factory.define_functions("mish")
