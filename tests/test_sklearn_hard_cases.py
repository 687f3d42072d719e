"""The MLP estimators on weights, tables, unusual dtypes, warm starts and threads."""

import pickle
import threading

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from fresh_python import get_python_output
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn_data import TARGETS, WEIGHTS, X, flatten_weights, ignore_convergence, make_estimator
from test_sklearn_agreement import fit_both, make_pair

from fastnn._ops.activation_table import ACTIVATIONS
from fastnn._training import EpochLoop
from fastnn.sklearn import MLPClassifier, MLPRegressor

pytestmark = ignore_convergence
LABELS, VALUES = TARGETS["multiclass"], TARGETS["regression"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_every_activation_learns(activation, solver):
    estimator = make_estimator("regression", activation=activation, solver=solver, max_iter=60)
    assert estimator.fit(X, VALUES).score(X, VALUES) > 0.85


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("form", ["balanced", "series", "sample_weight"])
def test_uneven_weights_are_repeat_counts(batch_size, form):
    x, y = np.ones((2000, 1)), pd.Series(np.where(np.arange(2000) % 100, "ok", "fraud"))
    by_class = 1 / y.value_counts(normalize=True)
    class_weight = {"balanced": "balanced", "series": by_class}.get(form)
    estimator = MLPClassifier((), batch_size=batch_size, class_weight=class_weight, max_iter=20)
    estimator.set_params(random_state=0).fit(x, y, None if form != "sample_weight" else by_class[y])
    assert estimator.predict_proba(x[:1])[0, 0] == pytest.approx(0.5, abs=0.06)


def test_rows_without_weight_do_not_reach_batch_norm():
    is_present = np.arange(130) % 3 > 0
    x = np.where(is_present[:, None], X, -999)
    padded = make_estimator("multiclass", batch_norm=True).fit(x, LABELS, is_present)
    clean = make_estimator("multiclass", batch_norm=True).fit(X[is_present], LABELS[is_present])
    assert_allclose(padded.predict_proba(X), clean.predict_proba(X), atol=1e-9)


def test_batch_norm_statistics_fit_the_final_weights():
    x, y = X + 100, X[:, 0] > X[:, 1]
    estimator = make_estimator("binary", batch_norm=True, learning_rate_init=0.05, max_iter=20)
    assert estimator.fit(x, y).score(x, y) > 0.95


def forward(estimator):
    x = X
    for weight, bias in zip(estimator.coefs_[:-1], estimator.intercepts_, strict=False):
        x = np.maximum(x @ weight + bias, 0)
    return (x @ estimator.coefs_[-1] + estimator.intercepts_[-1])[:, 0]


@pytest.mark.parametrize("batch_norm", ["before", "after"])
def test_coefs_describe_the_model_also_after_writes(batch_norm):
    estimator = make_estimator("regression", batch_norm=batch_norm).fit(X, VALUES)
    held = estimator.coefs_
    for change in (
        lambda: None,
        lambda: np.multiply(held[1], 2, out=held[1]),
        lambda: estimator.partial_fit(X, VALUES),
        lambda: setattr(estimator, "intercepts_", [bias + 1 for bias in estimator.intercepts_]),
    ):
        change()
        assert_allclose(estimator.predict(X), forward(estimator), atol=1e-12)
        assert_array_equal(held[1], estimator.coefs_[1])


def test_columns_are_matched_by_name():
    x, y = pd.DataFrame(X), pl.DataFrame(TARGETS["multioutput"], schema=list("uvw"))
    estimator = make_estimator("regression").fit(x, y)
    assert estimator.score(x, y[["w", "v", "u"]]) == estimator.score(x, y)
    with pytest.raises(ValueError, match="another order"):
        estimator.predict(x.iloc[:, ::-1])


@pytest.mark.parametrize(
    "column",
    [["a"] * 130, np.arange(130).astype("datetime64[us]"), pd.Categorical(LABELS), VALUES * np.nan],
    ids=["text", "datetime", "category", "nan"],
)
def test_errors_name_the_column(column):
    with pytest.raises(ValueError, match="column 'island'"):
        make_estimator("regression").fit(pd.DataFrame({"a": VALUES, "island": column}), VALUES)


def test_malformed_sparse_input_is_refused():
    x = sparse.csc_array(X)
    estimator = make_estimator("regression").fit(x, VALUES)
    x.indptr[5] = 2**30
    for call in (lambda: estimator.fit(x, VALUES), lambda: estimator.predict(x)):
        with pytest.raises(ValueError, match="indptr"):
            call()


def test_an_out_of_core_array_is_not_loaded_whole(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    x = np.random.default_rng(0).standard_normal((6000, 100))
    monkeypatch.setattr(h5py.Dataset, "__array__", None)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        stored = file.create_dataset("x", data=x)
        estimator = make_estimator("regression", early_stopping=True, max_iter=3).fit(
            stored, x[:, 0]
        )
        assert estimator.score(stored, x[:, 0]) > 0.9


def test_unusual_inputs_match_scikit_learn():
    fit_both("regression", WEIGHTS.astype(object))
    fit_both("multiclass", y=LABELS.astype("datetime64[D]"))
    fit_both("regression", y=VALUES.astype(np.longdouble))
    fit_both("binary", y=np.full(130, 7), early_stopping=True, max_iter=20)


@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
def test_sparse_predictions_follow_the_configured_interface(interface):
    y = sparse.coo_array(TARGETS["multilabel"])
    with sklearn.config_context(sparse_interface=interface):
        actual, expected = (estimator.fit(X, y).predict(X) for estimator in make_pair("multilabel"))
    assert type(actual) is type(expected)


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_warm_start_on_other_data_is_not_stopped_by_the_earlier_best(early_stopping):
    options = {"warm_start": True, "max_iter": 500, "early_stopping": early_stopping}
    estimator = make_estimator("regression", **options).fit(X, X[:, 0])
    assert estimator.fit(X, 3 * X[:, 1]).score(X, 3 * X[:, 1]) > 0.95


def test_a_warm_start_with_early_stopping_keeps_better_starting_weights():
    estimator = make_estimator("regression", warm_start=True, early_stopping=True, max_iter=500)
    data = {"X": X[:60], "y": VALUES[:60], "X_val": X[60:], "y_val": VALUES[60:]}
    score = estimator.fit(**data).score(X[60:], VALUES[60:])
    assert estimator.fit(**data).score(X[60:], VALUES[60:]) >= score


@pytest.fixture
def training_rows(monkeypatch):
    """The row indices that each fit has trained on."""
    recorded, run = [], EpochLoop.run

    def record_rows(loop):
        recorded.append(loop.data.create_order())
        run(loop)

    monkeypatch.setattr(EpochLoop, "run", record_rows)
    return recorded


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "regression"])
@pytest.mark.parametrize("change", ["same", "appended", "permuted"])
def test_a_warm_start_holds_out_no_trained_row(task, change, training_rows):
    estimator = make_estimator(task, early_stopping=True, validation_fraction=0.2)
    rows, trained, rng = np.arange(100), set(), np.random.default_rng(0)
    for _ in range(4):
        estimator.fit(X[rows], TARGETS[task][rows])
        held = set(np.delete(rows, training_rows[-1]))
        assert len(held) == len(rows) // 5
        assert not held & trained
        trained |= set(rows[training_rows[-1]])
        estimator = pickle.loads(pickle.dumps(estimator)).set_params(warm_start=True)
        rows = np.arange(len(rows) + 10 * (change == "appended"))
        rows = rng.permutation(rows) if change == "permuted" else rows


