"""A trained ensemble: its members as one graph, behind the table encoder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastnn._data.encoder import TableEncoder
from fastnn._dispatch import kernels
from fastnn._graph import Graph, ParameterSpec, Predictor, set_evaluation_mode
from fastnn._inference.definition import ModelDefinition
from fastnn._tabular.targets import Target, ValueTarget
from fastnn._types import FLOAT32, FLOAT64, Array


def join_networks(
    graphs: Sequence[Graph], members: Sequence[Sequence[Mapping[str, Array]]]
) -> tuple[Graph, dict[str, Array]]:
    """Return one graph and its arrays. Its output has shape (members, scores) per row.

    A member has the arrays of one network per graph, and its scores are their sum.
    """
    graphs, joined, arrays, outputs = list(map(set_evaluation_mode, graphs)), Graph(), {}, []
    for name in graphs[0].inputs:
        joined.add_input(name, graphs[0].values[name].shape, graphs[0].values[name].element_type)
    for member_index, member in enumerate(members):
        total = None
        for network_index, (graph, network) in enumerate(zip(graphs, member, strict=True)):
            prefix = f"member{member_index}.network{network_index}."
            names = {name: name if name in graph.inputs else prefix + name for name in graph.values}
            for name, spec in graph.parameters.items():
                arrays[joined.add_parameter(names[name], spec)] = network[name]
            for node in graph.nodes:
                inputs = tuple(name and names[name] for name in node.inputs)
                joined.append(replace(node, inputs=inputs, output=names[node.output]))
            scores = names[graph.outputs[0]]
            total = joined.add_node("add", total, scores) if total else scores
        outputs.append(total)
    shape = (len(members), joined.values[scores].size)
    joined.outputs = [
        joined.add_node("reshape", joined.add_node("concatenate", *outputs), shape=shape)
    ]
    return joined, arrays


class Ensemble:
    """Its scores are the mean of its members' scores. It is immutable, and thread-safe."""

    def __init__(
        self, encoder: TableEncoder, target: Target, graph: Graph, arrays: dict[str, Array]
    ) -> None:
        self.encoder, self.target, self.graph, self.arrays = encoder, target, graph, arrays
        self.head = target.get_head()
        self._predictor: Predictor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": None}

    def compute_member_scores(self, inputs: Sequence[Array]) -> Array:
        """Return float64 scores of shape (members, rows, scores)."""
        return np.concatenate(list(self._iterate_scores(inputs))).transpose(1, 0, 2)

    def compute_scores(self, inputs: Sequence[Array]) -> Array:
        """Return float64 scores of shape (rows, scores)."""
        return np.concatenate([s.sum(axis=1) / s.shape[1] for s in self._iterate_scores(inputs)])

    def unscale_scores(self, scores: Array) -> Array:
        """Convert the graph's scores to the unit of a numeric target."""
        target = self.target
        return scores * target.scale + target.mean if isinstance(target, ValueTarget) else scores

    def _iterate_scores(self, inputs: Sequence[Array]) -> Iterator[Array]:
        predictor = self._predictor
        if predictor is None or predictor.kernels is not kernels[FLOAT32]:
            predictor = self._predictor = Predictor(
                self.graph, self.arrays, FLOAT32, packs_weights=True
            )
        chunk_rows = predictor.max_call_rows
        for start in range(0, max(len(inputs[0]), 1), chunk_rows):
            outputs = predictor.predict(*(array[start : start + chunk_rows] for array in inputs))[0]
            yield self.unscale_scores(outputs.astype(FLOAT64))

    def get_model_definition(self) -> ModelDefinition:
        graph, arrays = self.graph.with_nodes(self.graph.nodes), dict(self.arrays)
        scores = graph.add_node("reduce", graph.outputs[0], start=0, stop=1, mean=True)
        if isinstance(self.target, ValueTarget):
            for operator, name in (("multiply", "scale"), ("add", "mean")):
                array = arrays[f"target.{name}"] = getattr(self.target, name)
                constant = graph.add_parameter(
                    f"target.{name}", ParameterSpec(array.shape, trainable=False)
                )
                scores = graph.add_node(operator, scores, constant)
        graph.outputs = [scores]
        return ModelDefinition(graph, arrays, self.head, encoder=self.encoder)
