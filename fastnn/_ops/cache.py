"""Validation of the cache that a forward call returns for its backward call."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.native import Cache

if TYPE_CHECKING:
    from fastnn._types import Array

__all__ = [
    "Cache",
    "State",
    "check_cache",
    "check_output_gradient",
    "make_cache_type_error",
    "select_cached_inputs",
]

State = TypeVar("State")


def select_cached_inputs(
    given: tuple[object, ...], converted: tuple[Array | None, ...]
) -> tuple[Array | None, ...]:
    """Prefer the caller's arrays to their copies, which would cost memory until backward."""
    return tuple(
        value if type(value) is np.ndarray else array
        for value, array in zip(given, converted, strict=True)
    )


def check_cache(cache: Cache[State] | None, name: str) -> Cache[State]:
    """Return `cache` if the function `name` made it and its arrays are unchanged."""
    if type(cache) is Cache and cache.is_valid_for(name):
        return cache
    if type(cache) is not Cache or cache.name != name:
        raise make_cache_type_error(cache, name)
    raise _make_stale_cache_error(name)


def check_output_gradient(cache: Cache[State], dy: Array) -> None:
    if cache.accepts_gradient(dy):
        return
    if dy.shape != cache.shape:
        raise make_shape_error(
            "dy", dy, cache.shape, "that of the output that goes with this cache"
        )
    raise _make_stale_cache_error(cache.name)


def make_cache_type_error(cache: object, name: str) -> TypeError:
    hint = " (need_grad=False returns no cache)" if cache is None else ""
    return TypeError(f"cache must be the one that {name} returned, got {cache!r:.80}{hint}")


def _make_stale_cache_error(name: str) -> ValueError:
    return ValueError(
        "cache holds an array that was reshaped or resized, or whose values were modified, after "
        f"{name} returned; run backward before its inputs or output are updated or passed as out="
    )
