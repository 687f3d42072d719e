"""A region's execution plan for one kind of arguments."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import call, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch._C._autograd import _get_current_graph_task_keep_graph
from torch.autograd.graph import Node

from fastnn import _dispatch
from fastnn._graph import ExecutionPlan, Graph
from fastnn._graph.fusion import count_uses
from fastnn._native.runtime import call_with_external_threads
from fastnn._types import DType, Shape
from fastnn.torch._allocation import Allocator, create_allocator
from fastnn.torch._autograd import Gradients, apply_node, is_gradient_requested
from fastnn.torch._costs import compute_min_batch_size, estimate_saving
from fastnn.torch._dropout import draw_seeds, replay_seeds
from fastnn.torch._runtime import (
    FLOAT_DTYPES,
    create_guards,
    get_address,
    get_saved_tensor_hooks,
    is_dispatch_intercepted,
    is_supported_tensor,
)
from fastnn.torch._tracer import Tracer

MAX_LAYOUT_COUNT = 64
# After a double backward or a rejected input, this many calls go straight to PyTorch.
SKIPPED_CALL_COUNT = 256
MIN_OMITTED_WORK = 2**20  # multiply-adds; fewer do not repay asking which gradients are requested
# The executor rejects an address, a label, an index or a batch's statistics.
REJECTIONS = (ValueError, IndexError, FloatingPointError)
# PyTorch's other operators give their output the stride order of their input.
CONTIGUOUS_OUTPUT_OPERATORS = frozenset(
    {"embedding", "grouped_linear", "layer_norm", "linear", "loss", "matmul"}
)


class BatchLayout(NamedTuple):
    """What depends on the batch's shape."""

    batch_size: int
    shapes: list[Shape]  # of all arguments
    allocate_output: Allocator
    allocate_arena: Allocator | None
    gradient_allocators: list[Allocator]


@lru_cache(maxsize=256)
def _create_plan(
    description: str, dtype: DType, gradients: tuple[str, ...], unit_gradient: bool, isa: str
) -> ExecutionPlan:
    """Equal regions share a plan, as do Dynamo's graphs for a fixed and a variable batch size."""
    return ExecutionPlan(Graph.from_json(json.loads(description)), dtype, gradients, unit_gradient)


