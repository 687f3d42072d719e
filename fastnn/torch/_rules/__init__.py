"""The lowering rules, from PyTorch's functions to graph nodes. Importing a module registers them.

A rule has the signature of its function, after the tracer, and without `inplace`. It only maps
arguments and conventions: the graph's operator schemas validate the shapes.
"""

from fastnn.torch._rules import (
    attention,
    elementwise,
    layers,
    losses,
    products,
    shapes,
    transpositions,
    unary,
)

__all__ = [
    "attention",
    "elementwise",
    "layers",
    "losses",
    "products",
    "shapes",
    "transpositions",
    "unary",
]
