"""The preprocessing steps' validation, serialization and scikit-learn protocol."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, draw_normal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted
from test_preprocessing import each_step

import fastnn
from fastnn.preprocessing import (
    PCA,
    Center,
    MaxAbs,
    NotFittedError,
    Standardize,
    dump_step,
    restore_step,
)

X = draw_normal((40, 6), np.float32)
FRAME = pd.DataFrame(X, columns=list("abcdef"), index=range(100, 140))


@each_step
def test_output_dtypes(make_step):
    x = np.random.default_rng(0).integers(0, 2, (20, 4))
    step = make_step().fit(x.tolist())
    for kinds, dtype in (("? u1 i1 u2 i2 f2 f4", np.float32), ("i4 u4 i8 u8 f8", np.float64)):
        for kind in kinds.split():
            assert_same(step.transform(x.astype(kind)), step.transform(x.astype(dtype)))
    assert step.transform(x[:0]).shape == (0, step.n_features_out_)
    assert step.inverse_transform(step.transform(x[:0])).shape == (0, 4)


@each_step
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 17])
def test_non_finite_value_is_reported_without_side_effects(isa, dtype, make_step, value, row):
    step, x = make_step().fit(X), X.astype(dtype)
    expected = step.transform(X)
    x[row, 4] = value
    for method in (step.fit, step.partial_fit, step.fit_transform, step.transform):
        with pytest.raises(ValueError, match=f"sample {row} has (NaN|-?inf) in feature 4"):
            method(x)
    assert_same(step.transform(X), expected)
    assert_same(step.partial_fit(X).transform(X), make_step().fit(X).partial_fit(X).transform(X))
    assert not np.isfinite(step.transform(x, check_finite=False)[row]).all()
    out = np.zeros(expected.shape, dtype)
    with pytest.raises(ValueError, match="must be finite"):
        step.transform(x, out=out)
    assert not out.any()


@each_step
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[0], "must have shape"),
        (X[:0], "must have a sample"),
        (X[:, :0], "must have a sample"),
        (X.astype(complex), "real numbers"),
        (np.ma.array(X), "masked"),
        (sparse.csr_array(X), "sparse"),
        (np.full((5, 5), 1e308), "below 4e"),
    ],
)
def test_refused_samples(make_step, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_step().fit(x)


@pytest.mark.parametrize(
    ("step", "x", "message"),
    [
        (Center("pixel"), X, "per must be"),
        (Center("channel"), X, "samples are flat"),
        (Center("channel", channel_axis=0), X.reshape(40, 2, 3), "channel_axis"),
        (Center("channel", channel_axis=-3), X.reshape(40, 2, 3), "channel_axis"),
        *((PCA(count), X, "n_components") for count in (0, 7, 1.0, np.nan, True, "mle")),
        (PCA(5), X[:4], "needs 5 samples"),
        (PCA(), X[:1], "needs 2 samples"),
        (PCA(whiten="no"), X, "whiten"),
        (PCA(eps=-1), X, "eps"),
        (PCA(), X.astype(float) * 1e200, "apply MaxAbs"),
    ],
)
def test_refused_parameters(step, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step.fit(x)


@each_step
def test_use_before_fit(make_step):
    step = make_step()
    for method in (step.transform, step.inverse_transform, step.get_feature_names_out):
        with pytest.raises(NotFittedError, match="call fit first"):
            method(X)
    assert not hasattr(step, "n_features_in_")


def test_pca_refuses_to_transform_with_too_few_samples():
    step = PCA(4).partial_fit(X[:3])
    assert step.is_fitted
    with pytest.raises(NotFittedError, match="needs 4 samples"):
        step.transform(X)
    assert step.partial_fit(X[3:5]).transform(X).shape == (40, 4)


@each_step
def test_other_shapes_and_columns_are_refused(make_step):
    step = make_step().fit(FRAME)
    assert_same(step.transform(FRAME), step.transform(X))
    for method in (step.transform, step.partial_fit):
        with pytest.raises(ValueError, match="another order"):
            method(FRAME[list("bacdef")])
        with pytest.raises(ValueError, match=r"missing \['a'\], unexpected \['z'\]"):
            method(FRAME.rename(columns={"a": "z"}))
        with pytest.raises(ValueError, match="5 features"):
            method(X[:, :5])
    with pytest.raises(ValueError, match=r"[xX] (has|must have shape)"):
        step.inverse_transform(X[:, :5])
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        make_step().fit(X.reshape(40, 2, 3)).transform(X.reshape(40, 3, 2))


@each_step
def test_out(make_step):
    step = make_step().fit(X)
    expected = step.transform(X)
    out = np.empty_like(expected, order="F")
    assert step.transform(X, out=out) is out
    assert_same(out, expected)
    with pytest.raises(TypeError, match="out must have the result's dtype"):
        step.fit_transform(X + 1, out=out.astype(float))
    assert_same(step.transform(X), expected)


@pytest.mark.parametrize("order", "CF")
def test_in_place(order):
    x = X.copy(order)
    assert_same(Standardize().fit_transform(x, out=x), Standardize().fit_transform(X))
    with pytest.raises(ValueError, match="out overlaps x"):
        PCA().fit_transform(x, out=x)


def test_fitted_arrays_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        Center().fit(X).mean_[0] = 1


@each_step
def test_rows_from_many_threads(make_step):
    step = make_step().partial_fit(X)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(step.transform, X[:, None]))
    assert_same(np.concatenate(rows), step.transform(X))


@each_step
@pytest.mark.parametrize("x", [FRAME, X.reshape(40, 2, 3), X[:4]], ids=["frame", "images", "wide"])
def test_saving_and_pickling(make_step, x):
    step = make_step().partial_fit(x)
    pickled = pickle.loads(pickle.dumps(step))
    config, arrays = dump_step(step)
    restored = restore_step(json.loads(json.dumps(config)), arrays)
    assert dump_step(restored)[0] == config
    assert_same(restored.transform(x), step.transform(x))
    np.testing.assert_allclose(pickled.transform(x), step.transform(x), atol=1e-5)
    resumed = restore_step(*dump_step(step, resumable=True))
    expected = step.partial_fit(X[4:].reshape(-1, *x.shape[1:])).transform(x)
    for copy in (pickled, resumed):
        copy.partial_fit(X[4:].reshape(-1, *x.shape[1:]))
        np.testing.assert_allclose(copy.transform(x), expected, atol=1e-5)
    with pytest.raises(ValueError, match="model file"):
        restored.partial_fit(x)


def test_the_saved_form_stays_readable():
    params = {"n_components": 1, "whiten": True, "eps": None}
    config = {"kind": "PCA", "params": params, "shape": [2], "names": None, "samples": 9}
    arrays = {"mean": [1, 2], "mean_residue": [0, 0], "components": [[0, 1]], "scale": [2]}
    arrays |= {"variance": [4], "variance_ratio": [1]}
    step = restore_step(config, {name: np.array(value, float) for name, value in arrays.items()})
    assert step.transform([[5, 8]]).tolist() == [[3]]

    params = {"per": "channel", "channel_axis": -1}
    config |= {"kind": "Standardize", "params": params, "shape": [1, 2]}
    arrays = {"mean": [[1, 2]], "mean_residue": [[0, 0]], "scale": [[2, 4]]}
    step = restore_step(config, {name: np.array(value, float) for name, value in arrays.items()})
    assert step.transform([[5, 8]]).tolist() == [[2, 1.5]]


@each_step
def test_inconsistent_saved_steps_are_refused(make_step):
    config, arrays = dump_step(make_step().fit(FRAME))
    invalid_values = ("?", [], [7], [6.0], [-6], {"x": 1}, 0, -1.5)
    cases = [(config | {key: value}, arrays) for key in config for value in invalid_values]
    cases += [
        (config | {"params": config["params"] | {key: "?"}}, arrays) for key in ("per", "eps")
    ]
    cases += [(None, arrays), (config | {"more": 1}, arrays), (config, arrays | {"more": X})]
    for key, array in arrays.items():
        for value in (array[1:], array[None], array.astype("f4"), array * np.nan, None):
            cases.append((config, arrays | {key: value}))
        cases.append((config, {name: arrays[name] for name in arrays if name != key}))
    for case in cases:
        with pytest.raises(ValueError, match="saved preprocessing step is invalid"):
            restore_step(*case)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(Standardize(), PCA(1), Ridge(1e-6))
    search = GridSearchCV(pipeline, {"pca__n_components": [2, 6]}, cv=2).fit(FRAME, X.sum(axis=1))
    assert search.best_params_ == {"pca__n_components": 6}
    assert search.best_score_ > 0.999
    assert list(search.best_estimator_[:1].get_feature_names_out()) == list("abcdef")
    assert search.best_estimator_[:2].get_feature_names_out()[-1] == "pca5"


@each_step
def test_scikit_learn_protocol(make_step):
    step = make_step().fit(X)
    check_is_fitted(step)
    assert clone(step).get_params() == step.get_params()
    with pytest.raises(ValueError, match="not fitted"):
        check_is_fitted(clone(step))
    with pytest.raises(ValueError, match="no parameter 'size'"):
        step.set_params(size=1)
    frame = clone(make_pipeline(step).set_output(transform="pandas")).fit_transform(FRAME)
    assert frame.index.equals(FRAME.index)
    assert_same(frame.to_numpy(), step.transform(X))


@pytest.mark.filterwarnings("ignore:.*does not inherit from")
@pytest.mark.parametrize("step", [Center(), Standardize(), MaxAbs(), PCA(), PCA(2, True)], ids=repr)
def test_estimator_checks(step):
    check_estimator(step, on_skip=None)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_global_output_configuration(library):
    with config_context(transform_output=library):
        step = Standardize()
        frame = step.fit_transform(FRAME)
        assert type(step.transform_array(FRAME)) is np.ndarray
    assert type(frame).__module__.startswith(library)
    assert list(frame.columns) == list("abcdef")


@each_step
def test_affine_map_matches_transform(make_step):
    step = make_step().fit(X.reshape(40, 2, 3))
    center, scale, matrix = step.get_affine_map()
    actual = (X - center) @ (np.eye(6) if matrix is None else matrix) / scale
    np.testing.assert_allclose(actual, step.transform(X.astype(float)), atol=1e-12)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_pickle_holds_no_training_rows(method):
    """Rotating the centered samples changes every row, but must not change the stored factor."""
    x = draw_normal((50, 200))
    basis = np.linalg.qr(np.c_[np.ones(50), draw_normal((50, 49), seed=1)])[0]
    rotated = x.mean(axis=0) + basis[:, 1:] @ np.roll(basis[:, 1:].T @ x, 1, axis=0)
    factors = []
    for samples in (x, rotated):
        data = pickle.dumps(getattr(PCA(2), method)(samples))
        assert not any(row[:2].tobytes() in data for row in samples)
        factors.append(abs(pickle.loads(data)._state.scatter.read_factor()))
    np.testing.assert_allclose(*factors, atol=1e-9)


def test_neither_scikit_learn_nor_scipy_is_imported():
    code = (
        "import sys, fastnn; fastnn.preprocessing.Standardize().fit_transform([[1], [2]]);"
        "print(sorted({'sklearn', 'scipy', 'pandas'} & sys.modules.keys()))"
    )
    root = Path(fastnn.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"
