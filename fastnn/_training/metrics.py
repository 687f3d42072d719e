"""Metrics that accumulate over chunks of rows. Weights are repeat counts, and NaN is missing."""

from __future__ import annotations

import numpy as np

from fastnn._training.target_scaling import Moments
from fastnn._types import FLOAT64, Array


class Accuracy:
    """A row with several labels is correct only if all of them are."""

    def __init__(self) -> None:
        self._correct_weight = self._total_weight = 0.0

    def add(self, actual: Array, predicted: Array, weights: Array | None) -> None:
        is_correct = actual == predicted
        if is_correct.ndim > 1:
            is_correct = (is_correct | np.isnan(actual)).all(axis=1)
        if weights is None:
            self._correct_weight += np.count_nonzero(is_correct)
            self._total_weight += len(is_correct)
        else:
            self._correct_weight += weights[is_correct].sum()
            self._total_weight += weights.sum()

    def compute(self) -> float:
        return float(self._correct_weight / (self._total_weight or 1.0))


class R2:
    """The mean over the outputs. A constant output scores 1 if it is met exactly, and else 0."""

    def __init__(self) -> None:
        self._moments: Moments | None = None
        self._residual: Array | float = 0.0

    def add(self, actual: Array, predicted: Array, weights: Array | None) -> None:
        self._moments = Moments.measure(actual, weights).merge(self._moments)
        squares = np.where(np.isnan(actual), 0, actual.astype(FLOAT64) - predicted) ** 2
        if weights is not None:
            squares = np.where(weights[:, None] > 0, squares, 0) * weights[:, None]
        self._residual += squares.sum(axis=0)

    def compute(self) -> float:
        assert self._moments is not None
        is_present = self._moments.weight > 0
        residual, spread = np.asarray(self._residual)[is_present], self._moments.squares[is_present]
        unexplained = np.divide(residual, spread, out=np.sign(residual), where=spread > 0)
        return float(1 - unexplained.mean())


def compute_roc_auc(is_positive: Array, scores: Array, weights: Array) -> float:
    """Return the probability that a positive row outranks a negative one. A tie counts half."""
    positive, negative = _sum_by_score(is_positive, scores, weights)
    negative_above = negative.cumsum() - negative / 2
    return float(1 - (positive * negative_above).sum() / (positive.sum() * negative.sum()))


def compute_average_precision(is_positive: Array, scores: Array, weights: Array) -> float:
    positive, negative = _sum_by_score(is_positive, scores, weights)
    precision = positive.cumsum() / (positive + negative).cumsum()
    return float((positive * precision).sum() / positive.sum())


def _sum_by_score(is_positive: Array, scores: Array, weights: Array) -> tuple[Array, Array]:
    """Return the positive and the negative weight of each distinct score, the highest first."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    return np.bincount(ranks, weights * is_positive), np.bincount(ranks, weights * ~is_positive)


RANKING_METRICS = {"roc_auc": compute_roc_auc, "average_precision": compute_average_precision}


def compute_ranking_metric(name: str, actual: Array, probabilities: Array, weights: Array) -> float:
    """Average over the classes that have positive and negative rows, each against the rest.

    `actual` holds class indices, or a matrix of 0 and 1. Of two classes, the second is positive.
    """
    values = []
    is_binary = actual.ndim == 1 and probabilities.shape[1] == 2
    for column in [1] if is_binary else range(probabilities.shape[1]):
        is_positive = actual == column if actual.ndim == 1 else actual[:, column] == 1
        rows = slice(None) if actual.ndim == 1 else ~np.isnan(actual[:, column])
        if (is_positive := is_positive[rows]).any() and not is_positive.all():
            scores = probabilities[rows, column]
            values.append(RANKING_METRICS[name](is_positive, scores, weights[rows]))
    if not values:
        raise ValueError(f"metric={name!r} needs validation rows of at least two classes")
    return float(np.mean(values))


def compute_brier_score(actual: Array, probabilities: Array, weights: Array) -> float:
    """Return the mean squared distance from the one-hot targets, halved for two classes."""
    errors = probabilities.astype(FLOAT64)
    if actual.ndim == 1:
        errors[np.arange(len(actual)), actual] -= 1
    else:
        errors -= actual
    factor = 0.5 if actual.ndim == 1 and errors.shape[1] == 2 else 1.0
    return factor * float(np.average(np.nansum(errors**2, axis=1), weights=weights))
