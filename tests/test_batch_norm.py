from functools import partial

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    call_in_float64,
    check_layer_gradients,
    draw_normal,
    drop_probs,
    list_edge_sizes,
    replace_relu_output,
    seeds,
    size_strategy,
    to_float64,
)
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn import reference

pytestmark = pytest.mark.usefixtures("isa")

shapes = (
    st.tuples(size_strategy(128, 256, min_size=2), size_strategy(128))
    | st.tuples(size_strategy(min_size=2), st.integers(1, 18), size_strategy())
    | st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(2, 9), st.integers(1, 9))
)
settings = st.fixed_dictionaries(
    {
        "training": st.booleans(),
        "decay": st.sampled_from([0.9, 0.0, 0.5, 1.0]),
        "eps": st.sampled_from([1e-5, 0.1]),
    }
)
LAYERS = [("batch_norm", {}), ("batch_norm_relu_dropout", {"drop_prob": 0.3, "seed": 5})]
each_layer = pytest.mark.parametrize(("name", "options"), LAYERS)
each_mode = pytest.mark.parametrize("training", [True, False])


def create_operands(shape, dtype):
    gamma, beta, mean, var = draw_normal((4, shape[1]), dtype, 1)
    running = {"running_mean": mean, "running_var": abs(var) + dtype.type(0.1)}
    return 1 + 2 * draw_normal(shape, dtype, 2), gamma, beta, running


def compute_error_scales(x, beta, dy, cache):
    """The scales of y, dx, dgamma and dbeta: their formulas, with no term cancelling another."""
    axes = (0, *range(2, x.ndim))
    gamma, beta, mean, inverse_std = (
        np.expand_dims(abs(to_float64(array)), axes)
        for array in (cache.inputs[1], beta, *cache.state[0])
    )
    normalized = (abs(x) + mean + abs(x).mean(axes, keepdims=True)) * inverse_std
    dz = abs(dy) * cache.scale
    dgamma, dbeta = (dz * normalized).sum(axes, keepdims=True), dz.sum(axes, keepdims=True)
    dx = gamma * inverse_std * (dz + (dbeta + normalized * dgamma) * dgamma.size / x.size)
    return (gamma * normalized + beta) * cache.scale, dx, dgamma.ravel(), dbeta.ravel()


def assert_matches_reference(name, shape, dtype, **options):
    x, gamma, beta, running = create_operands(shape, dtype)
    dy = draw_normal(shape, dtype, 3)
    expected_running = {key: to_float64(value) for key, value in running.items()}
    old_mean = abs(running["running_mean"])

    y, cache = getattr(fastnn, name)(x, gamma, beta, **running, **options)
    results = y, *getattr(fastnn, f"{name}_backward")(dy, cache)
    forward = partial(getattr(reference, name), **expected_running, **options)
    expected_y, cache = call_in_float64(forward, x, gamma, beta)
    cache = replace_relu_output(cache, y)
    expected = expected_y, *getattr(reference, f"{name}_backward")(to_float64(dy), cache)

    for result, expected_result, scale in zip(
        results, expected, compute_error_scales(x, beta, dy, cache), strict=True
    ):
        assert_close(result, expected_result, dtype, scale)
    mean, var = expected_running.values()
    assert_close(running["running_mean"], mean, dtype, old_mean + abs(x).max())
    assert_close(running["running_var"], var, dtype, var + abs(x).max() ** 2)


@given(shapes, settings)
def test_matches_reference(dtype, shape, options):
    assert_matches_reference("batch_norm", shape, dtype, **options)


@given(shapes, settings, drop_probs, seeds)
def test_fused_matches_reference(dtype, shape, options, drop_prob, seed):
    assert_matches_reference(
        "batch_norm_relu_dropout", shape, dtype, drop_prob=drop_prob, seed=seed, **options
    )


@each_layer
@each_mode
def test_chunk_edges_and_many_tasks(dtype, name, options, training):
    tall = [(rows, 5) for rows in list_edge_sizes(256, 512, 8192)]
    for shape in [*tall, (515, 131), (3, 65537), (33, 5, 1025), (1, 3, 20001), (300, 17, 1)]:
        assert_matches_reference(name, shape, dtype, training=training, **options)


