"""Permutations, expansion and sets of matrix products, against NumPy."""

import itertools

import numpy as np
import pytest
from graph_helpers import GraphBuilder, evaluate_graph
from test_graph_execution import assert_close, check_gradients

import fastnn
from fastnn._graph import ExecutionPlan, Predictor


def run_both_passes(builder, dtype):
    plan = ExecutionPlan(builder.graph, dtype, [*builder.arrays])
    (y,), tape = plan.forward(builder.copy_arrays(dtype))
    return [
        y,
        *plan.backward(tape, [np.cos(np.arange(y.size), dtype=dtype).reshape(y.shape)]).values(),
    ]


def check_node(builder, dtype, operator, *inputs, **attributes):
    """Checks the output, the gradients, and that the thread count changes neither."""
    graph = builder.graph
    graph.outputs = [graph.add_node(operator, *inputs, **attributes)]
    results = []
    try:
        for thread_count in (1, 3):
            fastnn.set_num_threads(thread_count)
            results.append(run_both_passes(builder, dtype))
    finally:
        fastnn.set_num_threads(None)
    np.testing.assert_equal(*results)
    assert_close(results[0][0], evaluate_graph(graph, builder.arrays)[0], dtype)
    if dtype == np.float64:
        check_gradients(builder)
    else:
        for actual, expected in zip(
            results[0], run_both_passes(builder, np.dtype("float64")), strict=True
        ):
            assert_close(actual, expected, dtype)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("shape", [(5,), (19, 33), (3, 1, 17), (2, 9, 3, 20)])
def test_every_permutation(isa, dtype, shape, batched):
    for axes in itertools.permutations(range(len(shape))):
        builder = GraphBuilder(60)
        x = builder.add_input(shape) if batched else builder.add_parameter(shape)
        check_node(builder, dtype, "permute", x, axes=axes)


@pytest.mark.parametrize(
    "shape", [(1, 7, 19), (4, 1, 19), (4, 7, 1), (1, 7, 1), (1, 1, 1), (4, 7, 19)]
)
def test_expansion(isa, dtype, shape):
    builder = GraphBuilder(70)
    check_node(builder, dtype, "expand", builder.add_input(shape), shape=(4, 7, 19))


@pytest.mark.parametrize("width", [1, 5, 40])
def test_masked_softmax(isa, dtype, width):
    builder = GraphBuilder(500)
    x = builder.add_input((width,))
    builder.arrays[x][builder.rng.random((500, width)) < 0.6] = -np.inf
    builder.arrays[x][::7] = -np.inf
    check_node(builder, dtype, "masked_softmax", x)


# Each size class of the kernel, and each extent as 1.
PRODUCT_SIZES = [
    (1, 12, 13),
    (5, 1, 9),
    (7, 18, 1),
    (1, 1, 1),
    (13, 7, 35),
    (50, 63, 47),
    (170, 150, 180),
]


@pytest.mark.parametrize(("m", "k", "n"), PRODUCT_SIZES)
def test_matmul_reads_permuted_inputs(isa, dtype, m, k, n):
    orders = [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0)]
    for a_axes, b_axes in zip(orders * 2, orders + orders[::-1], strict=True):
        builder = GraphBuilder(2 if m > 100 else 40)
        a, b = (
            builder.add_input([shape[axes.index(axis)] for axis in range(3)])
            for shape, axes in [((3, m, k), a_axes), ((3, k, n), b_axes)]
        )
        check_node(builder, dtype, "matmul", a, b, a_axes=a_axes, b_axes=b_axes)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [*PRODUCT_SIZES, (17000, 2, 3)])
def test_grouped_linear(isa, dtype, m, k, n, transposed):
    builder = GraphBuilder(m)
    x, weight = (
        builder.add_input((3, k)),
        builder.add_parameter((3, n, k) if transposed else (3, k, n)),
    )
    check_node(builder, dtype, "grouped_linear", x, weight, transposed=transposed)


def test_an_empty_batch_gives_a_zero_weight_gradient(dtype):
    builder = GraphBuilder(0)
    inputs = builder.add_input((3, 4)), builder.add_parameter((3, 4, 5))
    builder.graph.outputs = [builder.graph.add_node("grouped_linear", *inputs)]
    np.testing.assert_array_equal(run_both_passes(builder, dtype)[2], np.zeros((3, 4, 5)))


def test_a_predicted_row_does_not_depend_on_the_batch(dtype):
    builder = GraphBuilder(200)
    graph, x = builder.graph, builder.add_input((40, 30))
    graph.outputs = [graph.add_node("matmul", x, graph.add_node("activation", x), b_axes=(1, 0))]
    predictor, batch = Predictor(graph, {}, dtype), builder.copy_arrays(dtype)[x]
    np.testing.assert_array_equal(
        predictor.predict(batch)[0][7:8], predictor.predict(batch[7:8])[0]
    )


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes", "message"),
    [
        ("permute", [(2, 3)], {"axes": (0, 0)}, "does not permute"),
        ("permute", [(2,) * 5], {"axes": (4, 3, 2, 1, 0)}, "more than 4 runs"),
        ("expand", [(2, 3)], {"shape": (2, 1)}, "cannot expand"),
        ("expand", [(2, 1), (2, 1)], {"shape": (2, 3)}, "cannot expand"),
        ("matmul", [(2, 3), (4, 5)], {}, "cannot multiply"),
        ("matmul", [(2, 2, 3), (1, 3, 5)], {}, "cannot multiply"),
        ("matmul", [(2, 2, 2), (2, 2, 2)], {"a_axes": (2, 0, 1)}, "needs a copy"),
        ("grouped_linear", [(2, 3), (2, 3, 4)], {}, "batched=False"),
    ],
)
def test_invalid_nodes_are_rejected(operator, shapes, attributes, message):
    builder = GraphBuilder(1)
    with pytest.raises(ValueError, match=message):
        builder.graph.add_node(operator, *map(builder.add_input, shapes), **attributes)


@pytest.mark.parametrize(
    "slices",
    [
        [(1, 5, 9), (1, 0, 2), (1, 2, 5)],
        [(0, 0, 1), (0, 1, 9)],
        [(1, 0, 5), (1, 4, 9)],
        [(1, 0, 4), (1, 5, 9)],
        [(0, 0, 4), (1, 4, 9)],
        [(1, 0, 9), (1, 0, 9)],
    ],
)
def test_gradients_of_several_slices(isa, slices):
    builder = GraphBuilder(300)
    graph, x = builder.graph, builder.add_input((9, 9))
    for axis, start, stop in slices:
        part = graph.add_node("slice", x, start=start, stop=stop, axis=axis)
        graph.outputs += [graph.add_node("activation", part, function="tanh")]
    graph.outputs += [graph.add_node("softmax", x)]
    check_gradients(builder)
