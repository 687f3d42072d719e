"""Whole training steps of a graph that ends in a loss, in one native call for many batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from fastnn._dispatch import kernels
from fastnn._graph.execution import check_array
from fastnn._graph.fusion import count_uses, fuse_post_ops
from fastnn._graph.graph import Graph
from fastnn._graph.memory import CACHE_LINE, allocate_aligned
from fastnn._graph.operators import get_operator
from fastnn._graph.operators.base import get_tensor_size
from fastnn._graph.operators.losses import SCALAR
from fastnn._graph.program import ELEMENT_TYPES, ProgramDescription, describe_program
from fastnn._graph.replicas import NEVER, count_batch_norms, get_min_replicated_rows
from fastnn._graph.steps import Step, lower_to_steps
from fastnn._native.runtime import StepStatus
from fastnn._types import Array, DType

if TYPE_CHECKING:
    from fastnn._ops.hierarchical.tree import Tree

CsrArrays: TypeAlias = tuple[Array, Array, Array]  # values, int64 indices and int64 indptr
# An array with the int64 indices of its rows to visit (None: all, in order), or a CSR matrix.
RowSource: TypeAlias = "tuple[Array | None, Array | None] | CsrArrays"
# From (scores, targets, row weights or None) to the mean loss and its gradient.
LossFunction: TypeAlias = Callable[[Array, Array, "Array | None"], tuple[float, Array]]

# Models of one architecture share their Graph object. Lowering it takes as long as a small fit.
GRAPH_CACHE_SIZE = 16
COUNTER_NAMES = ("steps", "rows", "weight", "loss", "penalty")  # TrainingCounters, natively
# Each kernel hands its data on between cores. With less work than this per thread, a second core
# gained nothing, and took up to 2.4 times as long where the two share no cache.
STEP_CYCLES_PER_THREAD = 250_000
_STATUS_BY_CODE = {int(status): status for status in StepStatus}  # faster than calling the enum


class StepOptions(NamedTuple):
    """How the steps of one call are taken."""

    optimizer: tuple[float, ...] | None  # the native optimizer's settings; None only differentiates
    seed: int = 0  # of dropout, to which each step adds its own offset
    # The data set's mean row weight, which makes weights repeat counts. 0: each batch's own mean.
    mean_weight: float = 0.0
    clip_norm: float = math.inf  # of all gradients together
    average_decay: float = 0.0  # of the plan's `averages`
    factors: Array | None = None  # float64 (batches, 3): for the rate, the decay and dropout
    divides_penalty_by_weight: bool = False  # l1 and l2, by the batch's weight
    corrects_epsilon: bool = False  # Adam's eps applies before the bias correction
    averages_by_rows: bool = False  # the counters weight a batch by its rows, not by its weight
    measures_penalty: bool = False
    allows_replicas: bool = True  # they change the rounding, and gain nothing on one thread
    # For profiling without replicas: an int64 (events, 5) array that receives TraceEvents, and the
    # thread count that the kernels then divide their work for.
    trace_events: Array | None = None
    traced_thread_count: int = 1


class TrainedParameter(NamedTuple):
    value: Array
    gradient: Array
    first_moment: Array | None
    second_moment: Array | None
    average: Array | None
    row_count: int
    column_count: int
    learning_rate_factor: float
    decay_factor: float
    row_indices: Array | None  # of a sparse gradient's rows


class TrainingDescription(NamedTuple):
    inputs: list[tuple[int, bool, int]]  # element type, must be finite, bytes per row
    weight_input: int
    parameters: list[Array]
    dense_parameters: list[TrainedParameter]
    sparse_parameters: list[TrainedParameter]
    batch_size: int
    min_batch_size: int
    max_threads: float
    min_replicated_rows: int
    replicates_weighted_rows: bool
    gradient_stride: int  # from a dense gradient to the next replica's, in elements
    class_tree: object
    custom_loss: Callable[[Array, Array, Array | None, Array], float] | None
    loss_gradient: Array | None


class LoweredTraining(NamedTuple):
    """The part of a plan that depends neither on the arrays nor on the batch size."""

    graph: Graph  # fused
    dense_sizes: dict[str, int]
    sparse_rows: dict[str, int]
    steps: Sequence[Step]
    program: ProgramDescription


@lru_cache(GRAPH_CACHE_SIZE)
def _lower_training(graph: Graph, itemsize: int) -> LoweredTraining:
    graph = fuse_post_ops(graph)
    loss = graph.nodes[-1].output
    if graph.outputs != [loss] or graph.values[loss] != SCALAR:
        raise ValueError("a training graph's only output must be its last node's scalar loss")
    sparse_rows = _count_sparse_rows(graph)
    dense_sizes = {
        name: graph.values[name].size
        for name, spec in graph.parameters.items()
        if spec.trainable and name not in sparse_rows
    }
    steps = lower_to_steps(graph, itemsize, [*dense_sizes, *sparse_rows], True, sparse_rows)
    externals = [*steps.sources.values(), *steps.outputs, *steps.gradients]
    program = describe_program(graph, steps.forward, externals)
    return LoweredTraining(graph, dense_sizes, sparse_rows, steps.forward, program)


class TrainingPlan:
    """Trains `arrays` in place. One thread at a time may run it. `graph` must not change later.

    `first_moments`, `second_moments` and `averages` hold an array for every trainable parameter, or
    none. `weight_input` names the float64 input of row weights. A last batch of fewer than
    `min_batch_size` rows joins the one before. `gradients` has the last step's dense gradients.
    """

    def __init__(
        self,
        graph: Graph,
        dtype: DType,
        arrays: Mapping[str, Array],
        first_moments: Mapping[str, Array],
        second_moments: Mapping[str, Array],
        batch_size: int,
        min_batch_size: int = 1,
        weight_input: str | None = None,
        averages: Mapping[str, Array] | None = None,
        class_tree: Tree | None = None,
        loss_function: LossFunction | None = None,
    ) -> None:
        graph, dense_sizes, sparse_rows, self.steps, program = _lower_training(
            graph, dtype.itemsize
        )
        self.graph, self.dtype, self.kernels = graph, dtype, kernels[dtype]
        self.batch_size, self.min_batch_size = batch_size, min_batch_size
        capacity = batch_size + min_batch_size - 1
        self._state = first_moments, second_moments, averages or {}
        min_replicated_rows = NEVER
        if not sparse_rows:
            min_replicated_rows = get_min_replicated_rows(
                graph, dense_sizes.values(), dtype.itemsize, self.kernels.lane_count
            )
        line_size = CACHE_LINE // dtype.itemsize
        offsets = [0, *accumulate(size + -size % line_size for size in dense_sizes.values())]
        replica_count = self.kernels.get_replica_count(capacity, min_replicated_rows)
        gradients = allocate_aligned((replica_count * offsets[-1],), dtype)
        dense = {
            name: self._describe_parameter(name, arrays, gradients[offset : offset + size])
            for (name, size), offset in zip(dense_sizes.items(), offsets, strict=False)
        }
        sparse = {
            name: self._describe_parameter(name, arrays, None, capacity * rows)
            for name, rows in sparse_rows.items()
        }
        self.gradients = {name: parameter.gradient for name, parameter in dense.items()}
        # The multiply-adds of a forward pass on one row.
        self.row_work = sum(gradient.size for gradient in self.gradients.values()) + sum(
            4 * rows * sparse[name].column_count for name, rows in sparse_rows.items()
        )
        scores = graph.values[graph.nodes[-1].sources[0]]
        step_cycles = (1.5 * batch_size + 12) * self.row_work / self.kernels.lane_count
        description = TrainingDescription(
            inputs=[self._describe_input(name) for name in graph.inputs],
            weight_input=graph.inputs.index(weight_input) if weight_input in graph.inputs else -1,
            parameters=[
                check_array(n, arrays[n], graph.values[n], 0, dtype) for n in graph.parameters
            ],
            dense_parameters=list(dense.values()),
            sparse_parameters=list(sparse.values()),
            batch_size=batch_size,
            min_batch_size=min_batch_size,
            max_threads=step_cycles / STEP_CYCLES_PER_THREAD,
            min_replicated_rows=min_replicated_rows,
            replicates_weighted_rows=not count_batch_norms(graph),
            gradient_stride=offsets[-1],
            class_tree=class_tree and class_tree.get_native_arrays(),
            custom_loss=loss_function and partial(_call_loss_function, loss_function),
            loss_gradient=np.empty((capacity, scores.size), dtype) if loss_function else None,
        )
        self._runner = self.kernels.TrainingRunner(self.kernels.Program(program), description)

    def run(
        self,
        sources: Mapping[str, RowSource],
        row_count: int,
        counters: Array,
        options: StepOptions,
    ) -> StepStatus:
        """Trains on the first `row_count` rows of the sources, and adds to the float64 `counters`.

        The row weights may be absent. Targets and row indices must have been validated.
        """
        if options.factors is not None:
            batch_count = max(1, -((self.min_batch_size - 1 - row_count) // self.batch_size))
            factors = np.ascontiguousarray(options.factors, np.float64)
            if factors.shape[1:] != (3,) or len(factors) < batch_count:
                raise ValueError(f"factors must have shape ({batch_count}, 3), got {factors.shape}")
            options = options._replace(factors=factors)
        ordered = [sources.get(name, (None, None)) for name in self.graph.inputs]
        try:
            status = self._runner.run(ordered, row_count, counters, options)
        except FloatingPointError:  # from batch norm
            return StepStatus.DIVERGED
        return _STATUS_BY_CODE[status]

    def _describe_input(self, name: str) -> tuple[int, bool, int]:
        value, loss_node = self.graph.values[name], self.graph.nodes[-1]
        row_bytes = get_tensor_size(value, self.dtype.itemsize).per_row
        # NaN can mark a missing target.
        must_be_finite = name in self.graph.get_dependencies(loss_node.sources[:1])
        return (
            *(ELEMENT_TYPES[value.element_type], must_be_finite),
            0 if value.element_type == "csr" else row_bytes,
        )

    def _describe_parameter(
        self,
        name: str,
        arrays: Mapping[str, Array],
        gradient: Array | None,
        max_sparse_rows: int = 0,
    ) -> TrainedParameter:
        spec, value = self.graph.parameters[name], self.graph.values[name]
        first, second, average = (
            check_array(name, state[name], value, 0, self.dtype) if state else None
            for state in ((*self._state[:2], {}) if max_sparse_rows else self._state)
        )
        column_count, shape, row_indices = value.width, value.shape, None
        if max_sparse_rows:
            column_count = value.size // value.shape[0]
            shape = (min(max_sparse_rows, value.shape[0]), column_count)
            row_indices = np.empty(shape[0], np.int64)
        return TrainedParameter(
            value=arrays[name],
            gradient=allocate_aligned(shape, self.dtype)
            if gradient is None
            else gradient.reshape(shape),
            first_moment=first,
            second_moment=second,
            average=average,
            row_count=value.size // column_count,
            column_count=column_count,
            learning_rate_factor=spec.learning_rate_factor,
            decay_factor=spec.decay_factor,
            row_indices=row_indices,
        )


def _count_sparse_rows(graph: Graph) -> dict[str, int]:
    """The parameters that get sparse updates, with the rows of each that a batch row can access."""
    use_counts, counts = count_uses(graph), {}
    for node in graph.nodes:
        operator = get_operator(node.operator)
        for input_name in operator.sparse_gradients:
            name = node.inputs[operator.input_names.index(input_name)]
            spec = graph.parameters.get(name or "")
            if name and spec and spec.trainable and spec.sparse and use_counts[name] == 1:
                counts[name] = operator.get_max_sparse_rows(graph.get_inputs(node), node.attributes)
    return counts


def _call_loss_function(
    function: LossFunction, scores: Array, targets: Array, weights: Array | None, gradient: Array
) -> float:
    loss, gradient[...] = function(scores, targets, None if weights is None else weights[:, 0])
    return float(loss)
