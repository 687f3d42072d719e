"""Lowers an ONNX model to a graph. Unsupported operators and attributes are refused by name."""

from __future__ import annotations

import inspect
import os
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto, helper

from fastnn._graph.graph import MAX_NODE_COUNT
from fastnn._graph.operators.base import require
from fastnn._io.container import CONTENT_ERRORS, MAX_ROW_SIZE, FileLike, ModelFile
from fastnn._io.onnx import import_math, import_shapes
from fastnn._io.onnx.description import extract_network
from fastnn._io.onnx.files import TensorLoader, get_type_name, parse_model
from fastnn._io.onnx.import_state import (
    CONVERTERS,
    ImportState,
    Labels,
    MergedBatch,
    Operand,
    Tensor,
)
from fastnn._types import Array

__all__ = ["import_math", "import_model"]

CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
Model = TypeVar("Model")
Outputs: TypeAlias = dict[str, Tensor | Labels | MergedBatch]


def import_model(
    source: FileLike | onnx.ModelProto,
    restore: Callable[[ImportState, Outputs, dict[str, str], ModelFile | None], Model],
) -> Model:
    """Return `restore(state, outputs by name, metadata, description)`.

    `state.graph` has no outputs yet. With a description, it holds only the network.
    Malformed or unsupported content, also where `restore` detects it, raises a ValueError.
    """
    directory = Path(source).parent if isinstance(source, (str, os.PathLike)) else None
    try:
        model = source if isinstance(source, onnx.ModelProto) else parse_model(source)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        loader = TensorLoader(directory)
        model, content = extract_network(model, metadata, loader)
        return restore(*_convert_model(model, loader), metadata, content)
    except (*CONTENT_ERRORS, MemoryError) as error:
        name = "the ONNX model" if directory is None else source
        cause = "it does not fit in memory" if isinstance(error, MemoryError) else error
        raise ValueError(f"{name} cannot be imported: {cause!s:.800}") from None


def _get_operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _convert_model(model: onnx.ModelProto, loader: TensorLoader) -> tuple[ImportState, Outputs]:
    graph, opset = model.graph, _get_opset(model)
    require(graph.output, "it has no graph outputs")
    require(not graph.sparse_initializer, "sparse_initializer is not supported")
    count = len(graph.node) + len(graph.initializer) + len(graph.input) + len(graph.output)
    require(count <= MAX_NODE_COUNT, f"it has {count} nodes and tensors, above {MAX_NODE_COUNT}")
    if unsupported := set(map(_get_operator_name, graph.node)) - {"Constant", *CONVERTERS}:
        raise ValueError(f"unsupported operators: {', '.join(sorted(unsupported))}")

    operands: dict[str, Operand] = {
        tensor.name: loader.load_tensor(tensor) for tensor in graph.initializer
    }
    nodes = []
    for node in graph.node:
        if _get_operator_name(node) == "Constant":
            operands[node.output[0]] = _load_constant(node, loader)
        else:
            nodes.append(node)
    state = ImportState(opset, loader.byte_count)
    _add_inputs(state, graph, operands)
    for node in nodes:
        try:
            _convert_node(state, node, operands, model)
        except CONTENT_ERRORS as error:
            raise ValueError(f"{node.op_type} node {node.name!r:.80}: {error!s:.500}") from None

    outputs = {}
    for output in graph.output:
        operand = _get_operand(operands, output.name)
        if isinstance(operand, np.ndarray):
            raise ValueError(f"the output {output.name!r:.80} is a constant")
        outputs[output.name] = operand
    return state, outputs


def _get_opset(model: onnx.ModelProto) -> int:
    newest = onnx.defs.onnx_opset_version()
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    require(model.opset_import, "it declares no opset")
    opset = max(versions, default=newest)
    require(opset <= newest, f"its opset is {opset}, but the onnx package knows only {newest}")
    return opset


def _load_constant(node: onnx.NodeProto, loader: TensorLoader) -> Array:
    names = [attribute.name for attribute in node.attribute]
    if names == ["value"]:
        return loader.load_tensor(node.attribute[0].t)
    is_supported = len(names) == 1 and names[0] in CONSTANT_TYPES
    require(is_supported, f"Constant has the unsupported attributes {names!s:.200}")
    return np.array(helper.get_attribute_value(node.attribute[0]), CONSTANT_TYPES[names[0]])


def _add_inputs(state: ImportState, graph: onnx.GraphProto, operands: dict[str, Operand]) -> None:
    is_cast_to_float: defaultdict[str, list[bool]] = defaultdict(list)  # for each use
    for node in graph.node:
        targets = [attribute.i for attribute in node.attribute if attribute.name == "to"]
        for name in node.input:
            is_cast_to_float[name].append(any(to in import_shapes.FLOAT_TYPES for to in targets))
    for value in graph.input:
        if value.name in operands:
            continue
        label, tensor_type = f"the input {value.name!r:.80}", value.type.tensor_type
        is_index = tensor_type.elem_type in import_shapes.INDEX_TYPES
        require(
            is_index or tensor_type.elem_type in import_shapes.FLOAT_TYPES,
            f"{label} has the unsupported type {get_type_name(tensor_type.elem_type)}",
        )
        batch_size, *shape = [axis.dim_value for axis in tensor_type.shape.dim] or [-1]
        require(
            batch_size >= 0 and min(shape, default=1) > 0,
            f"{label} must have a batch axis, and a fixed length in every other axis",
        )
        if state.graph.inputs and batch_size and state.static_batch_size:
            require(batch_size == state.static_batch_size, f"{label} has another batch size")
        state.static_batch_size = batch_size or state.static_batch_size
        is_index = is_index and not all(is_cast_to_float[value.name])
        name = state.graph.add_input(value.name, shape, "index" if is_index else "float")
        size = state.graph.values[name].size
        require(size <= MAX_ROW_SIZE, f"{label} has {size} elements per row, above {MAX_ROW_SIZE}")
        state.reserve_bytes(16 * size)  # a scale and a shift in float64
        operands[name] = Tensor(name, "index" if is_index else "float")


def _get_operand(operands: dict[str, Operand], name: str) -> Operand:
    require(name in operands, f"{name!r:.80} is undefined, or is an unsupported optional output")
    return operands[name]


@cache
def _get_attribute_names(operator: str) -> list[str]:
    return inspect.getfullargspec(CONVERTERS[operator]).kwonlyargs


def _convert_attribute(attribute: AttributeProto) -> object:
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode()
    return helper.get_attribute_value(attribute)


def _convert_node(
    state: ImportState, node: onnx.NodeProto, operands: dict[str, Operand], model: onnx.ModelProto
) -> None:
    operator = _get_operator_name(node)
    for attribute in node.attribute:
        is_supported = attribute.name in _get_attribute_names(operator)
        require(is_supported, f"the attribute {attribute.name!r:.80} is not supported")
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {entry.domain: entry.version for entry in model.opset_import[:16]}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        raise ValueError(error) from None
    attributes = {attribute.name: _convert_attribute(attribute) for attribute in node.attribute}
    inputs = [_get_operand(operands, name) if name else None for name in node.input]
    state.operator, state.output_count = node.op_type, len(node.output)
    results = CONVERTERS[operator](state, *inputs, **attributes)
    for name, result in zip(node.output, results if isinstance(results, list) else [results]):  # noqa: B905
        require(name not in operands, f"{name!r:.80} is defined twice")
        operands[name] = result
