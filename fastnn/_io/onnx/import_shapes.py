"""Converters of the ONNX operators that rearrange, select or cast."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from onnx import TensorProto, helper

from fastnn._graph.operators.base import require
from fastnn._io.onnx.files import TENSOR_TYPES, get_type_name
from fastnn._io.onnx.import_state import (
    BATCH_EXTENT,
    ImportState,
    Labels,
    MergedBatch,
    Operand,
    Tensor,
    register_converter,
    require_constant,
    require_float,
    require_integers,
    require_scalar,
)
from fastnn._types import Array, Shape

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)
INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)


def _require_tensor(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else Tensor(require_float("data", operand))


def _reshape_rows(state: ImportState, tensor: Tensor, shape: Shape) -> Tensor:
    return replace(tensor, name=state.add_reshape(tensor.name, shape))


def _slice_rows(state: ImportState, tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return replace(
        tensor, name=state.add_node("slice", tensor.name, start=start, stop=stop, axis=axis)
    )


@register_converter("Identity")
def convert_identity(state: ImportState, x: Operand, /) -> Operand:
    return x


@register_converter("Dropout")
def convert_dropout(
    state: ImportState,
    x: Operand,
    ratio_input: Operand | None = None,
    training_mode: Operand | None = None,
    /,
    *,
    ratio: float = 0.5,  # only training uses the ratio and the seed
    seed: int = 0,
) -> Operand:
    is_training = training_mode is not None and require_scalar("training_mode", training_mode)
    require(not is_training, "training_mode=1 is not supported: export after model.eval()")
    return x


@register_converter("Cast")
def convert_cast(
    state: ImportState,
    x: Operand,
    /,
    *,
    to: int,
    saturate: int = 1,  # these two apply only to the float8 types
    round_mode: str = "up",
) -> Operand:
    unsupported = ValueError(f"to={get_type_name(to)} is not supported for this input")
    if isinstance(x, Labels):
        return replace(x, classes=_cast_constant(state, x.classes, to))
    if isinstance(x, np.ndarray):
        return _cast_constant(state, x, to)
    if isinstance(x, MergedBatch) and to in FLOAT_TYPES:
        return x
    tensor = _require_tensor(x)
    if to in FLOAT_TYPES and tensor.kind in ("float", "bool"):
        return Tensor(tensor.name)
    if to not in INDEX_TYPES:
        raise unsupported
    return tensor if tensor.kind == "index" else Tensor(tensor.name, "cast_to_integer")


def _cast_constant(state: ImportState, constant: Array, to: int) -> Array:
    if constant.dtype == object and to == TensorProto.STRING:
        return constant
    require(to in TENSOR_TYPES - {TensorProto.STRING}, f"to={get_type_name(to)} is not supported")
    require(
        to == TensorProto.INT64 or not (constant == BATCH_EXTENT).any(),
        "arithmetic on the batch size is not supported",
    )
    state.reserve_bytes(8 * constant.size)
    return require_constant("input", constant, "fiub").astype(helper.tensor_dtype_to_np_dtype(to))


@register_converter("Shape")
def convert_shape(
    state: ImportState, data: Operand, /, *, start: int = 0, end: int | None = None
) -> Operand:
    if isinstance(data, np.ndarray):
        return np.array(data.shape[start:end], np.int64)
    shape = BATCH_EXTENT, *state.get_shape(_require_tensor(data).name)
    return np.array(shape[start:end], np.int64)


@register_converter("Reshape")
def convert_reshape(
    state: ImportState, data: Operand, shape: Operand, /, *, allowzero: int = 0
) -> Operand:
    target = require_integers("shape", shape)
    if isinstance(data, Labels):
        require(target in ([-1], [-1, 1]), f"labels cannot be reshaped to {target!s:.200}")
        return data
    if not allowzero:
        extents = require_integers("data", convert_shape(state, data))
        target = [extent or extents[axis] for axis, extent in enumerate(target)]
    if isinstance(data, np.ndarray):
        state.reserve_bytes(0 if data.flags.c_contiguous else data.nbytes)
        return data.reshape(target)
    tensor, (first, *rest) = _require_tensor(data), target or [0]
    size = math.prod(state.get_shape(tensor.name))
    if first != -1 and rest.count(-1) == 1 and 0 not in rest:
        rest[rest.index(-1)] = size // -math.prod(rest)
    row_size = math.prod(rest) if min(rest, default=1) > 0 else 0
    require(row_size and size % row_size == 0, f"shape={target!s:.200} moves the batch axis")
    if row_size == size and first in (-1, BATCH_EXTENT, state.static_batch_size):
        return _reshape_rows(state, tensor, tuple(rest))
    static_extent = (state.static_batch_size or -1) * (size // row_size)
    require(first in (-1, static_extent), f"shape={target!s:.200} changes the batch size")
    return MergedBatch(require_float("data", tensor), tuple(rest))


@register_converter("Flatten")
def convert_flatten(state: ImportState, x: Operand, /, *, axis: int = 1) -> Operand:
    tensor = _require_tensor(x)
    shape = state.get_shape(tensor.name)
    start = len(shape) if axis == len(shape) + 1 else state.get_row_axis(tensor.name, axis)
    return convert_reshape(state, tensor, np.array([-1, math.prod(shape[start:])]))


@register_converter("Squeeze")
def convert_squeeze(
    state: ImportState,
    data: Operand,
    axes_input: Operand | None = None,
    /,
    *,
    axes: list[int] | None = None,
) -> Operand:
    """Without axes, it keeps the batch axis whatever the batch size is."""
    given = axes if axes_input is None else require_integers("axes", axes_input)
    if isinstance(data, np.ndarray):
        return data.squeeze(None if given is None else tuple(given))
    tensor = _require_tensor(data)
    shape = state.get_shape(tensor.name)
    removed = {axis for axis, extent in enumerate(shape) if extent == 1}
    if given is not None:
        removed = {state.get_row_axis(tensor.name, axis) for axis in given}
    kept = tuple(extent for axis, extent in enumerate(shape) if axis not in removed)
    return _reshape_rows(state, tensor, kept)


@register_converter("Unsqueeze")
def convert_unsqueeze(
    state: ImportState,
    data: Operand,
    axes_input: Operand | None = None,
    /,
    *,
    axes: list[int] | None = None,
) -> Operand:
    given = require_integers("axes", axes if axes_input is None else axes_input)
    if isinstance(data, np.ndarray):
        return np.expand_dims(data, tuple(given))
    tensor = _require_tensor(data)
    shape = list(state.get_shape(tensor.name))
    for axis in sorted({state.get_row_axis(tensor.name, axis, len(given)) for axis in given}):
        shape.insert(axis, 1)
    return _reshape_rows(state, tensor, tuple(shape))


@register_converter("Transpose")
def convert_transpose(
    state: ImportState, data: Operand, /, *, perm: list[int] | None = None
) -> Operand:
    if isinstance(data, np.ndarray):
        return require_constant("data", data, "fi").transpose(perm)
    if not perm or perm[0] != 0:
        raise ValueError(f"perm={perm!s:.200} moves the batch axis")
    axes = [axis - 1 for axis in perm[1:]]
    return Tensor(state.add_node("permute", require_float("data", data), axes=axes))


@register_converter("Expand")
def convert_expand(state: ImportState, x: Operand, shape: Operand, /) -> Operand:
    name, target = require_float("input", x), require_integers("shape", shape)
    row_shape = state.get_shape(name)
    if len(target) > len(row_shape):
        keeps_batch = target.pop(0) in (1, BATCH_EXTENT, state.static_batch_size)
        require(keeps_batch and len(target) == len(row_shape), "shape changes the batch axis")
    expanded = np.broadcast_shapes(row_shape, tuple(target))
    return Tensor(state.add_node("expand", name, shape=expanded))


@register_converter("Concat")
def convert_concatenation(state: ImportState, /, *inputs: Operand, axis: int) -> Operand:
    constants = [part for part in inputs if isinstance(part, np.ndarray)]
    if len(constants) == len(inputs):
        state.reserve_bytes(sum(8 * part.size for part in constants))
        return np.concatenate(constants, axis)
    names = [require_float("each input", part) for part in inputs]
    return Tensor(state.add_node("concatenate", *names, axis=state.get_row_axis(names[0], axis)))


@register_converter("Slice")
def convert_slice(
    state: ImportState,
    data: Operand,
    starts: Operand,
    ends: Operand,
    axes: Operand | None = None,
    steps: Operand | None = None,
    /,
) -> Operand:
    bounds = list(
        zip(require_integers("starts", starts), require_integers("ends", ends), strict=True)
    )
    require(steps is None or set(require_integers("steps", steps)) <= {1}, "steps must be 1")
    given = range(len(bounds)) if axes is None else require_integers("axes", axes)
    for axis, (start, end) in zip(given, bounds, strict=True):
        if isinstance(data, np.ndarray):
            data = data.swapaxes(0, axis)[start:end].swapaxes(0, axis)
            continue
        tensor = _require_tensor(data)
        if start == 0 and (end >= 2**31 - 1 or (axis == 0 and end == BATCH_EXTENT)):
            continue
        row_axis = state.get_row_axis(tensor.name, axis)
        require(BATCH_EXTENT not in (start, end), "the bounds depend on the batch size")
        start, end, _ = slice(start, end).indices(state.get_shape(tensor.name)[row_axis])
        data = _slice_rows(state, tensor, row_axis, start, end)
    return data


@register_converter("Split")
def convert_split(
    state: ImportState,
    x: Operand,
    split_input: Operand | None = None,
    /,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    split: list[int] | None = None,
) -> list[Operand]:
    tensor, count = _require_tensor(x), state.output_count
    row_axis = state.get_row_axis(tensor.name, axis)
    extent = state.get_shape(tensor.name)[row_axis]
    sizes = split if split_input is None else require_integers("split", split_input)
    if sizes is None:
        require(num_outputs in (None, count), f"num_outputs={num_outputs}, but it has {count}")
        size = -(-extent // count)
        sizes = [size] * (count - 1) + [extent - size * (count - 1)]
    require(sum(sizes) == extent, f"split={sizes!s:.200} does not add up to {extent}")
    bounds = pairwise(accumulate(sizes, initial=0))
    return [_slice_rows(state, tensor, row_axis, start, stop) for start, stop in bounds]


def _select_indices(state: ImportState, tensor: Tensor, axis: int, indices: Array) -> Tensor:
    """One slice for each run of consecutive indices."""
    shape = state.get_shape(tensor.name)
    flat = indices.reshape(-1).astype(np.int64)
    is_valid = flat.size and -shape[axis] <= flat.min() and flat.max() < shape[axis]
    require(is_valid, f"indices must be in [{-shape[axis]}, {shape[axis]})")
    state.reserve_bytes(flat.nbytes)
    flat %= shape[axis]
    bounds = pairwise([0, *(np.flatnonzero(np.diff(flat) != 1) + 1), len(flat)])
    parts = [_slice_rows(state, tensor, axis, flat[i], flat[j - 1] + 1).name for i, j in bounds]
    name = parts[0] if len(parts) == 1 else state.add_node("concatenate", *parts, axis=axis)
    selected = replace(tensor, name=name)
    return _reshape_rows(state, selected, shape[:axis] + indices.shape + shape[axis + 1 :])


@register_converter("Gather")
def convert_gather(
    state: ImportState, data: Operand, indices: Operand, /, *, axis: int = 0
) -> Operand:
    if not isinstance(data, np.ndarray):
        tensor, constant = _require_tensor(data), require_constant("indices", indices, "i")
        return _select_indices(state, tensor, state.get_row_axis(tensor.name, axis), constant)
    if isinstance(indices, np.ndarray):
        state.reserve_bytes(data.nbytes // max(1, data.shape[axis]) * indices.size)
        return np.asarray(data.take(require_constant("indices", indices, "i"), axis), data.dtype)
    require(axis in (0, -data.ndim), f"axis={axis} is not supported for computed indices")
    if isinstance(indices, Labels):
        require(data.ndim == 1, f"the class labels must be a vector, got shape {data.shape}")
        state.reserve_bytes(8 * len(indices.classes))
        return replace(indices, classes=data[require_constant("indices", indices.classes, "i")])
    tensor, table = _require_tensor(indices), require_constant("data", data)
    require(tensor.kind in ("index", "cast_to_integer"), "indices must be integers")
    rows = state.add_node(
        "embedding", tensor.name, state.add_constant(table.reshape(len(table), -1))
    )
    return Tensor(state.add_reshape(rows, state.get_shape(tensor.name) + table.shape[1:]))


@register_converter("ai.onnx.ml.ArrayFeatureExtractor")
def convert_feature_extractor(state: ImportState, x: Operand, y: Operand, /) -> Operand:
    indices = y if isinstance(y, Labels) else require_constant("Y", y, "i").reshape(-1)
    require(isinstance(x, Tensor) != isinstance(y, Labels), "X and Y must not both be constants")
    return convert_gather(state, x, indices, axis=-1)


@register_converter("ArgMax")
def convert_argmax(
    state: ImportState,
    data: Operand,
    /,
    *,
    axis: int = 0,
    keepdims: int = 1,  # `predict` returns a vector either way
    select_last_index: int = 0,
) -> Operand:
    name = require_float("data", data)
    require(not select_last_index, "select_last_index=1 is not supported")
    shape = state.get_shape(name)
    require(state.get_row_axis(name, axis) == 0 and len(shape) == 1, "data must be a matrix")
    state.reserve_bytes(8 * shape[0])
    return Labels(name, np.arange(shape[0]))


@register_converter("ai.onnx.ml.ZipMap")
def convert_zip_map(
    state: ImportState,
    x: Operand,
    /,
    *,
    classlabels_int64s: list[int] | None = None,  # the keys, which `classes` holds too
    classlabels_strings: list[str] | None = None,
) -> Operand:
    return Tensor(require_float("X", x))
