"""Post-ops, which a layer applies to its result z: `y = dropout(activation(z)) + residual`."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from fastnn._ops.activation_table import ACTIVATIONS, ActivationInfo, needs_saved_derivative
from fastnn._ops.arrays import make_shape_error
from fastnn._ops.native import empty
from fastnn._ops.scalars import FLOAT32_MAX, resolve_dropout, validate_float

if TYPE_CHECKING:
    from collections.abc import Mapping

    from fastnn._types import Array, Shape

# (activation code, parameter, drop_prob, scale, seed, residual, derivative)
PostOpsArguments: TypeAlias = "tuple[int, float, float, float, int, Array | None, Array | None]"
NO_POST_OPS: PostOpsArguments = (0, 0.0, 0.0, 1.0, 0, None, None)


class PostOps:
    """An activation and dropout. `arguments` is the kernels' form, without a residual."""

    __slots__ = ("activation", "arguments", "saves_derivative")

    def __init__(self, activation: str, arguments: PostOpsArguments) -> None:
        self.activation = activation
        self.arguments = arguments
        self.saves_derivative = needs_saved_derivative(activation, arguments[2] > 0, False)

    def bind_arrays(self, y: Array, residual: Array | None, need_grad: bool) -> PostOpsArguments:
        """Return `arguments` with the residual, and a derivative array if backward needs one."""
        if residual is None and not (self.saves_derivative and need_grad):
            return self.arguments
        derivative = None
        if need_grad and (
            self.saves_derivative or needs_saved_derivative(self.activation, False, True)
        ):
            derivative = empty(y.shape, y.dtype)
        return *self.arguments[:5], residual, derivative


class PostOpsTable:
    """Validates post-ops against a table of activations: the kernels', or the reference's."""

    def __init__(self, activations: Mapping[str, ActivationInfo]) -> None:
        self.activations = activations
        self.defaults = {
            name: PostOps(name, (code, parameter or 0.0, 0.0, 1.0, 0, None, None))
            for name, (code, parameter) in activations.items()
        }

    def resolve_options(
        self,
        activation: str | None,
        parameter: float | None = None,
        drop_prob: float = 0.0,
        seed: int | None = None,
        training: bool = True,
    ) -> PostOps:
        if activation is None:
            activation = "identity"
        elif not (isinstance(activation, str) and activation in self.activations):
            names = list(self.activations)
            raise ValueError(f"activation must be None or one of {names}, got {activation!r:.80}")
        if parameter is seed is None and type(drop_prob) is float and drop_prob == 0.0:
            return self.defaults[activation]
        code, default_parameter = self.activations[activation]
        if parameter is None:
            parameter = default_parameter or 0.0
        elif default_parameter is None:
            raise ValueError(
                f"activation_parameter must be None for {activation!r}, got {parameter}"
            )
        else:
            parameter = validate_activation_parameter("activation_parameter", parameter)
        drop_prob, scale, seed = resolve_dropout(drop_prob, seed, training)
        return PostOps(activation, (code, parameter, drop_prob, scale, seed, None, None))


NATIVE_POST_OPS = PostOpsTable(ACTIVATIONS)
resolve_post_ops = NATIVE_POST_OPS.resolve_options


def validate_activation_parameter(name: str, value: object) -> float:
    return validate_float(name, value, -FLOAT32_MAX, FLOAT32_MAX)


def check_residual(residual: Array | None, shape: Shape) -> None:
    if residual is not None and residual.shape != shape:
        raise make_shape_error("residual", residual, shape, "that of the output")
