"""Inputs on which textbook formulas lose precision or return NaN."""

import math
import os
import sys
from functools import partial

import mpmath
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    call_in_float64,
    draw_exact_values,
    draw_normal,
    to_float64,
)

import fastnn
from fastnn import reference
from fastnn.reference._random import generate_keep_mask

INF, NAN = np.inf, np.nan
MILLIONS = 2_000_003
# Narrow and wide rows take different code paths.
each_width = pytest.mark.parametrize("classes", [2, 67])
each_loss = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("softmax_cross_entropy", {}),
        ("softmax_cross_entropy", {"label_smoothing": 0.1}),
        ("hinge_loss", {}),
        ("hinge_loss", {"squared": True}),
    ],
)
# One channel, laid out down a column or along planes.
each_layout = pytest.mark.parametrize("shape", [(-1, 1), (1, 1, -1)], ids=["column", "plane"])
each_norm = pytest.mark.parametrize("fused", [False, True], ids=["alone", "fused"])


def normalize(library, x, fused=False, beta=0.0, **options):
    gamma = np.ones(x.shape[1], x.dtype)
    if fused:
        return library.batch_norm_relu_dropout(x, gamma, beta * gamma, drop_prob=0, **options)
    return library.batch_norm(x, gamma, beta * gamma, **options)


def create_running_statistics(dtype, channels=1):
    return {"running_mean": np.zeros(channels, dtype), "running_var": np.ones(channels, dtype)}


def standardize_exactly(x):
    """One channel's normalized values and 1 / std, from exactly rounded sums."""
    deviations = to_float64(x) - math.fsum(x.ravel().tolist()) / x.size
    deviations -= math.fsum(deviations.ravel().tolist()) / x.size
    inverse_std = 1 / math.sqrt(math.fsum((deviations**2).ravel().tolist()) / x.size + 1e-5)
    return deviations * inverse_std, inverse_std


def pad_rows(scores, classes, dtype, padding=-INF):
    return np.array([[*row, *[padding] * (classes - len(row))] for row in scores], dtype)


@each_layout
@each_norm
@pytest.mark.parametrize("steps", [[0, 1, 2], [0, 1, 1], [3, 0, 1, 1, 2, 0, 1] * 143])
def test_mean_far_above_the_standard_deviation(library, dtype, shape, fused, steps):
    offset = 1e7 if dtype == np.float32 else 1e15
    x = (offset + np.array(steps, dtype)).reshape(shape)
    normalized, inverse_std = standardize_exactly(x)
    y, cache = normalize(library, x, fused, beta=4.0)  # which clears the ReLU
    assert_close(y, normalized + 4, dtype)

    dy = draw_normal(x.shape, dtype)
    backward = library.batch_norm_relu_dropout_backward if fused else library.batch_norm_backward
    dx, dgamma, _ = backward(dy, cache)
    projection = (dy * normalized).mean()
    assert_close(dgamma, [projection * x.size], dtype, abs(dy * normalized).sum())
    expected = (dy - to_float64(dy).mean() - normalized * projection) * inverse_std
    assert_close(dx, expected, dtype, abs(dy).max() * inverse_std)


def test_large_mean_in_inference(library):
    x = np.array([[1e7], [1e7 + 1], [1e7 + 2]], np.float32)
    running = {"running_mean": x[1], "running_var": np.full(1, 0.5, np.float32)}
    y, _ = normalize(library, x, training=False, **running)
    assert_close(y, (to_float64(x) - x[1]) / np.sqrt(0.5 + 1e-5), np.float32)


@each_layout
def test_gradient_with_a_large_mean(library, shape):
    x, dy = draw_normal((2, 1001), np.float32)
    x, dy = x.reshape(shape), dy.reshape(shape) + np.float32(1e6)
    dx, dgamma, _ = library.batch_norm_backward(dy, normalize(library, x)[1])
    expected = reference.batch_norm_backward(dy - 1e6, normalize(reference, to_float64(x))[1])
    assert_close(dx, expected[0], np.float32, abs(expected[0]).max())
    assert_close(dgamma, expected[1], np.float32, x.size)


