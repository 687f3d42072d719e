"""Converters of the ONNX operators that compute."""

from __future__ import annotations

import math

import numpy as np

from fastnn._graph.operators.base import require
from fastnn._io.onnx.import_state import (
    BATCH_EXTENT,
    ImportState,
    Operand,
    Tensor,
    register_converter,
    require_constant,
    require_float,
    require_integers,
    require_scalar,
)
from fastnn._types import Array

ARITHMETIC = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
ACTIVATION_FUNCTIONS = {
    "Relu": "relu",
    "Tanh": "tanh",
    "Sigmoid": "logistic",
    "Softplus": "softplus",
    "Mish": "mish",
}
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
SOFTPLUS_LINEAR_FROM = 17  # from here on, softplus(x) rounds to x in float32
CONSTANT_TOLERANCE = 1e-6  # ONNX stores attributes and most constants in float32


def _add_activation(
    state: ImportState, x: Operand, function: str, parameter: float | None = None
) -> Tensor:
    name = require_float("X", x)
    return Tensor(state.add_node("activation", name, function=function, parameter=parameter))


def _add_unary(state: ImportState, x: Operand, function: str, **bounds: float) -> Tensor:
    return Tensor(state.add_node("unary", require_float("X", x), function=function, **bounds))


def _get_broadcast_constant(state: ImportState, constant: Operand, name: str) -> Array:
    """Return a constant that is combined with the value `name`, without its batch axis."""
    array, rank = require_constant("the other input", constant), len(state.get_shape(name))
    require(
        array.ndim <= rank or (array.ndim == rank + 1 and len(array) == 1),
        f"a constant of shape {array.shape} extends along the batch axis",
    )
    return array.reshape(array.shape[1:]) if array.ndim > rank else array


def _match_gated_activation(state: ImportState, x: str, gate: str) -> tuple[str, float] | None:
    """Return `(function, factor)` if `x * gate` is `factor * function(x)`."""
    if state.find_argument(gate, "logistic") == x:
        return "silu", 1.0
    if state.find_argument(state.find_argument(gate, "tanh"), "softplus") == x:
        return "mish", 1.0
    node = state.producers.get(gate)
    is_plus_one = node and node.operator == "affine" and set(node.attributes.values()) == {1}
    if node and is_plus_one and (argument := state.find_argument(node.inputs[0], "erf")):
        factor, base = state.split_factor(argument)
        if base == x and math.isclose(factor, 0.5**0.5, rel_tol=CONSTANT_TOLERANCE):
            return "gelu", 2.0
    return None


def _add_product(state: ImportState, a: str, b: str) -> str:
    """Recognizes the activations that exporters write as several nodes."""
    (a_factor, a_base), (b_factor, b_base) = state.split_factor(a), state.split_factor(b)
    for x, gate in ((a_base, b_base), (b_base, a_base)):
        if match := _match_gated_activation(state, x, gate):
            activated = _add_activation(state, Tensor(x), match[0]).name
            return state.add_affine(activated, a_factor * b_factor * match[1])
    return state.add_node("multiply", a, b)


def _fold_arithmetic(state: ImportState, operator: str, a: Array, b: Array) -> Array:
    kinds = "f" if operator == "divide" else "fi"
    for array in (require_constant("A", a, kinds), require_constant("B", b, kinds)):
        require(not (array == BATCH_EXTENT).any(), "arithmetic on the batch size is not supported")
    state.reserve_bytes(math.prod(np.broadcast_shapes(a.shape, b.shape)) * a.itemsize)
    with np.errstate(all="ignore"):
        return np.asarray(getattr(np, operator)(a, b))


