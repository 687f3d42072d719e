"""Tables and keyed values as arguments of the functions."""

from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_same, draw_normal

import fastnn

COLUMNS = {"a": [0.5, -1.0, 2.0], "b": [True, False, True]}
MATRIX = np.array([[0.5, 1], [-1, 0], [2, 1]])
TABLES = {
    "pandas": pd.DataFrame,
    "values": lambda columns: pd.DataFrame(columns).values,
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
}
FUNCTIONS = {
    "linear": lambda x: fastnn.linear(x, np.eye(2))[0],
    "gelu": lambda x: fastnn.gelu(x)[0],
    "layer_norm": lambda x: fastnn.layer_norm(x)[0],
    "batch_norm": lambda x: fastnn.batch_norm(x, [1, 2], [0, 0])[0],
    "embedding": lambda x: fastnn.embedding([2, 0], x)[0],
    "cross_entropy": lambda x: fastnn.softmax_cross_entropy(x, [0, 1, 1])[1],
    "targets": lambda x: fastnn.squared_error(np.ones((3, 2)), x)[1],
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("table", TABLES)
def test_float_and_bool_columns(table, function):
    assert_same(FUNCTIONS[function](TABLES[table](COLUMNS)), FUNCTIONS[function](MATRIX))


@pytest.mark.parametrize("table", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("column", [["x", "y", "z"], np.arange(3).astype("datetime64[us]")])
def test_column_that_is_not_numeric_is_named(table, column):
    with pytest.raises(TypeError, match=r"^x's column 'island'"):
        fastnn.relu(TABLES[table]({"a": COLUMNS["a"], "island": column}))


@pytest.mark.parametrize("loss", [fastnn.softmax_cross_entropy, fastnn.hinge_loss])
def test_class_weight_is_matched_by_key(loss):
    scores, labels = draw_normal((5, 3)), pd.Series([2, 2, 2, 0, 0])
    expected = loss(scores, labels, class_weight=[2, 1, 3])
    counts = labels.value_counts(), {2: 3, 0: 2}, pl.Series(labels.tolist()).value_counts()
    for class_weight in counts:
        assert_same(loss(scores, labels, class_weight=class_weight), expected)
    with pytest.raises(ValueError, match=r"^class_weight has keys that are not classes: \['ok'\]"):
        loss(scores, labels, class_weight=pd.Series({"ok": 1.0}))


def test_labels_in_another_order_are_refused():
    x = pd.DataFrame(COLUMNS)
    vector = pd.Series({"b": 1.0, "a": 2.0})
    with pytest.raises(ValueError, match=r"^target has the labels of pred in another order"):
        fastnn.squared_error(x, pl.DataFrame(COLUMNS).select("b", "a"))
    with pytest.raises(ValueError, match=r"^gamma has the labels of x in another order"):
        fastnn.layer_norm(x, vector)
    with pytest.raises(ValueError, match=r"^w has the labels of x in another order"):
        fastnn.linear(x, vector.to_frame())
    assert_same(fastnn.linear(x, vector[["a", "b"]].to_frame())[0], MATRIX @ [[2], [1]])


def test_huffman_counts_are_matched_by_key():
    labels = [3] * 9 + [0] * 4 + [1] * 2
    expected = fastnn.HierarchicalSoftmax(1, counts=[4, 2, 0, 9]).tree.children
    for counts in (
        Counter(labels),
        pd.Series(labels).value_counts(),
        pl.Series(labels).value_counts(),
    ):
        assert_same(fastnn.HierarchicalSoftmax(1, counts=counts).tree.children, expected)
    assert fastnn.HierarchicalSoftmax(1, 6, counts=Counter(labels)).tree.n_classes == 6
