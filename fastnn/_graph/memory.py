"""The memory planner: buffers whose lifetimes do not overlap share a slot."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from fastnn._graph.steps import Buffer, Step
from fastnn._graph.values import ByteCount
from fastnn._types import Array, DType, Shape

CACHE_LINE = 64


def allocate_aligned(shape: Shape, dtype: DType) -> Array:
    """An uninitialized array on a cache line. Not from the output pool, which would retain it."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % CACHE_LINE)


def copy_aligned(array: Array, dtype: DType) -> Array:
    copy = allocate_aligned(array.shape, dtype)
    copy[...] = array
    return copy


def find_saved_buffers(forward: Sequence[Step], backward: Sequence[Step]) -> list[Buffer]:
    """The internal buffers that forward writes and backward reads, in the order of first use."""
    read = {buffer for step in backward for buffer in step.buffers}
    written = dict.fromkeys(buffer for step in forward for buffer in step.buffers)
    return [buffer for buffer in written if buffer in read and not buffer.is_external]


def assign_slots(
    steps: Sequence[Step], excluded: Collection[Buffer | None]
) -> tuple[dict[Buffer, int], list[ByteCount]]:
    """Returns the slot index of each buffer that is not `excluded`, and each slot's size.

    A new buffer takes the slot that was freed last, which is the likeliest to be in cache.
    """
    last_uses = {buffer: index for index, step in enumerate(steps) for buffer in step.buffers}
    slot_indices: dict[Buffer, int] = {}
    slot_sizes: list[ByteCount] = []
    # A slot holds only buffers of one kind, or its size would be the sum of the two kinds'.
    free_slots: dict[bool, list[int]] = {False: [], True: []}
    for index, step in enumerate(steps):
        buffers = [buffer for buffer in dict.fromkeys(step.buffers) if buffer not in excluded]
        for buffer in buffers:
            if buffer not in slot_indices:
                candidates = free_slots[buffer.size.per_row > 0]
                if not candidates:
                    candidates.append(len(slot_sizes))
                    slot_sizes.append(ByteCount())
                slot = slot_indices[buffer] = candidates.pop()
                slot_sizes[slot] = ByteCount(*map(max, slot_sizes[slot], buffer.size))
        for buffer in buffers:
            if last_uses[buffer] == index:
                free_slots[buffer.size.per_row > 0].append(slot_indices[buffer])
    return slot_indices, slot_sizes
