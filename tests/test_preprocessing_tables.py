"""Preprocessing of tables: feature scales, sample weights, data frames and out-of-core arrays."""

import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_same, draw_normal
from test_preprocessing import each_step

from fastnn.preprocessing import PCA, Standardize, _samples
from fastnn.reference import preprocessing as reference

SCALES = [1, 1e-3, 1e9, 30, 1e5, 1e-2]


def make_table(rows=400):
    return draw_normal((rows, 6)) @ (np.eye(6) + 0.3 * draw_normal((6, 6), seed=1)) * SCALES


@pytest.mark.parametrize("count", [None, 4])
def test_whitening_keeps_small_scale_features(dtype, count):
    y = PCA(count, whiten=True).fit_transform(make_table().astype(dtype))
    np.testing.assert_allclose(np.cov(y.T), np.eye(count or 6), atol=2000 * np.finfo(dtype).eps)


def test_small_variances_are_accurate():
    x = make_table(30)
    with mpmath.workdps(60):
        exact = mpmath.matrix(x.tolist())
        centered = exact - mpmath.ones(30) * exact / 30
        expected = [float(v) for v in mpmath.eigsy(centered.T * centered / 29, eigvals_only=True)]
    np.testing.assert_allclose(PCA().fit(x).explained_variance_, expected[::-1], rtol=1e-12)


def test_redundant_columns_are_not_amplified(dtype):
    x = make_table()
    x = np.c_[x, x[:, 1], x[:, 0] + x[:, 3], np.full(len(x), 7.0), np.zeros(len(x))].astype(dtype)
    step = PCA(whiten=True)
    deviations = np.sort(step.fit_transform(x).std(axis=0, ddof=1))
    np.testing.assert_allclose(deviations, [0] * 4 + [1] * 6, atol=1e-3)
    np.testing.assert_allclose(step.components_ @ step.components_.T, np.eye(10), atol=1e-12)


@pytest.mark.parametrize("shape", [(300, 3), (10, 30)])
def test_rounding_of_a_large_mean_is_not_amplified(shape):
    x = draw_normal((shape[0], 2)) @ draw_normal((2, shape[1]), seed=1) + 1e10
    deviations = PCA(3, whiten=True).fit_transform(x).std(axis=0, ddof=1)
    np.testing.assert_allclose(deviations, [1, 1, 0], atol=1e-4)


def test_rounding_error_alone_is_not_amplified():
    assert abs(PCA(whiten=True).fit_transform([[0.1 + 0.2], [0.3]])).max() < 1e-15


def test_whitening_ignores_a_huge_constant():
    x = np.c_[draw_normal((50, 2)), np.full(50, 1e200), draw_normal((50, 1), seed=1)]
    np.testing.assert_allclose(np.cov(PCA(3, True).fit_transform(x).T), np.eye(3), atol=1e-12)


def test_object_arrays_must_hold_real_numbers():
    x = np.array([[1, 0.5, True], [np.int8(3), np.float32(2), np.False_]], object)
    assert_same(Standardize().fit_transform(x), Standardize().fit_transform(x.astype(float)))
    for value in ("1", 1j):
        with pytest.raises(TypeError, match="must be real numbers"):
            Standardize().fit(np.array([[1.0, value]], object))
    with pytest.raises(TypeError, match="masked"):
        Standardize().fit(np.ma.masked_array(x))


def test_in_a_column_transformer():
    compose, pandas = pytest.importorskip("sklearn.compose"), pytest.importorskip("pandas")
    mixed = np.array([[1, 2.0, "a"], [3, 8.0, "b"]], object)
    columns = compose.make_column_transformer((Standardize(), [0, 1]))
    for x in (mixed, pandas.DataFrame(mixed)):
        assert columns.fit_transform(x).tolist() == [[-1, -1], [1, 1]]
        assert columns.get_feature_names_out().tolist() == ["standardize__x0", "standardize__x1"]


