"""The pass that selects prediction's kernel for each linear layer, and packs its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fastnn._dispatch import kernels
from fastnn._graph.graph import Graph
from fastnn._graph.memory import allocate_aligned
from fastnn._graph.operators.inference_linear import MAX_FIXED_ORDER_INPUTS
from fastnn._graph.values import Node, ParameterSpec
from fastnn._types import Array, DType


def select_linear_kernels(
    graph: Graph, arrays: Mapping[str, Array], dtype: DType
) -> tuple[Graph, dict[str, Array]]:
    """Pack the weights among `arrays` (contiguous, of `dtype`). Return the graph and those."""
    native, graph = kernels[dtype], graph.with_nodes(graph.nodes)
    packed_names: dict[tuple[str, bool, bool], str] = {}
    packed_arrays: dict[str, Array] = {}

    def pack_weight(name: str, transposed: bool, bf16: bool) -> str:
        if (name, transposed, bf16) not in packed_names:
            weight = arrays[name].T if transposed else arrays[name]
            panels = allocate_aligned(
                (native.count_panel_elements(len(weight), weight.shape[1], bf16),), dtype
            )
            native.pack_panels(weight, bf16, panels)
            packed_name = packed_names[name, transposed, bf16] = graph.get_unique_name("packed")
            packed_arrays[graph.add_parameter(packed_name, ParameterSpec(panels.shape))] = panels
        return packed_names[name, transposed, bf16]

    def select_kernel(node: Node) -> Node:
        if node.operator != "linear":
            return node
        x, weight, *bias = (name for name in node.inputs if name is not None)
        transposed, bf16 = node.attributes["transposed"], node.attributes["bf16"]
        bf16 = bf16 and native.runs_bf16()
        # Skipping a zero would hide that its weight is not finite.
        packs = weight in arrays and native.are_finite([arrays[weight]])
        is_supported = packs if bf16 else graph.values[x].width <= MAX_FIXED_ORDER_INPUTS
        if graph.values[x].element_type == "csr" or not is_supported:
            return node
        attributes = {"out_features": graph.values[node.output].width}
        if not bf16:
            attributes |= {"transposed": transposed, "packed": packs}
        inputs = x, pack_weight(weight, transposed, bf16) if packs else weight, *bias
        operator = "bf16_linear" if bf16 else "fixed_order_linear"
        return replace(node, operator=operator, inputs=inputs, attributes=attributes)

    nodes = list(map(select_kernel, graph.nodes))
    return graph.with_nodes(nodes).extract(graph.outputs, keeps_inputs=True), packed_arrays
