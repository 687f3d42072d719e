"""The autograd node of a region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _will_engine_execute_node
from torch._C._autograd import _get_current_graph_task_keep_graph

from fastnn.torch._dropout import replay_seeds
from fastnn.torch._runtime import get_saved_tensor_hooks, hide_from_dynamo

if TYPE_CHECKING:
    from fastnn.torch._specialization import BatchLayout, Specialization

Gradients: TypeAlias = tuple[Tensor | None, ...]
# The seeds, and then the output and the state that the forward program wrote.
ForwardCall: TypeAlias = "tuple[Specialization, BatchLayout, Sequence[int] | int, Tensor, Tensor]"

_get_version = attrgetter("_version")


class FastnnRegion(torch.autograd.Function):
    """Attaches the output of a finished forward program to the region's arguments.

    It saves only what the backward program reads, so the other arguments may be inference tensors,
    or be modified in place. It keeps plain references to those for a double backward.
    """

    @staticmethod
    def forward(ctx: Any, call: ForwardCall, *tensors: Tensor) -> Tensor:
        specialization, layout, seeds, output, state = call
        ctx.set_materialize_grads(False)
        saved, unsaved = specialization.get_saved(tensors), specialization.get_unsaved(tensors)
        if get_saved_tensor_hooks(False) is not None and specialization.can_save_all:
            # The hooks decide what stays in memory.
            ctx.save_for_backward(state, *saved, *unsaved)
            ctx.call = specialization, layout, seeds, None, None
        else:
            ctx.save_for_backward(state, *saved)
            versions = [*map(_get_version, specialization.get_versioned(tensors))]
            ctx.call = specialization, layout, seeds, unsaved, versions
        return output

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        specialization, layout, seeds, unsaved, versions = ctx.call
        if not _get_current_graph_task_keep_graph():
            ctx.call = None
        if unsaved is None:
            count = 1 + len(specialization.saved_indices)
            saved, unsaved = saved[:count], saved[count:]
        if is_grad_enabled():
            specialization.skip_next_calls()
        elif gradients := specialization.try_backward(ctx, layout, seeds, dy, saved):
            return gradients  # type: ignore[no-any-return]
        indices = (*specialization.saved_indices, *specialization.unsaved_indices)
        by_index = dict(zip(indices, (*saved[1:], *unsaved), strict=True))
        tensors = [by_index[index] for index in range(len(indices))]
        if versions and versions != [*map(_get_version, specialization.get_versioned(tensors))]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: higher derivatives need all inputs of a fused fastnn region"
            )
        return _differentiate_in_pytorch(specialization, seeds, tensors, dy)


# The engine calls this method, whose default only looks up `backward`.
FastnnRegion._backward_cls.apply = FastnnRegion.backward  # type: ignore[attr-defined]
# Without `Function.apply`'s wrapper for functorch, whose transforms the guards have ruled out.
apply_node: Callable[..., Tensor] = super(torch.autograd.Function, FastnnRegion).apply


def is_gradient_requested(node: Any) -> bool:
    """Does the current backward pass need the gradient that this autograd node receives?"""
    try:
        return bool(_will_engine_execute_node(node))
    except RuntimeError:  # it is the node of a leaf among the inputs of `torch.autograd.grad`
        return True


def _differentiate_in_pytorch(
    specialization: Specialization, seeds: Sequence[int] | int, tensors: list[Tensor], dy: Tensor
) -> Gradients:
    """For higher derivatives and batched gradients: repeats forward with the same dropout masks."""
    creates_graph = is_grad_enabled()
    with (
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        replay_seeds(() if isinstance(seeds, int) else seeds),
    ):
        for index in specialization.running_statistics:
            tensors[index] = tensors[index].clone()
        # One view per argument, or a tensor that is passed twice would get its gradient twice.
        for index in specialization.gradient_indices:
            tensors[index] = tensors[index].view_as(tensors[index])
        sources = [tensors[index] for index in specialization.gradient_indices]
        output = specialization.function(*tensors)
        gradients = torch.autograd.grad(output, sources, dy, create_graph=creates_graph)
    return specialization.arrange_gradients([*gradients, None])
