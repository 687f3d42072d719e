"""Validation of scalar arguments."""

from __future__ import annotations

import operator
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._types import FLOAT32, DType

if TYPE_CHECKING:
    from collections.abc import Collection

FLOAT_MAX = sys.float_info.max
FLOAT32_MAX = float(np.finfo(FLOAT32).max)
FLOAT_MIN = sys.float_info.min
_RANGE_NAMES = {
    (0.0, FLOAT_MAX): "finite and at least 0",
    (FLOAT_MIN, FLOAT_MAX): "finite and above 0",
}


def validate_float(name: str, value: Any, low: float = 0.0, high: float = FLOAT_MAX) -> float:
    if type(value) is float and low <= value <= high:
        return value
    if isinstance(value, bool) or np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        allowed = _RANGE_NAMES.get((low, high), f"between {low:g} and {high:g}")
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return float(value)


def validate_integer(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    if type(value) is not int:
        if not isinstance(value, np.integer):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {value}")
    return value  # type: ignore[no-any-return]


def resolve_dropout(
    drop_prob: Any, seed: Any, training: bool, inverted: bool = True
) -> tuple[float, float, int]:
    """Return the effective drop probability, the factor for kept elements, and the seed."""
    if not (type(drop_prob) is float and 0.0 <= drop_prob <= 1.0):
        drop_prob = validate_float("drop_prob", drop_prob, 0.0, 1.0)
    if not (seed is None or (type(seed) is int and 0 <= seed < 2**64)):
        seed = validate_integer("seed", seed, 0, 2**64 - 1)
    if not training or drop_prob == 0.0:
        return 0.0, 1.0 if inverted else 1.0 - drop_prob, 0
    if seed is None:
        # A generator of our own would repeat its sequence in forked children.
        seed = int.from_bytes(os.urandom(8))
    return drop_prob, 1.0 / (1.0 - drop_prob) if inverted and drop_prob < 1.0 else 1.0, seed


def validate_choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not (isinstance(value, str) and value in allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return str(value)


def is_bf16_requested(precision: object, dtype: DType) -> bool:
    """Whether products may round their operands. The kernels decide where that is faster."""
    if precision is None:
        return False
    if not (isinstance(precision, str) and precision == "bf16"):
        raise ValueError(f"precision must be None or 'bf16', got {precision!r}")
    if dtype != FLOAT32:
        raise ValueError(
            f"precision='bf16' needs float32, but the dtype is {dtype}: "
            "convert the arrays to float32, or leave precision out"
        )
    return True
