"""Embedding lookup."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_exact_values, draw_normal, size_strategy
from hypothesis import given
from hypothesis import strategies as st

import fastnn
import fastnn.reference.optim


@given(
    st.lists(st.integers(0, 40), max_size=2),
    st.sampled_from([1, 7, 5000]),
    size_strategy(min_size=0),
)
def test_matches_numpy(library, dtype, shape, row_count, width):
    indices = np.random.default_rng(0).integers(row_count, size=shape)
    table, dy = (
        draw_exact_values((row_count, width), dtype),
        draw_exact_values((*shape, width), dtype, 1),
    )
    y, cache = library.embedding(indices, table)
    assert_same(y, table[indices])
    expected = np.zeros_like(table)
    np.add.at(expected, indices, dy)
    assert_same(library.embedding_backward(dy, cache), expected)
    row_indices, rows = library.embedding_backward(dy, cache, sparse=True)
    assert row_indices.tolist() == list(dict.fromkeys(indices.ravel().tolist()))
    assert_same(rows, expected[row_indices])


def test_numerical_gradient(library):
    indices, table, dy = [[0, 2], [2, 2]], draw_normal((4, 3)), draw_normal((2, 2, 3), seed=1)
    dtable = library.embedding_backward(dy, library.embedding(indices, table)[1])
    fastnn.check_gradient(lambda table: library.embedding(indices, table)[0], table, dtable, dy)


@pytest.mark.parametrize("index", [4, -1, 2**32, -(2**63), 2**63 - 1])
def test_index_out_of_range_is_named(library, index):
    out = np.full((2, 2, 3), 7.0)
    with pytest.raises(IndexError, match=rf"^indices\[1, 0\] = {index} .* 4 rows") as error:
        library.embedding([[0, 1], [index, 3]], draw_normal((4, 3)), out=out)
    assert isinstance(error.value, ValueError)
    assert (out == 7).all()


@pytest.mark.parametrize("index", [0.5, np.nan, 1e30, np.uint64(2**64 - 1)])
def test_index_that_is_not_an_integer_is_named(library, index):
    with pytest.raises(ValueError, match=r"^indices\[0\] = .* is not a 64-bit integer"):
        library.embedding(np.array([index]), draw_normal((4, 3)))


@pytest.mark.parametrize("index_dtype", ["i1", "u2", ">i4", "u8", "f4"])
def test_index_dtype_does_not_promote(library, index_dtype):
    table = draw_normal((4, 3), np.float32)
    assert_same(library.embedding(np.array([3, 0], index_dtype), table)[0], table[[3, 0]])


def test_inputs_may_change_before_backward(library):
    indices, table = np.array([1, 1]), np.zeros((2, 1))
    _, cache = library.embedding(indices, table)
    indices[:], table[:] = 2**40, 1
    assert library.embedding_backward([[1.0], [2.0]], cache).tolist() == [[0], [3]]


def test_long_sums_do_not_drift(library):
    dy = np.full((2_000_000, 1), 0.1, np.float32)
    _, cache = library.embedding(np.zeros(len(dy), int), dy[:1])
    assert_close(library.embedding_backward(dy, cache), [[2e6 * float(dy[0, 0])]], np.float32)


@pytest.mark.parametrize(
    ("row_count", "width"),
    [(4, 10), (100, 3), (13, 32), (12, 55), (500, 7), (9000, 2), (300_000, 11)],
)
def test_many_lookups_of_narrow_rows(library, dtype, row_count, width):
    indices = np.random.default_rng(0).integers(1, row_count, size=20_001)
    table = draw_exact_values((row_count, width), dtype)
    dy = draw_exact_values((len(indices), width), dtype, 1)
    y, cache = library.embedding(indices, table)
    expected = np.zeros_like(table)
    np.add.at(expected, indices, dy)
    assert_same((y, library.embedding_backward(dy, cache)), (table[indices], expected))


def test_sparse_gradient_takes_no_out(library):
    y, cache = library.embedding([0], np.ones((1, 1)))
    with pytest.raises(ValueError, match=r"^out is for a dense gradient"):
        library.embedding_backward(y, cache, sparse=True, out=y.copy())


@pytest.mark.parametrize("module", [fastnn.optim, fastnn.reference.optim])
@pytest.mark.parametrize("name", ["SGD", "RMSProp", "Adam", "AdamW"])
def test_sparse_step_updates_only_the_rows_that_were_looked_up(module, name):
    table, expected = draw_normal((6, 3)), draw_normal((6, 3))
    rows = expected[[4, 1]]
    sparse, dense = (getattr(module, name)([array], lr=0.1, l2=0.1) for array in (table, rows))
    for seed in range(3):
        _, cache = fastnn.embedding([4, 1, 4], table)
        gradient = fastnn.embedding_backward(draw_normal((3, 3), seed=seed), cache, sparse=True)
        sparse.step([gradient])
        dense.step([gradient.rows])
    expected[[4, 1]] = rows
    assert_same(table, expected)


def test_sparse_step_allocates_nothing_of_the_size_of_the_table():
    table = np.zeros((2_000_000, 4), np.float32)
    optimizer = fastnn.optim.Adam([table])
    tracemalloc.start()
    try:
        y, cache = fastnn.embedding([1_999_999, 7], table)
        optimizer.step([fastnn.embedding_backward(y + 1, cache, sparse=True)])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100_000
    assert np.flatnonzero(table[:, 0]).tolist() == [7, 1_999_999]


@pytest.mark.parametrize(
    ("indices", "options", "message"),
    [
        ([1, 1], {}, "indices must be distinct"),
        ([1, 6], {}, r"indices\[1\] = 6 is out of range"),
        ([1], {}, r"must have shape \(1, 3\)"),
        ([1, 2], {"max_norm": 1.0}, "must be dense"),
    ],
)
def test_invalid_sparse_step_writes_nothing(indices, options, message):
    arrays = [np.zeros(2), np.zeros((6, 3))]
    with pytest.raises(ValueError, match=message):
        gradients = [np.ones(2), fastnn.RowGradient(indices, np.ones((2, 3)))]
        fastnn.optim.Adam(arrays, **options).step(gradients)
    assert not any(array.any() for array in arrays)
