"""Layer norm and RMS norm."""

from functools import partial

import mpmath
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    check_layer_gradients,
    draw_normal,
    size_strategy,
    to_float64,
)
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn import reference

each_norm = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


def make_parameters(name, width, dtype):
    return list(draw_normal((2, width), dtype, 1))[: 2 if name == "layer_norm" else 1]


def run_both_passes(library, name, x, parameters, dy, **options):
    y, cache = getattr(library, name)(x, *parameters, **options)
    return y, *getattr(library, f"{name}_backward")(dy, cache)


def assert_matches_reference(name, x, parameters, dy):
    actual = run_both_passes(fastnn, name, x, parameters, dy)
    expected = run_both_passes(
        reference, name, to_float64(x), map(to_float64, parameters), to_float64(dy)
    )
    normalized = 1 + abs(getattr(reference, name)(to_float64(x))[0])
    rows = to_float64(x) - (name == "layer_norm") * to_float64(x).mean(-1, keepdims=True)
    inverse_std = 1 / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-5)
    gamma = 1 if parameters[0] is None else abs(parameters[0])
    terms = abs(dy) * gamma * normalized
    dx_scale = inverse_std * (terms + normalized * terms.mean(-1, keepdims=True))
    sums = (abs(dy) * normalized).reshape(-1, x.shape[-1]).sum(0)
    scales = [normalized * gamma + 3, dx_scale, sums, sums]
    for result, expected_value, scale in zip(actual, expected, scales, strict=False):
        if expected_value is None:
            assert result is None
        else:
            assert_close(result, expected_value, x.dtype, scale)


@each_norm
@given(
    st.lists(st.integers(0, 19), max_size=2),
    size_strategy(),
    st.sampled_from([0, 3, 1e4]),
    st.data(),
)
def test_matches_reference(isa, dtype, name, batch_shape, width, offset, data):
    shape = (*batch_shape, width)
    parameters = [
        data.draw(st.sampled_from([p, None])) for p in make_parameters(name, width, dtype)
    ]
    x = draw_normal(shape, dtype) + dtype.type(offset)
    assert_matches_reference(name, x, parameters, draw_normal(shape, dtype, 2))


@each_norm
@pytest.mark.parametrize("shape", [(3, 2049), (301, 531), (5000, 7), (2, 70_001)])
def test_long_rows_and_many_rows(isa, dtype, name, shape):
    parameters = make_parameters(name, shape[1], dtype)
    assert_matches_reference(
        name, draw_normal(shape, dtype) + 2, parameters, draw_normal(shape, dtype, 2)
    )


@each_norm
def test_numerical_gradient(library, name):
    forward = partial(getattr(library, name), eps=0.1)
    inputs = [draw_normal((2, 3, 5)), *make_parameters(name, 5, np.float64)]
    check_layer_gradients(forward, getattr(library, f"{name}_backward"), inputs)


@pytest.mark.parametrize(("dtype", "mean"), [(np.float32, 1e7), (np.float64, 4e15)])
@pytest.mark.parametrize("repeat_count", [1, 1000])
def test_mean_far_above_the_spread(library, dtype, mean, repeat_count):
    deviations = np.tile([0, 1, 1], repeat_count)
    y, _ = library.layer_norm((mean + deviations).astype(dtype))
    assert_close(y, (deviations - 2 / 3) / np.sqrt(2 / 9 + 1e-5), dtype)


@pytest.mark.parametrize("value", [12345.678, -1e30, 0.0])
@pytest.mark.parametrize("eps", [1e-5, 1e-300])
def test_constant_row_gives_beta(library, dtype, value, eps):
    gamma, beta = draw_normal((2, 1001), dtype)
    assert_same(library.layer_norm(np.full(1001, value, dtype), gamma, beta, eps=eps)[0], beta)


@each_norm
def test_squares_outside_the_range_of_the_dtype(library, dtype, name):
    x, dy = draw_normal((2, 2, 37), dtype)
    expected = run_both_passes(reference, name, to_float64(x), [], to_float64(dy), eps=1e-300)
    for exponent in (100, -80) if dtype == np.float32 else (900,):
        actual = run_both_passes(library, name, np.ldexp(x, exponent), [], dy, eps=1e-300)
        assert_close(actual[0], expected[0], dtype, 3)
        assert_close(np.ldexp(actual[1], exponent), expected[1], dtype, 3)


@each_norm
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_non_finite_value_affects_only_its_row(library, dtype, name, value):
    x = draw_normal((3, 9), dtype)
    expected, _ = getattr(library, name)(x)
    x[1, 4], expected[1] = value, np.nan
    assert_same(getattr(library, name)(x)[0], expected)


def test_long_sums_do_not_drift(isa):
    x = np.tile(np.float32([0.1, 0.7]), 2_000_000)
    y, _ = fastnn.rms_norm(x)
    assert_close(
        y[:2], to_float64(x[:2]) / np.sqrt(np.mean(to_float64(x[:2]) ** 2) + 1e-5), np.float32
    )
    _, cache = fastnn.layer_norm(x.reshape(-1, 2), None, x[:2])
    dbeta = fastnn.layer_norm_backward(x.reshape(-1, 2), cache)[2]
    assert_close(dbeta, 2e6 * to_float64(x[:2]), np.float32, roundings=16)


def test_a_row_does_not_depend_on_its_batch(isa, dtype):
    x = draw_normal((19, 21), dtype) + np.resize([0, 1e4], (19, 1)).astype(dtype)
    assert_same(np.stack([fastnn.layer_norm(row)[0] for row in x]), fastnn.layer_norm(x)[0])


@each_norm
def test_no_features(library, name):
    x = np.empty((3, 0))
    assert run_both_passes(library, name, x, make_parameters(name, 0, float), x)[1].shape == (3, 0)


def test_agrees_with_an_exact_value(library):
    y, _ = library.rms_norm([3.0, 4.0], [1.0, -2.0], eps=0.5)
    assert_close(y, [float(n / mpmath.sqrt(13)) for n in (3, -8)], np.float64)
