"""A model's loss and metrics on a data set, without dropout and penalties."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fastnn import _dispatch
from fastnn._data.dataset import DataSource
from fastnn._graph import ExecutionPlan, Graph
from fastnn._training.losses import TARGETS, Loss, TargetSpec, add_loss
from fastnn._training.model import TrainableModel
from fastnn._training.trainer import get_target_spec
from fastnn._types import FLOAT64, Array, DType, Shape

# Receives a chunk's scores, which it may overwrite, its targets as stored, and its weights.
ChunkHandler = Callable[[Array, Array, "Array | None"], None]


def compute_mean_loss(
    model: TrainableModel, data: DataSource, on_chunk: ChunkHandler | None = None
) -> float:
    """Return the weighted mean of the rows' losses. Call it within `parameters.read`, or a fit."""
    total = total_weight = 0.0
    for piece in data.iterate_pieces():
        for index, scores in model.iterate_scores(piece):
            targets, weights = piece.targets.read(index), piece.get_weights(index)
            total += _sum_losses(model, get_target_spec(piece), scores, targets, weights)
            total_weight += len(scores) if weights is None else float(weights.sum())
            if on_chunk:
                on_chunk(scores, piece.targets.read_stored(index), weights)
    return total / (total_weight or 1.0)


def _sum_losses(
    model: TrainableModel, spec: TargetSpec, scores: Array, targets: Array, weights: Array | None
) -> float:
    if layer := model.get_tree_layer():
        options = {"sample_weight": weights, "need_grad": False}
        return float(layer.loss(scores, targets, reduction="sum", **options)[0])  # type: ignore[arg-type]
    if model.loss.function:
        mean, _ = model.loss.function(
            scores.copy(), targets.reshape(len(scores), -1).copy(), weights
        )
        return mean * (len(scores) if weights is None else float(weights.sum()))
    plan, constants = _get_loss_plan(model, spec)
    targets = targets if spec.holds_labels else targets.reshape(len(scores), spec.width)
    losses = plan.forward({"scores": scores, TARGETS: targets, **constants})[0][0]
    if weights is None:
        return float(losses.sum(dtype=FLOAT64))
    return float(np.einsum("i,i", np.where(weights > 0, losses, 0), weights))


def _get_loss_plan(
    model: TrainableModel, spec: TargetSpec
) -> tuple[ExecutionPlan, dict[str, Array]]:
    key = spec, _dispatch.active
    if key not in model.cache:
        loss, shape = model.loss, model.graph.values[model.graph.outputs[0]].shape
        model.cache[key] = _create_loss_plan(
            loss.name, json.dumps(dict(loss.options)), loss.gain, shape, model.dtype, *key
        )
    result: tuple[ExecutionPlan, dict[str, Array]] = model.cache[key]
    return result


@lru_cache(8)
def _create_loss_plan(
    name: str,
    options_json: str,
    gain: float,
    shape: Shape,
    dtype: DType,
    spec: TargetSpec,
    isa: str,  # only a cache key: a plan is bound to one instruction set
) -> tuple[ExecutionPlan, dict[str, Array]]:
    """The plan has no state, so models with the same loss and output shape share it."""
    graph, constants = Graph(), dict[str, Array]()
    loss = Loss(name, json.loads(options_json), gain)
    add_loss(graph, constants, graph.add_input("scores", shape), loss, spec, "none")
    return ExecutionPlan(graph, dtype), {n: array.astype(dtype) for n, array in constants.items()}
