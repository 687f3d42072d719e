"""ExecutionPlan and Predictor against a node-by-node evaluation with the reference."""

import json

import numpy as np
import pytest
from graph_helpers import GraphBuilder, build_random_graph, evaluate_graph

import fastnn
from fastnn._graph import (
    ExecutionPlan,
    Graph,
    NonFiniteError,
    ParameterSpec,
    Predictor,
    set_evaluation_mode,
)
from fastnn._graph.folding import fold_column_maps
from fastnn._graph.fusion import fuse_post_ops

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def get_differentiable_names(graph):
    return [name for name in graph.inputs if graph.values[name].element_type == "float"] + [
        name for name, spec in graph.parameters.items() if spec.trainable
    ]


def assert_close(actual, expected, dtype):
    tolerance = (3e-5 if dtype == np.float32 else 1e-12) * (1 + np.abs(expected).max(initial=0))
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def check_gradients(builder, names=None):
    """Compares each gradient, along a random direction, with the reference's central difference."""
    graph, rng = builder.graph, np.random.default_rng(1)
    plan = ExecutionPlan(graph, FLOAT64, names or get_differentiable_names(graph))
    outputs, tape = plan.forward(builder.copy_arrays(FLOAT64), seed=3)
    output_gradients = [np.asarray(rng.standard_normal(output.shape)) for output in outputs]
    for output in outputs:
        output[...] = np.nan  # backward must not read it
    gradients = plan.backward(tape, output_gradients)

    def compute_objective(name, offset):
        arrays = builder.arrays | {name: builder.arrays[name] + offset}
        outputs = evaluate_graph(graph, arrays, seed=3)
        return sum(np.sum(y * dy) for y, dy in zip(outputs, output_gradients, strict=True))

    for name, gradient in gradients.items():
        offset = 1e-7 * rng.standard_normal(gradient.shape)
        expected = (compute_objective(name, offset) - compute_objective(name, -offset)) / 2e-7
        assert np.sum(gradient * offset) / 1e-7 == pytest.approx(expected, rel=1e-5, abs=1e-5), name
    for name, gradient in plan.backward(tape, output_gradients).items():
        np.testing.assert_array_equal(gradient, gradients[name])


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_random_graphs_match_the_reference(isa, dtype, first_seed):
    for seed in range(first_seed, first_seed + 20):
        builder = build_random_graph(seed)
        graph = Graph.from_json(json.loads(json.dumps(builder.graph.to_json())))
        outputs, _ = ExecutionPlan(graph, dtype).forward(builder.copy_arrays(dtype), seed=3)
        for actual, expected in zip(outputs, evaluate_graph(graph, builder.arrays, 3), strict=True):
            assert_close(actual, expected, dtype)


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_random_graphs_have_correct_gradients(isa, first_seed):
    for seed in range(first_seed, first_seed + 20):
        builder = build_random_graph(seed)
        names = get_differentiable_names(builder.graph)
        check_gradients(builder, names if seed % 2 else names[seed % len(names) :: 2])


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_predictor_matches_evaluation_mode(isa, dtype, first_seed):
    for seed in range(first_seed, first_seed + 40):
        builder = build_random_graph(seed)
        arrays, graph = builder.copy_arrays(dtype), builder.graph
        expected = evaluate_graph(set_evaluation_mode(graph), builder.arrays)
        folded = fold_column_maps(set_evaluation_mode(graph), arrays, dtype)
        for predictor in (Predictor(graph, arrays, dtype), Predictor(*folded, dtype, True, True)):
            outputs = predictor.predict(arrays[graph.inputs[0]])
            for actual, reference in zip(outputs, expected, strict=True):
                assert_close(actual, reference, dtype)


def build_residual_network(batch_size, width, block_count=2):
    builder = GraphBuilder(batch_size)
    graph = builder.graph
    x = builder.add_linear(builder.add_input((width,)), width)
    for _ in range(block_count):
        hidden = builder.add_batch_norm(builder.add_linear(x, 2 * width))
        hidden = graph.add_node("dropout", graph.add_node("activation", hidden), drop_prob=0.2)
        x = graph.add_node("add", x, builder.add_linear(hidden, width))
    scaled = graph.add_node("multiply", x, builder.add_parameter((width,)))
    graph.outputs = [graph.add_node("softmax", scaled)]
    return builder


