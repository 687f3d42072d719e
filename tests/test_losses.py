from functools import partial

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_same,
    call_in_float64,
    draw_exact_values,
    draw_normal,
    list_edge_sizes,
    size_strategy,
    to_float64,
)
from hypothesis import given
from hypothesis import strategies as st

import fastnn
from fastnn import reference

pytestmark = pytest.mark.usefixtures("isa")

row_counts = size_strategy(256, 512, min_size=0)
class_counts = size_strategy(128, 256, 1024)
reductions = st.sampled_from(["mean", "sum", "none"])
EXTRAS = ("sample_weight", "class_weight", "ignore_index")
extra_sets = st.sets(st.sampled_from(EXTRAS))

# Each variant: the function, whether labels are probabilities, and its own options.
VARIANTS = {
    "cross_entropy": ("softmax_cross_entropy", False, {}),
    "smoothed": ("softmax_cross_entropy", False, {"label_smoothing": 0.1}),
    "uniform": ("softmax_cross_entropy", False, {"label_smoothing": 1.0}),
    "soft": ("softmax_cross_entropy", True, {}),
    "soft_smoothed": ("softmax_cross_entropy", True, {"label_smoothing": 0.2}),
    "hinge": ("hinge_loss", False, {}),
    "squared_hinge": ("hinge_loss", False, {"squared": True, "margin": 0.5}),
    "perceptron": ("hinge_loss", False, {"margin": 0.0}),
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def create_inputs(variant, rows, classes, dtype, extras=()):
    """Returns the function's name, the scores, and its other arguments."""
    name, soft, options = VARIANTS[variant]
    rng = np.random.default_rng(rows)
    # Multiples of 1/8 hit the hinge's kink exactly, in both dtypes.
    scores = (draw_exact_values if name == "hinge_loss" else draw_normal)((rows, classes), dtype)
    labels = rng.integers(classes, size=rows)
    if "ignore_index" in extras:
        labels[1::3] = -100
    if soft:
        labels = rng.dirichlet(np.ones(classes), rows).astype(dtype)
    values = abs(draw_exact_values(rows, dtype, 1)), abs(draw_exact_values(classes, dtype, 2)), -100
    chosen = {key: value for key, value in zip(EXTRAS, values, strict=True) if key in extras}
    return name, scores, {"labels": labels, **options, **chosen}


def assert_matches_reference(variant, rows, classes, dtype, extras=(), reduction="mean"):
    name, scores, options = create_inputs(variant, rows, classes, dtype, extras)
    options["reduction"] = reduction
    loss, grad = getattr(fastnn, name)(scores, **options)
    expected_loss, expected_grad = call_in_float64(getattr(reference, name), scores, **options)
    assert type(loss) is (np.ndarray if reduction == "none" else float)
    assert_close(loss, expected_loss, dtype)
    scale = None
    if name == "softmax_cross_entropy":
        # Probability and target may cancel, so errors scale with the row's weight. Equal scores
        # have a loss of that weight times log(classes).
        flat = partial(call_in_float64, reference.softmax_cross_entropy, 0 * scores)
        weights = flat(**options | {"reduction": "none"})[0]
        if reduction == "mean" and weights.any():
            weights *= flat(**options)[0] / weights.sum()
        scale = weights[:, None] / np.log(max(classes, 2))
    assert_close(grad, expected_grad, dtype, scale)

    loss_alone, no_grad = getattr(fastnn, name)(scores, need_grad=False, **options)
    assert_close(loss_alone, expected_loss, dtype)
    assert no_grad is None


@each_variant
@given(row_counts, class_counts, extra_sets, reductions)
def test_matches_reference(dtype, variant, rows, classes, extras, reduction):
    assert_matches_reference(variant, rows, classes, dtype, extras, reduction)


@each_variant
@pytest.mark.parametrize("shape", [(4099, 10), (517, 49), (67, 1029), (5, 22001)])
def test_many_tasks(dtype, variant, shape):
    assert_matches_reference(variant, *shape, dtype)
    assert_matches_reference(variant, *shape, dtype, EXTRAS, "none")


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "hinge_loss"])
def test_label_in_every_column(dtype, name):
    for classes in [*range(1, 70), *list_edge_sizes(128)]:
        arguments = draw_exact_values((classes, classes), dtype), np.arange(classes)
        results = getattr(fastnn, name)(*arguments, reduction="none")
        expected = call_in_float64(getattr(reference, name), *arguments, reduction="none")
        for result, truth in zip(results, expected, strict=True):
            assert_close(result, truth, dtype)


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "hinge_loss"])
def test_ignore_index_may_be_a_class(dtype, name):
    scores, labels = draw_exact_values((40, 4), dtype), np.arange(40) % 4
    loss, grad = getattr(fastnn, name)(scores, labels, ignore_index=0)
    kept = labels != 0
    expected_loss, expected_grad = getattr(reference, name)(to_float64(scores)[kept], labels[kept])
    assert_close(loss, expected_loss, dtype)
    assert_close(grad[kept], expected_grad, dtype)
    assert not grad[~kept].any()


