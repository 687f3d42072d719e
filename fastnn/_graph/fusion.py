"""The fusion rules: activations, dropout and residual adds become their producer's post-ops."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from fastnn._graph.graph import Graph
from fastnn._graph.operators import get_operator
from fastnn._graph.values import NO_POST_OPS, Node, PostOps
from fastnn._ops.activation_table import get_activation


def count_uses(graph: Graph) -> Counter[str]:
    """Being an output of the graph counts as a use."""
    return Counter([*graph.outputs, *(name for node in graph.nodes for name in node.sources)])


def fuse_post_ops(graph: Graph) -> Graph:
    """Returns a graph without "activation" and "dropout" nodes, and without unused nodes."""
    needed = graph.get_dependencies(graph.outputs)
    if any(node.output not in needed for node in graph.nodes):
        graph = graph.with_nodes(node for node in graph.nodes if node.output in needed)
    use_counts = count_uses(graph)
    nodes: list[Node] = []
    positions: dict[str, int] = {}  # in `nodes`, of each value's producer

    def find_fusible(name: str | None) -> Node | None:
        if name is None or name not in positions or use_counts[name] > 1:
            return None
        producer = nodes[positions[name]]
        is_open = get_operator(producer.operator).takes_post_ops and not producer.post_ops.residual
        return producer if is_open else None

    for node in graph.nodes:
        source, fused = node.inputs[0], None
        if node.operator in ("activation", "dropout"):
            producer = find_fusible(source)
            fused = producer and _append_post_op(producer, node)
            if fused is None:
                node = _append_post_op(Node("identity", node.inputs, node.output, {}), node) or node
        elif node.operator == "add" and len({graph.values[name] for name in node.sources}) == 1:
            # The residual must exist when the producer runs, so the later input is the producer.
            residual, source = sorted(node.sources, key=lambda name: positions.get(name, -1))
            if producer := find_fusible(source):
                post_ops = producer.post_ops._replace(residual=residual)
                fused = replace(producer, output=node.output, post_ops=post_ops)
        if fused and source is not None:
            positions[node.output] = positions[source]
            nodes[positions[source]] = fused
        else:
            positions[node.output] = len(nodes)
            nodes.append(node)
    return graph.with_nodes(nodes)


def _append_post_op(producer: Node, node: Node) -> Node | None:
    """None if the producer's post-ops already include this stage or a later one."""
    if node.operator == "dropout":
        if producer.post_ops.drop_prob:
            return None
        post_ops = producer.post_ops._replace(drop_prob=node.attributes["drop_prob"])
        return replace(producer, output=node.output, post_ops=post_ops, stream_id=node.stream_id)
    if producer.post_ops != NO_POST_OPS:
        return None
    function, parameter = node.attributes["function"], node.attributes["parameter"]
    if parameter is None:
        parameter = get_activation(function).default_parameter or 0.0
    return replace(producer, output=node.output, post_ops=PostOps(function, parameter))
