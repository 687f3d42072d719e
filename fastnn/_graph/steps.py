"""Lowers a fused graph to kernel calls on buffers, and differentiates it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fastnn._graph.graph import Graph
from fastnn._graph.operators import get_operator
from fastnn._graph.operators.base import get_tensor_size
from fastnn._graph.values import ByteCount, Node, Value
from fastnn._ops.activation_table import needs_saved_derivative


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that the caller provides if it `is_external`, and that the planner assigns if not."""

    size: ByteCount
    is_external: bool = False
    alignment: int = 8


class Operand(NamedTuple):
    """A value as one step sees it. A buffer that the step does not access is None."""

    value: Value | None
    data: Buffer | None = None
    gradient: Buffer | None = None
    has_sparse_gradient: bool = False


@dataclass(slots=True)
class Step:
    """One kernel call. `node` is None for a step that only moves or sums gradients."""

    kernel: str
    inputs: Sequence[Operand]
    output: Operand
    arguments: Sequence[float] = ()
    node: Node | None = None
    is_backward: bool = False
    state: Buffer | None = None
    derivative: Buffer | None = None
    residual: Buffer | None = None
    has_relu_input: bool = False

    @property
    def buffers(self) -> list[Buffer]:
        operands = (*self.inputs, self.output)
        buffers = [buffer for operand in operands for buffer in (operand.data, operand.gradient)]
        buffers += (self.state, self.derivative, self.residual)
        return [buffer for buffer in buffers if buffer is not None]


@dataclass
class StepLists:
    """The steps of both passes, and the external buffers in the order of the graph's names."""

    forward: list[Step] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)
    sources: dict[str, Buffer] = field(default_factory=dict)  # inputs, then parameters
    outputs: list[Buffer] = field(default_factory=list)
    output_gradients: list[Buffer] = field(default_factory=list)
    gradients: list[Buffer] = field(default_factory=list)


def lower_to_steps(
    graph: Graph,
    itemsize: int,
    gradient_names: Sequence[str] = (),
    unit_gradient: bool = False,
    sparse_names: Collection[str] = (),
) -> StepLists:
    """With `unit_gradient`, each output's gradient is 1, and all steps are forward steps."""
    lowering = _Lowering(graph, itemsize, gradient_names, sparse_names)
    for node in graph.nodes:
        lowering.add_forward(node)
    if gradient_names:
        lowering.add_backward(unit_gradient)
    return lowering.bind_results(unit_gradient)


def is_partition(value: Value, slices: Sequence[Node]) -> bool:
    """Do the slices cover `value` along one axis, in this order and without overlap?"""
    axis, *other_axes = {node.attributes["axis"] % len(value.shape) for node in slices}
    starts, stops = ([node.attributes[key] for node in slices] for key in ("start", "stop"))
    return not other_axes and [*starts, value.shape[axis]] == [0, *stops]


