"""Turns a model definition into one graph, with its preprocessing folded where that is accurate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fastnn._graph import Graph, Node, ParameterSpec, fold_column_maps, set_evaluation_mode
from fastnn._graph.folding import ColumnMap, match_column_map
from fastnn._graph.fusion import count_uses
from fastnn._graph.operators.base import require
from fastnn._graph.values import ElementType
from fastnn._inference.definition import AffineMap, Clip, ModelDefinition
from fastnn._types import FLOAT32, FLOAT64, Array, DType

# Rounding an input to float32 before it is centered multiplies the rounding error by its offset,
# in units of its spread. Past this offset or scale, the input stays float64 until it is scaled.
MAX_FLOAT32_OFFSET = 16.0
MAX_FLOAT32_SCALE = 1e15


class GraphRewriter:
    """A new graph with the parameters of `source`, whose inputs and nodes the caller adds."""

    def __init__(self, source: Graph, arrays: dict[str, Array]) -> None:
        self.source, self.arrays, self.graph = source, dict(arrays), Graph()
        for name, spec in source.parameters.items():
            self.graph.add_parameter(name, spec)

    def create_name(self, prefix: str) -> str:
        while (name := self.graph.get_unique_name(prefix)) in self.source.values:
            prefix += "_"
        return name

    def copy_input(self, name: str) -> None:
        value = self.source.values[name]
        self.graph.add_input(name, value.shape, value.element_type, value.batched)

    def add_constant(self, array: Array, element_type: ElementType = "float") -> str:
        name, spec = self.create_name("constant"), ParameterSpec(array.shape, trainable=False)
        self.arrays[name] = array
        return self.graph.add_parameter(name, replace(spec, element_type=element_type))

    def add_node(self, operator: str, *inputs: str, **attributes: object) -> str:
        return self.graph.add_node(
            operator, *inputs, output=self.create_name(operator), **attributes
        )

    def finish(self) -> tuple[Graph, dict[str, Array]]:
        graph = self.graph.extract(self.source.outputs, keeps_inputs=True)
        return graph, {name: self.arrays[name] for name in graph.parameters}


def optimize_definition(
    definition: ModelDefinition, dtype: DType, folds_into_consumers: bool = True
) -> ModelDefinition:
    """Return an equivalent definition without `preprocessing`. Its arrays are new, of `dtype`."""
    graph, arrays = _add_preprocessing(definition)
    graph = set_evaluation_mode(graph)
    if dtype == FLOAT32 and definition.encoder is None:
        graph, arrays = _keep_offsets_in_float64(graph, arrays)
    with np.errstate(over="ignore", invalid="ignore"):
        graph, arrays = fold_column_maps(graph, arrays, dtype, folds_into_consumers)
        for name, spec in graph.parameters.items():
            array_dtype = {"float": dtype, "float64": FLOAT64}.get(spec.element_type, np.int64)
            arrays[name] = np.array(arrays[name], array_dtype, order="C")
            require(
                np.isfinite(arrays[name]).all(),
                f"the model's parameter {name!r:.80} holds values that are not finite in {dtype}",
            )
    head = definition.head
    head = replace(head, output_classes=tuple(map(np.copy, head.output_classes)))
    if head.classes is not None:
        head = replace(head, classes=head.classes.copy())
    if head.tree is not None:
        weights, bias = (array.astype(dtype) for array in head.tree.params)
        head = replace(head, tree=head.tree.from_arrays(head.tree.tree, weights, bias))
    return replace(definition, graph=graph, parameters=arrays, head=head, preprocessing=())


def _add_preprocessing(definition: ModelDefinition) -> tuple[Graph, dict[str, Array]]:
    source, steps = definition.graph, definition.preprocessing
    rewriter = GraphRewriter(source, dict(definition.parameters))
    if not steps:
        return source, rewriter.arrays
    target, *other_inputs = source.inputs
    shape = source.values[target].shape
    widths = [len(step.center) for step in steps if isinstance(step, AffineMap)]
    width = widths[0] if widths else source.values[target].size
    x = rewriter.graph.add_input(target, (width,))
    for name in other_inputs:
        rewriter.copy_input(name)
    for step in steps:
        if isinstance(step, Clip):
            x = rewriter.add_node("unary", x, function="clip", low=step.low, high=step.high)
            continue
        x = rewriter.add_node("subtract", x, rewriter.add_constant(step.center))
        if step.matrix is None:
            x = rewriter.add_node("multiply", x, rewriter.add_constant(1 / step.scale))
        else:
            x = rewriter.add_node("linear", x, rewriter.add_constant(step.matrix / step.scale))
    x = rewriter.add_node("reshape", x, shape=shape)
    for node in source.nodes:
        inputs = tuple(x if name == target else name for name in node.inputs)
        rewriter.graph.append(replace(node, inputs=inputs))
    graph = rewriter.graph.extract([x if n == target else n for n in source.outputs], True)
    return graph, rewriter.arrays


def _keep_offsets_in_float64(
    graph: Graph, arrays: dict[str, Array]
) -> tuple[Graph, dict[str, Array]]:
    """Replaces the column maps that follow an input, if float32 could not resolve that input."""
    use_counts = count_uses(graph)
    consumers = {name: node for node in graph.nodes for name in node.sources}
    rewriter, replaced = GraphRewriter(graph, arrays), set()
    for name in graph.inputs:
        value, output, chain = graph.values[name], name, []
        total = ColumnMap(name, np.ones(1), np.zeros(1))
        while use_counts[output] == 1 and output in consumers:
            column_map = match_column_map(graph, arrays, consumers[output])
            if column_map is None or column_map.source != output:
                break
            total, output = column_map.apply_after(total), consumers[output].output
            chain.append(output)
        consumer = consumers.get(output) if use_counts[output] == 1 else None
        if not (chain and value.batched and _exceeds_float32(total, consumer, arrays)):
            rewriter.copy_input(name)
            continue
        rewriter.graph.add_input(name, value.shape, "float64")
        vectors = (np.broadcast_to(array, value.width) for array in (total.scale, total.shift))
        constants = (rewriter.add_constant(vector, "float64") for vector in vectors)
        rewriter.graph.add_node("float64_affine", name, *constants, output=output)
        replaced.update(chain)
    for node in graph.nodes:
        if node.output not in replaced:
            rewriter.graph.append(node)
    return rewriter.finish()


def _exceeds_float32(total: ColumnMap, consumer: Node | None, arrays: dict[str, Array]) -> bool:
    """For columns that are centered but not scaled, the next layer's weights give the spread."""
    offset, scale = np.abs(total.shift), np.abs(total.scale[total.scale != 0])
    if consumer and consumer.operator == "linear" and consumer.sources[1] in arrays:
        weight = np.abs(arrays[consumer.sources[1]])
        gains = weight.max(axis=0 if consumer.attributes["transposed"] else 1).astype(FLOAT64)
        is_scaled = (total.scale != 1).any()
        offset = offset * (np.maximum(gains, 1) if is_scaled else gains)
        scale = np.append(scale, gains.max() or 1)
    is_extreme = (scale > MAX_FLOAT32_SCALE) | (scale < 1 / MAX_FLOAT32_SCALE)
    return bool(offset.max() > MAX_FLOAT32_OFFSET or is_extreme.any())
