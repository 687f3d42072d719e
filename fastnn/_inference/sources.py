"""Selects the importer for a model. Each importer loads its library only when it is needed."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from fastnn._inference.definition import ModelDefinition
from fastnn._io.container import FileLike, is_safetensors_file
from fastnn._types import Array

if TYPE_CHECKING:
    import onnx
    import torch


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """No instance can exist before its module is imported."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


def is_torch_module(source: object) -> bool:
    return _is_instance(source, "torch.nn", "Module")


def load_definition(source: object, example_inputs: Sequence[Array] = ()) -> ModelDefinition:
    """`example_inputs` give a PyTorch module's input shapes and types."""
    if hasattr(type(source), "get_model_definition"):
        return cast(ModelDefinition, source.get_model_definition())  # type: ignore[attr-defined]
    if is_torch_module(source):
        return _trace_module(cast("torch.nn.Module", source), example_inputs)
    if _is_instance(source, "sklearn.base", "BaseEstimator"):
        from fastnn._inference.from_sklearn import convert_estimator

        return convert_estimator(source, load_definition)
    if isinstance(source, (str, os.PathLike)) and is_safetensors_file(source):
        raise ValueError(
            f"{source} is a safetensors file, not an ONNX file; open fastnn's own files with "
            "Network.load or CompiledModel.load"
        )
    is_file = isinstance(source, (str, os.PathLike)) or hasattr(source, "read")
    if is_file or _is_instance(source, "onnx", "ModelProto"):
        from fastnn._inference.from_onnx import load_onnx_definition

        return load_onnx_definition(cast("FileLike | onnx.ModelProto", source))
    raise TypeError(
        "source must be a Network, an MLP or a pipeline, a PyTorch module, or an ONNX model or its "
        f"path, got {type(source).__name__}"
    )


def _trace_module(module: torch.nn.Module, example_inputs: Sequence[Array]) -> ModelDefinition:
    import torch

    from fastnn.torch._tracing import trace_module

    row_shapes = [array.shape[1:] for array in example_inputs] or None
    float_dtype = next((p.dtype for p in module.parameters()), torch.float32)
    has_indices = any(isinstance(child, torch.nn.Embedding) for child in module.modules())
    input_dtypes = [
        torch.int64 if has_indices and array.dtype.kind in "iu" else float_dtype
        for array in example_inputs
    ] or None
    return ModelDefinition(*trace_module(module, row_shapes, input_dtypes))
