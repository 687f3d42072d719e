"""The linear layer's arguments."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.cache import Cache, check_output_gradient, select_cached_inputs
from fastnn._ops.inputs import convert_float_inputs
from fastnn._ops.native import are_plain_floats, empty
from fastnn._ops.outputs import prepare_output, prepare_outputs
from fastnn._ops.post_ops import PostOpsArguments, check_residual
from fastnn._ops.sparse import CsrArrays, SparseMatrix, copy_csr_arrays, is_sparse, validate_sparse

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array, Outs, Shape


class SparseInput(NamedTuple):
    """A CSR `matrix`, and the kernels' arrays, whose indices are a validated private copy."""

    arrays: CsrArrays
    shape: Shape
    matrix: SparseMatrix


# The state is (has a bias, uses bf16, the sparse x or None). The inputs are x or its values, and w.
LinearCache: TypeAlias = "Cache[tuple[bool, bool, SparseInput | None]]"


def make_linear_cache(
    name: str,
    cached: tuple[Array | None, ...],
    x: Array | SparseInput,
    has_bias: bool,
    bf16: bool,
    y: Array,
    activation: str,
    arguments: PostOpsArguments,
) -> LinearCache:
    state = (has_bias, bf16, x if type(x) is SparseInput else None)
    return Cache(name, cached, state, y, activation, arguments)


def flatten_batch(array: Array) -> Array:
    """Merge all axes but the last."""
    return array.reshape(prod(array.shape[:-1]), array.shape[-1])


def allocate_like_weights(w: Array) -> Array:
    return empty(w.shape[::-1], w.dtype).T if w.flags.fnc else empty(w.shape, w.dtype)


def _is_fortran_matrix(value: object) -> bool:
    return type(value) is np.ndarray and value.flags.fnc and value.ndim == 2


def _are_kernel_readable(x: Any, w: Any, *others: object) -> bool:
    """Like `are_plain_floats`, but `x` and `w` may be Fortran-order matrices."""
    x = x.T if _is_fortran_matrix(x) else x
    return are_plain_floats(x, w.T if _is_fortran_matrix(w) else w, *others)


def check_linear_shapes(x: Array | SparseInput, w: Array, b: Array | None) -> Shape:
    """Return the output's shape."""
    x_shape, w_shape = x.shape, w.shape
    if len(x_shape) < 2:
        raise make_shape_error("x", x, "(rows, ..., n_in)")
    if len(w_shape) != 2 or w_shape[0] != x_shape[-1]:
        raise make_shape_error("w", w, f"({x_shape[-1]}, n_out)", f"x has shape {x_shape}")
    if b is not None and b.shape != w_shape[1:]:
        raise make_shape_error("b", b, w_shape[1:], f"w has shape {w_shape}")
    return (x_shape[0], w_shape[1]) if len(x_shape) == 2 else (*x_shape[:-1], w_shape[1])


def prepare_linear_forward(
    x: Any, w: Any, b: Any, residual: Any, out: Array | None
) -> tuple[Array | SparseInput, Array, Array | None, Array | None, Array, tuple[Array | None, ...]]:
    """Return x, w, b, the residual, the array for y, and the cache's inputs."""
    cached: tuple[Array | None, ...] = (x, w)
    inputs = None if out is None else {"x": x, "w": w, "b": b, "residual": residual}
    addends = [array for array in (b, residual) if array is not None]
    if not are_plain_floats(x, w, *addends):
        optional, others = ("b", "residual"), {"w": w, "b": b, "residual": residual}
        if is_sparse(x):
            matrix = validate_sparse("x", x)
            values = matrix.data
            cached = (values, w)
            if not are_plain_floats(values, w, *addends):
                values, w, b, residual = convert_float_inputs(optional, x=values, **others)
                cached = select_cached_inputs((values, cached[1]), (values, w))
            x = SparseInput(copy_csr_arrays(matrix, values.dtype), matrix.shape, matrix)
            if inputs is not None:
                inputs.update(x=matrix.data, x_indices=matrix.indices, x_indptr=matrix.indptr)
        elif not _are_kernel_readable(x, w, *addends):
            x, w, b, residual = convert_float_inputs(optional, ("x", "w"), x=x, **others)
            cached = select_cached_inputs(cached, (x, w))
    shape = check_linear_shapes(x, w, b)
    if residual is not None:
        check_residual(residual, shape)
    if inputs is None:
        return x, w, b, residual, empty(shape, w.dtype), cached
    return x, w, b, residual, prepare_output("out", out, shape, w.dtype, inputs), cached


def prepare_linear_backward(
    given_dy: ArrayLike, cache: LinearCache, need_dx: bool, out: Outs | None
) -> tuple[Any, ...]:
    """Return dy, x, w, the cache's source, and the arrays for dx, dw and db."""
    dy: Any = given_dy
    x: Any
    w: Any
    (x, w), source, (has_bias, _, sparse) = cache.inputs, cache.source, cache.state
    inputs = None if out is None else {"dy": dy, "x": x, "w": w, "y": source}
    other = dy if source is None else source
    if not (
        are_plain_floats(dy, x, w, other)
        or (sparse is None and _are_kernel_readable(x, w, dy, other))
    ):
        either_order = ("x", "w") if sparse is None else ()
        dy, x, w, source = convert_float_inputs(("y",), either_order, dy=dy, x=x, w=w, y=source)
    check_output_gradient(cache, dy)
    if sparse is not None:
        validate_sparse("x", sparse.matrix)
        x = SparseInput(CsrArrays(x, *sparse.arrays[1:]), sparse.shape, sparse.matrix)
    if inputs is not None:
        return (
            dy,
            x,
            w,
            source,
            *prepare_linear_gradients(out, x.shape if need_dx else None, w, has_bias, inputs),
        )
    dx = empty(x.shape, dy.dtype) if need_dx else None
    db = empty(w.shape[1:], dy.dtype) if has_bias else None
    return dy, x, w, source, dx, allocate_like_weights(w), db


def prepare_linear_gradients(
    out: Outs | None, dx_shape: Shape | None, w: Array, has_bias: bool, inputs: dict[str, object]
) -> list[Any]:
    """Return the arrays for dx, dw and db. A Fortran-order dw is written without a copy."""
    shapes = {
        "out's dx": dx_shape,
        "out's dw": w.shape,
        "out's db": w.shape[1:] if has_bias else None,
    }
    if isinstance(out, (tuple, list)) and len(out) == 3:
        dw = allocate_like_weights(w) if out[1] is None else out[1]
        if _is_fortran_matrix(dw) and dw.shape == w.shape and dw.flags.aligned:
            shapes["out's dw"] = w.shape[::-1]
            dx, transposed_dw, db = prepare_outputs((out[0], dw.T, out[2]), shapes, w.dtype, inputs)
            return [dx, transposed_dw.T, db]
        out = (out[0], dw, out[2])
    return prepare_outputs(out, shapes, w.dtype, inputs)
