"""X and y under scikit-learn's conventions. Plain arrays skip its checks, and are not copied."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.validation import validate_data

from fastnn._data.columns import CHUNK_SIZE, Column, RowStorage, convert_rows
from fastnn._data.tables import (
    ColumnSchema,
    convert_numeric,
    is_out_of_core,
    is_table,
    read_frame,
    select_columns,
)
from fastnn._ops.arrays import as_numeric_array
from fastnn._ops.sparse import is_sparse, validate_sparse
from fastnn._types import FLOAT32, FLOAT64, DType
from fastnn.sklearn._options import InvalidInputError

_PLAIN_TYPES = (np.ndarray, np.memmap)
_ARRAY_OPTIONS = {
    "accept_sparse": "csr",
    "dtype": [FLOAT64, FLOAT32],
    "order": "C",
    "ensure_all_finite": False,
}


def check_features(
    estimator: BaseEstimator, x: Any, schema: ColumnSchema | None, reset: bool = False
) -> RowStorage:
    """Return 2-D rows. Their values are left to the kernels, which find NaN at no cost."""
    if (
        type(x) in _PLAIN_TYPES
        and x.ndim == 2
        and x.size
        and x.dtype.kind in "biuf"
        and x.itemsize <= 8
        and not hasattr(estimator, "feature_names_in_")
    ):
        if reset:
            estimator.n_features_in_ = x.shape[1]
        if x.shape[1] == estimator.n_features_in_:
            return np.asarray(x)
    if is_table(x):
        return _check_table(estimator, x, schema, reset)
    if is_out_of_core(x) and len(x.shape) == 2 and min(x.shape):
        return convert_rows("X", validate_data(estimator, x, reset=reset, skip_check_array=True))
    _refuse_mask("X", x)
    x = validate_sparse("X", x) if is_sparse(x) else x
    return validate_data(estimator, x, reset=reset, **_ARRAY_OPTIONS)


def _check_table(
    estimator: BaseEstimator, table: Any, schema: ColumnSchema | None, reset: bool
) -> RowStorage:
    import narwhals as nw

    frame = read_frame("X", table)
    actual = ColumnSchema.from_names("X", frame.columns)
    if reset or actual != schema:
        validate_data(estimator, table, reset=reset, skip_check_array=True)
        if schema and set(schema.keys) == set(actual.keys):  # it ignores names that are no strings
            schema.check_equal("X", actual)
    try:
        values = convert_numeric("X", table)
    except TypeError as error:
        # scikit-learn would use the codes or ticks of the other types as numbers.
        if any(d.is_temporal() or d in (nw.Categorical, nw.Enum) for d in frame.schema.values()):
            raise InvalidInputError(str(error)) from None
        try:
            return check_array(table, **_ARRAY_OPTIONS)  # it parses text
        except (TypeError, ValueError) as cause:
            raise InvalidInputError(f"{error} ({cause!s:.200})") from None
    if values.size and values.dtype in (FLOAT32, FLOAT64):
        return np.ascontiguousarray(values)
    return check_array(values, **_ARRAY_OPTIONS)


def align_targets(y: Any, schema: ColumnSchema | None) -> Any:
    """Return a table that has the columns of `schema` in their order, or else `y` unchanged."""
    if schema and is_table(y) and set(map(str, read_frame("y", y).columns)) == set(schema.keys):
        return select_columns("y", y, schema)
    return y


def check_targets(name: str, y: Any) -> RowStorage:
    """Return an array or a CSR matrix, with a single column made 1-D."""
    if not (type(y) in _PLAIN_TYPES and y.ndim in (1, 2) and y.size and y.dtype.kind in "biufU"):
        _refuse_mask(name, y)
        y = validate_sparse(name, y) if is_sparse(y) else y
        y = check_array(y, accept_sparse="csr", ensure_2d=False, dtype=None, input_name=name)
        if y.ndim == 0:
            raise ValueError(f"{name} must have an entry per row, got the single value {y}")
    return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y


def _refuse_mask(name: str, values: object) -> None:
    if isinstance(values, np.ma.MaskedArray):
        as_numeric_array(name, values)


def check_finite(estimator: BaseEstimator, x: RowStorage, schema: ColumnSchema | None) -> None:
    """If `x` holds NaN or infinity, raise scikit-learn's error, with the row and the column."""
    if not is_out_of_core(x):
        try:
            assert_all_finite(x, estimator_name=type(estimator).__name__, input_name="X")
        except ValueError as error:
            try:
                Column(x, FLOAT64, None, schema).check_finite("X", x.shape[0])
            except ValueError as location:
                raise ValueError(f"{location}. {error}") from None
            raise


def create_column(x: RowStorage, dtype: DType) -> Column:
    column = Column(x, dtype)
    if column.is_zero_copy or x.shape[0] * column.width > CHUNK_SIZE:
        return column
    return Column(column.read(slice(None)), dtype)  # once, not in every epoch
