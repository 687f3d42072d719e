import inspect
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal

import fastnn
from fastnn import reference
from fastnn.reference._random import SEGMENT_SIZE, generate_keep_mask, split_mix


@pytest.mark.parametrize("name", reference.__all__)
def test_signatures_match(name):
    assert inspect.signature(getattr(reference, name)) == inspect.signature(getattr(fastnn, name))


def test_every_kernel_has_a_reference():
    functions = inspect.getmembers(fastnn, inspect.isfunction)
    kernels = [name for name, f in functions if "out" in inspect.signature(f).parameters]
    assert sorted(kernels) == sorted(reference.__all__)


# The published values are from Stanford CS231n's assignment notebooks.
def test_published_linear(library):
    x = np.linspace(-0.1, 0.5, 240).reshape(2, 120)
    w = np.linspace(-0.2, 0.3, 360).reshape(120, 3)
    y, _ = library.linear(x, w, np.linspace(-0.3, 0.1, 3))
    assert y[0].round(8).tolist() == [1.49834967, 1.70660132, 1.91485297]


@pytest.mark.parametrize(
    ("name", "published"),
    [("hinge_loss", 8.999602749096233), ("softmax_cross_entropy", 2.302545844500738)],
)
def test_published_losses(library, dtype, name, published):
    rng = np.random.RandomState(231)
    scores, labels = 0.001 * rng.randn(50, 10), rng.randint(10, size=50)
    assert_close(getattr(library, name)(scores.astype(dtype), labels)[0], published, dtype)


def test_published_split_mix():
    assert split_mix(0) == 0xE220A8397B1DCDAF


def test_mask_does_not_repeat_after_32_bits_of_index():
    first, second = (
        generate_keep_mask(0.5, 1, start, start + 10_000) for start in (0, SEGMENT_SIZE)
    )
    assert abs((first == second).mean() - 0.5) < 0.025  # five standard deviations
    assert_same(generate_keep_mask(0.5, 1, SEGMENT_SIZE - 5, SEGMENT_SIZE + 10_000)[5:], second)


def test_weights_act_as_repeated_rows(library):
    scores, labels, counts = draw_normal((4, 3)), np.array([0, 1, 2, 1]), np.array([2, 1, 3, 1])
    for loss in (library.softmax_cross_entropy, library.hinge_loss):
        expected, _ = loss(scores.repeat(counts, axis=0), labels.repeat(counts))
        assert_close(loss(scores, labels, sample_weight=counts)[0], expected, np.float64)
        assert_close(loss(scores, labels, class_weight=counts[:3])[0], expected, np.float64)


def test_smoothing_is_a_soft_target(library):
    scores, labels = draw_normal((4, 5)), np.array([0, 4, 2, 1])
    expected = -((0.8 * np.eye(5)[labels] + 0.04) * np.log(library.softmax(scores))).sum() / 4
    for given in (labels, np.eye(5)[labels]):
        loss, _ = library.softmax_cross_entropy(scores, given, label_smoothing=0.2)
        assert_close(loss, expected, np.float64)


WITHOUT_KERNELS = """
import fastnn
from fastnn import reference

y, cache = reference.linear([[1.0, 2.0]], [[3.0, 0.0], [4.0, 0.0]])
loss, dy = reference.hinge_loss(y, [1])
print(loss, reference.linear_backward(dy, cache)[1].tolist())
fastnn.check_gradient(lambda y: reference.hinge_loss(y, [1])[0], y, dy)
fastnn.linear
"""


def test_reference_works_without_the_extension(tmp_path):
    compiled = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(fastnn.__path__[0], tmp_path / "fastnn", ignore=compiled)
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_KERNELS], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout == "12.0 [[1.0, -1.0], [2.0, -2.0]]\n", run.stderr
    assert "ImportError: fastnn.linear needs the compiled kernels" in run.stderr
