"""The graph of a training step: a model's graph, with row weights and the loss."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fastnn._graph import Graph
from fastnn._training.losses import ROW_WEIGHTS, TargetSpec, add_loss
from fastnn._training.model import TrainableModel
from fastnn._training.target_scaling import TargetScaling, add_rescale_node
from fastnn._types import Array


class CachedGraph(NamedTuple):
    key: tuple[object, ...]
    graph: Graph
    loss_constants: dict[str, Array]


# Models of one architecture share their graph, as in a search or an ensemble. Planning takes as
# long as a fit on few rows, so they share its training graph too.
_cache: WeakKeyDictionary[Graph, CachedGraph] = WeakKeyDictionary()


def get_training_graph(
    model: TrainableModel, target_spec: TargetSpec, csr_inputs: tuple[str, ...]
) -> tuple[Graph, dict[str, Array]]:
    """Return the graph, which must not be modified, and the constants that it adds."""
    loss, scaling = model.loss, model.parameters.reparameterization
    constants = scaling.compute_constants(loss) if isinstance(scaling, TargetScaling) else {}
    loss_key = loss.name, dict(loss.options), loss.gain, loss.tree and loss.tree.depths.max()
    key = loss_key, target_spec, csr_inputs, model.bf16, bool(constants)
    cached = _cache.get(model.graph)
    if cached is None or cached.key != key:
        graph, loss_constants = _add_row_weights(model, csr_inputs), dict[str, Array]()
        scores = model.graph.outputs[0]
        if constants:
            scores = add_rescale_node(graph, scores, constants)
        add_loss(graph, loss_constants, scores, loss, target_spec)
        cached = _cache[model.graph] = CachedGraph(key, graph, loss_constants)
    constants |= cached.loss_constants
    return cached.graph, {name: array.astype(model.dtype) for name, array in constants.items()}


def _add_row_weights(model: TrainableModel, csr_inputs: tuple[str, ...]) -> Graph:
    """Return a copy of the model's graph that has the weights, the input types and bf16."""
    graph = model.graph.with_nodes([], input_types=dict.fromkeys(csr_inputs, "csr"))
    graph.add_input(ROW_WEIGHTS, (), "float64")
    for node in model.graph.nodes:
        if node.operator == "batch_norm":
            node = replace(node, inputs=(*node.inputs[:5], ROW_WEIGHTS))
        elif node.operator == "linear" and model.bf16:
            node = replace(node, attributes={**node.attributes, "bf16": True})
        graph.append(node)
    return graph
