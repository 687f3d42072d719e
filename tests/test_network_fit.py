"""Fitting: validation, early stopping, schedules, weights, failures and Ctrl-C."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
from fresh_python import get_python_output, posix_only
from network_data import assert_same_arrays, assert_same_networks, copy_arrays, make_problem
from sklearn.metrics import accuracy_score, r2_score

from fastnn import Network, release_memory, schedules
from fastnn._training.losses import LOSSES
from fastnn.preprocessing import PCA, Standardize

FULL = {"batch_norm": True, "dropout": 0.2, "seed": 0}


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_learns(loss):
    x, y = make_problem(loss, rows=1200)
    network = Network(32, loss=loss, learning_rate=0.01, seed=0)
    network.fit(x[:1000], y[:1000], epochs=30, batch_size=50)
    predicted, results = network.predict(x[1000:]), network.evaluate(x[1000:], y[1000:])
    name, score = ("r2", r2_score) if "r2" in results else ("accuracy", accuracy_score)
    assert results[name] == pytest.approx(score(y[1000:], predicted), abs=1e-6)
    assert results[name] > 0.8


def test_consecutive_fits_equal_one_fit():
    x, y = make_problem()
    whole = Network(8, **FULL).fit(x, y, epochs=4, batch_size=16)
    pieces = Network(8, **FULL).fit(x, y, epochs=2, batch_size=16).partial_fit(x, y, batch_size=16)
    assert_same_networks(
        pickle.loads(pickle.dumps(pieces)).fit(x, y, epochs=1, batch_size=16), whole
    )


def test_unseeded_networks_differ():
    x, y = make_problem()
    first, second = (Network(8).fit(x, y, epochs=0) for _ in range(2))
    assert not np.array_equal(first.weights[0], second.weights[0])


@pytest.mark.parametrize(
    "metric", ["loss", "accuracy", lambda y, predicted: -np.mean(y != predicted)]
)
def test_early_stopping_restores_the_best_epoch(metric):
    x, y = make_problem(rows=200)
    y[:60] = np.random.default_rng(0).integers(3, size=60)  # noise to overfit
    seen = []
    network = Network(64, learning_rate=0.02, **FULL).fit(
        *(x[:100], y[:100]),
        epochs=500,
        validation=(x[100:], y[100:]),
        metric=metric,
        patience=4,
        callback=lambda network, record: seen.append(copy_arrays(network)),
    )
    name = "score" if callable(metric) else metric
    values = np.array(network.history[f"validation_{name}"])
    best = values.argmin() if metric == "loss" else values.argmax()
    assert len(values) == best + 5
    assert_same_arrays(network.parameters, seen[best])
    assert network.evaluate(x[100:], y[100:])["loss"] == network.history["validation_loss"][best]


@pytest.mark.parametrize("validates", [False, True])
def test_a_checkpoint_is_discarded_for_other_data(validates):
    def interrupt(network, record):
        if len(network.history["loss"]) == 100:
            raise KeyboardInterrupt

    def fit(y, **options):
        validation = (x, y) if validates else None
        return network.fit(x, y, epochs=300, validation=validation, patience=5, **options)

    x, y = make_problem(outputs=2)
    network = Network(16, learning_rate=0.01, seed=0)
    with pytest.raises(KeyboardInterrupt):
        fit(y, callback=interrupt)
    assert fit(1 - y).evaluate(x, 1 - y)["accuracy"] > 0.9


def test_none_and_zero_disable_options():
    x, y = make_problem()
    network = Network(3, preprocessing=None, batch_norm=None, dropout=0.1).configure(hidden=(3, 4))
    assert repr(network) == "Network((3, 4), dropout=0.1)"
    assert len(network.fit(x, y, validation=0, classes={0, 1, 2}).history) == 2
    with pytest.raises(TypeError, match="lr is no setting"):
        network.configure(lr=0.1)


def test_rows_held_out_reach_neither_the_weights_nor_the_preprocessing():
    x, y = make_problem("squared_error", rows=100)
    y[:, 0] = np.arange(100)
    held = []

    def record_rows(actual, predicted):
        held[:] = actual[:, 0].astype(int)
        return 0

    def fit(x):
        network = Network(8, loss="squared_error", preprocessing=[Standardize(), PCA(4)], **FULL)
        return network.fit(x, y, epochs=2, validation=0.2, metric=record_rows)

    clean = fit(x)
    assert len(set(held)) == 20
    x[held] += 100
    assert_same_arrays(fit(x).parameters, clean.parameters)


def test_callback_stops_and_configures():
    def callback(network, record):
        network.configure(learning_rate=record["learning_rate"] / 2)
        return np.int64(len(network.history["loss"])) == 3

    network = Network(4, learning_rate=0.5).fit(*make_problem(), callback=callback)
    assert network.history["learning_rate"] == [0.5, 0.25, 0.125]


def test_weights_assigned_in_a_callback_are_the_ones_trained():
    def callback(network, record):
        if len(network.history["loss"]) == 1:
            network.weights[0] = np.full((7, 4), 5.0)

    network = Network(4, seed=0).fit(*make_problem(), epochs=2, callback=callback)
    assert 0 < abs(network.weights[0] - 5).max() < 0.01


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (schedules.cosine(4), [1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2]),
        (schedules.linear(4, warmup=1), [0.5, 1, 2 / 3, 1 / 3]),
        (schedules.step(2, 0.1), [1, 1, 0.1, 0.1]),
        (schedules.exponential(0.5), [1, 0.5, 0.25, 0.125]),
    ],
)
def test_schedules_count_across_fits(schedule, factors):
    network = Network(4, learning_rate=0.1)
    for _ in range(2):
        network.fit(*make_problem(), epochs=2, schedule=schedule)
    assert network.history["learning_rate"] == pytest.approx(0.1 * np.array(factors))


def test_plateau():
    losses = [3, 2, 2.5, 2, 1, 1, math.nan, 1, 1, 1]
    schedule = schedules.plateau(patience=2)
    factors = [schedule(n, {"loss": [0] * n, "validation_loss": losses[:n]}) for n in range(11)]
    assert factors == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.125]


@pytest.mark.parametrize("loss", ["cross_entropy", "sigmoid_cross_entropy", "hierarchical_softmax"])
@pytest.mark.parametrize("form", ["dict", "list", "balanced"])
def test_class_weight_weighs_rows(loss, form):
    x, _ = make_problem()
    y = np.where(np.arange(96) < 24, "rare", "common")
    given = {"dict": {"rare": 2.0, "common": 2 / 3}, "list": [2 / 3, 2], "balanced": "balanced"}
    by_class = Network(8, loss=loss, seed=0).fit(x, y, class_weight=given[form])
    by_row = Network(8, loss=loss, seed=0).fit(x, y, sample_weight=np.where(y == "rare", 2, 2 / 3))
    assert_same_networks(by_class, by_row)


def test_a_batch_without_weight_makes_no_step():
    x, y = make_problem(rows=64)
    options = {"batch_size": 32, "shuffle": False}
    padded = Network(8, **FULL).fit(x, y, sample_weight=np.arange(64) < 32, **options)
    assert_same_networks(padded, Network(8, **FULL).fit(x[:32], y[:32], **options))


def test_progress_bar(capsys):
    Network(4).fit(*make_problem(), epochs=2)
    assert capsys.readouterr().err == ""
    Network(4).fit(*make_problem(), epochs=2, validation=0.25, progress=True)
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("100%", "144/144", "epoch=2", "val_accuracy"))


@pytest.mark.parametrize("batch_norm", [False, True])
def test_divergence_undoes_its_epoch(batch_norm):
    x, y = make_problem("squared_error")
    settings = {"loss": "squared_error", "optimizer": "sgd", "batch_norm": batch_norm, "seed": 0}
    network = Network(8, **settings).fit(x, y, epochs=1, batch_size=8)
    with pytest.raises(FloatingPointError, match=r"diverged in epoch 2.*learning rate"):
        network.configure(learning_rate=1e6).fit(x, y, batch_size=8)
    network.configure(learning_rate=1e-3).fit(x, y, epochs=1, batch_size=8)
    assert_same_networks(network, Network(8, **settings).fit(x, y, epochs=2, batch_size=8))


def test_divergence_that_only_validation_sees_is_undone_too():
    x, y = make_problem()
    network = Network((8, 8), optimizer="sgd", seed=0).fit(x, y, epochs=1)
    before = copy_arrays(network)
    with pytest.raises(FloatingPointError, match="diverged in epoch 2"):
        network.configure(learning_rate=1e20).fit(x, y, validation=0.2)
    assert_same_arrays(network.parameters, before)
    with pytest.raises(ZeroDivisionError):
        network.configure(learning_rate=1).fit(x, y, validation=0.2, metric=lambda *_: 1 / 0)
    assert_same_arrays(network.parameters, before)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_bad_features_are_named_and_change_nothing(bad, activation):
    x, y = make_problem(dtype=np.float64)
    corrupt = x.copy()
    corrupt[77, 5] = bad
    settings = {"activation": activation, "input_dropout": 0.5, "dtype": "float32", **FULL}
    network = Network(8, **settings)
    for _ in range(2):
        with pytest.raises(ValueError, match="row 77, column 5"):
            network.fit(corrupt, y, batch_size=8)
        network.fit(x, y, epochs=1)
    assert_same_networks(network, Network(8, **settings).fit(x, y, epochs=2))
    with pytest.raises(ValueError, match="row 77, column 5"):
        network.predict(corrupt)


def test_a_refused_first_fit_fixes_no_shape():
    x, y = make_problem()
    network = Network(4)
    with pytest.raises(ValueError, match="finite"):
        network.fit(x * np.nan, y)
    assert network.fit(x[:, :3], y > 0).weights[0].shape == (3, 4)


def interrupt_and_resume():
    """Runs in a new interpreter."""
    import signal

    x, y = make_problem(rows=40000, features=50)
    options = {"batch_size": 8, "validation": 0.1}
    network = Network((64, 64), **FULL).fit(x, y, epochs=0, **options)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGVTALRM, raise_interrupt)
    stops = []
    while len(stops) < 5:
        # On a slow build, a short interval expires before the first batch.
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02 * 2 ** stops.count(0))
        try:
            network.fit(x, y, epochs=1000, **options)
        except KeyboardInterrupt:
            stops.append(network._model.counters[1])
        network.predict(x[:5])
    assert any(0 < rows < 36000 for rows in stops), stops
    epochs = len(network.history["loss"]) + 1
    network.fit(x, y, epochs=1, **options)
    assert_same_networks(network, Network((64, 64), **FULL).fit(x, y, epochs=epochs, **options))
    print("same")


@posix_only
def test_an_interrupted_fit_stops_within_its_epoch_and_resumes_exactly():
    assert get_python_output("import test_network_fit as t; t.interrupt_and_resume()") == "same"


@pytest.mark.parametrize("stored", [np.float32, np.uint8])
def test_memory_grows_only_by_an_index(tmp_path, stored):
    def measure_peak(rows):
        x = np.memmap(tmp_path / str(rows), stored, "w+", shape=(rows, 40))
        x[:] = np.arange(rows)[:, None] % 200
        y = np.arange(rows) % 3
        steps = [Standardize()] if stored == np.uint8 else []
        release_memory()
        tracemalloc.start()
        try:
            network = Network(4, preprocessing=steps)
            network.fit(x, y, epochs=1, batch_size=512, validation=0.5, class_weight="balanced")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(1000)
    assert measure_peak(600_000) - measure_peak(200_000) < 400_000 * 16


X, Y = make_problem()
NAN_IN_ROW_77 = np.where(np.arange(96)[:, None] == 77, np.nan, X)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"hidden": (4, 0)}, {}, "hidden"),
        ({"hidden": 2.5}, {}, "hidden"),
        ({"activation": "swish"}, {}, "activation must be one of"),
        ({"dropout": 1.0}, {}, "dropout must be below 1"),
        ({"dropout": [0.1, 0.2]}, {}, "dropout needs one value, or 1"),
        ({"batch_norm": "yes"}, {}, "batch_norm"),
        ({"loss": "mse"}, {}, "loss must be one of"),
        ({"loss_options": {"margin": 1}}, {}, "only 'label_smoothing'"),
        ({"optimizer_options": {"momentum": 0.9}}, {}, "momentum"),
        ({"learning_rate": math.nan}, {}, "learning_rate"),
        ({"tree": "balanced"}, {}, "goes with loss"),
        ({"loss": "hierarchical_softmax", "tree": [[0, 1]]}, {}, "tree has 2 classes, but y has 3"),
        ({"dtype": "float16"}, {}, "dtype"),
        ({"preprocessing": [Standardize]}, {}, "preprocessing takes steps"),
        ({"batch_norm": True}, {"batch_size": 1}, "two rows"),
        ({}, {"batch_size": 0}, "batch_size"),
        ({}, {"x": X[:, 0]}, r"\(rows, features\)"),
        ({}, {"x": X[:0], "y": Y[:0], "classes": [0, 1]}, "no rows"),
        ({}, {"y": Y[:-1]}, r"96 rows, but y has shape \(95,\)"),
        ({}, {"y": X[:, 0]}, "squared_error"),
        ({}, {"y": np.where(Y, Y, np.nan)}, "missing"),
        ({}, {"y": ["a", None] * 48}, "missing"),
        ({}, {"y": ["a", np.nan] * 48}, "missing"),
        ({}, {"y": np.eye(3)[Y] + np.eye(3)[0]}, "sigmoid_cross_entropy"),
        ({"optimizer_options": {"regularised": False}}, {}, "regularised"),
        ({"hidden": (), "activation": "swish"}, {}, "activation"),
        ({"preprocessing": PCA()}, {"x": NAN_IN_ROW_77, "validation": 0.5}, "row 77"),
        ({}, {"validation": (X, Y * 0), "class_weight": {0: 0}}, "validation rows have no weight"),
        ({}, {"y": Y * 0}, "two or more"),
        ({}, {"y": np.ones((96, 3))}, "sum to 1"),
        ({}, {"classes": [0, 1]}, r"= 2 is not one of the model's 2 classes"),
        ({"loss": "binary_hinge"}, {}, "3 classes"),
        ({"loss": "poisson"}, {"y": X}, r"y\[0, 1\]"),
        ({"loss": "huber"}, {"y": np.where(Y, Y, np.nan)}, "nan"),
        ({"loss": "huber"}, {"class_weight": "balanced"}, "one label per row"),
        ({}, {"class_weight": {5: 1}}, "not classes"),
        ({}, {"sample_weight": -np.ones(96)}, r"sample_weight\[0\] .* got -1"),
        ({}, {"sample_weight": np.zeros(96)}, "all zeros"),
        ({}, {"validation": 1.0}, "leaves none"),
        ({}, {"validation": (X[:, :2], Y)}, "in validation: x must have rows of shape"),
        ({}, {"validation": (X * np.nan, Y)}, "in validation: x must be finite"),
        ({}, {"metric": "accuracy"}, "needs validation"),
        ({}, {"metric": "r2", "validation": 0.1}, "metric must be"),
        ({}, {"schedule": "cosine"}, r"schedules.cosine\(10\)"),
        ({}, {"schedule": schedules.cosine(3)}, "ends after 3 epochs"),
    ],
)
def test_errors_name_their_cause(settings, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Network(**settings).fit(**{"x": X, "y": Y, **options})
