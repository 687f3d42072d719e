"""Malformed sparse matrices raise ValueError before SciPy or a kernel indexes with them."""

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, draw_exact_values

import fastnn

DENSE, WEIGHTS = np.maximum(draw_exact_values((8, 6)), 0), draw_exact_values((6, 3))


def make_matrix(sparse_format):
    return scipy.sparse.csr_array(DENSE).asformat(sparse_format)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_valid_matrix(sparse_format):
    assert_same(fastnn.linear(make_matrix(sparse_format), WEIGHTS)[0], DENSE @ WEIGHTS)


@pytest.mark.parametrize("value", [2**30, -1])
@pytest.mark.parametrize("position", [0, 1, -1])
@pytest.mark.parametrize(
    ("sparse_format", "attribute"),
    [(f, a) for f in ("csr", "csc", "bsr") for a in ("indptr", "indices")]
    + [("coo", "row"), ("coo", "col")],
)
def test_index_out_of_bounds(sparse_format, attribute, position, value):
    x = make_matrix(sparse_format)
    getattr(x, attribute)[position] = value
    with pytest.raises(ValueError, match=f"^x is not a valid sparse matrix: {attribute}"):
        fastnn.linear(x, WEIGHTS)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "dia", "lil"])
def test_truncated_data(sparse_format):
    x = make_matrix(sparse_format)
    x.data = x.data[:-1]
    with pytest.raises(ValueError, match=r"^x is not a valid sparse matrix"):
        fastnn.linear(x, WEIGHTS)


def test_indices_may_change_before_backward():
    x, dy = make_matrix("csr"), draw_exact_values((8, 3))
    _, cache = fastnn.linear(x, WEIGHTS)
    x.indices[:] = 0
    assert_same(fastnn.linear_backward(dy, cache)[1], DENSE.T @ dy)
    x.data *= 2
    with pytest.raises(ValueError, match="modified"):
        fastnn.linear_backward(dy, cache)
