"""Metadata that describes the parts of an exported file that the importer has no operators for.

The nodes of a table encoder or a class tree are not imported. The description gives those parts as
a model file does, and names the values between which the network lies.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from fastnn._io.container import FORMAT_VERSION, ModelFile
from fastnn._io.onnx.files import TensorLoader
from fastnn._ops.scalars import validate_choice
from fastnn._types import Array

COLUMNS_KEY = "fastnn_columns"  # a table's column names, in a file without a description
DESCRIPTION_KEY, CHECKSUM_KEY = "fastnn_model", "fastnn_graph_checksum"


def compute_checksum(graph: onnx.GraphProto) -> str:
    return str(zlib.crc32(graph.SerializeToString(deterministic=True)))


def encode_tensors(
    tensors: Mapping[str, Array], constants: Mapping[str, Array]
) -> dict[str, object]:
    """Map each tensor to the name of its ONNX constant, or else to its integer type and values."""
    names = {id(array): name for name, array in constants.items()}
    return {key: names.get(id(a)) or [a.dtype.name, a.tolist()] for key, a in tensors.items()}


def extract_network(
    model: onnx.ModelProto, metadata: Mapping[str, str], loader: TensorLoader
) -> tuple[onnx.ModelProto, ModelFile | None]:
    """Return the network alone and the description, if there is one and the graph is unmodified."""
    graph = model.graph
    if DESCRIPTION_KEY not in metadata or metadata.get(CHECKSUM_KEY) != compute_checksum(graph):
        return model, None
    description: dict[str, Any] = json.loads(metadata[DESCRIPTION_KEY])
    inputs = [helper.make_tensor_value_info(*fields) for fields in description["inputs"]]
    input_names, used_names, nodes = {value.name for value in inputs}, {description["output"]}, []
    for node in reversed(graph.node):
        if used_names.intersection(node.output) - input_names:
            nodes.append(node)
            used_names.update(node.input)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    network = helper.make_graph(
        nodes[::-1],
        graph.name,
        inputs,
        [helper.make_empty_tensor_value_info(description["output"])],
        [tensor for name, tensor in constants.items() if name in used_names],
    )
    tensors = {
        key: loader.load_tensor(constants.pop(entry))
        if isinstance(entry, str)
        else np.array(entry[1], validate_choice("a tensor's type", entry[0], ("int32", "int64")))
        for key, entry in description["tensors"].items()
    }
    content = ModelFile(FORMAT_VERSION, "", description, tensors)
    return helper.make_model(network, opset_imports=model.opset_import), content
