"""The path from a user's features to a graph's input: shape, column names and preprocessing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np

from fastnn._data.columns import Column, RowStorage, iterate_chunks, read_rows
from fastnn._data.dataset import DataSource
from fastnn._data.tables import ColumnSchema
from fastnn._types import FLOAT64, Array, DType, Shape
from fastnn.preprocessing import PCA, Step

INPUT = "x"
MAX_PCA_CHUNK_ROWS = 2048


@dataclass
class FeaturePipeline:
    """`open_steps` are the indices of the steps that the network still fits."""

    row_shape: Shape
    dtype: DType
    schema: ColumnSchema | None = None
    steps: tuple[Step, ...] = ()
    open_steps: tuple[int, ...] = ()
    width: int = 0  # of the graph's input

    def __post_init__(self) -> None:
        self.width = self.width or math.prod(self.row_shape)

    def create_column(self, values: RowStorage, schema: ColumnSchema | None) -> Column:
        if schema and self.schema:
            self.schema.check_equal(INPUT, schema)
        shape = values.shape[1:]
        if shape != self.row_shape and shape != (math.prod(self.row_shape),):
            raise ValueError(
                f"x must have rows of shape {self.row_shape}, as in the first fit, got {shape}"
            )
        transform = self.transform if self.steps else None
        return Column(values, self.dtype, transform, schema or self.schema)

    def transform(self, chunk: Array) -> Array:
        chunk = _apply_steps(self.steps, chunk)
        if math.prod(chunk.shape[1:]) != self.width:
            raise ValueError(
                "a preprocessing step was fitted again, and no longer fits the network"
            )
        return chunk

    def fit_steps(self, data: DataSource) -> tuple[Step, ...]:
        """Return the steps, with copies of the open ones that have seen `data` too."""
        steps = list(self.steps)
        for index in self.open_steps:
            step = steps[index] = copy(steps[index])
            if isinstance(step, PCA) and step.is_fitted:  # the graph has its width
                step.set_params(n_components=step.n_features_out_)
            _fit_step(step, steps[:index], data)
        return tuple(steps)

    def transform_gradient(self, gradient: Array) -> Array:
        """Turn gradients with respect to the graph's input into those with respect to x."""
        for step in reversed(self.steps):
            _, scale, matrix = step.get_affine_map()
            gradient = gradient / scale if matrix is None else (gradient / scale) @ matrix.T
        return gradient.astype(self.dtype, copy=False)


def _apply_steps(steps: Sequence[Step], chunk: Array) -> Array:
    for step in steps:
        chunk = step.transform_array(chunk)
    return chunk


def _fit_step(step: Step, earlier_steps: Sequence[Step], data: DataSource) -> None:
    for piece in data.iterate_pieces():
        column = piece.features[INPUT]
        is_whole = isinstance(column.values, np.ndarray) and isinstance(piece.rows, int)
        try:
            if is_whole and not earlier_steps:
                step.partial_fit(column.values, sample_weight=piece.get_weights(slice(None)))
                continue
            # PCA merges a square matrix for each chunk, which few rows would not amortize.
            min_rows = min(column.width, MAX_PCA_CHUNK_ROWS) if isinstance(step, PCA) else 1
            for index in iterate_chunks(piece.rows, column.width, min_rows):
                chunk = _apply_steps(earlier_steps, read_rows(column.values, index))
                step.partial_fit(chunk, sample_weight=piece.get_weights(index))
        except ValueError:  # the step knows neither the row's number nor the column's name
            Column(column.values, FLOAT64, None, column.schema).check_finite(INPUT, piece.rows)
            raise
