"""The safetensors layout on a binary stream, with a running CRC-32.

The safetensors package (0.8) cannot replace this module:

- Under an address-space limit, `save` aborts the process and `load` hangs. They are its only
  interface for file objects.
- `save_file` replaces a FIFO, and accepts no open file to which a checksum could be appended.
- `safe_open` ends in SIGBUS if the file is truncated meanwhile. Its "pread" backend does not map
  the file, but also needs a path, and gives no access to the header bytes that the checksum covers.
- It refuses the headers above 100 MB that format 1 allowed.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fastnn._types import Array, DType, Shape

CHUNK_SIZE = 2**20  # bytes per read or write
MAX_AXIS_COUNT = 32
MAX_ELEMENT_COUNT = 2**48
METADATA_KEY = "__metadata__"

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{
        f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
        for kind in "iu"
        for size in (1, 2, 4, 8)
    },
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorEntry(NamedTuple):
    """A tensor's header entry. The offsets count from the end of the header."""

    start: int
    end: int
    name: str
    dtype: DType
    shape: Shape


def validate_shape(name: str, value: object, min_size: int = 1) -> Shape:
    """Convert a JSON list to a shape of at most 32 axes and 2**48 elements."""
    if not (
        isinstance(value, list)
        and len(value) <= MAX_AXIS_COUNT
        and all(type(size) is int and min_size <= size <= MAX_ELEMENT_COUNT for size in value)
        and math.prod(value) <= MAX_ELEMENT_COUNT
    ):
        raise ValueError(
            f"{name} must be a list of at most {MAX_AXIS_COUNT} sizes, each at least {min_size}, "
            "with a product of at most 2**48"
        )
    return tuple(value)


def encode_header(metadata: dict[str, str], tensors: Mapping[str, Array]) -> bytes:
    """Return the JSON header for `tensors` in their order, padded to a multiple of 8 bytes."""
    header: dict[str, object] = {METADATA_KEY: metadata}
    offset = 0
    for name, array in tensors.items():
        dtype_name = _DTYPE_NAMES.get(array.dtype.newbyteorder("<"))
        if dtype_name is None:
            raise TypeError(f"tensor {name!r} has dtype {array.dtype}, which cannot be saved")
        offsets = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": dtype_name, "shape": array.shape, "data_offsets": offsets}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    return encoded + b" " * (-len(encoded) % 8)


def parse_entries(header: Mapping[str, Any]) -> list[TensorEntry]:
    """Return the entries in file order, after checking that they have no gap or overlap."""
    entries = []
    for name, entry in header.items():
        shape = validate_shape(f"the shape of tensor {name!r:.80}", entry["shape"], 0)
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"tensor {name!r:.80} has the unknown dtype {entry['dtype']!r:.40}")
        start, end = entry["data_offsets"]
        entries.append(TensorEntry(start, end, name, DTYPES[entry["dtype"]], shape))
    entries.sort(key=lambda entry: (entry.start, entry.end))
    offset = 0
    for entry in entries:
        size = math.prod(entry.shape) * entry.dtype.itemsize
        if (entry.start, entry.end) != (offset, offset + size):
            raise ValueError(f"the offsets of tensor {entry.name!r:.80} do not match its shape")
        offset += size
    return entries


class TensorWriter:
    """Writes bytes and arrays. `checksum` covers everything written so far."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.checksum = 0

    def write_bytes(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        while data:  # an unbuffered file may accept only a part
            count = self.file.write(data)
            data = b"" if count is None else data[count:]

    def write_array(self, array: Array) -> None:
        """Write in C order and little-endian, with at most one chunk of temporary memory."""
        chunks = np.nditer(
            array,
            flags=["external_loop", "buffered", "zerosize_ok"],
            op_dtypes=[array.dtype.newbyteorder("<")],
            order="C",
            buffersize=CHUNK_SIZE // array.itemsize,
        )
        for chunk in chunks:
            self.write_bytes(np.asarray(chunk).tobytes())


class TensorReader:
    """Reads bytes and arrays. `checksum` covers everything read so far.

    A size stated in the file is never allocated before that much data is known to exist.
    """

    def __init__(self, file: BinaryIO, available_size: int | None) -> None:
        self.file = file
        self.available_size = available_size
        self.checksum = 0

    def _read_chunk(self, remaining_size: int) -> bytes:
        chunk = self.file.read(min(remaining_size, CHUNK_SIZE))
        if not chunk:
            raise ValueError("it is truncated")
        self.checksum = zlib.crc32(chunk, self.checksum)
        return chunk

    def read_bytes(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            data += self._read_chunk(size - len(data))
        return data

    def read_array(self, entry: TensorEntry) -> Array:
        size = entry.end - entry.start
        if self.available_size is None:
            data = np.frombuffer(self.read_bytes(size), np.uint8)
        elif entry.end > self.available_size:
            raise ValueError("it is truncated")
        else:
            data, offset = np.empty(size, np.uint8), 0
            while offset < size:
                chunk = self._read_chunk(size - offset)
                data.data[offset : offset + len(chunk)] = chunk
                offset += len(chunk)
        array = data.view(entry.dtype).reshape(entry.shape)
        return array.astype(entry.dtype.newbyteorder("="), copy=False)
