"""Writes a model definition as ONNX nodes: its graph, and then its predictions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn._graph.execution import get_array_dtype
from fastnn._inference.definition import ModelDefinition, OutputHead
from fastnn._inference.files import dump_interface
from fastnn._inference.head import has_probabilities
from fastnn._io.onnx.description import COLUMNS_KEY, DESCRIPTION_KEY, encode_tensors
from fastnn._io.onnx.exporter import write_graph
from fastnn._io.onnx.table_encoder import write_encoder
from fastnn._io.onnx.writer import INT64, OnnxValue, OnnxWriter, get_tensor_type
from fastnn._ops.hierarchical.softmax import HierarchicalSoftmax
from fastnn._types import FLOAT32, Array


class WrittenModel(NamedTuple):
    outputs: dict[str, OnnxValue]  # by public name
    network_inputs: Sequence[OnnxValue]  # which follow the table encoder
    network_output: str  # which the head reads


def write_definition(
    writer: OnnxWriter, definition: ModelDefinition, inputs: Sequence[OnnxValue]
) -> WrittenModel:
    """`definition` was optimized for float32."""
    graph = definition.graph
    if definition.encoder is not None:
        inputs = write_encoder(writer, definition.encoder, inputs)
    names = []
    for source, name in zip(inputs, graph.inputs, strict=True):
        dtype = get_array_dtype(graph.values[name], FLOAT32)
        names.append(source.name if source.dtype == dtype else writer.add_cast(source.name, dtype))
    names = write_graph(writer, graph, definition.parameters, names)
    values = [
        OnnxValue(name, FLOAT32, graph.values[output].shape)
        for name, output in zip(names, graph.outputs, strict=True)
    ]
    return WrittenModel(_write_head(writer, definition.head, values), inputs, names[0])


def _write_head(
    writer: OnnxWriter, head: OutputHead, values: Sequence[OnnxValue]
) -> dict[str, OnnxValue]:
    if len(values) > 1:
        return {f"output_{index}": value for index, value in enumerate(values)}
    if head.task == "raw":
        return {"output": values[0]}
    if head.task == "regression":
        operator = {"exp": "Exp", "logistic": "Sigmoid"}.get(head.link or "", "Identity")
        linked = values[0]._replace(name=writer.add(operator, values[0].name))
        return {"predictions": _reshape_predictions(writer, head, linked)}
    if head.task == "multioutput":
        return _write_multioutput(writer, head, values[0].name)
    return _write_classifier(writer, head, values[0])


def _write_multioutput(writer: OnnxWriter, head: OutputHead, scores: str) -> dict[str, OnnxValue]:
    outputs, stop = {}, 0
    for index, classes in enumerate(head.output_classes):
        start, stop = stop, stop + len(classes)
        part = OnnxValue(writer.add("Slice", scores, [start], [stop], [1]), FLOAT32, classes.shape)
        label = _write_classifier(writer, OutputHead("multiclass", None, classes), part)["label"]
        log_logistics = writer.add("Neg", writer.add("Softplus", writer.add("Neg", part.name)))
        outputs[f"label_{index}"] = label
        outputs[f"probabilities_{index}"] = part._replace(name=writer.add("Softmax", log_logistics))
    return outputs


def _reshape_predictions(writer: OnnxWriter, head: OutputHead, value: OnnxValue) -> OnnxValue:
    shape = head.prediction_shape
    if shape is None:
        shape = () if head.flat else value.shape
    if shape == value.shape:
        return value
    return OnnxValue(writer.add("Reshape", value.name, [0, *shape]), value.dtype, shape)


def convert_classes(classes: Array) -> Array:
    """Integers become int64. Labels that no ONNX type holds, such as dates, become strings."""
    if classes.dtype.kind in "iu" and np.array_equal(classes.astype(INT64), classes):
        return classes.astype(INT64)
    if classes.dtype.kind in "bu" or classes.dtype in (np.float32, np.float64):
        return classes
    if classes.dtype.kind == "f":
        return classes.astype(np.float64)
    return np.array([c.decode() if isinstance(c, bytes) else str(c) for c in classes], object)


def _write_classifier(
    writer: OnnxWriter, head: OutputHead, output: OnnxValue
) -> dict[str, OnnxValue]:
    scores, _, shape = output
    if head.tree is not None:
        scores, shape = _write_tree_scores(writer, head.tree, scores), (head.tree.tree.n_classes,)
    elif head.task == "binary":
        scores, shape = writer.add("Concat", writer.add("Neg", scores), scores, axis=1), (2,)
    if head.task == "multilabel":
        is_positive = writer.add("Greater", scores, 0.5 if head.link == "identity" else 0.0)
        label = OnnxValue(writer.add_cast(is_positive, INT64), INT64, shape)
        label, class_count = _reshape_predictions(writer, head, label), 2
    else:
        label = OnnxValue(writer.add("ArgMax", scores, axis=1, keepdims=0), INT64, ())
        class_count = shape[0]
    if head.classes is not None:
        classes = convert_classes(head.classes).take(range(class_count), mode="clip")
        label = OnnxValue(writer.add("Gather", classes, label.name), classes.dtype, label.shape)
    if not has_probabilities(head):
        return {"label": label, "scores": OnnxValue(scores, FLOAT32, shape)}
    if head.link != "identity":
        scores = writer.add("Softmax" if head.task == "multiclass" else "Sigmoid", scores)
    return {"label": label, "probabilities": OnnxValue(scores, FLOAT32, shape)}


def _write_tree_scores(writer: OnnxWriter, layer: HierarchicalSoftmax, features: str) -> str:
    """Sum the log probabilities along each path, by jumps that double in length."""
    children, class_count = layer.tree.children.reshape(-1), layer.tree.n_classes
    logits = writer.add("Gemm", features, layer.weights, layer.bias, transB=1)
    first_costs = writer.add("Softplus", logits)
    second_costs = writer.add("Softplus", writer.add("Neg", logits))
    root_cost = writer.add("Mul", writer.add("Slice", logits, [0], [1], [1]), 0.0)
    costs = writer.add("Concat", first_costs, second_costs, root_cost, axis=1)
    # Classes and then nodes are numbered together, and the root is last.
    root, positions = len(children), np.argsort(children)
    branches = np.append(positions % 2 * (class_count - 1) + positions // 2, root)
    ancestors = np.append(class_count + positions // 2, root)
    costs = writer.add("Gather", costs, branches.astype(INT64), axis=1)
    while ancestors.min() < root:
        costs = writer.add(
            "Add", costs, writer.add("Gather", costs, ancestors.astype(INT64), axis=1)
        )
        ancestors = ancestors[ancestors]
    return writer.add("Neg", writer.add("Slice", costs, [0], [class_count], [1]))


def create_metadata(
    writer: OnnxWriter, definition: ModelDefinition, written: WrittenModel
) -> dict[str, object]:
    """Return what `compile_model` needs beyond the nodes that it can import."""
    head = definition.head
    maps_labels = head.classes is not None or head.prediction_shape is not None
    if definition.encoder or head.tree or (head.task == "multilabel" and maps_labels):
        description, tensors = dump_interface(definition)
        description |= {
            "inputs": [
                (name, get_tensor_type(dtype), (None, *shape))
                for name, dtype, shape in written.network_inputs
            ],
            "output": written.network_output,
            "tensors": encode_tensors(tensors, writer.constants),
        }
        return {DESCRIPTION_KEY: description}
    return {COLUMNS_KEY: definition.schema.to_json()} if definition.schema else {}
