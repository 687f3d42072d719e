"""The native entry points, with fallbacks so that the reference imports without a build."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastnn import _BUILT
from fastnn._types import Array

__all__ = [
    "GRADIENT_ONLY_CODES",
    "LOSS_CODES",
    "REDUCTION_CODES",
    "RULE_CODES",
    "Cache",
    "are_plain_floats",
    "empty",
    "is_plain_csr",
    "is_plain_index_array",
    "is_plain_output",
    "kernels",
    "to_c_order",
]

if TYPE_CHECKING or _BUILT:
    from fastnn._dispatch import kernels
    from fastnn._native.runtime import (
        Activation,
        Cache,
        LossKind,
        Reduction,
        UpdateRule,
        are_plain_floats,
        empty,
        is_plain_csr,
        is_plain_index_array,
        is_plain_output,
    )

    GRADIENT_ONLY_CODES = {
        "saved": int(Activation.SAVED_DERIVATIVE),
        "leaky_relu": int(Activation.LEAKY_RELU_OUTPUT),
    }
    LOSS_CODES = {kind.name.lower(): int(kind) for kind in LossKind}
    REDUCTION_CODES = {reduction.name.lower(): int(reduction) for reduction in Reduction}
    RULE_CODES = {rule.name.lower().removeprefix("rule_"): int(rule) for rule in UpdateRule}

    def to_c_order(array: Array) -> Array:
        """Return a C-contiguous copy of a transposed or strided float array, or else `array`."""
        module = kernels.get(array.dtype)
        return module.reordered(array, False) if module else array

else:
    from numpy import asarray as to_c_order
    from numpy import empty

    from fastnn._ops.copying_cache import CopyingCache as Cache

    kernels = GRADIENT_ONLY_CODES = LOSS_CODES = REDUCTION_CODES = RULE_CODES = {}

    def _reject_fast_path(*arguments: object) -> bool:
        return False

    are_plain_floats = is_plain_index_array = is_plain_output = is_plain_csr = _reject_fast_path
