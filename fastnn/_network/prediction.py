"""Predictions, features, input gradients and dropout samples, in chunks of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from fastnn._data.columns import Column, RowIndex, convert_features, iterate_chunks
from fastnn._data.dataset import Dataset
from fastnn._data.tables import convert_numeric, get_schema
from fastnn._dispatch import kernels
from fastnn._graph import ExecutionPlan, Graph, set_evaluation_mode
from fastnn._inference.definition import OutputHead
from fastnn._inference.head import (
    compute_predictions,
    compute_probabilities,
    compute_scores,
    has_probabilities,
)
from fastnn._network.features import INPUT
from fastnn._network.model import NetworkModel
from fastnn._ops.arrays import as_contiguous
from fastnn._ops.loss_validation import check_labels
from fastnn._types import Array

Finisher = Callable[[OutputHead, Array], Array]


def predict_rows(model: NetworkModel, x: object, finish: Finisher) -> Array:
    """Return `finish(head, scores)`, so that only its result grows with the rows."""
    version, predictor = model.current_predictor
    store, task = model.parameters, model.task
    if (
        version is store.version
        and predictor is not None
        and predictor.kernels is kernels[model.dtype]
        and not (model.features.steps or model.loss.tree)
        and (scores := predictor.try_predict(x)) is not None
        and version is store.version
    ):
        return finish(task.head, scores)
    return store.read(compute_outputs, model, read_features(model, x), finish)


def read_features(model: NetworkModel, x: object) -> Column:
    return model.features.create_column(convert_features(INPUT, x), get_schema(x))


def compute_features(model: NetworkModel, column: Column) -> Array:
    return compute_outputs(model, column, lambda _, values: values, model.get_feature_name())


def compute_outputs(model: NetworkModel, column: Column, finish: Finisher, name: str = "") -> Array:
    """Apply `finish` to the scores, or to the graph's value `name`."""
    head, row_count = model.get_head(), column.values.shape[0]
    if not row_count:
        width = model.graph.values[name or model.graph.outputs[0]].size
        return finish(head, np.empty((0, width), model.dtype))
    chunks = model.iterate_scores(Dataset({INPUT: column}, column), name)
    return _concatenate_chunks(
        ((index, finish(head, scores)) for index, scores in chunks), row_count
    )


def _concatenate_chunks(chunks: Iterable[tuple[RowIndex, Array]], row_count: int) -> Array:
    result = None
    for index, chunk in chunks:
        if len(chunk) == row_count:
            return chunk
        if result is None:
            result = np.empty((row_count, *chunk.shape[1:]), chunk.dtype)
        result[index] = chunk
    assert result is not None
    return result


def _iterate_inputs(
    model: NetworkModel, graph: Graph, column: Column
) -> Iterator[tuple[slice, dict[str, Array]]]:
    """Yield chunks of rows with the arrays that an `ExecutionPlan` of `graph` takes."""
    row_count = int(column.values.shape[0])
    if not row_count:
        raise ValueError("x has no rows")
    column.check_finite(INPUT, row_count)
    width = model.task.output_count + sum(v.size for v in graph.values.values() if v.batched)
    for span in iterate_chunks(row_count, max(1, width // 8)):
        assert isinstance(span, slice)
        yield span, model.parameters.public | {INPUT: column.read(span)}


def _get_plan(
    model: NetworkModel, keeps_dropout: bool, gradients: tuple[str, ...]
) -> ExecutionPlan:
    key = ExecutionPlan, keeps_dropout, gradients, kernels[model.dtype]
    if key not in model.cache:
        graph = set_evaluation_mode(model.graph, keeps_dropout)
        model.cache[key] = ExecutionPlan(graph, model.dtype, gradients)
    plan: ExecutionPlan = model.cache[key]
    return plan


def _check_finite(name: str, array: Array) -> Array:
    if not np.isfinite(array).all():
        raise FloatingPointError(
            f"the {name} are not finite in {array.dtype}: x is far larger than the training data, "
            "or a weight is not finite"
        )
    return array


def sample_predictions(model: NetworkModel, column: Column, sample_count: int, seed: int) -> Array:
    if not model.graph.stream_count:
        raise ValueError("sample_predictions needs a network with dropout, and this one has none")
    plan, head = _get_plan(model, True, ()), model.get_head()
    finish = compute_probabilities if has_probabilities(head) else compute_scores
    finish = compute_predictions if head.task == "regression" else finish
    result = None
    for span, arrays in _iterate_inputs(model, plan.graph, column):
        for sample in range(sample_count):
            scores = _check_finite("scores", plan.forward(arrays, seed)[0][0])
            seed = (seed + model.graph.stream_count) % 2**64
            chunk = finish(head, scores)
            if result is None:
                shape = (sample_count, column.values.shape[0], *chunk.shape[1:])
                result = np.empty(shape, chunk.dtype)
            result[sample, span] = chunk
    assert result is not None
    return result


def compute_input_gradient(model: NetworkModel, column: Column, output: ArrayLike | None) -> Array:
    if any(node.operator == "embedding" for node in model.graph.nodes) and not _reaches_output(
        model.graph
    ):
        raise ValueError("x holds only an Embedding's indices, which have no gradient")
    plan, head = _get_plan(model, False, (INPUT,)), model.get_head()
    row_count, output_count = column.values.shape[0], model.task.output_count
    selection = None if output is None else _convert_selection(output, row_count, output_count)

    def compute_chunk(span: slice, arrays: dict[str, Array]) -> Array:
        (scores,), tape = plan.forward(arrays)
        chosen = None if selection is None else selection[span]
        if head.tree is not None:
            if chosen is not None and chosen.ndim == 2:
                raise ValueError("with a hierarchical softmax, output must be class indices")
            labels = head.tree.top_k(scores)[0][:, 0] if chosen is None else chosen
            weights = -head.tree.loss(scores, labels, reduction="sum")[1].dx
        elif chosen is not None and chosen.ndim == 2:
            weights = as_contiguous(chosen, model.dtype)
        elif chosen is None and head.task != "multiclass":
            weights = np.ones_like(scores)
        else:
            weights = np.zeros_like(scores)
            weights[np.arange(len(scores)), scores.argmax(axis=1) if chosen is None else chosen] = 1
        gradient = model.features.transform_gradient(plan.backward(tape, [weights])[INPUT])
        return _check_finite("gradients", gradient).reshape(-1, *column.values.shape[1:])

    inputs = _iterate_inputs(model, plan.graph, column)
    return _concatenate_chunks(
        ((span, compute_chunk(span, arrays)) for span, arrays in inputs), row_count
    )


def _reaches_output(graph: Graph) -> bool:
    """Does the output depend on the input other than through an embedding?"""
    dependents = {INPUT}
    for node in graph.nodes:
        if node.operator != "embedding" and dependents.intersection(node.sources):
            dependents.add(node.output)
    return graph.outputs[0] in dependents


def _convert_selection(output: ArrayLike, row_count: int, output_count: int) -> Array:
    """Return an output index per row, or a matrix of weights."""
    selection = convert_numeric("output", output)
    if selection.shape == (row_count, output_count):
        return selection
    if selection.dtype.kind not in "iu" or selection.shape not in ((), (row_count,)):
        raise ValueError(
            f"output must be an index, {row_count} indices, or weights of shape "
            f"{(row_count, output_count)}, got {selection.dtype} of shape {selection.shape}"
        )
    selection = np.broadcast_to(selection, row_count)
    check_labels("output", selection, output_count)
    return selection
