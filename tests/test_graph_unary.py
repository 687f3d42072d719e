"""The `unary` operator and its gradients, against NumPy."""

import math

import numpy as np
import pytest
from graph_helpers import GraphBuilder

from fastnn._graph import ExecutionPlan

LOW, HIGH = -0.5, 1.0
# Each function, and its derivative.
FORMULAS = {
    "abs": (np.abs, np.sign),
    "clip": (lambda x: x.clip(LOW, HIGH), lambda x: (x >= LOW) & (x <= HIGH)),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "erf": (np.vectorize(math.erf), lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "exp": (np.exp, np.exp),
    "greater": (lambda x: x > LOW, np.zeros_like),
    "hardtanh": (lambda x: x.clip(LOW, HIGH), lambda x: (x > LOW) & (x < HIGH)),
    "log": (np.log, np.reciprocal),
    "reciprocal": (np.reciprocal, lambda x: -1 / (x * x)),
    "sin": (np.sin, np.cos),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
}


def run_function(function, x, dy):
    graph = (builder := GraphBuilder(len(x))).graph
    name = builder.add_input(x.shape[1:], x)
    graph.outputs = [graph.add_node("unary", name, function=function, low=LOW, high=HIGH)]
    plan = ExecutionPlan(graph, x.dtype, [name])
    (y,), tape = plan.forward({name: x})
    return y, plan.backward(tape, [dy])[name]


@pytest.mark.parametrize("function", FORMULAS)
def test_values_and_gradients(isa, dtype, function):
    x, dy = np.random.default_rng(0).normal(0, 2, (2, 900, 37)).astype(dtype)
    x[0, :3] = LOW, 0, HIGH
    y, dx = run_function(function, x, dy)
    with np.errstate(all="ignore"):
        value, derivative = (formula(x.astype(np.float64)) for formula in FORMULAS[function])
    tolerance = {"rtol": 4 * np.finfo(dtype).eps, "atol": np.finfo(dtype).tiny}
    np.testing.assert_allclose(y, value, **tolerance)
    np.testing.assert_allclose(dx, derivative * dy, **tolerance)


def test_the_logarithm_over_the_whole_range(isa, dtype):
    info = np.finfo(dtype)
    special = [
        0,
        -0.0,
        -1,
        np.inf,
        -np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        1,
    ]
    powers = np.exp2(np.linspace(info.minexp - 5, info.maxexp - 1, 5000))
    x = np.concatenate([special, powers, np.linspace(0.5, 2, 5000)]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = np.log(x.astype(np.longdouble))
    np.testing.assert_allclose(run_function("log", x, x)[0], expected, rtol=1.5 * info.eps)


@pytest.mark.parametrize("width", [1, 10, 67])
def test_log_softmax(isa, dtype, width):
    x, dy = np.random.default_rng(0).normal(0, 3, (2, 300, width)).astype(dtype)
    y, dx = run_function("log_softmax", x, dy)
    expected = x - np.logaddexp.reduce(x.astype(np.longdouble), axis=1, keepdims=True)
    tolerance = 4 * np.finfo(dtype).eps * np.abs(x).max()
    np.testing.assert_allclose(y, expected, atol=tolerance, rtol=0)
    tolerance *= np.abs(dy.sum(1)).max()  # multiplies the error of exp(y)
    expected = dy - np.exp(expected) * dy.sum(1, np.float64, keepdims=True)
    np.testing.assert_allclose(dx, expected, atol=tolerance, rtol=0)
