"""What TabularClassifier and TabularRegressor share: parameters, input handling and `fit`."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from fastnn._data.encoder import TableEncoder
from fastnn._data.raw_columns import RawTable, read_table
from fastnn._data.tables import ColumnName, ColumnSchema, convert_sample_weight, get_schema
from fastnn._inference.onnx_convertible import OnnxConvertible
from fastnn._ops.optimizer_validation import validate_decay_rate
from fastnn._ops.scalars import FLOAT_MIN, validate_float, validate_integer
from fastnn._tabular.ensemble import Ensemble
from fastnn._tabular.fitting import EncodedRows, FitOptions, fit_ensemble
from fastnn._tabular.recipe import Overrides
from fastnn._tabular.targets import Target, check_values
from fastnn._types import Array
from fastnn.sklearn._options import store_parameters

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._inference.definition import ModelDefinition

MAX_MEMBER_COUNT = 256


class WeightedRows(NamedTuple):
    """The rows of positive weight, before encoding."""

    table: RawTable
    targets: list[Array]  # one array per output
    weights: Array | None
    row_numbers: Array

    def multiply_weights(self, factors: Array | None) -> WeightedRows:
        if factors is None:
            return self
        weights = factors if self.weights is None else factors * self.weights
        rows = np.flatnonzero(weights)
        if not len(rows):
            raise ValueError("class_weight leaves no row with a positive weight")
        if len(rows) == len(weights):
            return self._replace(weights=weights)
        targets = [column[rows] for column in self.targets]
        return WeightedRows(
            self.table.select_rows(rows), targets, weights[rows], self.row_numbers[rows]
        )


class TabularEstimator(OnnxConvertible, BaseEstimator):  # type: ignore[misc]
    _ensemble: Ensemble
    _target_schema: ColumnSchema | None

    def __init__(
        self,
        n_members: int = 6,
        *,
        categorical_features: Collection[ColumnName] | None = None,
        time_limit: float | None = None,
        progress: bool | None = None,
        random_state: int | np.random.RandomState | None = None,
        hidden_layer_sizes: Sequence[int] | None = None,
        epochs: float | None = None,
        learning_rate: float | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        store_parameters(self, locals())

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Fit the encoding of the columns, and train the ensemble.

        Parameters
        ----------
        X : table or array of shape (rows, columns)
            A pandas, polars or pyarrow table, an array, or a list of dicts. Columns may hold
            numbers, booleans, strings, categories, dates, durations and missing values.
        y : array-like of shape (rows,) or (rows, outputs)
        sample_weight : array-like of shape (rows,), optional
            Repeat counts. A row of weight 0 is absent.
        X_val, y_val, sample_weight_val : table or array-like, optional
            A validation set, with shapes like those above. It replaces the folds, so every member
            trains on all rows of `X`.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a text column is mostly numbers or dates but has other values, or if a target, a
            weight or a parameter is invalid. After any error the estimator is unchanged.
        """
        options, table = self._validate_options(), read_table(X)
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("a validation set needs both X_val and y_val")
        schema = get_schema(y, "y")
        rows = self._read_rows(table, y, sample_weight, "", schema)
        target = self._fit_target(rows.targets, y)
        class_weights = self._compute_class_weights(target, rows)
        rows = self._apply_class_weights(target, rows, class_weights)
        categorical = () if self.categorical_features is None else self.categorical_features
        encoder = TableEncoder.fit(rows.table, categorical, rows.weights)
        encoded = EncodedRows(
            encoder.encode(rows.table), target.encode("y", rows.targets), rows.weights
        )
        validation = None
        if X_val is not None:
            held = self._read_rows(read_table(X_val), y_val, sample_weight_val, "_val", schema)
            held = self._apply_class_weights(target, held, class_weights)
            validation = EncodedRows(
                encoder.encode(held.table), target.encode("y_val", held.targets), held.weights
            )
        ensemble, scores, histories = fit_ensemble(encoder, target, encoded, validation, options)

        out_of_fold = np.full((table.row_count, scores.shape[1]), np.nan)
        out_of_fold[rows.row_numbers] = scores
        attributes = {
            "_ensemble": ensemble,
            "_target_schema": schema,
            "history_": histories,
            "column_types_": encoder.get_column_types(),
            "n_features_in_": len(table.columns),
            **self._get_target_attributes(ensemble.target, out_of_fold),
        }
        if table.schema:
            attributes["feature_names_in_"] = np.array(table.schema.keys, object)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(attributes)
        return self

    def get_model_definition(self) -> ModelDefinition:
        """Return the encoder and the ensemble's graph, for `compile_model` and `export_onnx`."""
        return self._get_ensemble().get_model_definition()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.multi_output = True
        return tags

    def _get_ensemble(self) -> Ensemble:
        if "_ensemble" not in vars(self):
            check_is_fitted(self)
        return self._ensemble

    def _compute_scores(self, X: object) -> Array:
        ensemble = self._get_ensemble()
        return ensemble.compute_scores(ensemble.encoder.encode(X, type(self).__name__))

    def _compute_member_scores(self, X: object) -> Array:
        ensemble = self._get_ensemble()
        return ensemble.compute_member_scores(ensemble.encoder.encode(X, type(self).__name__))

    def _validate_options(self) -> FitOptions:
        limit = math.inf if self.time_limit is None else self.time_limit
        deadline = time.monotonic() + validate_float("time_limit", limit, FLOAT_MIN, math.inf)
        validators: dict[str, Any] = {
            "hidden_layer_sizes": lambda name, sizes: tuple(
                validate_integer(name, size, 1) for size in np.ravel(sizes)
            ),
            "epochs": lambda name, value: validate_float(name, value, FLOAT_MIN),
            "learning_rate": lambda name, value: validate_float(name, value, FLOAT_MIN),
            "dropout": validate_decay_rate,
            "weight_decay": validate_float,
            "batch_size": lambda name, value: validate_integer(name, value, 1),
        }
        overrides = {
            name: validate(name, value)
            for name, validate in validators.items()
            if (value := getattr(self, name)) is not None
        }
        member_count = validate_integer("n_members", self.n_members, 1, MAX_MEMBER_COUNT)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        return FitOptions(member_count, Overrides(**overrides), seed, deadline, self.progress)

    def _read_rows(
        self, table: RawTable, y: object, weights: object, suffix: str, schema: ColumnSchema | None
    ) -> WeightedRows:
        shape = (table.row_count, len(table.columns))
        if 0 in shape:
            raise ValueError(
                f"X{suffix} has 0 {'feature' if shape[0] else 'sample'}(s) (shape={shape}) while a "
                "minimum of 1 is required."
            )
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        targets = self._read_targets(f"y{suffix}", y, schema)
        if not targets or len(targets[0]) != shape[0]:
            count = len(targets[0]) if targets else 0
            raise ValueError(f"y{suffix} must have {shape[0]} rows, as X{suffix}, got {count}")
        rows = WeightedRows(table, targets, None, np.arange(shape[0]))
        rows = rows.multiply_weights(
            convert_sample_weight(weights, shape[0], f"sample_weight{suffix}")
        )
        check_values(f"y{suffix}", rows.targets, rows.row_numbers, schema)
        return rows

    def _read_targets(self, name: str, y: object, schema: ColumnSchema | None) -> list[Array]:
        raise NotImplementedError

    def _fit_target(self, columns: list[Array], y: ArrayLike) -> Target:
        raise NotImplementedError

    def _get_target_attributes(self, target: Any, out_of_fold_scores: Array) -> dict[str, object]:
        raise NotImplementedError

    def _compute_class_weights(self, target: Any, rows: WeightedRows) -> list[Array]:
        """Return the weight of each class of each output, or nothing."""
        return []

    @staticmethod
    def _apply_class_weights(
        target: Any, rows: WeightedRows, class_weights: list[Array]
    ) -> WeightedRows:
        for index, weights in enumerate(class_weights):
            codes = target.encoders[index].encode("y", rows.targets[index])
            rows = rows.multiply_weights(weights[codes])
        return rows
