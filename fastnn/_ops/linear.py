"""The linear layer, with optional post-ops."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn._ops.activation_table import GRADIENT_CODES
from fastnn._ops.cache import Cache, check_cache
from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.linear_validation import (
    LinearCache,
    SparseInput,
    flatten_batch,
    make_linear_cache,
    prepare_linear_backward,
    prepare_linear_forward,
)
from fastnn._ops.native import kernels
from fastnn._ops.outputs import copy_to_output, copy_to_outputs
from fastnn._ops.post_ops import PostOps, resolve_post_ops
from fastnn._ops.scalars import is_bf16_requested
from fastnn._ops.sparse import CsrArrays, is_csr

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array, Outs


@fill_docstring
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
    """Compute `dropout(activation(x @ w + b)) + residual` in one pass.

    Parameters
    ----------
    x : array_like of shape (rows, ..., n_in), or a SciPy sparse matrix of shape (rows, n_in)
        Of a sparse matrix, only the stored elements are multiplied.
    w : array_like of shape (n_in, n_out)
        The weights. A transposed array is not copied.
    b : array_like of shape (n_out,), optional
        The bias.
    $activation
    $dropout
    training : bool, default True
        With False, dropout is skipped.
    $residual
    precision : {None, "bf16"}
        "bf16" lets float32 products, backward's too, round their operands to bfloat16 where that
        is faster. Sums and results stay float32.
    $need_cache
    $out

    Returns
    -------
    y : ndarray of shape (rows, ..., n_out)
        The output.
    $cache

    $raises

    Examples
    --------
    >>> y, cache = fastnn.linear([[1.0, 2.0]], [[1.0], [-1.0]], activation="leaky_relu")
    >>> y
    array([[-0.01]])
    """
    post_ops = resolve_post_ops(activation, activation_parameter, drop_prob, seed, training)
    return _run_forward("linear", x, w, b, post_ops, residual, precision, need_grad, out)


@fill_docstring
def linear_backward(
    dy: ArrayLike, cache: LinearCache | None, *, need_dx: bool = True, out: Outs | None = None
) -> tuple[Array | None, Array, Array | None]:
    """Compute the gradients of `linear`.

    Parameters
    ----------
    $backward
    need_dx : bool, default True
        With False, `dx` is not computed.
    $outs

    Returns
    -------
    dx : ndarray of `x`'s shape, or None
        Dense, even for a sparse `x`.
    dw : ndarray of shape (n_in, n_out)
        In `w`'s memory order.
    db : ndarray of shape (n_out,), or None
        None if there was no `b`.

    $backward_raises
    """
    return _run_backward(dy, check_cache(cache, "linear"), need_dx, out)


@fill_docstring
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
    """Compute `dropout(relu(x @ w + b))`, as `linear` does with `activation="relu"`.

    Parameters
    ----------
    x, w, b, training, precision
        As for `linear`.
    $dropout
    $out

    Returns
    -------
    y : ndarray of shape (rows, ..., n_out)
        The output.
    cache : Cache
        For `linear_relu_dropout_backward`.

    $raises
    """
    post_ops = resolve_post_ops("relu", None, drop_prob, seed, training)
    return _run_forward("linear_relu_dropout", x, w, b, post_ops, None, precision, True, out)


@fill_docstring
def linear_relu_dropout_backward(
    dy: ArrayLike, cache: LinearCache | None, *, need_dx: bool = True, out: Outs | None = None
) -> tuple[Array | None, Array, Array | None]:
    """Compute the gradients of `linear_relu_dropout`.

    Parameters
    ----------
    $backward
    need_dx, out
        As for `linear_backward`.

    Returns
    -------
    dx, dw, db : ndarray or None
        As for `linear_backward`.

    $backward_raises
    """
    return _run_backward(dy, check_cache(cache, "linear_relu_dropout"), need_dx, out)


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
    if residual is precision is None and type(w) is np.ndarray and (module := kernels.get(w.dtype)):
        saves_derivative = need_grad and post_ops.saves_derivative
        if type(x) is np.ndarray:
            if result := module.try_linear_forward(
                x, w, b, post_ops.arguments, saves_derivative, out
            ):
                y, arguments = result
                if not need_grad:
                    return y, None
                state = (b is not None, False, None)
                return y, Cache(name, (x, w), state, y, post_ops.activation, arguments)
        elif (
            out is None
            and is_csr(x)
            and (
                csr_result := module.try_csr_linear_forward(
                    x, w, b, post_ops.arguments, saves_derivative
                )
            )
        ):
            y, arguments, arrays = csr_result
            if not need_grad:
                return y, None
            sparse = SparseInput(CsrArrays(*arrays), (len(y), len(w)), x)
            return y, make_linear_cache(
                name,
                (arrays[0], w),
                sparse,
                b is not None,
                False,
                y,
                post_ops.activation,
                arguments,
            )
    operand, w, b, residual, y, cached = prepare_linear_forward(x, w, b, residual, out)
    bf16 = precision is not None and is_bf16_requested(precision, y.dtype)
    arguments = post_ops.bind_arrays(y, residual, need_grad)
    if isinstance(operand, SparseInput):
        kernels[y.dtype].csr_linear_forward(tuple(operand.arrays), w, b, y, arguments)
    else:
        kernels[y.dtype].linear_forward(
            operand if operand.ndim == 2 else flatten_batch(operand), w, b, y, arguments, bf16
        )
    cache = (
        make_linear_cache(
            name, cached, operand, b is not None, bf16, y, post_ops.activation, arguments
        )
        if need_grad
        else None
    )
    return y if out is None else copy_to_output(out, y), cache


def _run_backward(
    dy: ArrayLike, cache: LinearCache, need_dx: bool, out: Outs | None
) -> tuple[Array | None, Array, Array | None]:
    code, scale = GRADIENT_CODES[cache.gradient_kind], cache.scale
    has_bias, bf16, sparse = cache.state
    if sparse is None and cache.accepts_gradient(dy) and (module := kernels.get(dy.dtype)):
        x, w = cache.inputs
        gradients = module.try_linear_backward(
            dy, x, w, cache.source, code, scale, need_dx, has_bias, bf16, out
        )
        if gradients:
            return gradients
    dy, x, w, source, dx, dw, db = prepare_linear_backward(dy, cache, need_dx, out)
    module = kernels[dy.dtype]
    if not isinstance(x, SparseInput):
        x = x if x.ndim == 2 else flatten_batch(x)
        module.linear_backward(dy, x, w, source, code, scale, dx, dw, db, False, bf16)
        return copy_to_outputs(out, dx, dw, db)
    if dx is not None:  # the kernel reads only x's row count, which dy has too
        module.linear_backward(dy, dy, w, source, code, scale, dx, None, None)
    row_major_dw = dw if dw.flags.c_contiguous else np.empty(dw.shape, dw.dtype)
    module.csr_linear_backward(dy, tuple(x.arrays), source, code, scale, row_major_dw, db)
    if row_major_dw is not dw:
        dw[...] = row_major_dw
    return copy_to_outputs(out, dx, dw, db)
