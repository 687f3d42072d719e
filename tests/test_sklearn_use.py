"""The estimators in use: users' data, errors, parameter changes, and scikit-learn's tools."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn_data import (
    TARGETS,
    WEIGHTS,
    X,
    flatten_weights,
    get_first_call_options,
    ignore_convergence,
    make_estimator,
    use_dask_backend,
)

import fastnn
from fastnn._training import Trainer
from fastnn.sklearn import MLPClassifier, MLPRegressor

pytestmark = ignore_convergence
LABELS, VALUES = TARGETS["multiclass"], TARGETS["regression"]
CLASSES = get_first_call_options("multiclass")
LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=0)[::2],
    "big-endian": lambda x: x.astype(">f8"),
    "object": lambda x: x.astype(object),
    "list": np.ndarray.tolist,
    "coo": sparse.coo_array,
    "frame": lambda x: pd.DataFrame(x, columns=list("abcdefg")),
    "nullable": lambda x: pd.DataFrame(x, dtype="Float64"),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout):
    expected = make_estimator("multiclass").fit(X, LABELS).predict_proba(X)
    estimator = make_estimator("multiclass").fit(layout(X), pd.Series(LABELS, dtype="category"))
    assert_allclose(estimator.predict_proba(layout(X)), expected, rtol=1e-10)


def test_a_frame_must_have_the_fitted_columns():
    frame = LAYOUTS["frame"](X).assign(a=np.arange(130) % 3)
    estimator = make_estimator("regression").fit(frame, VALUES)
    assert_array_equal(estimator.predict(frame), estimator.predict(frame.astype("Float64")))
    for bad, message in [
        (frame[frame.columns[::-1]], "same order"),
        (frame[:0], "0 sample"),
        (frame.assign(b=np.nan), "contains NaN"),
        (frame.assign(b="text"), "text"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator.predict(bad)


def test_verbose_reports_each_epoch_and_the_stop(capsys):
    options = {"early_stopping": True, "tol": 9, "n_iter_no_change": 1}
    estimator = make_estimator("regression", verbose=True, **options).fit(X, VALUES)
    lines = capsys.readouterr().out.splitlines()
    assert lines[4] == f"Iteration 3, loss = {estimator.loss_:.8f}"
    assert lines[5].startswith(f"Validation score: {estimator.validation_scores_[-1]:f}")
    assert lines[6].endswith("Stopping.")


def test_a_refit_resets_column_names_and_curves():
    estimator = make_estimator("regression", early_stopping=True).fit(LAYOUTS["frame"](X), VALUES)
    with pytest.warns(UserWarning, match="feature names"):
        estimator.predict(X)
    estimator.set_params(solver="lbfgs").fit(X[:, :3], VALUES)
    assert not (hasattr(estimator, "feature_names_in_") or hasattr(estimator, "loss_curve_"))


@pytest.mark.parametrize("kind", ["memmap", "bytes", "sparse", "lbfgs"])
def test_memory_grows_by_little_more_than_an_index(kind, tmp_path):
    def measure_peak(rows):
        x = np.random.default_rng(0).integers(0, 20, (rows, 64), np.uint8) // 19
        y = np.arange(rows) % 3
        if kind == "sparse":
            x = sparse.csr_array(x, dtype=np.float32)
        elif kind != "bytes":
            np.save(tmp_path / f"{rows}.npy", x.astype(np.float32))
            x = np.load(tmp_path / f"{rows}.npy", mmap_mode="r")
        estimator = MLPClassifier(4, max_iter=1, solver="lbfgs" if kind == "lbfgs" else "adam")
        tracemalloc.start()
        try:
            estimator.fit(x, y)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(9000)  # imports, and scratch that is made once
    assert measure_peak(130_000) - measure_peak(50_000) < 80_000 * 12  # both fill the largest chunk


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_each_parameter_is_checked_and_named(kind):
    for name in kind().get_params():
        for value in ("wrong", -1, object()):
            with pytest.raises((ValueError, TypeError), match="(?i)" + name + "|seed"):
                kind(**{name: value}).fit(X, LABELS)


def insert_nan(array):
    corrupt = array.astype(float)
    corrupt[77] = np.nan
    return corrupt


@pytest.mark.parametrize(
    ("x", "y", "weights", "message"),
    [
        (insert_nan(X), LABELS, None, "X contains NaN"),
        (sparse.csr_array(insert_nan(X)), LABELS, None, "X contains NaN"),
        (np.ma.masked_less(X, 0), LABELS, None, "X is a masked array"),
        (X, insert_nan(LABELS), None, r"NaN|y\[77\]"),
        (X, LABELS[:9], None, "130 rows, but y has 9"),
        (X, LABELS, -WEIGHTS, "sample_weight"),
        (X, None, None, "y is None"),
        (X, 2 * TARGETS["multilabel"], None, "0 or 1|one label per row"),
        (X * 1e306, LABELS, None, "diverged"),
    ],
)
@pytest.mark.parametrize("call_kind", ["first", "again", "warm", "partial"])
def test_an_error_leaves_the_estimator_as_it_was(x, y, weights, message, call_kind):
    estimator = make_estimator("multiclass", warm_start=call_kind == "warm")
    if call_kind != "first":
        estimator.fit(X, LABELS)
    untouched = copy.deepcopy(estimator)
    method = "partial_fit" if call_kind == "partial" else "fit"
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(estimator, method)(x, y, weights)
    assert vars(estimator).keys() == vars(untouched).keys()
    for each in (estimator, untouched):
        each.partial_fit(X, LABELS, **CLASSES)
    assert estimator.loss_curve_ == untouched.loss_curve_


def test_late_divergence():
    options = {"solver": "sgd", "activation": "identity", "batch_size": "auto"}
    estimator = make_estimator("regression", warm_start=True, **options).fit(X, VALUES)
    before, epochs = flatten_weights(estimator), estimator.n_iter_
    with pytest.raises(ValueError, match="diverged"):
        estimator.set_params(learning_rate_init=30.0, max_iter=99).fit(X, VALUES)
    assert_array_equal(flatten_weights(estimator), before)
    assert len(estimator.loss_curve_) == epochs

    with pytest.warns(ConvergenceWarning, match="diverged"):
        estimator.set_params(early_stopping=True, warm_start=False).fit(X, VALUES)
    assert np.isnan(estimator.validation_scores_[-1])
    assert len(estimator.validation_scores_) == len(estimator.loss_curve_) == estimator.n_iter_
    assert np.isfinite(estimator.predict(X)).all()


@pytest.mark.parametrize(
    "options", [{}, {"early_stopping": True}, {"solver": "lbfgs"}], ids=["adam", "early", "lbfgs"]
)
def test_keyboard_interrupt_propagates_and_keeps_what_was_learned(options, monkeypatch):
    name = "compute_gradient" if "solver" in options else "run_epoch"
    original, allowed = getattr(Trainer, name), iter(range(12))

    def interrupted(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(Trainer, name, interrupted)
    estimator = make_estimator("regression", max_iter=99, **options)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, VALUES)
    monkeypatch.undo()
    assert estimator.score(X, VALUES) > 0.5
    if name == "run_epoch":
        finished = make_estimator("regression", max_iter=12, **options).fit(X, VALUES)
        assert_array_equal(flatten_weights(estimator), flatten_weights(finished))


def test_set_params_between_partial_fits():
    estimator = make_estimator("multiclass", solver="sgd", momentum=0).partial_fit(
        X, LABELS, **CLASSES
    )
    before = flatten_weights(estimator)
    estimator.set_params(learning_rate_init=1e-12).partial_fit(X, LABELS)
    assert_allclose(flatten_weights(estimator), before, atol=1e-10)
    for change in ({"momentum": 0.5}, {"solver": "adam"}, {"dropout": 0.1}, {"max_norm": 0.9}):
        loss = estimator.loss_
        estimator.set_params(learning_rate_init=0.02, **change).partial_fit(X, LABELS)
        assert estimator.partial_fit(X, LABELS).loss_ < loss
    for name, value in {"hidden_layer_sizes": 3, "batch_norm": True, "loss": "hinge"}.items():
        with pytest.raises(ValueError, match=f"{name} cannot change"):
            copy.deepcopy(estimator).set_params(**{name: value}).partial_fit(X, LABELS)


def test_classes_must_equal_those_of_the_first_call():
    estimator = make_estimator("multiclass", warm_start=True)
    with pytest.raises(ValueError, match="needs classes="):
        estimator.partial_fit(X, LABELS)
    estimator.partial_fit(X, LABELS, classes=[5, 2, -1]).partial_fit(X, LABELS * 0 + 2)
    with pytest.raises(ValueError, match="classes must be those of the first fit"):
        estimator.partial_fit(X, LABELS, classes=[-1, 2, 6])
    with pytest.raises(ValueError, match="classes must be those of the first fit"):
        estimator.fit(X, LABELS * 0 + 2)
    with pytest.raises(ValueError, match=r"y\[0\] = 9"):
        estimator.partial_fit(X, LABELS * 0 + 9)


def test_weights_assigned_before_training_are_its_start():
    server = make_estimator("multiclass").fit(X, LABELS)
    client = make_estimator("multiclass", random_state=8, learning_rate_init=1e-12)
    assert not hasattr(client, "coefs_")
    client.coefs_, client.intercepts_ = server.coefs_, server.intercepts_
    with pytest.raises(NotFittedError):
        client.predict(X)
    client.partial_fit(X, LABELS, **CLASSES)
    assert_allclose(client.predict_proba(X), server.predict_proba(X))
    with pytest.raises(ValueError, match="shape"):
        client.coefs_ = [weight.T for weight in server.coefs_]


def test_copies_resume_identically(tmp_path):
    estimator = make_estimator("multiclass", batch_norm=True, dropout=0.2).fit(X, LABELS)
    joblib.dump(estimator, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    copies = [pickle.loads(pickle.dumps(estimator)), copy.deepcopy(estimator), mapped]
    expected = estimator.partial_fit(X, LABELS).predict_proba(X)
    for each in copies:
        assert_array_equal(each.partial_fit(X, LABELS).predict_proba(X), expected)


def test_fits_in_threads_keep_their_own_random_streams():
    def get_loss_curve(seed):
        return (
            make_estimator("regression", random_state=seed, max_iter=30).fit(X, VALUES).loss_curve_
        )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(get_loss_curve, range(8))) == list(map(get_loss_curve, range(8)))


def test_overlapping_lbfgs_fits_preserve_the_blas_thread_count():
    def fit(iterations):
        return make_estimator("regression", solver="lbfgs", max_iter=iterations).fit(X, VALUES)

    fit(1)
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fit, [20, 40, 60]))
    assert threadpoolctl.threadpool_info() == before


def test_a_pipeline_routes_and_transforms_the_validation_set():
    given = {"sample_weight": WEIGHTS[:90], "y_val": VALUES[90:]}
    with sklearn.config_context(enable_metadata_routing=True):
        routed = make_estimator("regression").set_fit_request(
            X_val=True, y_val=True, sample_weight=True
        )
        scale = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = Pipeline([("scale", scale), ("mlp", routed)], transform_input=["X_val"])
        pipeline.fit(X[:90], VALUES[:90], X_val=X[90:], **given)
    scaled = scale.transform(X)
    direct = make_estimator("regression").fit(scaled[:90], VALUES[:90], X_val=scaled[90:], **given)
    assert_allclose(routed.validation_loss_curve_, direct.validation_loss_curve_)


def run_search(n_jobs=None):
    steps = [
        ("scale", fastnn.preprocessing.Standardize()),
        ("mlp", make_estimator("multiclass", max_iter=40)),
    ]
    grid = {"mlp__dropout": [0, 0.3]}
    searcher = GridSearchCV(Pipeline(steps), grid, cv=2, n_jobs=n_jobs, error_score="raise")
    searcher.fit(50 * X + 1000, LABELS)
    assert searcher.best_score_ > 0.7
    return searcher.cv_results_["mean_test_score"]


def test_search_in_processes():
    assert_array_equal(run_search(n_jobs=2), run_search())


def test_search_on_dask(tmp_path):
    with use_dask_backend(tmp_path):
        actual = run_search(n_jobs=-1)
    assert_array_equal(actual, run_search())
