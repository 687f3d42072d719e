"""Activations on their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn._ops.activation_functions import ActivationFactory, ForwardResult
from fastnn._ops.cache import Cache, check_cache
from fastnn._ops.elementwise import prepare_activation_backward, prepare_elementwise
from fastnn.reference._common import ignore_float_errors, write_output
from fastnn.reference._post_ops import REFERENCE_POST_OPS, apply_derivative, apply_post_ops

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._ops.post_ops import PostOps
    from fastnn._types import Array


@ignore_float_errors
def _run_forward(
    post_ops: PostOps, x: ArrayLike, need_grad: bool, out: Array | None
) -> ForwardResult:
    x, y = prepare_elementwise("x", x, out)
    name, arguments = post_ops.activation, post_ops.bind_arrays(y, None, need_grad)
    result = write_output(out, y, apply_post_ops(name, arguments, x))
    return result, Cache(name, (), None, y, name, arguments) if need_grad else None


@ignore_float_errors
def _run_backward(name: str, dy: ArrayLike, cache: Cache[None] | None, out: Array | None) -> Array:
    cache = check_cache(cache, name)
    dy, source, dx = prepare_activation_backward(dy, cache, out)
    return write_output(out, dx, apply_derivative(cache, dy.astype(float), source))


_factory = ActivationFactory(__name__, REFERENCE_POST_OPS, _run_forward, _run_backward)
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
