"""Activation, dropout and residual, fused into the linear layer and the norms."""

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_close, assert_same, draw_exact_values, draw_normal

import fastnn
from fastnn._ops.activation_table import ACTIVATIONS
from fastnn.reference._activation_formulas import FORMULAS

LAYERS = ["linear", "layer_norm", "rms_norm", "batch_norm"]
each_layer = pytest.mark.parametrize("name", LAYERS)


def make_inputs(name, shape, dtype):
    width = shape[1 if name == "batch_norm" else -1]
    first = (
        draw_normal((width, width), dtype, 1) / 4
        if name == "linear"
        else draw_normal(width, dtype, 1)
    )
    return [draw_normal(shape, dtype), first, draw_normal(width, dtype, 2)][
        : 2 if name == "rms_norm" else 3
    ]


def test_the_reference_has_every_activation():
    expected = {name: row.default_parameter for name, row in ACTIVATIONS.items()}
    assert {name: row[1] for name, row in FORMULAS.items()} == expected


@each_layer
@pytest.mark.parametrize("shape", [(3, 5), (4, 3, 19), (150, 131)])
def test_fused_equals_separate_calls(library, dtype, name, shape):
    forward, backward = getattr(library, name), getattr(library, f"{name}_backward")
    inputs, (dy, residual) = make_inputs(name, shape, dtype), draw_normal((2, *shape), dtype, 3)
    if name == "linear":  # dropout can change the summation order, so make the sums exact
        inputs = [np.round(64 * array) / 64 for array in inputs]
    z, layer_cache = forward(*inputs)
    for activation in ACTIVATIONS:
        for drop_prob, addend in (0.0, None), (0.3, None), (0.0, residual), (0.3, residual):
            dropout = {"drop_prob": drop_prob, "seed": 5}
            y, cache = forward(*inputs, activation=activation, residual=addend, **dropout)
            h, dz = z, library.dropout(dy, **dropout)[0]
            if activation != "identity":
                h, activation_cache = getattr(library, activation)(z)
                dz = getattr(library, f"{activation}_backward")(dz, activation_cache)
            h = library.dropout(h, **dropout)[0]
            assert_close(y, h if addend is None else h + addend, dtype, abs(h) + 3)
            for actual, expected in zip(
                backward(dy, cache), backward(dz, layer_cache), strict=True
            ):
                assert_close(actual, expected, dtype, 8 * abs(expected).max())


@each_layer
def test_need_grad_false_gives_the_same_output_and_no_cache(library, name):
    forward, inputs = getattr(library, name), make_inputs(name, (5, 7), np.float32)
    y, cache = forward(*inputs, activation="gelu", need_grad=False)
    assert_same(y, forward(*inputs, activation="gelu")[0])
    with pytest.raises(TypeError, match="need_grad=False returns no cache"):
        getattr(library, f"{name}_backward")(y, cache)


def test_activation_parameter(library):
    x, w = np.array([[-2.0, 3.0]]), np.eye(2)
    y, cache = library.linear(x, w, activation="leaky_relu", activation_parameter=-0.25)
    assert y.tolist() == [[0.5, 3]]
    assert library.linear_backward(np.ones((1, 2)), cache)[0].tolist() == [[-0.25, 1]]
    with pytest.raises(ValueError, match=r"^activation_parameter must be None for 'gelu'"):
        library.linear(x, w, activation="gelu", activation_parameter=1.0)


@each_layer
def test_invalid_options_are_named(library, name):
    inputs = make_inputs(name, (5, 7), np.float64)
    residual = draw_normal((5, 7))
    for options, message in [
        ({"activation": "swish"}, "^activation must be .*'silu'.*got 'swish'"),
        ({"activation": []}, "^activation must be"),
        ({"drop_prob": 1.5}, "^drop_prob must be"),
        ({"residual": draw_normal(7)}, r"^residual must have shape \(5, 7\)"),
        ({"residual": residual, "out": residual}, "^out overlaps residual"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(library, name)(*inputs, **options)


def test_dropped_elements_are_zero_in_both_passes(library):
    x = np.full((4, 9), np.nan)
    y, cache = library.linear(np.ones((4, 1)), x[:1], activation="gelu", drop_prob=1.0)
    assert not y.any()
    assert not library.linear_backward(x, cache)[1].any()


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 0, 4), (3, 1, 2, 4)])
@pytest.mark.parametrize("order", "CF")
def test_linear_takes_leading_batch_dimensions(library, shape, order):
    x, w, dy = (
        np.asarray(draw_exact_values(shape), order=order),
        draw_exact_values((4, 5)),
        draw_exact_values((*shape[:-1], 5)),
    )
    y, cache = library.linear(x, w, w[0])
    assert_same(y, x @ w + w[0])
    flat_x, flat_dy = x.reshape(-1, 4), dy.reshape(-1, 5)
    assert_same(library.linear_backward(dy, cache), (dy @ w.T, flat_x.T @ flat_dy, flat_dy.sum(0)))


def test_sparse_input_takes_post_ops(isa):
    x, w, dy = (
        np.maximum(draw_exact_values((9, 6)), 0),
        draw_exact_values((6, 19)),
        draw_normal((9, 19)),
    )
    options = {"activation": "silu", "drop_prob": 0.3, "seed": 1, "residual": dy}
    results = []
    for given in x, scipy.sparse.csr_array(x):
        y, cache = fastnn.linear(given, w, **options)
        results.append((y, *fastnn.linear_backward(dy, cache)[:2]))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, np.float64, 30)