@each_layout
@pytest.mark.parametrize("outlier", [4, 30, 1e6])
@pytest.mark.parametrize("count", [1, 2])
def test_first_values_are_outliers(library, dtype, shape, outlier, count):
    x = draw_normal(100_000, dtype).reshape(shape)
    x.flat[:count] = outlier
    expected, _ = standardize_exactly(x)
    assert_close(normalize(library, x)[0], expected, dtype, abs(expected) + 1)


@each_layout
@each_norm
@pytest.mark.parametrize("value", [12345.678, 0.1, -1e30])
def test_constant_feature_gives_beta(library, dtype, shape, fused, value):
    x, running = np.full(1000, value, dtype).reshape(shape), create_running_statistics(dtype)
    y, _ = normalize(library, x, fused, beta=0.3, decay=0.0, **running)
    assert_same(y, np.full_like(x, 0.3))
    assert (running["running_mean"][0], running["running_var"][0]) == (x.flat[0], 0)


@each_layout
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_squares_beyond_float32(library, shape, size):
    x = (size * draw_normal(50)).astype(np.float32).reshape(shape)
    expected, _ = standardize_exactly(x)
    assert_close(normalize(library, x)[0], expected, np.float32, abs(expected).max())


@each_loss
@each_width
def test_scores_with_a_large_mean(library, name, options, classes):
    scores, labels = np.round(4 * draw_exact_values((9, classes))), np.arange(9) % 2
    loss, grad = getattr(library, name)(np.float32(scores + 1e7), labels, **options)
    expected_loss, expected_grad = getattr(reference, name)(scores, labels, **options)
    assert_close(loss, expected_loss, np.float32)
    assert_close(grad, expected_grad, np.float32, abs(expected_grad).max())


@each_width
def test_small_margin_with_large_scores(library, classes):
    loss, _ = library.hinge_loss(np.full((1, classes), 1e7, np.float32), [0], margin=0.1)
    assert_close(loss, 0.1 * (classes - 1), np.float32)


@pytest.mark.usefixtures("isa")
class TestLongSums:
    """Equal terms are the worst case, because their rounding errors have the same sign."""

    @pytest.mark.parametrize("axis", range(3), ids=["rows", "n_in", "n_out"])
    def test_linear(self, axis):
        rows, n_in, n_out = (MILLIONS if i == axis else 1 for i in range(3))
        x, w, dy = (
            np.full(shape, 0.1, np.float32)
            for shape in ((rows, n_in), (n_in, n_out), (rows, n_out))
        )
        y, cache = fastnn.linear(x, w, np.zeros(n_out, np.float32))
        tenth = float(x[0, 0])
        expected = n_in * tenth**2, n_out * tenth**2, rows * tenth**2, rows * tenth
        for result, total in zip((y, *fastnn.linear_backward(dy, cache)), expected, strict=True):
            assert_close(result.ravel()[[0, -1]], [total, total], np.float32)

    @each_layout
    def test_batch_norm(self, shape):
        x = np.resize(np.float32([0.1, 0.7]), MILLIONS + 1).reshape(shape)
        running = create_running_statistics(np.float32)
        _, cache = normalize(fastnn, x, decay=0.0, **running)
        _, dgamma, dbeta = fastnn.batch_norm_backward(x, cache)
        x = to_float64(x)
        expected = x.mean(), x.var(ddof=1), x.size * x.var() / np.sqrt(x.var() + 1e-5), x.sum()
        assert_close(np.concatenate([*running.values(), dgamma, dbeta]), expected, np.float32)

    @each_loss
    def test_loss_over_rows(self, name, options):
        row, loss = np.float32([[0.1, 0.7]]), partial(getattr(fastnn, name), **options)
        weights = np.full(MILLIONS, 0.1, np.float32)
        mean, grad = loss(row.repeat(MILLIONS, 0), np.zeros(MILLIONS, int), sample_weight=weights)
        expected_mean, expected_grad = loss(to_float64(row), [0])
        assert_close(mean, expected_mean, np.float32)
        assert_close(grad[-1:], expected_grad / MILLIONS, np.float32)

    @each_loss
    def test_loss_over_classes(self, name, options):
        scores = np.full((1, MILLIONS), 0.1, np.float32)
        scores[0, 0] = 0.7
        loss, grad = getattr(fastnn, name)(scores, [0], **options)
        expected_loss, expected_grad = call_in_float64(
            getattr(reference, name), scores, [0], **options
        )
        assert_close(loss, expected_loss, np.float32)
        assert_close(grad[0, [0, -1]], expected_grad[0, [0, -1]], np.float32)

    def test_softmax(self):
        probs = fastnn.softmax(np.resize(np.float32([0.1, 0.7]), MILLIONS))
        assert_close(probs.sum(dtype=np.float64), 1, np.float32)


