"""SciPy sparse matrices as the linear layer's input."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_close, assert_same, draw_exact_values, list_edge_sizes
from test_guard_pages import copy_to_guard_page
from test_linear import DROPOUT_OPTIONS, create_operands, run_forward_backward
from test_skipping import create_sparse_operands

import fastnn
from fastnn import reference
from fastnn._native import runtime


def assert_matches_dense(library, x, w, b, dy):
    for name, options in (("linear", {}), ("linear_relu_dropout", DROPOUT_OPTIONS)):
        expected = run_forward_backward(reference, name, x.toarray(), w, b, dy, **options)
        assert_same(run_forward_backward(library, name, x, w, b, dy, **options), expected)


def test_every_width(library, dtype):
    for n_out in [*list_edge_sizes(2, 4, 8, 16, 32, 64, 128), 243]:
        x, w, b, dy = create_sparse_operands(draw_exact_values, (37, 400, n_out), dtype)
        x[5] = 0
        w, b, dy = (copy_to_guard_page(array, "end") for array in (w, b, dy))
        assert_matches_dense(library, scipy.sparse.csr_array(x), w, b, dy)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_array"])
@pytest.mark.parametrize("shape", [(900, 300, 70), (0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_formats_and_empty_axes(kind, shape):
    x, w, b, dy = create_sparse_operands(draw_exact_values, shape, np.float32, "CF")
    assert_matches_dense(fastnn, getattr(scipy.sparse, kind)(x), w, b, dy)


def test_counts_with_unsorted_and_repeated_indices():
    _, w, b, dy = create_operands(draw_exact_values, 2, 5, 7, np.float64)
    x = scipy.sparse.csr_array(([1, 2, 3, 4], [4, 0, 4, 2], [0, 3, 4]), (2, 5))
    assert_matches_dense(fastnn, x, w, b, dy)
    assert x.indices.tolist() == [4, 0, 4, 2]


def test_out_in_fortran_order_and_overlapping_x():
    x, w, b, dy = create_operands(draw_exact_values, 6, 5, 5, np.float32)
    sparse = scipy.sparse.csr_array(abs(x) + 1)
    dw = np.empty_like(w, order="F")
    fastnn.linear_backward(dy, fastnn.linear(sparse, w, b)[1], out=(None, dw, None))
    assert_same(dw, sparse.T @ dy)
    with pytest.raises(ValueError, match="out overlaps x"):
        fastnn.linear(sparse, w, out=sparse.data.reshape(6, 5))


@pytest.mark.parametrize(("part", "value"), [("indices", -1), ("indices", 3), ("indptr", 9)])
def test_malformed_matrix_is_rejected(part, value):
    x, w = scipy.sparse.csr_array(np.eye(3)), np.ones((3, 2))
    y, cache = fastnn.linear(x, w)
    getattr(x, part)[1] = value
    with pytest.raises(ValueError, match="x is not a valid sparse matrix"):
        fastnn.linear(x, w)
    with pytest.raises(ValueError, match="x is not a valid sparse matrix"):
        fastnn.linear_backward(y, cache)


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("n_out", [1, 20])
@pytest.mark.parametrize(
    ("part", "position", "value"),
    [
        ("indices", 0, 300),
        ("indices", 77_777, -(2**31)),
        ("indices", -1, 2**31 - 1),
        ("indptr", 0, 1),
        ("indptr", 250, 0),
        ("indptr", -1, 150_001),
    ],
)
def test_every_task_validates_its_indices(index_dtype, n_out, part, position, value):
    x, w = scipy.sparse.csr_array(np.ones((500, 300))), np.ones((300, n_out))
    x.indices, x.indptr = x.indices.astype(index_dtype), x.indptr.astype(index_dtype)
    assert_same(fastnn.linear(x, w)[0], np.full((500, n_out), 300.0))
    getattr(x, part)[position] = value
    with pytest.raises(ValueError, match=f"x is not a valid sparse matrix: {part}"):
        fastnn.linear(x, w)


def test_a_long_row_does_not_drift():
    x, w = np.full((1, 10**6), 0.1, np.float32), np.full((10**6, 1), 0.7, np.float32)
    y, _ = fastnn.linear(scipy.sparse.csr_array(x), w)
    assert_close(y, x.astype(float) @ w, np.float32)


def test_a_long_column_does_not_drift():
    x, dy = np.full((10**6, 1), 0.1, np.float32), np.full((10**6, 1), 0.7, np.float32)
    _, cache = fastnn.linear(scipy.sparse.csr_array(x), dy[:1])
    _, dw, _ = fastnn.linear_backward(dy, cache, need_dx=False)
    assert_close(dw, x.astype(float).T @ dy, np.float32)


def test_x_is_never_made_dense():
    x, w = scipy.sparse.csr_array(scipy.sparse.identity(20_000)), np.ones((20_000, 2))
    tracemalloc.start()
    try:
        y, cache = fastnn.linear(x, w)
        _, dw, _ = fastnn.linear_backward(y, cache, need_dx=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(dw, w)
    assert peak < 20e6


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("indices", "indptr", "expected"),
    [
        ([2, 0, 1], [0, 1, 3], True),
        ([3, 0, 1], [0, 1, 3], False),
        ([-1, 0, 1], [0, 1, 3], False),
        ([-(2**31), 0, 1], [0, 1, 3], False),
        ([2, 0, 1], [1, 1, 3], False),
        ([2, 0, 1], [0, 4, 3], False),
        ([2, 0, 1], [0, -1, 3], False),
        ([2, 0, 1], [0, 1, 4], False),
        ([2, 0, 1], [0, 3], False),
        ([2, 0], [0, 1, 3], False),
    ],
)
def test_native_csr_validation(index_dtype, indices, indptr, expected):
    arrays = np.ones(3), np.array(indices, index_dtype), np.array(indptr, index_dtype)
    assert runtime.is_plain_csr(*arrays, 2, 3) is expected
