"""TabularClassifier and TabularRegressor."""

import _thread
import pickle
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_same, draw_normal
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn_data import use_dask_backend

import fastnn
from fastnn._tabular import training
from fastnn._tabular.calibration import fit_recipe_weights
from fastnn.sklearn import TabularClassifier, TabularRegressor

QUICK = {"n_members": 2, "epochs": 3, "hidden_layer_sizes": [16], "random_state": 0}


def make_table(row_count, seed=0):
    """Return a table with all kinds of columns, and a signal to which each kind contributes."""
    rng = np.random.default_rng(seed)
    size, city = rng.lognormal(size=row_count), rng.integers(30, size=row_count)
    day = pd.Timestamp("2022-01-03") + pd.to_timedelta(rng.integers(700, size=row_count), "D")
    hours, is_member = rng.integers(100, size=row_count), rng.random(row_count) < 0.5
    is_missing = rng.random(row_count) < 0.2
    frame = pd.DataFrame(
        {
            "size": np.where(is_missing, np.nan, size),
            "city": [f"City {index}" for index in city],
            "day": day,
            "delay": pd.to_timedelta(hours, "h"),
            "is_member": is_member,
            "constant": 1,
            "identifier": [f"id{seed}-{row}" for row in range(row_count)],
        }
    )
    signal = np.where(is_missing, 2, np.sin(2 * np.log(size))) + np.cos(city) + hours / 40
    return frame, signal + 1.5 * (day.day_of_week >= 5) - 1.0 * is_member - 1.5


X, SIGNAL = make_table(1500)
X_TEST, SIGNAL_TEST = make_table(3000, seed=1)


@pytest.fixture(scope="module")
def regressor():
    return TabularRegressor(random_state=0).fit(X, 3e5 + 5e4 * SIGNAL)


@pytest.fixture(scope="module")
def classifier():
    labels = np.where(SIGNAL + np.random.default_rng(2).logistic(size=len(X)) > 0, "yes", "no")
    return TabularClassifier(random_state=0).fit(X, labels)