@each_norm
@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 1, 1)])
def test_one_value_per_channel_in_training(library, fused, shape):
    with pytest.raises(ValueError, match="at least two values per channel"):
        normalize(library, np.ones(shape), fused)


@each_norm
@pytest.mark.parametrize("shape", [(3, 20), (3, 20, 5)])
@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("value", [INF, -INF, NAN, "huge"])
def test_non_finite_batch_leaves_running_statistics_unchanged(
    library, dtype, fused, shape, row, value
):
    x, out, running = (
        draw_normal(shape, dtype),
        np.zeros(shape, dtype),
        create_running_statistics(dtype, 20),
    )
    x[row, 17] = np.finfo(dtype).max / 8 if value == "huge" else value
    cause = "channel 17 overflows" if value == "huge" else f"{value} in row {row}, channel 17"
    with pytest.raises(ValueError, match=cause):
        normalize(library, x, fused, out=out, **running)
    assert_same(list(running.values()), list(create_running_statistics(dtype, 20).values()))
    assert not out.any()


@pytest.mark.parametrize(
    ("key", "value"), [("running_mean", NAN), ("running_var", -1.0), ("running_var", INF)]
)
def test_invalid_running_statistics_raise_in_inference(library, dtype, key, value):
    running = create_running_statistics(dtype, 3)
    running[key][2] = value
    with pytest.raises(ValueError, match=f"channel 2 has .*{value}"):
        normalize(library, draw_normal((4, 3), dtype), training=False, **running)


@each_width
@pytest.mark.parametrize(
    ("name", "soft"),
    [("softmax_cross_entropy", False), ("softmax_cross_entropy", True), ("hinge_loss", False)],
)
def test_masked_classes(library, dtype, classes, name, soft):
    scores = pad_rows([[-INF, 0]], classes, dtype)
    labels = pad_rows([[0, 1]], classes, dtype, 0) if soft else [1]
    assert_same(getattr(library, name)(scores, labels), (0.0, np.zeros_like(scores)))
    assert_same(library.softmax(scores), pad_rows([[0, 1]], classes, dtype, 0))


@each_width
def test_label_on_a_masked_class_has_infinite_loss(library, dtype, classes):
    results = library.softmax_cross_entropy(pad_rows([[-INF, 0]], classes, dtype), [0])
    assert_same(results, (INF, pad_rows([[-1, 1]], classes, dtype, 0)))


@each_loss
@each_width
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_zero_weight_rows_give_zero_for_any_scores(
    library, dtype, name, options, classes, reduction
):
    scores = pad_rows([[1, 2], [NAN, 0], [INF, 0], [-INF, -INF]], classes, dtype)
    loss = partial(getattr(library, name), scores, reduction=reduction, **options)
    zeros = np.zeros(4, dtype) if reduction == "none" else 0.0, np.zeros_like(scores)
    assert_same(loss([-100] * 4, ignore_index=-100), zeros)
    assert_same(loss([0] * 4, sample_weight=np.zeros(4)), zeros)
    assert_same(loss([0] * 4, class_weight=np.zeros(classes)), zeros)