@given(shapes, drop_probs, seeds)
def test_fused_mask_matches_dropout(dtype, shape, drop_prob, seed):
    options = {"drop_prob": drop_prob, "seed": seed}
    ones = np.ones(shape[1], dtype)
    y, _ = fastnn.batch_norm_relu_dropout(draw_normal(shape, dtype), 0 * ones, ones, **options)
    assert_same(y != 0, reference.dropout(np.ones(shape), **options)[0] != 0)


def test_normalizes_by_biased_variance_and_stores_unbiased(dtype):
    mean, var, gamma, beta = np.array([[10], [20], [1], [0]], dtype)
    x = np.array([[1], [5]], dtype)
    y, _ = fastnn.batch_norm(x, gamma, beta, running_mean=mean, running_var=var, eps=12.0)
    assert_close(y, [[-0.5], [0.5]], dtype)
    assert_close(mean, [0.9 * 10 + 0.1 * 3], dtype)
    assert_close(var, [0.9 * 20 + 0.1 * 8], dtype)


def test_running_statistics_do_not_affect_training(dtype):
    *inputs, running = create_operands((9, 21), dtype)
    assert_same(fastnn.batch_norm(*inputs)[0], fastnn.batch_norm(*inputs, **running)[0])


def test_backward_ignores_later_changes_to_running_statistics(dtype):
    x, gamma, beta, running = create_operands((9, 21), dtype)
    _, cache = fastnn.batch_norm(x, gamma, beta, training=False, **running)
    before = fastnn.batch_norm_backward(x, cache)
    fastnn.batch_norm(x, gamma, beta, **running)
    assert_same(fastnn.batch_norm_backward(x, cache), before)


@each_layer
@each_mode
@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4), (2, 3, 0), (4, 0)])
def test_empty_batch_changes_nothing(dtype, name, options, training, shape):
    x, gamma, beta, running = create_operands(shape, dtype)
    y, cache = getattr(fastnn, name)(x, gamma, beta, training=training, **running, **options)
    gradients = getattr(fastnn, f"{name}_backward")(x, cache)
    assert_same((y, *gradients), (x, x, 0 * gamma, 0 * beta))
    assert_same(list(running.values()), list(create_operands(shape, dtype)[3].values()))


@each_layer
@each_mode
@pytest.mark.parametrize("shape", [(6, 5), (3, 2, 2, 3)])
def test_numerical_gradients(name, options, training, shape):
    *inputs, running = create_operands(shape, np.dtype(np.float64))
    forward = partial(getattr(fastnn, name), training=training, **running, **options)
    check_layer_gradients(forward, getattr(fastnn, f"{name}_backward"), inputs)


STRIPED = [(3, 1031), (40, 2101), (256, 2048), (2, 1100, 3)]


@pytest.mark.parametrize("shape", STRIPED)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("training", [True, False])
def test_few_wide_rows_match_the_reference(isa, shape, dtype, training):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, *shape)).astype(dtype)
    x[:, -3] += 1000
    gamma, beta, mean, var = rng.uniform(0.5, 2, (4, shape[1])).astype(dtype)

    def results(library, kind, out=None):
        running = {"running_mean": mean.astype(kind), "running_var": var.astype(kind)}
        arrays = (array.astype(kind) for array in (x, gamma, beta))
        y, cache = library.batch_norm(*arrays, training=training, out=out, **running)
        return y, *library.batch_norm_backward(dy.astype(kind), cache), *running.values()

    actual = results(fastnn, dtype)
    for found, exact in zip(actual, results(fastnn.reference, np.float64), strict=True):
        assert abs(found - exact).max() <= 2000 * np.finfo(dtype).eps * abs(exact).max()
    for found, same in zip(results(fastnn, dtype, np.empty_like(x)), actual, strict=True):
        assert np.array_equal(found, same)


@pytest.mark.parametrize("shape", STRIPED)
def test_invalid_channel_in_one_stripe_writes_no_output(isa, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x[1, [700, 1030]] = np.inf
    gamma, beta, mean, var = np.full((4, shape[1]), 7, np.float32)
    sevens = np.full_like(x, 7)
    for out in (None, sevens):
        with pytest.raises(ValueError, match="inf in row 1, channel 700;"):
            fastnn.batch_norm(x, gamma, beta, running_mean=mean, running_var=var, out=out)
        assert all((array == 7).all() for array in (mean, var, sevens))
