"""Table input. narwhals reads pandas, polars and pyarrow, and is imported only for a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fastnn._ops.arrays import as_contiguous, as_numeric_array, make_shape_error
from fastnn._types import FLOAT64, Array

if TYPE_CHECKING:
    import narwhals as nw

ColumnName: TypeAlias = str | int
Frame: TypeAlias = "nw.DataFrame[Any]"
Series: TypeAlias = "nw.Series[Any]"

MAX_LISTED_NAMES = 5
MAX_WEIGHT = 1e100  # sums of weights and of weighted squares stay finite


@dataclass(frozen=True)
class ColumnSchema:
    """The column names of a table, in order.

    Names are matched as strings, because polars and pyarrow rename pandas' column 0 to "0".
    """

    names: tuple[ColumnName, ...]

    @classmethod
    def from_names(cls, name: str, columns: Iterable[object]) -> ColumnSchema:
        """Keep integers, and convert other column labels to strings."""
        schema = cls(tuple(int(c) if isinstance(c, (int, np.integer)) else str(c) for c in columns))
        if len(set(schema.keys)) < len(schema.keys):
            duplicates = [key for key, count in Counter(schema.keys).items() if count > 1]
            raise ValueError(f"{name} has duplicate column names: {format_names(duplicates)}")
        return schema

    @classmethod
    def from_json(cls, names: object) -> ColumnSchema:
        if not (isinstance(names, list) and set(map(type, names)) <= {str, int}):
            raise ValueError("column names must be a list of strings or integers")
        return cls(tuple(names))

    def to_json(self) -> list[ColumnName]:
        return list(self.names)

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The names as strings."""
        return tuple(map(str, self.names))

    def find_indices(
        self, name: str, actual: ColumnSchema, *, allow_extra: bool = False
    ) -> list[int] | None:
        """Return the index in `actual` of each of these columns, or None if no column moves."""
        if actual.keys == self.keys:
            return None
        indices = {key: index for index, key in enumerate(actual.keys)}
        missing = [column for column in self.names if str(column) not in indices]
        expected = set(self.keys)
        extra = [] if allow_extra else [c for c in actual.names if str(c) not in expected]
        if missing or extra:
            problems = (("missing", missing), ("unexpected", extra))
            details = ", ".join(f"{kind} {format_names(c)}" for kind, c in problems if c)
            raise ValueError(f"{name}'s columns differ from those seen in fit: {details}")
        return [indices[key] for key in self.keys]

    def check_equal(self, name: str, actual: ColumnSchema) -> None:
        """Raise ValueError unless `actual` has these columns in this order."""
        if self.find_indices(name, actual) is not None:
            raise ValueError(
                f"{name}'s columns are in another order than in fit: expected "
                f"{format_names(self.names)}, got {format_names(actual.names)}"
            )


def format_names(names: Iterable[object]) -> str:
    """Format a list of names for an error message, with a bounded length."""
    names = list(names)
    listed = ", ".join(f"{name!r:.80}" for name in names[:MAX_LISTED_NAMES])
    remaining_count = len(names) - MAX_LISTED_NAMES
    return f"[{listed}]" + (f" and {remaining_count} more" if remaining_count > 0 else "")


def describe_column(schema: ColumnSchema | None, index: int) -> str:
    """Return "column 'age'", or "column 5" without a schema."""
    return f"column {index}" if schema is None else f"column {schema.names[index]!r:.80}"


def is_table(value: object) -> bool:
    return hasattr(type(value), "columns")


def is_out_of_core(value: object) -> bool:
    """Return whether `value` is an h5py, zarr or Dask array, which is read in slices of rows."""
    dtype = getattr(value, "dtype", None) if hasattr(type(value), "chunks") else None
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def read_frame(name: str, table: Any) -> Frame:
    """Wrap a table in an eager narwhals frame."""
    import narwhals as nw

    try:
        frame = nw.from_native(table, pass_through=True)
    except nw.exceptions.DuplicateError:
        ColumnSchema.from_names(name, getattr(table, "column_names", table.columns))
        raise
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    if isinstance(frame, nw.DataFrame):
        return frame
    if hasattr(table, "__arrow_c_stream__"):
        return nw.from_arrow(table, backend="pyarrow")
    raise TypeError(f"{name} must be a pandas, polars or pyarrow table, got {type(table).__name__}")


def read_series(value: Any) -> Series | None:
    """Wrap a column in a narwhals series. Return None for any other value."""
    if not hasattr(type(value), "to_numpy"):
        return None
    import narwhals as nw

    series = nw.from_native(value, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def get_schema(value: object, name: str = "x") -> ColumnSchema | None:
    """Return the schema of a table, or None for any other value."""
    if not is_table(value):
        return None
    return ColumnSchema.from_names(name, read_frame(name, value).columns)


def align_frame(
    name: str, frame: Frame, schema: ColumnSchema | None, *, allow_extra: bool = False
) -> Frame:
    """Return the columns of `frame` in the order of `schema`."""
    if schema is None or tuple(frame.columns) == schema.names:
        return frame
    actual = ColumnSchema.from_names(name, frame.columns)
    indices = schema.find_indices(name, actual, allow_extra=allow_extra)
    return frame if indices is None else frame[:, indices]


def select_columns(name: str, value: Any, schema: ColumnSchema | None) -> Any:
    """Return a table with its columns in the order of `schema`, or any other value unchanged."""
    if schema is None or not is_table(value):
        return value
    return align_frame(name, read_frame(name, value), schema).to_native()


def convert_numeric(name: str, value: Any, schema: ColumnSchema | None = None) -> Array:
    """Convert a table, a series or an array-like to an array of real numbers.

    A table's columns are matched to `schema` by name, and missing values become NaN. A numeric
    array is not copied.
    """
    if type(value) is not np.ndarray:
        if is_table(value):
            return _convert_frame(name, align_frame(name, read_frame(name, value), schema))
        if (series := read_series(value)) is not None:
            return convert_series(name, series)
        if not isinstance(value, (list, tuple)):
            return as_numeric_array(name, value)
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} cannot be converted to an array: {error}") from None
    if value.dtype == object:
        return convert_objects(name, value)
    if value.dtype.kind == "f" and value.itemsize > 8:
        return as_contiguous(value, FLOAT64)
    return as_numeric_array(name, value)


