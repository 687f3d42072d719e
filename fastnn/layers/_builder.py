"""Lowers layers to a graph, and draws the graph's initial parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fastnn import init
from fastnn._graph import Graph, Node, ParameterSpec
from fastnn._types import Array, DType

if TYPE_CHECKING:
    from fastnn.layers._base import Layer

# Rectifiers pass about half of their input's variance, which He's initializer compensates.
_RECTIFIERS = ("relu", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "softplus", "mish")
AUTO_INITIALIZERS = dict.fromkeys(_RECTIFIERS, "he") | {"selu": "lecun"}


class GraphBuilder:
    """A graph under construction. The arguments are the linear layers' defaults."""

    def __init__(self, initializer: str = "auto", bias_value: float = 0.0) -> None:
        self.graph = Graph()
        self.initializer, self.bias_value = initializer, bias_value
        self._prefix_counts: Counter[str] = Counter()
        self._learning_rate_factor = self._decay_factor = 1.0

    def create_prefix(self, kind: str) -> str:
        """Return "dense0", then "dense1" and so on."""
        self._prefix_counts[kind] += 1
        return f"{kind}{self._prefix_counts[kind] - 1}"

    def get_width(self, value: str) -> int:
        return self.graph.values[value].width

    def add_parameter(self, name: str, spec: ParameterSpec) -> str:
        """Add a parameter, with the factors of the enclosing containers applied."""
        rate_factor = spec.learning_rate_factor * self._learning_rate_factor
        spec = replace(
            spec,
            learning_rate_factor=rate_factor,
            decay_factor=spec.decay_factor * self._decay_factor,
            trainable=spec.trainable and rate_factor > 0,
        )
        return self.graph.add_parameter(name, spec)

    def add_layers(
        self,
        layers: Iterable[Layer],
        x: str,
        learning_rate_factor: float = 1.0,
        decay_factor: float = 1.0,
    ) -> str:
        """Lower `layers` in sequence, and return the last output."""
        outer_factors = self._learning_rate_factor, self._decay_factor
        self._learning_rate_factor *= learning_rate_factor
        self._decay_factor *= decay_factor
        for layer in layers:
            x = layer.lower(self, x)
        self._learning_rate_factor, self._decay_factor = outer_factors
        return x

    def finish(self, output: str) -> Graph:
        """Return the graph, with the choices made that depend on a linear layer's consumer."""
        graph = self.graph
        graph.outputs = [output]
        consumers: dict[str, Node | None] = {}  # None for a value with several
        for node in graph.nodes:
            for name in node.sources:
                consumers[name] = None if name in consumers else node
        for node in graph.nodes:
            if node.operator != "linear":
                continue
            weight, bias = node.sources[1], node.inputs[2]
            consumer = consumers.get(node.output)
            if bias and consumer and consumer.operator == "batch_norm":
                # Batch norm subtracts the bias, so its gradient is only rounding error.
                graph.parameters[bias] = replace(graph.parameters[bias], trainable=False)
            while consumer and consumer.operator in ("batch_norm", "layer_norm", "dropout"):
                consumer = consumers.get(consumer.output)
            if graph.parameters[weight].initializer == "auto":
                function = consumer.attributes.get("function", "") if consumer else ""
                name = AUTO_INITIALIZERS.get(function, "glorot")
                graph.parameters[weight] = replace(graph.parameters[weight], initializer=name)
        return graph


def initialize_parameters(graph: Graph, dtype: DType, rng: np.random.Generator) -> dict[str, Array]:
    """Draw an array for each of the graph's parameters, in their order."""
    return {name: _draw_parameter(spec, dtype, rng) for name, spec in graph.parameters.items()}


def _draw_parameter(spec: ParameterSpec, dtype: DType, rng: np.random.Generator) -> Array:
    value = spec.initializer_value
    if spec.initializer == "constant":
        return np.full(spec.shape, value, dtype)
    if spec.initializer == "normal":
        return np.asarray(rng.standard_normal(spec.shape, dtype) * dtype.type(value))
    if spec.initializer == "uniform":
        return rng.uniform(-value, value, spec.shape).astype(dtype)
    return init.BY_NAME[spec.initializer](*spec.shape, seed=rng, dtype=dtype)
