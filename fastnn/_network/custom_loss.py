"""Adapts a user's loss function to the training plan."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from fastnn._types import Array

UserLoss: TypeAlias = Callable[..., tuple[float, Array]]


def accepts_sample_weight(function: Callable[..., object]) -> bool:
    with suppress(TypeError, ValueError):  # a builtin may have no signature
        return "sample_weight" in inspect.signature(function).parameters
    return False


class LossAdapter:
    """Calls `function(scores, targets)` for a mean loss and its gradient, and applies weights."""

    def __init__(self, function: UserLoss | None, holds_labels: bool) -> None:
        self.function, self.holds_labels = function, holds_labels
        self.takes_weights = function is not None and accepts_sample_weight(function)

    def __call__(self, scores: Array, targets: Array, weights: Array | None) -> tuple[float, Array]:
        targets = targets[:, 0] if self.holds_labels else targets
        if weights is None:
            return self._evaluate(scores, targets)
        if self.takes_weights:
            return self._evaluate(scores, targets, sample_weight=weights)
        # The weighted mean follows from the means of the groups of equal weight.
        total, gradient, total_weight = 0.0, np.zeros_like(scores), float(weights.sum())
        order = weights.argsort(kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(weights[order])) + 1):
            fraction = len(rows) * float(weights[rows[0]]) / total_weight
            loss, group_gradient = self._evaluate(scores[rows], targets[rows])
            total += fraction * loss
            gradient[rows] = fraction * group_gradient
        return total, gradient

    def _evaluate(self, scores: Array, targets: Array, **options: Array) -> tuple[float, Array]:
        if self.function is None:
            raise ValueError(
                "a model file does not hold a custom loss function; pass it again with "
                "configure(loss=function) to train or evaluate this network"
            )
        result = self.function(scores, targets, **options)
        if not (isinstance(result, (tuple, list)) and len(result) == 2 and np.ndim(result[0]) == 0):
            raise TypeError(
                f"the loss function must return (mean loss, gradient), got {result!r:.200}"
            )
        gradient = np.asarray(result[1])
        if gradient.shape != scores.shape or gradient.dtype.kind not in "biuf":
            raise ValueError(
                f"the loss function's gradient must be real with the scores' shape {scores.shape}, "
                f"got {gradient.dtype} of shape {gradient.shape}"
            )
        return float(result[0]), gradient
