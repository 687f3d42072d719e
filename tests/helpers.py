"""Inputs, and comparisons in units of a dtype's rounding."""

import numpy as np
from hypothesis import strategies as st

import fastnn

VECTOR_EDGES = (2, 4, 8, 16, 32, 48, 64)
drop_probs = st.sampled_from([0.0, 0.1, 0.5, 0.9, 1.0])
seeds = st.integers(0, 2**64 - 1)


def list_edge_sizes(*edges, min_size=1):
    """The sizes on and beside each edge."""
    return sorted({size for edge in edges for size in range(max(edge - 1, min_size), edge + 2)})


def size_strategy(*edges, min_size=1):
    return st.sampled_from(list_edge_sizes(*VECTOR_EDGES, *edges, min_size=min_size)) | st.integers(
        min_size, 70
    )


def draw_normal(shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def draw_exact_values(shape, dtype=np.float64, seed=0):
    """Numbers from -2 to 2 whose sums and products round nowhere, in any order."""
    return (np.random.default_rng(seed).integers(-16, 17, shape) / 8).astype(dtype)


def to_float64(value):
    """A float64 copy of a float array, for the reference. Anything else is passed on."""
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(np.float64) if is_float else value


def call_in_float64(function, *arguments, **options):
    return function(
        *map(to_float64, arguments), **{name: to_float64(v) for name, v in options.items()}
    )


def assert_close(actual, expected, dtype, scale=None, roundings=8):
    """Allows a few of `dtype`'s roundings of `scale`: the size of the terms behind each element.

    Without a scale the error is relative. NaN and inf must match exactly.
    """
    if isinstance(actual, np.ndarray):
        assert actual.dtype == dtype
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    scale = np.broadcast_to(abs(expected) if scale is None else scale, expected.shape)
    unit = float(np.finfo(dtype).eps) * scale[finite] + float(np.finfo(dtype).tiny)
    worst = np.max(abs(actual[finite] - expected[finite]) / unit, initial=0)
    assert worst <= roundings


def assert_same(actual, expected):
    """Equal values, shapes and dtypes, for one result or a sequence of them."""
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check_layer_gradients(forward, backward, inputs):
    y, cache = forward(*inputs)
    dy = draw_normal(y.shape, seed=99)
    for i, gradient in enumerate(backward(dy, cache)):

        def f(value, i=i):
            return forward(*inputs[:i], value, *inputs[i + 1 :])[0]

        fastnn.check_gradient(f, inputs[i], gradient, dy)


def replace_relu_output(cache, y, activation="relu"):
    """A cache whose ReLU mask comes from `y`: a value within rounding of 0 may have either sign."""
    if cache.source is None:
        return cache
    post_ops = (0, 0.0, 0.0, cache.scale, 0, None, None)
    return type(cache)(cache.name, cache.inputs, cache.state, y, activation, post_ops)
