"""Detects a reentrant checkpoint whose recomputation would draw other dropout masks.

Dynamo runs no backend under a dispatch mode or past its recompilation limit, and dropout then draws
PyTorch's masks. If that happens in only one of a checkpoint's passes, its gradients are wrong.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch.utils.checkpoint import CheckpointError, CheckpointFunction

from fastnn.torch._runtime import hide_from_dynamo

_FORWARD_CODE = CheckpointFunction.forward.__code__
_BACKWARD_CODE = CheckpointFunction.backward.__code__
MISMATCH_MESSAGE = (
    "a checkpoint with use_reentrant=True drew {} dropout masks from fastnn in its forward pass "
    "and {} in its recomputation, so its gradients would be wrong. torch.compile does not run "
    "under a dispatch mode such as FlopCounterMode: keep both passes inside it, or both outside"
)


class _CheckedRecomputation:
    """Replaces the function that a checkpoint's backward pass calls."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.expected_count = self.seed_count = 0

    def __call__(self, *arguments: object) -> object:
        self.seed_count = 0
        outputs = self.function(*arguments)
        if self.seed_count != self.expected_count:
            raise CheckpointError(MISMATCH_MESSAGE.format(self.expected_count, self.seed_count))
        return outputs


@hide_from_dynamo
def record_seeds(count: int) -> None:
    """Adds `count` to each reentrant checkpoint on the call stack."""
    # The forward pass of an autograd function disables forward-mode differentiation.
    if _is_fwd_grad_enabled() and _current_graph_task_id() < 0:
        return
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_code is _FORWARD_CODE:
            _record_forward(frame.f_locals["ctx"], count)
        elif frame.f_code is _BACKWARD_CODE:
            variables = frame.f_locals
            if "detached_inputs" in variables and "outputs" not in variables:
                _record_recomputation(variables["ctx"], count)


def _record_forward(context: Any, count: int) -> None:
    if context.preserve_rng_state:
        if not isinstance(context.run_function, _CheckedRecomputation):
            context.run_function = _CheckedRecomputation(context.run_function)
        context.run_function.expected_count += count


def _record_recomputation(context: Any, count: int) -> None:
    if isinstance(context.run_function, _CheckedRecomputation):
        context.run_function.seed_count += count
    elif context.preserve_rng_state:
        raise CheckpointError(MISMATCH_MESSAGE.format(0, count))