def is_missing(value: object) -> bool:
    """Return whether a scalar is None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def is_number_type(value_type: type) -> bool:
    """Return whether instances are real numbers or booleans. Decimal counts as real."""
    excluded = (complex, np.complexfloating, np.timedelta64)
    return issubclass(value_type, (Number, np.bool_)) and not issubclass(value_type, excluded)


def convert_objects(name: str, objects: Array) -> Array:
    """Convert an object array of numbers, booleans and missing values to float64."""
    other_types = {kind for kind in set(map(type, objects.flat)) if not is_number_type(kind)}
    if other_types:
        objects = objects.copy()
        for index, value in np.ndenumerate(objects):
            if type(value) not in other_types:
                continue
            if np.ndim(value) or not is_missing(value):
                raise TypeError(
                    f"{name} has {value!r:.80} at index {list(index)}: the argument must be real "
                    "numbers, and neither a string nor any other object is a number"
                )
            objects[index] = np.nan
    return objects.astype(FLOAT64)


def convert_series(name: str, series: Series) -> Array:
    """Convert a numeric or boolean column. Refuse other types, whose storage is no quantity."""
    import narwhals as nw

    dtype = series.dtype
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    elif not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown)):
        if series.null_count() == len(series):  # the type of an all-null column is arbitrary
            return np.full(len(series), np.nan)
        raise TypeError(
            f"{name} has type {type(dtype).__name__}, but must hold real numbers or "
            "booleans. Encode it first; TabularClassifier and TabularRegressor encode features"
        )
    return convert_numeric(name, np.asarray(series.to_numpy()))


def _convert_frame(name: str, frame: Frame) -> Array:
    import narwhals as nw

    # Without one dtype in all columns, each library would apply its own promotion rules.
    dtypes = set(frame.schema.values())
    if len(dtypes) == 1 and dtypes <= {nw.Float32(), nw.Float64(), nw.Int64(), nw.UInt8()}:
        matrix = frame.to_numpy()
        if matrix.dtype != object:
            return matrix
    columns = [
        convert_series(f"{name}'s column {series.name!r:.80}", series)
        for series in frame.iter_columns()
    ]
    return np.stack(columns).T if columns else np.empty((len(frame), 0))


def convert_sample_weight(
    value: object, row_count: int, name: str = "sample_weight", *, allow_zero: bool = False
) -> Array | None:
    """Return one float64 repeat count per row, or None. `allow_zero` lets all of them be 0."""
    if value is None:
        return None
    weights = convert_numeric(name, value)
    if weights.shape not in ((row_count,), ()):
        raise make_shape_error(name, weights, (row_count,), "one per row")
    weights = as_contiguous(np.broadcast_to(weights, row_count), FLOAT64)
    if not (is_valid := (weights >= 0) & (weights <= MAX_WEIGHT)).all():
        row = int(is_valid.argmin())
        raise ValueError(f"{name}[{row}] must be in [0, {MAX_WEIGHT}], got {weights[row]}")
    if not (allow_zero or weights.any()):
        raise ValueError(f"{name} must have a positive element, but all weights are zero")
    return weights


def convert_keyed(name: str, value: Any, keys: Array, default: float) -> Array:
    """Return one float64 per element of `keys`.

    A mapping, a pandas Series and a table of (key, value) rows are matched by key, with `default`
    for omitted keys. Any other sequence is matched by position.
    """
    if is_table(value):
        frame = read_frame(name, value)
        if len(frame.columns) != 2:
            raise ValueError(f"{name} must have a key and a value column, got {frame.columns}")
        items = frame.rows()
    elif isinstance(value, Mapping) or hasattr(value, "items"):
        items = list(value.items())
    else:
        values = as_contiguous(convert_numeric(name, value), FLOAT64)
        if values.shape != keys.shape:
            raise make_shape_error(name, values, keys.shape, "one per class")
        return values

    # DataFrame.value_counts() indexes by tuples, even for a single column.
    item_keys = [key[0] if isinstance(key, tuple) and len(key) == 1 else key for key, _ in items]
    if keys.dtype.kind in "mM":
        item_keys = np.array(item_keys, keys.dtype).tolist()
    indices = {key: index for index, key in enumerate(keys.tolist())}
    if unknown := [key for key in item_keys if key not in indices]:
        raise ValueError(f"{name} has keys that are not classes: {format_names(unknown)}")
    if len(set(item_keys)) < len(item_keys):
        raise ValueError(f"{name} has duplicate keys")
    values = np.full(len(keys), default, FLOAT64)
    values[[indices[key] for key in item_keys]] = convert_numeric(name, [v for _, v in items])
    return values