def test_fusion_leaves_one_node_per_layer():
    operators = [node.operator for node in fuse_post_ops(build_residual_network(4, 4).graph).nodes]
    assert operators == ["linear", *["linear", "batch_norm", "linear"] * 2, "multiply", "softmax"]


def test_results_are_bitwise_identical_on_any_thread_count(dtype):
    builder, results = build_residual_network(3000, 48), []
    graph, arrays = builder.graph, builder.copy_arrays(dtype)
    plan = ExecutionPlan(graph, dtype, get_differentiable_names(graph))
    predictor = Predictor(graph, arrays, dtype)
    try:
        for thread_count in (1, 2, 5, 64):
            fastnn.set_num_threads(thread_count)
            (y,), tape = plan.forward(builder.copy_arrays(dtype))
            gradients = plan.backward(tape, [arrays[graph.inputs[0]]])
            results.append([y, *gradients.values(), *predictor.predict(arrays[graph.inputs[0]])])
    finally:
        fastnn.set_num_threads(None)
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_memory_without_gradients_does_not_grow_with_depth():
    from fastnn._graph.program import describe_program
    from fastnn._graph.steps import lower_to_steps

    sizes = []
    for block_count in (3, 30):
        graph = fuse_post_ops(build_residual_network(4, 8, block_count).graph)
        steps = lower_to_steps(graph, 4)
        program = describe_program(graph, steps.forward, [*steps.sources.values(), *steps.outputs])
        sizes.append(program.slots)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_node_is_scaled_by_its_output_gradient(isa, reduction):
    builder = GraphBuilder(9)
    scores = builder.add_linear(builder.add_input((5,)), 3)
    labels = builder.add_input((), builder.rng.integers(3, size=9), "index")
    weights = builder.add_input((), builder.rng.random(9), "float64")
    builder.graph.outputs = [
        builder.graph.add_node("loss", scores, labels, weights, reduction=reduction)
    ]
    check_gradients(builder)


def test_reductions_over_the_batch_and_division_have_correct_gradients(isa):
    builder = GraphBuilder(600)
    graph = builder.graph
    x = builder.add_input((3, 19))
    divisor = graph.add_node("affine", graph.add_node("multiply", x, x), shift=1.0)
    column_means = graph.add_node("reduce", x, stop=1, mean=True, over_batch=True)
    quotient = graph.add_node("divide", column_means, divisor)
    graph.outputs = [graph.add_node("reduce", quotient, stop=2, over_batch=True), column_means]
    check_gradients(builder)


def test_unit_gradient_runs_both_passes_in_one_call(dtype):
    builder = GraphBuilder(6)
    scores, targets = builder.add_input((4,)), builder.add_input((4,))
    builder.graph.outputs = [builder.graph.add_node("loss", scores, targets, kind="squared_error")]
    arrays = list(builder.copy_arrays(dtype).values())
    loss, gradient = np.empty((), dtype), np.empty((6, 4), dtype)
    plan = ExecutionPlan(builder.graph, dtype, [scores], unit_gradient=True)
    plan.forward_program.run(6, [*(array.ctypes.data for array in arrays), loss, gradient], None, 0)
    expected_loss, expected_gradient = fastnn.squared_error(*arrays)
    assert loss == dtype.type(expected_loss)
    np.testing.assert_array_equal(gradient, expected_gradient)


def test_failed_forward_restores_the_running_statistics():
    builder = GraphBuilder(4)
    scores = builder.add_batch_norm(builder.add_input((3,)))
    labels = builder.add_input((), np.array([0, 1, 2, 3]), "index")
    builder.graph.outputs = [builder.graph.add_node("loss", scores, labels)]
    arrays = builder.copy_arrays(FLOAT64)
    with pytest.raises(ValueError, match="invalid label"):
        ExecutionPlan(builder.graph, FLOAT64).forward(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, builder.arrays[name])


def test_empty_batch_gives_empty_outputs_and_zero_gradients():
    builder = build_residual_network(0, 5)
    graph, arrays = set_evaluation_mode(builder.graph), builder.copy_arrays(FLOAT32)
    assert Predictor(graph, arrays, FLOAT32).predict(arrays[graph.inputs[0]])[0].shape == (0, 5)
    plan = ExecutionPlan(graph, FLOAT32, get_differentiable_names(graph))
    outputs, tape = plan.forward(arrays)
    assert not any(gradient.any() for gradient in plan.backward(tape, outputs).values())