def test_a_warm_start_on_duplicate_rows_repeats_the_split(training_rows):
    estimator = make_estimator("regression", early_stopping=True, warm_start=True)
    rows = np.arange(130) % 10
    estimator.fit(X[rows], VALUES[rows]).fit(X[rows], VALUES[rows])
    assert set(training_rows[0]) == set(training_rows[1])


def test_a_warm_start_on_only_trained_rows_still_validates(training_rows):
    estimator = make_estimator("regression", early_stopping=True, warm_start=True).fit(X, VALUES)
    rows = training_rows[0][:100]
    estimator.fit(X[rows], VALUES[rows])
    assert len(training_rows[1]) == 90


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_to_network_holds_out_no_trained_row(task, training_rows):
    estimator = make_estimator(task, early_stopping=True).fit(X, TARGETS[task])
    estimator.to_network().fit(X, TARGETS[task], epochs=1, validation=0.1)
    assert set(training_rows[0]) <= set(training_rows[1]) != set(range(len(X)))


def test_a_second_fit_at_the_same_time_is_refused():
    has_started, may_continue = threading.Event(), threading.Event()

    class BlockingState(np.random.RandomState):
        def shuffle(self, order):
            has_started.set()
            may_continue.wait(30)

    estimator = MLPRegressor(hidden_layer_sizes=4, max_iter=2, random_state=BlockingState(0))
    thread = threading.Thread(target=estimator.fit, args=(X, VALUES))
    thread.start()
    has_started.wait(30)
    try:
        with pytest.raises(RuntimeError, match="already being fitted"):
            estimator.partial_fit(X, VALUES)
    finally:
        may_continue.set()
        thread.join()
    expected = MLPRegressor(hidden_layer_sizes=4, max_iter=2, random_state=0, shuffle=False).fit(
        X, VALUES
    )
    assert_array_equal(flatten_weights(estimator), flatten_weights(expected))


def test_overlapping_lbfgs_fits_restore_the_blas_threads():
    """The fit that starts first ends first, and its thread stays alive."""
    code = """
        import threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import ThreadpoolController
        from sklearn_data import X, make_estimator
        from fastnn.sklearn import _lbfgs

        warnings.simplefilter("ignore")
        blas = ThreadpoolController().select(user_api="blas")
        minimize, has_started, may_end = _lbfgs.minimize, threading.Semaphore(0), {}

        def wait_and_minimize(*arguments, options):
            has_started.release()
            may_end[options["maxiter"]].wait(30)
            return minimize(*arguments, options=options)

        _lbfgs.minimize, before, futures = wait_and_minimize, blas.info(), {}
        with ThreadPoolExecutor(2) as pool:
            for count in (1, 2):
                may_end[count] = threading.Event()
                estimator = make_estimator("regression", solver="lbfgs", max_iter=count)
                futures[count] = pool.submit(estimator.fit, X, X[:, 0])
                has_started.acquire()
            for count in (1, 2):
                may_end[count].set()
                futures[count].result()
            print(blas.info() == before)
            with blas.limit(limits=1):
                print({library["num_threads"] for library in blas.info()})
    """
    assert get_python_output(code, OPENBLAS_NUM_THREADS="2").split() == ["True", "{1}"]
