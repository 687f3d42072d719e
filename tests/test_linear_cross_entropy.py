"""The fused output layer and cross-entropy."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_close, assert_same, call_in_float64, draw_normal

import fastnn
from fastnn import reference


def make_inputs(rows, n_in, classes, dtype):
    labels = np.random.default_rng(0).integers(classes, size=rows)
    w = draw_normal((n_in, classes), dtype, 1) / 4
    return draw_normal((rows, n_in), dtype), w, draw_normal(classes, dtype, 2), labels


def make_options(variant, rows, classes):
    weights = {"sample_weight": np.arange(rows) % 3, "class_weight": np.arange(classes) % 4}
    return {
        "default": {},
        "weighted": {"label_smoothing": 0.1, "ignore_index": 1, **weights},
        "rows": {"reduction": "none", **weights},
        "soft": {"reduction": "sum"},
    }[variant]


@pytest.mark.parametrize("variant", ["default", "weighted", "rows", "soft"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(0, 3, 4), (1, 1, 1), (37, 21, 10), (1201, 7, 1100)])
def test_matches_reference(isa, dtype, shape, order, variant):
    """The largest shape has three chunks."""
    x, w, b, labels = make_inputs(*shape, dtype)
    if variant == "soft":
        labels = fastnn.softmax(draw_normal(shape[::2], dtype, 3))
    inputs = np.asarray(x, order=order), np.asarray(w, order=order), b, labels
    options = make_options(variant, *shape[::2])
    loss, gradients = fastnn.linear_cross_entropy(*inputs, **options)
    expected_loss, expected = call_in_float64(reference.linear_cross_entropy, *inputs, **options)
    assert_close(loss, expected_loss, dtype, 1 + abs(expected_loss))
    for actual, expected_value in zip(gradients, expected, strict=True):
        assert_close(
            actual, expected_value, dtype, abs(expected_value).max(initial=0), roundings=32
        )
    assert_same(fastnn.linear_cross_entropy(*inputs, **options, need_grad=False), (loss, None))


def test_numerical_gradient_with_batch_dimensions(library):
    inputs, labels = (
        [draw_normal((2, 3, 4)), draw_normal((4, 5)), draw_normal(5)],
        [[0, 1, 4], [2, 2, 3]],
    )
    _, gradients = library.linear_cross_entropy(*inputs, labels)
    for i, gradient in enumerate(gradients):

        def compute_loss(value, i=i):
            return library.linear_cross_entropy(*inputs[:i], value, *inputs[i + 1 :], labels)[0]

        fastnn.check_gradient(compute_loss, inputs[i], gradient)
    assert library.linear_cross_entropy(*inputs, labels, reduction="none")[0].shape == (2, 3)


def test_omitted_gradients(library):
    x, w, _, labels = make_inputs(5, 3, 4, np.float32)
    _, (dx, dw, db) = library.linear_cross_entropy(x, w, None, labels, need_dx=False)
    assert dx is None and db is None
    assert_same(dw, library.linear_cross_entropy(x, w, None, labels)[1][1])


def test_every_row_ignored(library):
    x, w, b, _ = make_inputs(2, 3, 4, np.float32)
    loss, gradients = library.linear_cross_entropy(x, w, b, [-100, -100], ignore_index=-100)
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


def test_tiny_loss_and_masked_class(library):
    x, w, b = np.float32([[1]]), np.float32([[20, 0, 0]]), np.float32([0, 0, -np.inf])
    loss, (_, _, db) = library.linear_cross_entropy(x, w, b, [0])
    assert_close([loss, *db], 2.0611536203143807e-09 * np.array([1, -1, 1, 0]), np.float32)


@pytest.mark.parametrize("name", ["labels", "sample_weight", "class_weight"])
def test_invalid_value_in_the_last_chunk_writes_nothing(library, name):
    x, w, b, labels = make_inputs(1201, 2, 1100, np.float32)
    arguments = {"labels": labels, "sample_weight": np.ones(1201), "class_weight": np.ones(1100)}
    arguments[name][-1] = -1
    out = tuple(map(np.zeros_like, (x, w, b)))
    with pytest.raises(ValueError, match=rf"^{name}\[\d+\] = -1"):
        library.linear_cross_entropy(x, w, b, out=out, **arguments)
    assert not any(array.any() for array in out)


def test_scratch_memory_is_bounded():
    inputs = make_inputs(600, 2, 100_000, np.float32)  # 240 MB of logits
    fastnn.release_memory()
    tracemalloc.start()
    try:
        fastnn.linear_cross_entropy(*inputs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 56e6
