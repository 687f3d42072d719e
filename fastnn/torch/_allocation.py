"""Allocates the tensors that the kernels write.

Faulting in fresh pages can take longer than the kernel that fills them, so large storages come from
fastnn's output pool. PyTorch allocates them, because it cannot resize memory that is not its own.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from operator import mul
from typing import TypeAlias

import torch
from torch import Tensor
from torch._C import _storage_Use_Count
from torch._C._dynamo.guards import (  # type: ignore[attr-defined]
    _empty_strided_cpu,
    _reinterpret_tensor,
)

from fastnn._native import runtime
from fastnn._native.runtime import acquire_block
from fastnn._types import Shape

Allocator: TypeAlias = Callable[[], Tensor]

MIN_POOLED_BYTES = 128 * 1024  # from this size on, glibc returns freed blocks to the system


class _Block:
    __slots__ = ("byte_count", "storage", "tensor")

    def __init__(self, byte_count: int, dtype: torch.dtype) -> None:
        self.byte_count = byte_count
        self.tensor: Tensor = _empty_strided_cpu((byte_count // dtype.itemsize,), (1,), dtype)
        self.storage = self.tensor.untyped_storage()

    def count_references(self) -> tuple[int, int]:
        """The Python references to the storage, and the tensors that use it."""
        return sys.getrefcount(self.storage), _storage_Use_Count(self.storage._cdata)


_IDLE_REFERENCE_COUNTS = _Block(1, torch.uint8).count_references()


class _BlockAllocator:
    """The pool's interface to the blocks of one dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def allocate(self, size: int) -> _Block:
        return _Block(size, self.dtype)

    def is_reusable(self, block: _Block) -> bool:
        """The last user may also have resized the storage, frozen its size or shared it."""
        return (
            block.count_references() == _IDLE_REFERENCE_COUNTS
            and block.storage.nbytes() == block.byte_count
            and block.storage.resizable()
            and not block.storage.is_shared()
        )

    def allocate_tensor(self, byte_count: int, shape: Shape, strides: Shape) -> Tensor:
        # The reference in `block` reserves it until the new tensor holds its storage.
        block = acquire_block(byte_count, self)
        tensor: Tensor = _reinterpret_tensor(block.tensor, shape, strides, 0)
        return tensor


_BLOCK_ALLOCATORS = {
    dtype: _BlockAllocator(dtype) for dtype in (torch.float32, torch.float64, torch.uint8)
}


def create_allocator(shape: Shape, dtype: torch.dtype) -> Allocator:
    """Returns a function that allocates one uninitialized contiguous CPU tensor per call."""
    strides = tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < MIN_POOLED_BYTES:
        return partial(_empty_strided_cpu, shape, strides, dtype)
    return partial(_BLOCK_ALLOCATORS[dtype].allocate_tensor, byte_count, shape, strides)


def release_memory() -> None:
    """Frees the idle buffers of fastnn's output pool, which holds tensors and NumPy arrays."""
    runtime.release_memory()
