"""The periodic embedding's kernel against its reference."""

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal

import fastnn
from fastnn._graph import ExecutionPlan
from fastnn.layers import PeriodicEmbedding
from fastnn.layers._builder import GraphBuilder, initialize_parameters
from fastnn.reference.periodic import periodic_embedding, periodic_embedding_backward


def create_plan(x, units=3, frequency_count=16, gradient_indices=range(4)):
    builder = GraphBuilder()
    layer = PeriodicEmbedding(units, frequency_count=frequency_count)
    graph = builder.finish(layer.lower(builder, builder.graph.add_input("x", x.shape[1:])))
    arrays = {"x": x} | initialize_parameters(graph, x.dtype, np.random.default_rng(0))
    names = [list(arrays)[index] for index in gradient_indices]
    return ExecutionPlan(graph, x.dtype, gradients=names), arrays


def run_both_passes(plan, arrays):
    (y,), tape = plan.forward(arrays)
    gradients = plan.backward(tape, [draw_normal(y.shape, y.dtype, seed=1)])
    return [y, *(gradients[name] for name in arrays if name in gradients)]


@pytest.mark.parametrize(
    ("rows", "features", "units", "frequencies"),
    [(1, 1, 1, 1), (1, 3, 19, 21), (7, 5, 3, 16), (256, 9, 4, 8), (601, 2, 2, 5), (70, 2, 64, 256)],
)
def test_matches_the_reference(isa, dtype, rows, features, units, frequencies):
    plan, arrays = create_plan(draw_normal((rows, features), dtype), units, frequencies)
    y, *gradients = run_both_passes(plan, arrays)
    expected, cache = periodic_embedding(*(array.astype(float) for array in arrays.values()))
    assert_close(y, expected, dtype, scale=4)
    dy = draw_normal(y.shape, dtype, seed=1).astype(float)
    for actual, gradient in zip(gradients, periodic_embedding_backward(dy, cache), strict=True):
        assert_close(actual, gradient, dtype, scale=1 + abs(gradient).max(), roundings=16)


@pytest.mark.parametrize("index", range(4))
def test_reference_gradient(index):
    inputs = list(create_plan(draw_normal((4, 2)), 2, 3)[1].values())
    y, cache = periodic_embedding(*inputs)
    dy = draw_normal(y.shape, seed=1)

    def embed(value):
        return periodic_embedding(*inputs[:index], value, *inputs[index + 1 :])[0]

    fastnn.check_gradient(embed, inputs[index], periodic_embedding_backward(dy, cache)[index], dy)


@pytest.mark.parametrize("index", range(4))
def test_single_gradient(index):
    x = draw_normal((9, 3))
    actual = run_both_passes(*create_plan(x, gradient_indices=[index]))
    assert_same(actual[1], run_both_passes(*create_plan(x))[1 + index])


def test_thread_counts_and_batches_are_bitwise_identical(dtype):
    plan, arrays = create_plan(draw_normal((1000, 7), dtype))
    thread_count, results = fastnn.get_num_threads(), []
    try:
        for count in (1, 3):
            fastnn.set_num_threads(count)
            results.append(run_both_passes(plan, arrays))
    finally:
        fastnn.set_num_threads(thread_count)
    assert_same(*results)
    for rows in (slice(5, 6), slice(5, 7), slice(5, 16)):
        assert_same(plan.forward(arrays | {"x": arrays["x"][rows]})[0][0], results[0][0][rows])


def test_large_inputs_are_bounded_and_nan_propagates(isa, dtype):
    plan, arrays = create_plan(np.array([[1e7], [-3e15], [1e30], [np.nan]], dtype))
    (y,), _ = plan.forward(arrays)
    assert abs(y[:3]).max() <= 4
    assert np.isnan(y[3]).all()
