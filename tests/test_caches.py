"""A cached array that changes before backward gives the right gradient, or an error."""

import numpy as np
import pytest
from helpers import assert_same, draw_normal

import fastnn
from fastnn import reference

MODIFIED = r"^cache holds an array .* modified"
each_shape = pytest.mark.parametrize("shape", [(2, 3), (300, 256)])


@pytest.fixture(params=[fastnn, reference], ids=["native", "reference"])
def library(request):
    return request.param


@each_shape
@pytest.mark.parametrize("name", ["linear", "batch_norm", "layer_norm"])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("factor", [-1, 1 + 1e-6])
def test_modified_input(library, dtype, shape, name, index, factor):
    width = shape[1]
    parameter = draw_normal((width, width) if name == "linear" else width, dtype)
    inputs = [draw_normal(shape, dtype), parameter, draw_normal(width, dtype)]
    y, cache = getattr(library, name)(*inputs)
    inputs[index] *= factor
    with pytest.raises(ValueError, match=MODIFIED):
        getattr(library, f"{name}_backward")(y, cache)


def test_every_element_of_a_small_input_is_checked(library):
    x = draw_normal((31, 33), np.float32)
    y, cache = library.linear(x, draw_normal((33, 1), np.float32))
    for index, value in np.ndenumerate(x.copy()):
        x[index] = 0
        with pytest.raises(ValueError, match=MODIFIED):
            library.linear_backward(y, cache)
        x[index] = value


@each_shape
def test_modified_strided_input(library, shape):
    x = draw_normal(shape, np.float16)[::-1, ::2]
    y, cache = library.linear(x, draw_normal((x.shape[1], 2)))
    x *= 2
    with pytest.raises(ValueError, match=MODIFIED):
        library.linear_backward(y, cache)


def test_modified_list(library):
    w, dy = draw_normal((3, 2)).tolist(), draw_normal((4, 2))
    _, cache = library.linear(draw_normal((4, 3)), w)
    expected = library.linear_backward(dy, cache)[:2]
    w[0][0] = 5.0
    assert_same(library.linear_backward(dy, cache)[:2], expected)


@each_shape
@pytest.mark.parametrize("name", ["tanh", "logistic"])
def test_dropout_overwrites_an_output_that_backward_reads(library, shape, name):
    y, cache = getattr(library, name)(draw_normal(shape))
    library.dropout(y, drop_prob=0.5, seed=0, out=y)
    with pytest.raises(ValueError, match=MODIFIED):
        getattr(library, f"{name}_backward")(draw_normal(shape), cache)


@each_shape
@pytest.mark.parametrize("name", ["relu", "gelu"])
def test_dropout_overwrites_an_output_without_changing_the_gradient(library, shape, name):
    forward, backward = getattr(library, name), getattr(library, f"{name}_backward")
    y, cache = forward(draw_normal(shape))
    _, dropout_cache = library.dropout(y, drop_prob=0.5, seed=0, out=y)
    dy = library.dropout_backward(draw_normal(shape, seed=1), dropout_cache)
    assert_same(backward(dy, cache), backward(dy, forward(draw_normal(shape))[1]))


@each_shape
def test_relu_output_with_changed_signs(library, shape):
    x = draw_normal(shape)
    for (y, cache), backward in [
        (library.relu(x), library.relu_backward),
        (library.linear(x, np.eye(shape[1]), activation="relu"), library.linear_backward),
    ]:
        library.logistic(y, out=y)
        with pytest.raises(ValueError, match=MODIFIED):
            backward(np.ones(shape), cache)


def test_one_output_buffer_for_two_forward_calls(library):
    out, w = np.empty((4, 3)), draw_normal((3, 3))
    _, cache = library.linear(draw_normal((4, 3)), w, activation="tanh", out=out)
    library.linear(draw_normal((4, 3), seed=1), w, activation="tanh", out=out)
    with pytest.raises(ValueError, match=MODIFIED):
        library.linear_backward(draw_normal((4, 3)), cache)
