"""The native activation table, by name."""

from __future__ import annotations

from typing import NamedTuple

from fastnn._ops.native import GRADIENT_ONLY_CODES, kernels
from fastnn._ops.scalars import validate_choice
from fastnn._types import FLOAT32


class ActivationInfo(NamedTuple):
    """`default_parameter` is leaky ReLU's slope or ELU's alpha, and None if there is none."""

    code: int
    default_parameter: float | None


ACTIVATIONS: dict[str, ActivationInfo] = {
    name: ActivationInfo(code, parameter)
    for code, (name, parameter) in enumerate(
        kernels[FLOAT32].get_activation_table() if kernels else ()
    )
}
# By `Cache.gradient_kind`.
GRADIENT_CODES = {name: row.code for name, row in ACTIVATIONS.items()} | GRADIENT_ONLY_CODES


def get_activation(name: object) -> ActivationInfo:
    """Return the table row for `name`, or raise ValueError."""
    return ACTIVATIONS[validate_choice("activation", name, ACTIVATIONS)]


def needs_saved_derivative(name: str, has_dropout: bool, has_residual: bool) -> bool:
    """Whether the output of the post-ops does not determine their derivative."""
    if name == "identity":
        return has_dropout
    if name == "relu":
        return has_residual
    return has_dropout or has_residual or name not in ("tanh", "logistic")
