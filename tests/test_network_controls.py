"""Layers, training controls, losses, metrics, features, gradients and dropout samples."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, draw_normal
from network_data import assert_same_networks, copy_arrays, make_problem, reload
from sklearn import metrics
from test_network_steps import check_steps

import fastnn
from fastnn import Network, schedules
from fastnn import layers as nn
from fastnn._ops.activation_table import ACTIVATIONS
from fastnn.preprocessing import PCA, Standardize

X, Y = make_problem(rows=400, dtype=np.float64)
VALUES = make_problem("squared_error", rows=400, dtype=np.float64)[1]


def make_block(norm, activation="gelu", width=12):
    inner = [nn.Linear(20), nn.Activation(activation), nn.Dropout(0.2), nn.Linear(width)]
    return nn.Residual([norm, *inner])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", [nn.LayerNorm(), nn.RMSNorm(), nn.BatchNorm()], ids=repr)
def test_nested_blocks_match_the_reference(dtype, activation, norm):
    block = make_block(norm, activation)
    check_steps(dtype, [nn.Linear(12), nn.Residual([block]), block], learning_rate=0.002)


def test_clipping_matches_the_reference(dtype):
    check_steps(dtype, clip_norm=0.3, weighted=True)


def test_many_classes_use_the_fused_loss_and_match_the_reference():
    check_steps(np.float64, outputs=1100, weighted=True, loss_options={"label_smoothing": 0.1})
    network = Network(4).fit(X, Y, epochs=1, classes=range(1100))
    plans = [value.plan for value in network._model.cache.values() if hasattr(value, "step_work")]
    assert [node.operator for node in plans[0].graph.nodes] == ["linear", "linear_cross_entropy"]


def test_a_network_of_every_layer_learns_saves_and_resumes():
    codes = np.arange(400) % 10
    x, y = np.column_stack([codes, X]), VALUES[:, 0] + codes % 2
    branches = [[nn.Columns(0, 1), nn.Embedding(10, 3)], [nn.Columns(1), nn.Scale()]]
    hidden = [nn.Concatenate(branches), nn.Linear(12, bias=False), make_block(nn.LayerNorm())]

    def make():
        return Network(hidden, loss="squared_error", learning_rate=0.02, ema_decay=0.9, seed=0)

    whole, half = make().fit(x, y, epochs=30), make().fit(x, y, epochs=15)
    assert whole.evaluate(x, y)["r2"] > 0.97
    for resumed in (reload(half), pickle.loads(pickle.dumps(half))):
        assert_same_networks(resumed.fit(x, y, epochs=15), whole)
        assert resumed.settings == whole.settings
    assert "Residual((LayerNorm(), Linear(20), Activation('gelu')" in repr(whole)


def test_an_embedding_updates_only_the_rows_in_use_and_names_a_bad_index():
    x = np.arange(400).reshape(-1, 2) % 10
    network = Network([nn.Embedding(20, 4)], optimizer="adamw").fit(x, x[:, 0], epochs=0)
    before = network.weights[0].copy()
    network.fit(x, x[:, 0], epochs=1)
    assert before.dtype == np.float32
    assert (network.weights[0] != before).any(axis=1).tolist() == [True] * 10 + [False] * 10
    for call in (network.predict, lambda bad: network.fit(bad, x[:, 0])):
        with pytest.raises(IndexError, match="20"):
            call(np.where(x == 9, 20, x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Network([nn.Linear(4), 8]), "only layers"),
        (lambda: Network([nn.LayerNorm]), "only layers"),
        (lambda: Network([nn.Linear(4)], dropout=0.1), "dropout=0.1 applies only"),
        (lambda: Network([nn.Residual([nn.Linear(4)])]).fit(X, Y), "width of its input, 7"),
        (lambda: Network([nn.Columns(5, 9)]).fit(X, Y), "5:9"),
        (lambda: Network([nn.Embedding(9, 2)], input_dropout=0.5).fit(X, Y), "change its indices"),
        (lambda: nn.Linear(0), "units"),
        (lambda: nn.Linear(4, learning_rate_factor=-1), "learning_rate_factor"),
        (lambda: nn.Activation("swish"), "activation must be one of"),
        (lambda: nn.Activation("relu", 0.1), "parameter"),
        (lambda: nn.Dropout(1), "drop_prob"),
        (lambda: Network(ema_decay=1), "ema_decay"),
        (lambda: Network().fit(X, Y, epochs=0).configure(ema_decay=0.9), "ema_decay"),
        (lambda: Network().fit(X, Y, epochs=0).configure(loss="hinge"), "loss cannot change"),
        (lambda: Network(loss="huber", loss_options={"output_weight": [1]}).fit(X, X), "7 values"),
        (lambda: Network(loss=lambda s, t: 1.0).fit(X, Y), r"\(mean loss, gradient\)"),
        (lambda: Network(loss=lambda s, t: (1.0, s[0])).fit(X, Y), "scores' shape"),
        (lambda: Network(loss="hinge").fit(X, Y, validation=0.1, metric="roc_auc"), "metric must"),
        (lambda: Network().fit(X, Y, epochs=0).sample_predictions(X), "dropout"),
        (lambda: Network().fit(X, Y, epochs=0).compute_input_gradient(X, 3), "out of range"),
        (lambda: Network().fit(X, Y, schedule=schedules.StepSchedule(np.negative)), "at least 0"),
    ],
)
def test_errors_name_their_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def get_first_step(hidden, **settings):
    network = Network(hidden, optimizer="sgd", learning_rate=0.1, seed=0, **settings)
    before = copy_arrays(network.fit(X, Y, epochs=0))
    after = network.fit(X, Y, epochs=1, batch_size=400).parameters
    return before, {name: after[name] - before[name] for name in before}


def test_factors_scale_the_rate_and_the_decay_per_layer():
    weights, steps = get_first_step([nn.Linear(5), nn.Linear(4)])
    scaled_layer = nn.Sequential(
        [nn.Linear(5, learning_rate_factor=3)], learning_rate_factor=2, decay_factor=0.5
    )
    _, scaled = get_first_step([scaled_layer, nn.Linear(4, learning_rate_factor=0)], l2=0.2)
    decay = 0.1 * 0.5 * 0.2 * weights["dense0.weight"]
    np.testing.assert_allclose(scaled["dense0.weight"], 6 * (steps["dense0.weight"] - decay))
    np.testing.assert_allclose(scaled["dense0.bias"], 6 * steps["dense0.bias"])
    assert not scaled["dense1.weight"].any()


def test_the_average_is_of_the_weights_after_each_step():
    plain, averaged = (Network(4, ema_decay=decay, seed=0) for decay in (None, 0.5))
    expected = 0
    for step in range(20):
        decay = min(0.5, step / (step + 9))
        expected = decay * expected + (1 - decay) * plain.partial_fit(X[:50], Y[:50]).weights[0]
        np.testing.assert_allclose(averaged.partial_fit(X[:50], Y[:50]).weights[0], expected)


def test_a_step_schedule_sets_the_rate_of_every_step():
    network = Network(4, learning_rate=0.1, seed=0)
    schedule = schedules.linear(2, warmup=0.5, per_step=True)
    network.fit(X, Y, epochs=2, batch_size=100, shuffle=False, schedule=schedule)
    expected = Network(4, seed=0)
    for step, factor in enumerate([1 / 4, 3 / 4, *np.arange(11, 0, -2) / 12]):
        rows = slice(step % 4 * 100, step % 4 * 100 + 100)
        expected.configure(learning_rate=0.1 * factor).partial_fit(X[rows], Y[rows])
    np.testing.assert_allclose(network.weights[0], expected.weights[0])
    assert network.history["learning_rate"] == pytest.approx([0.1, 0.1 / 3])


def test_a_step_schedule_can_turn_off_decay_and_dropout():
    schedule = schedules.StepSchedule(lambda epochs: np.tile([1, 0, 0], (len(epochs), 1)))
    network = Network(4, l2=0.5, dropout=0.5, seed=0).fit(X, Y, schedule=schedule)
    np.testing.assert_allclose(network.weights[0], Network(4, seed=0).fit(X, Y).weights[0])


def compute_cross_entropy(scores, labels):
    return fastnn.softmax_cross_entropy(scores, labels)


@pytest.mark.parametrize("function", [compute_cross_entropy, fastnn.softmax_cross_entropy])
@pytest.mark.parametrize("weights", [None, np.arange(400) % 5])
def test_a_custom_loss_trains_like_the_native_one(function, weights):
    y, options = np.array(list("abc"))[Y], {"sample_weight": weights, "validation": 0.2}
    custom, native = (
        Network(8, loss=loss, dropout=0.1, seed=0).fit(X, y, epochs=2, **options)
        for loss in (function, "cross_entropy")
    )
    np.testing.assert_allclose(custom.predict_proba(X), native.predict_proba(X))
    assert custom.history["validation_loss"] == pytest.approx(native.history["validation_loss"])
    loaded = reload(custom)
    assert_same(loaded.predict(X), native.predict(X))
    with pytest.raises(ValueError, match=r"configure\(loss=function\)"):
        loaded.fit(X, y)
    assert_same_networks(loaded.configure(loss=function).fit(X, y), custom.fit(X, y))


def test_a_custom_loss_may_have_outputs_of_its_own():
    def compute_gaussian_loss(scores, targets):
        precision, error = np.exp(-2 * scores[:, 1]), scores[:, 0] - targets[:, 0]
        gradient = np.column_stack([precision * error, 1 - precision * error**2])
        return np.mean(precision * error**2 / 2 + scores[:, 1]), gradient / len(scores)

    y = X[:, 0] + 0.3 * draw_normal(400, seed=5)
    options = {"loss_options": {"output_count": 2}, "learning_rate": 0.03, "seed": 0}
    network = Network((), loss=compute_gaussian_loss, **options).fit(
        X, y, epochs=60, validation=0.1
    )
    assert np.exp(network.predict(X)[:, 1]).mean() == pytest.approx(0.3, abs=0.04)


def test_an_error_in_a_custom_loss_undoes_the_epoch():
    remaining_calls = iter(range(6))

    def fail_later(scores, targets):
        if next(remaining_calls, None) is None:
            raise ZeroDivisionError
        return fastnn.squared_error(scores, targets)

    network = Network(4, loss=fail_later, seed=0)
    with pytest.raises(ZeroDivisionError):
        network.fit(X, VALUES)
    assert_same_networks(
        network, Network(4, loss=fastnn.squared_error, seed=0).fit(X, VALUES, epochs=1)
    )


def test_output_weights_and_missing_targets():
    y = np.where(draw_normal(VALUES.shape, seed=1) > 0.5, np.nan, VALUES)
    options = {"output_weight": [1, 3, 0], "mask_missing": True}
    network = Network(loss="squared_error", loss_options=options, learning_rate=0.01, seed=0)
    before = network.fit(X, y, epochs=0).weights[1].copy()
    errors = network.fit(X, y, epochs=30, validation=0.1).predict(X) - y
    assert_same(network.weights[1][:, 2], before[:, 2])
    assert np.nanmean(errors[:, :2] ** 2) < 0.02
    results = network.evaluate(X, y)
    assert results["loss"] == pytest.approx(np.nansum(errors**2 * [1, 3, 0]) / 400)
    assert results["r2"] == pytest.approx(1 - np.mean(np.nanmean(errors**2, 0) / np.nanvar(y, 0)))


def test_missing_labels_of_a_multi_label_target():
    y = np.where(draw_normal(VALUES.shape, seed=1) > 0.5, np.nan, VALUES > 0)
    options = {"loss_options": {"mask_missing": True, "label_smoothing": 0.1}, "seed": 0}
    network = Network(loss="sigmoid_cross_entropy", learning_rate=0.01, **options)
    network.fit(X, y, epochs=30, validation=0.2, metric="roc_auc")
    assert network.history["validation_roc_auc"][-1] > 0.97
    assert network.evaluate(X, y)["accuracy"] > 0.9


@pytest.mark.parametrize("shape", [(), (2,)])
def test_several_quantiles(shape):
    x, levels = draw_normal((3000, 1)), [0.1, 0.5, 0.9]
    y = (100 * (x[:, 0] + draw_normal((*shape, 3000), seed=1))).T
    network = Network((), loss="quantile", loss_options={"quantile": levels}, learning_rate=0.02)
    predicted = reload(network.fit(x, y, epochs=20, schedule=schedules.cosine(20))).predict(x)
    assert predicted.shape == (3000, *shape, 3)
    assert abs(np.mean(y[..., None] < predicted, axis=0) - levels).max() < 0.02
    errors = y[..., None] - predicted
    expected = np.maximum(errors * levels, errors * np.subtract(levels, 1)).sum() / 3000
    r2 = metrics.r2_score(y, predicted[..., 1])
    assert network.evaluate(x, y) == pytest.approx({"loss": expected, "r2": r2})


@pytest.mark.parametrize("loss", ["sigmoid_cross_entropy", "squared_error"])
def test_an_autoencoder_predicts_values_of_the_shape_of_its_input(loss):
    images = 1 / (1 + np.exp(-X[:, :6].reshape(-1, 2, 3)))
    network = Network(16, loss=loss, learning_rate=0.01, seed=0).fit(images, images, epochs=60)
    assert abs(reload(network).predict(images) - images).mean() < 0.02
    assert network.evaluate(images, images)["r2"] > 0.97


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize(
    ("metric", "function"),
    [
        ("roc_auc", metrics.roc_auc_score),
        ("average_precision", metrics.average_precision_score),
        ("brier", metrics.brier_score_loss),
    ],
)
def test_early_stopping_on_a_metric_of_probabilities(task, metric, function):
    y = {"binary": Y > 0, "multiclass": Y, "multilabel": (VALUES > 0).astype(int)}[task]
    x, weights = np.round(X[:, :2]), 1 + np.arange(400) % 3  # with ties
    network = Network(loss="cross_entropy" if y.ndim == 1 else "sigmoid_cross_entropy", seed=0)
    network.fit(x, y, epochs=30, validation=(x, y, weights), metric=metric, patience=3)
    probabilities = network.predict_proba(x)[:, 1 if task == "binary" else slice(None)]
    actual = np.eye(3)[y] if task == "multiclass" else y
    if metric == "brier" and task != "binary":
        expected = np.average(((actual - probabilities) ** 2).sum(1), weights=weights)
    else:
        expected = function(actual, probabilities, sample_weight=weights)
    best = (min if metric == "brier" else max)(network.history[f"validation_{metric}"])
    assert best == pytest.approx(expected)


def test_a_metric_function_can_get_probabilities_and_weights():
    weights, options = 1 + np.arange(400) % 3, {"metric_input": "probabilities", "epochs": 1}
    network = Network(seed=0)
    network.fit(X, Y > 0, validation=(X, Y > 0, weights), metric=metrics.roc_auc_score, **options)
    expected = metrics.roc_auc_score(Y > 0, network.predict_proba(X)[:, 1], sample_weight=weights)
    assert network.history["validation_score"] == [expected]


@pytest.mark.parametrize("hidden", [(), (9, 8), [nn.Linear(12), make_block(nn.BatchNorm())]])
def test_features_are_the_input_of_the_output_layer(hidden):
    network = Network(hidden, loss="squared_error", preprocessing=Standardize()).fit(X, VALUES)
    scores = network.compute_features(X) @ network.weights[-1] + network.biases[-1]
    np.testing.assert_allclose(scores, network.scores(X), atol=1e-12)
    assert network.compute_features(X[:0]).shape == (0, len(network.weights[-1]))


@pytest.mark.parametrize("loss", ["cross_entropy", "hierarchical_softmax", "squared_error"])
@pytest.mark.parametrize("output", [None, 1, np.arange(20) % 3], ids=["default", "one", "per-row"])
def test_input_gradients_match_finite_differences(loss, output):
    x, y = 5 * X[:, :6].reshape(-1, 2, 3) + 1, 40 * VALUES if loss == "squared_error" else Y
    hidden, steps = (
        [nn.Linear(12), make_block(nn.BatchNorm())],
        [Standardize(), PCA(4, whiten=True)],
    )
    network = Network(hidden, loss=loss, preprocessing=steps, seed=0).fit(x, y)
    x, direction = x[:20], draw_normal((20, 2, 3), seed=1)
    slopes = (network.scores(x + 1e-5 * direction) - network.scores(x - 1e-5 * direction)) / 2e-5
    if output is None and loss == "squared_error":
        expected = slopes.sum(axis=1)
    else:
        expected = slopes[np.arange(20), network.predict(x) if output is None else output]
    gradient = network.compute_input_gradient(x, output)
    np.testing.assert_allclose((gradient * direction).sum(axis=(1, 2)), expected, atol=1e-6)


def test_dropout_samples_have_the_mean_and_variance_of_the_masks():
    network = Network(30, loss="squared_error", dropout=0.2, batch_norm=True, seed=0)
    before = copy_arrays(network.fit(X, VALUES[:, 0]))
    samples = network.sample_predictions(X[:5], sample_count=4000)
    terms = network.compute_features(X[:5]) * network.weights[-1][:, 0]
    np.testing.assert_allclose(samples.mean(0), network.predict(X[:5]), atol=0.05)
    np.testing.assert_allclose(samples.var(0), (terms**2).sum(1) / 4, rtol=0.15)
    assert_same(network.sample_predictions(X[:5], 3), samples[:3])
    assert not np.array_equal(network.sample_predictions(X[:5], 3, seed=1), samples[:3])
    assert_same(list(network.parameters.values()), list(before.values()))


def test_dropout_samples_of_a_classifier_are_probabilities():
    samples = Network(dropout=0.5).fit(X, Y, epochs=1).sample_predictions(X)
    assert samples.shape == (32, 400, 3)
    np.testing.assert_allclose(samples.sum(axis=2), 1)
