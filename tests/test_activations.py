import mpmath
import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal, size_strategy, to_float64
from hypothesis import given
from hypothesis import strategies as st
from test_arguments import LAYOUTS, WRITABLE_LAYOUTS

import fastnn
from fastnn import reference
from fastnn._ops.activation_functions import DESCRIPTIONS

NAMES = list(DESCRIPTIONS)
each_activation = pytest.mark.parametrize("name", NAMES)


def get_functions(library, name):
    return getattr(library, name), getattr(library, f"{name}_backward")


@each_activation
@given(st.lists(size_strategy(min_size=0), max_size=2))
def test_matches_reference(isa, dtype, name, shape):
    x, dy = np.asarray(3 * draw_normal(shape, dtype), dtype), draw_normal(shape, dtype, 1)
    (forward, backward), (reference_forward, reference_backward) = (
        get_functions(fastnn, name),
        get_functions(reference, name),
    )
    y, cache = forward(x)
    expected_value, reference_cache = reference_forward(to_float64(x))
    # In the tail the reference's own error is that of rounding the exponent.
    assert_close(
        y,
        expected_value,
        dtype,
        abs(expected_value) * (1 + (dtype == np.float64) * x * x),
        roundings=4,
    )
    assert_close(
        backward(dy, cache), reference_backward(to_float64(dy), reference_cache), dtype, abs(dy)
    )
    assert_close(backward(dy, cache), reference_backward(dy, cache), dtype, roundings=2)


def compute_logistic(x):
    return 1 / (1 + mpmath.exp(-x))


def compute_gelu_tanh(x):
    cubic = x + mpmath.mpf("0.044715") * x**3
    return x * compute_logistic(mpmath.sqrt(8 / mpmath.pi) * cubic)


def compute_selu(x):
    alpha = mpmath.mpf("1.6732632423543772848170429916717")
    return mpmath.mpf("1.0507009873554804934193349852946") * (
        x if x > 0 else alpha * mpmath.expm1(x)
    )


# Name: (exact function, bound on the relative error in units of the dtype's epsilon).
EXACT = {
    "tanh": (mpmath.tanh, 2.5),
    "logistic": (compute_logistic, 2.5),
    "gelu": (lambda x: x * mpmath.ncdf(x), 5),
    "gelu_tanh": (compute_gelu_tanh, 3),
    "silu": (lambda x: x * compute_logistic(x), 3),
    "elu": (lambda x: x if x > 0 else mpmath.expm1(x), 2),
    "selu": (compute_selu, 2),
    "softplus": (lambda x: mpmath.log1p(mpmath.exp(x)), 3),
    "mish": (lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x))), 3),
}


@pytest.mark.parametrize("name", EXACT)
def test_relative_error_near_zero_and_in_the_tails(isa, dtype, name):
    ranges = [np.geomspace(1e-35, 700, 100), np.linspace(0, 3, 100), np.linspace(3, 40, 100)]
    x = np.concatenate([*ranges, np.linspace(85, 95, 20), np.linspace(705, 720, 20)]).astype(dtype)
    x = np.concatenate([x, -x])
    function, bound = EXACT[name]
    with mpmath.workdps(40):
        expected = [float(function(mpmath.mpf(float(value)))) for value in x]
    assert_close(getattr(fastnn, name)(x)[0], expected, dtype, roundings=bound)


@pytest.mark.parametrize("name", [name for name in EXACT if name not in ("tanh", "logistic")])
def test_relative_error_of_the_derivative_in_the_negative_tail(isa, dtype, name):
    x = -np.geomspace(2.5, 80, 40).astype(dtype)
    forward, backward = get_functions(fastnn, name)
    with mpmath.workdps(60):
        expected = [float(mpmath.diff(EXACT[name][0], float(value))) for value in x]
    assert_close(backward(np.ones_like(x), forward(x)[1]), expected, dtype)


# Name: (the limits at -inf and inf, the derivative's limits).
LIMITS = dict.fromkeys(NAMES, ([0, np.inf], [0, 1])) | {
    "tanh": ([-1, 1], [0, 0]),
    "logistic": ([0, 1], [0, 0]),
    "leaky_relu": ([-np.inf, np.inf], [0.01, 1]),
    "elu": ([-1, np.inf], [0, 1]),
    "selu": ([-1.7580993408473768, np.inf], [0, 1.0507009873554805]),
}


