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
    size_strategy,
    to_float64,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from test_arguments import LAYOUTS, WRITABLE_LAYOUTS

import fastnn
from fastnn import reference
from fastnn._ops.loss_validation import check_targets

INF, NAN = np.inf, np.nan
# Each variant: the function, its own options, and how it makes targets of numbers from -2 to 2.
VARIANTS = {
    "sigmoid": ("sigmoid_cross_entropy", {}, lambda t: np.clip(t, 0, 1)),
    "hinge": ("binary_hinge_loss", {}, lambda t: t > 0),
    "squared_hinge": (
        "binary_hinge_loss",
        {"squared": True, "margin": 0.5},
        lambda t: np.where(t > 0, 1, -1),
    ),
    "squared": ("squared_error", {}, np.asarray),
    "absolute": ("absolute_error", {}, np.asarray),
    "huber": ("huber_loss", {"delta": 0.75}, np.asarray),
    "poisson": ("poisson_loss", {}, abs),
    "deviance": ("poisson_loss", {"half_deviance": True}, abs),
    "quantile": ("quantile_loss", {"quantile": 0.999}, np.asarray),
    "minimum": ("quantile_loss", {"quantile": 0.0}, np.asarray),
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def get_loss_function(library, variant):
    name, options, _ = VARIANTS[variant]
    return partial(getattr(library, name), **options)


def create_inputs(variant, shape, dtype=np.float64):
    """Multiples of 1/8 hit the kinks exactly, in both dtypes."""
    return draw_exact_values(shape, dtype), VARIANTS[variant][2](
        draw_exact_values(shape, seed=1)
    ).astype(dtype)


def assert_matches_reference(variant, shape, dtype, weighted=False, reduction="mean"):
    arrays = create_inputs(variant, shape, dtype)
    weights = abs(draw_exact_values(shape[0], dtype, 2)) if weighted else None
    options = {"sample_weight": weights, "reduction": reduction}
    expected = call_in_float64(get_loss_function(reference, variant), *arrays, **options)
    scales = [None, None]
    if variant in ("sigmoid", "poisson", "deviance"):
        # Their terms cancel, so errors scale with the weights, which a residual of 1 measures.
        scales = call_in_float64(
            reference.absolute_error, np.ones(shape), np.zeros(shape), **options
        )
    results = get_loss_function(fastnn, variant)(*arrays, **options)
    assert type(results[0]) is (np.ndarray if reduction == "none" else float)
    for result, truth, scale in zip(results, expected, scales, strict=True):
        assert_close(result, truth, dtype, None if scale is None else scale + abs(truth), 4)
    assert_same(
        get_loss_function(fastnn, variant)(*arrays, need_grad=False, **options), (results[0], None)
    )


@each_variant
@settings(max_examples=30)
@given(
    size_strategy(256, min_size=0),
    st.integers(1, 5) | size_strategy(256, 1024, min_size=0),
    st.booleans(),
    st.sampled_from(["mean", "sum", "none"]),
)
def test_matches_reference(isa, dtype, variant, rows, cols, weighted, reduction):
    assert_matches_reference(variant, (rows, cols), dtype, weighted, reduction)


@each_variant
def test_many_tasks(isa, dtype, variant):
    for shape in [(33001,), (4099, 3), (517, 7, 7), (2, 17001)]:
        assert_matches_reference(variant, shape, dtype)
        assert_matches_reference(variant, shape, dtype, True, "none")


@each_variant
def test_numerical_gradient(library, variant):
    scores, targets = create_inputs(variant, (4, 5))
    scores += 0.01 * draw_normal(scores.shape)  # off the kinks
    loss = partial(get_loss_function(library, variant), sample_weight=[1, 0, 2, 0.5])
    fastnn.check_gradient(lambda s: loss(s, targets)[0], scores, loss(scores, targets)[1])


def test_agrees_with_torch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    for variant, peer in {
        "sigmoid": functional.binary_cross_entropy_with_logits,
        "squared": functional.mse_loss,
        "absolute": functional.l1_loss,
        "huber": partial(functional.huber_loss, delta=0.75),
        "poisson": functional.poisson_nll_loss,
    }.items():
        arrays = create_inputs(variant, (9, 5))
        expected = peer(*map(torch.from_numpy, arrays), reduction="sum").item() / 9
        assert_close(get_loss_function(fastnn, variant)(*arrays)[0], expected, np.float64)


def test_agrees_with_sklearn():
    metrics = pytest.importorskip("sklearn.metrics")
    pred, target = create_inputs("poisson", (40,))
    for variant, expected in {
        "deviance": metrics.mean_poisson_deviance(target, np.exp(pred)) / 2,
        "quantile": metrics.mean_pinball_loss(target, pred, alpha=0.999),
        "hinge": metrics.hinge_loss(target > 1, pred),
    }.items():
        truth = target > 1 if variant == "hinge" else target
        assert_close(get_loss_function(fastnn, variant)(pred, truth)[0], expected, np.float64)


@pytest.mark.parametrize("target", [0, 1])
def test_sigmoid_is_accurate_for_tiny_results(library, dtype, target):
    scores = np.linspace(-80, 80, 161, dtype=dtype)
    with mpmath.workdps(60):
        odds = [mpmath.exp((1 - 2 * target) * float(score)) for score in scores]
        losses = np.array([mpmath.log1p(value) for value in odds], float)
        slopes = np.array([(1 - 2 * target) * value / (1 + value) for value in odds], float)
    targets = np.full(161, target)
    results = library.sigmoid_cross_entropy(scores, targets, reduction="none")
    assert_close(results[0], losses, dtype, roundings=3)
    assert_close(results[1], slopes, dtype, roundings=3)
    tiny = losses < 1e-8
    total, _ = library.sigmoid_cross_entropy(scores[tiny], targets[tiny], reduction="sum")
    assert_close(total, losses[tiny].sum(), dtype, roundings=3)


def test_poisson_over_the_whole_range(library, dtype):
    top = np.log(np.finfo(dtype).max)
    pred = np.append(np.linspace(5 - top, top - 1e-3, 300), top + 1e-3).astype(dtype)
    with mpmath.workdps(40):
        rates = [*(float(mpmath.exp(float(value))) for value in pred[:-1]), INF]
    for result in library.poisson_loss(pred, np.zeros(301, int), reduction="none"):
        assert_close(result, rates, dtype, roundings=2)


@pytest.mark.parametrize("count", [1e-20, 0.3, 1, 7, 1e6, 1e30])
def test_deviance_of_a_close_fit_does_not_cancel(isa, dtype, count):
    gaps = np.concatenate([np.geomspace(1e-3, 5, 40), -np.geomspace(1e-3, 5, 40)])
    pred, target = (np.log(count) + gaps).astype(dtype), np.full(80, count, dtype)
    with mpmath.workdps(60):
        t = mpmath.mpf(float(target[0]))
        expected = [float(t * (mpmath.log(t) - p - 1) + mpmath.exp(p)) for p in pred.tolist()]
    losses, _ = fastnn.poisson_loss(pred, target, half_deviance=True, reduction="none")
    assert_close(losses, expected, dtype, expected + count * abs(gaps), roundings=4)


@pytest.mark.parametrize(
    ("variant", "target", "losses", "slopes"),
    [
        ("sigmoid", 0, [0, INF], [0, 1]),
        ("sigmoid", 1, [INF, 0], [-1, 0]),
        ("sigmoid", 0.25, [INF, INF], [-0.25, 0.75]),
        ("hinge", 1, [INF, 0], [-1, 0]),
        ("squared_hinge", -1, [0, INF], [0, INF]),
        ("squared", 1, [INF, INF], [-INF, INF]),
        ("absolute", 1, [INF, INF], [-1, 1]),
        ("huber", 1, [INF, INF], [-0.75, 0.75]),
        ("poisson", 0, [0, INF], [0, INF]),
        ("poisson", 2, [INF, INF], [-2, INF]),
        ("deviance", 0, [0, INF], [0, INF]),
        ("deviance", 2, [INF, INF], [-2, INF]),
        ("minimum", 1, [0, INF], [0, 1]),
    ],
)
def test_infinite_and_nan_scores(library, dtype, variant, target, losses, slopes):
    loss = get_loss_function(library, variant)
    scores, targets = np.array([-INF, INF, NAN], dtype), np.full(3, target, dtype)
    expected = np.array([[*losses, NAN], [*slopes, NAN]], dtype)
    assert_same(loss(scores, targets, reduction="none"), tuple(expected))
    for i in range(3):
        assert_same(loss(scores[i : i + 1], targets[:1]), (float(expected[0, i]), expected[1, [i]]))


@each_variant
@pytest.mark.parametrize("cols", [1, 3, 9, 100])
def test_rows_without_weight_give_zeros(library, variant, cols):
    loss = get_loss_function(library, variant)
    scores, targets = create_inputs(variant, (3, cols))
    scores[1] = NAN
    value, grad = loss(scores, targets, sample_weight=[1, 0, 1])
    assert_close(value, loss(scores[::2], targets[::2])[0], np.float64)
    assert not grad[1].any()
    assert_same(loss(scores, targets, sample_weight=np.zeros(3)), (0.0, np.zeros((3, cols))))


@pytest.mark.parametrize("variant", ["sigmoid", "squared"])
@pytest.mark.parametrize("shape", [(2_000_000,), (1, 2_000_000)])
def test_long_sums_do_not_drift(isa, dtype, variant, shape):
    loss = partial(get_loss_function(fastnn, variant), reduction="sum", need_grad=False)
    scores, targets = np.full(shape, 0.1, dtype), np.ones(shape, bool)
    term, _ = get_loss_function(reference, variant)(to_float64(scores.flat[:1]), [1])
    for weights in (None, np.ones(shape[0])):
        assert_close(loss(scores, targets, sample_weight=weights)[0], term * scores.size, dtype)
    mean, _ = loss(scores, targets, sample_weight=np.full(shape[0], 0.1), reduction="mean")
    assert_close(mean, term * scores[0].size, dtype)


@each_variant
def test_a_column_is_never_broadcast(library, variant):
    loss = get_loss_function(library, variant)
    scores, targets = create_inputs(variant, (5,))
    value, grad = loss(scores, targets)
    for out in (None, np.empty((5, 1))):
        assert_same(loss(scores[:, None], targets, out=out), (value, grad[:, None]))
    assert_same(loss(scores, targets[:, None]), (value, grad))
    for shape, other in [
        ((5, 5), (5,)),
        ((5, 2), (5, 1)),
        ((5,), (1, 5)),
        ((5,), ()),
        ((5,), (4,)),
    ]:
        with pytest.raises(ValueError, match=r"^targets? must have shape"):
            loss(np.zeros(shape), np.zeros(other))
    with pytest.raises(ValueError, match=r"^(scores|pred) must have shape \(rows, \.\.\.\)"):
        loss(np.zeros(()), np.zeros(()))


@pytest.mark.parametrize("code", [*"?bBhHiIlLqQe", ">i4"])
def test_targets_of_any_narrower_dtype(isa, code):
    for shape in [(2500, 1), (300, 5), (3, 1100)]:
        scores = draw_normal(shape, np.float32)
        targets = (60 * draw_exact_values(shape)).astype(np.int64).astype(code)
        for reduction in ("mean", "none"):
            loss = partial(fastnn.absolute_error, scores, reduction=reduction)
            assert_same(loss(targets), loss(targets.astype(np.float32)))


@pytest.mark.parametrize("key", ["pred", "target", "sample_weight"])
def test_any_layout_matches_a_contiguous_copy(key):
    arrays = {"pred": (6, 4), "target": (6, 4), "sample_weight": (6,)}
    arrays = {
        name: abs(draw_exact_values(shape, seed=len(name))).round()
        for name, shape in arrays.items()
    }
    if key != "sample_weight":
        del arrays["sample_weight"]
    for layout in LAYOUTS.values():
        value = layout(arrays[key])
        results = (fastnn.huber_loss(**arrays | {key: v}) for v in (value, np.array(value, float)))
        assert_same(*results)


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
@pytest.mark.parametrize("weights", [None, [1, 0, 2]])
def test_out_may_be_the_scores_but_not_the_targets(library, layout, weights):
    loss = partial(library.sigmoid_cross_entropy, sample_weight=weights)
    scores, targets = map(WRITABLE_LAYOUTS[layout], create_inputs("sigmoid", (3, 21)))
    expected = loss(scores, targets)
    with pytest.raises(ValueError, match="out overlaps targets"):
        loss(scores, targets, out=targets)
    value, grad = loss(scores, targets, out=scores)
    assert grad is scores
    assert_same((value, grad), expected)


BAD_TARGETS = {
    "sigmoid": [-1e-30, 1.001, 2, -1],
    "hinge": [0.5, 2, -1, -1.0],
    "squared_hinge": [0, 0.0, -2],
    "poisson": [-1e-30, -1],
    "deviance": [-0.5],
}


@each_variant
@pytest.mark.parametrize("shape", [(7, 3), (6001, 3), (40, 101)])
def test_invalid_targets_are_located_and_nothing_is_written(isa, variant, shape):
    scores, good = create_inputs(variant, shape, np.float32)
    out, row = np.zeros_like(scores), shape[0] - 1
    for value in [NAN, INF, -INF, *BAD_TARGETS.get(variant, [])]:
        targets = good.astype(np.float32 if isinstance(value, float) else np.int64)
        targets[row, 2] = value
        for options in ({}, {"out": out}, {"out": out, "sample_weight": np.zeros(shape[0])}):
            with pytest.raises(ValueError, match=rf"^targets?\[{row}, 2\] = .* \(row {row}\)"):
                get_loss_function(fastnn, variant)(scores, targets, **options)
    assert not out.any()


def test_first_negative_target_at_a_high_index(library):
    targets = np.append(np.ones(100), [-1, -1])
    assert library.binary_hinge_loss(np.zeros(102), targets)[0] == pytest.approx(1)


def test_error_for_a_chunk_reports_the_global_row():
    with pytest.raises(ValueError, match=r"^y\[101, 0\] = -1 \(row 101\) must be finite and at"):
        check_targets("poisson", "y", np.array([[1], [-1]]), first_row=100)


@pytest.mark.parametrize("value", [-1.0, NAN, INF])
def test_invalid_weights_are_located(library, dtype, value):
    weights = np.array([1, value, 1], dtype)
    with pytest.raises(ValueError, match=r"^sample_weight\[1\] = "):
        library.squared_error(*create_inputs("squared", (3,), dtype), sample_weight=weights)


@pytest.mark.parametrize(
    ("name", "key", "values"),
    [
        ("binary_hinge_loss", "margin", [-1.0, INF, NAN]),
        ("huber_loss", "delta", [0.0, -1.0, INF, NAN, "1"]),
        ("quantile_loss", "quantile", [-0.1, 1.1, NAN]),
        ("squared_error", "reduction", ["average", None]),
    ],
)
def test_invalid_scalars_are_named(library, name, key, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^{key} must be"):
            getattr(library, name)(np.ones(2), np.ones(2), **{key: value})
