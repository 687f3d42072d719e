"""From encoded rows to a calibrated ensemble."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn._data.columns import Column
from fastnn._data.dataset import Dataset
from fastnn._data.encoder import TableEncoder
from fastnn._graph import Graph
from fastnn._tabular.calibration import fit_recipe_weights
from fastnn._tabular.ensemble import Ensemble, join_networks
from fastnn._tabular.folds import assign_folds, merge_copies
from fastnn._tabular.recipe import INPUT_NAMES, Overrides, choose_recipes
from fastnn._tabular.targets import Target, ValueTarget
from fastnn._tabular.training import EnsembleTrainer, Job, TrainedNetwork
from fastnn._training import Loss
from fastnn._types import FLOAT32, Array


class EncodedRows(NamedTuple):
    """Rows of positive weight. `targets` are class indices, indicators, or raw float64 numbers."""

    inputs: list[Array]
    targets: Array
    weights: Array | None

    def select(self, rows: Array, weights: Array | None) -> EncodedRows:
        return EncodedRows([array[rows] for array in self.inputs], self.targets[rows], weights)

    def to_dataset(self, target: Target) -> Dataset:
        targets = (
            target.standardize(self.targets) if isinstance(target, ValueTarget) else self.targets
        )
        columns = [Column(array, array.dtype) for array in self.inputs]
        features = dict(zip(INPUT_NAMES, columns, strict=False))
        dataset = Dataset(features, Column(targets, targets.dtype), self.weights)
        return dataset.select(dataset.rows)


class FitOptions(NamedTuple):
    member_count: int
    overrides: Overrides
    seed: int
    deadline: float  # on the clock of time.monotonic
    shows_progress: bool | None


class FitResult(NamedTuple):
    ensemble: Ensemble
    out_of_fold_scores: Array  # NaN for a row that no member held out
    histories: list[dict[str, list[float]]]


def fit_ensemble(
    encoder: TableEncoder,
    target: Target,
    rows: EncodedRows,
    validation_rows: EncodedRows | None,
    options: FitOptions,
) -> FitResult:
    """Train a network per member and recipe. A member's networks share their validation rows."""
    merged = merge_copies([*rows.inputs, rows.targets], encoder.continuous_count, rows.weights)
    if merged:
        rows = rows.select(merged.representatives, merged.weights)
    if isinstance(target, ValueTarget):
        target = target.fit_scaling(rows.targets, rows.weights)
    data, member_count = rows.to_dataset(target), options.member_count
    prior = target.compute_prior(data.targets.values, rows.weights)
    recipes = choose_recipes(data.row_count, len(prior), options.overrides)
    graphs = [recipe.build_graph(encoder, len(prior)) for recipe in recipes]

    held_data, folds = data, None
    if validation_rows:
        held_data = validation_rows.to_dataset(target)
    else:
        folds = assign_folds(rows.targets, member_count, np.random.default_rng(options.seed))
    jobs = [
        Job(recipe, graph, data, held_data, None if folds is None else folds == index)
        for recipe, graph in zip(recipes, graphs, strict=True)
        for index in range(member_count)
    ]
    trainer = EnsembleTrainer(Loss(target.loss_name), prior, options.deadline)
    networks = trainer.train_networks(jobs, options.seed, options.shows_progress)

    scores = np.zeros((len(recipes), held_data.row_count, len(prior)), FLOAT32)
    for index, (job, network) in enumerate(zip(jobs, networks, strict=True)):
        if job.is_held_out is None:
            scores[index // member_count] += network.validation_scores / member_count
        else:
            scores[index // member_count, job.is_held_out] = network.validation_scores
    held_rows = (
        np.arange(held_data.row_count) if folds is None else np.flatnonzero(folds < member_count)
    )
    recipe_weights = np.full(len(recipes), 1 / len(recipes))
    if validation_rows or folds is not None:
        targets, weights = held_data.targets.values[held_rows], held_data.get_weights(held_rows)
        recipe_weights = fit_recipe_weights(
            target.loss_name, scores[:, held_rows], prior, targets, weights
        )

    out_of_fold = np.full((data.row_count, len(prior)), np.nan)
    if folds is not None:
        out_of_fold[held_rows] = prior + np.einsum(
            "r,rij->ij", recipe_weights, scores[:, held_rows] - prior
        )
    used = np.flatnonzero(recipe_weights)
    graphs = [graphs[index] for index in used]
    members = [
        _weight_networks(
            graphs, [networks[i] for i in used * member_count + index], recipe_weights[used], prior
        )
        for index in range(member_count)
    ]
    ensemble = Ensemble(encoder, target, *join_networks(graphs, members))
    out_of_fold = ensemble.unscale_scores(out_of_fold[merged.inverse] if merged else out_of_fold)
    return FitResult(ensemble, out_of_fold, [network.history for network in networks])


def _weight_networks(
    graphs: Sequence[Graph], networks: Sequence[TrainedNetwork], weights: Array, prior: Array
) -> list[dict[str, Array]]:
    """Scale the output layers, so that the networks' sum is the calibrated combination."""
    weighted = []
    for graph, network, weight in zip(graphs, networks, weights, strict=True):
        arrays, (_, matrix, bias) = dict(network.arrays), graph.nodes[-1].sources
        arrays[matrix] = (weight * arrays[matrix]).astype(FLOAT32)
        arrays[bias] = (weight * (arrays[bias] - prior) + prior / len(graphs)).astype(FLOAT32)
        weighted.append(arrays)
    return weighted
