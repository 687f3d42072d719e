"""Each workload, forward plus backward, in each library.

A module has one function per kernel. It takes NumPy inputs, converts them outside the timing, and
returns one or more variants of the workload; the fastest at each shape is the one that is timed.
A variant allocates and returns these:

    linear(x, w, b, dy)                          y, dx, dw, db
    batch_norm(x, gamma, beta, mean, var, dy)    y, dx, dgamma, dbeta, mean, var
    cross_entropy(scores, labels), hinge(...)    loss, grad
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from bench.cases import DROP_PROB, Array

KernelVariant = Callable[[], Sequence[Any]]

LIBRARIES = ("fastnn", "numpy", "torch", "jax")

# Peers that draw their own mask need only 16 random bits per element.
DROP_THRESHOLD = round(DROP_PROB * 2**16)


def create_variants(library: str, kernel: str, inputs: list[Array]) -> list[KernelVariant]:
    return getattr(import_module(f"bench.libraries.with_{library}"), kernel)(*inputs)


def get_reduction_axes(ndim: int) -> tuple[int, ...]:
    """Returns the axes that batch norm reduces over."""
    return (0, *range(2, ndim))


def expand_channels(values: Any, ndim: int) -> Any:
    """Shapes one value per channel to broadcast against the input."""
    return values if ndim == 2 else values.reshape(-1, *[1] * (ndim - 2))
