"""`precision="bf16"`, against a reference that rounds its operands."""

from functools import partial

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    call_in_float64,
    draw_exact_values,
    draw_normal,
    list_edge_sizes,
    replace_relu_output,
    to_float64,
)
from scipy.sparse import csr_array
from test_guard_pages import copy_to_guard_page
from test_linear import DROPOUT_OPTIONS, create_operands, run_forward_backward

import fastnn
from fastnn import reference
from fastnn.reference._linear import round_to_bf16

BF16 = {"precision": "bf16"}
ORDERS = ["CC", "CF", "FC", "FF"]
# With dropout on top of ReLU, backward would skip zeros in float32 instead.
LAYERS = (("linear", {}), ("linear_relu_dropout", {"drop_prob": 0.0}))
SHAPE = (131, 261, 197)  # all three products are large enough to be rounded

requires_bf16 = pytest.mark.skipif(
    not fastnn.info()["bf16"], reason="bf16 is not faster on this CPU"
)


def draw_perturbed_eighths(shape, dtype, seed):
    """They round to eighths, so a product is exact only if its operands were rounded."""
    return (draw_exact_values(shape, seed=seed) * (1 + 2**-10)).astype(dtype)


def assert_exact(draw, shape, orders):
    x, w, _, dy = create_operands(draw, *shape, np.float32, orders)
    b = draw_exact_values(shape[2], np.float32)
    for name, options in LAYERS:
        expected = run_forward_backward(reference, name, x, w, b, dy, **options, **BF16)
        results = run_forward_backward(fastnn, name, x, w, b, dy, **options, **BF16)
        assert_same(results[:3], expected[:3])
        assert_close(results[3], expected[3], np.float32, 2 * abs(dy).sum(axis=0))


def test_reference_rounds_to_nearest_even():
    step = 2.0**-7
    values = np.float32([1 + step / 2, 1 + 3 * step / 2, 1 + 0.51 * step, -1 - 0.49 * step, 1e-39])
    assert round_to_bf16(values).tolist() == [1, 1 + 2 * step, 1 + step, -1, 0]


@requires_bf16
@pytest.mark.parametrize("orders", ORDERS)
def test_every_product_rounds_both_operands(orders):
    assert_exact(draw_perturbed_eighths, SHAPE, orders)


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("axis", range(3))
def test_partial_tiles_blocks_and_large_k(axis, orders):
    for size in [*list_edge_sizes(64, 96), 17, 321, 512, 513, 641, 1024, 1025, 2050]:
        shape = [101, 130, 135]
        shape[axis] = size
        assert_exact(draw_exact_values, shape, orders)


@pytest.mark.parametrize("shape", [(1, 300, 200), (300, 200, 3), (5, 7, 9), (40, 0, 40), SHAPE])
def test_representable_operands_give_float32s_result(isa, shape):
    assert_exact(draw_exact_values, shape, "CF")


@requires_bf16
@pytest.mark.parametrize("activation", [None, "relu", "tanh", "logistic"])
@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_only_the_operands_are_rounded(activation, orders):
    x, w, b, dy = create_operands(draw_normal, *SHAPE, np.float32, orders)
    w /= 16
    y, cache = fastnn.linear(x, w, b, activation=activation, **BF16)
    expected, reference_cache = reference.linear(x, w, b, activation=activation, **BF16)
    reference_cache = replace_relu_output(reference_cache, cache.source, activation)
    results = y, *fastnn.linear_backward(dy, cache)
    expected_arrays = expected, *reference.linear_backward(dy, reference_cache)
    scales = call_in_float64(
        run_forward_backward, reference, "linear", abs(x), abs(w), abs(b), abs(dy)
    )
    for result, expected_array, scale in zip(results, expected_arrays, scales, strict=True):
        assert_close(result, expected_array, np.float32, scale)


@pytest.mark.parametrize("shape", [SHAPE, (3, 500, 400), (2000, 300, 5)])
@pytest.mark.parametrize("density", [0.02, 1.0])
def test_error_is_bounded_whichever_method_runs(isa, shape, density):
    x, w, b, dy = create_operands(draw_normal, *shape, np.float32)
    x[np.random.default_rng(0).random(x.shape) >= density] = 0
    results = run_forward_backward(fastnn, "linear", x, w, b, dy, **BF16)
    expected_arrays = call_in_float64(run_forward_backward, reference, "linear", x, w, b, dy)
    scales = call_in_float64(
        run_forward_backward, reference, "linear", abs(x), abs(w), abs(b), abs(dy)
    )
    for result, expected_array, scale in zip(results, expected_arrays, scales, strict=True):
        assert np.all(abs(result - expected_array) <= 2**-7 * scale)


