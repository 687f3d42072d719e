"""Class labels, and their encoding as class indices."""

from __future__ import annotations

import datetime
import re
from collections.abc import Set
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from fastnn._data.tables import (
    format_names,
    is_missing,
    is_number_type,
    is_table,
    read_frame,
    read_series,
)
from fastnn._types import Array

CHUNK_SIZE = 65536  # labels per step, which bounds the temporaries
MAX_PADDING_FACTOR = 64  # of a fixed-width string array; past it, strings stay Python objects
REGRESSION_ADVICE = "For a numeric target use a regression loss, such as loss='squared_error'"

_NUMERIC_TYPE_NAMES = frozenset(np.dtype(code).name for code in "?bBhHiIqQefd")
_TEMPORAL_TYPE_NAME = re.compile(r"(datetime|timedelta)64\[\d{0,9}[a-zA-Z]{1,2}\]")


def convert_labels(name: str, y: Any) -> Array:
    """Convert a sequence, a series or a single column to a 1-D array, without loss of value."""
    if type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuU":
        return y
    if is_table(y) and (frame := read_frame(name, y)).shape[1] == 1:
        y = frame[:, 0].to_native()
    if (series := read_series(y)) is not None:
        if series.null_count():
            raise _make_missing_error(name, int(series.is_null().to_numpy().argmax()))
        is_wide = series.dtype.is_decimal() or str(series.dtype).endswith("Int128")
        y = series.to_list() if is_wide else series.to_numpy()
    if isinstance(y, np.ndarray) and hasattr(y, "filled"):
        raise TypeError(f"{name} is a masked array, whose mask would be lost")
    # NumPy's type inference would round large integers and turn NaN into a string.
    is_sequence = isinstance(y, (list, tuple, Set))
    labels = np.array(list(y), object) if is_sequence else np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"{name} must hold one label per row, got shape {labels.shape}")
    if labels.dtype.kind in "OT":
        labels = _convert_objects(name, labels.astype(object, copy=False), is_sequence)
    if labels.dtype.kind not in "biufUSOmM":
        raise TypeError(f"{name} must hold numbers, strings or dates, got dtype {labels.dtype}")
    if labels.dtype.kind in "fmM" and labels.size and np.isnan(labels.min()):
        raise _make_missing_error(name, int(np.isnan(labels).argmax()))
    return labels


def _make_missing_error(name: str, row: int) -> ValueError:
    return ValueError(f"{name}[{row}] is missing (NaN or null), which is not a class label")


def _convert_objects(name: str, labels: Array, pack_strings: bool) -> Array:
    types = set(map(type, labels))
    if all(map(is_number_type, types)):
        return _convert_numbers(labels.tolist())
    for text_type in (str, bytes):
        if all(issubclass(kind, text_type) for kind in types):
            return _pack_strings(labels.tolist(), text_type) if pack_strings else labels
    for temporal_types, dtype in (
        ((datetime.date, np.datetime64), "datetime64"),
        ((datetime.timedelta, np.timedelta64), "timedelta64"),
    ):
        if all(issubclass(kind, temporal_types) for kind in types):
            return np.array([None if is_missing(label) else label for label in labels], dtype)
    found = ", ".join(sorted(kind.__name__ for kind in types))
    raise TypeError(f"{name} must be all numbers or all strings, none missing, got {found}")


def _convert_numbers(values: list[Any]) -> Array:
    """Return the first of NumPy's inferred dtype, uint64 and object that holds `values` exactly."""
    labels = np.array(values)
    if labels.dtype.kind in "biu":
        return labels
    floats = labels.astype(np.float64) if labels.dtype == object else labels
    is_exact = float(np.abs(floats).max(initial=0)) < 2**53
    if is_exact or _find_fractions(floats).any():
        return floats
    integers = list(map(int, values))
    fits_uint64 = min(integers) >= 0 and max(integers) < 2**64
    return np.array(integers, np.uint64 if fits_uint64 else object)


def _pack_strings(values: list[Any], text_type: type) -> Array:
    """Return a fixed-width array, unless padding would dominate it or drop a trailing NUL."""
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    if lengths.max(initial=0) <= MAX_PADDING_FACTOR * (lengths.sum() / max(len(values), 1) + 1):
        packed: Array = np.array(values, text_type)
        if np.array_equal(np.char.str_len(packed), lengths):
            return packed
    return np.array(values, object)


def _find_fractions(values: Array) -> Array:
    return np.asarray(np.isinf(values) | (values != np.floor(values)))


def _sort_unique(values: Array) -> Array:
    # np.unique hashes, which is several times slower than sorting for many distinct values.
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def find_classes(name: str, labels: Array, advice: str = REGRESSION_ADVICE) -> Array:
    """Return the sorted distinct values of `labels`, which `convert_labels` returned."""
    if labels.dtype == object:
        return np.array(sorted(set(labels)), object)
    classes, start = labels[:0], 0
    while start < len(labels):
        # A chunk is at least as long as `classes`, so each label is sorted O(1) times on average.
        chunk = labels[start : start + max(CHUNK_SIZE, 4 * len(classes))]
        if chunk.dtype.kind == "f" and (is_fraction := _find_fractions(chunk)).any():
            row = start + int(is_fraction.argmax())
            raise ValueError(
                f"{name}[{row}] = {labels[row]} is not a class label: the target is continuous. "
                f"{advice}"
            )
        classes = _sort_unique(np.concatenate([classes, chunk]))
        start += len(chunk)
    return classes.astype(classes.dtype.newbyteorder("="))


