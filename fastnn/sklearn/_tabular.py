"""Estimators that take raw tables."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags

from fastnn._data.dataset import balance_classes, convert_class_weight
from fastnn._data.tables import ColumnName, ColumnSchema, convert_sample_weight, select_columns
from fastnn._inference.definition import OutputHead
from fastnn._inference.head import compute_predictions, compute_probabilities, split_outputs
from fastnn._tabular.targets import (
    LabelTarget,
    ValueTarget,
    fit_label_target,
    is_matrix,
    read_labels,
    read_values,
)
from fastnn._types import Array
from fastnn.sklearn._docstrings import fill_docstring
from fastnn.sklearn._options import store_parameters
from fastnn.sklearn._tabular_base import TabularEstimator, WeightedRows

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@fill_docstring
class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """A calibrated ensemble of small networks that classifies the rows of a raw table.

    Parameters
    ----------
    $tabular_parameters
    class_weight : "balanced", mapping or sequence, optional
        Multiplies the weight of each row by that of its class. Several outputs take "balanced" or a
        list with one mapping each. Probabilities are calibrated for the weighted classes.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,), or a list of them
        The sorted labels. For a matrix of 0 and 1 they are its column indices, and for other
        multi-output targets a list has one array per output.
    oof_probabilities_ : ndarray of shape (rows, classes)
        Each training row's probabilities from the member that held it out, or NaN if none did.
    $tabular_attributes

    $parameter_errors

    Examples
    --------
    >>> model = TabularClassifier(random_state=0).fit(frame.drop(columns="churn"), frame["churn"])
    >>> model.predict_proba({"plan": "basic", "minutes": 210.5, "joined": "2024-02-01"})
    """

    def __init__(
        self,
        n_members: int = 6,
        *,
        categorical_features: Collection[ColumnName] | None = None,
        class_weight: Literal["balanced"] | Mapping[Any, float] | Sequence[Any] | None = None,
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

    def predict(self, X: Any) -> Array:
        """Predict the most probable labels.

        Parameters
        ----------
        X : table, array of shape (rows, columns), list of dicts, or one dict
            A table's columns are matched by name.

        Returns
        -------
        ndarray of shape (rows,) or (rows, outputs)

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `X` lacks a column of the fit, or has a value that its column cannot encode.
        """
        return compute_predictions(self._get_ensemble().head, self._compute_scores(X))

    def predict_proba(self, X: Any) -> Array | list[Array]:
        """Predict calibrated probabilities.

        Parameters
        ----------
        X : table, array of shape (rows, columns), list of dicts, or one dict
            A table's columns are matched by name.

        Returns
        -------
        ndarray of shape (rows, classes), or a list of them if `classes_` is a list

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `X` lacks a column of the fit, or has a value that its column cannot encode.
        """
        return _convert_to_probabilities(self._get_ensemble().head, self._compute_scores(X))

    def predict_members(self, X: Any) -> Array | list[Array]:
        """Predict each member's probabilities.

        Their spread shows where the training data does not determine the prediction.

        Parameters
        ----------
        X : table, array of shape (rows, columns), list of dicts, or one dict
            A table's columns are matched by name.

        Returns
        -------
        ndarray of shape (members, rows, classes), or a list of them if `classes_` is a list

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `X` lacks a column of the fit, or has a value that its column cannot encode.
        """
        return _convert_to_probabilities(self._get_ensemble().head, self._compute_member_scores(X))

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy.

        Parameters
        ----------
        X : table, array of shape (rows, columns), list of dicts, or one dict
            A table's columns are matched by name.
        y : array-like of shape (rows,) or (rows, outputs)
            A table's columns are matched by name.
        sample_weight : array-like of shape (rows,), optional

        Returns
        -------
        float
            The weighted fraction of rows whose labels are all correct.

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `X` or `y` lacks a column of the fit, or their row counts differ.
        """
        predictions = self.predict(X)
        if predictions.ndim == 1:
            return float(accuracy_score(y, predictions, sample_weight=sample_weight))
        pairs = zip(read_labels("y", y, self._target_schema), predictions.T, strict=True)
        is_correct = np.all([labels == predicted for labels, predicted in pairs], axis=0)
        return float(
            np.average(is_correct, weights=convert_sample_weight(sample_weight, len(is_correct)))
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _read_targets(self, name: str, y: object, schema: ColumnSchema | None) -> list[Array]:
        return read_labels(name, y, schema)

    def _fit_target(self, columns: list[Array], y: ArrayLike) -> LabelTarget:
        return fit_label_target(columns)

    def _get_target_attributes(
        self, target: LabelTarget, out_of_fold_scores: Array
    ) -> dict[str, object]:
        probabilities = _convert_to_probabilities(target.get_head(), out_of_fold_scores)
        return {"classes_": target.classes, "oof_probabilities_": probabilities}

    def _compute_class_weights(self, target: LabelTarget, rows: WeightedRows) -> list[Array]:
        option, encoders = self.class_weight, target.encoders
        if option is None:
            return []
        if isinstance(option, str) and option == "balanced":
            return [
                balance_classes(
                    np.bincount(encoder.encode("y", labels), rows.weights, len(encoder.classes))
                )
                for encoder, labels in zip(encoders, rows.targets, strict=True)
            ]
        options = [option] if len(encoders) == 1 else option
        if not isinstance(options, (list, tuple)) or len(options) != len(encoders):
            raise ValueError(
                f"class_weight must be 'balanced' or a list of {len(encoders)} mappings"
            )
        return [convert_class_weight(o, e.classes) for o, e in zip(options, encoders, strict=True)]


@fill_docstring
class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of small networks that predicts numbers from the rows of a raw table.

    It minimizes the squared error of each output, in units of that output's standard deviation.

    Parameters
    ----------
    $tabular_parameters

    Attributes
    ----------
    oof_predictions_ : ndarray of the shape of `y`
        Each training row's prediction from the member that held it out, or NaN if none did.
    $tabular_attributes

    $parameter_errors

    Examples
    --------
    >>> model = TabularRegressor(random_state=0).fit(frame.drop(columns="price"), frame["price"])
    >>> prices, spreads = model.predict(new_frame, return_std=True)
    """

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Predict the targets.

        Parameters
        ----------
        X : table, array, list of dicts, or one dict
            A table's columns are matched by name.
        return_std : bool, default False
            Also return the standard deviation among the members. It excludes the target's noise.

        Returns
        -------
        ndarray of shape (rows,) or (rows, outputs), or two of them

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `X` lacks a column of the fit, or has a value that its column cannot encode.
        """
        if return_std:
            members = self.predict_members(X)
            return members.mean(axis=0), members.std(axis=0)
        return compute_predictions(self._get_ensemble().head, self._compute_scores(X))

    def predict_members(self, X: Any) -> Array:
        """Predict the targets with each member.

        Parameters
        ----------
        X : table, array of shape (rows, columns), list of dicts, or one dict
            A table's columns are matched by name.

        Returns
        -------
        ndarray of shape (members, rows) or (members, rows, outputs)

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `X` lacks a column of the fit, or has a value that its column cannot encode.
        """
        scores = self._compute_member_scores(X)
        return scores[..., 0] if self._ensemble.head.flat else scores

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination.

        Parameters
        ----------
        X : table, array of shape (rows, columns), list of dicts, or one dict
            A table's columns are matched by name.
        y : array-like of shape (rows,) or (rows, outputs)
            A table's columns are matched by name.
        sample_weight : array-like of shape (rows,), optional

        Returns
        -------
        float
            R**2, averaged over the outputs.

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `X` or `y` lacks a column of the fit, or their row counts differ.
        """
        predictions = self.predict(X)
        y = select_columns("y", y, self._target_schema)
        return float(r2_score(y, predictions, sample_weight=sample_weight))

    def _read_targets(self, name: str, y: object, schema: ColumnSchema | None) -> list[Array]:
        return read_values(name, y, schema)

    def _fit_target(self, columns: list[Array], y: ArrayLike) -> ValueTarget:
        return ValueTarget(np.zeros(len(columns)), np.ones(len(columns)), not is_matrix(y))

    def _get_target_attributes(
        self, target: ValueTarget, out_of_fold_scores: Array
    ) -> dict[str, object]:
        return {"oof_predictions_": compute_predictions(target.get_head(), out_of_fold_scores)}


def _convert_to_probabilities(head: OutputHead, scores: Array) -> Array | list[Array]:
    """Convert along the last axis. `scores` may be overwritten."""
    result = compute_probabilities(head, scores.reshape(-1, scores.shape[-1])).reshape(scores.shape)
    return split_outputs(head, result) if head.output_classes else result
