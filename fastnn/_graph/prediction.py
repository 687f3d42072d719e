"""A graph prepared for prediction."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastnn import _dispatch
from fastnn._dispatch import kernels
from fastnn._graph.execution import check_array, get_array_dtype
from fastnn._graph.folding import set_evaluation_mode
from fastnn._graph.fusion import fuse_post_ops
from fastnn._graph.graph import Graph
from fastnn._graph.memory import copy_aligned
from fastnn._graph.operators import get_operator
from fastnn._graph.packing import select_linear_kernels
from fastnn._graph.program import ELEMENT_TYPES, ProgramDescription, describe_program
from fastnn._graph.steps import lower_to_steps
from fastnn._graph.training import GRAPH_CACHE_SIZE, CsrArrays
from fastnn._types import Array, DType, Shape

BLOCK_BYTES = 128 * 1024  # of a block's activations, which then stay in L2,
MIN_BLOCK_ROWS = 96  # unless so few rows would not amortize reading the weights
MAX_BLOCK_BYTES = 64 * 1024 * 1024
# A thread takes rows of its own from these counts on, if the weights fit its L2 and if they do not.
MIN_WORKER_ROWS = (4, 12)
L2_WEIGHT_BYTES = 512 * 1024
MAX_CALL_WORK = 8 * 10**9  # multiply-adds between chances for Ctrl-C,
MIN_CALL_ROWS = 256  # unless so few rows would not amortize reading the weights
MAX_CALL_OUTPUT_SIZE = 2**23  # elements
# These choose a summation order by the batch's shape, so their blocks must not follow the threads.
BATCH_DEPENDENT_OPERATORS = ("linear", "bf16_linear", "grouped_linear")


class NonFiniteError(FloatingPointError):
    """An input or an output of a prediction holds NaN or infinity."""


class PredictionDescription(NamedTuple):
    arguments: list[tuple[int, bool, int]]  # element type, batched and size; inputs, then outputs
    parameters: list[Array]
    input_shapes: list[Shape]
    output_shapes: list[tuple[bool, Shape]]
    dtype: DType
    max_block_rows: int
    min_worker_rows: int
    max_call_rows: int
    is_batch_invariant: bool
    row_work: int
    checks_finite: bool


class LoweredPrediction(NamedTuple):
    graph: Graph  # fused, with prediction's linear kernels
    row_work: int
    program: ProgramDescription


class Predictor:
    """A graph in evaluation mode, fused and planned. Threads may share it.

    It reads `arrays` at each call, if they are C-contiguous and of `dtype`. With `packs_weights` it
    keeps a faster copy instead, whose results are bitwise identical. `graph` must not change later.

    `try_predict(x)` is `predict(x)[0]` without Python overhead. It returns None unless the graph
    has one input and one output, `x` is a plain array of the input's exact shape, all values are
    finite, and `x` has at most `max_call_rows` rows, which bounds a call's time and memory.
    """

    def __init__(
        self,
        graph: Graph,
        arrays: Mapping[str, Array],
        dtype: DType,
        checks_finite: bool = True,
        packs_weights: bool = False,
    ) -> None:
        self.dtype, self.kernels = dtype, kernels[dtype]
        arrays = {name: self._convert_array(graph, name, arrays[name]) for name in graph.parameters}
        if packs_weights:
            (graph, row_work, program), packed = _lower_prediction(graph, dtype, arrays)
            kept_names = graph.parameters.keys() - packed.keys()
            arrays = {n: copy_aligned(arrays[n], arrays[n].dtype) for n in kept_names} | packed
        else:
            graph, row_work, program = _lower_unpacked(graph, dtype, _dispatch.active)
        self.graph, self.row_work = graph, row_work
        row_bytes = 1 + sum(size.per_row for size in program.slots)
        block_rows = min(
            max(BLOCK_BYTES // row_bytes, MIN_BLOCK_ROWS), MAX_BLOCK_BYTES // row_bytes
        )
        inputs, outputs = (
            [graph.values[n] for n in names] for names in (graph.inputs, graph.outputs)
        )
        is_row_wise = all(value.batched for value in outputs) and all(
            get_operator(node.operator).is_row_wise(node.attributes) for node in graph.nodes
        )
        output_size = sum(value.size for value in outputs)
        call_rows = max(MAX_CALL_WORK // row_work, MIN_CALL_ROWS)
        self.max_call_rows = max(1, min(call_rows, MAX_CALL_OUTPUT_SIZE // output_size))
        description = PredictionDescription(
            arguments=[
                (ELEMENT_TYPES[v.element_type], v.batched, v.size) for v in inputs + outputs
            ],
            parameters=[arrays[name] for name in graph.parameters],
            input_shapes=[value.shape for value in inputs],
            output_shapes=[(value.batched, value.shape) for value in outputs],
            dtype=dtype,
            max_block_rows=max(1, block_rows) if is_row_wise else sys.maxsize // 4,
            min_worker_rows=MIN_WORKER_ROWS[row_work * dtype.itemsize > L2_WEIGHT_BYTES],
            max_call_rows=self.max_call_rows,
            is_batch_invariant=is_row_wise
            and not any(node.operator in BATCH_DEPENDENT_OPERATORS for node in graph.nodes),
            row_work=min(row_work, sys.maxsize),
            checks_finite=checks_finite,
        )
        self._runner = self.kernels.PredictionRunner(self.kernels.Program(program), description)
        self.try_predict = self._runner.try_predict

    def _convert_array(self, graph: Graph, name: str, array: Array) -> Array:
        value = graph.values[name]
        array = np.require(array, get_array_dtype(value, self.dtype), ["C", "A"])
        return check_array(name, array, value, 0, self.dtype)

    def predict(self, *inputs: Array | CsrArrays) -> list[Array]:
        """Takes C-contiguous arrays of the plan's dtype, or a validated CSR matrix's arrays."""
        outputs = self._runner.predict(inputs)
        if outputs is None:
            raise NonFiniteError("an input or an output holds NaN or infinity")
        return outputs


def _lower_prediction(
    graph: Graph, dtype: DType, arrays_to_pack: Mapping[str, Array]
) -> tuple[LoweredPrediction, dict[str, Array]]:
    """Also return the packed arrays."""
    graph = fuse_post_ops(set_evaluation_mode(graph))
    row_work = _estimate_row_work(graph)
    graph, packed = select_linear_kernels(graph, arrays_to_pack, dtype)
    steps = lower_to_steps(graph, dtype.itemsize)
    program = describe_program(graph, steps.forward, [*steps.sources.values(), *steps.outputs])
    return LoweredPrediction(graph, row_work, program), packed


@lru_cache(GRAPH_CACHE_SIZE)
def _lower_unpacked(graph: Graph, dtype: DType, isa: str) -> LoweredPrediction:
    """`isa` is only a cache key: the instruction set decides whether bf16 layers stay."""
    return _lower_prediction(graph, dtype, {})[0]


def _estimate_row_work(graph: Graph) -> int:
    """An element of an output counts as 16 multiply-adds, plus those of its product."""
    work = 1
    for node in graph.nodes:
        depth = graph.values[node.sources[0]].width if node.operator.endswith("linear") else 0
        work += graph.values[node.output].size * (16 + depth)
    return work