@each_variant
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("classes", [5, 50])
def test_numerical_gradient(variant, reduction, classes):
    name, scores, options = create_inputs(variant, 4, classes, np.float64, EXTRAS)
    scores += 0.01 * draw_normal(scores.shape)  # off the kinks
    loss = partial(getattr(fastnn, name), reduction=reduction, **options)
    fastnn.check_gradient(lambda scores: np.sum(loss(scores)[0]), scores, loss(scores)[1])


@given(st.lists(size_strategy(min_size=0), max_size=2), size_strategy(128))
def test_softmax_matches_reference(dtype, leading, classes):
    scores = draw_normal((*leading, classes), dtype)
    assert_close(fastnn.softmax(scores), reference.softmax(to_float64(scores)), dtype)


@pytest.mark.parametrize("shape", [(4099, 10), (517, 49), (5, 22001), (3, 0)])
def test_softmax_over_many_tasks_or_none(dtype, shape):
    scores = draw_exact_values(shape, dtype)
    assert_close(fastnn.softmax(scores), reference.softmax(to_float64(scores)), dtype)


@pytest.mark.parametrize("classes", [7, 70])
def test_softmax_rows_are_independent(dtype, classes):
    scores = draw_normal((37, classes), dtype)
    assert_same(list(fastnn.softmax(scores)), [fastnn.softmax(row) for row in scores])


@pytest.mark.parametrize("classes", [3, 10, 67, 4000])
@pytest.mark.parametrize("in_place", [False, True])
def test_rows_outside_the_unshifted_range_match_the_reference(dtype, classes, in_place):
    largest_exponent = np.log(np.finfo(dtype).max)
    offsets = np.linspace(-1.5, 1.5, 61).round(2) * largest_exponent
    scores = (np.round(8 * draw_normal((61, classes))) / 4 + offsets.round()[:, None]).astype(dtype)
    labels = np.arange(61) % classes
    expected = reference.softmax_cross_entropy(to_float64(scores), labels, reduction="none")
    probabilities = fastnn.softmax(scores)
    assert_close(probabilities, reference.softmax(to_float64(scores)), dtype)
    assert_same([fastnn.softmax(row) for row in scores], list(probabilities))
    out = scores if in_place else None
    losses, grad = fastnn.softmax_cross_entropy(scores, labels, reduction="none", out=out)
    assert_close(losses, expected[0], dtype)
    assert_close(grad, expected[1], dtype)


@pytest.mark.parametrize("classes", [10, 300, 1027, 2500])
def test_confident_rows_keep_their_relative_accuracy(dtype, classes):
    scores, labels = draw_exact_values((25, classes), dtype), np.arange(25) * 997 % classes
    scores[np.arange(25), labels] += np.arange(25) + np.log(classes).round() - 4
    expected = reference.softmax_cross_entropy(to_float64(scores), labels, reduction="none")
    losses, grad = fastnn.softmax_cross_entropy(scores, labels, reduction="none")
    assert_close(losses, expected[0], dtype, expected[0])
    assert_close(grad, expected[1], dtype, abs(expected[1]).max(axis=1, keepdims=True))


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "hinge_loss"])
@pytest.mark.parametrize("classes", [3, 27, 1027])
def test_nan_stays_in_its_row(dtype, name, classes):
    scores, labels = draw_exact_values((40, classes), dtype), np.arange(40) % classes
    expected_losses, expected_grad = getattr(fastnn, name)(scores, labels, reduction="none")
    has_nan = np.arange(40) % 8 == 0
    scores[has_nan, 0] = np.nan
    losses, grad = getattr(fastnn, name)(scores, labels, reduction="none")
    assert np.isnan(losses[has_nan]).all()
    assert_same(losses[~has_nan], expected_losses[~has_nan])
    assert_same(grad[~has_nan], expected_grad[~has_nan])