@each_loss
@pytest.mark.parametrize("size", [1e-300, 1e-42, 1e300])
def test_mean_is_invariant_to_the_weight_scale(library, name, options, size):
    loss = partial(
        getattr(library, name), draw_exact_values((5, 3), np.float32), [0, 1, 2, 0, 1], **options
    )
    for result, expected in zip(loss(sample_weight=np.full(5, size)), loss(), strict=True):
        assert_close(result, expected, np.float32)


@each_width
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("margin", [0.5, 5, 20, 40, 80])
def test_tiny_loss_has_full_relative_precision(library, dtype, classes, soft, margin):
    scores = pad_rows([[margin]], classes, dtype, 0)
    labels = pad_rows([[1]], classes, dtype, 0) if soft else [0]
    with mpmath.workdps(80):
        total = mpmath.exp(margin) + classes - 1
        expected_loss, other = float(mpmath.log(total) - margin), float(1 / total)
    loss, grad = library.softmax_cross_entropy(scores, labels)
    assert_close(loss, expected_loss, dtype)
    assert_close(grad, pad_rows([[-(classes - 1) * other]], classes, float, other), dtype)


def test_softmax_over_the_whole_range_of_exp(library, dtype):
    gaps = np.linspace(1.1 * np.log(np.finfo(dtype).tiny), 0, 1001).astype(dtype)
    with mpmath.workdps(40):
        expected = [float(1 / (1 + mpmath.exp(-gap))) for gap in gaps.tolist()]
    assert_close(library.softmax(np.stack([gaps, 0 * gaps], axis=1))[:, 0], expected, dtype)


@each_width
def test_largest_scores_do_not_overflow(library, dtype, classes):
    largest = np.finfo(dtype).max
    scores = pad_rows([[largest]], classes, dtype, -largest)
    assert_same(library.softmax(scores), pad_rows([[1]], classes, dtype, 0))
    for loss in (library.softmax_cross_entropy, library.hinge_loss):
        assert_same(loss(scores, [0]), (0.0, np.zeros_like(scores)))


@pytest.mark.parametrize("drop_prob", [0.0, 1e-9])
def test_relu_propagates_nan(library, dtype, drop_prob):
    x = np.array([[NAN], [-1], [1], [-INF]], dtype).repeat(19, axis=1)
    expected = np.array([[NAN], [0], [1], [0]]).repeat(19, axis=1)
    options = {"drop_prob": drop_prob, "seed": 0}
    y, cache = library.linear_relu_dropout(x[:, :1], np.ones((1, 19), dtype), **options)
    assert_close(y, expected / (1 - drop_prob), dtype)
    assert np.isnan(library.linear_relu_dropout_backward(np.ones_like(y), cache)[1]).all()
    y, _ = normalize(
        library, x, True, training=False, eps=1e-30, **create_running_statistics(dtype, 19)
    )
    assert_close(y, expected, dtype)


@each_norm
def test_nan_stays_in_its_channel(library, dtype, fused):
    x = draw_normal((5, 19), dtype)
    expected, _ = normalize(library, x, fused)
    x[2, 7] = expected[:, 7] = NAN
    assert_close(normalize(library, x, fused)[0], expected, dtype, scale=1)


@pytest.mark.parametrize("value", [NAN, INF])
def test_zero_inputs_propagate_a_non_finite_weight(library, dtype, value):
    w = np.ones((70, 130), dtype)
    w[33, 129] = value
    y, _ = library.linear(np.zeros((64, 70), dtype), w)
    assert np.isnan(y[:, 129]).all() and not y[:, :129].any()


@each_loss
@each_width
@pytest.mark.parametrize("column", [0, -1])
def test_nan_score_affects_only_its_row(library, dtype, name, options, classes, column):
    scores = draw_normal((3, classes), dtype)
    scores[1, column] = NAN
    losses, grad = getattr(library, name)(scores, [0, 0, 0], reduction="none", **options)
    for result in (losses[:, None], grad, library.softmax(scores)):
        assert np.isnan(result).any(axis=1).tolist() == [False, True, False]


