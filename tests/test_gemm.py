"""Each GEMM method, forced, with leading dimensions, beta, prepacked weights and any cache size."""

import numpy as np
import pytest
from helpers import assert_same, draw_exact_values, draw_normal

import fastnn
from fastnn import reference
from fastnn._dispatch import kernels
from fastnn._native import runtime

pytestmark = pytest.mark.usefixtures("isa")

PADDING = 777
RELU_DROPOUT = (int(runtime.Activation.RELU), 0.0, 0.5, 2.0, 3, None, None)

# Method, (m, k, n), and the orders of A and B that the method accepts.
ALL_ORDERS = ["CC", "CF", "FC", "FF"]
GENERAL_SHAPES = [(5, 3, 2), (47, 70, 101), (333, 130, 37), (29, 600, 403), (19, 2100, 23)]
CASES = [
    *(
        (method, shape, orders)
        for method in ("auto", "tiled", "sparse_a", "transposed_sparse_a")
        for shape in GENERAL_SHAPES
        for orders in ALL_ORDERS
    ),
    *(("small_m", (m, 300, 75), orders) for m in (2, 7, 48) for orders in ("CC", "FC")),
    *(("transposed_small_m", (75, 300, n), orders) for n in (3, 16) for orders in ("FC", "FF")),
    *(("dot", (75, 1100, n), orders) for n in (2, 7, 16) for orders in ("CC", "CF")),
    *(("gemv", (m, 301, 131), "CC") for m in (2, 3, 4)),
]


def embed_in_padding(matrix, order="C"):
    """Returns a view equal to `matrix` with a larger leading dimension, and the whole buffer."""
    buffer = np.full(np.add(matrix.shape, (2, 5)), PADDING, matrix.dtype, order)
    view = buffer[1:-1, 3:-2]
    view[...] = matrix
    return view, buffer


def create_operands(draw, shape, dtype, orders):
    m, k, n = shape
    a, b = draw((m, k), dtype, 1), draw((k, n), dtype, 2)
    a[np.random.default_rng(0).random(a.shape) < 0.6] = 0
    return embed_in_padding(a, orders[0])[0], embed_in_padding(b, orders[1])[0], draw(n, dtype, 3)


def assert_exact_product(a, b, bias, beta, post_ops, method, packed_b=None):
    initial = draw_exact_values((len(a), b.shape[1]), a.dtype, 4)
    expected = a @ b + beta * initial + (0 if bias is None else bias)
    if post_ops:
        expected = reference.dropout(np.maximum(expected, 0), drop_prob=0.5, seed=3)[0]
    c, buffer = embed_in_padding(initial if beta else initial * np.nan)
    kernels[a.dtype].run_gemm(a, b, c, bias, beta, post_ops, method, packed_b)
    assert_same(buffer, embed_in_padding(expected)[1])


@pytest.mark.parametrize(("method", "shape", "orders"), CASES, ids=str)
def test_leading_dimensions_and_beta(dtype, method, shape, orders):
    a, b, bias = create_operands(draw_exact_values, shape, dtype, orders)
    for beta in (0, 1, -0.5):
        assert_exact_product(a, b, None, beta, None, method)
        assert_exact_product(a, b, bias, beta, RELU_DROPOUT, method)


@pytest.mark.parametrize("shape", [*GENERAL_SHAPES, (270, 33, 530)], ids=str)
@pytest.mark.parametrize("orders", ALL_ORDERS)
def test_masked_method_skips_only_dropped_elements(dtype, shape, orders):
    a, b, bias = create_operands(draw_exact_values, shape, dtype, orders)
    assert_exact_product(a, b, bias, 0, RELU_DROPOUT, "masked")
    assert_exact_product(a, b, None, 0, RELU_DROPOUT, "masked")


@pytest.mark.parametrize("activation", [None, "relu", "tanh", "silu"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_skipping_dropped_elements_preserves_every_post_op(dtype, activation, has_residual):
    x, w, dy = (
        draw_exact_values((130, 250), dtype, 1),
        draw_exact_values((250, 140), dtype, 2),
        draw_exact_values((130, 140), dtype),
    )
    options = {"activation": activation, "drop_prob": 0.75, "seed": 5}
    options["residual"] = dy if has_residual else None
    results = []
    for library in (fastnn, reference):
        y, cache = library.linear(x, w / 64, w[0], **options)
        results.append((y, library.linear_backward(dy, cache)[0]))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", GENERAL_SHAPES, ids=str)
@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_prepacked_weights(dtype, shape, orders):
    a, b, bias = create_operands(draw_exact_values, shape, dtype, orders)
    packed_b = np.empty((len(b), b.shape[1] + 64), dtype)
    assert_exact_product(a, b, bias, 1, RELU_DROPOUT, "tiled", packed_b)


@pytest.mark.parametrize("method", ["auto", "tiled", "sparse_a", "transposed_sparse_a", "masked"])
def test_results_are_bitwise_identical_for_any_cache_size(dtype, method):
    a, b, bias = create_operands(draw_normal, (150, 600, 700), dtype, "CF")
    results = []
    try:
        for l1_bytes, l2_bytes in ((0, 0), (1, 1), (32 << 10, 256 << 10), (128 << 10, 16 << 20)):
            kernels[dtype].set_cache_sizes(l1_bytes, l2_bytes)
            c = np.empty((150, 700), dtype)
            kernels[dtype].run_gemm(a, b, c, bias, 0, RELU_DROPOUT, method)
            results.append(c.tobytes())
    finally:
        kernels[dtype].set_cache_sizes(*runtime.cache_sizes)
    assert len(set(results)) == 1


def test_detected_cache_sizes_are_plausible():
    l1_bytes, l2_bytes = runtime.cache_sizes
    assert l1_bytes == 0 or 8 << 10 <= l1_bytes <= 1 << 20
    assert l2_bytes == 0 or 64 << 10 <= l2_bytes <= 1 << 27