def add_arithmetic(state: ImportState, operator: str, a: Operand, b: Operand) -> Operand:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return _fold_arithmetic(state, operator, a, b)
    if not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray):
        names = require_float("A", a), require_float("B", b)
        is_product = operator == "multiply"
        return Tensor(
            _add_product(state, *names) if is_product else state.add_node(operator, *names)
        )
    is_first = isinstance(b, np.ndarray)
    name = require_float("A", a) if is_first else require_float("B", b)
    constant = _get_broadcast_constant(state, b if is_first else a, name)
    if constant.size == 1:
        value = float(constant.item())
        if operator == "add":
            return Tensor(state.add_affine(name, 1, value))
        if operator == "subtract":
            return Tensor(state.add_affine(name, *((1, -value) if is_first else (-1, value))))
        if operator == "multiply":
            return Tensor(state.add_affine(name, value))
        if is_first and 1e-30 < abs(value) < 1e30:
            return Tensor(state.add_affine(name, 1 / value))
    other = state.add_constant(constant)
    return Tensor(state.add_node(operator, *((name, other) if is_first else (other, name))))


@register_converter(*ARITHMETIC)
def convert_arithmetic(state: ImportState, a: Operand, b: Operand, /) -> Operand:
    return add_arithmetic(state, ARITHMETIC[state.operator], a, b)


@register_converter("Sum")
def convert_sum(state: ImportState, total: Operand, /, *terms: Operand) -> Operand:
    for term in terms:
        total = add_arithmetic(state, "add", total, term)
    return total


@register_converter("Neg")
def convert_negation(state: ImportState, x: Operand, /) -> Operand:
    return add_arithmetic(state, "multiply", x, np.array(-1, np.float32))


@register_converter("Reciprocal")
def convert_reciprocal(state: ImportState, x: Operand, /) -> Operand:
    return add_arithmetic(state, "divide", np.array(1, np.float32), x)


@register_converter("Pow")
def convert_power(state: ImportState, x: Operand, exponent: Operand, /) -> Operand:
    power = require_scalar("the exponent", exponent)
    require(abs(power) in (0.5, 1, 2, 3, 4), f"the exponent {power} is not supported")
    result: Operand = _add_unary(state, x, "sqrt") if abs(power) == 0.5 else x
    for _ in range(int(abs(power)) - 1):
        result = add_arithmetic(state, "multiply", result, x)
    return result if power > 0 else convert_reciprocal(state, result)


@register_converter("ai.onnx.ml.Scaler")
def convert_scaler(
    state: ImportState, x: Operand, /, *, offset: list[float], scale: list[float]
) -> Operand:
    centered = add_arithmetic(state, "subtract", x, np.array(offset, float))
    return add_arithmetic(state, "multiply", centered, np.array(scale, float))


@register_converter("MatMul")
def convert_matrix_product(state: ImportState, a: Operand, b: Operand, /) -> Operand:
    name = require_float("A", a)
    shape = state.get_shape(name)
    if isinstance(b, Tensor) and len(shape) > 1:
        return Tensor(state.add_node("matmul", name, require_float("B", b)))
    weight = require_constant("B", b)
    require(shape, "A has no batch axis: export the model with a batch of rows")
    if weight.ndim == 3 and shape == (len(weight), 1, weight.shape[1]):
        vectors = state.add_reshape(name, weight.shape[:2])
        output = state.add_node("grouped_linear", vectors, state.add_constant(weight))
        return Tensor(state.add_reshape(output, (*shape[:2], weight.shape[2])))
    require(weight.ndim in (1, 2), f"B must be a vector or a matrix, got shape {weight.shape}")
    state.reserve_bytes(32 * len(weight))  # the packed weights' padding
    output = state.add_node("linear", name, state.add_constant(weight.reshape(len(weight), -1)))
    return Tensor(state.add_reshape(output, shape[:-1] + weight.shape[1:]))