class _Lowering:
    def __init__(
        self,
        graph: Graph,
        itemsize: int,
        gradient_names: Sequence[str],
        sparse_names: Collection[str],
    ) -> None:
        self.graph, self.itemsize = graph, itemsize
        self.gradient_names, self.sparse_names = gradient_names, sparse_names
        self.steps = StepLists()
        for name in (*graph.inputs, *graph.parameters):
            self.steps.sources[name] = self._make_buffer(graph.values[name], is_external=True)
        self.data: dict[str | None, Buffer] = dict(self.steps.sources.items())
        self.requires_gradient: set[str | None] = set(gradient_names)
        self.forward_steps: dict[str | None, Step] = {}
        # The sum so far. Several values can share a buffer, so no step overwrites one.
        self.gradients: dict[str, Buffer] = {}

    def add_forward(self, node: Node) -> None:
        operator, inputs = get_operator(node.operator), self.graph.get_inputs(node)
        residual = node.post_ops.residual
        needs_backward = bool(self._get_differentiated_inputs(node))
        if needs_backward or residual in self.requires_gradient:
            self.requires_gradient.add(node.output)
        if operator.is_view:
            self.data[node.output] = self.data[node.inputs[0]]
            return
        output = self.graph.values[node.output]
        self.data[node.output] = self._make_buffer(output)
        written = self._get_written_inputs(node) if operator.differentiates_in_forward else []
        step = Step(
            node.operator,
            [
                self._make_operand(node, index, True, index in written)
                for index in range(len(inputs))
            ],
            Operand(output, self.data[node.output]),
            operator.get_arguments(inputs, node.attributes),
            node,
            residual=self.data.get(residual),
        )
        if any(state_size := operator.get_state_size(inputs, node.attributes, self.itemsize)):
            step.state = Buffer(state_size)
        if needs_backward and self._saves_derivative(node):
            step.derivative = self._make_buffer(output)
        self.forward_steps[node.output] = step
        self.steps.forward.append(step)

    def add_backward(self, unit_gradient: bool) -> None:
        fills: dict[Buffer, Step] = {}
        for name in self.graph.outputs:
            value = self.graph.values[name]
            gradient = self._make_buffer(value, is_external=not unit_gradient)
            if unit_gradient:
                fills[gradient] = Step("fill", (), Operand(value, gradient), (1.0,))
            else:
                self.steps.output_gradients.append(gradient)
            self._add_gradient(name, gradient)
        slices: dict[str, list[Node]] = {}  # by their input, in execution order
        for node in self.graph.nodes:
            if node.operator == "slice":
                slices.setdefault(node.sources[0], []).append(node)
        for node in reversed(self.graph.nodes):
            if node.operator == "slice":
                if node is (siblings := slices[node.sources[0]])[0]:
                    self._differentiate_slices(siblings)
            elif dy := self.gradients.pop(node.output, None):
                if get_operator(node.operator).differentiates_in_forward:
                    self._scale_gradients(node, None if dy in fills else dy)
                else:
                    self._differentiate(node, dy)
        used = {
            *self.gradients.values(),
            *(b for step in self.steps.backward for b in step.buffers),
        }
        self.steps.backward[:0] = [step for buffer, step in fills.items() if buffer in used]

    def bind_results(self, unit_gradient: bool) -> StepLists:
        """Lets the step that computes a result write it into the caller's buffer, where it can."""
        steps = self.steps
        if unit_gradient:
            steps.forward, steps.backward = steps.forward + steps.backward, []
        last_steps = steps.forward if unit_gradient else steps.backward
        saved = {buffer for step in steps.backward for buffer in step.buffers}
        for name in self.graph.outputs:
            steps.outputs.append(self._expose(name, self.data[name], steps.forward, saved))
        earlier = set() if unit_gradient else {b for step in steps.forward for b in step.buffers}
        for name in self.gradient_names:
            steps.gradients.append(
                self._expose(name, self.gradients.get(name), last_steps, earlier)
            )
        return steps

    def _expose(
        self, name: str, buffer: Buffer | None, steps: list[Step], shared: Collection[Buffer]
    ) -> Buffer:
        value = self.graph.values[name]
        if value.element_type != "float":
            raise ValueError(f"{name!r} must be float to be a result, got {value.element_type}")
        if buffer and not buffer.is_external and buffer not in shared:
            buffer.is_external = True
            return buffer
        result = self._make_buffer(value, is_external=True)
        if buffer:
            steps.append(Step("identity", [Operand(value, buffer)], Operand(value, result)))
        else:
            steps.append(Step("fill", (), Operand(value, result), (0.0,)))
        return result

    def _differentiate(self, node: Node, dy: Buffer) -> None:
        operator, values = get_operator(node.operator), self.graph.get_inputs(node)
        written = self._get_written_inputs(node)
        passed = [i for i in written if operator.passes_gradient(i, values, node.attributes)]
        if len(passed) < len(written):
            forward = self.forward_steps[node.output]
            names = [name for index, name in enumerate(operator.input_names) if index in written]
            reads = operator.get_backward_reads(names)
            read = [index for index, name in enumerate(operator.input_names) if name in reads]
            inputs = [
                self._make_operand(node, index, index in read, index in set(written) - set(passed))
                for index in range(len(values))
            ]
            reads_output = "output" in reads or (
                node.post_ops.activation != "identity" and forward.derivative is None
            )
            output = Operand(
                forward.output.value, forward.output.data if reads_output else None, dy
            )
            step = Step(node.operator, inputs, output, forward.arguments, node, is_backward=True)
            step.state, step.derivative = forward.state, forward.derivative
            step.has_relu_input = 0 in read and self._is_relu_output(node.inputs[0])
            self.steps.backward.append(step)
            for name, operand in zip(node.inputs, inputs, strict=True):
                self._add_gradient(name, operand.gradient, is_exclusive=True)
        for name in (*(node.inputs[index] for index in passed), node.post_ops.residual):
            self._add_gradient(name, dy)

    def _differentiate_slices(self, nodes: Sequence[Node]) -> None:
        """If the slices partition their common input, its gradient is one concatenation."""
        nodes = [node for node in nodes if node.output in self.gradients]
        nodes.sort(key=lambda node: node.attributes["start"])
        gradients = [self.gradients.pop(node.output) for node in nodes]
        if len(nodes) < 2 or not is_partition(self.graph.values[nodes[0].sources[0]], nodes):
            for node, dy in zip(nodes, gradients, strict=True):
                self._differentiate(node, dy)
            return
        name, values = nodes[0].sources[0], self.graph.values
        parts = [Operand(values[n.output], dy) for n, dy in zip(nodes, gradients, strict=True)]
        whole = Operand(values[name], self._make_buffer(values[name]))
        arguments = self.forward_steps[nodes[0].output].arguments[:1]
        self.steps.backward.append(Step("concatenate", parts, whole, arguments))
        self._add_gradient(name, whole.data, is_exclusive=True)

    def _scale_gradients(self, node: Node, dy: Buffer | None) -> None:
        forward = self.forward_steps[node.output]
        for name, operand in zip(node.inputs, forward.inputs, strict=True):
            gradient = operand.gradient
            if gradient and dy and operand.value:
                if operand.has_sparse_gradient:
                    raise ValueError(f"a {node.operator} node must be the output of its graph")
                inputs = Operand(operand.value, gradient), Operand(forward.output.value, dy)
                gradient = self._make_buffer(operand.value)
                output = Operand(operand.value, gradient)
                self.steps.backward.append(Step("scale_gradient", inputs, output))
            self._add_gradient(name, gradient, is_exclusive=True)

    def _add_gradient(
        self, name: str | None, gradient: Buffer | None, is_exclusive: bool = False
    ) -> None:
        """An exclusive `gradient` belongs to no other value, so the sum can replace it."""
        if name is None or gradient is None or name not in self.requires_gradient:
            return
        if previous := self.gradients.get(name):
            value = self.graph.values[name]
            inputs = Operand(value, gradient), Operand(value, previous)
            gradient = gradient if is_exclusive else self._make_buffer(value)
            arguments = get_operator("add").get_arguments([value, value], {})
            self.steps.backward.append(Step("add", inputs, Operand(value, gradient), arguments))
        self.gradients[name] = gradient

    def _get_differentiated_inputs(self, node: Node) -> list[int]:
        operator = get_operator(node.operator)
        names = operator.differentiable_inputs
        return [
            index
            for index, name in enumerate(node.inputs)
            if name in self.requires_gradient
            and (names is None or operator.input_names[index] in names)
        ]

    def _get_written_inputs(self, node: Node) -> list[int]:
        """The indices of the inputs whose gradient the kernel needs a buffer for."""
        operator, indices = get_operator(node.operator), self._get_differentiated_inputs(node)
        required = map(operator.input_names.index, operator.required_gradients if indices else ())
        return sorted({*indices, *required})

    def _saves_derivative(self, node: Node) -> bool:
        activation, _, drop_prob, residual = node.post_ops
        if activation == "identity":
            return drop_prob > 0 and node.operator != "identity"  # which draws the mask again
        # The caller may modify an output of the graph before backward runs.
        return node.output in self.graph.outputs or needs_saved_derivative(
            activation, drop_prob > 0, residual is not None
        )

    def _is_relu_output(self, name: str | None) -> bool:
        """If so, its gradient does not matter where it is 0."""
        step = self.forward_steps.get(name)
        if step is None or step.node is None:
            return False
        return step.node.post_ops.activation == "relu" and step.residual is None

    def _make_operand(self, node: Node, index: int, reads: bool, writes_gradient: bool) -> Operand:
        name = node.inputs[index]
        if name is None:
            return Operand(None)
        value = self.graph.values[name]
        gradient = self._make_buffer(value) if writes_gradient else None
        return Operand(
            value, self.data[name] if reads else None, gradient, name in self.sparse_names
        )

    def _make_buffer(self, value: Value, is_external: bool = False) -> Buffer:
        alignment = self.itemsize if value.element_type == "float" else 8
        return Buffer(get_tensor_size(value, self.itemsize), is_external, alignment)
