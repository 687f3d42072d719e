"""Converts array-likes to the arrays that kernels read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from fastnn._ops.native import to_c_order
from fastnn._types import FLOAT32, FLOAT64, Array, DType, Shape

if TYPE_CHECKING:
    from collections.abc import Iterable


def as_numeric_array(name: str, value: Any) -> Array:
    """Return a base-class array of real numbers, without a copy if possible."""
    if value is None:
        raise TypeError(f"{name} must be an array, got None")
    # Tested by attribute, to leave numpy.ma and scipy.sparse unimported.
    if isinstance(value, np.ndarray) and hasattr(value, "filled"):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use {name}.filled()")
    if hasattr(value, "tocsr"):
        raise TypeError(f"{name} is a sparse matrix; use {name}.toarray()")
    try:
        array = np.asarray(value)
        if array.dtype == object and _has_numeric_columns(value):
            array = value.to_numpy(dtype=np.float64, na_value=np.nan)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be made into an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers of up to 64 bits, got dtype {array.dtype}")
    return array


def _has_numeric_columns(value: Any) -> bool:
    """pandas gives dtype object for nullable columns, and for a mix of bool and numbers."""
    if not hasattr(value, "dtypes"):
        return False
    return all(
        dtype.kind in "biuf" for dtype in (value.dtypes if value.ndim > 1 else [value.dtype])
    )


def get_float_dtype(arrays: Iterable[Array]) -> DType:
    """NumPy's promotion, with float16 raised to float32 and integers alone giving float64."""
    dtype = np.result_type(*(array.dtype for array in arrays))
    return FLOAT32 if dtype.kind == "f" and dtype.itemsize <= 4 else FLOAT64


def as_contiguous(array: Array, dtype: DType) -> Array:
    """C-ordered, aligned and of `dtype`."""
    if not array.flags.c_contiguous:
        array = to_c_order(array)
    array = np.asarray(array, dtype, order="C")
    return array if array.flags.aligned else array.copy()


class HasShape(Protocol):
    @property
    def shape(self) -> Shape: ...


def make_shape_error(
    name: str, array: HasShape, expected: Shape | str, reason: str = ""
) -> ValueError:
    reason = f" ({reason})" if reason else ""
    return ValueError(f"{name} must have shape {expected}{reason}, got {array.shape}")
