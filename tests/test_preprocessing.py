"""The preprocessing steps' arithmetic."""

import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal, size_strategy
from hypothesis import given, settings
from test_guard_pages import copy_to_guard_page
from threadpoolctl import threadpool_limits

import fastnn
from fastnn.preprocessing import PCA, Center, MaxAbs, Standardize, _samples
from fastnn.preprocessing._eigen import compute_leading_eigenpairs
from fastnn.reference import preprocessing as reference

SCALERS = ["Center", "Standardize", "MaxAbs"]
STEPS = [Center, Standardize, MaxAbs, lambda: PCA(3, whiten=True)]
each_step = pytest.mark.parametrize("make_step", STEPS, ids=[*SCALERS, "PCA"])


@pytest.fixture(autouse=True, scope="module")
def limit_blas_threads():
    """On a busy machine the reference's SVD is many times slower with more."""
    with threadpool_limits(1, "blas"):
        yield


def make_step_and_reference(name, *arguments, **options):
    return [getattr(m, name)(*arguments, **options) for m in (fastnn.preprocessing, reference)]


def make_low_rank_samples(rows, features, dtype):
    """The leading components are well separated, so they are insensitive to rounding."""
    rank = min(rows - 1, features, 6)
    scores = draw_normal((rows, rank))
    scores = np.linalg.qr(scores - scores.mean(axis=0))[0] * np.sqrt(rows)
    axes = np.linalg.qr(draw_normal((features, rank), seed=1))[0].T
    signal = scores * 0.7 ** np.arange(rank) @ axes
    return (signal + 0.002 * draw_normal((rows, features), seed=2) + 0.5).astype(dtype)


@pytest.mark.parametrize("name", SCALERS)
@settings(max_examples=12)
@given(rows=size_strategy(128, 256, 1000, 4100), features=size_strategy(240))
def test_scalers_match_the_reference(isa, dtype, name, rows, features):
    x = draw_normal((rows, features), dtype) + 2
    step, reference_step = make_step_and_reference(name)
    y, expected = step.fit_transform(x), reference_step.fit_transform(x.astype(float))
    assert_close(y, expected, dtype, scale=(abs(x) + 2) / reference_step.scale_ + abs(expected))
    assert_close(step.inverse_transform(y), x, dtype, scale=abs(x) + 2)


@pytest.mark.parametrize("name", ["Center", "Standardize"])
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (4, 5, 3)),
        ({"per": "global"}, (1, 1, 1)),
        ({"per": "channel"}, (1, 1, 3)),
        ({"per": "channel", "channel_axis": 1}, (4, 1, 1)),
    ],
)
def test_images(name, options, shape):
    x = np.random.default_rng(0).integers(0, 256, (50, 4, 5, 3), np.uint8)
    step, reference_step = make_step_and_reference(name, **options)
    y = step.fit_transform(x)
    assert step.mean_.shape == shape
    assert_close(y, reference_step.fit_transform(x), np.float32, scale=128 / reference_step.scale_)
    assert_same(step.transform(x.reshape(50, -1)), y.reshape(50, -1))


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    "shape", [(9, 4), (5000, 7), (300, 49), (1100, 251), (560, 530), (20, 300), (30, 4000)]
)
def test_pca_matches_the_reference(isa, dtype, shape, whiten):
    x = make_low_rank_samples(*shape, dtype)
    step, reference_step = make_step_and_reference("PCA", 4, whiten)
    y = step.fit_transform(x)
    assert_close(y, reference_step.fit_transform(x.astype(float)), dtype, scale=4, roundings=100)
    assert_close(
        step.inverse_transform(y), reference_step.inverse_transform(y), dtype, 1, roundings=100
    )
    for name in ("components_", "explained_variance_", "explained_variance_ratio_"):
        error = abs(getattr(step, name) - getattr(reference_step, name)).max()
        assert error < 50 * np.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(200, 101), (60, 101), (5, 1), (2, 2)])
def test_all_components_are_orthonormal_and_invertible(isa, dtype, shape):
    x = draw_normal(shape, dtype)
    step = PCA().fit(x)
    assert step.n_components_ == step.n_features_out_ == min(shape)
    np.testing.assert_allclose(
        step.components_ @ step.components_.T, np.eye(min(shape)), atol=1e-12
    )
    assert_close(step.inverse_transform(step.transform(x)), x, dtype, scale=4, roundings=30)


