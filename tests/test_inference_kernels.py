"""Prediction's linear kernels: the fixed summation order, and int8."""

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal
from test_guard_pages import copy_to_guard_page

import fastnn
from fastnn._dispatch import kernels
from fastnn._graph import Graph, NonFiniteError, ParameterSpec, Predictor
from fastnn._inference.int8 import Int8Weight, fits_kernel, pack_weight, quantize_weight
from fastnn._types import FLOAT32

# (rows, inputs, outputs), around the edges of vectors, tiles, runs, panels and chunks.
SHAPES = [
    *((1, 1, 1), (2, 3, 17), (5, 63, 9), (6, 64, 16), (7, 65, 33), (13, 129, 47), (25, 200, 97)),
    *((11, 16, 24), (12, 17, 65), (14, 31, 56), (3, 70, 72), (9, 40, 88), (50, 300, 210)),
    *((8, 50, 80), (97, 33, 129), (400, 130, 100), (2, 700, 520)),
]


def create_layer(operator, arrays, input_count, dtype, packs_weights=False, **attributes):
    graph = Graph()
    x = graph.add_input("x", (input_count,))
    names = [graph.add_parameter(name, ParameterSpec(a.shape)) for name, a in arrays.items()]
    graph.outputs = [graph.add_node(operator, x, *names, **attributes)]
    return Predictor(graph, arrays, dtype, packs_weights=packs_weights)


def create_int8_layer(weight, bias=None):
    inputs, outputs = weight.levels.shape
    arrays = {"weight": pack_weight(weight, bias)}
    return create_layer("int8_linear", arrays, inputs, FLOAT32, out_features=outputs)


def predict_rows_separately(layer, x):
    return np.concatenate([layer.predict(row[None])[0] for row in x])


@pytest.fixture(params=["dot", "int16"])
def int8_variant(request, isa):
    native = kernels[FLOAT32]
    if native.use_int8_dot(request.param == "dot") != (request.param == "dot"):
        pytest.skip("this CPU has no dot-product instruction")
    yield
    native.use_int8_dot(True)


@pytest.mark.parametrize("density", [1.0, 0.3])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_rows_are_bitwise_identical_in_every_batch_and_layout(
    isa, dtype, rows, inputs, outputs, density
):
    x = draw_normal((rows, inputs), dtype) * (
        np.random.default_rng(1).random((rows, inputs)) < density
    )
    weight, bias = draw_normal((inputs, outputs), dtype, 2), draw_normal(outputs, dtype, 3)
    packed = create_layer("linear", {"w": weight, "b": bias}, inputs, dtype, packs_weights=True)
    (y,) = packed.predict(x)
    assert_close(y, x.astype(float) @ weight + bias, dtype, abs(x) @ abs(weight) + abs(bias))
    assert_same(predict_rows_separately(packed, x), y)
    for transposed in (False, True):
        arrays = {"w": weight.T.copy() if transposed else weight, "b": bias}
        for packs_weights in (False, True):
            layer = create_layer(
                "linear", arrays, inputs, dtype, packs_weights, transposed=transposed
            )
            assert_same(layer.predict(x)[0], y)
            assert_same(layer.predict(x[-1:])[0], y[-1:])


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES[:8])
def test_no_access_is_outside_an_array(isa, rows, inputs, outputs, side):
    x, weight, bias = (
        copy_to_guard_page(draw_normal(shape, np.float32), side)
        for shape in ((rows, inputs), (inputs, outputs), outputs)
    )
    (y,) = create_layer("linear", {"w": weight, "b": bias}, inputs, FLOAT32).predict(x)
    (y_int8,) = create_int8_layer(quantize_weight(weight), bias).predict(x)
    assert abs(y_int8 - y).max() <= 0.05 * abs(y).max()


def test_unpacked_weights_are_read_at_each_call(dtype):
    weight, x = np.ones((3, 2), dtype), np.ones((1, 3), dtype)
    by_reference, packed = (
        create_layer("linear", {"w": weight}, 3, dtype, p) for p in (False, True)
    )
    weight *= 2
    assert by_reference.predict(x)[0].tolist() == [[6, 6]]
    assert packed.predict(x)[0].tolist() == [[3, 3]]