def test_rates_of_zero_and_one(library, dtype):
    x = np.array([1.5, -2, INF, NAN] * 9, dtype)
    y, _ = library.dropout(x, drop_prob=0)
    assert_same(y, x)
    assert not np.shares_memory(x, y)
    y, cache = library.dropout(x, drop_prob=1)
    assert_same((y, library.dropout_backward(x, cache)), [np.zeros_like(x)] * 2)


@pytest.mark.parametrize(("drop_prob", "expected"), [(0.001, 10_000), (0.999, 9_990_000)])
def test_extreme_rates_are_not_rounded(isa, drop_prob, expected):
    y, _ = fastnn.dropout(np.ones(10**7, np.float32), drop_prob=drop_prob, seed=0)
    assert abs(np.count_nonzero(y == 0) - expected) <= 400  # four standard deviations


def test_masks_are_uncorrelated_at_every_lag():
    size = 2**16
    seeds = [0, 1, 2, 3, 2**32, 2**32 + 1, 2**63]
    masks = [fastnn.dropout(np.ones(size), drop_prob=0.5, seed=seed)[0] - 1 for seed in seeds]
    spectra = np.fft.rfft(masks)
    correlations = np.fft.irfft(spectra[:, None] * spectra.conj()) / size
    correlations[..., 0] -= np.eye(len(seeds))
    assert abs(correlations).max() < 6 / np.sqrt(size)  # six standard deviations


def test_unseeded_masks_differ(library):
    first, second = (library.dropout(np.ones(256), drop_prob=0.5)[0] for _ in range(2))
    assert (first != second).any()


def test_kernels_preserve_the_float_mode_and_the_environment(isa, dtype):
    environment = dict(os.environ)
    x, labels = draw_normal((300, 300), dtype), np.arange(300)
    for kernel in (
        lambda: fastnn.linear_backward(*fastnn.linear(x, x)),
        lambda: fastnn.dropout_backward(*fastnn.dropout(x, drop_prob=0.5)),
        lambda: fastnn.batch_norm_backward(*normalize(fastnn, x)),
        lambda: fastnn.softmax(x),
        lambda: fastnn.softmax_cross_entropy(x, labels),
        lambda: fastnn.hinge_loss(x, labels),
    ):
        kernel()
        assert (sys.float_info.min / 2).hex() == "0x0.8000000000000p-1022"
    assert dict(os.environ) == environment


@pytest.mark.slow
def test_offsets_past_two_to_the_31():
    """Needs 9 GB: the input is mostly untouched zero pages, and one output is reused."""
    rows, cols = 65537, 32768
    x, out = np.zeros((rows, cols), np.float32), np.empty((rows, cols), np.float32)
    x[0] = x[-1] = 1 + abs(draw_exact_values(cols))
    last, ones = to_float64(x[-1:]), np.ones(cols, np.float32)

    fastnn.dropout(x, drop_prob=0.5, seed=1, out=out)
    assert_same(out[-1] != 0, generate_keep_mask(0.5, 1, x.size - cols, x.size))
    assert (out[0] != out[-1]).any()

    fastnn.softmax(x, out=out)
    assert_close(out[-1:], reference.softmax(last), np.float32)
    for name in ("softmax_cross_entropy", "hinge_loss"):
        getattr(fastnn, name)(x, np.zeros(rows, int), reduction="sum", out=out)
        assert_close(out[-1:], getattr(reference, name)(last, [0])[1], np.float32)

    fastnn.batch_norm(x, ones, 0 * ones, out=out)
    assert_close(out[-1, :1], standardize_exactly(x[:, 0])[0][-1:], np.float32)

    y, cache = fastnn.linear(x, ones[:, None])
    assert y[-1, 0] == last.sum()
    dx, dw, _ = fastnn.linear_backward(x[:, :1], cache, out=(out, None, None))
    assert_same((dx[-1], dw[:, 0]), (x[-1, 0] * ones, 2 * x[-1, 0] * x[-1]))