def check_class_count(
    name: str,
    classes: Array,
    row_count: int,
    advice: str = f"{REGRESSION_ADVICE}; if the values are labels, list them in classes=",
) -> None:
    """Refuse whole numbers that are quantities, such as prices.

    Those have many distinct values, and unlike class indices they neither start near 0 nor cover
    their range.
    """
    count = len(classes)
    has_many = count > 1000 or count > max(100, row_count / 20) or count > max(20, row_count / 2)
    if classes.dtype.kind not in "iuf" or not has_many:
        return
    low, high = float(classes[0]), float(classes[-1])
    mean_gap = (high - low) / (count - 1)
    if mean_gap == 1 or (mean_gap <= 20 and -1 <= low <= 8 * mean_gap):
        return
    raise ValueError(
        f"{name} has {count} distinct numbers from {classes[0]} to {classes[-1]} in {row_count} "
        f"rows, which indicates a continuous target. {advice}"
    )


class LabelEncoder:
    """Maps labels to their indices in `classes`, which is sorted and distinct, and back."""

    def __init__(self, classes: Array) -> None:
        self.classes = classes

    def __reduce__(self) -> tuple[type[LabelEncoder], tuple[Array]]:
        return type(self), (self.classes,)

    @cached_property
    def _indices(self) -> dict[object, int]:
        return {label: index for index, label in enumerate(self.classes.tolist())}

    @cached_property
    def _are_indices(self) -> bool:
        classes = self.classes
        return classes.dtype.kind in "iu" and (classes[0], classes[-1]) == (0, len(classes) - 1)

    def has_classes(self, classes: object) -> bool:
        """Return whether `classes` is an array that equals these in dtype, order and values."""
        own = self.classes
        if type(classes) is not np.ndarray or classes.dtype != own.dtype:
            return False
        return classes.shape == own.shape and classes.tobytes() == own.tobytes()

    def encode(self, name: str, labels: Array) -> Array:
        """Return class indices in a small integer dtype, or `labels` if they are the indices."""
        classes, count = self.classes, len(self.classes)
        if self._are_indices and labels.dtype == np.int64 and len(labels):
            unsigned = labels.view(np.uint64)  # a negative label becomes large
            if unsigned[unsigned.argmax()] < count:  # several times faster than max for few rows
                return labels
        kinds = {labels.dtype.kind, classes.dtype.kind}
        if (
            self._are_indices
            and labels.dtype.kind in "iu"
            and 0 <= labels.min(initial=0) <= labels.max(initial=0) < count
        ):
            return labels
        is_castable = kinds <= set("biuf") or (len(kinds) == 1 and "O" not in kinds)
        codes = np.full(len(labels), count, np.min_scalar_type(count))  # `count` means unknown
        for start in range(0, len(labels), CHUNK_SIZE):
            rows = slice(start, start + CHUNK_SIZE)
            if is_castable:
                codes[rows] = self._search_classes(labels[rows])
            elif not kinds & {"m", "M"}:
                codes[rows] = list(map(self._indices.get, labels[rows].tolist(), repeat(count)))
        if codes.max(initial=0) == count:
            row = int(codes.argmax())
            raise ValueError(
                f"{name}[{row}] = {labels.item(row)!r:.80} is not one of the model's {count} "
                f"classes, which start with {format_names(classes[:5].tolist())}; list all of "
                "them in the first fit's classes="
            )
        return codes

    def _search_classes(self, labels: Array) -> Array:
        # NumPy would compare int64 with uint64 or float64 after rounding both to float64.
        with np.errstate(invalid="ignore", over="ignore"):
            cast = labels.astype(self.classes.dtype, copy=False)
            indices = self.classes[:-1].searchsorted(cast)
            is_known = self.classes[indices] == cast
            if cast is not labels:
                is_known &= cast.astype(labels.dtype) == labels
                if labels.dtype.kind in "iuf":
                    is_known &= (cast < 0) == (labels < 0)
        return np.where(is_known, indices, len(self.classes))

    def decode(self, codes: Array) -> Array:
        """Return the labels of an integer array of any shape."""
        labels: Array = self.classes[codes]
        return labels

    def to_json(self) -> dict[str, Any]:
        classes = self.classes
        if isinstance(classes[0], bytes):
            return {"type": "bytes", "values": [label.decode("latin-1") for label in classes]}
        if classes.dtype.kind in "mM":
            return {"type": classes.dtype.name, "values": classes.astype(np.int64).tolist()}
        if classes.dtype.kind == "f" and classes.itemsize > 8:
            return {"type": "object", "values": list(map(int, classes))}
        type_name = "str" if classes.dtype.kind == "U" else classes.dtype.name
        return {"type": type_name, "values": classes.tolist()}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> LabelEncoder:
        """Invert `to_json`, with time and memory in proportion to the description's size."""
        type_name, values = description["type"], description["values"]
        if not (isinstance(type_name, str) and isinstance(values, list) and values):
            raise ValueError("classes must have a type name and a non-empty list of values")
        types = set(map(type, values))
        if type_name == "str" and types == {str}:
            classes = _pack_strings(values, str)
        elif type_name == "bytes" and types == {str}:
            classes = _pack_strings([label.encode("latin-1") for label in values], bytes)
        elif (
            (type_name == "object" and types in ({str}, {int}))
            or (type_name in _NUMERIC_TYPE_NAMES and types <= {bool, int, float})
            or (_TEMPORAL_TYPE_NAME.fullmatch(type_name) and types == {int})
        ):
            classes = np.array(values, type_name)
        else:
            raise ValueError(f"the values of classes do not have the type {type_name!r:.40}")
        if not np.array_equal(classes, find_classes("classes", classes)):
            raise ValueError("classes must be distinct and sorted")
        return cls(classes)
