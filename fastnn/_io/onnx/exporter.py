"""Writes a graph in evaluation mode as ONNX nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastnn._graph import Graph, Value
from fastnn._graph.operators.base import require
from fastnn._graph.values import Attributes
from fastnn._io.onnx.writer import OnnxWriter
from fastnn._types import Array

DIRECT_OPERATORS = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
DIRECT_FUNCTIONS = {
    "logistic": "Sigmoid",
    "leaky_relu": "LeakyRelu",
    "log_softmax": "LogSoftmax",
    **{name: name.title() for name in ("identity", "relu", "tanh", "elu", "selu", "softplus")},
    **{name: name.title() for name in ("abs", "cos", "erf", "exp", "log", "sin", "sqrt")},
    "reciprocal": "Reciprocal",
}
LAYER_NORM_OPSET = 17


class NodeExport(NamedTuple):
    """A node with its inputs' ONNX names. An absent input has an empty name."""

    inputs: Sequence[str]
    values: Sequence[Value | None]
    output: Value
    attributes: Attributes

    def get_axis(self) -> int:
        axis: int = self.attributes["axis"]
        return axis + self.output.batched if axis >= 0 else axis


def write_graph(
    writer: OnnxWriter, graph: Graph, arrays: Mapping[str, Array], inputs: Sequence[str]
) -> list[str]:
    """`inputs` are the ONNX names of the graph's inputs. Returns those of its outputs."""
    names: dict[str | None, str] = {None: "", **dict(zip(graph.inputs, inputs, strict=True))}
    names |= {name: writer.add_operand(arrays[name]) for name in graph.parameters}
    for node in graph.nodes:
        sources = [names[name] for name in node.inputs]
        if node.operator in DIRECT_OPERATORS:
            names[node.output] = writer.add(DIRECT_OPERATORS[node.operator], *sources)
            continue
        require(node.operator in EXPORTERS, f"the operator {node.operator} has no ONNX form")
        export = NodeExport(
            sources, graph.get_inputs(node), graph.values[node.output], node.attributes
        )
        names[node.output] = EXPORTERS[node.operator](writer, export)
    return [names[name] for name in graph.outputs]


def _add_scale_and_shift(writer: OnnxWriter, x: str, scale: str, shift: str) -> str:
    x = writer.add("Mul", x, scale) if scale else x
    return writer.add("Add", x, shift) if shift else x


def _write_linear(writer: OnnxWriter, node: NodeExport) -> str:
    x, weight, bias = node.inputs
    if node.attributes["transposed"]:
        weight = writer.add("Transpose", weight)
    return _add_scale_and_shift(writer, writer.add("MatMul", x, weight), "", bias)


def _write_function(writer: OnnxWriter, node: NodeExport) -> str:
    (x,), attributes, add = node.inputs, node.attributes, writer.add
    function = attributes["function"]
    if function in ("leaky_relu", "elu") and attributes["parameter"] is not None:
        return add(DIRECT_FUNCTIONS[function], x, alpha=float(attributes["parameter"]))
    if function in DIRECT_FUNCTIONS:
        return add(DIRECT_FUNCTIONS[function], x)
    if function == "clip":
        return add("Clip", x, attributes["low"], attributes["high"])
    if function == "greater":
        return writer.add_cast(add("Greater", x, attributes["low"]), np.float32)
    if function == "silu":
        return add("Mul", x, add("Sigmoid", x))
    if function == "mish":
        return add("Mul", x, add("Tanh", add("Softplus", x)))
    if function == "gelu":
        gate = add("Erf", add("Div", x, math.sqrt(2)))
    else:
        require(function == "gelu_tanh", f"the function {function} has no ONNX form")
        cubic = add("Add", x, add("Mul", add("Pow", x, 3.0), 0.044715))
        gate = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    return add("Mul", add("Mul", x, add("Add", gate, 1.0)), 0.5)


def _write_affine(writer: OnnxWriter, node: NodeExport) -> str:
    scale, shift = (writer.add_operand(node.attributes[name]) for name in ("scale", "shift"))
    return _add_scale_and_shift(writer, node.inputs[0], scale, shift)


def _write_float64_affine(writer: OnnxWriter, node: NodeExport) -> str:
    return writer.add_cast(_add_scale_and_shift(writer, *node.inputs), np.float32)


def _write_batch_norm(writer: OnnxWriter, node: NodeExport) -> str:
    """Not as BatchNormalization, which runtimes compute without centering x first."""
    x, gamma, beta, mean, variance = node.inputs[:5]
    factor = writer.add("Sqrt", writer.add("Add", variance, node.attributes["eps"]))
    factor = writer.add("Div", gamma or 1.0, factor)
    if (rank := len(node.output.shape)) > 1:
        shape = [-1] + [1] * (rank - 1)
        mean, factor, beta = (
            name and writer.add("Reshape", name, shape) for name in (mean, factor, beta)
        )
    return _add_scale_and_shift(writer, writer.add("Sub", x, mean), factor, beta)


