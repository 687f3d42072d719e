"""A network's loss and metrics on a data set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fastnn._data.dataset import DataSource
from fastnn._inference.head import compute_predictions, compute_probabilities, has_probabilities
from fastnn._network.custom_loss import accepts_sample_weight
from fastnn._network.model import NetworkModel
from fastnn._network.task import Task
from fastnn._ops.scalars import validate_choice
from fastnn._training import compute_mean_loss
from fastnn._training.metrics import (
    R2,
    RANKING_METRICS,
    Accuracy,
    compute_brier_score,
    compute_ranking_metric,
)
from fastnn._types import Array

Scorer = Callable[..., float]
PROBABILITY_METRICS = (*RANKING_METRICS, "brier")


@dataclass(frozen=True)
class Metric:
    """What early stopping watches: a name, or a function for which higher is better."""

    function: str | Scorer = "loss"
    input: Literal["predictions", "probabilities"] = "predictions"

    @property
    def name(self) -> str:
        return "score" if callable(self.function) else self.function

    @property
    def maximizes(self) -> bool:
        return self.name not in ("loss", "brier")

    @property
    def needs_probabilities(self) -> bool:
        return self.input == "probabilities" or self.name in PROBABILITY_METRICS

    def check(self, task: Task) -> None:
        validate_choice("metric_input", self.input, ("predictions", "probabilities"))
        names = ["loss", *([task.score_name] if _has_score(task) else [])]
        if has_probabilities(task.head):
            names += PROBABILITY_METRICS
        elif self.input == "probabilities":
            raise ValueError(f"metric_input='probabilities', but loss {task.loss!r} gives none")
        if not callable(self.function) and self.function not in names:
            raise ValueError(
                f"metric must be {', '.join(map(repr, names))} or a function, "
                f"got {self.function!r:.80}"
            )


DEFAULT_METRIC = Metric()


def _has_score(task: Task) -> bool:
    """A custom loss may have outputs that are not comparable with the targets."""
    return task.loss != "custom" or task.output_shape == task.target_shape


def evaluate_model(
    model: NetworkModel, data: DataSource, metric: Metric = DEFAULT_METRIC
) -> dict[str, float]:
    """Return the loss, the accuracy or R2, and `metric`."""
    task, head = model.task, model.get_head()
    meter = R2() if task.score_name == "r2" else Accuracy()
    encoded_head = replace(task.encoded_head, tree=head.tree) if head.tree else task.encoded_head
    levels = model.loss.parameter
    scored_columns: slice | None = None
    if isinstance(levels, list) and len(levels) > 1:  # the quantile nearest the median is scored
        distances = [abs(level - 0.5) for level in levels]
        scored_columns = slice(distances.index(min(distances)), None, len(levels))
    collected: list[tuple[Array, Array, Array]] = []

    def add_chunk(scores: Array, targets: Array, weights: Array | None) -> None:
        actual = _simplify_targets(task, targets)
        if _has_score(task):
            predicted = compute_predictions(encoded_head, scores)
            meter.add(
                actual, predicted[:, scored_columns] if scored_columns else predicted, weights
            )
        if metric.needs_probabilities or callable(metric.function):
            convert = compute_probabilities if metric.needs_probabilities else compute_predictions
            weights = np.ones(len(actual)) if weights is None else weights
            collected.append((actual, convert(head, scores), weights))

    results = {"loss": compute_mean_loss(model, data, add_chunk)}
    if _has_score(task):
        results[task.score_name] = meter.compute()
    if collected:
        arrays = map(np.concatenate, zip(*collected, strict=True))
        results[metric.name] = _compute_metric(metric, task, *arrays)
    return results


def _simplify_targets(task: Task, targets: Array) -> Array:
    """Return class indices, a matrix of 0, 1 and NaN, or a matrix of numbers."""
    if task.labels is not None:
        return targets if targets.ndim == 1 else targets.argmax(axis=1)
    targets = targets.reshape(len(targets), -1)
    if task.head.task == "regression":
        return targets
    return np.where(np.isnan(targets), np.nan, targets > 0.5)


def _compute_metric(
    metric: Metric, task: Task, actual: Array, outputs: Array, weights: Array
) -> float:
    function = metric.function
    if not callable(function):
        if function == "brier":
            return compute_brier_score(actual, outputs, weights)
        return compute_ranking_metric(function, actual, outputs, weights)
    if task.labels is not None:
        actual = task.labels.decode(actual)
        if metric.needs_probabilities and outputs.shape[1] == 2:
            outputs = outputs[:, 1]  # as scikit-learn's metrics take them
    else:
        if task.head.task == "multilabel" and not np.isnan(actual).any():
            actual = actual.astype(np.int64)
            actual = actual if task.label_values is None else task.label_values[actual]
        actual = actual.reshape(len(actual), *task.target_shape)
    if (weights != 1).any() and accepts_sample_weight(function):
        return float(function(actual, outputs, sample_weight=weights))
    return float(function(actual, outputs))
