"""Dropout's seeds, and its masks for the calls that run PyTorch's operations.

Activation checkpointing repeats a forward pass, possibly under other hooks, modes or gradient
settings. So a dropout must draw the same mask whether or not it runs in a fused region.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fastnn._ops.dropout import dropout
from fastnn.torch._checkpointing import record_seeds
from fastnn.torch._runtime import (
    FLOAT_DTYPES,
    call_on_torch_threads,
    is_supported_tensor,
    is_tracing,
)

_replayed_seeds: ContextVar[Iterator[int] | None] = ContextVar("replayed_seeds", default=None)


def draw_seeds(count: int) -> list[int]:
    """From PyTorch's generator. Drawing them one by one gives the same seeds."""
    record_seeds(count)
    seeds: Tensor = _empty_strided_cpu((count,), (1,), torch.int64)
    return seeds.random_().tolist()


@contextmanager
def replay_seeds(seeds: Sequence[int]) -> Iterator[None]:
    """Lets `apply_dropout` take these seeds in order, and leave PyTorch's generator alone."""
    token = _replayed_seeds.set(iter(seeds))
    try:
        yield
    finally:
        _replayed_seeds.reset(token)


def apply_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`torch.nn.functional.dropout` with fastnn's mask, as a product that autograd records."""
    seeds = None if is_compiling() else _replayed_seeds.get()
    if (
        is_compiling()
        or not (training and isinstance(p, (float, int)) and 0 < p <= 1)
        or not (is_supported_tensor(input) and input.dtype in FLOAT_DTYPES)
        or (seeds is None and is_tracing())
    ):
        return functional.dropout(input, p, training, inplace)
    seed = draw_seeds(1)[0] if seeds is None else next(seeds)
    mask = np.empty(input.shape, FLOAT_DTYPES[input.dtype])
    mask.fill(1)
    call_on_torch_threads(partial(dropout, mask, drop_prob=float(p), seed=seed, out=mask))
    return input.mul_(torch.from_numpy(mask)) if inplace else input * torch.from_numpy(mask)


class DropoutMode(TorchFunctionMode):
    """Redirects `torch.nn.functional.dropout` to `apply_dropout`."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        function: Callable[..., object] = apply_dropout if func is functional.dropout else func
        return function(*args, **(kwargs or {}))
