"""Forward and backward passes of a graph, as separate calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastnn._dispatch import kernels
from fastnn._graph.fusion import fuse_post_ops
from fastnn._graph.graph import Graph
from fastnn._graph.memory import find_saved_buffers
from fastnn._graph.program import describe_program
from fastnn._graph.steps import lower_to_steps
from fastnn._graph.values import Value
from fastnn._native.runtime import empty
from fastnn._types import FLOAT64, Array, DType


class Tape(NamedTuple):
    """What `ExecutionPlan.backward` needs from a forward call."""

    batch_size: int
    saved_arrays: list[Array | None]
    arena: Array
    seed: int | Sequence[int]


class ExecutionPlan:
    """A fused graph with its memory planned, for any batch size. Threads may share it.

    `gradients` names the inputs and parameters to differentiate by. The native programs take arrays
    or addresses, whose shapes they trust:

    - `forward_program`: the graph's inputs, parameters and outputs.
    - `backward_program`: `saved_names`, each output's gradient, and one buffer per gradient.

    With `unit_gradient`, each output's gradient is 1, and `forward_program` runs both passes. It
    then also takes a buffer for each of `gradients`.
    """

    def __init__(
        self,
        graph: Graph,
        dtype: DType,
        gradients: Sequence[str] = (),
        unit_gradient: bool = False,
    ) -> None:
        self.graph = graph = fuse_post_ops(graph)
        self.dtype, self.kernels = dtype, kernels[dtype]
        self.gradient_names = tuple(gradients)
        steps = lower_to_steps(graph, dtype.itemsize, gradients, unit_gradient)
        saved = find_saved_buffers(steps.forward, steps.backward)
        read = {buffer for step in steps.backward for buffer in step.buffers}
        self.saved_names = tuple(name for name, buffer in steps.sources.items() if buffer in read)
        externals = [*steps.sources.values(), *steps.outputs]
        externals += steps.gradients if unit_gradient else []
        self.forward_program = self.kernels.Program(
            describe_program(graph, steps.forward, externals, saved)
        )
        externals = [steps.sources[name] for name in self.saved_names]
        externals += (*steps.output_gradients, *steps.gradients)
        self.backward_program = self.kernels.Program(
            describe_program(graph, steps.backward, externals, saved)
        )

    def forward(
        self, arrays: Mapping[str, Array], seed: int | Sequence[int] = 0
    ) -> tuple[list[Array], Tape]:
        """`arrays` has each input and parameter, C-contiguous. Row weights may be absent."""
        values = self.graph.values
        batch_size = next(
            (len(arrays[n]) for n in self.graph.inputs if values[n].batched and n in arrays), 1
        )
        sources: dict[str, Array | None] = {}
        for name in (*self.graph.inputs, *self.graph.parameters):
            if name not in arrays and values[name].element_type == "float64":
                sources[name] = None
            else:
                sources[name] = check_array(
                    name, arrays[name], values[name], batch_size, self.dtype
                )
        outputs = [self._allocate(name, batch_size) for name in self.graph.outputs]
        arena = empty((self.forward_program.get_arena_size(batch_size) // 8,), FLOAT64)
        self.forward_program.run(batch_size, [*sources.values(), *outputs], arena, seed)
        return outputs, Tape(batch_size, [sources[name] for name in self.saved_names], arena, seed)

    def backward(self, tape: Tape, output_gradients: Sequence[Array]) -> dict[str, Array]:
        for name, gradient in zip(self.graph.outputs, output_gradients, strict=True):
            check_array(name, gradient, self.graph.values[name], tape.batch_size, self.dtype)
        gradients = {name: self._allocate(name, tape.batch_size) for name in self.gradient_names}
        buffers = [*tape.saved_arrays, *output_gradients, *gradients.values()]
        self.backward_program.run(tape.batch_size, buffers, tape.arena, tape.seed)
        return gradients

    def _allocate(self, name: str, batch_size: int) -> Array:
        return empty(self.graph.values[name].get_full_shape(batch_size), self.dtype)


def get_array_dtype(value: Value, dtype: DType) -> DType:
    """The dtype of `value`'s array in a plan of `dtype`."""
    if value.element_type in ("float", "csr"):
        return dtype
    return np.dtype("int64" if value.element_type == "index" else value.element_type)


def check_array(name: str, array: Array, value: Value, batch_size: int, dtype: DType) -> Array:
    """Returns `array`, if the executor can read it as `value`."""
    shape, dtype = value.get_full_shape(batch_size), get_array_dtype(value, dtype)
    is_readable = array.flags.c_contiguous and array.flags.aligned and value.element_type != "csr"
    if not (is_readable and array.shape == shape and array.dtype == dtype):
        raise ValueError(
            f"{name} must be a C-contiguous {dtype} array of shape {shape}, "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array
