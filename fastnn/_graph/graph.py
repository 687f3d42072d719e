"""The graph that every front end builds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from fastnn._graph.operators import get_operator
from fastnn._graph.operators.base import require
from fastnn._graph.values import Attributes, ElementType, Node, ParameterSpec, Value

MAX_NODE_COUNT = 100_000
MAX_RANK = 16
MAX_VALUE_SIZE = 2**40  # elements; keeps the kernels' offsets exact in float64 and in int64


class Graph:
    """Values by name, and the nodes that compute them, in execution order. It holds no arrays.

    Every `add_` method validates its arguments, raises ValueError, and returns the value's name.
    """

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.inputs: list[str] = []
        self.parameters: dict[str, ParameterSpec] = {}
        self.nodes: list[Node] = []
        self.outputs: list[str] = []
        self.stream_count = 0

    def add_input(
        self,
        name: str,
        shape: Sequence[int],
        element_type: ElementType = "float",
        batched: bool = True,
    ) -> str:
        """`shape` leaves out the batch axis."""
        require(
            element_type != "csr" or (batched and len(shape) == 1),
            f"the CSR input {name!r} must be a batch of vectors",
        )
        self._add_value(name, Value(tuple(shape), bool(batched), element_type))
        self.inputs.append(name)
        return name

    def add_parameter(self, name: str, spec: ParameterSpec) -> str:
        require(spec.element_type != "csr", f"the parameter {name!r} cannot be a CSR matrix")
        self._add_value(name, Value(tuple(spec.shape), False, spec.element_type))
        self.parameters[name] = replace(spec, shape=tuple(spec.shape))
        return name

    def add_node(
        self, operator: str, /, *inputs: str | None, output: str | None = None, **attributes: object
    ) -> str:
        """Appends a node. Each dropout node takes the next random stream id."""
        stream_id = self.stream_count if operator == "dropout" else 0
        output = self.get_unique_name(operator) if output is None else output
        return self.append(Node(operator, inputs, output, attributes, stream_id))

    def append(self, node: Node) -> str:
        """Appends a node that is already named, as passes do."""
        operator = get_operator(node.operator)
        input_count = len(operator.input_names) or len(node.inputs)
        inputs = (*node.inputs, *[None] * (input_count - len(node.inputs)))
        try:
            require(len(self.nodes) < MAX_NODE_COUNT, f"a graph has {MAX_NODE_COUNT} nodes at most")
            require(0 < len(inputs) == input_count, f"got {len(node.inputs)} inputs")
            require(None not in inputs[: operator.required_input_count], "an input is missing")
            for name in node.sources:
                require(name in self.values, f"the input {name!r:.80} is undefined")
            attributes = _complete_attributes(operator.defaults, node.attributes)
            node = replace(node, inputs=inputs, attributes=attributes)
            self._add_value(node.output, operator.infer_output(self.get_inputs(node), attributes))
        except ValueError as error:
            raise ValueError(f"{node.operator} node {node.output!r:.80}: {error}") from None
        self.nodes.append(node)
        if node.operator == "dropout" or node.post_ops.drop_prob:
            self.stream_count = max(self.stream_count, node.stream_id + 1)
        return node.output

    def get_inputs(self, node: Node) -> list[Value | None]:
        return [None if name is None else self.values[name] for name in node.inputs]

    def get_unique_name(self, prefix: str) -> str:
        index = len(self.values)
        while f"{prefix}_{index}" in self.values:
            index += 1
        return f"{prefix}_{index}"

    def get_dependencies(self, names: Iterable[str]) -> set[str]:
        """These values, and all that they are computed from."""
        dependencies = set(names)
        for node in reversed(self.nodes):
            if node.output in dependencies:
                dependencies.update(node.sources)
        return dependencies

    def extract(self, outputs: Sequence[str], keeps_inputs: bool = False) -> Graph:
        """A new graph with only the inputs, parameters and nodes that `outputs` depend on."""
        needed = self.get_dependencies(outputs).union(self.inputs if keeps_inputs else ())
        graph = self.with_nodes([node for node in self.nodes if node.output in needed], outputs)
        graph.values = {name: value for name, value in graph.values.items() if name in needed}
        graph.inputs = [name for name in graph.inputs if name in needed]
        graph.parameters = {name: spec for name, spec in graph.parameters.items() if name in needed}
        return graph

    def with_nodes(
        self,
        nodes: Iterable[Node],
        outputs: Sequence[str] | None = None,
        input_types: Mapping[str, ElementType] | None = None,
    ) -> Graph:
        """A new graph with the same inputs and parameters. `input_types` changes some of them."""
        graph = Graph()
        for name in self.inputs:
            value = self.values[name]
            element_type = (input_types or {}).get(name, value.element_type)
            graph.add_input(name, value.shape, element_type, value.batched)
        graph.parameters = dict(self.parameters)
        graph.values |= {name: self.values[name] for name in self.parameters}
        validated = {node.output: node for node in self.nodes}
        for node in nodes:
            if node is validated.get(node.output) and all(
                graph.values.get(name) == self.values[name] for name in node.sources
            ):
                graph.values[node.output] = self.values[node.output]
                graph.nodes.append(node)
            else:
                graph.append(node)
        graph.outputs = list(self.outputs if outputs is None else outputs)
        graph.stream_count = max(graph.stream_count, self.stream_count)
        return graph

    def to_json(self) -> dict[str, Any]:
        """For a graph that is not fused."""
        return {
            "inputs": {name: asdict(self.values[name]) for name in self.inputs},
            "parameters": {name: asdict(spec) for name, spec in self.parameters.items()},
            "nodes": [
                [node.operator, node.inputs, node.output, dict(node.attributes), node.stream_id]
                for node in self.nodes
            ],
            "outputs": list(self.outputs),
        }

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Graph:
        """Raises ValueError, TypeError or KeyError for a malformed description."""
        graph = cls()
        for name, fields in description["inputs"].items():
            graph.add_input(name, **fields)
        for name, fields in description["parameters"].items():
            graph.add_parameter(name, ParameterSpec(**fields))
        for operator, inputs, output, attributes, stream_id in description["nodes"]:
            require(type(stream_id) is int and 0 <= stream_id < 2**32, "invalid stream id")
            graph.append(Node(operator, tuple(inputs), output, attributes, stream_id))
        graph.outputs = list(description["outputs"])
        require(graph.values.keys() >= set(graph.outputs), "an output is undefined")
        return graph

    def _add_value(self, name: str, value: Value) -> None:
        require(isinstance(name, str), f"a value's name must be a string, got {name!r:.80}")
        require(name not in self.values, f"the name {name!r:.80} is already defined")
        require(
            len(value.shape) <= MAX_RANK
            and all(type(extent) is int and extent > 0 for extent in value.shape)
            and value.size <= MAX_VALUE_SIZE,
            f"{name!r:.80} must have at most {MAX_RANK} axes of positive length and 2**40 "
            f"elements, got shape {value.shape!s:.200}",
        )
        require(
            value.element_type in ("float", "float64", "index", "csr"),
            f"{name!r:.80} has the unknown element type {value.element_type!r:.80}",
        )
        self.values[name] = value


def _complete_attributes(defaults: Attributes, given: Attributes) -> Attributes:
    """Converts each attribute to its default's type. A default of None is an optional number."""
    attributes = dict(defaults)
    for name, value in given.items():
        require(name in defaults, f"unknown attribute {name!r:.80}")
        default = defaults[name]
        if isinstance(default, tuple):
            attributes[name] = tuple(map(int, value))
        elif default is None:
            attributes[name] = value if value is None or type(value) is int else float(value)
        else:
            attributes[name] = type(default)(value)
    return attributes