def _create_getter(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, but the result is a sequence for any number of indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Specialization:
    """Runs `function` for the arguments that pass `guards`. It holds no tensors.

    All indices are positions among the function's arguments.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        tracer: Tracer,
        tensors: Sequence[Tensor],
        is_adaptive: bool,
    ) -> None:
        graph, dtype = tracer.graph, tracer.dtype
        assert dtype is not None
        indices = {name: index for index, name in tracer.source_names.items()}
        self.function, self.dtype, self.is_adaptive = function, dtype, is_adaptive
        self.output, self.stream_count = graph.values[graph.outputs[0]], graph.stream_count
        self.shapes: list[Shape] = [tuple(tensor.shape) for tensor in tensors]
        self.dtypes = [tensor.dtype for tensor in tensors]
        self.batch_rank = tracer.batch_rank if graph.inputs else 0
        self.batched_indices = [indices[name] for name in graph.inputs]
        self.first_index, *self.other_batched_indices = self.batched_indices or [0]
        self.dynamic_ranks = [
            self.batch_rank * (i in self.batched_indices) for i in range(len(tensors))
        ]
        self.guards = create_guards(tensors, self.dynamic_ranks)
        self.running_statistics = tracer.running_statistics
        self.needs_contiguous_input = CONTIGUOUS_OUTPUT_OPERATORS.isdisjoint(
            node.operator for node in graph.nodes
        )
        self.strided_indices = [
            index
            for index in indices.values()
            if self.dynamic_ranks[index] or not tensors[index].is_contiguous()
        ]

        needed = graph.get_dependencies(graph.outputs) & tracer.gradient_names
        gradient_names = tuple(name for name in indices if name in needed)
        self.gradient_indices = [indices[name] for name in gradient_names]
        self.is_training = bool(gradient_names)
        # A lone loss computes its gradient with its value, so backward only has to return it.
        self.is_loss = self.is_training and [node.operator for node in graph.nodes] == ["loss"]
        self.is_loss &= not self.output.batched
        plan = _create_plan(
            *(json.dumps(graph.to_json()), FLOAT_DTYPES[dtype], gradient_names, self.is_loss),
            _dispatch.active,
        )
        self.get_arena_size = plan.forward_program.get_arena_size
        self.run_forward = plan.forward_program.run
        self.run_backward = plan.backward_program.run
        sources = (*plan.graph.inputs, *plan.graph.parameters)
        self.get_sources = _create_getter([indices[name] for name in sources])
        self._prepare_backward([indices[name] for name in plan.saved_names], tensors)

        self._find_optional_gradients(plan, gradient_names)
        saving = estimate_saving(graph, self.is_training)
        self.min_batch_size = compute_min_batch_size(saving, self.is_training) if is_adaptive else 1
        self.layouts: dict[Shape, BatchLayout] = {}
        self.skipped_call_count = 0

    def _find_optional_gradients(self, plan: ExecutionPlan, gradient_names: Sequence[str]) -> None:
        """The linear kernel omits a weight's gradient that has no buffer.

        That serves a backward pass that only asks for an input's gradient, as saliency maps do.
        """
        graph, use_counts = plan.graph, count_uses(plan.graph)
        self.optional_positions: list[int] = []  # among the gradients
        row_work = 0
        for node in graph.nodes if set(graph.inputs) & set(gradient_names) else ():
            name = node.sources[1] if node.operator == "linear" else ""
            if name in gradient_names and use_counts[name] == 1:
                self.optional_positions.append(gradient_names.index(name))
                row_work += graph.values[node.sources[0]].size * graph.values[node.output].width
        self.min_omitting_batch_size = MIN_OMITTED_WORK / row_work if row_work else math.inf

    def _prepare_backward(self, saved_indices: list[int], tensors: Sequence[Tensor]) -> None:
        # Backward reads the saved arguments. Only a double backward needs the unsaved ones.
        self.saved_indices = saved_indices
        self.unsaved_indices = [i for i in range(len(tensors)) if i not in saved_indices]
        self.versioned_indices = [
            index
            for index in self.unsaved_indices
            if not tensors[index].is_inference() and index not in self.running_statistics
        ]
        self.get_saved = _create_getter(saved_indices)
        self.get_unsaved = _create_getter(self.unsaved_indices)
        self.get_versioned = _create_getter(self.versioned_indices)
        self.can_save_all = not any(tensor.is_inference() for tensor in tensors)
        self.saved_batched_positions = [
            (position, index)
            for position, index in enumerate(saved_indices)
            if self.dynamic_ranks[index]
        ]
        self.check_backward_tensors: Callable[..., bool] | None = None
        # From the gradients with a None appended, to one entry per argument of the autograd node.
        positions = {index: position for position, index in enumerate(self.gradient_indices)}
        self.arrange_gradients: Callable[[Sequence[Tensor | None]], Gradients] = itemgetter(
            *(positions.get(i, -1) for i in range(-1, len(tensors)))
        )

    def find_layout(self, tensors: Sequence[Tensor]) -> BatchLayout | None:
        """Returns None if the batched arguments differ in their batch's shape."""
        shape = tensors[self.first_index].shape
        layout = self.layouts.get(shape) or self._create_layout(shape)
        for index in self.other_batched_indices:
            if tensors[index].shape != layout.shapes[index]:
                return None
        return layout

    def _create_layout(self, first_shape: Shape) -> BatchLayout:
        batch_shape = tuple(first_shape[: self.batch_rank])
        batch_size = math.prod(batch_shape)
        shapes = [
            batch_shape[:rank] + shape[rank:]
            for shape, rank in zip(self.shapes, self.dynamic_ranks, strict=True)
        ]
        output_shape = (batch_shape if self.output.batched else ()) + self.output.shape
        has_arena = self.is_training and not self.is_loss
        layout = BatchLayout(
            batch_size,
            shapes,
            create_allocator(output_shape, self.dtype),
            create_allocator((max(1, self.get_arena_size(batch_size)),), torch.uint8)
            if has_arena
            else None,
            [create_allocator(shapes[index], self.dtype) for index in self.gradient_indices],
        )
        if len(self.layouts) >= MAX_LAYOUT_COUNT:
            self.layouts.clear()
        self.layouts[first_shape] = layout
        return layout

    def try_run(self, layout: BatchLayout, tensors: Sequence[Tensor]) -> Tensor | None:
        """Returns None, with no argument modified, if PyTorch is to run the function."""
        # Checkpointing needs a forward pass and its recomputation to take the same path.
        if self.skipped_call_count > 0 and get_saved_tensor_hooks(False) is None:
            self.skipped_call_count -= 1
            return None
        sources = tensors
        for index in self.strided_indices:
            if not tensors[index].is_contiguous():
                if self.needs_contiguous_input:
                    return None
                sources = [
                    *sources[:index],
                    tensors[index].detach().contiguous(),
                    *sources[index + 1 :],
                ]
        seeds = draw_seeds(self.stream_count) if self.stream_count else 0
        batch_size, _, allocate_output, allocate_arena, gradient_allocators = layout
        output = allocate_output()
        buffers = [*map(get_address, self.get_sources(sources)), output.data_ptr()]
        state = arena_address = None
        if allocate_arena:
            state = allocate_arena()
            arena_address = state.data_ptr()
        elif self.is_loss:
            state = gradient_allocators[0]()
            buffers.append(state.data_ptr())
        try:
            call_with_external_threads(
                get_num_threads(), self.run_forward, batch_size, buffers, arena_address, seeds
            )
        except REJECTIONS:
            self.skip_next_calls()
            with replay_seeds(() if isinstance(seeds, int) else seeds):
                return self.function(*tensors)
        if state is None:
            return output
        return apply_node((self, layout, seeds, output, state), *tensors)

    def skip_next_calls(self) -> None:
        self.skipped_call_count = SKIPPED_CALL_COUNT if self.is_adaptive else 0

    def try_backward(
        self,
        node: Node,
        layout: BatchLayout,
        seeds: Sequence[int] | int,
        dy: Tensor,
        saved: Sequence[Tensor],
    ) -> Gradients | None:
        """`saved` is the arena, and then the saved arguments."""
        check = self.check_backward_tensors
        if not (check and check(dy, *saved)):
            if not self._validate_backward_tensors(layout, dy, saved):
                return None
            if not all(tensor.is_contiguous() for tensor in saved):
                saved = [tensor.contiguous() for tensor in saved]
        dy = dy.contiguous()
        if self.is_loss:
            return self.arrange_gradients([_scale_gradient(saved[0], dy.item()), None])
        arena, *arguments = saved
        for position, index in self.saved_batched_positions:
            if arguments[position].shape != layout.shapes[index]:
                return None
            arguments[position] = arguments[position].contiguous()
        gradients: list[Any] = [*map(call, layout.gradient_allocators)]
        batch_size = layout.batch_size
        buffers: list[int | None] = [*map(get_address, (*arguments, dy, *gradients))]
        if batch_size >= self.min_omitting_batch_size:
            next_nodes = node.next_functions
            for position in self.optional_positions:
                if is_gradient_requested(next_nodes[self.gradient_indices[position]][0]):
                    break
                gradients[position] = buffers[position - len(gradients)] = None
        try:
            call_with_external_threads(
                get_num_threads(), self.run_backward, batch_size, buffers, arena.data_ptr(), seeds
            )
        except REJECTIONS:
            return None
        gradients.append(None)
        return self.arrange_gradients(gradients)

    def _validate_backward_tensors(
        self, layout: BatchLayout, dy: Tensor, saved: Sequence[Tensor]
    ) -> bool:
        """Saved-tensor hooks, and assignments to `.data`, can have changed the saved tensors."""
        if not all(map(is_supported_tensor, (dy, *saved))) or is_dispatch_intercepted():
            return False
        for tensor, index in zip(saved[1:], self.saved_indices, strict=True):
            if tensor.shape != layout.shapes[index] or tensor.dtype is not self.dtypes[index]:
                return False
        if dy.dtype is not self.dtype or saved[0].dtype is not (
            self.dtype if self.is_loss else torch.uint8
        ):
            return False
        ranks = [dy.ndim, saved[0].ndim, *self.get_saved(self.dynamic_ranks)]
        # Each call tests the strides of the batched arguments.
        if saved[0].is_contiguous() and all(
            rank or tensor.is_contiguous() for tensor, rank in zip(saved, ranks[1:], strict=True)
        ):
            self.check_backward_tensors = create_guards((dy, *saved), ranks).check
        return True


def _scale_gradient(gradient: Tensor, factor: float) -> Tensor:
    """An ignored row's gradient stays 0, even if `factor` is not finite."""
    if not math.isfinite(factor):
        return torch.where(gradient == 0, 0, gradient * factor)
    if _get_current_graph_task_keep_graph():
        return gradient * factor  # a later backward pass reads `gradient` again
    return gradient if factor == 1 else gradient.mul_(factor)
