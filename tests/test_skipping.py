"""The sparse, masked and skinny GEMM methods, through the linear layer."""

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    draw_exact_values,
    draw_normal,
    list_edge_sizes,
    to_float64,
)
from test_guard_pages import copy_to_guard_page
from test_linear import DROPOUT_OPTIONS, assert_exact, create_operands, run_forward_backward

import fastnn
from fastnn import reference
from fastnn._dispatch import kernels
from fastnn._native.runtime import Activation

pytestmark = pytest.mark.usefixtures("isa")

ORDERS = ["CC", "CF", "FC", "FF"]


def sparsify(array, density=0.2):
    array[np.random.default_rng(5).random(array.shape) >= density] = 0
    return array


def create_sparse_operands(draw, shape, dtype, orders="CC", density=0.2):
    x, w, b, dy = create_operands(draw, *shape, dtype, orders)
    return sparsify(x, density), w, b, dy


def compute_masked_dx(x, w, dy):
    """Returns dx with zeros where x <= 0, as the preceding ReLU's backward reads it."""
    dx = np.full(x.shape, np.nan, x.dtype)
    kernels[x.dtype].linear_backward(dy, x, w, None, Activation.IDENTITY, 1.0, dx, None, None, True)
    return np.where(x <= 0, 0, dx)


def assert_exact_with_masked_dx(x, w, b, dy):
    assert_exact(x, w, b, dy)
    assert_same(compute_masked_dx(x, w, dy), np.where(x <= 0, 0, dy @ w.T))


@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("density", [0.0, 0.05, 0.3, 0.6])
def test_mostly_zero_operands(dtype, density, orders):
    x, w, b, dy = create_sparse_operands(draw_exact_values, (131, 300, 261), dtype, orders, density)
    assert_exact_with_masked_dx(x, w, b, dy)
    assert_exact(x, sparsify(w), b, sparsify(dy, density))


@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_every_slice_width(dtype, orders):
    for n_out in [*range(1, 24, 2), *range(24, 160, 7), 192, 257, 288, 577]:
        assert_exact_with_masked_dx(
            *create_sparse_operands(draw_exact_values, (67, 131, n_out), dtype, orders)
        )


@pytest.mark.parametrize("axis", range(3))
def test_task_boundaries_and_large_k(dtype, axis):
    for size in [*list_edge_sizes(64, 256), 512, 513, 1025, 8193]:
        shape = [67, 70, 75]
        shape[axis] = size
        orders = ORDERS[size % 2]
        assert_exact_with_masked_dx(
            *create_sparse_operands(draw_exact_values, shape, dtype, orders)
        )


@pytest.mark.parametrize("shape", [(8200, 510, 40)])
def test_float64_weight_gradient_across_windows(shape):
    x, w, _, dy = create_sparse_operands(draw_exact_values, shape, np.float32, "CF", 0.1)
    _, dw, _ = fastnn.linear_backward(dy, fastnn.linear(x, w)[1], need_dx=False)
    assert_same(dw, x.T @ dy)


def test_structured_zeros_and_dense_blocks(dtype):
    x, w, b, dy = create_operands(draw_exact_values, 260, 520, 140, dtype)
    x = abs(x) + 1
    x[:, :400] = x[::2] = 0
    assert_exact_with_masked_dx(x, w, b, dy)
    x[:] = 0
    x[:40] = 1
    assert_exact_with_masked_dx(x, w, b, dy)


@pytest.mark.parametrize("orders", ORDERS)
def test_skinny_products(dtype, orders):
    for side in (1, 2, 3, 4, 7, 10, 16, 17, 48):
        for other, depth in ((67, 133), (1030, 21), (21, 1100)):
            assert_exact(*create_operands(draw_exact_values, side, depth, other, dtype, orders))
            assert_exact(*create_operands(draw_exact_values, other, depth, side, dtype, orders))


@pytest.mark.parametrize("rows", [3, 4])
def test_few_rows_against_large_weights(dtype, rows):
    assert_exact(*create_operands(draw_exact_values, rows, 771, 1031, dtype))


