import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    draw_normal,
    drop_probs,
    seeds,
    size_strategy,
    to_float64,
)
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn import reference

pytestmark = pytest.mark.usefixtures("isa")

shapes = st.lists(size_strategy(min_size=0), max_size=2).map(tuple)


def assert_matches_reference(shape, dtype, **options):
    x, dy = draw_normal(shape, dtype, 1), draw_normal(shape, dtype, 2)
    y, cache = fastnn.dropout(x, **options)
    expected, expected_cache = reference.dropout(to_float64(x), **options)
    # The error is relative, so the masks must be the same.
    assert_close(y, expected, dtype, roundings=1)
    expected = reference.dropout_backward(to_float64(dy), expected_cache)
    assert_close(fastnn.dropout_backward(dy, cache), expected, dtype, roundings=1)


@given(shapes, drop_probs | st.floats(0, 1), seeds, st.booleans(), st.booleans())
def test_matches_reference(dtype, shape, drop_prob, seed, training, inverted):
    assert_matches_reference(
        shape, dtype, drop_prob=drop_prob, seed=seed, training=training, inverted=inverted
    )


@pytest.mark.parametrize("shape", [(), (3, 5, 7, 2), (500_009,)])
@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_any_rank_and_many_tasks(dtype, shape, seed):
    assert_matches_reference(shape, dtype, drop_prob=0.3, seed=seed)


@pytest.mark.parametrize(
    ("training", "inverted", "values"),
    [(True, True, [0, 4]), (True, False, [0, 1]), (False, True, [1]), (False, False, [0.25])],
)
def test_scaling(dtype, training, inverted, values):
    x = np.ones(100, dtype)
    y, _ = fastnn.dropout(x, drop_prob=0.75, seed=0, training=training, inverted=inverted)
    assert np.unique(y).tolist() == values


def test_backward_repeats_an_unseeded_mask(dtype):
    x = np.ones(1000, dtype)
    y, cache = fastnn.dropout(x, drop_prob=0.5)
    assert_same(fastnn.dropout_backward(x, cache), y)


@pytest.mark.parametrize("inverted", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_numerical_gradient(training, inverted):
    def forward(x):
        return fastnn.dropout(x, drop_prob=0.4, seed=1, training=training, inverted=inverted)

    x, dy = draw_normal((2, 5, 7))
    dx = fastnn.dropout_backward(dy, forward(x)[1])
    fastnn.check_gradient(lambda x: forward(x)[0], x, dx, dy)
