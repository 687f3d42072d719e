"""The networks of an ensemble member: their architectures, optimizers and training budgets.

The design follows RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024), at a smaller size. No
single setting suits both noisy and nearly deterministic tables, so each member has three networks
whose weights are fitted on held-out rows. The constants were chosen on the benchmark's tuning
tables.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastnn import layers
from fastnn._data.encoder import TableEncoder
from fastnn._graph import Graph
from fastnn._training import OptimizerOptions
from fastnn._types import Array
from fastnn.layers._builder import GraphBuilder

INPUT_NAMES = ("features", "categories")
BASE_BATCH_SIZE = 128
LARGE_ROW_COUNT = 65_536  # the budget grows with rows**0.5 up to here, and then with rows**0.75
MIN_ROW_COUNT = 300  # smaller tables get this one's step count
ROUND_COUNT = 16
MAX_ROUND_STEPS = 256
WARMUP_FRACTION = 0.1
STALLED_FRACTION = 0.25
REFERENCE_STEP_COUNT = 1000  # longer runs keep the total weight decay of this many steps
MAX_DENSE_EMBEDDING_ROWS = 4096  # a larger table is updated row by row
MAX_AUTO_UNITS = 256


class Overrides(NamedTuple):
    """The user's settings. None keeps the recipe's."""

    hidden_layer_sizes: tuple[int, ...] | None = None
    epochs: float | None = None
    learning_rate: float | None = None
    dropout: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None


@dataclass(frozen=True)
class Recipe:
    hidden_layer_sizes: tuple[int, ...]
    activation: str
    frequency_std: float  # of the periodic embedding; it sets how sharp a function can be learned
    learning_rate: float
    dropout: float
    weight_decay: float
    anneals_regularization: bool  # dropout and weight decay fall to 0 over the second half
    step_factor: float  # steps per square root of the row count
    batch_size: int = BASE_BATCH_SIZE
    round_count: int = ROUND_COUNT
    round_steps: int = 1

    @property
    def step_count(self) -> int:
        return self.round_count * self.round_steps

    @property
    def max_stalled_rounds(self) -> float:
        """Training stops after this many rounds without a lower validation loss."""
        return max(STALLED_FRACTION * self.round_count, 4)

    def build_graph(self, encoder: TableEncoder, output_count: int) -> Graph:
        builder = GraphBuilder()
        parts = [builder.graph.add_input(INPUT_NAMES[0], (encoder.feature_count,))]
        if encoder.continuous_count:
            periodic = layers.PeriodicEmbedding(
                frequency_std=self.frequency_std, learning_rate_factor=0.1
            )
            parts.append(
                builder.add_layers(
                    [layers.Columns(0, encoder.continuous_count), periodic], parts[0]
                )
            )
        if encoder.category_count:
            indices = builder.graph.add_input(INPUT_NAMES[1], (encoder.category_count,), "index")
            is_sparse = encoder.index_count > MAX_DENSE_EMBEDDING_ROWS
            embedding = layers.Embedding(
                encoder.index_count, 8, std=0.1, sparse=is_sparse, decay_factor=1
            )
            parts.append(embedding.lower(builder, indices))
        stack: list[layers.Layer] = [layers.Scale(learning_rate_factor=6)]
        for units in self.hidden_layer_sizes:
            linear = layers.Linear(units, ntk=True, bias_learning_rate_factor=0.1)
            stack += [linear, layers.Activation(self.activation), layers.Dropout(self.dropout)]
        stack.append(
            layers.Linear(output_count, init="zeros", ntk=True, bias_learning_rate_factor=0.1)
        )
        x = builder.graph.add_node("concatenate", *parts) if len(parts) > 1 else parts[0]
        return builder.finish(builder.add_layers(stack, x))

    def create_optimizer(self) -> OptimizerOptions:
        options = {"betas": (0.9, 0.95), "weight_decay": self.weight_decay}
        average_decay = 1 - 1 / max(20, self.step_count / 100)
        return OptimizerOptions("adamw", self.learning_rate, options, average_decay=average_decay)

    def compute_factors(self, progress: Array) -> Array:
        """Return factors for the learning rate, weight decay and dropout. `progress` <= 1."""
        decay = _compute_cosine_decay((progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))
        regularization = _compute_cosine_decay((2 * progress - 1) * self.anneals_regularization)
        rate = np.minimum(progress / WARMUP_FRACTION, decay)
        return np.stack([rate, regularization, regularization], axis=1)


def _compute_cosine_decay(progress: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.cos(np.pi * np.maximum(progress, 0)))


# Flexible, regularized and smooth. The most expensive comes first, which balances the threads.
RECIPES = (
    Recipe((64, 64, 64), "silu", 2.0, 0.1, 0.0, 0.005, True, 14),
    Recipe((64, 64, 64), "relu", 1.2, 0.1, 0.2, 0.05, False, 6),
    Recipe((64, 64), "relu", 0.15, 0.06, 0.15, 0.02, True, 5),
)


def choose_recipes(row_count: int, output_count: int, overrides: Overrides) -> list[Recipe]:
    """Adapt the recipes to a table. The work grows no faster than `row_count`."""
    size_ratio = max(row_count / LARGE_ROW_COUNT, 1)
    batch_size = overrides.batch_size or BASE_BATCH_SIZE << min(int(math.log(size_ratio, 4)), 3)
    batch_size = min(batch_size, max(row_count // 2, 16))
    min_units = min(2 * output_count, MAX_AUTO_UNITS)
    recipes = []
    for recipe in RECIPES:
        steps = recipe.step_factor * math.sqrt(max(row_count, MIN_ROW_COUNT)) * size_ratio**0.25
        steps *= min(BASE_BATCH_SIZE / batch_size, max(row_count / MIN_ROW_COUNT, 1))
        if overrides.epochs:
            steps = overrides.epochs * row_count / batch_size
        round_count = max(min(ROUND_COUNT, math.ceil(steps)), math.ceil(steps / MAX_ROUND_STEPS))
        recipe = replace(
            recipe,
            hidden_layer_sizes=tuple(max(units, min_units) for units in recipe.hidden_layer_sizes),
            weight_decay=recipe.weight_decay * min(REFERENCE_STEP_COUNT / steps, 1),
            round_count=round_count,
            round_steps=max(round(steps / round_count), 1),
        )
        settings = overrides._replace(epochs=None, batch_size=batch_size)._asdict()
        recipes.append(replace(recipe, **{k: v for k, v in settings.items() if v is not None}))
    return recipes
