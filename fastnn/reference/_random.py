"""Dropout's mask: a hash of the seed and each element's index in C order."""

from __future__ import annotations

import numpy as np

from fastnn._types import Array

SEGMENT_SIZE = 2**32  # elements that share a key


def split_mix(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def generate_keep_mask(drop_prob: float, seed: int, start: int, stop: int) -> Array:
    """Return whether dropout keeps each element with a flat index in [start, stop)."""
    parts = [np.empty(0, bool)]
    for segment in range(start // SEGMENT_SIZE, -(-stop // SEGMENT_SIZE)):
        key = split_mix(split_mix(seed) + segment) if segment else split_mix(seed)
        first, last = max(start, segment * SEGMENT_SIZE), min(stop, (segment + 1) * SEGMENT_SIZE)
        index = np.arange(last - first, dtype=np.uint32) + np.uint32(first % SEGMENT_SIZE)
        bits = index * np.uint32(0x9E3779B9) + np.uint32(key % SEGMENT_SIZE)
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15 ^ np.uint32(key // SEGMENT_SIZE)) * np.uint32(0x846CA68B)
        parts.append(bits.view(np.int32) >= np.float64(int(drop_prob * 2**32 + 0.5) - 2**31))
    return np.concatenate(parts)


def apply_dropout(x: Array, drop_prob: float, scale: float, seed: int) -> Array:
    if drop_prob == 0:
        return x * scale
    return np.where(generate_keep_mask(drop_prob, seed, 0, x.size).reshape(x.shape), x * scale, 0)