def _write_layer_norm(writer: OnnxWriter, node: NodeExport) -> str:
    (x, gamma, beta), width, eps = node.inputs, node.output.width, node.attributes["eps"]
    if node.attributes["centered"] and writer.opset >= LAYER_NORM_OPSET:
        scale = gamma or np.ones(width, np.float32)
        return writer.add("LayerNormalization", x, scale, *filter(None, [beta]), epsilon=eps)

    def add_mean(name: str) -> str:
        return writer.add("Div", writer.add("ReduceSum", name, [-1]), float(width))

    if node.attributes["centered"]:
        x = writer.add("Sub", x, add_mean(x))
    deviation = writer.add("Sqrt", writer.add("Add", add_mean(writer.add("Mul", x, x)), eps))
    return _add_scale_and_shift(writer, writer.add("Div", x, deviation), gamma, beta)


def _write_embedding(writer: OnnxWriter, node: NodeExport) -> str:
    indices, table = node.inputs
    return writer.add("Gather", table, writer.add_cast(indices, np.int64))


def _write_periodic_embedding(writer: OnnxWriter, node: NodeExport) -> str:
    add, (x, frequency, phase, weight) = writer.add, node.inputs
    angles = add("Mul", add("Unsqueeze", x, [-1]), add("Mul", frequency, 2 * math.pi))
    return _add_grouped_product(writer, add("Cos", add("Add", angles, phase)), weight, node.output)


def _add_grouped_product(writer: OnnxWriter, vectors: str, matrices: str, output: Value) -> str:
    product = writer.add("MatMul", writer.add("Unsqueeze", vectors, [-2]), matrices)
    return writer.add("Reshape", product, list(output.get_full_shape(0)))


def _write_grouped_linear(writer: OnnxWriter, node: NodeExport) -> str:
    x, weight = node.inputs
    if node.attributes["transposed"]:
        weight = writer.add("Transpose", weight, perm=[0, 2, 1])
    return _add_grouped_product(writer, x, weight, node.output)


def _write_permute(writer: OnnxWriter, node: NodeExport, index: int = 0, name: str = "axes") -> str:
    """Permute input `index` by the attribute `name`."""
    x, axes = node.inputs[index], list(node.attributes[name])
    permutation = [0, *(axis + 1 for axis in axes)] if node.output.batched else axes
    return writer.add("Transpose", x, perm=permutation) if axes else x


def _write_matmul(writer: OnnxWriter, node: NodeExport) -> str:
    a, b = _write_permute(writer, node, 0, "a_axes"), _write_permute(writer, node, 1, "b_axes")
    return writer.add("MatMul", a, b)


def _write_reshape(writer: OnnxWriter, node: NodeExport) -> str:
    return writer.add("Reshape", node.inputs[0], list(node.output.get_full_shape(0)))


def _write_slice(writer: OnnxWriter, node: NodeExport) -> str:
    start, stop = node.attributes["start"], node.attributes["stop"]
    return writer.add("Slice", node.inputs[0], [start], [stop], [node.get_axis()])


def _write_reduce(writer: OnnxWriter, node: NodeExport) -> str:
    require(not node.attributes["over_batch"], "a reduction over the batch cannot be exported")
    source, start, stop = node.values[0], node.attributes["start"], node.attributes["stop"]
    if source is None or start == stop:
        return node.inputs[0]
    axes = list(range(start + source.batched, stop + source.batched))
    total = writer.add("ReduceSum", node.inputs[0], axes, keepdims=0)
    count = float(source.size // node.output.size)
    return writer.add("Div", total, count) if node.attributes["mean"] else total


EXPORTERS: dict[str, Callable[[OnnxWriter, NodeExport], str]] = {
    "activation": _write_function,
    "affine": _write_affine,
    "batch_norm": _write_batch_norm,
    "concatenate": lambda writer, node: writer.add("Concat", *node.inputs, axis=node.get_axis()),
    "embedding": _write_embedding,
    "expand": lambda writer, node: writer.add("Expand", node.inputs[0], list(node.output.shape)),
    "float64_affine": _write_float64_affine,
    "grouped_linear": _write_grouped_linear,
    "identity": lambda writer, node: node.inputs[0],
    "layer_norm": _write_layer_norm,
    "linear": _write_linear,
    "matmul": _write_matmul,
    "periodic_embedding": _write_periodic_embedding,
    "permute": _write_permute,
    "reduce": _write_reduce,
    "reshape": _write_reshape,
    "slice": _write_slice,
    "softmax": lambda writer, node: writer.add("Softmax", node.inputs[0]),
    "unary": _write_function,
}
