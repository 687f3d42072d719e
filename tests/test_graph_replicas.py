"""Training steps whose batches are divided among replicas, against undivided steps."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from fresh_python import get_python_output, linux_only
from graph_helpers import GraphBuilder

import fastnn
from fastnn._graph import StepOptions, StepStatus, TrainingPlan, replicas, training
from fastnn._native.runtime import UpdateRule

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
MOMENTUM = (UpdateRule.RULE_MOMENTUM, 0.05, 0.9, 0.0, 0.0, 1e-3, 1e-2, 0.0, np.inf)
CLASS_COUNT = 5


@pytest.fixture(autouse=True)
def replicate_small_steps(monkeypatch):
    monkeypatch.setattr(replicas, "OVERHEAD_CYCLES", 0)
    monkeypatch.setattr(replicas, "BATCH_NORM_OVERHEAD_CYCLES", 0)
    yield
    fastnn.set_num_threads(None)


def build_classifier(row_count, body, is_weighted=False, width=42, **loss_options):
    builder = GraphBuilder(row_count)
    graph, rng = builder.graph, builder.rng
    x = builder.add_input((12,))
    labels = builder.add_input((), rng.integers(CLASS_COUNT, size=row_count), "index")
    weights = builder.add_input((), rng.random(row_count), "float64")
    builder.is_weighted = is_weighted
    hidden = builder.add_linear(x, width, learning_rate_factor=0.5)
    if body == "batch_norm":
        for next_width in (27, 9):
            hidden = graph.add_node("activation", builder.add_batch_norm(hidden))
            hidden = builder.add_linear(
                graph.add_node("dropout", hidden, drop_prob=0.2), next_width
            )
    elif body == "frozen_batch_norm":
        hidden = builder.add_batch_norm(hidden, training=False)
    elif body == "planes":
        hidden = builder.add_batch_norm(graph.add_node("reshape", hidden, shape=(6, 7)))
        hidden = graph.add_node("reshape", hidden, shape=(42,))
    elif body == "residual":
        branch = graph.add_node("layer_norm", hidden, builder.add_parameter((width,), 1.0, 0.1))
        branch = graph.add_node("activation", builder.add_linear(branch, width), function="gelu")
        hidden = graph.add_node("add", hidden, graph.add_node("dropout", branch, drop_prob=0.3))
    scores = builder.add_linear(hidden, CLASS_COUNT)
    class_weights = None
    if loss_options.pop("has_class_weights", False):
        class_weights = builder.add_parameter((CLASS_COUNT,), 2.0, 0.3, trainable=False)
    graph.outputs = [graph.add_node("loss", scores, labels, weights, class_weights, **loss_options)]
    return builder


def train(builder, batch_size, dtype=FLOAT64, optimizer=MOMENTUM, sources=None, **options):
    """Returns the status, and every array that the steps write."""
    graph, arrays, counters = builder.graph, builder.copy_arrays(dtype), np.zeros(5)
    moments = {name: np.zeros_like(arrays[name]) for name in graph.parameters}
    averages = {name: arrays[name].copy() for name in graph.parameters}
    plan = TrainingPlan(
        *(graph, dtype, arrays, moments, {}, batch_size),
        min_batch_size=4,
        weight_input=graph.inputs[2],
        averages=averages,
    )
    order = np.random.default_rng(0).permutation(builder.batch_size)
    all_sources = {name: (arrays[name], order) for name in graph.inputs} | (sources or {})
    if not builder.is_weighted:
        del all_sources[graph.inputs[2]]
    options = StepOptions(optimizer, 3, average_decay=0.9, measures_penalty=True, **options)
    status = plan.run(all_sources, builder.batch_size, counters, options)
    results = [counters, *(arrays[name] for name in graph.parameters), *averages.values()]
    if status == StepStatus.OK:
        results += plan.gradients.values()
    return status, np.concatenate([array.ravel() for array in results])


def assert_replicas_change_only_rounding(builder, batch_size, **options):
    status, actual = train(builder, batch_size, **options)
    _, expected = train(builder, batch_size, allows_replicas=False, **options)
    assert status == StepStatus.OK
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)
    assert not np.array_equal(actual, expected), "the batches were not divided"


BODIES = ["plain", "batch_norm", "frozen_batch_norm", "planes", "residual"]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(
    ("row_count", "batch_size"),
    [(100, 25), (102, 33), (110, 33), (900, 401), (1200, 800), (7000, 7000)],
)
def test_steps_match_undivided_steps(isa, body, row_count, batch_size):
    assert_replicas_change_only_rounding(build_classifier(row_count, body), batch_size)


@pytest.mark.parametrize(
    "loss_options",
    [
        {"is_weighted": True},
        {"has_class_weights": True},
        {"ignore_index": 2},
        {"is_weighted": True, "has_class_weights": True, "parameter": 0.1},
        {"kind": "hinge", "parameter": 1.0, "reduction": "sum", "gain": 0.01},
    ],
    ids=str,
)
def test_loss_is_normalized_over_the_whole_batch(isa, loss_options):
    assert_replicas_change_only_rounding(build_classifier(150, "plain", **loss_options), 50)


@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 0.1},
        {"optimizer": (*MOMENTUM[:-1], 0.5)},
        {"optimizer": None},
        {"factors": np.array([[1.0, 1, 1], [0.5, 2, 0.5], [2, 0, 0]])},
    ],
    ids=["clipping", "max_norm", "gradient_only", "schedule"],
)
def test_update_options_match_undivided_steps(isa, options):
    assert_replicas_change_only_rounding(build_classifier(150, "batch_norm"), 50, **options)


def test_rows_of_weight_zero_can_fill_a_replica_or_a_batch():
    builder = build_classifier(150, "plain", is_weighted=True)
    weights = builder.arrays[builder.graph.inputs[2]]
    weights[:80] = 0
    sources = {builder.graph.inputs[2]: (weights, None)}
    assert_replicas_change_only_rounding(builder, 50, sources=sources, mean_weight=weights.mean())


def test_weighted_batch_norm_is_not_divided():
    builder = build_classifier(100, "batch_norm", is_weighted=True)
    np.testing.assert_array_equal(
        train(builder, 50)[1], train(builder, 50, allows_replicas=False)[1]
    )


def test_csr_input_matches_undivided_steps(isa):
    builder = build_classifier(100, "plain")
    x = builder.graph.inputs[0]
    matrix = scipy.sparse.csr_array(builder.arrays[x] * (builder.arrays[x] > 0.5))
    builder.graph = builder.graph.with_nodes(builder.graph.nodes, input_types={x: "csr"})
    source = matrix.data, matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    assert_replicas_change_only_rounding(builder, 50, sources={x: source})


def test_batch_norm_statistics_survive_a_mean_far_above_the_spread(isa):
    builder = GraphBuilder(60)
    graph, rng = builder.graph, builder.rng
    values = (1e4 + rng.standard_normal((60, 3)) * [1, 0.01, 0]).astype(np.float32)
    x = builder.add_batch_norm(builder.add_input((3,), values), decay=0.0)
    graph.outputs = [graph.add_node("loss", x, builder.add_input((3,)), kind="squared_error")]
    arrays = builder.copy_arrays(FLOAT32)
    sources = {name: (arrays[name], None) for name in graph.inputs}
    TrainingPlan(graph, FLOAT32, arrays, {}, {}, 60).run(
        sources, 60, np.zeros(5), StepOptions(None)
    )
    mean, variance = (arrays[name] for name in graph.nodes[0].inputs[3:5])
    np.testing.assert_allclose(mean, values.mean(0, FLOAT64), rtol=1e-7)
    np.testing.assert_allclose(variance, values.var(0, FLOAT64, ddof=1), rtol=1e-6)


@pytest.mark.parametrize("batch_size", [50, 800])
@pytest.mark.parametrize("body", ["batch_norm", "residual"])
def test_results_are_bitwise_identical_on_any_thread_count(isa, body, batch_size):
    builder, results = build_classifier(4000, body), []
    for thread_count in (1, 2, 3, 8):
        fastnn.set_num_threads(thread_count)
        results.append(train(builder, batch_size, FLOAT32, clip_norm=1.0)[1])
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])


@pytest.mark.parametrize("body", ["batch_norm", "residual"])
def test_replicas_that_take_turns_with_parallel_kernels_give_the_same_result(
    isa, body, monkeypatch
):
    builder = build_classifier(760, body, width=240)
    expected = train(builder, 380, FLOAT32)[1]
    assert not np.array_equal(expected, train(builder, 380, FLOAT32, allows_replicas=False)[1])
    monkeypatch.setattr(training, "STEP_CYCLES_PER_THREAD", 1)
    fastnn.set_num_threads(8)
    np.testing.assert_array_equal(train(builder, 380, FLOAT32)[1], expected)


def test_concurrent_training_with_more_threads_than_cores_gives_the_same_result():
    builder = build_classifier(4000, "batch_norm")
    fastnn.set_num_threads(4 * os.cpu_count())
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(lambda _: train(builder, 400, FLOAT32)[1], range(9)))
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])


@pytest.mark.parametrize("position", [100, 149])
@pytest.mark.parametrize(
    ("value", "expected_status"), [(np.nan, StepStatus.INVALID_INPUT), (1e300, StepStatus.DIVERGED)]
)
def test_failure_in_either_replica_stops_before_its_batch(position, value, expected_status):
    builder = build_classifier(200, "batch_norm")
    row = np.random.default_rng(0).permutation(200)[position]
    builder.arrays[builder.graph.inputs[0]][row, 3] = value
    status, actual = train(builder, 50)
    assert (status, *actual[:2]) == (expected_status, 2, 100)
    expected = train(builder, 50, allows_replicas=False)[1]
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


@linux_only
def test_replicas_start_the_workers_in_a_new_process():
    code = """
        import os
        import numpy as np
        import fastnn

        fastnn.set_num_threads(2)
        x = np.random.default_rng(0).standard_normal((180, 20), np.float32)
        thread_count = len(os.listdir("/proc/self/task"))
        fastnn.Network((64, 64)).fit(x, x[:, 0] > 0, epochs=1, batch_size=180)
        print(len(os.listdir("/proc/self/task")) - thread_count)
    """
    assert get_python_output(code) == "1"