@parametrize_with_checks([TabularClassifier(1, epochs=20), TabularRegressor(1, epochs=20)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_regressor_uses_every_kind_of_column(regressor):
    assert regressor.score(X_TEST, 3e5 + 5e4 * SIGNAL_TEST) > 0.98
    assert 0.95 < r2_score(3e5 + 5e4 * SIGNAL, regressor.oof_predictions_) < 1
    kinds = ["number", "category", "date", "duration", "category", "ignored", "ignored"]
    assert regressor.column_types_ == dict(zip(X, kinds, strict=True))
    mean, deviation = regressor.predict(X_TEST, return_std=True)
    assert_allclose(mean, regressor.predict(X_TEST))
    assert_allclose(deviation, regressor.predict_members(X_TEST).std(axis=0))
    assert deviation.min() > 0


def test_probabilities_are_calibrated(classifier):
    probabilities, expected = classifier.predict_proba(X_TEST)[:, 1], 1 / (1 + np.exp(-SIGNAL_TEST))
    for rows in np.array_split(probabilities.argsort(), 5):
        assert abs(probabilities[rows].mean() - expected[rows].mean()) < 0.06
    assert abs(probabilities - expected).mean() < abs(expected.mean() - expected).mean() / 2
    assert classifier.predict_members(X_TEST).shape == (6, len(X_TEST), 2)


def test_recipe_weights_undo_overconfidence_and_ignore_noise():
    logits = np.c_[np.zeros(20_000), draw_normal(20_000)]
    labels = (logits[:, 1] + np.random.default_rng(1).logistic(size=20_000) > 0).astype(np.int64)
    scores = np.stack([2 * logits, draw_normal(logits.shape, seed=2)])
    assert_allclose(
        fit_recipe_weights("cross_entropy", scores, np.zeros(2), labels, None), [0.5, 0], atol=0.03
    )


@pytest.mark.parametrize("repeat_count", [1, 5])
def test_out_of_fold_probabilities_do_not_leak(repeat_count):
    x, y = draw_normal((200, 8)), np.random.default_rng(1).integers(2, size=200)
    x, y = x.repeat(repeat_count, axis=0), y.repeat(repeat_count)
    model = TabularClassifier(random_state=0).fit(x, y)
    assert 0.65 < log_loss(y, model.oof_probabilities_) < 0.71


def test_prediction_inputs(regressor):
    table, expected = X_TEST[:20], regressor.predict(X_TEST[:20])
    changed = table.iloc[:, ::-1].assign(city=" " + table["city"].str.upper(), extra=0)
    for rows in (changed, pl.from_pandas(changed), pa.table(changed), table.to_dict("records")):
        assert_same(regressor.predict(rows), expected)
    assert_same(regressor.predict(table.iloc[3].to_dict()), expected[3:4])
    assert regressor.predict(table[:0]).shape == (0,)
    unseen = regressor.predict(table.assign(city="Atlantis", delay=None, is_member=None))
    assert abs(unseen - expected).max() < 5e4 * 4
    assert_same(pickle.loads(pickle.dumps(regressor)).predict(table), expected)


def test_result_does_not_depend_on_threads_or_library():
    thread_count, results = fastnn.get_num_threads(), []
    try:
        for count, table in ((1, X), (3, pl.from_pandas(X))):
            fastnn.set_num_threads(count)
            results.append(TabularRegressor(**QUICK).fit(table, SIGNAL).predict(X_TEST))
    finally:
        fastnn.set_num_threads(thread_count)
    assert_same(*results)


def test_rows_of_weight_zero_are_absent():
    corrupt = X.astype({"size": object})
    corrupt.loc[:99, "size"], corrupt.loc[:99, "city"] = "n/a", "Atlantis"
    weights = np.arange(len(X)) >= 100
    model = TabularRegressor(**QUICK).fit(corrupt, np.where(weights, SIGNAL, np.nan), weights)
    expected = TabularRegressor(**QUICK).fit(X[100:], SIGNAL[100:])
    assert_same(model.predict(X_TEST), expected.predict(X_TEST))
    assert_same(model.oof_predictions_, np.append([np.nan] * 100, expected.oof_predictions_))


def test_class_weights_are_repeat_counts():
    x, y = np.ones((1000, 1)), pd.Series(["ok"] * 900 + ["fraud"] * 100)
    for option, expected in ((None, 0.1), ("balanced", 0.5), (1 / y.value_counts(), 0.5)):
        model = TabularClassifier(class_weight=option, random_state=0).fit(x, y)
        assert model.predict_proba(x[:1])[0, 0] == pytest.approx(expected, abs=0.02)


def test_multi_output_targets_are_matched_by_name():
    x = draw_normal((600, 2))
    values = pd.DataFrame({"u": 1e6 * x[:, 0], "v": 1e-3 * x[:, 1]})
    labels = pd.DataFrame(
        {"u": np.where(x[:, 0] > 0, "a", "b"), "v": np.digitize(x[:, 1], [-1, 1])}
    )
    for estimator, y in (
        (TabularRegressor, values),
        (TabularClassifier, values > 0),
        (TabularClassifier, labels),
    ):
        model = estimator(2, random_state=0).fit(x, y, X_val=x[:99], y_val=y[["v", "u"]][:99])
        assert model.score(x, y[["v", "u"]]) > 0.95
    assert [p.shape for p in model.predict_proba(x)] == [(600, 2), (600, 3)]


def test_validation_set_decides_early_stopping():
    model = TabularRegressor(**QUICK).fit(X, SIGNAL, X_val=X_TEST, y_val=-SIGNAL_TEST)
    assert model.predict(X_TEST).std() < 0.1 * SIGNAL.std()
    assert np.isnan(model.oof_predictions_).all()


@pytest.mark.parametrize("row_count", [1, 3, 9])
def test_tiny_tables(row_count):
    model = TabularRegressor(1, random_state=0).fit(X[:row_count], SIGNAL[:row_count])
    assert np.isfinite(model.predict(X_TEST)).all()


def test_many_categories_use_sparse_updates():
    codes = np.arange(20_000) % 5000
    x, y = pd.DataFrame({"user": pd.Categorical(codes)}), draw_normal(5000)[codes]
    assert TabularRegressor(2, random_state=0).fit(x, y).score(x, y) > 0.8


def test_time_limit_compresses_the_schedule(monkeypatch):
    clock = iter(np.arange(1e5))  # each reading takes a second
    monkeypatch.setattr(training.time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(training, "get_num_threads", lambda: 1)
    model = TabularRegressor(2, epochs=1000, time_limit=60, random_state=0).fit(X, SIGNAL)
    assert next(clock) < 90
    assert model.score(X_TEST, SIGNAL_TEST) > 0.8


def test_interrupt_leaves_the_estimator_unchanged(monkeypatch):
    model, has_interrupted = TabularRegressor(**QUICK).fit(X, SIGNAL), threading.Lock()
    expected, draw_round = model.predict(X), training.RowSampler.draw_round

    def interrupt_once(sampler):
        if has_interrupted.acquire(blocking=False):
            _thread.interrupt_main()
        return draw_round(sampler)

    monkeypatch.setattr(training.RowSampler, "draw_round", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(epochs=1e6).fit(X[["size"]], SIGNAL)
    assert_same(model.predict(X), expected)
    assert not any(thread.name.startswith("fastnn") for thread in threading.enumerate())


def test_progress_bar_completes(capsys):
    TabularRegressor(**QUICK, progress=True).fit(X, SIGNAL)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"n_members": 0}, {}, "n_members"),
        ({"time_limit": -1}, {}, "time_limit"),
        ({"dropout": 1}, {}, "dropout"),
        ({"categorical_features": ["town"]}, {}, "unknown columns: .'town'"),
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"y": SIGNAL[1:]}, "y must have 1500 rows"),
        ({}, {"y": np.append(SIGNAL[1:], np.nan)}, "NaN in row 1499"),
        ({}, {"X": X.assign(size=["1.5"] * 1499 + ["n/a"])}, "column 'size'.*'n/a'"),
    ],
)
def test_invalid_input_is_refused(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**options).fit(**{"X": X, "y": SIGNAL} | arguments)


def test_prices_are_not_classes():
    with pytest.raises(ValueError, match="TabularRegressor"):
        TabularClassifier().fit(X, (3e5 + 5e4 * SIGNAL).astype(int))


def test_search_on_dask(tmp_path):
    def search(**options):
        grid = {"learning_rate": [1e-6, 0.1]}
        model = GridSearchCV(TabularRegressor(**QUICK), grid, cv=2, **options).fit(X, SIGNAL)
        return model.cv_results_["mean_test_score"]

    with use_dask_backend(tmp_path):
        scores = search(n_jobs=-1)
    assert_same(scores, search())
    assert scores[1] > scores[0]