def iterate_spectra(size):
    yield from (np.ones(size), np.arange(size) < 2, np.arange(size) // 2 + 1.0)
    yield from (0.5 ** np.arange(size), 1 + 1e-9 * np.arange(size), 1e-200 / np.arange(1, size + 1))


@pytest.mark.parametrize("size", [2, 3, 7, 8, 9, 16, 17, 65])
@pytest.mark.parametrize("is_rotated", [False, True])
def test_eigenpairs_of_clustered_and_graded_spectra(isa, size, is_rotated):
    basis = np.linalg.qr(draw_normal((size, size)))[0] if is_rotated else np.eye(size)
    for spectrum, count in itertools.product(
        iterate_spectra(size), {1, size // 4 + 1, size // 4 or 1, size}
    ):
        matrix, top = basis * spectrum @ basis.T, float(spectrum.max())
        values, vectors = compute_leading_eigenpairs(
            np.tril(matrix) + np.triu(matrix * 0 + top, 1), count
        )
        assert abs(values - np.sort(spectrum)[::-1][:count]).max() < 1e-14 * top
        assert abs(vectors @ matrix - values[:, None] * vectors).max() < 1e-14 * top
        assert abs(vectors @ vectors.T - np.eye(count)).max() < 1e-14


def test_eigenpairs_of_a_large_matrix():
    basis = np.linalg.qr(draw_normal((1100, 20)))[0]
    spectrum = np.arange(20.0, 0, -1)
    values, vectors = compute_leading_eigenpairs(basis * spectrum @ basis.T + np.eye(1100), 20)
    np.testing.assert_allclose(values, spectrum + 1, rtol=1e-13)
    np.testing.assert_allclose(abs(vectors @ basis), np.eye(20), atol=1e-13)


@pytest.mark.parametrize("shape", [(300, 20), (20, 300)])
@pytest.mark.parametrize("fraction", [0.3, 0.9, 0.99])
def test_n_components_as_variance_fraction(shape, fraction):
    ratios = PCA(fraction).fit(make_low_rank_samples(*shape, np.float64)).explained_variance_ratio_
    assert ratios[:-1].sum() < fraction <= ratios.sum()


@each_step
@pytest.mark.parametrize("shape", [(700, 30), (40, 90)])
def test_partial_fit_matches_fit(dtype, make_step, shape):
    x = make_low_rank_samples(*shape, dtype) + 1000
    batch, incremental = make_step().fit(x), make_step().partial_fit(x[:1])
    for chunk in np.split(x[1:].copy(), [2, 11, 35]):
        incremental.partial_fit(chunk)
        chunk[...] = np.nan  # as when a loader fills the same buffer again
    assert incremental.n_samples_seen_ == len(x)
    assert_close(incremental.transform(x), batch.transform(x), dtype, scale=4, roundings=50)
    resumed = make_step().fit(x[:20]).partial_fit(x[20:])
    assert_close(resumed.transform(x), batch.transform(x), dtype, scale=4, roundings=50)


def test_mean_far_above_standard_deviation(isa, dtype):
    offset = 1e7 if dtype == np.float32 else 2.0**50
    y = Standardize().fit_transform(np.array([[0], [1], [2]], dtype) + dtype.type(offset))
    assert_close(y.ravel(), np.sqrt(1.5) * np.array([-1, 0, 1]), dtype)
    # This mean lies between two numbers of the dtype.
    x = np.array([[0], [1], [1]], dtype) + dtype.type(offset)
    for step in (Center(), Center("global"), PCA()):
        assert_close(step.fit_transform(x).ravel(), np.array([-2, 1, 1]) / 3, dtype)


def test_small_features_are_not_constant(isa, dtype):
    x = np.zeros((1000, 3), dtype)
    x[:, 0], x[::2, 1] = 12345.678, 1e-30
    step = Standardize().partial_fit(x[:333]).partial_fit(x[333:])
    assert_same(step.scale_[[0, 2]], np.ones(2))
    y = step.transform(x)
    assert not y[:, [0, 2]].any()
    assert_close(y[:2, 1], [1, -1], dtype)
    assert not PCA(whiten=True).fit_transform(x[:, [0, 2]]).any()


def test_float64_rounding_error_counts_as_constant():
    assert Standardize().fit([[0.1 + 0.2], [0.3]]).scale_ == 1


@pytest.mark.parametrize("make_step", [Standardize, MaxAbs, lambda: Standardize("global")])
def test_scalers_at_the_ends_of_the_range(isa, dtype, make_step):
    x = np.round(draw_normal((300, 5), dtype) * 8)
    x[:100, 0] = 0
    expected, limits = make_step().fit_transform(x), np.finfo(dtype)
    for exponent in (limits.minexp - 3, limits.minexp // 2, limits.maxexp // 2, limits.maxexp - 8):
        scaled = np.ldexp(x, exponent)
        step = make_step().partial_fit(scaled[:100]).partial_fit(scaled[100:])
        assert_close(step.transform(scaled), expected, dtype, scale=4)


def test_max_abs_reaches_one_exactly(isa, dtype):
    assert_same(
        abs(MaxAbs().fit_transform(draw_normal((9, 999), dtype))).max(0), np.ones(999, dtype)
    )


def test_long_sums_do_not_drift(dtype):
    x = np.tile(np.array([[0.1], [0.7]], dtype), (3_000_000, 1))
    x[0] = 1e4  # an inaccurate initial estimate of the mean
    counts = {Fraction(float(x[row, 0])): n for row, n in enumerate([1, 3_000_000, 2_999_999])}
    mean = sum(value * n for value, n in counts.items()) / len(x)
    variance = float(sum((value - mean) ** 2 * n for value, n in counts.items()) / len(x))
    step = Standardize().fit(x)
    assert_close(step.mean_[0], float(mean), dtype)
    assert_close(step.scale_[0], np.sqrt(variance), dtype, roundings=32)
    assert_close(PCA().fit(x).explained_variance_[0], variance / (1 - 1 / len(x)), dtype, None, 64)


def test_covariance_does_not_cancel(isa):
    x = np.tile(np.float32([[10001, 10000], [10000, 10001]]), (50, 1))
    step = PCA().fit(x)
    np.testing.assert_allclose(step.explained_variance_, [50 / 99, 0], atol=1e-7)
    np.testing.assert_allclose(step.components_[0], [0.5**0.5, -(0.5**0.5)])


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e30])
@pytest.mark.parametrize("shape", [(500, 40), (30, 200)])
def test_whitening_low_rank_data_at_any_scale(dtype, scale, shape):
    x = draw_normal((shape[0], 5)) @ draw_normal((5, shape[1]), seed=1)
    x[:, 1], x[:, 2] = x[:, 0], 0
    step = PCA(whiten=True)
    y = step.fit_transform((x * scale).astype(dtype))
    np.testing.assert_allclose(y[:, :5].var(axis=0, ddof=1), 1, rtol=1e-5)
    assert abs(y[:, 5:]).max() < 1e-4
    assert abs(step.transform((draw_normal(shape, seed=2) * scale).astype(dtype))).max() < 10


def test_whitening_features_of_unlike_scales(dtype):
    x = (draw_normal((2000, 4)) * [1e-2, 1e4, 1, 100]).astype(dtype)
    np.testing.assert_allclose(np.cov(PCA(whiten=True).fit_transform(x).T), np.eye(4), atol=1e-3)


def test_a_given_eps_is_added_to_the_variance():
    x = draw_normal((50, 4))
    step = PCA(whiten=True, eps=0.5).fit(x)
    expected = PCA().fit_transform(x) / np.sqrt(step.explained_variance_ + 0.5)
    np.testing.assert_allclose(step.transform(x), expected, atol=1e-13)


def iterate_layouts(x, directory):
    np.save(directory / "x.npy", x)
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    unaligned[...] = x
    yield from (np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2], x[::-1].copy()[::-1])
    yield from (unaligned, x.astype(">f4"), np.load(directory / "x.npy", mmap_mode="r"))
    for kind in (np.uint8, np.int16, np.float16):
        yield from (x.astype(kind), x.astype(kind, order="F"))
    for side in ("start", "end"):
        yield from (
            copy_to_guard_page(a, side) for a in (x, np.asfortranarray(x), x.astype(np.uint8))
        )


