"""Passes for prediction: evaluation mode, and per-column affine maps folded into linear layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastnn._graph.fusion import count_uses
from fastnn._graph.graph import Graph
from fastnn._graph.values import Node, ParameterSpec
from fastnn._types import FLOAT64, Array, DType

# Folding `(x - center) * scale` into the next layer replaces a subtraction by a cancellation in
# the product, which multiplies the rounding error by about `center * scale`.
MAX_FOLDED_OFFSET = 16.0


class ColumnMap(NamedTuple):
    """`source * scale + shift`, with one float64 entry per column or one for all."""

    source: str
    scale: Array
    shift: Array

    def apply_after(self, inner: ColumnMap) -> ColumnMap:
        """Return the composition, given the map `inner` that computes this one's source."""
        shift = inner.shift * self.scale + self.shift
        return ColumnMap(inner.source, inner.scale * self.scale, shift)


def set_evaluation_mode(graph: Graph, keeps_dropout: bool = False) -> Graph:
    """Batch norm uses its running statistics, and dropout passes its input on."""
    nodes = []
    for node in graph.nodes:
        if node.operator == "dropout" and not keeps_dropout:
            node = _make_view(graph, node.inputs[0], node.output)
        elif node.operator == "batch_norm" and node.inputs[3] is not None:
            attributes = {**node.attributes, "training": False}
            node = replace(node, inputs=node.inputs[:5], attributes=attributes)
        nodes.append(node)
    return remove_trivial_views(graph.with_nodes(nodes))


def remove_trivial_views(graph: Graph) -> Graph:
    """Bypasses reshapes that change nothing, which would hide a producer from the other passes."""
    aliases: dict[str | None, str | None] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(aliases.get(name, name) for name in node.inputs))
        is_view = node.operator == "reshape" and node.output not in graph.outputs
        if is_view and graph.get_inputs(node) == [graph.values[node.output]]:
            aliases[node.output] = node.inputs[0]
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


def fold_column_maps(
    graph: Graph, arrays: Mapping[str, Array], dtype: DType, into_consumers: bool = True
) -> tuple[Graph, dict[str, Array]]:
    """Folds evaluation-mode batch norm, and arithmetic with constant vectors, into linear layers.

    With `into_consumers`, a map also folds into the layer after it, and a linear layer into the
    next one if that saves arithmetic. Returns the new graph and its arrays; `arrays` is unchanged.
    """
    graph = graph.with_nodes(graph.nodes)
    folding_pass = _ColumnMapPass(graph, dict(arrays), dtype)
    nodes = folding_pass.fold_into_producers(graph.nodes)
    if into_consumers:
        nodes = folding_pass.merge_linear_layers(folding_pass.fold_into_consumers(nodes))
    graph = graph.with_nodes(nodes).extract(graph.outputs, keeps_inputs=True)
    return graph, {name: folding_pass.arrays[name] for name in graph.parameters}


def _make_view(graph: Graph, source: str | None, output: str) -> Node:
    return Node("reshape", (source,), output, {"shape": graph.values[output].shape})


