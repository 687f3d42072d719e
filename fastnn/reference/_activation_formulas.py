"""Each activation as a function from (z, parameter) to (value, derivative), in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fastnn._types import Array
from fastnn.reference._common import multiply_nonzero

Formula: TypeAlias = Callable[[Array, float], tuple[Array, Array]]

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_erfc = np.vectorize(math.erfc, otypes=[float])


def compute_logistic(z: Array) -> Array:
    result: Array = np.exp(np.minimum(z, 0)) / (1 + np.exp(-abs(z)))
    return result


def _multiply_by_gate(z: Array, gate: Array, gate_derivative: Array) -> tuple[Array, Array]:
    return multiply_nonzero(gate, z), gate + multiply_nonzero(gate_derivative, z)


def _evaluate_identity(z: Array, _: float) -> tuple[Array, Array]:
    return z, np.ones_like(z)


def _evaluate_relu(z: Array, _: float) -> tuple[Array, Array]:
    return np.maximum(z, 0), np.where(z <= 0, 0.0, 1.0)


def _evaluate_tanh(z: Array, _: float) -> tuple[Array, Array]:
    y = np.tanh(z)
    return y, (1 - y) * (1 + y)


def _evaluate_logistic(z: Array, _: float) -> tuple[Array, Array]:
    y = compute_logistic(z)
    return y, (1 - y) * y


def _evaluate_gelu(z: Array, _: float) -> tuple[Array, Array]:
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return _multiply_by_gate(z, _erfc(-z / math.sqrt(2)) / 2, density)


def _evaluate_gelu_tanh(z: Array, _: float) -> tuple[Array, Array]:
    """(1 + tanh(u / 2)) / 2 is logistic(u), which does not cancel in the negative tail."""
    factor = math.sqrt(8 / math.pi)
    u, u_derivative = factor * z * (1 + 0.044715 * z * z), factor * (1 + 3 * 0.044715 * z * z)
    gate = compute_logistic(u)
    return _multiply_by_gate(z, gate, multiply_nonzero(gate * compute_logistic(-u), u_derivative))


def _evaluate_silu(z: Array, _: float) -> tuple[Array, Array]:
    gate = compute_logistic(z)
    return _multiply_by_gate(z, gate, gate * compute_logistic(-z))


def _evaluate_leaky_relu(z: Array, negative_slope: float) -> tuple[Array, Array]:
    derivative = np.where(z <= 0, negative_slope, 1.0)
    return z * derivative, derivative


def _evaluate_elu(z: Array, alpha: float) -> tuple[Array, Array]:
    return np.where(z > 0, z, alpha * np.expm1(z)), np.where(z > 0, 1.0, alpha * np.exp(z))


def _evaluate_selu(z: Array, _: float) -> tuple[Array, Array]:
    value, derivative = _evaluate_elu(z, SELU_ALPHA)
    return SELU_SCALE * value, SELU_SCALE * derivative


def _evaluate_softplus(z: Array, _: float) -> tuple[Array, Array]:
    return np.logaddexp(z, 0), compute_logistic(z)


def _evaluate_mish(z: Array, _: float) -> tuple[Array, Array]:
    softplus = np.logaddexp(z, 0)
    return _multiply_by_gate(z, np.tanh(softplus), compute_logistic(z) / np.cosh(softplus) ** 2)


# Name: (formula, default parameter).
FORMULAS: dict[str, tuple[Formula, float | None]] = {
    "identity": (_evaluate_identity, None),
    "relu": (_evaluate_relu, None),
    "tanh": (_evaluate_tanh, None),
    "logistic": (_evaluate_logistic, None),
    "gelu": (_evaluate_gelu, None),
    "gelu_tanh": (_evaluate_gelu_tanh, None),
    "silu": (_evaluate_silu, None),
    "leaky_relu": (_evaluate_leaky_relu, 0.01),
    "elu": (_evaluate_elu, 1.0),
    "selu": (_evaluate_selu, None),
    "softplus": (_evaluate_softplus, None),
    "mish": (_evaluate_mish, None),
}
