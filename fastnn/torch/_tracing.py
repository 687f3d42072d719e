"""Lowers a whole module to a graph, for inference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from fastnn._graph import Graph
from fastnn._types import Array, Shape
from fastnn.torch._tracer import Tracer, UnsupportedOperation, require

__all__ = ["UnsupportedOperation", "trace_module"]

# A `forward` that computes with the batch size gives two different graphs for these.
TRACED_BATCH_SIZES = (251, 257)


def trace_module(
    module: nn.Module,
    row_shapes: Sequence[Shape] | None = None,
    input_dtypes: Sequence[torch.dtype] | None = None,
) -> tuple[Graph, dict[str, Array]]:
    """Returns the graph of `module` in evaluation mode, and a copy of each parameter by name.

    `row_shapes` has each input's shape without the batch axis. By default there is one input, with
    the width of the first layer and the dtype of the parameters. The module's `forward` must return
    a tensor, or a tuple or list of them. Raises UnsupportedOperation, which names the operation.
    """
    module = getattr(module, "_orig_mod", module)  # of torch.compile's wrapper
    if row_shapes is None:
        row_shapes = [(_infer_input_width(module),)]
    if input_dtypes is None:
        dtypes = (p.dtype for p in module.parameters() if p.is_floating_point())
        input_dtypes = [next(dtypes, torch.float32)] * len(row_shapes)
    modes = {child: child.training for child in module.modules()}
    try:
        for child in modes:
            child.training = False
        (graph, arrays), (other_graph, other_arrays) = (
            _trace_batch(module, [(batch_size, *shape) for shape in row_shapes], input_dtypes)
            for batch_size in TRACED_BATCH_SIZES
        )
    finally:
        for child, training in modes.items():
            child.training = training
    require(
        graph.to_json() == other_graph.to_json()
        and all(np.array_equal(a, other_arrays[n], equal_nan=True) for n, a in arrays.items()),
        "forward depends on the batch size, or is random in evaluation mode",
    )
    return graph, {name: array.copy() for name, array in arrays.items()}


def _trace_batch(
    module: nn.Module, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]
) -> tuple[Graph, dict[str, Array]]:
    tracer = Tracer(is_for_inference=True)
    symbols = [tracer.create_symbol(*pair) for pair in zip(shapes, dtypes, strict=True)]
    for symbol, dtype in zip(symbols, dtypes, strict=True):
        tracer.read(symbol.operand, True, "float" if dtype.is_floating_point else "index")
    with torch.no_grad():
        result = module(*symbols)
    tracer.set_output(*(result if isinstance(result, (tuple, list)) else [result]))
    require(not tracer.running_statistics, "batch_norm: updates its statistics in evaluation mode")
    graph = tracer.graph.extract(tracer.graph.outputs, keeps_inputs=True)
    return graph, {
        name: tracer.constants[index].numpy(force=True)
        for index, name in tracer.source_names.items()
        if name in graph.parameters
    }


def _infer_input_width(module: nn.Module) -> int:
    for child in module.modules():
        if isinstance(child, nn.Linear):
            return child.in_features
        if isinstance(child, nn.BatchNorm1d):
            return child.num_features
        if isinstance(child, (nn.LayerNorm, nn.RMSNorm)) and len(child.normalized_shape) == 1:
            return child.normalized_shape[0]
        if isinstance(child, nn.Embedding):
            break
    raise UnsupportedOperation(
        "cannot infer the input's shape from the module's first layer; "
        "pass a batch as example_input"
    )
