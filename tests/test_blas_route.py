"""The BLAS method, forced. By default only Apple's chips use it."""

import ctypes
import platform
import sys
from ctypes import c_void_p, py_object
from functools import partial

import numpy as np
import pytest
import scipy
import workloads
from fresh_python import get_python_output, run_python
from helpers import (
    assert_close,
    assert_same,
    call_in_float64,
    draw_exact_values,
    draw_normal,
    to_float64,
)
from test_guard_pages import copy_to_guard_page
from test_linear import DROPOUT_OPTIONS, assert_exact, create_operands, run_forward_backward
from test_network_steps import check_steps

import fastnn
from fastnn import _blas, _dispatch, reference

ORDERS = ["CC", "CF", "FC", "FF"]
SHAPE = (67, 131, 75)
FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def blas(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_blas, "forced", "blas")
        _dispatch.use(_dispatch.active)
        yield
    _dispatch.use(_dispatch.active)


def get_c_api_function(name, *types):
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


@pytest.fixture
def calls(blas):
    """Records m, n, k and the three leading dimensions of each call to sgemm."""
    capsule, recorded = _blas.find_routine("sgemm"), []
    name = get_c_api_function("PyCapsule_GetName", c_void_p, py_object)(capsule)
    gemm_type = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int)] * 13)
    sgemm = gemm_type(
        get_c_api_function("PyCapsule_GetPointer", c_void_p, py_object, c_void_p)(capsule, name)
    )

    @gemm_type
    def record(*arguments):
        recorded.append([arguments[i][0] for i in (2, 3, 4, 7, 9, 12)])
        sgemm(*arguments)

    wrap = get_c_api_function("PyCapsule_New", py_object, c_void_p, c_void_p, c_void_p)
    _dispatch.kernels[FLOAT32].set_blas_loader(lambda _: wrap(record, None, None))
    return recorded


@pytest.mark.parametrize("orders", ORDERS)
def test_every_layout(isa, blas, dtype, orders):
    x, w, b, dy = create_operands(draw_exact_values, *SHAPE, dtype, orders)
    assert_exact(x, w, b, dy)
    _, cache = fastnn.linear_relu_dropout(x, w, b, **DROPOUT_OPTIONS)
    expected = reference.linear_relu_dropout_backward(dy, cache)
    for order in "CF":
        out = [np.full(array.shape, np.nan, dtype, order) for array in (x, w, b)]
        assert_same(fastnn.linear_relu_dropout_backward(dy, cache, out=tuple(out)), expected)


@pytest.mark.parametrize("axis", range(3))
def test_window_edges(blas, dtype, axis):
    for size, orders in ((512, "CF"), (513, "FC"), (2049, "FF"), (2049, "CC"), (4097, "CC")):
        shape = [29, 35, 41]
        shape[axis] = size
        assert_exact(*create_operands(draw_exact_values, *shape, dtype, orders))


def test_float64_sums_across_windows(blas):
    x, w, b, _ = create_operands(draw_exact_values, 260, 4100, 520, np.float32)
    expected = reference.linear_relu_dropout(x, w, b, **DROPOUT_OPTIONS)[0]
    assert_same(fastnn.linear_relu_dropout(x, w, b, **DROPOUT_OPTIONS)[0], expected)


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
def test_activations(blas, dtype, activation):
    x, w, b, dy = create_operands(draw_exact_values, *SHAPE, dtype)
    w /= 16
    results = run_forward_backward(fastnn, "linear", x, w, b, dy, activation=activation)
    expected_arrays = call_in_float64(
        run_forward_backward, reference, "linear", x, w, b, dy, activation=activation
    )
    scales = call_in_float64(
        run_forward_backward, reference, "linear", abs(x), abs(w), abs(b), abs(dy)
    )
    for result, expected_array, scale in zip(results, expected_arrays, scales, strict=True):
        assert_close(result, expected_array, dtype, scale)


def test_a_tall_batch_does_not_drift(blas):
    x, dy = np.full((140_000, 17), 0.1, np.float32), np.full((140_000, 18), 0.7, np.float32)
    _, cache = fastnn.linear(x, np.ones((17, 18), np.float32))
    dw = fastnn.linear_backward(dy, cache, need_dx=False)[1]
    assert_close(dw, to_float64(x).T @ to_float64(dy), np.float32)


@pytest.mark.parametrize("operand", [0, 1, 3])
def test_zero_times_inf_is_nan(blas, dtype, operand):
    arrays = create_operands(draw_exact_values, *SHAPE, dtype)
    for matrix in (0, 1, 3):
        arrays[matrix][::2] = 0
    arrays[operand][0, 0], arrays[operand][-1, -1] = np.inf, np.nan
    assert_exact(*arrays)


