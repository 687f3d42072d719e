"""Agreement with scikit-learn's MLP, from the same `random_state`."""

import inspect
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.model_selection import train_test_split
from sklearn.utils import get_tags
from sklearn_data import (
    TARGETS,
    WEIGHTS,
    X,
    flatten_weights,
    get_first_call_options,
    ignore_convergence,
    make_estimator,
)

import fastnn.sklearn

pytestmark = ignore_convergence
every_task = pytest.mark.parametrize("task", TARGETS)


def make_pair(task, **options):
    return make_estimator(task, **options), make_estimator(task, neural_network, **options)


def assert_same(estimator, reference, x=X, tolerance=1e-9):
    close = {"rtol": tolerance, "atol": tolerance}
    for name, expected in vars(reference).items():
        if name.startswith("_") or not name.endswith("_"):
            continue
        actual = getattr(estimator, name)
        if name in ("coefs_", "intercepts_"):
            for array, other in zip(actual, expected, strict=True):
                assert_allclose(array, other, **close, err_msg=name)
                assert (array.shape, array.dtype) == (other.shape, other.dtype)
        elif np.asarray(expected).dtype.kind == "f":
            assert_allclose(actual, expected, **close, err_msg=name)
        else:
            assert_array_equal(actual, expected, err_msg=name, strict=True)
    for method in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        assert hasattr(estimator, method) == hasattr(reference, method)
        if hasattr(reference, method):
            actual, expected = getattr(estimator, method)(x), getattr(reference, method)(x)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if method == "predict_log_proba":  # scikit-learn's 1 - p suffers from cancellation
                actual, expected = np.exp(actual), np.exp(expected)
            if expected.dtype.kind == "f":
                assert_allclose(actual, expected, **close, err_msg=method)
            else:
                assert_array_equal(actual, expected)


def fit_both(task, weights=None, tolerance=1e-9, x=X, y=None, **options):
    both = make_pair(task, **options)
    raised = []
    for estimator in both:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            estimator.fit(x, TARGETS[task] if y is None else y, weights)
        raised.append([warning.category for warning in caught])
    assert raised[0] == raised[1]
    assert_same(*both, x, tolerance)
    return both


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_signatures_extend_those_of_scikit_learn(name):
    estimator, reference = getattr(fastnn.sklearn, name), getattr(neural_network, name)
    assert get_tags(estimator()) == get_tags(reference())
    assert {n for n in dir(reference()) if not n.startswith("_")} <= set(dir(estimator()))
    for method in ("__init__", "fit", "partial_fit", "predict"):
        actual, expected = (
            [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
            for f in (getattr(estimator, method), getattr(reference, method))
        )
        assert actual[: len(expected)] == expected


@every_task
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_fit(task, solver, weights, early_stopping):
    fit_both(task, weights, solver=solver, early_stopping=early_stopping, alpha=0.3)


@pytest.mark.parametrize("task", ["multiclass", "multioutput"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "tanh"},
        {"activation": "logistic"},
        {"activation": "identity", "hidden_layer_sizes": 4},
        {"hidden_layer_sizes": ()},
        {"shuffle": False},
        {"shuffle": False, "early_stopping": True, "validation_fraction": 0.3},
        {"batch_size": "auto"},
        {"batch_size": 129},
        {"batch_size": 500},
        {"beta_1": 0.5, "beta_2": 0.8, "epsilon": 0.01},
        {"learning_rate": "adaptive", "tol": 0.05, "n_iter_no_change": 1, "max_iter": 50},
        {"early_stopping": True, "tol": 0.02, "n_iter_no_change": 2, "max_iter": 50},
        {"tol": 9.0, "n_iter_no_change": np.inf},
        {"solver": "sgd", "momentum": 0},
        {"solver": "sgd", "nesterovs_momentum": False},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.3},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 1},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "max_iter": 200, "batch_size": 99},
        {"solver": "lbfgs", "max_fun": 3},
        {"solver": "lbfgs", "tol": 0.1, "max_iter": 50},
    ],
    ids=str,
)
def test_options(task, options):
    fit_both(task, **options)


