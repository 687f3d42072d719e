"""Helpers that the reference's formulas share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.outputs import copy_to_output

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fastnn._types import Array, Outs

# Like the kernels, the formulas propagate NaN and inf without a warning.
ignore_float_errors = np.errstate(all="ignore")


def write_output(out: Array | None, result: Array, value: Array) -> Array:
    """Round `value` into the validated array `result`, and return `out` if there is one."""
    result[...] = value
    return copy_to_output(out, result)


def write_outputs(
    out: Outs | None, results: Sequence[Array | None], values: Sequence[Array | None]
) -> tuple[Any, ...]:
    """`write_output` for each gradient. A result that is not computed is None."""
    return tuple(
        None if result is None or value is None else write_output(given, result, value)
        for given, result, value in zip(out or [None] * len(results), results, values, strict=True)
    )


def multiply_nonzero(factor: Array, value: Array) -> Array:
    """Their product, which is 0 where `factor` is 0, even for an infinite or NaN `value`."""
    return np.where(factor == 0, 0, factor * value)
