"""A model definition from an ONNX file: which outputs are values, and which are their labels."""

from __future__ import annotations

import json

import numpy as np
import onnx

from fastnn._data.labels import convert_labels, find_classes
from fastnn._data.tables import ColumnSchema
from fastnn._graph.operators.base import require
from fastnn._inference.definition import ModelDefinition, OutputHead
from fastnn._inference.files import restore_interface
from fastnn._io.container import FileLike, ModelFile
from fastnn._io.onnx.description import COLUMNS_KEY
from fastnn._io.onnx.import_state import ImportState, Labels, MergedBatch, Tensor
from fastnn._io.onnx.importer import Outputs, import_model
from fastnn._types import FLOAT32

REGRESSION_OUTPUT_NAMES = ("predictions", "variable")  # of export_onnx and of skl2onnx


def load_onnx_definition(source: FileLike | onnx.ModelProto) -> ModelDefinition:
    return import_model(source, _create_definition)


def _create_definition(
    state: ImportState, outputs: Outputs, metadata: dict[str, str], content: ModelFile | None
) -> ModelDefinition:
    values = {
        name: output
        for name, output in outputs.items()
        if isinstance(output, MergedBatch)
        or (isinstance(output, Tensor) and output.kind == "float")
    }
    labels = [output for name, output in outputs.items() if name not in values]
    require(
        not labels or len(labels) == len(values) == 1,
        "an ArgMax or integer output is supported only as the label of one float output",
    )
    (name, first), *others = values.items()
    require(
        not any(isinstance(output, MergedBatch) for output in values.values())
        or not (others or labels),
        "only a model's single output may be reshaped across the batch axis",
    )
    shape = state.get_shape(first.name)
    output_shape = (-1, *first.shape) if isinstance(first, MergedBatch) else None
    if labels:
        head = _create_classifier_head(state, first.name, "prob" in name.lower(), labels[0])
    elif name in REGRESSION_OUTPUT_NAMES and not others:
        is_flat = name == "variable" and shape == (1,)  # skl2onnx writes a vector as a column
        head = OutputHead("regression", "identity", flat=is_flat, output_shape=output_shape)
    else:
        head = OutputHead(output_shape=output_shape)
    graph = state.graph.extract([output.name for output in values.values()], keeps_inputs=True)
    arrays = {parameter: state.arrays[parameter] for parameter in graph.parameters}
    if content:
        return restore_interface(content, graph, arrays, FLOAT32)
    columns = metadata.get(COLUMNS_KEY)
    schema = None if columns is None else ColumnSchema.from_json(json.loads(columns))
    return ModelDefinition(graph, arrays, head, schema)


def _create_classifier_head(
    state: ImportState, output: str, is_probability: bool, label: Tensor | Labels | MergedBatch
) -> OutputHead:
    """The label must follow from the float output, or from the scores that it is monotonic in."""
    producer = state.producers.get(output)
    logits = state.find_argument(output, "logistic")
    is_softmax = producer is not None and producer.operator == "softmax"
    if isinstance(label, Labels):
        scores = [output, logits, state.find_argument(output, "log_softmax")]
        scores += producer.inputs if producer and is_softmax else ()
        require(label.scores in scores, "the label output does not follow from the float output")
        classes = convert_labels("the class labels", label.classes)
        find_classes("the class labels", classes, advice="")
        has_probabilities = is_probability or is_softmax
        return OutputHead("multiclass", "identity" if has_probabilities else None, classes)

    compared = state.find_argument(label.name, "greater")
    threshold = state.producers[label.name].attributes["low"] if compared else np.nan
    if (compared, threshold) == (output, 0):
        return OutputHead("multilabel")
    require(
        (compared, threshold) in ((output, 0.5), (logits, 0)),
        "the integer output does not follow from the float output",
    )
    return OutputHead("multilabel", "identity")