@pytest.mark.parametrize(
    ("shape", "scale"), [((1500, 520), 1e8), ((300, 40), 1e25), ((60, 200), 1e8), ((60, 200), 1e3)]
)
def test_one_large_feature_does_not_defeat_whitening(dtype, shape, scale):
    x = draw_normal(shape, dtype)
    x[:, 7] *= scale
    y = PCA(min(shape[0] - 1, shape[1]), whiten=True).fit_transform(x)
    np.testing.assert_allclose(y.var(axis=0, ddof=1, dtype=float), 1, rtol=1e-3)


def test_difference_of_large_float32_features_is_whitened():
    a, b = draw_normal((2, 1000))
    y = PCA(whiten=True).fit_transform(np.c_[1e4 * a, 1e4 * a + b].astype(np.float32))
    np.testing.assert_allclose(y.var(axis=0, ddof=1), 1, rtol=1e-2)


@each_step
@pytest.mark.parametrize("shape", [(700, 13), (300, 70), (20, 90)])
def test_weights_are_repeat_counts(isa, dtype, make_step, shape):
    x = draw_normal(shape, dtype) * 0.8 ** np.arange(shape[1], dtype=dtype) + 3
    weights = np.random.default_rng(0).integers(0, 4, len(x))
    weights[:3] = 0
    expected = make_step().fit(np.repeat(x, weights, axis=0))
    incremental, masked = make_step(), np.where(weights[:, None] > 0, x, np.nan)
    for rows in np.split(np.arange(len(x)), [2, 6, 7, 15]):
        incremental.partial_fit(masked[rows], sample_weight=weights[rows])
    for step in (incremental, make_step().fit(masked, sample_weight=weights)):
        assert step.n_samples_seen_ == weights.sum()
        tolerance = 1000 * np.finfo(dtype).eps
        np.testing.assert_allclose(step.transform(x), expected.transform(x), atol=tolerance)


@pytest.mark.parametrize("scale", [1e-60, 1e-2, 1e60])
def test_fractional_weights_match_the_reference(scale):
    x, weights = make_table(50) / SCALES, scale * np.linspace(0.1, 1, 50)
    for step, reference_step in (
        (Standardize(), reference.Standardize()),
        (PCA(3, True), reference.PCA(3, True)),
    ):
        expected = reference_step.fit_transform(x, sample_weight=weights)
        np.testing.assert_allclose(
            step.fit_transform(x, sample_weight=weights), expected, atol=1e-11
        )


@pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [0, 0], [1], [[1, 1]]], ids=str)
def test_invalid_weights_are_refused(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        Standardize().fit(np.eye(2), sample_weight=weights)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_table_libraries_agree(make_frame):
    frame = make_frame({"a": [1.0, 3.0], "b": [True, False]})
    step = Standardize().fit(frame)
    assert step.feature_names_in_.tolist() == ["a", "b"]
    assert step.transform(frame[1:]).tolist() == [[1, -1]]
    with pytest.raises(ValueError, match="another order"):
        step.transform(make_frame({"b": [True], "a": [1.0]}))
    with pytest.raises(ValueError, match="sample 1 has NaN in column 'b'"):
        step.fit(make_frame({"a": [1.0, 2.0], "b": [1.0, None]}))
    with pytest.raises(TypeError, match="column 'island'"):
        step.fit(make_frame({"a": [1.0], "island": ["Dream"]}))


@pytest.mark.no_sanitizer
@each_step
@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_out_of_core_arrays_are_read_in_blocks(make_step, library, tmp_path, monkeypatch):
    monkeypatch.setattr(_samples, "BLOCK_ELEMENTS", 2**16)
    module, x = pytest.importorskip(library), draw_normal((40_000, 50), np.float32)
    if library == "h5py":
        stored = module.File(tmp_path / "x.h5", "w").create_dataset("x", data=x)
    else:
        stored = module.array(x, chunks=(1024, 50))
    expected = make_step().fit_transform(x)
    tracemalloc.start()
    step = make_step().fit(stored)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3
    assert_same(step.transform(stored), expected)
