"""fastnn.cython_api, as Cython, Numba and ctypes call it."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal

import fastnn
from fastnn import cython_api
from fastnn._ops.activation_table import ACTIVATIONS

OK, INVALID_ARGUMENT, INVALID_DATA, OUT_OF_MEMORY = range(4)
DECLARATIONS = Path(cython_api.__file__).with_suffix(".pxd").read_text()
SCALAR_TYPES = {
    "Py_ssize_t": ctypes.c_ssize_t,
    "int": ctypes.c_int,
    "double": ctypes.c_double,
    "uint64_t": ctypes.c_uint64,
}


def load_function(name, dtype):
    """Returns a ctypes function, typed by its capsule's signature."""
    capsule = cython_api.__pyx_capi__[f"{name}_{np.dtype(dtype).name}"]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    parameters = signature.decode().removeprefix("int (").removesuffix(")").split(", ")
    types = [ctypes.c_void_p if "*" in each else SCALAR_TYPES[each] for each in parameters]
    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(address)


def call_function(name, dtype, *arguments):
    pointers = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    return load_function(name, dtype)(*pointers)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """An extension module that is compiled outside the source tree."""
    pytest.importorskip("Cython")
    compiler = (sysconfig.get_config_var("CC") or "cl").split()[0]
    if not shutil.which(compiler) or os.environ.get("SKIP_COMPILER_TESTS"):
        pytest.skip("no C compiler for this Python")
    directory = tmp_path_factory.mktemp("client")
    shutil.copy(Path(__file__).parent / "cython_client/client.pyx", directory)
    # Cython searches sys.path for the .pxd, which an editable installation is not on.
    search_path = os.pathsep.join([str(Path(fastnn.__file__).parent.parent), *sys.path])
    subprocess.run(
        [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", "client.pyx"],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": search_path, "CFLAGS": "-O0"},
        check=True,
    )
    path = directory / f"client{sysconfig.get_config_var('EXT_SUFFIX')}"
    spec = spec_from_file_location("client", path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_declarations_match_the_exports():
    assert set(re.findall(r"cdef int (\w+)", DECLARATIONS)) == set(cython_api.__pyx_capi__)
    codes = re.findall(r"ACTIVATION_(\w+) = (\d+)", DECLARATIONS)
    expected = {name: activation.code for name, activation in ACTIVATIONS.items()}
    assert {name.lower(): int(code) for name, code in codes} == expected


def test_cython_linear_matches_python(client, dtype):
    x, w, b, dy = (draw_normal(shape, dtype) for shape in [(70, 90), (90, 130), 130, (70, 130)])
    outputs = [np.empty_like(array) for array in (dy, x, w, b)]
    assert client.run_linear(x, w, b, dy, *outputs) == OK
    y, cache = fastnn.linear_relu_dropout(x, w, b, drop_prob=0.25, seed=7)
    assert_same(outputs, (y, *fastnn.linear_relu_dropout_backward(dy, cache)))


def test_cython_batch_norm_matches_python(client, dtype):
    (x, dy), (gamma, beta) = draw_normal((2, 300, 130), dtype), draw_normal((2, 130), dtype, seed=1)
    outputs = [np.empty_like(array) for array in (x, x, gamma, beta)]
    assert client.run_batch_norm(x, gamma, beta, dy, *outputs, np.empty((2, 130))) == OK
    y, cache = fastnn.batch_norm(x, gamma, beta)
    assert_same(outputs, (y, *fastnn.batch_norm_backward(dy, cache)))


@pytest.mark.parametrize("function", [fastnn.softmax_cross_entropy, fastnn.hinge_loss])
def test_cython_losses_match_python_in_concurrent_threads(client, dtype, function):
    labels = np.arange(500) % 90

    def check_loss(seed):
        scores, grad = draw_normal((2, 500, 90), dtype, seed)
        status, loss = client.run_loss(function is fastnn.hinge_loss, scores, labels, grad)
        assert_same((status, loss, grad), (OK, *function(scores, labels)))

    assert client.STATUS_CODES == (OK, INVALID_ARGUMENT, INVALID_DATA, OUT_OF_MEMORY)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_loss, range(40)))


def test_numba_calls_a_loss_without_the_gil():
    numba = pytest.importorskip("numba")
    address = numba.extending.get_cython_function_address(
        "fastnn.cython_api", "softmax_cross_entropy_float32"
    )
    size, pointer = ctypes.c_ssize_t, ctypes.c_void_p
    types = size, size, pointer, pointer, pointer, ctypes.c_double, pointer, pointer
    cross_entropy = ctypes.CFUNCTYPE(ctypes.c_int, *types)(address)

    @numba.njit(nogil=True)
    def compute_loss(scores, labels):
        loss, grad = np.empty(1), np.empty_like(scores)
        inputs = scores.ctypes.data, labels.ctypes.data
        status = cross_entropy(*scores.shape, *inputs, 0, 0.0, loss.ctypes.data, grad.ctypes.data)
        return status, loss[0], grad

    scores, labels = draw_normal((200, 30), np.float32), np.arange(200) % 30
    assert_same(compute_loss(scores, labels), (OK, *fastnn.softmax_cross_entropy(scores, labels)))


