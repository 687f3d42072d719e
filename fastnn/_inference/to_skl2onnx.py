"""skl2onnx's parser, shape calculator and converter for fastnn's estimators and steps.

Outputs have the names and the types that skl2onnx gives scikit-learn's own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import helper
from skl2onnx import get_model_alias, update_registered_converter
from skl2onnx.common import data_types
from skl2onnx.common._container import ModelComponentContainer
from skl2onnx.common._topology import Operator, Scope, Variable
from skl2onnx.common.utils import check_input_and_output_types

from fastnn._graph import Graph
from fastnn._inference.definition import ModelDefinition, OutputHead
from fastnn._inference.optimization import optimize_definition
from fastnn._inference.sources import load_definition
from fastnn._inference.to_onnx import convert_classes, write_definition
from fastnn._io.onnx.writer import INT64, ML_DOMAIN, OnnxValue, OnnxWriter, get_tensor_type
from fastnn._types import FLOAT32, FLOAT64, Array, DType

ML_OPERATOR_VERSIONS = {"LabelEncoder": 2, "ZipMap": 1}
INPUT_DTYPES: dict[type, DType] = {
    data_types.FloatTensorType: FLOAT32,
    data_types.DoubleTensorType: FLOAT64,
    data_types.Int64TensorType: INT64,
    data_types.Int32TensorType: np.dtype(np.int32),
    data_types.BooleanTensorType: np.dtype(bool),
    data_types.StringTensorType: np.dtype(object),
}


def _load_definition(estimator: object) -> ModelDefinition:
    if not hasattr(estimator, "get_affine_map"):
        return load_definition(estimator)
    affine_map, graph = estimator.get_affine_map(), Graph()
    graph.outputs = [graph.add_input("x", affine_map.scale.shape)]
    return ModelDefinition(graph, {}, preprocessing=[affine_map])


def _get_float_dtype(variable: Variable) -> DType:
    return FLOAT64 if isinstance(variable.type, data_types.DoubleTensorType) else FLOAT32


def _get_labels(head: OutputHead, class_count: int) -> Array:
    """skl2onnx has only int64 and string labels."""
    if head.classes is None or head.task == "multilabel":
        return np.arange(2 if head.task == "binary" else class_count)
    classes = convert_classes(head.classes).take(range(max(class_count, 2)), mode="clip")
    return classes if classes.dtype == object else classes.astype(INT64)


def create_parser(estimator: object) -> Callable[..., list[Variable]]:
    # Only a registered class may be given options.
    update_registered_converter(
        type(estimator),
        f"Fastnn{type(estimator).__name__}",
        check_inputs,
        convert_operator,
        parser=_parse_estimator,
        options={"zipmap": [True, False], "nocl": [False]},
    )
    return partial(_declare_outputs, estimator)


def _parse_estimator(
    scope: Scope, estimator: object, inputs: list[Variable], custom_parsers: object = None
) -> list[Variable]:
    """Replaces skl2onnx's own parser once the class is registered."""
    operator = scope.declare_local_operator(get_model_alias(type(estimator)), estimator)
    operator.inputs = inputs
    operator.outputs.extend(outputs := _declare_outputs(estimator, scope, inputs))
    return outputs


def _declare_outputs(estimator: object, scope: Scope, inputs: list[Variable]) -> list[Variable]:
    definition = _load_definition(estimator)
    head, graph = definition.head, definition.graph
    if head.task == "multioutput":
        raise ValueError("several multiclass outputs need fastnn.export_onnx instead of skl2onnx")
    float_type = data_types.FloatTensorType
    if _get_float_dtype(inputs[0]) == FLOAT64:
        float_type = data_types.DoubleTensorType
    row_count, width = inputs[0].get_first_dimension(), graph.values[graph.outputs[0]].width
    if head.task in ("raw", "regression"):
        return [scope.declare_local_variable("variable", float_type([row_count, width]))]
    labels = _get_labels(head, width)
    label_type = (
        data_types.Int64TensorType if labels.dtype == INT64 else data_types.StringTensorType
    )
    label_shape = [row_count, width] if head.task == "multilabel" else [row_count]
    outputs = {
        "label": label_type(label_shape),
        "probabilities": float_type([row_count, len(labels)]),
    }
    if scope.get_options(estimator, {"zipmap": True})["zipmap"]:
        mapping = data_types.DictionaryType(label_type([None]), data_types.FloatTensorType())
        outputs = {
            "output_label": outputs["label"],
            "output_probability": data_types.SequenceType(mapping),
        }
    return [scope.declare_local_variable(*item) for item in outputs.items()]


def check_inputs(operator: Operator) -> None:
    """The parser has already set the outputs' shapes."""
    check_input_and_output_types(operator, good_input_types=list(INPUT_DTYPES))


def convert_operator(scope: Scope, operator: Operator, container: ModelComponentContainer) -> None:
    definition = optimize_definition(_load_definition(operator.raw_operator), FLOAT32)
    writer = OnnxWriter(container.target_opset, scope.get_unique_variable_name)
    dtype = _get_float_dtype(operator.inputs[0])
    inputs = [
        OnnxValue(
            variable.full_name, INPUT_DTYPES[type(variable.type)], tuple(variable.type.shape[1:])
        )
        for variable in operator.inputs
    ]
    if definition.encoder is None and len(inputs) > 1:
        columns = [writer.add_cast(value.name, FLOAT64) for value in inputs]
        inputs = [OnnxValue(writer.add("Concat", *columns, axis=1), FLOAT64, ())]
    values = write_definition(writer, definition, inputs).outputs
    for (role, value), variable in zip(values.items(), operator.outputs, strict=True):
        name, output = value.name, variable.full_name
        if role == "label":
            writer.add(
                "Identity",
                name if value.dtype == object else writer.add_cast(name, INT64),
                output=output,
            )
        elif isinstance(variable.type, data_types.SequenceType):
            labels = _get_labels(definition.head, value.shape[0])
            key = "classlabels_int64s" if labels.dtype == INT64 else "classlabels_strings"
            writer.add(f"{ML_DOMAIN}.ZipMap", name, output=output, **{key: labels.tolist()})
        else:
            name = name if value.shape else writer.add("Unsqueeze", name, [1])
            writer.add("Cast", name, output=output, to=get_tensor_type(dtype))
    for name, array in writer.constants.items():
        content = [text.encode() for text in array] if array.dtype == object else array.reshape(-1)
        container.add_initializer(name, get_tensor_type(array.dtype), list(array.shape), content)
    for node in writer.nodes:
        container.add_node(
            node.op_type,
            list(node.input),
            list(node.output),
            op_domain=node.domain,
            op_version=ML_OPERATOR_VERSIONS[node.op_type] if node.domain else writer.opset,
            name=scope.get_unique_operator_name(node.op_type),
            **{
                attribute.name: helper.get_attribute_value(attribute)
                for attribute in node.attribute
            },
        )
