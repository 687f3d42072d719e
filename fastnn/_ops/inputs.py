"""Converts the array arguments of a function, which may be tables, to one float dtype."""

from __future__ import annotations

from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.arrays import as_contiguous, as_numeric_array, get_float_dtype

if TYPE_CHECKING:
    from collections.abc import Container, Mapping

    from fastnn._types import Array


def convert_input(name: str, value: object) -> Array:
    """Return an array of real numbers, from an array-like, a table, a column or an object array."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray or value.dtype != object:
            return as_numeric_array(name, value)
    elif not (hasattr(type(value), "columns") or hasattr(type(value), "to_numpy")):
        return as_numeric_array(name, value)
    from fastnn._data.tables import convert_numeric

    return convert_numeric(name, value)


def convert_float_inputs(
    optional: Container[str] = (), either_order: Container[str] = (), **values: object
) -> list[Any]:
    """Return C-contiguous arrays of one float dtype, with None for an absent `optional` value.

    The matrices named in `either_order` may stay in Fortran order.
    """
    arrays = {
        name: convert_input(name, value)
        for name, value in values.items()
        if not (value is None and name in optional)
    }
    check_label_order(values)
    dtype = get_float_dtype(arrays.values())
    for name, array in arrays.items():
        is_kept = name in either_order and array.ndim == 2 and array.flags.f_contiguous
        arrays[name] = as_contiguous(array.T, dtype).T if is_kept else as_contiguous(array, dtype)
    return [arrays.get(name) for name in values]


def convert_per_class(name: str, value: object, class_count: int, default: float) -> Array:
    """Convert one number per class.

    A mapping, a pandas Series and a table of (class, value) rows are matched by class index, with
    `default` for an omitted class.
    """
    if not (hasattr(value, "items") or hasattr(type(value), "columns")):
        return convert_input(name, value)
    from fastnn._data.tables import convert_keyed

    return convert_keyed(name, value, np.arange(class_count), default)


def convert_indices(name: str, value: object) -> Array:
    """Return C-contiguous int64 indices. Floats must be whole numbers, as a CSV file gives them."""
    array = convert_input(name, value)
    if not np.can_cast(array.dtype, np.int64):
        with np.errstate(invalid="ignore"):
            is_exact = (array == np.floor(array)) & (abs(array.astype(np.float64)) < 2.0**63)
        if not is_exact.all():
            position = np.unravel_index(is_exact.argmin(), array.shape)
            element = f"{name}[{', '.join(map(str, position))}] = {array[position]}"
            raise ValueError(f"{element} is not a 64-bit integer")
    return as_contiguous(array, np.dtype(np.int64))


def check_label_order(values: Mapping[str, object]) -> None:
    """Raise ValueError if two tables or Series have the same string labels in different orders."""
    labeled = {
        name: value
        for name, value in values.items()
        if hasattr(type(value), "to_numpy") or hasattr(type(value), "columns")
    }
    if len(labeled) < 2:
        return
    axes = [(name, labels) for name, value in labeled.items() for labels in _get_labels(value)]
    for (name, labels), (other_name, other_labels) in combinations(axes, 2):
        if name != other_name and labels != other_labels and sorted(labels) == sorted(other_labels):
            index = next(i for i, label in enumerate(labels) if label != other_labels[i])
            raise ValueError(
                f"{other_name} has the labels of {name} in another order: index {index} is "
                f"{other_labels[index]!r:.80}, not {labels[index]!r:.80}. Reorder it to match"
            )


def _get_labels(value: object) -> list[list[str]]:
    """Return the labels of each axis that has strings for labels."""
    from fastnn._data.tables import get_schema

    axes: list[list[object]] = []
    if schema := get_schema(value):
        axes.append(list(schema.names))
    index = getattr(value, "index", None)
    if getattr(index, "inferred_type", None) in ("string", "categorical"):
        axes.append(list(index))  # type: ignore[arg-type]
    return [list(map(str, axis)) for axis in axes if axis and isinstance(axis[0], str)]