@pytest.mark.parametrize("drop_prob", [0.0, 0.3])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_with_a_saved_derivative(dtype, activation, drop_prob):
    x, w, b, dy = (draw_normal(shape, dtype) for shape in [(9, 5), (5, 19), 19, (9, 19)])
    y, derivative, dx, dw, db = (np.empty_like(array) for array in (dy, dy, x, w, b))
    shape, post_ops = (9, 5, 19), (ACTIVATIONS[activation].code, drop_prob)
    assert (
        call_function("linear_forward", dtype, *shape, x, w, b, *post_ops, 3, y, derivative) == OK
    )
    arguments = *shape, x, w, *post_ops, None, derivative, dy, dx, dw, db
    assert call_function("linear_backward", dtype, *arguments) == OK
    expected_y, cache = fastnn.linear(x, w, b, activation=activation, drop_prob=drop_prob, seed=3)
    expected = expected_y, *fastnn.linear_backward(dy, cache)
    for result, expected_result in zip((y, dx, dw, db), expected, strict=True):
        assert_close(result, expected_result, dtype, abs(expected_result).max())


@pytest.mark.parametrize("shape", [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_linear_with_an_empty_axis(dtype, shape):
    rows, in_features, out_features = shape
    x, w = draw_normal((rows, in_features), dtype), draw_normal((in_features, out_features), dtype)
    b, dy = draw_normal(out_features, dtype), draw_normal((rows, out_features), dtype)
    y, dx, dw, db = (np.full_like(array, np.nan) for array in (dy, x, w, b))
    assert call_function("linear_forward", dtype, *shape, x, w, b, 0, 0, 0, y, None) == OK
    arguments = *shape, x, w, 0, 0, None, None, dy, dx, dw, db
    assert call_function("linear_backward", dtype, *arguments) == OK
    assert_same((y, dx, dw), (x @ w + b, dy @ w.T, x.T @ dy))
    assert_close(db, dy.sum(0), dtype, rows)


def test_invalid_arguments_write_nothing(dtype):
    x, result = np.ones((2, 2), dtype), np.full((2, 2), 7, dtype)
    labels, doubles, gelu = np.zeros(2, np.int64), np.full(4, 7.0), ACTIVATIONS["gelu"].code
    for name, *arguments in [
        ("linear_forward", -1, 2, 2, x, x, None, 0, 0, 0, result, None),
        ("linear_forward", 2, 2, 2, None, x, None, 0, 0, 0, result, None),
        ("linear_forward", 2, 2, 2, x, x, None, 99, 0, 0, result, None),
        ("linear_forward", 2, 2, 2, x, x, None, 0, np.nan, 0, result, None),
        ("linear_backward", 2, 2, 2, x, x, gelu, 0, x, None, x, result, None, None),
        ("linear_backward", 2, 2, 2, x, x, 0, 0.5, x, None, x, result, None, None),
        ("linear_backward", 2, 2, 2, x, x, 1, 0, None, None, x, result, None, None),
        ("batch_norm_forward", 1, 2, 1, x, None, None, None, None, 1, 0.9, 1e-5, result, doubles),
        ("batch_norm_forward", 2, 2, 1, x, None, None, None, None, 0, 0.9, 1e-5, result, doubles),
        ("batch_norm_forward", 2, 2, 1, x, None, None, None, None, 1, 0.9, 0, result, doubles),
        ("batch_norm_backward", 2, 2, 1, x, None, None, 1, x, result, None, None),
        ("softmax_cross_entropy", 2, 0, x, labels, None, 0, doubles, result),
        ("softmax_cross_entropy", 2, 2, x, labels, None, 2, doubles, result),
        ("hinge_loss", 2, 2, x, labels, None, -1, doubles, result),
        ("hinge_loss", 2, 2, x, labels, None, 1, None, result),
    ]:
        assert call_function(name, dtype, *arguments) == INVALID_ARGUMENT, (name, arguments)
    assert (result == 7).all() and (doubles == 7).all()


def test_invalid_data_writes_nothing(dtype):
    x, result = np.array([[1, 2], [3, np.inf]], dtype), np.full((2, 2), 7, dtype)
    mean, variance, loss = np.full(2, 7, dtype), np.full(2, 7, dtype), np.full(1, 7.0)
    statistics, labels = np.empty((2, 2)), np.array([0, 1])
    for name, *arguments in [
        ("batch_norm_forward", 2, 2, 1, x, None, None, mean, variance, 1, 0, 1, result, statistics),
        ("softmax_cross_entropy", 2, 2, x, labels + 1, None, 0, loss, result),
        ("hinge_loss", 2, 2, x, labels, np.array([1.0, -1.0]), 1, loss, result),
    ]:
        assert call_function(name, dtype, *arguments) == INVALID_DATA, name
    assert all((array == 7).all() for array in (result, mean, variance, loss))


def test_empty_batch_has_loss_zero(dtype):
    loss = np.full(1, 7.0)
    assert call_function("hinge_loss", dtype, 0, 3, None, None, None, 1, loss, None) == OK
    assert loss == 0
