from functools import partial

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    call_in_float64,
    check_layer_gradients,
    draw_exact_values,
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

orders = st.sampled_from("CF")
extents = size_strategy(6, 12, 96, 128, 256)
DROPOUT_OPTIONS = {"drop_prob": 0.5, "seed": 3}


def create_operands(draw, rows, n_in, n_out, dtype, orders="CC"):
    x = np.asarray(draw((rows, n_in), dtype, 1), order=orders[0])
    w = np.asarray(draw((n_in, n_out), dtype, 2), order=orders[1])
    return x, w, draw(n_out, dtype, 3), draw((rows, n_out), dtype, 4)


def run_forward_backward(library, name, x, w, b, dy, **options):
    y, cache = getattr(library, name)(x, w, b, **options)
    return y, *getattr(library, f"{name}_backward")(dy, cache)


def assert_exact(x, w, b, dy):
    """Multiples of 1/8 give exact sums, so a missing or repeated term is detected for any k."""
    for name, options in (("linear", {}), ("linear_relu_dropout", DROPOUT_OPTIONS)):
        expected = call_in_float64(run_forward_backward, reference, name, x, w, b, dy, **options)
        results = run_forward_backward(fastnn, name, x, w, b, dy, **options)
        assert_same(results, [array.astype(x.dtype) for array in expected])


@given(extents, extents, extents, orders, orders, st.booleans())
def test_linear_matches_reference(dtype, rows, n_in, n_out, x_order, w_order, bias):
    x, w, b, dy = create_operands(draw_normal, rows, n_in, n_out, dtype, (x_order, w_order))
    results = run_forward_backward(fastnn, "linear", x, w, b if bias else None, dy)
    expected = call_in_float64(
        run_forward_backward, reference, "linear", x, w, b if bias else None, dy
    )
    scales = call_in_float64(
        run_forward_backward, reference, "linear", abs(x), abs(w), abs(b), abs(dy)
    )
    for i in range(4 if bias else 3):
        assert_close(results[i], expected[i], dtype, scales[i])
    assert (results[3] is not None) == bias


@given(extents, extents, extents, orders, orders, drop_probs, seeds, st.booleans())
def test_fused_matches_reference(
    dtype, rows, n_in, n_out, x_order, w_order, drop_prob, seed, training
):
    x, w, b, dy = create_operands(draw_normal, rows, n_in, n_out, dtype, (x_order, w_order))
    options = {"drop_prob": drop_prob, "seed": seed, "training": training}
    results = run_forward_backward(fastnn, "linear_relu_dropout", x, w, b, dy, **options)
    y, cache = call_in_float64(reference.linear_relu_dropout, x, w, b, **options)
    cache = replace_relu_output(cache, results[0])
    expected = y, *reference.linear_relu_dropout_backward(to_float64(dy), cache)
    scales = call_in_float64(
        run_forward_backward, reference, "linear", abs(x), abs(w), abs(b), abs(dy)
    )
    for result, expected_array, scale in zip(results, expected, scales, strict=True):
        assert_close(result, expected_array, dtype, scale * cache.scale)


@pytest.mark.parametrize("activation", ["identity", "relu", "tanh", "logistic"])
class TestActivations:
    @pytest.mark.parametrize("shape", [(1, 300, 70), (37, 45, 3), (70, 130, 150), (5, 2100, 9)])
    @pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
    def test_match_reference(self, dtype, activation, shape, orders):
        x, w, b, dy = create_operands(draw_exact_values, *shape, dtype, orders)
        w /= 16
        results = run_forward_backward(fastnn, "linear", x, w, b, dy, activation=activation)
        expected = call_in_float64(
            run_forward_backward, reference, "linear", x, w, b, dy, activation=activation
        )
        scales = call_in_float64(
            run_forward_backward, reference, "linear", abs(x), abs(w), abs(b), abs(dy)
        )
        for result, expected_array, scale in zip(
            results, expected, (None, *scales[1:]), strict=True
        ):
            assert_close(result, expected_array, dtype, scale)

    def test_numerical_gradients(self, activation):
        forward = partial(fastnn.linear, activation=activation)
        inputs = create_operands(draw_normal, 7, 5, 9, np.float64)[:3]
        check_layer_gradients(forward, fastnn.linear_backward, inputs)


@pytest.mark.parametrize("activation", ["swish", "", 1, ["relu"]])
def test_unknown_activation(activation):
    for library in (fastnn, reference):
        with pytest.raises(ValueError, match="activation must be None or one of"):
            library.linear([[1.0]], [[1.0]], activation=activation)