@pytest.mark.parametrize("packs_weights", [False, True])
@pytest.mark.parametrize("rows", [1, 40])
def test_skipping_a_zero_does_not_hide_an_infinite_weight(isa, dtype, rows, packs_weights):
    weight = draw_normal((100, 90), dtype)
    weight[70, 5] = np.inf
    with pytest.raises(NonFiniteError):
        create_layer("linear", {"w": weight}, 100, dtype, packs_weights).predict(
            np.zeros((rows, 100), dtype)
        )


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_int8_equals_integer_arithmetic(int8_variant, rows, inputs, outputs):
    """Rows that span exactly 127 steps of 0.25 are quantized without error."""
    levels = np.random.default_rng(0).integers(0, 128, (rows, inputs))
    levels[:, 0], levels[:, -1] = 0, 127
    x = (levels / 4 - np.arange(rows)[:, None] % 9).astype(np.float32)
    weight = quantize_weight(draw_normal((inputs, outputs), np.float32))
    assert fits_kernel(weight)
    weight = weight._replace(scales=np.full(outputs, 0.5, np.float32))
    bias = np.arange(outputs, dtype=np.float32)
    layer = create_int8_layer(weight, bias)
    expected = x.astype(float) @ weight.dequantize() + bias
    assert_same(layer.predict(x)[0], expected.astype(np.float32))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("period", [1, 2, 4, 8, 16])
def test_int8_does_not_saturate_on_the_largest_operands(int8_variant, sign, period):
    weight = np.zeros((4096, 20), np.float32)
    weight[::period] = weight[1::period] = sign
    x = np.ones((4, 4096), np.float32)
    x[:, -1] = 0
    (y,) = create_int8_layer(quantize_weight(weight)).predict(x)
    np.testing.assert_allclose(y, x @ weight, rtol=0.01)
    assert not fits_kernel(Int8Weight(np.full((16, 1), sign * 33, np.int8), np.ones(1)))


def test_int8_row_does_not_depend_on_its_batch_or_scale(int8_variant):
    row_scales = 10.0 ** np.linspace(-15, 15, 120)[:, None]
    x = (draw_normal((120, 300)) * row_scales).astype(np.float32)
    weight = (draw_normal((300, 70), seed=1) * 10.0 ** np.linspace(-6, 6, 70)).astype(np.float32)
    layer = create_int8_layer(quantize_weight(weight))
    (y,) = layer.predict(x)
    assert_same(predict_rows_separately(layer, x), y)
    errors = (y - x.astype(float) @ weight) / row_scales / np.linalg.norm(weight, axis=0)
    assert errors.std() < 0.02
    assert abs(errors).max() < 0.1


@pytest.mark.parametrize("value", [0, -3, 1e-44])
def test_int8_handles_constant_rows_and_zero_columns(int8_variant, value):
    weight = np.ones((20, 17), np.float32)
    weight[:, 3] = 0
    x = np.full((2, 20), value, np.float32)
    x[1, 0] = 0
    (y,) = create_int8_layer(quantize_weight(weight)).predict(x)
    np.testing.assert_allclose(y, x @ weight, rtol=0.01, atol=1e-37)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 20, 69])
def test_int8_propagates_non_finite_input(int8_variant, value, column):
    graph = Graph()
    packed = pack_weight(quantize_weight(draw_normal((70, 20), np.float32)), None)
    inputs = graph.add_input("x", (70,)), graph.add_parameter("w", ParameterSpec(packed.shape))
    graph.outputs = [graph.add_node("int8_linear", *inputs, out_features=20)]
    x = draw_normal((2, 70), np.float32)
    x[1, column] = value
    (y,) = Predictor(graph, {"w": packed}, FLOAT32, checks_finite=False).predict(x)
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1]).all()


@pytest.mark.parametrize("rows", [1, 7, 30, 500])
def test_results_are_bitwise_identical_on_any_thread_count(isa, rows):
    x, weight = (
        np.maximum(draw_normal((rows, 600), np.float32), 0),
        draw_normal((600, 500), np.float32, 1),
    )
    layers = [
        create_layer("linear", {"w": weight}, 600, FLOAT32, packs_weights=True),
        create_int8_layer(quantize_weight(weight)),
    ]
    results = []
    try:
        for thread_count in (1, 2, 3, 16):
            fastnn.set_num_threads(thread_count)
            results.append([layer.predict(x)[0] for layer in layers])
    finally:
        fastnn.set_num_threads(None)
    for result in results[1:]:
        assert_same(result, results[0])
