"""The linear layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.cache import check_cache
from fastnn._ops.linear_validation import (
    LinearCache,
    SparseInput,
    flatten_batch,
    make_linear_cache,
    prepare_linear_backward,
    prepare_linear_forward,
)
from fastnn._ops.scalars import is_bf16_requested
from fastnn._types import FLOAT32, Array, Outs
from fastnn.reference._common import ignore_float_errors, write_output, write_outputs
from fastnn.reference._post_ops import apply_derivative, apply_post_ops, resolve_post_ops

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._ops.post_ops import PostOps
    from fastnn._ops.sparse import SparseMatrix


def linear(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    activation: str | None = None,
    activation_parameter: float | None = None,
    drop_prob: float = 0.0,
    seed: int | None = None,
    training: bool = True,
    residual: ArrayLike | None = None,
    precision: str | None = None,
    need_grad: bool = True,
    out: Array | None = None,
) -> tuple[Array, LinearCache | None]:
    """See `fastnn.linear`."""
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    return _run_forward("linear", x, w, b, post_ops, residual, precision, need_grad, out)


def linear_backward(
    dy: ArrayLike, cache: LinearCache | None, *, need_dx: bool = True, out: Outs | None = None
) -> tuple[Array | None, Array, Array | None]:
    """See `fastnn.linear_backward`."""
    return _run_backward(dy, check_cache(cache, "linear"), need_dx, out)


def linear_relu_dropout(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    drop_prob: float,
    seed: int | None = None,
    training: bool = True,
    precision: str | None = None,
    out: Array | None = None,
) -> tuple[Array, LinearCache | None]:
    """See `fastnn.linear_relu_dropout`."""
    post_ops = resolve_post_ops("relu", None, drop_prob, seed, training)
    return _run_forward("linear_relu_dropout", x, w, b, post_ops, None, precision, True, out)


def linear_relu_dropout_backward(
    dy: ArrayLike, cache: LinearCache | None, *, need_dx: bool = True, out: Outs | None = None
) -> tuple[Array | None, Array, Array | None]:
    """See `fastnn.linear_relu_dropout_backward`."""
    return _run_backward(dy, check_cache(cache, "linear_relu_dropout"), need_dx, out)


def round_to_bf16(values: Array) -> Array:
    """The nearest numbers with 8 significant bits, ties to even. Denormals become 0."""
    fraction, exponent = np.frexp(values)
    rounded = np.ldexp(np.rint(fraction * 256) / 256, exponent)
    return np.where(abs(values) < np.finfo(FLOAT32).tiny, 0, rounded)


def _as_matrix(x: Array | SparseInput) -> Array | SparseMatrix:
    if not isinstance(x, SparseInput):
        return flatten_batch(x)
    from scipy.sparse import csr_array

    return csr_array(tuple(x.arrays), x.shape)


@ignore_float_errors
def _run_forward(
    name: str,
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None,
    post_ops: PostOps,
    residual: ArrayLike | None,
    precision: str | None,
    need_grad: bool,
    out: Array | None,
) -> tuple[Array, LinearCache | None]:
    operand, w, b, residual, y, cached = prepare_linear_forward(x, w, b, residual, out)
    bf16 = is_bf16_requested(precision, y.dtype) and not isinstance(operand, SparseInput)
    matrix = _as_matrix(operand)  # (rows, n_in)
    z = round_to_bf16(matrix) @ round_to_bf16(w) if bf16 else matrix @ w  # (rows, n_out)
    z = (z if b is None else z + b).reshape(y.shape)
    arguments = post_ops.bind_arrays(y, residual, need_grad)
    result = write_output(out, y, apply_post_ops(post_ops.activation, arguments, z))
    return result, make_linear_cache(
        name, cached, operand, b is not None, bf16, y, post_ops.activation, arguments
    ) if need_grad else None


@ignore_float_errors
def _run_backward(
    dy: ArrayLike, cache: LinearCache, need_dx: bool, out: Outs | None
) -> tuple[Any, ...]:
    dy, x, w, source, *gradients = prepare_linear_backward(dy, cache, need_dx, out)
    dz = flatten_batch(apply_derivative(cache, dy, source))  # (rows, n_out)
    db = dz.sum(axis=0, dtype=np.float64)  # (n_out,)
    matrix = _as_matrix(x)  # (rows, n_in)
    if cache.state[1] and dz.dtype == FLOAT32:
        matrix, w, dz = round_to_bf16(matrix), round_to_bf16(w), round_to_bf16(dz)
    dx = (dz @ w.T).reshape(x.shape) if need_dx else None
    dw = matrix.T @ dz  # (n_in, n_out)
    return write_outputs(out, gradients, (dx, dw, db))
