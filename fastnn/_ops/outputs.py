"""Arrays that a kernel writes: `out=` arguments and running statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.native import empty, is_plain_output
from fastnn._types import Array, DType, Outs, Shape


def prepare_output(
    name: str,
    out: Any,
    shape: Shape,
    dtype: DType,
    inputs: dict[str, Any],
    replaceable: str | None = None,
) -> Array:
    """Return `out`, or a contiguous copy of it that `copy_to_output` writes back.

    `out` may share memory with no input, except that it may be the one named `replaceable`.
    """
    if is_plain_output(out, shape, dtype, inputs, replaceable):
        return out  # type: ignore[no-any-return]
    if not isinstance(out, np.ndarray) or hasattr(out, "filled"):
        raise TypeError(f"{name} must be a NumPy array to write into, got {type(out).__name__}")
    if out.shape != shape:
        raise make_shape_error(name, out, shape)
    if out.dtype != dtype:
        raise TypeError(f"{name} must have the result's dtype, {dtype}, got {out.dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{name} is read-only")
    if _has_internal_overlap(out):
        raise ValueError(f"{name} has elements that share memory, with strides {out.strides}")
    for other, value in inputs.items():
        if value is None or not np.shares_memory(out, value):
            continue
        if other != replaceable or not _is_same_view(out, np.asarray(value)):
            raise ValueError(f"{name} overlaps {other}, which is still needed")
    return np.asarray(out) if out.flags.carray else np.array(out, order="C")


def _has_internal_overlap(array: Array) -> bool:
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent and array.size:
            return True
        extent += stride * (length - 1)
    return False


def _is_same_view(a: Array, b: Array) -> bool:
    return (a.ctypes.data, a.shape, a.strides, a.dtype) == (
        b.ctypes.data,
        b.shape,
        b.strides,
        b.dtype,
    )


def copy_to_output(out: Array | None, result: Array) -> Array:
    if out is None:
        return result
    if out is not result and not out.flags.carray:
        out[...] = result
    return out


def prepare_outputs(
    out: Any,
    shapes: Mapping[str, Shape | None],
    dtype: DType,
    inputs: dict[str, Any],
    replaceable: str | None = None,
) -> list[Any]:
    """`prepare_output` for a tuple of gradients, of which only the first may replace an input.

    A shape of None marks a gradient that is not computed, and a None in `out` one to allocate.
    """
    if not isinstance(out, (tuple, list)) or len(out) != len(shapes):
        names = ", ".join(shapes).replace("out's ", "")
        raise TypeError(f"out must be a tuple ({names}), with None for any to allocate")
    results = list(out)
    for index, name in enumerate(shapes):
        array, shape = out[index], shapes[name]
        if array is None:
            results[index] = None if shape is None else empty(shape, dtype)
        elif shape is None:
            gradient = name.removeprefix("out's ")
            raise ValueError(f"out has an array for {gradient}, which this call does not compute")
        elif not is_plain_output(array, shape, dtype, inputs, replaceable):
            results[index] = prepare_output(name, array, shape, dtype, inputs, replaceable)
        inputs[name] = array
        replaceable = None
    return results


def copy_to_outputs(out: Outs | None, first: Any, second: Any, third: Any) -> tuple[Any, Any, Any]:
    if out is None or (out[0] is first and out[1] is second and out[2] is third):
        return first, second, third
    return (
        copy_to_output(out[0], first),
        copy_to_output(out[1], second),
        copy_to_output(out[2], third),
    )
