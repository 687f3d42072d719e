"""Splits tables, arrays and records into columns, and reads a column's values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastnn._data.cells import NumberKind, convert_to_seconds
from fastnn._data.tables import (
    ColumnSchema,
    Series,
    convert_series,
    is_missing,
    is_table,
    read_frame,
)
from fastnn._types import FLOAT64, Array

RawColumn: TypeAlias = "Series | Array"

CHUNK_SIZE = 65536  # cells converted to Python objects at a time


class RawTable(NamedTuple):
    schema: ColumnSchema | None
    columns: Sequence[RawColumn]
    row_count: int

    def select_rows(self, rows: Array) -> RawTable:
        return RawTable(self.schema, [column[rows] for column in self.columns], len(rows))


def read_table(x: Any) -> RawTable:
    """Read a data frame, a 2-D or structured array, a list of rows, or a mapping of columns."""
    if isinstance(x, RawTable):
        return x
    if is_table(x):
        frame = read_frame("x", x)
        schema = ColumnSchema.from_names("x", frame.columns)
        return RawTable(schema, list(frame.iter_columns()), len(frame))
    if hasattr(x, "tocsr"):
        raise TypeError("x is a sparse matrix; use x.toarray(), or MLPClassifier or MLPRegressor")
    if isinstance(x, np.ndarray) and x.dtype.names:
        x = {name: x[name] for name in x.dtype.names}
    if isinstance(x, Mapping):
        if any(np.ndim(value) for value in x.values()):
            return _read_mapping(x)
        x = [x]
    if isinstance(x, (list, tuple)) and x and all(isinstance(row, Mapping) for row in x):
        names = dict.fromkeys(name for row in x for name in row)
        return _read_mapping({name: [row.get(name) for row in x] for name in names})
    matrix = _convert_array(x)
    if matrix.ndim != 2:
        raise ValueError(
            f"x must be a table or have shape (rows, columns), got shape {matrix.shape}. Reshape "
            "your data: x[None] is one row, and x[:, None] one column"
        )
    return RawTable(None, list(matrix.T), len(matrix))


def _convert_array(values: Any) -> Array:
    if isinstance(values, np.ndarray) and hasattr(values, "filled"):
        return np.where(np.ma.getmaskarray(values), None, np.ma.getdata(values).astype(object))  # type: ignore[call-overload,no-any-return]
    # NumPy's type inference would turn the numbers and NaNs among strings into text.
    array = np.array(values, object) if isinstance(values, (list, tuple)) else np.asarray(values)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: x has dtype {array.dtype}")
    return array


def _read_mapping(mapping: Mapping[Any, Any]) -> RawTable:
    columns = [_convert_array(column) for column in mapping.values()]
    for name, column in zip(mapping, columns, strict=True):
        if column.ndim != 1 or column.shape != columns[0].shape:
            raise ValueError(
                f"x's column {name!r:.80} must have one value per row, got shape {column.shape}"
            )
    schema = ColumnSchema.from_names("x", mapping)
    return RawTable(schema, columns, len(columns[0]) if columns else 1)


def has_category_dtype(column: RawColumn) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype.kind == "b"
    import narwhals as nw

    return column.dtype in (nw.Categorical, nw.Enum, nw.Boolean)


def read_quantities(column: RawColumn) -> tuple[NumberKind, Array] | None:
    """Return the kind and float64 values of a column with a numeric or temporal dtype."""
    if isinstance(column, np.ndarray):
        values = column
    elif column.dtype.is_numeric():
        values = convert_series("x", column)
    elif column.dtype.is_temporal():
        values = np.asarray(column.to_numpy())
    else:
        return None
    if values.dtype.kind in "mM":
        return "date" if values.dtype.kind == "M" else "duration", convert_to_seconds(values)
    return ("number", values.astype(FLOAT64)) if values.dtype.kind in "biuf" else None


def factorize_column(description: str, column: RawColumn) -> tuple[list[object], Array]:
    """Return the distinct values, and the index of each row's value among them."""
    indices: dict[object, int] = {}
    codes, start = np.empty(len(column), np.int64), 0
    for values in _iterate_chunks(column):
        try:
            distinct = dict.fromkeys(values)
        except TypeError:
            raise TypeError(
                f"{description} holds nested values, but each argument must be a string, a number "
                "or a date"
            ) from None
        # NaN objects differ from each other, so all missing values map to None.
        chunk_indices = {
            value: indices.setdefault(None if is_missing(value) else value, len(indices))
            for value in distinct
        }
        codes[start : start + len(values)] = np.fromiter(map(chunk_indices.get, values), np.int64)
        start += len(values)
    return list(indices), codes


def _iterate_chunks(column: RawColumn) -> Iterator[list[object]]:
    for start in range(0, len(column), CHUNK_SIZE):
        chunk = column[start : start + CHUNK_SIZE]
        if isinstance(chunk, np.ndarray):
            yield list(chunk) if chunk.dtype.kind in "mM" else chunk.tolist()
        else:
            yield chunk.to_list()
