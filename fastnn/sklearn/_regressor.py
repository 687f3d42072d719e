"""The MLP regressor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if

from fastnn._data.columns import Column, RowStorage, convert_rows
from fastnn._inference.head import compute_predictions
from fastnn._network.task import Task, check_numeric_targets
from fastnn._types import FLOAT64, Array
from fastnn.sklearn._base import BaseMLP, has_epochs
from fastnn.sklearn._docstrings import fill_docstring
from fastnn.sklearn._inputs import align_targets
from fastnn.sklearn._models import EstimatorModel
from fastnn.sklearn._options import COMMON_PARAMETERS, Options, store_parameters

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@fill_docstring
class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A multilayer perceptron that replaces `sklearn.neural_network.MLPRegressor`.

    It has that class's parameters, defaults and fitted attributes. The parameters from `dropout`
    on are additions, and "lbfgs" refuses the first five of them.

    Parameters
    ----------
    loss : str, default "squared_error"
        "squared_error" or "poisson"; fastnn adds "absolute_error", "huber" and "quantile".
    $mlp_parameters
    delta : float, default 1
        The error at which "huber" turns from quadratic to linear.
    quantile : float, default 0.5
        The quantile that "quantile" predicts.

    Attributes
    ----------
    $mlp_attributes

    $parameter_errors
    """

    _option_names = (*COMMON_PARAMETERS, "delta", "quantile")

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        tol: float = 1e-4,
        verbose: int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float | Sequence[float] = 0.0,
        batch_norm: bool | str = False,
        l1: float = 0.0,
        max_norm: float | None = None,
        delta: float = 1.0,
        quantile: float = 0.5,
        precision: str | None = None,
    ) -> None:
        store_parameters(self, locals())

    @available_if(has_epochs)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one epoch on these rows, continuing from any earlier training.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        self

        Raises
        ------
        ValueError, RuntimeError
            As in `fit`.
        """
        return self._fit(X, y, sample_weight, is_incremental=True)

    def predict(self, X: Any) -> Array:
        """Predict numbers.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` has other columns or is not finite.
        """
        return self._predict(X, compute_predictions)

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Measure the R2 of `predict(X)`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            A table's columns are matched by name.
        sample_weight : array-like of shape (n_samples,), optional

        Returns
        -------
        float

        Raises
        ------
        ValueError
            As in `predict`, or if `y` or `sample_weight` has another number of rows.
        """
        return float(
            super().score(X, align_targets(y, self._get_model().task.schema), sample_weight)
        )

    def _get_loss_name(self, options: Options, task: Task) -> str:
        return options.loss

    def _create_task(self, options: Options, y: RowStorage, classes: ArrayLike | None) -> Task:
        self.out_activation_ = "exp" if options.loss == "poisson" else "identity"
        return Task(options.loss, None, y.shape[1:], y.shape[1:])

    def _encode_targets(self, model: EstimatorModel, name: str, y: RowStorage) -> Column:
        task = model.task
        if y.shape[1:] != task.target_shape:
            raise ValueError(f"{name} must have {task.output_count} columns, got shape {y.shape}")
        values = convert_rows(name, y.astype(FLOAT64) if y.dtype == object else y)
        column = Column(values, model.dtype, schema=task.schema)
        check_numeric_targets(name, task.loss, column, None, {})
        return column
