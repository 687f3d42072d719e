"""Batch norm's row weights are repeat counts."""

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal, to_float64

from fastnn import reference
from fastnn._dispatch import kernels

pytestmark = pytest.mark.usefixtures("isa")

SHAPES = [(9, 3), (300, 5), (70, 131), (12, 2100), (7, 4, 5), (6, 3, 70)]
EPS = 1e-5


def run_weighted_batch_norm(x, dy, row_weights):
    """Returns y, dx, dgamma, dbeta, the running mean and the running variance, for decay 0."""
    module, channels = kernels[x.dtype], x.shape[1]
    gamma, beta = draw_normal((2, channels), x.dtype, seed=1)
    mean, variance, dgamma, dbeta = np.full((4, channels), 7, x.dtype)
    y, dx, statistics = np.empty_like(x), np.empty_like(x), np.empty((2, channels))
    arguments = x, gamma, beta, mean, variance, statistics, y, True, 0.0, EPS, None
    assert module.batch_norm_forward(*arguments, row_weights=row_weights) == -1
    module.batch_norm_backward(
        dy, x, gamma, statistics, None, True, 0, 1.0, dx, dgamma, dbeta, row_weights=row_weights
    )
    return y, dx, dgamma, dbeta, mean, variance


def multiply_rows(array, factors):
    return (array.T * factors).T.astype(array.dtype, order="C")


@pytest.mark.parametrize("shape", SHAPES)
def test_integer_weights_match_repeated_rows(dtype, shape):
    counts = np.arange(shape[0]) % 4
    x, dy = 3 + draw_normal(shape, dtype, seed=2), draw_normal(shape, dtype, seed=3)
    x[0] = np.nan  # a row of weight 0
    y, dx, dgamma, dbeta, mean, _ = run_weighted_batch_norm(
        x, multiply_rows(dy, counts), counts.astype(float)
    )
    gamma, beta = to_float64(draw_normal((2, shape[1]), dtype, seed=1))
    expected_y, cache = reference.batch_norm(to_float64(x).repeat(counts, 0), gamma, beta, eps=EPS)
    expected = reference.batch_norm_backward(to_float64(dy).repeat(counts, 0), cache)
    expected_dx = np.zeros(shape)
    np.add.at(expected_dx, np.arange(shape[0]).repeat(counts), expected[0])
    assert_close(y.repeat(counts, 0), expected_y, dtype, abs(expected_y).max())
    assert_close(dx, expected_dx, dtype, abs(expected_dx).max())
    assert not dx[counts == 0].any()
    term_count = counts.sum() * x[0, 0].size
    assert_close(dgamma, expected[1], dtype, term_count)
    assert_close(dbeta, expected[2], dtype, term_count)
    assert_close(mean, to_float64(x).repeat(counts, 0).mean((0, *range(2, x.ndim))), dtype)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1e-300, 0.01, 1e300])
def test_equal_weights_of_any_scale_match_no_weights(dtype, shape, scale):
    x, dy = draw_normal((2, *shape), dtype)
    results = run_weighted_batch_norm(x, dy, np.full(shape[0], scale))
    for result, expected in zip(results, run_weighted_batch_norm(x, dy, None), strict=True):
        assert_close(result, expected, dtype, abs(expected).max() + 1)


def test_running_variance_is_unbiased_for_unequal_weights(dtype):
    x, weights = draw_normal((20, 6), dtype), np.random.default_rng(0).random(20)
    *_, variance = run_weighted_batch_norm(x, x, weights)
    assert_close(variance, np.cov(to_float64(x).T, aweights=weights).diagonal(), dtype)


def test_one_weighted_row_leaves_the_running_variance_unchanged(dtype):
    x = draw_normal((3, 5), dtype)
    y, *_, mean, variance = run_weighted_batch_norm(x, 0 * x, np.array([0.0, 2.0, 0.0]))
    assert np.isfinite(y).all()
    assert_same((mean, variance), (x[1], np.full(5, 7, dtype)))


def test_zero_total_weight_leaves_the_running_statistics_unchanged(dtype):
    x = draw_normal((3, 5), dtype)
    y, dx, _, _, mean, variance = run_weighted_batch_norm(x, 0 * x, np.zeros(3))
    assert np.isfinite(y).all() and not dx.any()
    assert_same((mean, variance), [np.full(5, 7, dtype)] * 2)


def test_weighted_mean_far_above_the_standard_deviation(dtype):
    offset = 1e7 if dtype == np.float32 else 1e15
    x = np.array([[-999], [offset], [offset + 1], [offset + 2]], dtype)
    weights = np.array([0.0, 1.0, 2.0, 1.0])
    y, *_ = run_weighted_batch_norm(x, 0 * x, weights)
    gamma, beta = to_float64(draw_normal((2, 1), dtype, seed=1))
    assert_close(y[1:], np.array([[-1], [0], [1]]) / np.sqrt(0.5 + EPS) * gamma + beta, dtype, 2)
