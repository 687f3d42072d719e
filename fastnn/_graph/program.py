"""Translates steps on buffers into the tables that the native executor takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fastnn._graph.graph import Graph
from fastnn._graph.memory import assign_slots
from fastnn._graph.operators import get_operator
from fastnn._graph.steps import Buffer, Operand, Step
from fastnn._graph.values import NO_POST_OPS, ByteCount
from fastnn._native.runtime import ElementType
from fastnn._ops.activation_table import get_activation

MAX_BYTE_COUNT = 2**56  # of a program's buffers, so that no size overflows
ELEMENT_TYPES = {
    "float": ElementType.ELEMENT_FLOAT,
    "float64": ElementType.ELEMENT_FLOAT64,
    "index": ElementType.ELEMENT_INDEX,
    "csr": ElementType.ELEMENT_CSR,
}

# The fields of StepOperand, in src/ops/nodes/step.pxd.
OperandFields = tuple[int, int, int, int, int, bool, bool]


class StepDescription(NamedTuple):
    kernel: str
    is_backward: bool
    inputs: list[OperandFields]
    output: OperandFields
    auxiliary_buffers: list[int]  # the state, the derivative and the residual
    activation: int
    activation_parameter: float
    drop_prob: float
    stream_id: int
    has_relu_input: bool
    arguments: Sequence[float]


class ProgramDescription(NamedTuple):
    steps: list[StepDescription]
    alignments: bytes  # of each external buffer
    slots: list[ByteCount]  # the saved ones, then the temporary ones
    saved_count: int
    modified_buffers: list[tuple[int, int]]  # index and byte count; restored after a failure
    stream_count: int
    max_batch_size: int
    make_error: Callable[[int, int], Exception]


def describe_program(
    graph: Graph, steps: Sequence[Step], externals: Sequence[Buffer], saved: Sequence[Buffer] = ()
) -> ProgramDescription:
    """`saved` lie in the caller's arena, in this order. All other buffers share temporary slots."""
    indices: dict[Buffer | None, int] = {
        buffer: index for index, buffer in enumerate([None, *externals, *saved])
    }
    slot_indices, slot_sizes = assign_slots(steps, indices)
    first_slot = 1 + len(externals) + len(saved)
    indices |= {buffer: first_slot + slot for buffer, slot in slot_indices.items()}
    slots = [*(buffer.size for buffer in saved), *slot_sizes]
    if sum(size.fixed for size in slots) > MAX_BYTE_COUNT:
        raise MemoryError("the graph's buffers exceed 2**56 bytes")

    def describe_operand(operand: Operand) -> OperandFields:
        if (value := operand.value) is None:
            return 0, 0, 0, 0, 0, False, False
        return (
            *(indices[operand.data], indices[operand.gradient], value.size, value.width),
            *(ELEMENT_TYPES[value.element_type], value.batched, operand.has_sparse_gradient),
        )

    descriptions = []
    for step in steps:
        post_ops = step.node.post_ops if step.node else NO_POST_OPS
        descriptions.append(
            StepDescription(
                kernel=step.kernel,
                is_backward=step.is_backward,
                inputs=list(map(describe_operand, step.inputs)),
                output=describe_operand(step.output),
                auxiliary_buffers=[
                    indices[b] for b in (step.state, step.derivative, step.residual)
                ],
                activation=get_activation(post_ops.activation).code,
                activation_parameter=post_ops.activation_parameter,
                drop_prob=post_ops.drop_prob,
                stream_id=step.node.stream_id if step.node else 0,
                has_relu_input=step.has_relu_input,
                arguments=step.arguments,
            )
        )
    return ProgramDescription(
        steps=descriptions,
        alignments=bytes(buffer.alignment for buffer in externals),
        slots=slots,
        saved_count=len(saved),
        modified_buffers=[(indices[b], b.size.fixed) for b in _find_modified_buffers(steps)],
        stream_count=graph.stream_count,
        max_batch_size=MAX_BYTE_COUNT // (1 + sum(size.per_row for size in slots)),
        make_error=partial(_make_error, graph, steps),
    )


def _find_modified_buffers(steps: Sequence[Step]) -> set[Buffer]:
    buffers = set()
    for step in steps:
        if step.node and not step.is_backward:
            operator = get_operator(step.node.operator)
            for name in operator.get_modified_inputs(step.node.attributes):
                if buffer := step.inputs[operator.input_names.index(name)].data:
                    buffers.add(buffer)
    return buffers


def _make_error(graph: Graph, steps: Sequence[Step], step_index: int, detail: int) -> Exception:
    node = steps[step_index].node
    assert node is not None  # the planner's own steps cannot fail
    operator = get_operator(node.operator)
    return operator.describe_failure(graph.get_inputs(node), node.attributes, detail)
