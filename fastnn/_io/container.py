"""Model files: safetensors with a JSON description, a format version and a checksum.

The metadata holds `fastnn_format`, `fastnn_kind` and the description, `fastnn_model`. The last four
bytes are the tensor `fastnn_checksum`, the CRC-32 of all bytes before them. Format 1 has neither a
kind nor a checksum, and is only read.
"""

from __future__ import annotations

import io
import json
import os
import stat
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fastnn._io.atomic import open_atomic
from fastnn._io.tensor_stream import (
    METADATA_KEY,
    TensorReader,
    TensorWriter,
    encode_header,
    parse_entries,
)
from fastnn._types import Array

FileLike: TypeAlias = str | os.PathLike[str] | BinaryIO
Model = TypeVar("Model")

FORMAT_VERSION = 2
CHECKSUM_NAME = "fastnn_checksum"
MAX_HEADER_SIZE = 100_000_000  # bytes; the limit of other safetensors readers
MAX_FORMAT1_HEADER_SIZE = 2**31  # format 1 has the training history in its header
MAX_DESCRIPTION_SIZE = 2**26  # characters
MAX_TENSOR_COUNT = 2**17
MAX_ROW_SIZE = 2**26  # elements of one value per batch row, in a compiled or imported graph

_PATH_TYPES = (str, bytes, os.PathLike)
# What reading raises for content that is malformed or contradicts itself.
CONTENT_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


@dataclass
class ModelFile:
    """The content of a model file. The tensors are writable and belong to the caller."""

    format_version: int
    kind: str
    description: dict[str, Any]
    tensors: dict[str, Array]

    def pop_tensor(self, name: str, shape: tuple[int | None, ...], dtype: DTypeLike) -> Array:
        """Remove and return a tensor, after checking it. None in `shape` matches any size."""
        array = self.tensors.pop(name)
        has_shape = array.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
        )
        if not (has_shape and array.dtype == dtype):
            raise ValueError(
                f"tensor {name!r:.80} must be {np.dtype(dtype)} {shape}, "
                f"got {array.dtype} {array.shape}"
            )
        return array

    def pop_prefixed(self, prefix: str) -> dict[str, Array]:
        """Remove and return the tensors whose names start with `prefix`, without it."""
        names = [name for name in self.tensors if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.tensors.pop(name) for name in names}

    def check_consumed(self) -> None:
        if self.tensors:
            raise ValueError(f"it has unexpected tensors: {list(self.tensors)[:5]!s:.200}")


def add_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}


def write_model_file(
    file: FileLike, kind: str, description: Mapping[str, Any], tensors: Mapping[str, Array]
) -> None:
    """Write a model to a binary file object, or atomically to a path.

    The size limits are checked before anything is written.
    """
    if reserved_names := tensors.keys() & {CHECKSUM_NAME, METADATA_KEY}:
        raise ValueError(f"the tensor name {reserved_names.pop()!r} is reserved")
    # Descending item sizes align every tensor without padding, which safetensors does not allow.
    arrays = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    text = json.dumps(description, separators=(",", ":"), ensure_ascii=False)
    metadata = {"fastnn_format": str(FORMAT_VERSION), "fastnn_kind": kind, "fastnn_model": text}
    header = encode_header(metadata, arrays | {CHECKSUM_NAME: np.empty(4, np.uint8)})
    _check_limits(len(header), len(text), len(arrays))

    with open_stream(file, "write") as stream:
        writer = TensorWriter(stream)
        writer.write_bytes(len(header).to_bytes(8, "little") + header)
        for array in arrays.values():
            writer.write_array(array)
        writer.write_bytes(writer.checksum.to_bytes(4, "little"))


def read_model_file(
    file: FileLike, kind: str | tuple[str, ...], restore: Callable[[ModelFile], Model]
) -> Model:
    """Read a model of one of the given kinds, and return `restore(content)`.

    Invalid content, also where `restore` detects it, raises a ValueError that names the file. A
    file object is left at the end of the model.
    """
    kinds = (kind,) if isinstance(kind, str) else kind
    with open_stream(file, "read") as stream:
        try:
            content = _read_content(stream, kinds)
            if isinstance(file, _PATH_TYPES) and stream.read(1):
                raise ValueError("it has data after its last tensor")
            return restore(content)
        except CONTENT_ERRORS as error:
            cause = f"it lacks {error!s:.200}" if isinstance(error, KeyError) else f"{error!s:.500}"
            name = getattr(stream, "name", "the file")
            raise ValueError(f"{name} cannot be loaded as a fastnn {kinds[0]}: {cause}") from None


