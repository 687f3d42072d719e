"""Builds an activation's forward and backward function, for the kernels or for the reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from fastnn._ops.docstrings import expand_docstring
from fastnn._ops.post_ops import PostOps, PostOpsTable, validate_activation_parameter

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._ops.cache import Cache
    from fastnn._types import Array

ForwardResult: TypeAlias = "tuple[Array, Cache[None] | None]"

FORWARD_DOCSTRING = """
    Apply $description.

    NaN propagates, and an infinite input gives the limit.

    Parameters
    ----------
    x : array_like
        Of any shape.$parameter
    $need_cache
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `x`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape.
    cache : Cache or None
        For `${name}_backward`.

    $raises
"""
BACKWARD_DOCSTRING = """
    Compute the gradient of `$name`.

    Parameters
    ----------
    $backward
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `dy`.

    Returns
    -------
    dx : ndarray
        Of `dy`'s shape.

    $backward_raises
"""
DESCRIPTIONS = {
    "relu": "ReLU: `max(x, 0)`",
    "tanh": "the hyperbolic tangent",
    "logistic": "the logistic function: `1 / (1 + exp(-x))`",
    "gelu": "GELU: `x * (1 + erf(x / sqrt(2))) / 2`",
    "gelu_tanh": "GELU's approximation `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`",
    "silu": "SiLU: `x * logistic(x)`",
    "leaky_relu": "leaky ReLU: `x` if `x > 0`, else `negative_slope * x`",
    "elu": "ELU: `x` if `x > 0`, else `alpha * (exp(x) - 1)`",
    "selu": "SELU: `1.0507 * elu(x, alpha=1.6733)`, with both constants in full precision",
    "softplus": "softplus: `log(1 + exp(x))`",
    "mish": "Mish: `x * tanh(softplus(x))`",
}


class Forward(Protocol):
    def __call__(
        self, x: ArrayLike, *, need_grad: bool = True, out: Array | None = None
    ) -> ForwardResult: ...


class Backward(Protocol):
    def __call__(
        self, dy: ArrayLike, cache: Cache[None] | None, *, out: Array | None = None
    ) -> Array: ...


class ActivationFactory(NamedTuple):
    """`module` is where the functions are published."""

    module: str
    table: PostOpsTable
    run_forward: Callable[[PostOps, ArrayLike, bool, Array | None], ForwardResult]
    run_backward: Callable[[str, ArrayLike, Cache[None] | None, Array | None], Array]

    def define_functions(self, name: str) -> tuple[Forward, Backward]:
        run_forward, defaults = self.run_forward, self.table.defaults

        def forward(
            x: ArrayLike, *, need_grad: bool = True, out: Array | None = None
        ) -> ForwardResult:
            return run_forward(defaults[name], x, need_grad, out)

        return forward, self._define_backward(name, forward)

    def define_leaky_relu(self) -> tuple[Callable[..., ForwardResult], Backward]:
        def forward(
            x: ArrayLike,
            negative_slope: float = 0.01,
            *,
            need_grad: bool = True,
            out: Array | None = None,
        ) -> ForwardResult:
            slope = validate_activation_parameter("negative_slope", negative_slope)
            return self.run_forward(
                self.table.resolve_options("leaky_relu", slope), x, need_grad, out
            )

        parameter = "\nnegative_slope : float, default 0.01\n    The slope below 0."
        return forward, self._define_backward("leaky_relu", forward, parameter)

    def define_elu(self) -> tuple[Callable[..., ForwardResult], Backward]:
        def forward(
            x: ArrayLike, alpha: float = 1.0, *, need_grad: bool = True, out: Array | None = None
        ) -> ForwardResult:
            alpha = validate_activation_parameter("alpha", alpha)
            return self.run_forward(self.table.resolve_options("elu", alpha), x, need_grad, out)

        parameter = "\nalpha : float, default 1\n    The negated limit at -inf."
        return forward, self._define_backward("elu", forward, parameter)

    def _define_backward(
        self, name: str, forward: Callable[..., ForwardResult], parameter: str = ""
    ) -> Backward:
        """Also names and documents `forward`."""
        run_backward = self.run_backward

        def backward(
            dy: ArrayLike, cache: Cache[None] | None, *, out: Array | None = None
        ) -> Array:
            return run_backward(name, dy, cache, out)

        fragments = {"name": name, "description": DESCRIPTIONS[name], "parameter": parameter}
        function: Callable[..., object]
        for function, public_name, template in (
            (forward, name, FORWARD_DOCSTRING),
            (backward, f"{name}_backward", BACKWARD_DOCSTRING),
        ):
            function.__name__ = function.__qualname__ = public_name
            function.__module__ = self.module
            function.__doc__ = expand_docstring(template, **fragments)
        return backward