class _ColumnMapPass:
    def __init__(self, graph: Graph, arrays: dict[str, Array], dtype: DType) -> None:
        self.graph, self.arrays, self.dtype = graph, arrays, dtype
        self.use_counts = count_uses(graph)

    def fold_into_producers(self, nodes: list[Node]) -> list[Node]:
        result: list[Node] = []
        linear_positions: dict[str, int] = {}
        for node in nodes:
            column_map = self._get_column_map(node)
            source = column_map.source if column_map else ""
            if column_map and source in linear_positions and self.use_counts[source] == 1:
                position = linear_positions[node.output] = linear_positions[source]
                linear = result[position]
                weight, bias = self._get_weight_and_bias(linear)
                weight = weight * column_map.scale.astype(self.dtype)
                bias = bias * column_map.scale + column_map.shift
                result[position] = self._make_linear(linear, node.output, weight, bias)
                continue
            if self._is_constant_linear(node):
                linear_positions[node.output] = len(result)
            result.append(node)
        return result

    def fold_into_consumers(self, nodes: list[Node]) -> list[Node]:
        result = []
        column_maps: dict[str | None, ColumnMap] = {}
        for node in nodes:
            if column_map := self._get_column_map(node):
                if inner := column_maps.get(column_map.source):
                    column_map = column_map.apply_after(inner)
                column_maps[node.output] = column_map
            elif self._is_constant_linear(node) and node.inputs[0] in column_maps:
                source, scale, shift = column_maps[node.inputs[0]]
                if np.abs(shift).max() <= MAX_FOLDED_OFFSET:
                    weight, bias = self._get_weight_and_bias(node)
                    bias = bias + np.einsum("i,ij", np.broadcast_to(shift, len(weight)), weight)
                    weight = weight * scale.astype(self.dtype).reshape(-1, 1)
                    node = replace(node, inputs=(source, *node.inputs[1:]))
                    node = self._make_linear(node, node.output, weight, bias)
            result.append(node)
        return result

    def merge_linear_layers(self, nodes: list[Node]) -> list[Node]:
        result = []
        layers: dict[str | None, Node] = {}
        for node in nodes:
            if self._is_constant_linear(node):
                first = layers.get(node.inputs[0])
                if first and self.use_counts[first.output] == 1:
                    node = self._merge_if_cheaper(first, node)
                layers[node.output] = node
            result.append(node)
        return result

    def _merge_if_cheaper(self, first: Node, second: Node) -> Node:
        (inner, shift), (outer, bias) = map(self._get_weight_and_bias, (first, second))
        is_cheaper = len(inner) * outer.shape[1] <= inner.size + outer.size
        if not (is_cheaper and np.abs(shift).max() <= MAX_FOLDED_OFFSET):
            return second
        weight = inner.astype(FLOAT64) @ outer
        return self._make_linear(first, second.output, weight, bias + shift @ outer)

    def _is_constant_linear(self, node: Node) -> bool:
        return node.operator == "linear" and self.arrays.keys() >= set(node.sources[1:])

    def _get_weight_and_bias(self, linear: Node) -> tuple[Array, Array]:
        weight, *bias = (self.arrays[name] for name in linear.sources[1:])
        weight = weight.T if linear.attributes["transposed"] else weight
        return weight, bias[0].astype(FLOAT64) if bias else np.zeros(weight.shape[1])

    def _make_linear(self, linear: Node, output: str, weight: Array, bias: Array) -> Node:
        inputs = (linear.inputs[0], self._add_constant(weight), self._add_constant(bias))
        return Node("linear", inputs, output, {**linear.attributes, "transposed": False})

    def _add_constant(self, array: Array) -> str:
        name = self.graph.get_unique_name("folded")
        self.graph.add_parameter(name, ParameterSpec(array.shape, trainable=False))
        self.arrays[name] = array
        return name

    def _get_column_map(self, node: Node) -> ColumnMap | None:
        column_map = match_column_map(self.graph, self.arrays, node)
        if column_map is None:
            return None
        limit = np.finfo(self.dtype).max ** 0.5  # so that no folded weight overflows or vanishes
        magnitudes = np.abs(column_map.scale[column_map.scale != 0])
        in_range = np.all((1 / limit < magnitudes) & (magnitudes < limit))
        return column_map if in_range and np.isfinite(column_map.shift).all() else None


def match_column_map(graph: Graph, arrays: Mapping[str, Array], node: Node) -> ColumnMap | None:
    """Return the map that `node` applies to its only input that is not a constant, if any."""
    attributes, one, zero = node.attributes, np.ones(1), np.zeros(1)
    if node.operator == "affine":
        return ColumnMap(node.sources[0], one * attributes["scale"], one * attributes["shift"])
    variables = [name for name in node.sources if name not in arrays]
    if len(variables) != 1:
        return None
    source, output = variables[0], graph.values[node.output]
    constants = [arrays[name] for name in node.sources if name != source]
    if graph.values[source] != output:
        return None
    is_first = source == node.inputs[0]
    if node.operator == "batch_norm" and is_first and len(output.shape) == 1:
        if attributes["training"]:
            return None
        gamma, beta, mean, variance = (
            default if name is None else arrays[name].astype(FLOAT64)
            for name, default in zip(node.inputs[1:5], (one, zero, zero, one), strict=True)
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            scale = gamma / np.sqrt(variance + attributes["eps"])
            return ColumnMap(source, scale, beta - mean * scale)
    if node.operator not in ("add", "subtract", "multiply", "divide"):
        return None
    if constants[0].size not in (1, *constants[0].shape[-1:]):
        return None
    vector = constants[0].astype(FLOAT64).reshape(-1)
    if node.operator == "add":
        return ColumnMap(source, one, vector)
    if node.operator == "subtract":
        return ColumnMap(source, one, -vector) if is_first else ColumnMap(source, -one, vector)
    if node.operator == "multiply":
        return ColumnMap(source, vector, zero)
    return ColumnMap(source, 1 / vector, zero) if is_first and vector.all() else None
