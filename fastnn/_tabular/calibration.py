"""Weights for the networks of each recipe, fitted on their held-out scores."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastnn._ops.losses import softmax_cross_entropy
from fastnn._ops.pointwise_losses import sigmoid_cross_entropy, squared_error
from fastnn._types import FLOAT64, Array, LossResult

MAX_SCORE_COUNT = 2**17  # per recipe; a few parameters need no more
# The precisions of Gaussian priors, which keep the weights near their defaults on few rows.
MIXTURE_PRECISION = 1.0
TEMPERATURE_PRECISION = 20.0
MIN_RECIPE_FRACTION = 0.08  # a smaller weight becomes 0, which saves its prediction time
LOSS_FUNCTIONS: dict[str, Callable[..., LossResult]] = {
    "cross_entropy": softmax_cross_entropy,
    "sigmoid_cross_entropy": sigmoid_cross_entropy,
    "squared_error": squared_error,
}


def fit_recipe_weights(
    loss_name: str, scores: Array, prior: Array, targets: Array, weights: Array | None
) -> Array:
    """Return the `w` that minimizes the loss of `prior + sum_r w[r] * (scores[r] - prior)`.

    `scores` has shape (recipes, rows, outputs). `w` is a convex combination divided by a
    temperature, so this both stacks the recipes and calibrates the probabilities.
    """
    recipe_weights = _minimize_loss(loss_name, scores, prior, targets, weights)
    if (is_minor := recipe_weights < MIN_RECIPE_FRACTION * recipe_weights.sum()).any():
        recipe_weights[is_minor] = 0
        recipe_weights[~is_minor] = _minimize_loss(
            loss_name, scores[~is_minor], prior, targets, weights
        )
    return recipe_weights


def _minimize_loss(
    loss_name: str, scores: Array, prior: Array, targets: Array, weights: Array | None
) -> Array:
    from scipy.optimize import minimize

    if len(targets) > (max_rows := max(MAX_SCORE_COUNT // len(prior), 2000)):
        rows = np.random.default_rng(0).choice(len(targets), max_rows, replace=False)
        scores, targets = scores[:, rows], targets[rows]
        weights = None if weights is None else weights[rows]
    offsets = scores.astype(FLOAT64) - prior
    targets = targets if targets.ndim == 1 else targets.astype(FLOAT64)
    weights = None if weights is None else weights / weights.max()
    effective_rows = len(targets) if weights is None else weights.sum() ** 2 / (weights**2).sum()
    precisions = np.append(np.full(len(scores), MIXTURE_PRECISION), TEMPERATURE_PRECISION)

    def compute_weights(parameters: Array) -> Array:
        return np.asarray(
            np.exp(parameters[:-1] - np.logaddexp.reduce(parameters[:-1]) + parameters[-1])
        )

    def compute_objective(parameters: Array) -> tuple[float, Array]:
        recipe_weights = compute_weights(parameters)
        combined = prior + np.einsum("r,rij->ij", recipe_weights, offsets)
        loss, gradient = LOSS_FUNCTIONS[loss_name](combined, targets, sample_weight=weights)
        loss, factor = float(loss), effective_rows
        if loss_name == "squared_error":  # the likelihood under a Gaussian of unknown variance
            loss, factor = np.log(loss + 1e-12) / 2, factor / (2 * (loss + 1e-12))
        slopes = factor * recipe_weights * np.einsum("rij,ij->r", offsets, gradient)
        slopes = np.append(
            slopes - slopes.sum() * recipe_weights / recipe_weights.sum(), slopes.sum()
        )
        penalty = (precisions * parameters**2).sum() / 2
        return effective_rows * loss + penalty, slopes + precisions * parameters

    bounds = [(-8, 8)] * len(scores) + [(-3, 1.5)]
    start = np.zeros(len(bounds))
    return compute_weights(
        minimize(compute_objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    )
