"""A Python function of tensors that runs as one execution plan, wherever the kernels support it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled

from fastnn.torch._runtime import (
    create_guards,
    hide_from_dynamo,
    is_dispatch_intercepted,
    is_supported_tensor,
)
from fastnn.torch._specialization import Specialization
from fastnn.torch._tracer import Tracer, UnsupportedOperation

MAX_KEY_COUNT = 64
MAX_SPECIALIZATION_COUNT = 16  # per key
# Lowering takes about a millisecond. If shapes or options keep changing, most calls skip it.
UNLIMITED_MISS_COUNT = 32
MISSES_PER_LOWERING = 512

_Entry = tuple[Callable[..., bool], Specialization | None]  # None if the lowering failed


class Region:
    """Lowers `function(options, *tensors)`, which returns one tensor, for each kind of arguments.

    A region has one output because autograd treats a node as a unit: with several, a backward pass
    from one output would free what the others need, and give zero gradients for undefined ones.

    An adaptive region leaves to PyTorch the calls that PyTorch would run faster.
    """

    __slots__ = ("_entries", "_function", "_is_adaptive", "_miss_count", "declined_sizes")

    def __init__(self, function: Callable[..., Tensor], is_adaptive: bool = True) -> None:
        self._function, self._is_adaptive = function, is_adaptive
        self._entries: dict[tuple[Hashable, bool], list[_Entry]] = {}
        self._miss_count = 0
        # By gradient mode: the element count of a first argument that was too small to repay the
        # region. A caller can skip `call` up to that size.
        self.declined_sizes = [0, 0]

    @hide_from_dynamo
    def call(self, options: Hashable, tensors: Sequence[Tensor]) -> Tensor:
        """The caller rules out function modes and forward-mode differentiation."""
        for check, specialization in self._entries.get((options, is_grad_enabled()), ()):
            if check(*tensors) and (
                specialization is None or (layout := specialization.find_layout(tensors))
            ):
                break
        else:
            specialization = self._specialize(options, tensors)
            layout = specialization.find_layout(tensors) if specialization else None
        if specialization and layout:
            if layout.batch_size < specialization.min_batch_size:
                self.declined_sizes[is_grad_enabled()] = tensors[0].numel()
            elif (output := specialization.try_run(layout, tensors)) is not None:
                return output
        return self._function(options, *tensors)

    def _specialize(self, options: Hashable, tensors: Sequence[Tensor]) -> Specialization | None:
        if not all(map(is_supported_tensor, tensors)) or is_dispatch_intercepted():
            return None
        if any(tensor.numel() == 0 for tensor in tensors):
            return None
        self._miss_count += 1
        is_limited = self._is_adaptive and self._miss_count > UNLIMITED_MISS_COUNT
        if is_limited and self._miss_count % MISSES_PER_LOWERING:
            return None
        function = partial(self._function, options)
        tracer = _try_trace(function, tensors, True) or _try_trace(function, tensors, False)
        specialization = (
            Specialization(function, tracer, tensors, self._is_adaptive) if tracer else None
        )
        guards = specialization.guards if specialization else create_guards(tensors)
        key = (options, is_grad_enabled())
        entries = {} if len(self._entries) >= MAX_KEY_COUNT else self._entries
        previous = entries.get(key, [])[: MAX_SPECIALIZATION_COUNT - 1]
        self._entries = {**entries, key: [(guards.check, specialization), *previous]}
        return specialization


def _try_trace(
    function: Callable[..., Any], tensors: Sequence[Tensor], merges_axes: bool
) -> Tracer | None:
    """Returns None if a region cannot replace the call. PyTorch then reports invalid arguments."""
    tracer, is_training = Tracer(merges_axes), is_grad_enabled()
    symbols = [
        tracer.create_symbol(tensor.shape, tensor.dtype, is_training and tensor.requires_grad)
        for tensor in tensors
    ]
    try:
        result = function(*symbols)
        tracer.set_output(result)
    except UnsupportedOperation:
        return None
    if tracer.modifies_source or tracer.constants or result.operand.storage.is_external:
        return None
    return tracer if all(tensors[i].is_contiguous() for i in tracer.running_statistics) else None