def open_stream(
    file: FileLike, method: Literal["read", "write"]
) -> AbstractContextManager[BinaryIO]:
    if isinstance(file, _PATH_TYPES):
        return open(file, "rb") if method == "read" else open_atomic(os.fsdecode(file))
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"expected a path or a binary file object, got {type(file).__name__}")
    return nullcontext(file)


def is_safetensors_file(path: str | os.PathLike[str]) -> bool:
    """Return whether a regular file starts with a header size that it can hold, and a brace."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        return stream.read(1) == b"{" and size < os.path.getsize(path)


def _check_limits(header_size: int, description_size: int, tensor_count: int) -> None:
    for quantity, actual, limit in (
        ("description size", description_size, MAX_DESCRIPTION_SIZE),
        ("header size", header_size, MAX_HEADER_SIZE),
        ("tensor count", tensor_count, MAX_TENSOR_COUNT),
    ):
        if actual > limit:
            raise ValueError(f"the model's {quantity} is {actual}, above the limit of {limit}")


def _get_file_size(stream: BinaryIO) -> int | None:
    """Return an upper bound of the readable size, or None for a pipe or a decompressor."""
    if isinstance(stream, io.BufferedReader) and isinstance(stream.raw, io.FileIO):
        status = os.fstat(stream.fileno())
        if stat.S_ISREG(status.st_mode):
            return status.st_size
    return None


def _read_header(reader: TensorReader) -> tuple[dict[str, Any], int]:
    start = reader.read_bytes(9)
    size = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or not 2 <= size <= MAX_FORMAT1_HEADER_SIZE:
        raise ValueError("it is not a safetensors file")
    text = start[8:] + reader.read_bytes(min(size, 64) - 1)
    if size > MAX_HEADER_SIZE and b'"fastnn_format":"2"' in text:
        _check_limits(size, 0, 0)
    text += reader.read_bytes(size - len(text))
    try:
        return json.loads(text.decode()), size
    except ValueError as error:
        raise ValueError(f"its header is corrupt ({error!s:.200})") from None


def _read_content(stream: BinaryIO, kinds: tuple[str, ...]) -> ModelFile:
    reader = TensorReader(stream, _get_file_size(stream))
    header, header_size = _read_header(reader)
    metadata = header.pop(METADATA_KEY, None) or {}
    if "fastnn_format" not in metadata:
        raise ValueError("it holds tensors, but fastnn did not write it")
    version = metadata["fastnn_format"]
    if version not in ("1", str(FORMAT_VERSION)):
        raise ValueError(f"its format version is {version!s:.20}; upgrade fastnn-kernels")
    has_checksum = version != "1" or CHECKSUM_NAME in header
    if has_checksum:
        _check_limits(header_size, len(metadata["fastnn_model"]), len(header) - 1)
    else:
        _check_limits(0, 0, len(header))

    entries = parse_entries(header)
    if has_checksum:
        last = entries.pop() if entries else None
        if last is None or (last.name, last.end - last.start) != (CHECKSUM_NAME, 4):
            raise ValueError("it does not end with a checksum")
    tensors = {entry.name: reader.read_array(entry) for entry in entries}
    if has_checksum and reader.checksum != int.from_bytes(reader.read_bytes(4), "little"):
        raise ValueError("its checksum does not match: the file is corrupt")

    kind = metadata["fastnn_kind"] if has_checksum else "Network"
    if kind not in kinds:
        raise ValueError(f"it holds a {kind!s:.40}; use {kind!s:.40}.load")
    description = json.loads(metadata["fastnn_model"])
    if not isinstance(description, dict):
        raise ValueError("its description is not a JSON object")
    return ModelFile(int(version), kind, description, tensors)