@each_step
@pytest.mark.parametrize("shape", [(1301, 5), (150, 67), (300, 261), (21, 3901)])
def test_layouts_are_bitwise_identical(isa, make_step, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(_samples, "BLOCK_ELEMENTS", 2**12)
    x = np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)
    expected = make_step().fit_transform(x)
    for other in iterate_layouts(x, tmp_path):
        out = copy_to_guard_page(np.empty_like(expected), "end")
        assert_same(make_step().fit_transform(other, out=out), expected)


@each_step
@pytest.mark.parametrize("shape", [(40_000, 9), (2100, 350), (100, 5000)])
def test_thread_counts_and_batches_are_bitwise_identical(dtype, make_step, shape):
    x, before, results = draw_normal(shape, dtype), fastnn.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            fastnn.set_num_threads(threads)
            results.append((step := make_step()).fit_transform(x))
    finally:
        fastnn.set_num_threads(before)
    assert_same(results[1:], results[:2])
    assert_same(step.transform(x[7:8]), results[0][7:8])


@pytest.mark.no_sanitizer
@each_step
@pytest.mark.parametrize(
    ("shape", "kind"), [((400_000, 10, 10), np.uint8), ((400_000, 100), ">i2")]
)
def test_fitting_makes_no_float_copy(make_step, shape, kind):
    x = np.ones(shape, kind)
    make_step().fit(x[:200])  # imports
    tracemalloc.start()
    make_step().fit(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.size


def test_wide_pca_builds_no_covariance():
    x = draw_normal((12, 400_000), np.float32)  # whose covariance would take 1.3 TB
    step = PCA(2)
    y = step.fit_transform(x)
    np.testing.assert_allclose(y.var(axis=0, ddof=1), step.explained_variance_, rtol=1e-5)
    with pytest.raises(ValueError, match="large, wide x"):
        step.partial_fit(x)
