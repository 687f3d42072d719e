"""Collects ONNX nodes and constants, and writes them as a model file."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from fastnn import __version__
from fastnn._graph.operators.base import require
from fastnn._io.container import FileLike, open_stream
from fastnn._io.onnx.description import CHECKSUM_KEY, DESCRIPTION_KEY, compute_checksum
from fastnn._io.onnx.files import MAX_FILE_SIZE
from fastnn._io.tensor_stream import TensorWriter
from fastnn._types import Array, DType, Shape

DEFAULT_OPSET = 17
MIN_OPSET = 13
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 2
INT64 = np.dtype(np.int64)
BATCH_AXIS_NAME = "batch"

# A value's name, or a constant. A Python float is a float32 scalar, and a list holds int64.
Operand: TypeAlias = "str | Array | float | list[int]"


def get_tensor_type(dtype: DTypeLike) -> int:
    is_text = np.dtype(dtype).kind in "OU"
    return onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class OnnxValue(NamedTuple):
    name: str
    dtype: DType
    shape: Shape  # without the batch axis

    def describe(self) -> onnx.ValueInfoProto:
        shape: list[str | int] = [BATCH_AXIS_NAME, *self.shape]
        return helper.make_tensor_value_info(self.name, get_tensor_type(self.dtype), shape)


class OnnxWriter:
    """`create_name(prefix)` returns a new name for a value."""

    def __init__(
        self, opset: int = DEFAULT_OPSET, create_name: Callable[[str], str] | None = None
    ) -> None:
        require(opset >= MIN_OPSET, f"the target opset must be at least {MIN_OPSET}, got {opset}")
        counter = itertools.count()
        self.opset = opset
        self.create_name = create_name or (lambda prefix: f"fastnn/{prefix}_{next(counter)}")
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}

    def add_operand(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if isinstance(operand, list) else np.float32)
        self.constants[name := self.create_name("constant")] = operand
        return name

    def add(
        self, operator: str, /, *inputs: Operand, output: str | None = None, **attributes: object
    ) -> str:
        """Append a node, and return its output's name. `operator` may start with a domain."""
        domain, _, op_type = operator.rpartition(".")
        name = self.create_name(op_type)
        names = list(map(self.add_operand, inputs))
        node = helper.make_node(op_type, names, [output or name], name, domain=domain or None)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self.nodes.append(node)
        return output or name

    def add_cast(self, x: str, dtype: DTypeLike) -> str:
        return self.add("Cast", x, to=get_tensor_type(dtype))

    def _rename_input(self, name: str, inputs: Sequence[OnnxValue]) -> str:
        new_name = f"{name}_input"
        while any(value.name == new_name for value in inputs):
            new_name += "_"
        for node in self.nodes:
            node.input[:] = [new_name if source == name else source for source in node.input]
        return new_name

    def write_model(
        self,
        file: FileLike,
        inputs: Sequence[OnnxValue],
        outputs: Mapping[str, OnnxValue],
        metadata: Mapping[str, object],
    ) -> None:
        """`outputs` has the public names as keys, and `metadata` JSON values."""
        # A table's column may have the name of an output.
        inputs = list(inputs)
        for index, value in enumerate(inputs):
            if value.name in outputs:
                inputs[index] = value._replace(name=self._rename_input(value.name, inputs))
        results = [
            value._replace(name=self.add("Identity", value.name, output=name))
            for name, value in outputs.items()
        ]
        used_names = {name for node in self.nodes for name in node.input}
        constants = {name: array for name, array in self.constants.items() if name in used_names}
        size = sum(array.nbytes for array in constants.values())
        require(
            size <= MAX_FILE_SIZE, f"the weights take {size} bytes, but ONNX allows {MAX_FILE_SIZE}"
        )
        tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        opsets = [helper.make_opsetid("", self.opset)]
        if any(node.domain == ML_DOMAIN for node in self.nodes):
            opsets.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
        described_inputs, described_outputs = (
            [v.describe() for v in values] for values in (inputs, results)
        )
        model = helper.make_model(
            helper.make_graph(self.nodes, "fastnn", described_inputs, described_outputs, tensors),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="fastnn",
            producer_version=__version__,
        )
        properties = {key: json.dumps(value) for key, value in metadata.items()}
        if DESCRIPTION_KEY in metadata:
            properties[CHECKSUM_KEY] = compute_checksum(model.graph)
        helper.set_model_props(model, properties)
        content = model.SerializeToString()
        with open_stream(file, "write") as stream:
            TensorWriter(stream).write_bytes(content)
