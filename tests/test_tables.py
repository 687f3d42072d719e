"""Tables from pandas, polars and pyarrow convert alike, and are matched by name."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from fresh_python import get_python_output
from numpy.testing import assert_array_equal

from fastnn._data.tables import (
    ColumnSchema,
    convert_keyed,
    convert_numeric,
    describe_column,
    get_schema,
    is_out_of_core,
    select_columns,
)


@pytest.fixture(
    params=[pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch],
    ids=["pandas", "polars", "lazy", "pyarrow", "batch"],
)
def make_table(request):
    return request.param


def test_columns_are_matched_by_name(make_table):
    schema = get_schema(make_table({"a": [1.0], "b": [2.0], "c": [3.0]}))
    permuted = make_table({"c": [3.0], "a": [1.0], "b": [2.0]})
    assert_array_equal(convert_numeric("x", permuted, schema), [[1, 2, 3]])
    assert get_schema(select_columns("x", permuted, schema)) == schema
    assert describe_column(schema, 1) == "column 'b'"
    with pytest.raises(ValueError, match=r"missing \['b', 'c'\], unexpected \['d'\]"):
        convert_numeric("x", make_table({"a": [1.0], "d": [2.0]}), schema)


def test_integer_names_are_names():
    frame = pd.DataFrame([[1.0, 2.0, 3.0]])
    schema = ColumnSchema.from_json(json.loads(json.dumps(get_schema(frame).to_json())))
    assert schema.names == (0, 1, 2)
    assert_array_equal(convert_numeric("x", frame[[2, 1, 0]], schema), [[1, 2, 3]])
    assert_array_equal(convert_numeric("x", pl.from_pandas(frame[[2, 0, 1]]), schema), [[1, 2, 3]])


def test_multi_level_names_are_matched():
    frame = pd.DataFrame([[1, 2.5]], columns=pd.MultiIndex.from_tuples([("a", 0), ("a", 1)]))
    assert_array_equal(convert_numeric("x", frame.iloc[:, ::-1], get_schema(frame)), [[1, 2.5]])


@pytest.mark.parametrize("names", [["a", "a"], [1, "1"]])
def test_duplicate_names_are_refused(names):
    with pytest.raises(ValueError, match="x has duplicate column names"):
        get_schema(pd.DataFrame([[1, 2]], columns=names))


def test_mixed_and_missing_values(make_table):
    columns = {
        "float": [0.5, None],
        "integer": [None, 3],
        "flag": [True, None],
        "decimal": [decimal.Decimal("1.5"), None],
        "empty": [None, None],
    }
    expected = [[0.5, np.nan, 1, 1.5, np.nan], [np.nan, 3, np.nan, np.nan, np.nan]]
    assert_array_equal(convert_numeric("x", make_table(columns)), expected)


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_pandas_columns(backend):
    frame = pd.DataFrame({"a": [1, None], "b": [2, 3]}).convert_dtypes(dtype_backend=backend)
    assert_array_equal(convert_numeric("x", frame), [[1, 2], [np.nan, 3]])


def test_dtype_is_the_same_in_all_libraries(make_table):
    columns = {"a": np.ones(2, np.float32), "b": np.ones(2, bool), "c": np.ones(2, np.int8)}
    assert convert_numeric("x", make_table(columns)).dtype == np.float32


@pytest.mark.parametrize(
    "value",
    ["1.5", datetime.datetime(2020, 1, 1), datetime.date(2020, 1, 1), datetime.timedelta(1), [1]],
)
def test_non_numeric_column_is_refused_by_name(make_table, value):
    with pytest.raises(TypeError, match="x's column 'island'"):
        convert_numeric("x", make_table({"mass": [1.0], "island": [value]}))


def test_integer_categories_are_refused_by_name():
    with pytest.raises(TypeError, match="column 'zip' has type Categorical"):
        convert_numeric("x", pd.DataFrame({"zip": pd.Categorical([10, 20])}))


def test_object_and_extended_precision_arrays():
    values = pd.DataFrame({"a": [0.5, 1.5], "b": [True, False]}).values
    assert_array_equal(convert_numeric("x", values), [[0.5, 1], [1.5, 0]])
    assert convert_numeric("y", np.ones(2, np.longdouble)).dtype == np.float64
    with pytest.raises(TypeError, match=r"'2' at index \[0, 1\]"):
        convert_numeric("x", np.array([[1, "2"]], object))


def test_keyed_arguments_are_matched_by_key():
    classes, labels = np.array(["fraud", "ok"]), ["ok"] * 9 + ["fraud"]
    for counts in (
        {"ok": 9},
        [1, 9],
        pd.Series(labels).value_counts(),
        pd.DataFrame({"y": labels}).value_counts(),
        pl.Series(labels).value_counts(sort=True),
    ):
        assert_array_equal(convert_keyed("class_weight", counts, classes, 1.0), [1, 9])
    assert_array_equal(convert_keyed("w", pd.Series([5, 7], [1, 0]), np.arange(2), 1.0), [7, 5])
    days = np.array(["2020-01-01", "2020-01-02"], "datetime64[ns]")
    assert_array_equal(convert_keyed("w", pd.Series([3], days[1:]), days, 1.0), [1, 3])
    with pytest.raises(ValueError, match=r"not classes: \[0, 1\]"):
        convert_keyed("class_weight", pd.Series([1, 9]), classes, 1.0)


def test_out_of_core_arrays_are_recognized(tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        assert is_out_of_core(file.create_dataset("x", (3, 2), "f4"))
    assert is_out_of_core(zarr.zeros((3, 2)))
    assert not any(map(is_out_of_core, [np.ones(2), pa.chunked_array([[1]]), pl.Series([1])]))


def test_arrays_do_not_import_narwhals():
    code = """
        import sys
        from fastnn._data import labels, tables
        tables.convert_numeric("x", [[1.0]]), labels.convert_labels("y", ["a"])
        print("narwhals" in sys.modules)
    """
    assert get_python_output(code) == "False"
