"""The optimizers' arrays and settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.embedding_validation import RowGradient, check_indices
from fastnn._ops.inputs import convert_indices, convert_input
from fastnn._ops.outputs import prepare_output
from fastnn._ops.scalars import validate_float
from fastnn._types import FLOAT32, FLOAT64, Array

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


def as_tuple(name: str, items: Any, item_kind: str = "arrays") -> tuple[Any, ...]:
    """An array is refused, because its rows would be taken for the items."""
    if hasattr(items, "shape") or hasattr(items, "keys") or not np.iterable(items):
        raise TypeError(f"{name} must be a list of {item_kind}, got {type(items).__name__}")
    return tuple(items)


def check_updatable(name: str, array: object, like: Array | None = None) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array to update, got {type(array).__name__}")
    if array.dtype not in (FLOAT32, FLOAT64):
        raise TypeError(f"{name} must be float32 or float64 to be updated, got {array.dtype}")
    like = array if like is None else like
    # The transpose of a Fortran array is checked without a copy.
    is_transposed = array.flags.fnc and array.shape == like.shape
    shape = like.shape[::-1] if is_transposed else like.shape
    prepare_output(name, array.T if is_transposed else array, shape, like.dtype, {})


def _get_byte_range(array: Array) -> tuple[int, int]:
    start = stop = array.__array_interface__["data"][0]
    for stride, length in zip(array.strides, array.shape, strict=True):
        start += min(stride, 0) * (length - 1)
        stop += max(stride, 0) * (length - 1)
    return start, stop + array.itemsize


def find_overlapping_pairs(arrays: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each pair that overlaps, the lower first."""
    open_ranges: list[tuple[int, int]] = []
    for (start, stop), i in sorted((_get_byte_range(array), i) for i, array in enumerate(arrays)):
        open_ranges = [(end, j) for end, j in open_ranges if end > start]
        for _, j in open_ranges:
            if np.shares_memory(arrays[i], arrays[j]):
                yield min(i, j), max(i, j)
        open_ranges.append((stop, i))


def validate_parameters(given: object) -> tuple[Array, ...]:
    params = as_tuple("params", given)
    if not params:
        raise ValueError("params is empty")
    for i, param in enumerate(params):
        check_updatable(f"params[{i}]", param)
    for i, j in find_overlapping_pairs(params):
        raise ValueError(f"params[{j}] overlaps params[{i}], and would be updated twice")
    return params


def validate_regularised(given: object, params: Sequence[Array]) -> tuple[bool, ...]:
    if given is None:
        return tuple(param.ndim >= 2 for param in params)
    flags = tuple(given) if np.iterable(given) else (given,) * len(params)
    if not all(isinstance(flag, (bool, np.bool_)) for flag in flags):
        raise TypeError(f"regularised must be a bool, or one per array, got {given!r:.80}")
    check_count("regularised", flags, params)
    return tuple(map(bool, flags))


def check_count(name: str, items: Sequence[object], params: Sequence[Array]) -> None:
    if len(items) != len(params):
        raise ValueError(
            f"{name} must have {len(params)} items, one per array of params, got {len(items)}"
        )


def validate_gradients(
    grads: Sequence[object], params: Sequence[Array]
) -> dict[int, Array | RowGradient]:
    """Return the gradients that are not None, by index. One that overlaps a parameter is copied."""
    check_count("grads", grads, params)
    arrays: dict[int, Array] = {}
    row_indices: dict[int, Array] = {}
    for i, grad in enumerate(grads):
        shape = params[i].shape
        if isinstance(grad, RowGradient):
            row_indices[i] = _validate_row_indices(f"grads[{i}].indices", grad.indices, params[i])
            grad, shape = grad.rows, (len(row_indices[i]), *shape[1:])
        elif grad is None:
            continue
        arrays[i] = convert_input(f"grads[{i}]", grad)
        if arrays[i].shape != shape:
            raise make_shape_error(f"grads[{i}]", arrays[i], shape, f"that of params[{i}]")
    indices, count = list(arrays), len(params)
    for i, j in list(find_overlapping_pairs([*params, *arrays.values()])):
        if i < count <= j:
            arrays[indices[j - count]] = arrays[indices[j - count]].copy()
    return {i: RowGradient(row_indices[i], a) if i in row_indices else a for i, a in arrays.items()}


def _validate_row_indices(name: str, given: object, param: Array) -> Array:
    indices = convert_indices(name, given)
    if indices.ndim != 1 or param.ndim == 0:
        raise make_shape_error(name, indices, "(count,)", "for a parameter with rows")
    check_indices(indices, len(param), name)
    ordered = np.sort(indices)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        raise ValueError(f"{name} must be distinct, but holds {repeated[0]} more than once")
    return indices


def validate_decay_rate(name: str, value: object) -> float:
    rate = validate_float(name, value, 0.0, 1.0)
    if rate == 1.0:
        raise ValueError(f"{name} must be below 1, got {value}")
    return rate


def validate_betas(betas: object) -> tuple[float, float]:
    pair = tuple(betas) if np.iterable(betas) else ()
    if len(pair) != 2:
        raise TypeError(f"betas must be a pair of numbers, got {betas!r}")
    return validate_decay_rate("betas[0]", pair[0]), validate_decay_rate("betas[1]", pair[1])