@register_converter("Gemm")
def convert_gemm(
    state: ImportState,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    require(not transA, "transA=1 is not supported")
    weight = require_constant("B", b)
    product = convert_matrix_product(state, a, weight.T if transB else weight)
    product = add_arithmetic(state, "multiply", product, np.array(alpha, np.float32))
    if c is None:
        return product
    addend = c if beta == 1 else add_arithmetic(state, "multiply", c, np.array(beta, np.float32))
    return add_arithmetic(state, "add", product, addend)


@register_converter(*ACTIVATION_FUNCTIONS)
def convert_activation(state: ImportState, x: Operand, /) -> Operand:
    return _add_activation(state, x, ACTIVATION_FUNCTIONS[state.operator])


@register_converter("Abs", "Erf", "Exp", "Log", "Sqrt", "Cos", "Sin")
def convert_unary(state: ImportState, x: Operand, /) -> Operand:
    function = state.operator.lower()
    if not isinstance(x, np.ndarray) or function == "erf":
        return _add_unary(state, x, function)
    state.reserve_bytes(x.nbytes)
    with np.errstate(all="ignore"):
        return np.asarray(getattr(np, function)(require_constant("X", x)))


@register_converter("LeakyRelu")
def convert_leaky_relu(state: ImportState, x: Operand, /, *, alpha: float = 0.01) -> Operand:
    return _add_activation(state, x, "leaky_relu", alpha)


@register_converter("Elu")
def convert_elu(state: ImportState, x: Operand, /, *, alpha: float = 1.0) -> Operand:
    return _add_activation(state, x, "elu", alpha)


@register_converter("Selu")
def convert_selu(
    state: ImportState, x: Operand, /, *, alpha: float = SELU_ALPHA, gamma: float = SELU_SCALE
) -> Operand:
    if np.allclose((alpha, gamma), (SELU_ALPHA, SELU_SCALE), rtol=CONSTANT_TOLERANCE):
        return _add_activation(state, x, "selu")
    return Tensor(state.add_affine(_add_activation(state, x, "elu", alpha).name, gamma))


@register_converter("Gelu")
def convert_gelu(state: ImportState, x: Operand, /, *, approximate: str = "none") -> Operand:
    require(approximate in ("none", "tanh"), f"approximate={approximate!r:.40} is not supported")
    return _add_activation(state, x, "gelu" if approximate == "none" else "gelu_tanh")


@register_converter("Swish")
def convert_swish(state: ImportState, x: Operand, /, *, alpha: float = 1.0) -> Operand:
    name = require_float("X", x)
    gate = _add_activation(state, Tensor(state.add_affine(name, alpha)), "logistic")
    return Tensor(_add_product(state, name, gate.name))


@register_converter("PRelu")
def convert_prelu(state: ImportState, x: Operand, slope: Operand, /) -> Operand:
    if require_constant("slope", slope).size == 1:
        return _add_activation(state, x, "leaky_relu", require_scalar("slope", slope))
    negative = add_arithmetic(state, "multiply", _add_unary(state, x, "clip", high=0), slope)
    return add_arithmetic(state, "add", _add_activation(state, x, "relu"), negative)


@register_converter("Clip")
def convert_clip(
    state: ImportState,
    x: Operand,
    low: Operand | None = None,
    high: Operand | None = None,
    /,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Operand:
    """The bounds were attributes before opset 11."""
    lower = min if low is None else require_scalar("min", low)
    upper = max if high is None else require_scalar("max", high)
    return _add_unary(state, x, "clip", low=lower, high=upper)


@register_converter("HardSigmoid")
def convert_hard_sigmoid(
    state: ImportState, x: Operand, /, *, alpha: float = 0.2, beta: float = 0.5
) -> Operand:
    shifted = Tensor(state.add_affine(require_float("X", x), alpha, beta))
    return _add_unary(state, shifted, "clip", low=0, high=1)


@register_converter("HardSwish")
def convert_hard_swish(state: ImportState, x: Operand, /) -> Operand:
    return add_arithmetic(state, "multiply", x, convert_hard_sigmoid(state, x, alpha=1 / 6))


@register_converter("ai.onnx.ml.Binarizer")
def convert_binarizer(state: ImportState, x: Operand, /, *, threshold: float = 0.0) -> Tensor:
    return _add_unary(state, x, "greater", low=threshold)


@register_converter("Greater")
def convert_greater(state: ImportState, a: Operand, b: Operand, /) -> Operand:
    return Tensor(convert_binarizer(state, a, threshold=require_scalar("B", b)).name, "bool")


@register_converter("Where")
def convert_where(state: ImportState, condition: Operand, x: Operand, y: Operand, /) -> Operand:
    name, alternative = require_float("X", x), require_float("Y", y)
    require(
        isinstance(condition, Tensor)
        and state.find_argument(condition.name, "greater") == name
        and state.producers[condition.name].attributes["low"] >= SOFTPLUS_LINEAR_FROM
        and state.find_argument(alternative, "softplus") == name,
        "it is supported only as the threshold of PyTorch's Softplus, with beta=1",
    )
    return y


@register_converter("Softmax", "LogSoftmax")
def convert_softmax(state: ImportState, x: Operand, /, *, axis: int | None = None) -> Operand:
    """Before opset 13, it covers all axes from `axis` on."""
    name, flattens = require_float("input", x), state.opset < 13
    shape = state.get_shape(name)
    row_axis = state.get_row_axis(name, (1 if flattens else -1) if axis is None else axis)
    require(flattens or row_axis == len(shape) - 1, f"axis={axis} is not the last axis")
    name = state.add_reshape(name, (*shape[:row_axis], math.prod(shape[row_axis:])))
    if state.operator == "Softmax":
        return Tensor(state.add_reshape(state.add_node("softmax", name), shape))
    return Tensor(state.add_reshape(_add_unary(state, Tensor(name), "log_softmax").name, shape))


@register_converter("ReduceMean", "ReduceSum")
def convert_reduction(
    state: ImportState,
    data: Operand,
    axes_input: Operand | None = None,
    /,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Operand:
    name = require_float("data", data)
    given = (axes or []) if axes_input is None else require_integers("axes", axes_input)
    if not given and noop_with_empty_axes:
        return data
    row_axes = sorted({state.get_row_axis(name, axis) for axis in given or [0]})
    start, stop, shape = row_axes[0], row_axes[-1] + 1, state.get_shape(name)
    require(stop - start == len(row_axes), f"axes={given} are not adjacent")
    is_mean = state.operator == "ReduceMean"
    name = state.add_node("reduce", name, start=start, stop=stop, mean=is_mean)
    kept = (1,) * (stop - start) if keepdims else ()
    return Tensor(state.add_reshape(name, shape[:start] + kept + shape[stop:]))


@register_converter("BatchNormalization")
def convert_batch_norm(
    state: ImportState,
    x: Operand,
    scale: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # only training uses it
    training_mode: int = 0,
) -> Operand:
    require(not training_mode and state.output_count == 1, "training_mode=1 is not supported")
    constants = [
        require_constant("each statistic", value) for value in (scale, bias, mean, variance)
    ]
    inputs = require_float("X", x), *map(state.add_constant, constants)
    return Tensor(state.add_node("batch_norm", *inputs, training=False, eps=epsilon))


@register_converter("LayerNormalization", "RMSNormalization")
def convert_layer_norm(
    state: ImportState,
    x: Operand,
    scale: Operand,
    bias: Operand | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    require(stash_type == 1, f"stash_type={stash_type} is not supported")
    name = require_float("X", x)
    shape, row_axis = state.get_shape(name), state.get_row_axis(name, axis)
    width = math.prod(shape[row_axis:])
    state.reserve_bytes(16 * width)

    def add_vector(label: str, operand: Operand) -> str:
        constant = _get_broadcast_constant(state, require_constant(label, operand), name)
        return state.add_constant(np.broadcast_to(constant, shape[row_axis:]).reshape(width))

    normalized = state.add_node(
        "layer_norm",
        state.add_reshape(name, (*shape[:row_axis], width)),
        add_vector("Scale", scale),
        None if bias is None else add_vector("B", bias),
        eps=epsilon,
        centered=state.operator == "LayerNormalization",
    )
    return Tensor(state.add_reshape(normalized, shape))