@each_activation
def test_infinities_and_nan(library, dtype, name):
    forward, backward = get_functions(library, name)
    values, derivatives = LIMITS[name]
    y, cache = forward(np.array([-np.inf, np.inf, np.nan], dtype))
    assert_close(y, [*values, np.nan], dtype, roundings=1)
    dx = backward(np.ones(3, dtype), cache)
    assert_same(dx, np.array([*derivatives, 1 if "relu" in name else np.nan], dtype))


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "softplus", "mish"])
def test_largest_finite_values(library, dtype, name):
    forward, backward = get_functions(library, name)
    x = np.array([-1, 1], dtype) * np.finfo(dtype).max
    y, cache = forward(x)
    assert_same((y, backward(np.ones_like(x), cache)), (np.maximum(x, 0), np.array([0, 1], dtype)))


@pytest.mark.parametrize("slope", [0.25, 3.0, 0.0, -0.5])
@pytest.mark.parametrize("output", ["new", "in_place", "strided"])
def test_leaky_relu_gradient_for_any_slope_and_output(library, dtype, slope, output):
    x = np.array([-np.inf, -2, -0.0, 0, 2, np.inf], dtype)
    out = {"new": None, "in_place": x, "strided": np.empty(12, dtype)[::2]}[output]
    with np.errstate(invalid="ignore"):
        _, cache = library.leaky_relu(x, slope, out=out)
    dx = library.leaky_relu_backward(np.full(6, 2, dtype), cache)
    assert dx.tolist() == [2 * slope] * 4 + [2, 2]


def test_parameters(library):
    assert library.leaky_relu([-2.0, 2.0], negative_slope=0.25)[0].tolist() == [-0.5, 2]
    assert library.elu([-np.inf, 2.0], alpha=3)[0].tolist() == [-3, 2]
    with pytest.raises(ValueError, match=r"^alpha must be .*got nan"):
        library.elu([1.0], np.nan)


@each_activation
def test_numerical_gradient(library, name):
    forward, backward = get_functions(library, name)
    x, dy = draw_normal((5, 7)), draw_normal((5, 7), seed=1)
    fastnn.check_gradient(lambda x: forward(x)[0], x, backward(dy, forward(x)[1]), dy)


@each_activation
def test_any_layout_matches_a_contiguous_copy(name):
    forward, backward = get_functions(fastnn, name)
    for layout in LAYOUTS.values():
        value = layout(np.arange(24.0).reshape(6, 4) % 3)
        y, cache = forward(value)
        clean = np.array(value, y.dtype, order="C")
        assert_same(y, forward(clean)[0])
        assert_same(backward(value, cache), backward(clean, cache))


@each_activation
@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_in_place(name, layout):
    forward, backward = get_functions(fastnn, name)
    x, dy = (WRITABLE_LAYOUTS[layout](draw_normal((5, 7), seed=seed)) for seed in (0, 1))
    y, cache = forward(x)
    dx = backward(dy, cache)
    result, cache = forward(x, out=x)
    assert result is x
    assert backward(dy, cache, out=dy) is dy
    assert_same((x, dy), (y, dx))


def test_a_float64_dy_promotes(library):
    _, cache = library.tanh(draw_normal(5, np.float32))
    assert library.tanh_backward(draw_normal(5), cache).dtype == np.float64


def test_backward_refuses(library):
    y, cache = library.tanh(draw_normal((2, 3)))
    with pytest.raises(TypeError, match="the one that relu returned, got <cache of tanh>"):
        library.relu_backward(y, cache)
    with pytest.raises(ValueError, match=r"^dy must have shape \(2, 3\)"):
        library.tanh_backward(draw_normal((3, 2)), cache)
    with pytest.raises(ValueError, match="out overlaps the cached output"):
        library.tanh_backward(draw_normal((2, 3)), cache, out=y)
    y.resize((3, 2))
    with pytest.raises(ValueError, match="reshaped or resized"):
        library.tanh_backward(draw_normal((3, 2)), cache)
