"""Labels are returned as given, and non-labels are refused."""

import datetime
import json
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastnn._data.labels import LabelEncoder, check_class_count, convert_labels, find_classes

LABELS = {
    "bool": [True, False],
    "int8": np.array([1, -1], np.int8),
    "float": np.array([2.0, -3.0], np.float32),
    "past_2**53": [2**53 + 1, 2**53],
    "uint64": [2**63 + 1, 2**63, 1],
    "signed_past_int64": [2**63 + 1, 2**63, -1],
    "past_uint64": [2**70 + 1, 2**70],
    "integer_beside_float": [2**53 + 1, 2**53, 1.0],
    "nullable": pd.Series([2**53 + 1, 2**53], dtype="Int64"),
    "int128": pl.Series([2**70 + 1, 2**70], dtype=pl.Int128),
    "strings": ["b", "é", "a"],
    "trailing_nul": ["a\0", "a"],
    "bytes": np.array([b"\xff", b"a"]),
    "categorical": pd.Series(["b", "a"], dtype="category"),
    "enum": pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"])),
    "dictionary": pa.chunked_array([["b", "a"]]).dictionary_encode(),
    "datetime64": np.array(["2021-01-01", "2020-01-01"], "datetime64[ns]"),
    "timedelta64": np.array([5, 3], "timedelta64[h]"),
    "dates": [datetime.date(2021, 1, 1), datetime.date(2020, 1, 1)],
}


@pytest.mark.parametrize("y", LABELS.values(), ids=LABELS)
def test_labels_round_trip(y):
    labels = convert_labels("y", y)
    encoder = LabelEncoder(find_classes("y", labels))
    restored = LabelEncoder.from_json(json.loads(json.dumps(encoder.to_json())))
    assert restored.classes.dtype == encoder.classes.dtype
    assert len(restored.classes) == len(y)
    expected = y.tolist() if isinstance(y, np.ndarray) else y
    expected = y.to_pylist() if isinstance(y, pa.ChunkedArray) else list(expected)
    assert restored.decode(restored.encode("y", labels)).tolist() == expected


@pytest.mark.parametrize(
    ("classes", "unknown"),
    [
        (np.array([0, 2**53], np.float64), np.array([2**53 + 1])),
        (np.array([0, 2**64 - 1], np.uint64), np.array([-1])),
        (np.array([0, 2**62], np.uint64), np.array([2**62 + 1])),
        (np.array([1, 2], np.uint8), np.array([257])),
        (np.array([1, 2]), np.array([1.5])),
        (np.array([False, True]), np.array([2])),
        (np.array(["a", "b"]), np.array(["ab"])),
        (np.array([1, 2]), np.array(["1"])),
        (np.array([1, 2], "datetime64[ns]"), np.array([1])),
        (np.array([1, 2], "datetime64[s]"), np.array([1001], "datetime64[ms]")),
    ],
)
def test_similar_value_is_not_a_class(classes, unknown):
    with pytest.raises(ValueError, match=r"y\[0\] = .* is not one of the model's 2 classes"):
        LabelEncoder(classes).encode("y", unknown)


def test_equal_values_of_another_dtype_are_classes():
    seconds = LabelEncoder(np.array([1, 2], "datetime64[s]"))
    assert seconds.encode("y", np.array([2000], "datetime64[ms]")) == [1]
    assert LabelEncoder(np.array([3, 2**62 + 1], np.uint64)).encode("y", np.array([2**62 + 1])) == 1


@pytest.mark.parametrize(
    "y",
    [
        [1.0, np.nan],
        ["a", np.nan],
        pd.Series(["a", None]),
        pl.Series([1, None]),
        pl.DataFrame({"y": [True, None]}),
        np.array(["2020-01-01", "NaT"], "datetime64[D]"),
    ],
)
def test_missing_label_is_refused(y):
    with pytest.raises((ValueError, TypeError), match="missing"):
        convert_labels("y", y)


def test_classes_are_found_across_chunks():
    labels = np.random.default_rng(0).integers(0, 200_000, 500_000)
    assert_array_equal(find_classes("y", labels), np.unique(labels))


@pytest.mark.parametrize("row_count", [100, 2000, 50_000])
def test_prices_are_not_labels(row_count):
    prices = (326 + np.random.default_rng(0).lognormal(7.8, 1, row_count)).round()
    with pytest.raises(ValueError, match=r"continuous.*squared_error"):
        check_class_count("y", find_classes("y", prices), row_count)
    with pytest.raises(ValueError, match=r"y\[0\] = .*continuous.*squared_error"):
        find_classes("y", prices + 0.5)


@pytest.mark.parametrize(
    "labels",
    [np.arange(5000), np.arange(0, 30_000, 7), np.arange(1900, 2000), np.arange(5000) % 50 * 999],
)
def test_class_indices_are_labels(labels):
    assert check_class_count("y", find_classes("y", labels), len(labels)) is None


@pytest.mark.parametrize("type_name", ["object", "str", "bytes", "int64", "U100000", "V8"])
@pytest.mark.parametrize("filler", [0, "0"])
def test_small_description_allocates_little(type_name, filler):
    description = {"type": type_name, "values": [filler] * 100_000 + ["x" * 100_000]}
    tracemalloc.start()
    with pytest.raises(ValueError, match="classes"):
        LabelEncoder.from_json(description)
    peak_size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_size < 20e6
