"""Models whose linear layers may hold bf16 or int8 weights, and their lowering to kernels."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fastnn._graph import Graph, Node, Predictor
from fastnn._graph.operators.inference_linear import MAX_INT8_INPUTS
from fastnn._inference.definition import ModelDefinition
from fastnn._inference.int8 import Int8Weight, pack_weight, quantize_weight
from fastnn._inference.optimization import GraphRewriter
from fastnn._types import FLOAT32, FLOAT64, Array, DType

Precision: TypeAlias = Literal["float64", "float32", "bf16", "int8"]
PRECISIONS = ("float64", "float32", "bf16", "int8")

MIN_REDUCED_WIDTH = 16  # a narrower layer gains no speed, and usually holds the model's outputs
MAX_ROW_NORM_RATIO = 4.0  # of a first layer's weights; past it, its inputs are rescaled
MAX_INPUT_SCALE = 1e12


class Bf16Weight(NamedTuple):
    bits: Array  # uint16: the upper halves of the float32 values

    def dequantize(self) -> Array:
        return (self.bits.astype(np.uint32) << 16).view(FLOAT32)


ReducedWeight: TypeAlias = Int8Weight | Bf16Weight


def round_to_bf16(weight: Array) -> Bf16Weight:
    """To nearest, ties to even. A finite value stays finite."""
    limit = Bf16Weight(np.array([0x7F7F], np.uint16)).dequantize()
    bits = np.ascontiguousarray(np.clip(weight, -limit, limit)).view(np.uint32)
    return Bf16Weight(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16))


@dataclass(frozen=True)
class QuantizedModel:
    """The parameters of `definition.graph` are in `reduced_weights` or in `definition.parameters`.

    A reduced weight has shape (inputs, outputs), and only linear nodes use it.
    """

    definition: ModelDefinition
    precision: Precision
    reduced_weights: Mapping[str, ReducedWeight] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        return FLOAT64 if self.precision == "float64" else FLOAT32

    def dequantize(self) -> ModelDefinition:
        weights = {name: weight.dequantize() for name, weight in self.reduced_weights.items()}
        return replace(self.definition, parameters={**self.definition.parameters, **weights})


def find_reducible_layers(definition: ModelDefinition) -> list[Node]:
    graph, arrays = definition.graph, definition.parameters
    return [
        node
        for node in graph.nodes
        if node.operator == "linear"
        and arrays.keys() >= set(node.sources[1:])
        and min(arrays[node.sources[1]].shape) >= MIN_REDUCED_WIDTH
        and graph.values[node.sources[0]].width <= MAX_INT8_INPUTS
    ]


def quantize_model(
    definition: ModelDefinition, precision: Precision, layer_names: Collection[str]
) -> QuantizedModel:
    """Reduce the precision of the linear nodes whose outputs are `layer_names`."""
    source = definition.graph
    rewriter = GraphRewriter(source, dict(definition.parameters))
    reduced_weights: dict[str, ReducedWeight] = {}
    for name in source.inputs:
        rewriter.copy_input(name)
    hidden: set[str] = set()  # the values that come after some layer
    for node in source.nodes:
        if node.output in layer_names:
            x, weight = node.sources[0], definition.parameters[node.sources[1]]
            weight = weight.T if node.attributes["transposed"] else weight
            if (
                precision == "int8"
                and x not in hidden
                and (scales := _get_input_scales(weight)).size
            ):
                x = rewriter.add_node("multiply", x, rewriter.add_constant(scales))
                weight = weight / scales[:, None]
            name = rewriter.add_constant(weight)
            reduced_weights[name] = (quantize_weight if precision == "int8" else round_to_bf16)(
                weight
            )
            node = Node(
                "linear", (x, name, node.inputs[2]), node.output, {"bf16": precision == "bf16"}
            )
        if node.operator == "linear" or hidden.intersection(node.sources):
            hidden.add(node.output)
        rewriter.graph.append(node)
    graph, arrays = rewriter.finish()
    arrays = {name: array for name, array in arrays.items() if name not in reduced_weights}
    return QuantizedModel(
        replace(definition, graph=graph, parameters=arrays), precision, reduced_weights
    )


def _get_input_scales(weight: Array) -> Array:
    """Return one factor per input, or none.

    Where features have different units, their rows of weights differ inversely, and one scale per
    output would round the small rows to 0. Moving the rows' norms to the inputs equalizes both.
    """
    column_norms = np.linalg.norm(weight.astype(FLOAT64), axis=0)
    norms = np.linalg.norm(weight / np.where(column_norms, column_norms, 1), axis=1)
    nonzero = norms[norms > 0]
    if not nonzero.size or nonzero.max() <= MAX_ROW_NORM_RATIO * nonzero.min():
        return np.empty(0, FLOAT32)
    return np.asarray(np.maximum(norms / nonzero.max(), 1 / MAX_INPUT_SCALE), FLOAT32)


def create_predictor(model: QuantizedModel, sparse_input: bool = False) -> Predictor:
    """With `sparse_input`, the only input is a CSR matrix, which is never quantized."""
    source: Graph = model.definition.graph
    if sparse_input:
        source = source.with_nodes(source.nodes, input_types={source.inputs[0]: "csr"})
    rewriter = GraphRewriter(source, dict(model.definition.parameters))
    for name in source.inputs:
        rewriter.copy_input(name)
    for node in source.nodes:
        weight = model.reduced_weights.get(node.sources[1]) if node.operator == "linear" else None
        if isinstance(weight, Int8Weight) and source.values[node.sources[0]].element_type != "csr":
            bias = None if node.inputs[2] is None else rewriter.arrays[node.inputs[2]]
            inputs = node.sources[0], rewriter.add_constant(pack_weight(weight, bias))
            node = Node("int8_linear", inputs, node.output, {"out_features": len(weight.scales)})
        elif weight is not None:
            rewriter.arrays[node.sources[1]] = weight.dequantize()
        rewriter.graph.append(node)
    return Predictor(*rewriter.finish(), model.dtype, packs_weights=True)
