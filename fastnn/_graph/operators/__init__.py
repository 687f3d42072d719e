"""The operators' schemas. Importing a module registers its operators."""

from fastnn._graph.operators import (
    batch_norm,
    elementwise,
    embedding,
    inference_linear,
    layer_norm,
    linear,
    linear_cross_entropy,
    losses,
    masked_softmax,
    matmul,
    periodic,
    permute,
    shapes,
    unary,
)
from fastnn._graph.operators.base import Operator, get_operator

__all__ = [
    "Operator",
    "batch_norm",
    "elementwise",
    "embedding",
    "get_operator",
    "inference_linear",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "losses",
    "masked_softmax",
    "matmul",
    "periodic",
    "permute",
    "shapes",
    "unary",
]
