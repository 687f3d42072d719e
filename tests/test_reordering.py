"""Transposed and strided arrays, which the kernels reorder themselves."""

from itertools import permutations

import numpy as np
import pytest

import fastnn

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@each_dtype
@pytest.mark.parametrize(
    "shape", [(4, 2), (17, 33), (300, 521), (0, 9), (5, 70, 19), (4, 1, 6, 5), (67, 75, 2, 2)]
)
def test_every_order_of_axes_is_copied_exactly(isa, dtype, shape):
    base = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    for axes in permutations(range(len(shape))):
        view = base.transpose(axes)
        repeated = np.broadcast_to(view[..., :1], view.shape)
        for x in (
            view,
            view[..., ::-2],
            view[..., ::2],
            view[::-1, ..., 1:],
            view[1:],
            repeated,
            view.astype(view.dtype.newbyteorder()),
        ):
            copy, _ = fastnn.dropout(x, drop_prob=0)
            assert copy.flags.c_contiguous
            assert np.array_equal(copy, x)


@each_dtype
@pytest.mark.parametrize("name", ["relu", "tanh", "logistic"])
@pytest.mark.parametrize("dy_order", "CF")
def test_activations_keep_fortran_order(isa, dtype, name, dy_order):
    x, dy = np.random.default_rng(0).standard_normal((2, 131, 70), dtype)
    forward, backward = getattr(fastnn, name), getattr(fastnn, f"{name}_backward")
    expected, plain_cache = forward(x)
    y, cache = forward(np.asfortranarray(x))
    assert y.flags.f_contiguous
    assert np.array_equal(y, expected)
    assert np.array_equal(backward(dy.copy(dy_order), cache), backward(dy, plain_cache))


@pytest.mark.parametrize("function", [lambda x: fastnn.tanh(x)[0], fastnn.softmax])
@pytest.mark.parametrize("index", [np.s_[:, :37], np.s_[::-2, ::2], np.s_[:, ::3], np.s_[:3, :5]])
def test_a_slice_is_read_and_left_unchanged(isa, function, index):
    whole = np.random.default_rng(0).standard_normal((131, 70), np.float32)
    before = whole.copy()
    assert np.array_equal(function(whole[index]), function(whole[index].copy()))
    assert np.array_equal(whole, before)


@each_dtype
def test_fortran_pointwise_loss_matches_c_order(isa, dtype):
    scores, targets = np.random.default_rng(0).standard_normal((2, 131, 70), dtype)
    loss, grad = fastnn.squared_error(np.asfortranarray(scores), np.asfortranarray(targets))
    expected, expected_grad = fastnn.squared_error(scores, targets)
    assert loss == pytest.approx(expected, rel=4 * float(np.finfo(dtype).eps))
    assert grad.flags.f_contiguous
    assert np.array_equal(grad, expected_grad)