def test_every_tile_height_and_width(dtype):
    for rows in range(1, 14):
        for n_out in list_edge_sizes(2, 4, 8, 16, 24, 32, 48, 64):
            assert_exact(*create_operands(draw_exact_values, rows, 5, n_out, dtype))


@pytest.mark.parametrize("depth", [1, 7, 64, 65])
@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_tile_sequences_with_small_k(dtype, depth, orders):
    for rows in (13, 21, 96, 111, 203):
        for n_out in (1, 3, 8, 17, 40, 64, 128, 211):
            assert_exact(*create_operands(draw_exact_values, rows, depth, n_out, dtype, orders))


@pytest.mark.parametrize("shape", [(226, 782, 3), (1100, 90, 1), (301, 4100, 5), (41, 17000, 2)])
def test_bias_and_dropout_on_a_transposed_result(dtype, shape):
    assert_exact(*create_operands(draw_exact_values, *shape, dtype, "FC"))


@pytest.mark.parametrize("shape", [(5003, 18, 53), (17001, 70, 250), (1100, 3, 1030)])
def test_tall_backward(dtype, shape):
    assert_exact(*create_operands(draw_exact_values, *shape, dtype))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("axis", range(3))
def test_block_edges_along_each_axis(dtype, axis, orders):
    for size in [*list_edge_sizes(256, 504, 512, 1024, 1536, 16384), 3073]:
        shape = [7, 9, 19]
        shape[axis] = size
        assert_exact(*create_operands(draw_exact_values, *shape, dtype, orders))


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize(
    "shape", [(128, 2048, 128), (129, 2049, 129), (1543, 261, 523), (3, 131073, 5), (131073, 3, 5)]
)
def test_many_blocks_and_large_k(dtype, shape, orders):
    assert_exact(*create_operands(draw_exact_values, *shape, dtype, orders))


@pytest.mark.parametrize(("rows", "n_out"), [(505, 3), (3, 1025)])
def test_float64_sums_across_result_windows(rows, n_out):
    x, w, b, _ = create_operands(draw_exact_values, rows, 16385, n_out, np.float32)
    expected = reference.linear_relu_dropout(x, w, b, **DROPOUT_OPTIONS)[0]
    assert_same(fastnn.linear_relu_dropout(x, w, b, **DROPOUT_OPTIONS)[0], expected)


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (0, 0, 0)])
def test_empty_axes(dtype, shape):
    assert_exact(*create_operands(draw_exact_values, *shape, dtype))


@given(extents, extents, drop_probs, seeds)
def test_fused_mask_equals_the_dropout_mask(dtype, rows, n_out, drop_prob, seed):
    options = {"drop_prob": drop_prob, "seed": seed}
    x, w = np.ones((rows, 1), dtype), np.ones((1, n_out), dtype)
    y, _ = fastnn.linear_relu_dropout(x, w, **options)
    assert_same(y != 0, reference.dropout(x @ w, **options)[0] != 0)


@pytest.mark.parametrize(
    ("name", "options"), [("linear", {}), ("linear_relu_dropout", DROPOUT_OPTIONS)]
)
class TestBothLayers:
    def test_need_dx_leaves_the_other_gradients(self, dtype, name, options):
        x, w, b, dy = create_operands(draw_exact_values, 33, 21, 70, dtype)
        _, cache = getattr(fastnn, name)(x, w, b, **options)
        backward = partial(getattr(fastnn, f"{name}_backward"), dy, cache)
        assert_same(backward(need_dx=False), (None, *backward()[1:]))

    @pytest.mark.parametrize("w_order", "CF")
    @pytest.mark.parametrize("out_order", "CF")
    def test_dw_is_in_the_order_of_out_or_else_of_w(self, dtype, name, options, w_order, out_order):
        x, w, b, dy = create_operands(draw_exact_values, 133, 121, 170, dtype, ("C", w_order))
        _, cache = getattr(fastnn, name)(x, w, b, **options)
        backward = partial(getattr(fastnn, f"{name}_backward"), dy, cache)
        dw, out = backward()[1], np.empty(w.shape, dtype, out_order)
        assert dw.strides == backward(out=(None, None, None))[1].strides == w.strides
        assert backward(out=(None, out, None))[1] is out
        assert_same(out, dw)

    def test_numerical_gradients(self, name, options):
        forward = partial(getattr(fastnn, name), **options)
        inputs = create_operands(draw_normal, 7, 5, 9, np.float64)[:3]
        check_layer_gradients(forward, getattr(fastnn, f"{name}_backward"), inputs)
