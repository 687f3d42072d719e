"""Encodes raw table rows as a network's inputs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastnn._data.cells import parse_quantity
from fastnn._data.encodings import (
    MAX_KNOT,
    CategoryEncoding,
    Encoding,
    NumberEncoding,
    NumberFeature,
    fit_encoding,
    make_cell_error,
)
from fastnn._data.raw_columns import RawColumn, RawTable, read_table
from fastnn._data.tables import ColumnName, ColumnSchema, describe_column, format_names
from fastnn._ops.scalars import validate_choice, validate_float
from fastnn._types import FLOAT32, FLOAT64, Array

_SCALAR_TYPES = frozenset([str, int, float, bool, type(None)])


class EncodedColumn(NamedTuple):
    """A column that the model reads, and where its encoding is written.

    `positions` are columns of the "features" input: one per `NumberFeature` and then the missing
    flag, or one per level of a one-hot encoding. An embedded category has one column of the
    "categories" input, which holds `index_offset` plus the level's index.
    """

    source_index: int
    name: ColumnName
    encoding: Encoding
    positions: tuple[int, ...]
    index_offset: int


class TableEncoder:
    """Maps rows to float32 "features" and, if a column is embedded, to int64 "categories".

    Attributes
    ----------
    schema : ColumnSchema or None
        The fitted table's columns, or None for an array.
    encodings : tuple
        One per source column. None marks a column that is ignored.
    columns : list of EncodedColumn
        The other columns.
    feature_count, continuous_count : int
        The width of "features", and how many of its first columns are continuous numbers.
    category_count, index_count : int
        The width of "categories", and the bound of its values.
    """

    def __init__(self, schema: ColumnSchema | None, encodings: Sequence[Encoding | None]) -> None:
        self.schema, self.encodings = schema, tuple(encodings)
        self.columns: list[EncodedColumn] = []
        self.continuous_count = sum(
            feature.is_continuous
            for encoding in encodings
            if isinstance(encoding, NumberEncoding)
            for feature in encoding.features
        )
        self.category_count = self.index_count = 0
        next_positions = {True: 0, False: self.continuous_count}
        for index, encoding in enumerate(encodings):
            if encoding is None:
                continue
            positions, offset = [], self.index_count
            if isinstance(encoding, NumberEncoding):
                groups = [feature.is_continuous for feature in encoding.features]
                groups += [False] * encoding.has_missing_flag
            elif encoding.is_one_hot:
                groups = [False] * len(encoding.levels)
            else:
                groups, positions = [], [self.category_count]
                self.category_count += 1
                self.index_count += len(encoding.levels) + 1
            for is_continuous in groups:
                positions.append(next_positions[is_continuous])
                next_positions[is_continuous] += 1
            name = schema.names[index] if schema else index
            self.columns.append(EncodedColumn(index, name, encoding, tuple(positions), offset))
        self.feature_count = max(next_positions[False], 1)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self).restore, self.dump()

    @classmethod
    def fit(
        cls,
        x: object,
        categorical_features: Collection[ColumnName] = (),
        weights: Array | None = None,
    ) -> TableEncoder:
        """Choose each column's encoding. `categorical_features` holds names or indices.

        `weights` are positive repeat counts for the quantiles. Categories are counted in rows.
        """
        table = read_table(x)
        categorical = _find_columns(table, categorical_features)
        encodings = [
            fit_encoding(
                f"x's {describe_column(table.schema, index)}", column, weights, index in categorical
            )
            for index, column in enumerate(table.columns)
        ]
        return cls(table.schema, encodings)

    def encode(self, x: object, model_name: str = "the model") -> list[Array]:
        """Encode a table, an array, a list of rows, or one row as a mapping."""
        if type(x) is dict and (inputs := self.encode_row(x)):
            return inputs
        table = read_table(x)
        sources = self._match_columns(table, model_name)
        features = np.zeros((table.row_count, self.feature_count), FLOAT32)
        categories = np.empty((table.row_count, self.category_count), np.int64)
        for column, source in zip(self.columns, sources, strict=True):
            encoding, positions = column.encoding, column.positions
            description = self._describe_column(column)
            if isinstance(encoding, NumberEncoding):
                values = encoding.read_values(description, source)
                for position, feature in zip(positions, encoding.features, strict=False):
                    features[:, position] = feature.map_array(values)
                if encoding.has_missing_flag:
                    features[:, positions[-1]] = np.isnan(values)
                continue
            indices = encoding.read_indices(description, source)
            if encoding.is_one_hot:
                rows = np.flatnonzero(indices < len(positions))
                features[rows, positions[0] + indices[rows]] = 1
            else:
                categories[:, positions[0]] = indices + column.index_offset
        return [features, categories] if self.category_count else [features]

    def encode_row(self, row: Mapping[Any, Any]) -> list[Array] | None:
        """The low-latency path of `encode`. Return None if a key is absent or a value is nested.

        The arithmetic is that of `np.interp`, inlined because a call per column doubles the time.
        """
        numbers, categoricals = self._row_plan
        features, categories = [0.0] * self.feature_count, []
        for name, is_plain, flag_position, maps, column in numbers:
            value = row.get(name, row)
            if not (is_plain and (type(value) is float or type(value) is int)):
                if not _is_scalar(value, row):
                    return None
                value = self._parse_cell(column, value)
            if value != value:
                if flag_position is not None:
                    features[flag_position] = 1.0
                continue
            for position, period, knots, segments in maps:
                reduced = value % period if period else value
                slope, knot, output = segments[bisect_right(knots, reduced)]
                features[position] = slope * (reduced - knot) + output if slope else output
        for name, indices, encoding, one_hot_positions, index_offset in categoricals:
            value = row.get(name, row)
            index = indices.get(value, indices.get(value.lower())) if type(value) is str else None
            if index is None:
                if not _is_scalar(value, row):
                    return None
                index = encoding.find_index(value)
            if one_hot_positions is None:
                categories.append(index_offset + index)
            elif index < len(one_hot_positions):
                features[one_hot_positions[index]] = 1.0
        inputs = [np.array([features], FLOAT32)]
        return [*inputs, np.array([categories], np.int64)] if categories else inputs

    @cached_property
    def _row_plan(self) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
        """What `encode_row` needs per column, as plain tuples, which are the fastest to unpack."""
        numbers: list[tuple[Any, ...]] = []
        categoricals: list[tuple[Any, ...]] = []
        for column in self.columns:
            _, name, encoding, positions, index_offset = column
            if isinstance(encoding, CategoryEncoding):
                one_hot_positions = positions if encoding.is_one_hot else None
                categoricals.append(
                    (name, encoding.indices, encoding, one_hot_positions, index_offset)
                )
                continue
            pairs = zip(positions, encoding.features, strict=False)
            maps = [(position, f.period, f.knots, f.compute_segments()) for position, f in pairs]
            flag_position = positions[-1] if encoding.has_missing_flag else None
            numbers.append((name, encoding.kind == "number", flag_position, maps, column))
        return numbers, categoricals

    def _parse_cell(self, column: EncodedColumn, value: object) -> float:
        encoding = column.encoding
        assert isinstance(encoding, NumberEncoding)
        try:
            return parse_quantity(value, encoding.kind, encoding.day_first)
        except ValueError as error:
            description = self._describe_column(column)
            raise make_cell_error(description, value, encoding.kind, error) from None

    def get_column_types(self) -> dict[ColumnName, str]:
        """Return "number", "date", "duration", "category" or "ignored" by column name or index."""
        names = self.schema.names if self.schema else range(len(self.encodings))
        kinds = (encoding.kind if encoding else "ignored" for encoding in self.encodings)
        return dict(zip(names, kinds, strict=True))

    def _describe_column(self, column: EncodedColumn) -> str:
        return f"x's {describe_column(self.schema, column.source_index)}"

    def _match_columns(self, table: RawTable, model_name: str) -> list[RawColumn]:
        """Match by name if both sides have names, and otherwise by position."""
        if self.schema and table.schema:
            used = ColumnSchema(tuple(column.name for column in self.columns))
            indices = used.find_indices("x", table.schema, allow_extra=True)
            return list(table.columns) if indices is None else [table.columns[i] for i in indices]
        if len(table.columns) != len(self.encodings):
            raise ValueError(
                f"X has {len(table.columns)} features, but {model_name} is expecting "
                f"{len(self.encodings)} features as input"
            )
        columns = table.columns
        numbered = ColumnSchema(tuple(range(len(columns))))
        if table.schema and set(table.schema.keys) == set(numbered.keys):
            order = numbered.find_indices("x", table.schema) or range(len(columns))
            columns = [columns[index] for index in order]
        return [columns[column.source_index] for column in self.columns]

    def dump(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return a JSON description, and the arrays of a model file, of which there are none."""
        names = self.schema.to_json() if self.schema else None
        return {"names": names, "encodings": list(map(_dump_encoding, self.encodings))}, {}

    @classmethod
    def restore(cls, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> TableEncoder:
        """Invert `dump`. Raise ValueError, TypeError or KeyError for a malformed description."""
        names, encodings = description["names"], description["encodings"]
        schema = None if names is None else ColumnSchema.from_json(names)
        if arrays or not isinstance(encodings, list) or len(encodings) != len(names or encodings):
            raise ValueError("the table encoder must have one encoding per column, and no tensors")
        return cls(schema, list(map(_restore_encoding, encodings)))


def _is_scalar(value: Any, absent: object) -> bool:
    return type(value) in _SCALAR_TYPES or not (value is absent or np.ndim(value))


def _find_columns(table: RawTable, selection: Collection[ColumnName]) -> set[int]:
    """Return the indices of columns given by name, by index or by a boolean mask."""
    items, count = (
        [selection] if isinstance(selection, str) else list(selection),
        len(table.columns),
    )
    if len(items) == count and all(isinstance(item, (bool, np.bool_)) for item in items):
        return set(np.flatnonzero(items).tolist())
    indices = {str(index): index for index in range(count)}
    indices |= {key: index for index, key in enumerate(table.schema.keys if table.schema else ())}
    if unknown := [item for item in items if str(item) not in indices]:
        raise ValueError(f"categorical_features has unknown columns: {format_names(unknown)}")
    return {indices[str(item)] for item in items}


def _dump_encoding(encoding: Encoding | None) -> dict[str, Any] | None:
    if isinstance(encoding, NumberEncoding):
        return {**vars(encoding), "features": list(map(list, encoding.features))}
    return {"kind": encoding.kind, "levels": list(encoding.levels)} if encoding else None


def _restore_encoding(description: Mapping[str, Any] | None) -> Encoding | None:
    if description is None:
        return None
    kind = description["kind"]
    validate_choice("a column's kind", kind, ("category", "number", "date", "duration"))
    if kind == "category":
        levels = description["levels"]
        if not (isinstance(levels, list) and set(map(type, levels)) == {str}):
            raise ValueError("a column's levels must be a non-empty list of strings")
        return CategoryEncoding(tuple(levels))
    features = tuple(_restore_feature(*fields) for fields in description["features"])
    day_first = description["day_first"]
    day_first = None if day_first is None else bool(day_first)
    return NumberEncoding(kind, features, bool(description["has_missing_flag"]), day_first)


def _restore_feature(
    period: float, knots: Sequence[float], outputs: Sequence[float], is_continuous: bool
) -> NumberFeature:
    table = np.array([knots, outputs], FLOAT64)
    if not (
        table.ndim == 2
        and table.size
        and abs(table).max() <= MAX_KNOT
        and (np.diff(table[0]) > 0).all()
    ):
        raise ValueError("a column's knots must be finite and increasing, with one output each")
    knots, outputs = table.tolist()
    return NumberFeature(
        validate_float("period", period), tuple(knots), tuple(outputs), bool(is_continuous)
    )
