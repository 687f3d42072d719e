"""Sizes at which kernels treat memory differently, and rows too narrow to fill a vector."""

import numpy as np
import pytest
from workloads import Arrays, find_mismatches, run_batch_norm, serialize_results

import fastnn


def are_all_equal(actual, expected):
    return all(np.array_equal(a, b) for a, b in zip(actual, expected, strict=True))


def create_misaligned_output(like):
    """An output that is not aligned to a cache line, which rules out streaming stores."""
    block = np.empty(like.size + 2, like.dtype)
    return block[1 + (block[1:].ctypes.data % 64 == 0) :][: like.size].reshape(like.shape)


@pytest.mark.parametrize("shape", [(4301, 1001), (67, 63, 32, 32), (391, 1003, 11)])
def test_streamed_results_equal_stored_ones(isa, shape):
    x, dy = np.random.default_rng(0).random((2, *shape), np.float32) - 0.5
    gamma, beta = np.ones((2, shape[1]), np.float32)

    def compute_results(out):
        y, cache = fastnn.relu(x, out=out())
        yield from (y, fastnn.relu_backward(dy, cache, out=out()))
        yield fastnn.dropout(x, drop_prob=0.3, seed=1, out=out())[0]
        yield from fastnn.squared_error(x, dy, out=out())
        if x.ndim == 2:
            labels = np.arange(len(x)) % x.shape[1]
            yield from fastnn.softmax_cross_entropy(x, labels, out=out())
            yield from fastnn.hinge_loss(x, labels, out=out())
        y, cache = fastnn.silu(x, out=out())
        yield from (y, fastnn.silu_backward(dy, cache, out=out()))
        y, cache = fastnn.layer_norm(x, out=out())
        yield from (y, fastnn.layer_norm_backward(dy, cache, out=(out(), None, None))[0])
        y, cache = fastnn.batch_norm(x, gamma, beta, out=out())
        yield from (y, *fastnn.batch_norm_backward(dy, cache, out=(out(), None, None)))

    assert are_all_equal(
        compute_results(lambda: None), compute_results(lambda: create_misaligned_output(x))
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape",
    [
        (64, 1),
        (259, 3),
        (9001, 7),
        (2051, 17),
        (700, 31),
        (3001, 101),
        (41, 131, 3, 3),
        (300, 5, 2),
        (19, 47, 5, 5),
        (37, 513),
    ],
)
def test_batch_norm_across_the_ends_of_rows_and_planes(isa, dtype, shape):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, *shape)).astype(dtype)
    np.moveaxis(x, 1, -1)[...] += np.arange(shape[1], dtype=dtype) % 32
    gamma, beta = rng.uniform(0.5, 2, (2, shape[1])).astype(dtype)

    def compute_results(library, kind):
        arrays = (array.astype(kind) for array in (x, gamma, beta))
        y, cache = library.batch_norm_relu_dropout(*arrays, drop_prob=0.3, seed=1)
        return y, *library.batch_norm_relu_dropout_backward(dy.astype(kind), cache)

    expected = compute_results(fastnn.reference, np.float64)
    for found, exact in zip(compute_results(fastnn, dtype), expected, strict=True):
        assert abs(found - exact).max() <= 200 * np.finfo(dtype).eps * abs(exact).max()


@pytest.mark.parametrize(
    "shape",
    [
        (5, 3001),
        (70, 1613),
        (70, 4100),
        (600, 17),
        (40001, 3),
        (3000, 700),
        (3, 1200, 4),
        (50, 301, 9),
    ],
)
def test_batch_norm_is_bitwise_identical_for_any_partition(isa, dtype, shape, request):
    request.addfinalizer(lambda: fastnn.set_num_threads(None))
    fastnn.set_num_threads(1)
    expected = serialize_results(run_batch_norm(Arrays(dtype), *shape))
    for threads in (2, 3, 7, 48):
        fastnn.set_num_threads(threads)
        assert not find_mismatches(run_batch_norm(Arrays(dtype), *shape), expected)


@pytest.mark.parametrize("rows", [40, 400])
def test_recomputed_channel_does_not_affect_the_others(isa, rows):
    x, dy = np.random.default_rng(0).standard_normal((2, rows, 1100))
    gamma, beta = np.ones((2, 1100))

    def run_other_kernels():
        y, cache = fastnn.batch_norm(x, gamma, beta)
        return [array[..., 2:] for array in (y, *fastnn.batch_norm_backward(dy, cache))]

    expected = run_other_kernels()
    x[:, 0] += 1e6
    x[:2, 1] = 1e6
    assert are_all_equal(run_other_kernels(), expected)


def test_large_output_is_not_reused_while_a_view_exists():
    x = np.ones((33 * 1024, 1024), np.float32)
    corner = fastnn.relu(x)[0][-1, -5:]
    for _ in range(2):
        y = fastnn.tanh(x)[0]
        assert not np.shares_memory(y, corner)
        assert y.min() == y.max() == fastnn.tanh(x[0])[0][0]
        del y
    assert (corner == 1).all()
    del corner
    fastnn.release_memory()
