"""Compiled models in model files. Weights are stored unpacked, so a file opens on any CPU."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from fastnn._data.labels import LabelEncoder
from fastnn._data.tables import ColumnSchema
from fastnn._graph import Graph, get_operator
from fastnn._graph.execution import get_array_dtype
from fastnn._graph.operators.base import require
from fastnn._graph.operators.inference_linear import InferenceLinear
from fastnn._inference.calibration import CalibrationReport, LayerCalibration
from fastnn._inference.definition import ModelDefinition, OutputHead
from fastnn._inference.int8 import Int8Weight, fits_kernel
from fastnn._inference.quantization import PRECISIONS, Bf16Weight, QuantizedModel, ReducedWeight
from fastnn._io.container import MAX_ROW_SIZE, FileLike, ModelFile, add_prefix, write_model_file
from fastnn._io.tensor_stream import validate_shape
from fastnn._types import FLOAT32, FLOAT64, Array, DType

FILE_KIND = "CompiledModel"
HEAD_FIELDS = ("task", "link", "flat", "prediction_shape", "output_shape")
LINKS_BY_TASK = {
    "raw": (None,),
    "regression": ("identity", "exp", "logistic"),
    "multiclass": (None, "softmax", "identity"),
    "binary": (None, "logistic"),
    "multilabel": (None, "logistic", "identity"),
    "multioutput": ("logistic",),
}


def save_model(file: FileLike, model: QuantizedModel, report: CalibrationReport | None) -> None:
    description, tensors = dump_interface(model.definition)
    tensors |= add_prefix("parameter.", model.definition.parameters)
    for name, weight in model.reduced_weights.items():
        tensors |= {f"{field}.{name}": array for field, array in weight._asdict().items()}
    description |= {
        "precision": model.precision,
        "graph": model.definition.graph.to_json(),
        "calibration": report and asdict(report),
    }
    write_model_file(file, FILE_KIND, description, tensors)


def dump_interface(definition: ModelDefinition) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the description and tensors of the columns, the table encoder and the head."""
    head, tensors = definition.head, {}
    description: dict[str, Any] = {
        "head": {name: getattr(head, name) for name in HEAD_FIELDS},
        "columns": definition.schema and definition.schema.to_json(),
    }
    if head.output_classes:
        description["output_classes"] = [LabelEncoder(c).to_json() for c in head.output_classes]
    if head.classes is not None:
        classes, tensors["class_order"] = np.unique(head.classes, return_inverse=True)
        description["classes"] = LabelEncoder(classes).to_json()
    if head.tree is not None:
        tree = {
            "children": head.tree.tree.children,
            "weight": head.tree.weights,
            "bias": head.tree.bias,
        }
        tensors |= add_prefix("tree.", tree)
    if definition.encoder is not None:
        description["encoder"], arrays = definition.encoder.dump()
        tensors |= add_prefix("encoder.", arrays)
    return description, tensors


def restore_model(content: ModelFile) -> tuple[QuantizedModel, CalibrationReport | None]:
    """Validates everything that the kernels trust."""
    description = content.description
    precision = description["precision"]
    require(precision in PRECISIONS, f"unknown precision {precision!r:.40}")
    dtype = FLOAT64 if precision == "float64" else FLOAT32
    graph = Graph.from_json(description["graph"])
    _check_graph(graph)
    arrays: dict[str, Array] = {}
    reduced_weights: dict[str, ReducedWeight] = {}
    for name, spec in graph.parameters.items():
        if precision in ("bf16", "int8") and f"parameter.{name}" not in content.tensors:
            reduced_weights[name] = _pop_reduced_weight(content, name, spec.shape, precision)
        else:
            array_dtype = get_array_dtype(graph.values[name], dtype)
            arrays[name] = content.pop_tensor(f"parameter.{name}", spec.shape, array_dtype)
    layer_weights = [
        node.inputs[1]
        for node in graph.nodes
        if node.inputs[1:2]
        and node.inputs[1] in reduced_weights
        and not node.attributes["transposed"]
    ]
    require(sorted(layer_weights) == sorted(reduced_weights), "each reduced weight needs one layer")

    if (report := description["calibration"]) is not None:
        layers = tuple(LayerCalibration(**layer) for layer in report["layers"])
        report = CalibrationReport(**{**report, "layers": layers})
    definition = restore_interface(content, graph, arrays, dtype)
    return QuantizedModel(definition, precision, reduced_weights), report


