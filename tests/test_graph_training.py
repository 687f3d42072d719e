"""TrainingPlan against steps that ExecutionPlan and fastnn.optim take one at a time."""

import numpy as np
import pytest
import scipy.sparse
from graph_helpers import GraphBuilder

import fastnn
from fastnn._graph import ExecutionPlan, StepOptions, StepStatus, TrainingPlan
from fastnn._native.runtime import UpdateRule

FLOAT64 = np.dtype(np.float64)
ROW_COUNT, BATCH_SIZE, LEARNING_RATE = 50, 16, 0.1
SGD = (UpdateRule.RULE_SGD, LEARNING_RATE, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, np.inf)


def build_classifier(operator="loss"):
    builder = GraphBuilder(ROW_COUNT)
    graph, rng = builder.graph, builder.rng
    x = builder.add_input((6,))
    labels = builder.add_input((), rng.integers(3, size=ROW_COUNT), "index")
    weights = builder.add_input((), rng.random(ROW_COUNT), "float64")
    hidden = graph.add_node("activation", builder.add_linear(x, 9, learning_rate_factor=0.5))
    scores = builder.add_linear(graph.add_node("dropout", hidden), 3)
    graph.outputs = [graph.add_node(operator, scores, labels, weights)]
    return builder


def train(builder, options, order=None, sources=None, **plan_options):
    graph, arrays, counters = builder.graph, builder.copy_arrays(FLOAT64), np.zeros(5)
    plan = TrainingPlan(
        graph, FLOAT64, arrays, {}, {}, BATCH_SIZE, weight_input=graph.inputs[2], **plan_options
    )
    sources = {name: (arrays[name], order) for name in graph.inputs} | (sources or {})
    return plan.run(sources, ROW_COUNT, counters, options), arrays, counters


def assert_same_parameters(graph, actual, expected):
    for name in graph.parameters:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("clip_norm", [np.inf, 0.3])
@pytest.mark.parametrize("mean_weight", [0.0, 0.4])
def test_steps_match_separate_calls(isa, clip_norm, mean_weight):
    builder = build_classifier()
    graph, order = builder.graph, builder.rng.permutation(ROW_COUNT)
    factors = np.array([[1.0, 1, 1], [0.5, 1, 1], [2, 1, 1]])
    options = StepOptions(SGD, 7, mean_weight, clip_norm, factors=factors)
    status, actual, counters = train(builder, options, order, min_batch_size=3)

    plan, expected = ExecutionPlan(graph, FLOAT64, list(graph.parameters)), dict(builder.arrays)
    total_loss = 0.0
    for step, rows in enumerate([order[:16], order[16:32], order[32:]]):
        batch = {name: builder.arrays[name][rows] for name in graph.inputs}
        weights = batch[graph.inputs[2]]
        (loss,), tape = plan.forward(expected | batch, 7 + step)
        gradients = plan.backward(
            tape, [np.array(weights.mean() / mean_weight if mean_weight else 1.0)]
        )
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
        rate = LEARNING_RATE * factors[step, 0] * min(1, clip_norm / norm)
        for name, spec in graph.parameters.items():
            expected[name] = expected[name] - rate * spec.learning_rate_factor * gradients[name]
        total_loss += weights.sum() * loss
    assert status == StepStatus.OK
    assert_same_parameters(graph, actual, expected)
    total_weight = builder.arrays[graph.inputs[2]].sum()
    np.testing.assert_allclose(counters, [3, ROW_COUNT, total_weight, total_loss, 0])


def test_csr_input_matches_dense_input(isa):
    builder = build_classifier()
    x = builder.graph.inputs[0]
    builder.arrays[x] *= builder.arrays[x] > 0.5
    _, expected, _ = train(builder, StepOptions(SGD))
    matrix = scipy.sparse.csr_array(builder.arrays[x])
    builder.graph = builder.graph.with_nodes(builder.graph.nodes, input_types={x: "csr"})
    source = matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    _, actual, _ = train(builder, StepOptions(SGD), sources={x: source})
    assert_same_parameters(builder.graph, actual, expected)


def test_custom_loss_matches_the_built_in_one():
    def compute_loss(scores, targets, weights):
        return fastnn.softmax_cross_entropy(scores, targets[:, 0], sample_weight=weights)

    _, expected, _ = train(build_classifier(), StepOptions(SGD))
    builder = build_classifier("custom_loss")
    _, actual, _ = train(builder, StepOptions(SGD), loss_function=compute_loss)
    assert_same_parameters(builder.graph, actual, expected)
    with pytest.raises(ZeroDivisionError):
        train(builder, StepOptions(SGD), loss_function=lambda *_: 1 / 0)


def test_non_finite_feature_stops_before_its_batch():
    builder = build_classifier()
    builder.arrays[builder.graph.inputs[0]][40, 2] = np.nan
    status, _, counters = train(builder, StepOptions(SGD))
    assert (status, *counters[:2]) == (StepStatus.INVALID_INPUT, 2, 32)


def test_hierarchical_softmax_updates_only_visited_nodes(isa):
    tree = fastnn.HierarchicalSoftmax.Tree.balanced(200)
    builder = GraphBuilder(ROW_COUNT)
    graph = builder.graph
    x = builder.add_input((6,))
    labels = builder.add_input((), builder.rng.integers(3, size=ROW_COUNT), "index")
    weights = builder.add_input((), np.ones(ROW_COUNT), "float64")
    weight, bias = (builder.add_parameter(shape, sparse=True) for shape in [(199, 6), (199,)])
    depth = int(tree.depths.max())
    graph.outputs = [
        graph.add_node("hierarchical_softmax", x, weight, bias, labels, weights, max_depth=depth)
    ]
    _, actual, _ = train(builder, StepOptions(SGD), class_tree=tree)

    expected = builder.copy_arrays(FLOAT64)
    layer = fastnn.HierarchicalSoftmax.from_arrays(tree, expected[weight], expected[bias])
    for start in range(0, ROW_COUNT, BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        _, (_, nodes, dw, db) = layer.loss(expected[x][rows], expected[labels][rows])
        expected[weight][nodes] -= LEARNING_RATE * dw
        expected[bias][nodes] -= LEARNING_RATE * db
    assert_same_parameters(graph, actual, expected)


def test_tracing_for_more_threads_changes_no_result():
    builder = GraphBuilder(600)
    graph = builder.graph
    scores = builder.add_linear(builder.add_batch_norm(builder.add_input((200,))), 300)
    graph.outputs = [
        graph.add_node("loss", scores, builder.add_input((300,)), kind="squared_error")
    ]
    events, results = np.zeros((10000, 5), np.int64), []
    for options in ({}, {"trace_events": events, "traced_thread_count": 16}):
        arrays = builder.copy_arrays(FLOAT64)
        sources = {name: (arrays[name], None) for name in graph.inputs}
        plan = TrainingPlan(graph, FLOAT64, arrays, {}, {}, 300)
        plan.run(sources, 600, np.zeros(5), StepOptions(SGD, **options))
        results.append(arrays)
    for name in graph.parameters:
        np.testing.assert_array_equal(results[0][name], results[1][name])
    job_thread_counts = events[events[:, 1] == -2, 2]
    assert 2 < job_thread_counts.max() <= 16