def test_predictor_rejects_invalid_input():
    builder = build_residual_network(2000, 5)
    arrays = builder.copy_arrays(FLOAT32)
    predictor, x = Predictor(builder.graph, arrays, FLOAT32), arrays[builder.graph.inputs[0]]
    for invalid in (x.astype(np.float64), x[:, :4].copy(), x[::2], x.tolist()):
        with pytest.raises(ValueError, match="C-contiguous array"):
            predictor.predict(invalid)
    x[-1, -1] = np.inf
    with pytest.raises(NonFiniteError):
        predictor.predict(x)


def test_a_large_offset_is_not_folded_into_the_next_layer():
    builder = GraphBuilder(50)
    x = builder.add_input((8,), 1e6 + np.round(builder.rng.standard_normal((50, 8)) * 4) / 4)
    centered = builder.graph.add_node("subtract", x, builder.add_parameter((8,), 1e6, 0.0))
    builder.graph.outputs = [builder.add_linear(centered, 4)]
    arrays = builder.copy_arrays(FLOAT32)
    (y,) = Predictor(*fold_column_maps(builder.graph, arrays, FLOAT32), FLOAT32).predict(arrays[x])
    assert_close(y, evaluate_graph(builder.graph, builder.arrays)[0], FLOAT32)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("convolution", ["x"], {}, "unknown operator"),
        ("activation", ["x"], {"function": "swish2"}, "swish2"),
        ("activation", ["y"], {}, "undefined"),
        ("dropout", ["x"], {"rate": 0.5}, "unknown attribute"),
        ("linear", ["x", "w"], {}, "does not fit"),
        ("linear", ["x"], {}, "missing"),
        ("add", ["x", "w"], {}, "cannot broadcast"),
        ("slice", ["x"], {"start": 2, "stop": 5}, "outside"),
        ("reshape", ["x"], {"shape": (-2, -2)}, "positive length"),
        ("loss", ["x", "x"], {"kind": "hinge"}, "do not fit"),
    ],
)
def test_invalid_node_is_rejected(operator, inputs, attributes, message):
    graph = Graph()
    graph.add_input("x", (4,))
    graph.add_parameter("w", ParameterSpec((3, 4)))
    with pytest.raises(ValueError, match=message):
        graph.add_node(operator, *inputs, **attributes)
    assert not graph.nodes


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("element_type", ["index", "float"])
def test_embedding_and_layer_norm(isa, centered, element_type):
    builder = GraphBuilder(33)
    graph, indices = builder.graph, builder.rng.integers(9, size=(33, 3))
    name = builder.add_input((3,), indices, element_type)
    x = graph.add_node("embedding", name, builder.add_parameter((11, 19)))
    beta = builder.add_parameter((19,)) if centered else None
    hidden = graph.add_node("layer_norm", x, builder.add_parameter((19,)), beta, centered=centered)
    hidden = graph.add_node("activation", hidden, function="gelu")
    hidden = graph.add_node("add", graph.add_node("dropout", hidden, drop_prob=0.2), x)
    graph.outputs = [graph.add_node("layer_norm", hidden, centered=centered)]
    plan, arrays = ExecutionPlan(graph, FLOAT64), builder.copy_arrays(FLOAT64)
    expected = evaluate_graph(graph, builder.arrays, 3)[0]
    assert_close(plan.forward(arrays, seed=3)[0][0], expected, FLOAT64)
    check_gradients(builder, list(graph.parameters))
    arrays[name][5, 1] = 11
    with pytest.raises(IndexError, match="index 11 is out of range for an embedding of 11 rows"):
        plan.forward(arrays)


@pytest.mark.parametrize("transposed", [False, True])
def test_linear_cross_entropy(isa, transposed):
    builder = GraphBuilder(1100)
    graph = builder.graph
    x = builder.add_linear(builder.add_input((4,)), 5)
    weight = builder.add_parameter((600, 5) if transposed else (5, 600))
    labels = builder.add_input((), builder.rng.integers(600, size=1100), "index")
    row_weights = builder.add_input((), builder.rng.random(1100), "float64")
    inputs = x, weight, builder.add_parameter((600,)), labels, row_weights
    options = {"transposed": transposed, "parameter": 0.1}
    graph.outputs = [graph.add_node("linear_cross_entropy", *inputs, **options)]
    outputs, _ = ExecutionPlan(graph, FLOAT64).forward(builder.arrays)
    assert_close(outputs[0], evaluate_graph(graph, builder.arrays)[0], FLOAT64)
    check_gradients(builder, list(graph.parameters))
