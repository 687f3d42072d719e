"""Post-ops, `y = dropout(activation(z)) + residual`, and their derivative."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.activation_table import ActivationInfo
from fastnn._ops.post_ops import PostOpsArguments, PostOpsTable
from fastnn.reference._activation_formulas import FORMULAS
from fastnn.reference._common import multiply_nonzero
from fastnn.reference._random import apply_dropout

if TYPE_CHECKING:
    from fastnn._ops.cache import Cache, State
    from fastnn._types import Array

REFERENCE_POST_OPS = PostOpsTable(
    {name: ActivationInfo(index, row[1]) for index, (name, row) in enumerate(FORMULAS.items())}
)
resolve_post_ops = REFERENCE_POST_OPS.resolve_options


def apply_post_ops(activation: str, arguments: PostOpsArguments, z: Array) -> Array:
    """Return y, and fill the derivative array of `arguments` if it has one."""
    _, parameter, drop_prob, scale, seed, residual, saved_derivative = arguments
    if activation == "identity" and scale == 1 and not drop_prob and residual is None:
        return z
    value, derivative = FORMULAS[activation][0](z.astype(float), parameter)
    if saved_derivative is not None:
        saved_derivative[...] = apply_dropout(derivative, drop_prob, scale, seed)
    y = apply_dropout(value, drop_prob, scale, seed)
    return y if residual is None else y + residual


def apply_derivative(cache: Cache[State], dy: Array, source: Array | None) -> Array:
    """Return the gradient with respect to z. `source` is the cache's."""
    if source is None:
        return dy
    source = source.astype(dy.dtype, copy=False)
    if cache.gradient_kind == "saved":
        return multiply_nonzero(source, dy)
    if cache.gradient_kind == "leaky_relu":
        return np.where(source <= 0, dy * cache.scale, dy)
    if cache.gradient_kind == "relu":
        return np.where(source <= 0, 0, dy * cache.scale)
    dz: Array = dy * ((1 - source) * (1 + source if cache.gradient_kind == "tanh" else source))
    return dz