@every_task
def test_float32(task, isa):
    both = fit_both(task, tolerance=2e-4, x=X.astype(np.float32), activation="tanh")
    assert_same(*both, X, 2e-4)


def test_lbfgs_converts_float32_data_to_float64():
    fit_both("multiclass", tolerance=1e-5, x=X.astype(np.float32), solver="lbfgs")


def test_sparse_and_integer_features():
    fit_both("multiclass", x=sparse.csc_array(X * (X > 0.5)))
    fit_both("regression", x=(3 * X).astype(np.int8))


@pytest.mark.parametrize(
    "y",
    [
        X[:, 0] > 0,
        np.sign(X[:, 0]),
        np.where(X[:, 0] > 0, "a", "bcd").astype(object),
        X[:, :3].argmax(axis=1).astype(np.uint8),
        X[:, :3].argmax(axis=1)[:, None],
        X[:, :2] > 0,
        np.full(len(X), 7),
    ],
    ids=["bool", "float", "object", "uint8", "column", "bool-matrix", "one-class"],
)
def test_kinds_of_labels(y):
    fit_both("binary", y=y)


def test_sparse_label_matrix():
    y = sparse.csr_matrix(TARGETS["multilabel"])
    actual, expected = (estimator.fit(X, y).predict(X) for estimator in make_pair("multilabel"))
    assert_array_equal(actual.toarray(), expected.toarray())


@every_task
@pytest.mark.parametrize(
    "options", [{}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=["adam", "sgd"]
)
def test_partial_fit(task, options):
    both = make_pair(task, **options)
    for estimator in both:
        for part in (slice(70), slice(70, None), slice(40, 90)):
            estimator.partial_fit(
                X[part], TARGETS[task][part], WEIGHTS[part], **get_first_call_options(task)
            )
            estimator.set_params(alpha=estimator.alpha + 0.2, batch_size=20)
    assert_same(*both)


@pytest.mark.parametrize("task", ["binary", "multioutput"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"solver": "lbfgs"},
        {"solver": "sgd", "learning_rate": "invscaling"},
        {"early_stopping": True, "max_iter": 2, "n_iter_no_change": 1},
    ],
    ids=str,
)
def test_warm_start(task, options, monkeypatch):
    first_split = []

    def repeat_first_split(*arrays, random_state, **keywords):
        """Make scikit-learn keep its first validation rows, as fastnn does."""
        if first_split:
            rows = random_state.permutation(np.sort(first_split[0])), first_split[1]
        else:
            rows = train_test_split(np.arange(len(X)), random_state=random_state, **keywords)
            first_split.extend(rows)
        return [array[index] for array in arrays for index in rows]

    target = "sklearn.neural_network._multilayer_perceptron.train_test_split"
    monkeypatch.setattr(target, repeat_first_split)
    both = make_pair(task, warm_start=True, **options)
    for _ in range(4):
        for estimator in both:
            estimator.fit(X, TARGETS[task])
        assert_same(*both)


def test_partial_fit_after_fit_and_assigned_weights():
    both = make_pair("multiclass")
    for estimator in both:
        estimator.fit(X, TARGETS["multiclass"]).partial_fit(X, TARGETS["multiclass"])
        estimator.predict(X)
        estimator.coefs_ = [weight / 2 for weight in estimator.coefs_]
        estimator.intercepts_[0] = np.ones(9)
        estimator.coefs_[1][2] = 0
    assert_same(*both)
    assert_same(*(estimator.partial_fit(X, TARGETS["multiclass"]) for estimator in both))


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_generator_is_left_in_the_same_state(task):
    results = []
    for library in (fastnn.sklearn, neural_network):
        random = np.random.RandomState(5)
        estimator = make_estimator(task, library, random_state=random, early_stopping=True)
        results.append([*flatten_weights(estimator.fit(X, TARGETS[task])), random.rand()])
    assert_allclose(*results, atol=1e-9)
