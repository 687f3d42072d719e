import numpy as np
import pytest
from helpers import assert_same

from fastnn import init


@pytest.mark.parametrize(
    ("name", "variance"),
    [("small_gaussian", 1e-4), ("lecun", 1 / 300), ("glorot", 2 / 800), ("he", 2 / 300)],
)
def test_gaussian_weights(name, variance, dtype):
    w = init.BY_NAME[name](300, 500, seed=0, dtype=dtype)
    assert (w.shape, w.dtype) == ((300, 500), dtype)
    assert abs(w.mean()) < 0.01 * variance**0.5
    assert w.var() == pytest.approx(variance, rel=0.02)
    assert abs(w).max() > 3.5 * variance**0.5


@pytest.mark.parametrize("function", [init.lecun, init.glorot, init.he])
def test_uniform_weights_have_the_same_variance(function):
    w, gaussian = function(300, 500, uniform=True, seed=0), function(300, 500, seed=0)
    assert w.dtype == np.float32
    assert w.var() == pytest.approx(gaussian.var(), rel=0.02)
    assert (-w.min(), w.max()) == pytest.approx((3**0.5 * w.std(),) * 2, rel=0.01)


def test_seeds():
    generator = np.random.default_rng(7)
    assert_same(init.he(4, 5, seed=generator), init.he(4, 5, seed=7))
    assert (init.he(4, 5, seed=generator) != init.he(4, 5, seed=7)).all()
    assert (init.he(4, 5) != init.he(4, 5)).any()


def test_biases():
    assert_same(init.bias(3), np.zeros(3, np.float32))
    assert_same(init.bias(2, -0.5, dtype="float64"), np.full(2, -0.5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: init.he(0, 3), "n_in must be"),
        (lambda: init.glorot(3, 2.0), "n_out must be an integer"),
        (lambda: init.lecun(3, 2, seed=-1), "seed must be"),
        (lambda: init.he(3, 2, dtype=int), "dtype must be"),
        (lambda: init.small_gaussian(3, 2, std=-1), "std must be"),
        (lambda: init.bias(3, 1e39), "value must be"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