@pytest.mark.parametrize("side", ["start", "end"])
def test_no_out_of_bounds_access(blas, dtype, side):
    guarded_arrays = workloads.Arrays(dtype, partial(copy_to_guard_page, side=side))
    expected = workloads.run_linear(workloads.Arrays(dtype), *SHAPE)
    for result, expected_array in zip(
        workloads.run_linear(guarded_arrays, *SHAPE), expected, strict=True
    ):
        assert_close(result, expected_array, dtype, scale=8)


@pytest.mark.parametrize("batch_norm", [False, "before"])
def test_network_steps(blas, dtype, batch_norm):
    sizes = {"hidden": (70, 90), "rows": 200, "features": 60, "batch": 100}
    check_steps(dtype, **sizes, batch_norm=batch_norm, dropout=0.3, learning_rate=0.01)


def test_only_large_products_call_the_blas(calls):
    for shape in [(20, 20, 20), (1, 784, 512), (4096, 256, 10)]:
        run_forward_backward(fastnn, "linear", *create_operands(draw_normal, *shape, np.float32))
    assert not calls
    run_forward_backward(fastnn, "linear", *create_operands(draw_normal, *SHAPE, np.float32))
    assert [sorted(call[:3]) for call in calls] == [sorted(SHAPE)] * 3


def test_training_calls_the_blas(calls):
    x, labels = draw_normal((100, 260), np.float32), np.arange(100) % 2
    fastnn.Network((270,)).fit(x, labels, epochs=1, batch_size=100)
    assert [call[:3] for call in calls] == [[270, 100, 260], [270, 260, 100]]  # y and dw


def test_each_replica_calls_the_blas(calls):
    x, labels = draw_normal((160, 90), np.float32), np.arange(160) % 2
    fastnn.Network((70,)).fit(x, labels, epochs=1, batch_size=160)
    assert sorted(call[:3] for call in calls) == [[70, 80, 90]] * 2 + [[70, 90, 80]] * 2


def test_offsets_fit_32_bits(calls):
    w = np.zeros((17, 17), np.float32)
    fastnn.linear(np.zeros((2**19, 17), np.float32, "F"), w)
    assert calls
    assert all(max(call[:3]) * (max(call[3:]) + 1) < 2**31 for call in calls)
    calls.clear()
    fastnn.linear(np.zeros((2**19 + 1, 17), np.float32, "F"), w)
    assert not calls


def test_ctrl_c_while_scipy_loads_is_not_lost(blas):
    def interrupted(name):
        raise KeyboardInterrupt

    x, w, b, _ = create_operands(draw_exact_values, *SHAPE, np.float32)
    _dispatch.kernels[FLOAT32].set_blas_loader(interrupted)
    with pytest.raises(KeyboardInterrupt):
        fastnn.linear(x, w, b)


@pytest.mark.parametrize(
    ("system", "machine", "linked", "forced", "expected"),
    [
        ("darwin", "arm64", "Accelerate", "", "blas"),
        ("darwin", "arm64", "Accelerate", "own", "own"),
        ("darwin", "arm64", "scipy-openblas", "", "own"),
        ("darwin", "x86_64", "Accelerate", "", "own"),
        ("linux", "aarch64", "scipy-openblas", "", "own"),
        ("linux", "aarch64", "scipy-openblas", "blas", "blas"),
    ],
)
def test_choice(monkeypatch, system, machine, linked, forced, expected):
    config = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
    monkeypatch.setitem(config, "name", linked)
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(_blas, "forced", forced)
    assert fastnn.info()["gemm"] == expected


@pytest.mark.parametrize(("setting", "loaded"), [("blas", True), ("own", False)])
def test_scipy_is_imported_at_the_first_large_product(setting, loaded):
    code = """
        import sys, numpy as np, fastnn
        for size in (8, 100):
            x = np.ones((size, size))
            assert (fastnn.linear(x, x)[0] == size).all()
            print("scipy" in sys.modules)
        print(fastnn.info()["gemm"])
    """
    assert get_python_output(code, FASTNN_GEMM=setting).split() == ["False", str(loaded), setting]


def test_unknown_setting():
    result = run_python("-c", "import fastnn; fastnn.info()", FASTNN_GEMM="mkl")
    assert "FASTNN_GEMM is 'mkl', but must be 'blas' or 'own'" in result.stderr
