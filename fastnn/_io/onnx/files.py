"""Reads ONNX files and their tensors. Every size is checked before memory is allocated for it."""

from __future__ import annotations

import math
import os
import stat
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from fastnn._graph.graph import MAX_RANK
from fastnn._graph.operators.base import require
from fastnn._io.container import FileLike
from fastnn._types import Array

MAX_FILE_SIZE = 2**31 - 1  # protobuf's limit
TENSOR_TYPES = frozenset(
    TensorProto.DataType.Value(name)
    for name in ("FLOAT", "DOUBLE", "BOOL", "STRING", "INT8", "INT16", "INT32", "INT64", "UINT8")
) | {TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64}


def get_type_name(data_type: int) -> str:
    is_known = data_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(data_type) if is_known else str(data_type)


def parse_model(file: FileLike) -> onnx.ModelProto:
    """Parse a path or a binary file object, without its external data."""
    if isinstance(file, (str, os.PathLike)):
        status = os.stat(file)
        require(stat.S_ISREG(status.st_mode), "it is not a regular file")
        _check_file_size(status.st_size)
        content = Path(file).read_bytes()
    else:
        content = file.read()
        _check_file_size(len(content))
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise ValueError(f"it is not an ONNX file, or is truncated ({error})") from None


def _check_file_size(size: int) -> None:
    require(size <= MAX_FILE_SIZE, f"its size is {size} bytes, above the limit of {MAX_FILE_SIZE}")


class TensorLoader:
    """Converts tensors to arrays. `directory` holds the external data, if any is allowed."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self.byte_count = 0
        self._unread_bytes: dict[tuple[int, int], int] = {}  # by device and inode

    def load_tensor(self, tensor: TensorProto) -> Array:
        try:
            array = self._convert_tensor(tensor)
        except ValueError as error:
            raise ValueError(f"tensor {tensor.name!r:.80}: {error!s:.300}") from None
        self.byte_count += array.nbytes
        return array

    def _convert_tensor(self, tensor: TensorProto) -> Array:
        require(
            tensor.data_type in TENSOR_TYPES,
            f"the type {get_type_name(tensor.data_type)} is not supported",
        )
        shape = tuple(tensor.dims[: MAX_RANK + 1])
        require(len(shape) <= MAX_RANK and min(shape, default=0) >= 0, f"invalid shape {shape}")
        if tensor.data_type == TensorProto.STRING:
            # numpy_helper would pad every string to the length of the longest.
            return np.array([text.decode() for text in tensor.string_data], object).reshape(shape)
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).newbyteorder("<")
        fields = {entry.key: entry.value for entry in tensor.external_data}
        return self._read_external(fields, math.prod(shape), dtype).reshape(shape)

    def _read_external(self, fields: dict[str, str], count: int, dtype: np.dtype) -> Array:
        if self.directory is None:
            raise ValueError("it has external data, so the model must be given by its path")
        location = fields.get("location", "")
        directory = Path(os.path.realpath(self.directory))
        path = Path(os.path.realpath(directory / location))
        require(
            not os.path.isabs(location) and path.is_relative_to(directory),
            f"its external data {location!r:.80} is outside the model's directory",
        )
        require(os.path.isfile(path), f"its external data {location!r:.80} is not a file")
        status, size, offset = path.stat(), count * dtype.itemsize, int(fields.get("offset", 0))
        # Tensors may not overlap, or a small file could describe any amount of memory.
        key = status.st_dev, status.st_ino
        self._unread_bytes[key] = self._unread_bytes.get(key, status.st_size) - size
        require(
            int(fields.get("length", size)) == size
            and 0 <= offset <= status.st_size - size
            and self._unread_bytes[key] >= 0,
            f"{location!r:.80} does not hold its {size} bytes at offset {offset}",
        )
        return np.fromfile(path, dtype, count, offset=offset)
