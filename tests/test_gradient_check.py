import numpy as np
import pytest
from helpers import assert_same, draw_normal

from fastnn import check_gradient, numerical_gradient


def compute_sum_of_squares(x):
    return (x**2).sum()


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 2)])
def test_gradient_of_a_number(dtype, shape):
    x = draw_normal(shape, dtype)
    gradient = numerical_gradient(compute_sum_of_squares, x)
    np.testing.assert_allclose(gradient, 2 * x.astype(float), atol=1e-8)
    assert (gradient.shape, gradient.dtype) == (x.shape, np.float64)


def test_gradient_of_an_array_is_weighted_by_dy():
    x, dy = draw_normal((2, 4, 3))
    np.testing.assert_allclose(numerical_gradient(np.sin, x, dy), np.cos(x) * dy, atol=1e-9)


def test_differences_are_central():
    assert numerical_gradient(compute_sum_of_squares, [1, 0], step=0.5).tolist() == [2, 0]


def test_step_grows_with_large_values():
    check_gradient(compute_sum_of_squares, [1e12], [2e12])


def test_f_may_overwrite_its_input_and_reuse_its_output():
    x, dy, buffer = draw_normal((3, 4))
    before = x.copy()

    def square(x):
        x *= x
        buffer[...] = x
        return buffer

    check_gradient(square, x, 2 * x * dy, dy)
    assert_same(x, before)


@pytest.mark.parametrize("wrong", [4.001, np.nan, np.inf])
def test_failure_names_the_worst_element(wrong):
    message = rf"1 of 4 elements.*grad\[1, 0\] = {wrong}, where central differences give 4\b"
    with pytest.raises(AssertionError, match=message):
        check_gradient(
            compute_sum_of_squares, [[0, 1], [2, 0]], [[0, 2], [wrong, 0]], step=2.0**-10
        )


@pytest.mark.parametrize("tolerance", ["rtol", "atol"])
def test_tolerances(tolerance):
    check_gradient(compute_sum_of_squares, [0.5], [1.01], **{tolerance: 0.02})
    with pytest.raises(AssertionError):
        check_gradient(compute_sum_of_squares, [0.5], [1.01], **{tolerance: 0.005})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grad": [1.0]}, ValueError, r"grad must have shape \(2,\)"),
        ({"f": np.sin}, ValueError, "dy is needed"),
        ({"f": np.sin, "dy": [1.0]}, ValueError, r"dy must have shape \(2,\)"),
        ({"f": lambda x: (x, None)}, TypeError, "f returned a tuple"),
        ({"f": lambda x: np.float32(x[0])}, TypeError, "float64.*float32"),
        ({"x": [1j, 2]}, TypeError, "x must hold real numbers"),
        ({"step": 0}, ValueError, "step must be .* got 0"),
        ({"rtol": -1}, ValueError, "rtol must be .* got -1"),
    ],
)
def test_invalid_arguments_raise(changes, error, message):
    with pytest.raises(error, match=message):
        check_gradient(
            **{"f": compute_sum_of_squares, "x": [1.0, 2.0], "grad": [2.0, 4.0]} | changes
        )
