"""Weights as repeat counts, the target's unit, batch norm's statistics and the validation split."""

import numpy as np
import pytest
from helpers import assert_same, draw_normal
from network_data import assert_same_networks, make_problem, reload

from fastnn import Network, schedules
from fastnn.preprocessing import PCA, Standardize

X = draw_normal((2000, 3), np.float32)
LABELS = X[:, 0] > X[:, 1]
REGRESSION_LOSSES = ["squared_error", "absolute_error", "quantile"]


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("loss", ["cross_entropy", "hierarchical_softmax"])
def test_balanced_classes_get_equal_probability_in_small_batches(batch_size, loss):
    x, y = np.ones((2000, 1)), np.arange(2000) % 100 == 0
    network = Network((), loss=loss, learning_rate=0.003, seed=0)
    options = {"class_weight": "balanced", "schedule": schedules.cosine(20)}
    network.fit(x, y, epochs=20, batch_size=batch_size, **options)
    assert network.predict_proba(x[:1])[0, 1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("by_class", [False, True])
def test_weights_count_across_single_row_pieces(by_class):
    network = Network((), learning_rate=0.003, seed=0)
    for row in range(1500):
        label = row % 10 == 0
        options = {"class_weight": "balanced"} if by_class else {"sample_weight": [1 + 8 * label]}
        network.partial_fit([[1.0]], [label], classes=[False, True], **options)
    assert network.predict_proba([[1.0]])[0, 1] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("loss", ["cross_entropy", "squared_error"])
def test_a_weight_equals_repeating_the_row(loss):
    x, y = make_problem(loss, dtype=np.float64)
    counts = np.arange(96) % 4
    settings = {"batch_norm": True, "preprocessing": Standardize(), "optimizer": "sgd", "l2": 0.1}
    weighted, repeated = (
        Network(8, loss=loss, learning_rate=0.1, seed=0, **settings) for _ in "ab"
    )
    weighted.fit(x, y, sample_weight=counts, batch_size=200)
    repeated.fit(x.repeat(counts, 0), y.repeat(counts, 0), batch_size=200)
    np.testing.assert_allclose(weighted.scores(x), repeated.scores(x), atol=1e-9)
    expected = repeated.evaluate(x.repeat(counts, 0), y.repeat(counts, 0))
    assert weighted.evaluate(x, y, counts) == pytest.approx(expected)


@pytest.mark.parametrize("filler", [-999, np.nan])
@pytest.mark.parametrize("loss", ["cross_entropy", "hierarchical_softmax", "huber"])
def test_rows_without_weight_are_absent(filler, loss):
    x, y = make_problem(loss, rows=300)
    is_present, y = np.arange(300) % 3 > 0, y.astype(np.float32)
    x[~is_present], y[~is_present] = filler, filler
    settings = {"batch_norm": True, "dropout": 0.1, "preprocessing": Standardize(), "seed": 0}
    options = {"epochs": 3, "batch_size": 16, "validation": 0.2}
    padded = Network(8, loss=loss, **settings).fit(x, y, sample_weight=is_present, **options)
    clean = Network(8, loss=loss, **settings).fit(x[is_present], y[is_present], **options)
    np.testing.assert_allclose(padded.scores(x[is_present]), clean.scores(x[is_present]), atol=1e-5)
    expected = padded.evaluate(x[is_present], y[is_present])
    assert padded.evaluate(x, y, is_present) == pytest.approx(expected)
    before = reload(padded)
    assert_same_networks(padded.partial_fit(x[:1], y[:1], sample_weight=[0]), before)


@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize(("shift", "scale"), [(3e5, 5e4), (0, 1e-7), ([0, 3e5], [1e-3, 5e4])])
def test_results_do_not_depend_on_the_unit_of_the_target(loss, optimizer, shift, scale):
    x = X.astype(np.float64)
    settings = {"loss": loss, "optimizer": optimizer, "l2": 1e-3, "clip_norm": 1, "seed": 0}
    unit = Network(16, **settings).fit(x, x[:, :2], epochs=2)
    scaled = Network(16, **settings).fit(x, shift + scale * x[:, :2], epochs=2)
    np.testing.assert_allclose((scaled.predict(x) - shift) / scale, unit.predict(x), atol=1e-6)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson"])
@pytest.mark.parametrize(("shift", "scale"), [(3e5, 5e4), (1e25, 1e24), (1e-5, 1e-6)])
def test_any_unit_is_learned_and_the_public_weights_are_in_it(loss, shift, scale):
    y = shift + scale * X[:, 0].astype(np.float64)
    network = Network(loss=loss, seed=0).fit(X, y, epochs=30)
    results = network.evaluate(X, y)
    assert results["r2"] > 0.97
    if loss == "squared_error":
        assert network.history["loss"][-1] == pytest.approx(results["loss"], rel=0.3)
    (w0, w1), (b0, b1) = network.weights, network.biases
    expected = np.maximum(X @ w0 + b0, 0) @ w1 + b1
    np.testing.assert_allclose(network.scores(X), expected, rtol=1e-4)


def test_a_target_far_from_zero_gets_float64():
    y = 1.7e9 + X[:, 0].astype(np.float64)
    assert Network(loss="squared_error", seed=0).fit(X, y, epochs=30).evaluate(X, y)["r2"] > 0.98


def test_a_constant_target_is_met_and_fixes_no_unit():
    network = Network(loss="squared_error", seed=0).fit(X[:100], np.full(100, 7e4))
    np.testing.assert_allclose(network.predict(X), 7e4, rtol=0.01)
    for _ in range(30):
        network.partial_fit(X, 3e5 + 5e4 * X[:, 0])
    assert network.evaluate(X, 3e5 + 5e4 * X[:, 0])["r2"] > 0.98


def test_outliers_do_not_set_the_unit_of_a_robust_loss():
    y = np.where(np.arange(2000) % 100, X[:, 0], 1e9)
    network = Network(loss="absolute_error", seed=0).fit(X, y, epochs=30)
    assert network.evaluate(X, X[:, 0])["r2"] > 0.98


@pytest.mark.parametrize(("shift", "scale"), [(3e5, 5e4), (0, 1e-5)])
def test_a_later_fit_may_have_another_unit(shift, scale):
    network = Network(loss="squared_error", seed=0).fit(X, X[:, 0], epochs=2)
    y = shift + scale * X[:, 0]
    assert network.fit(X, y, epochs=30).evaluate(X, y)["r2"] > 0.98


@pytest.mark.parametrize("ema_decay", [None, 0.9])
@pytest.mark.parametrize("placeholder", [np.zeros(50), np.ones(1), X[:50, 0]], ids=len)
def test_training_starts_from_assigned_weights_in_the_unit_of_the_target(ema_decay, placeholder):
    y = 3e5 + 5e4 * X[:, 0]
    network = Network((), loss="squared_error", learning_rate=1e-6, ema_decay=ema_decay)
    network.fit(X[: len(placeholder)], placeholder, epochs=0)
    network.weights = [[[5e4], [0], [0]]]
    network.biases[0][:] = 3e5
    for each in (reload(network), network):
        assert each.fit(X, y, epochs=1).evaluate(X, y)["r2"] > 0.9999


@pytest.mark.parametrize("row_count", [300, 258, 2000])
@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_batch_norm_statistics_fit_the_final_weights(row_count, ema_decay):
    x, y = X[:row_count] + 100, LABELS[:row_count]
    network = Network(batch_norm=True, learning_rate=0.05, ema_decay=ema_decay, seed=0).fit(x, y)
    assert network.evaluate(x, y)["accuracy"] > 0.95
    inputs = x @ network.weights[0] + network.biases[0]
    error = (network.parameters["norm0.running_mean"] - inputs.mean(0)) / inputs.std(0)
    assert abs(error).max() < (0.15 if row_count > 1024 else 1e-2)


@pytest.mark.parametrize("last_piece", [2, 30])
def test_batch_norm_statistics_follow_small_pieces(last_piece):
    x, network = X + 100, Network(batch_norm=True, learning_rate=0.02, seed=0)
    for start in range(0, 1800, 30):
        network.partial_fit(x[start : start + 30], LABELS[start : start + 30])
    network.partial_fit(x[-last_piece:], LABELS[-last_piece:], classes=[False, True])
    assert network.evaluate(x, LABELS)["accuracy"] > 0.93


@pytest.mark.parametrize("loss", ["cross_entropy", "squared_error"])
def test_estimates_from_a_tiny_first_piece_are_refined(loss):
    x = X * np.float32([1e-3, 1e3, 1e3])
    y, classes = (LABELS, [False, True]) if loss == "cross_entropy" else (5e4 * X[:, 0], None)
    network = Network(16, loss=loss, learning_rate=0.003, preprocessing=Standardize(), seed=0)
    for row in range(2000):
        network.partial_fit(x[row : row + 1], y[row : row + 1], classes=classes)
        network = reload(network) if row in (0, 500) else network
    assert list(network.evaluate(x, y).values())[1] > 0.97
    assert network.preprocessing[0].n_samples_seen_ == 1000


def test_pca_keeps_its_width_while_it_is_refined():
    network = Network(8, preprocessing=PCA(0.6), seed=0).partial_fit(
        X[:200] * [1, 1, 9], LABELS[:200]
    )
    network.partial_fit(X[200:] * [9, 9, 1], LABELS[200:])
    assert (network.preprocessing[0].n_features_out_, network.weights[0].shape) == (1, (1, 8))
    with pytest.raises(ValueError, match="n_components"):
        Network(preprocessing=PCA()).partial_fit(X[:2], [0, 1])


def fit_and_get_held_rows(network, ids, fraction=0.2):
    """The target of each row is its id."""
    held = []

    def record_rows(actual, predicted):
        held[:] = actual.astype(int)
        return 0

    network.fit(X[ids], ids.astype(float), epochs=1, validation=fraction, metric=record_rows)
    return set(held)


@pytest.mark.parametrize(
    ("ids", "fraction", "held_count"),
    [
        (np.arange(1001), 0.2, 200),
        (np.arange(1001)[::-1], 0.2, 200),
        (np.arange(2000), 0.2, 400),
        (np.arange(0, 1000, 2), 0.1, 50),
        (np.arange(1000), 0.5, 200),
    ],
    ids=["appended", "reordered", "doubled", "subset", "larger-fraction"],
)
def test_no_trained_row_is_held_out_later(ids, fraction, held_count):
    network = Network(4, loss="squared_error", seed=0)
    trained = set(range(1000)) - fit_and_get_held_rows(network, np.arange(1000))
    network = reload(network)
    held = fit_and_get_held_rows(network, ids, fraction)
    assert len(held) == held_count
    assert not held & trained
    assert fit_and_get_held_rows(network, ids, fraction) == held


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("positive_count", [2, 10])
def test_the_split_is_stratified(seed, positive_count):
    held = []
    metric = lambda actual, _: held.append(actual) or 0  # noqa: E731
    y = np.arange(200) < positive_count
    Network(2, seed=seed).fit(np.ones((200, 1)), y, epochs=1, validation=0.1, metric=metric)
    assert_same(np.bincount(held[0]), np.array([19, 1]))


def test_validation_accuracy_follows_class_weight():
    x, y = np.ones((200, 1)), np.arange(200) < 10
    network = Network(2).fit(x, y, epochs=1, validation=(x, y), class_weight="balanced")
    assert network.history["validation_accuracy"] == [pytest.approx(0.5)]