@pytest.mark.parametrize("bad", [-np.inf, np.nan])
@pytest.mark.parametrize("where", ["x", "w", "dy"])
@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_a_skipped_zero_times_inf_or_nan_is_still_nan(dtype, where, bad, orders):
    x, w, b, dy = create_sparse_operands(draw_exact_values, (150, 260, 140), dtype, orders)
    y, cache = fastnn.linear_relu_dropout(x, w, b, drop_prob=0.75, seed=1)
    row, col = np.argwhere(y > 0)[-1]
    {"x": x, "w": w, "dy": dy}[where][row, col] = bad
    expected = reference.linear_relu_dropout_backward(dy, cache)
    assert not all(np.isfinite(gradient).all() for gradient in expected)
    assert_same(fastnn.linear_relu_dropout_backward(dy, cache), expected)
    expected = run_forward_backward(reference, "linear", x, w, b, dy)
    assert_same(run_forward_backward(fastnn, "linear", x, w, b, dy), expected)
    assert_same(compute_masked_dx(x, w, dy), np.where(x <= 0, 0, expected[1]))


@pytest.mark.parametrize("shape", [(300, 1000, 200), (8000, 30, 70), (3, 5000, 200), (900, 700, 3)])
@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_accuracy(shape, orders):
    """All terms are positive, so the relative error is well defined."""
    x, w, b, dy = map(abs, create_sparse_operands(draw_normal, shape, np.float32, orders))
    expected = run_forward_backward(reference, "linear", *map(to_float64, (x, w, b, dy)))
    for result, expected_array in zip(
        run_forward_backward(fastnn, "linear", x, w, b, dy), expected, strict=True
    ):
        assert_close(result, expected_array, np.float32)
    assert_close(compute_masked_dx(x, w, dy), np.where(x <= 0, 0, expected[1]), np.float32)


@pytest.mark.parametrize("n_out", [2, 24])
def test_a_tall_batch_does_not_drift(n_out):
    x = sparsify(np.full((140_000, 24), 0.1, np.float32))
    dy = np.full((len(x), n_out), 0.7, np.float32)
    _, cache = fastnn.linear(x, np.ones((24, n_out), np.float32))
    dw = fastnn.linear_backward(dy, cache, need_dx=False)[1]
    assert_close(dw, to_float64(x).T @ to_float64(dy), np.float32)


@pytest.mark.parametrize(
    "shape", [(300, 520, 270), (8200, 30, 40), (3, 1500, 700), (3000, 300, 5), (40, 400, 900)]
)
@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_results_are_bitwise_identical_on_any_thread_count(dtype, shape, orders):
    x, w, b, dy = create_sparse_operands(draw_normal, shape, dtype, orders)
    before, results = fastnn.get_num_threads(), []
    try:
        for threads in (1, 2, 3, 7):
            fastnn.set_num_threads(threads)
            arrays = (
                *run_forward_backward(
                    fastnn, "linear_relu_dropout", x, w, b, dy, **DROPOUT_OPTIONS
                ),
                compute_masked_dx(x, w, dy),
            )
            results.append([array.tobytes() for array in arrays])
    finally:
        fastnn.set_num_threads(before)
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("orders", ["CC", "CF"])
def test_no_out_of_bounds_access(dtype, side, orders):
    for shape in [(97, 131, 163), (1, 301, 131), (7, 301, 131), (301, 131, 3)]:
        x, w, b, dy = (
            copy_to_guard_page(a, side)
            for a in create_sparse_operands(draw_exact_values, shape, dtype, orders)
        )
        y, dx, dw, db = (copy_to_guard_page(like, side) for like in (dy, x, w, b))
        _, cache = fastnn.linear(x, w, b, out=y)
        fastnn.linear_backward(dy, cache, out=(dx, dw, db))
        assert_same((y, dx, dw, db), run_forward_backward(reference, "linear", x, w, b, dy))
        kernels[dtype].linear_backward(
            dy, x, w, None, Activation.IDENTITY, 1.0, dx, None, None, True
        )
        assert_same(dx[x > 0], (dy @ w.T)[x > 0])