@pytest.mark.parametrize("shape", [(1, 784, 256), (512, 256, 10), (20, 20, 20)])
def test_skinny_and_small_products_use_float32(shape):
    x, w, b, _ = create_operands(draw_normal, *shape, np.float32)
    assert_same(fastnn.linear(x, w, b, **BF16)[0], fastnn.linear(x, w, b)[0])


def test_info_reports_whether_operands_are_rounded(isa):
    x, w, b, _ = create_operands(draw_normal, *SHAPE, np.float32)
    same = np.array_equal(fastnn.linear(x, w, b, **BF16)[0], fastnn.linear(x, w, b)[0])
    assert fastnn.info()["bf16"] is (not same)


def test_a_sparse_matrix_stays_float32(library):
    x, w, b, dy = create_operands(draw_normal, *SHAPE, np.float32)
    step = partial(run_forward_backward, library, "linear", csr_array(x), w, b, dy)
    assert_same(step(**BF16), step())


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("operand", [0, 1, 3])
def test_nan_and_inf_propagate(operand, orders):
    arrays = create_operands(draw_exact_values, *SHAPE, np.float32, orders)
    low_bit_nan = np.uint32(0x7F800001).view(np.float32)  # truncation would give inf
    for index, value in (((0, 0), np.inf), ((5, 8), low_bit_nan), ((-1, -1), -np.inf)):
        arrays[operand][index] = value
    results = run_forward_backward(fastnn, "linear", *arrays, **BF16)
    assert_same(results, run_forward_backward(reference, "linear", *arrays, **BF16))


@requires_bf16
def test_denormals_count_as_zero():
    x, w = np.full(SHAPE[:2], 1e-39, np.float32), np.full(SHAPE[1:], 1e30, np.float32)
    assert not fastnn.linear(x, w, **BF16)[0].any()
    assert np.float32(1e-39) * np.float32(2) > 0  # the caller's floating-point mode is unchanged


@requires_bf16
def test_a_tall_batch_does_not_drift():
    x, dy = np.full((140_001, 48), 0.1, np.float32), np.full((140_001, 64), 0.7, np.float32)
    _, cache = fastnn.linear(x, np.ones((48, 64), np.float32), **BF16)
    _, dw, _ = fastnn.linear_backward(dy, cache, need_dx=False)
    term = to_float64(round_to_bf16(x[:1, 0])) * round_to_bf16(dy[:1, 0])
    assert_close(dw, np.full(dw.shape, len(x) * term), np.float32)


@pytest.mark.parametrize("shape", [(300, 1100, 700), (4099, 70, 90)])
@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_results_are_bitwise_identical_for_any_thread_count_and_dw_order(shape, orders):
    x, w, b, dy = create_operands(draw_normal, *shape, np.float32, orders)
    step = partial(
        run_forward_backward, fastnn, "linear_relu_dropout", x, w, b, dy, **DROPOUT_OPTIONS, **BF16
    )
    expected, before = step(), fastnn.get_num_threads()
    try:
        for threads in (1, 3, 7):
            fastnn.set_num_threads(threads)
            assert_same(step(), expected)
    finally:
        fastnn.set_num_threads(before)
    _, cache = fastnn.linear_relu_dropout(x, w, b, **DROPOUT_OPTIONS, **BF16)
    for order in "CF":
        dw = np.empty(w.shape, w.dtype, order)
        fastnn.linear_relu_dropout_backward(dy, cache, out=(None, dw, None))
        assert_same(dw, expected[2])


@requires_bf16
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("orders", ORDERS)
def test_packing_has_no_out_of_bounds_access(side, orders):
    for shape in (SHAPE, (129, 145, 143), (144, 160, 177)):
        arrays = create_operands(draw_normal, *shape, np.float32, orders)
        for name, options in LAYERS:
            x, w, b, dy = (copy_to_guard_page(array, side) for array in arrays)
            y, cache = getattr(fastnn, name)(
                x, w, b, out=copy_to_guard_page(dy, side), **options, **BF16
            )
            results = y, *getattr(fastnn, f"{name}_backward")(dy, cache)
            assert_same(results, run_forward_backward(fastnn, name, *arrays, **options, **BF16))


@pytest.mark.parametrize("precision", ["fp16", "BF16", True, 16, np.array(["bf16", "bf16"])])
def test_unknown_precision(library, precision):
    x = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match="precision must be None or 'bf16'"):
        library.linear(x, x, precision=precision)


def test_float64_is_refused_before_anything_is_written(library):
    x, out = np.ones((2, 2), np.float32), np.zeros((2, 2))
    with pytest.raises(ValueError, match="needs float32, but the dtype is float64"):
        library.linear_relu_dropout(x, to_float64(x), out=out, **DROPOUT_OPTIONS, **BF16)
    assert not out.any()
