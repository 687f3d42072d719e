"""`export_onnx`."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from fastnn._inference.compiled_model import load_source
from fastnn._inference.optimization import optimize_definition
from fastnn._io.container import FileLike
from fastnn._types import FLOAT32, FLOAT64


def export_onnx(
    source: object,
    path: FileLike,
    *,
    input_dtype: DTypeLike = "float32",
    example_input: object = None,
) -> None:
    """Write a trained model, with its preprocessing, as an ONNX file.

    The file computes in float32. Its input "x" has shape (rows, features); a classifier's outputs
    are "label" and "probabilities" ("scores" if it has none), a regressor's is "predictions", and
    any other model's is "output". Several multiclass outputs give "label_0", "probabilities_0",
    "label_1" and so on.

    A Tabular estimator has one input of shape (rows, 1) per column that it reads, by the column's
    name: strings for categories, float64 seconds (since 1970, UTC) for dates and durations, and
    `input_dtype` for numbers. NaN and "" are missing values. The opset is 17, or 20 with strings.

    Parameters
    ----------
    source : model, path or binary file object
        Any model that `compile_model` takes, or a `CompiledModel`.
    path : path or binary file object
        A path is replaced atomically.
    input_dtype : {"float32", "float64"}
        The type of the file's float inputs. With float64, features whose mean is far above their
        spread are scaled before they are rounded.
    example_input : array or tuple of arrays, optional
        A batch that gives a PyTorch module's input shapes and types, if its first layer does not.

    Raises
    ------
    ImportError
        If the `onnx` package is missing: install `fastnn-kernels[onnx]`.
    TypeError, ValueError
        As `compile_model`, and ValueError if the weights exceed ONNX's limit of 2 GiB.
    """
    from fastnn._inference.to_onnx import create_metadata, write_definition
    from fastnn._io.onnx.table_encoder import STRING_OPSET, TEXT, describe_columns
    from fastnn._io.onnx.writer import DEFAULT_OPSET, INT64, OnnxValue, OnnxWriter

    if (dtype := np.dtype(input_dtype)) not in (FLOAT32, FLOAT64):
        raise ValueError(f"input_dtype must be float32 or float64, got {dtype}")
    definition = optimize_definition(load_source(source, example_input), FLOAT32)
    graph = definition.graph
    inputs = [
        OnnxValue(
            f"x_{index}" if len(graph.inputs) > 1 else "x",
            INT64 if graph.values[name].element_type == "index" else dtype,
            graph.values[name].shape,
        )
        for index, name in enumerate(graph.inputs)
    ]
    if definition.encoder is not None:
        inputs = describe_columns(definition.encoder, dtype)
    writer = OnnxWriter(STRING_OPSET if any(v.dtype == TEXT for v in inputs) else DEFAULT_OPSET)
    written = write_definition(writer, definition, inputs)
    writer.write_model(path, inputs, written.outputs, create_metadata(writer, definition, written))