def restore_interface(
    content: ModelFile, graph: Graph, arrays: dict[str, Array], dtype: DType
) -> ModelDefinition:
    """Invert `dump_interface`, whose tensors must be all that `content` still holds."""
    description, head, encoder = content.description, _restore_head(content, graph, dtype), None
    if "encoder" in description:
        from fastnn._data.encoder import TableEncoder

        encoder = TableEncoder.restore(description["encoder"], content.pop_prefixed("encoder."))
        widths = [(count,) for count in (encoder.feature_count, encoder.category_count) if count]
        shapes = [graph.values[name].shape for name in graph.inputs]
        require(shapes == widths, "the table encoder does not fit the graph's inputs")
    content.check_consumed()
    columns = description["columns"]
    schema = None if columns is None else ColumnSchema.from_json(columns)
    return ModelDefinition(graph, arrays, head, schema, encoder)


def _check_graph(graph: Graph) -> None:
    require(graph.inputs and graph.outputs, "the graph needs an input and an output")
    for name in (*graph.inputs, *graph.outputs):
        value = graph.values[name]
        require(value.batched and value.element_type != "csr", f"{name!r:.80} is not a dense batch")
    for node in graph.nodes:
        operator = get_operator(node.operator)
        require(
            operator.is_row_wise(node.attributes) and not isinstance(operator, InferenceLinear),
            f"a compiled model cannot contain a {node.operator} node",
        )
    for name in graph.values.keys() - graph.parameters.keys():
        size = graph.values[name].size
        require(size <= MAX_ROW_SIZE, f"{name!r:.80} has {size} elements, above {MAX_ROW_SIZE}")


def _pop_reduced_weight(
    content: ModelFile, name: str, shape: tuple[int, ...], precision: str
) -> ReducedWeight:
    require(len(shape) == 2, f"the weight {name!r:.80} must be a matrix")
    if precision == "bf16":
        return Bf16Weight(content.pop_tensor(f"bits.{name}", shape, np.uint16))
    weight = Int8Weight(
        content.pop_tensor(f"levels.{name}", shape, np.int8),
        content.pop_tensor(f"scales.{name}", shape[1:], FLOAT32),
    )
    require(fits_kernel(weight), f"the int8 weight {name!r:.80} would overflow the kernel's sums")
    return weight


def _restore_head(content: ModelFile, graph: Graph, dtype: DType) -> OutputHead:
    fields, shape = content.description["head"], graph.values[graph.outputs[0]].shape
    task, link, output_shape = fields["task"], fields["link"], fields["output_shape"]
    require(link in LINKS_BY_TASK[task], f"the task {task} has no link {link!r:.40}")
    needs_matrix = task in ("multiclass", "binary") or fields["flat"]
    require(len(shape) == 1 or not needs_matrix, f"the output shape {shape} does not fit {task}")
    class_count, classes, tree = shape[0] if task == "multiclass" else None, None, None
    if "tree.children" in content.tensors:
        from fastnn._ops.hierarchical.softmax import HierarchicalSoftmax

        children = content.pop_tensor("tree.children", (None, 2), np.int32)
        weight = content.pop_tensor("tree.weight", (len(children), *shape), dtype)
        bias = content.pop_tensor("tree.bias", (len(children),), dtype)
        tree, class_count = HierarchicalSoftmax.from_arrays(children, weight, bias), len(bias) + 1
    if "classes" in content.description:
        encoder = LabelEncoder.from_json(content.description["classes"])
        order = content.pop_tensor("class_order", (class_count,), np.intp)
        require(len(order) <= 2 * len(encoder.classes) + 1024, "too many classes are repeated")
        classes = encoder.decode(order)
    if output_shape is not None:
        output_shape = (-1, *map(int, output_shape[1:17]))
        is_valid = min(output_shape[1:], default=1) > 0
        require(
            is_valid and math.prod(shape) % math.prod(output_shape) == 0, "invalid output_shape"
        )
    if (prediction_shape := fields["prediction_shape"]) is not None:
        prediction_shape = validate_shape("prediction_shape", prediction_shape)
        require(math.prod(prediction_shape) == math.prod(shape), "invalid prediction_shape")
    output_classes: tuple[Array, ...] = ()
    if task == "multioutput":
        encoders = map(LabelEncoder.from_json, content.description["output_classes"])
        output_classes = tuple(encoder.classes for encoder in encoders)
        require(shape == (sum(map(len, output_classes)),), "output_classes do not fit the output")
    flat = bool(fields["flat"])
    return OutputHead(
        task, link, classes, flat, tree, prediction_shape, output_shape, output_classes
    )
