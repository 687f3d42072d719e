"""What the MLP classifier and regressor share: the fit procedure, and views of the weights."""

from __future__ import annotations

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fastnn._data.columns import Column, RowStorage
from fastnn._data.dataset import Dataset
from fastnn._data.tables import ColumnSchema, convert_sample_weight, get_schema
from fastnn._inference.onnx_convertible import OnnxConvertible
from fastnn._network.network import Network, wrap_model
from fastnn._network.prediction import Finisher, predict_rows
from fastnn._network.task import Task
from fastnn._training.locks import get_fit_lock
from fastnn._training.parameters import ArrayList, assign_arrays
from fastnn._types import Array
from fastnn.sklearn._descent import Descent, follows_sklearn_order
from fastnn.sklearn._inputs import (
    align_targets,
    check_features,
    check_finite,
    check_targets,
    create_column,
)
from fastnn.sklearn._lbfgs import run_lbfgs
from fastnn.sklearn._models import EstimatorModel, create_model
from fastnn.sklearn._options import Options, read_options
from fastnn.sklearn._split import split_dataset

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._inference.definition import ModelDefinition

_CURVES = ("loss_curve_", "validation_scores_", "validation_loss_curve_")
_STOPPING_STATE = ("best_loss_", "best_validation_score_", "_no_improvement_count")
# What a fit from scratch removes, beside what it always sets.
_FITTED_STATE = (
    *(*_CURVES, *_STOPPING_STATE, "loss_", "feature_names_in_", "coefs_", "intercepts_"),
    *("_descent_state", "_model", "_fingerprint"),
)
_thread_state = threading.local()


def has_epochs(estimator: BaseMLP) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd'")
    return True


def _create_array_property(name: str, suffix: str, doc: str) -> property:
    """Arrays assigned before any fit stay in the instance's dict, and training starts from them."""

    def get_arrays(self: BaseMLP) -> Sequence[Array]:
        if self._model is not None:
            return ArrayList(self._model.parameters, self._model.get_parameter_names(suffix))
        if name not in self.__dict__:
            raise AttributeError(f"{type(self).__name__} has no {name} before it is fitted")
        arrays: Sequence[Array] = self.__dict__[name]
        return arrays

    def set_arrays(self: BaseMLP, arrays: Sequence[Array]) -> None:
        if self._model is None:
            self.__dict__[name] = arrays
        else:
            assign_arrays(self._model.parameters, self._model.get_parameter_names(suffix), arrays)

    return property(get_arrays, set_arrays, doc=doc)


class BaseMLP(OnnxConvertible, BaseEstimator, ABC):  # type: ignore[misc]
    coefs_ = _create_array_property(
        "coefs_", ".weight", "A list with a view of each layer's weights, of shape (inputs, units)."
    )
    intercepts_ = _create_array_property(
        "intercepts_", ".bias", "A list with a view of each layer's biases, of shape (units,)."
    )
    _option_names: ClassVar[tuple[str, ...]]
    _model: EstimatorModel | None = None
    _schema: ColumnSchema | None = None

    @abstractmethod
    def _get_loss_name(self, options: Options, task: Task) -> str:
        """Return the network's name for the `loss` parameter."""

    @abstractmethod
    def _create_task(self, options: Options, y: RowStorage, classes: ArrayLike | None) -> Task:
        """It also sets the attributes that describe the outputs."""

    @abstractmethod
    def _encode_targets(self, model: EstimatorModel, name: str, y: RowStorage) -> Column: ...

    def _check_continuation(
        self, y: RowStorage, classes: ArrayLike | None, is_incremental: bool
    ) -> None:
        """Refuse targets that do not suit the earlier fit."""

    def _get_class_weights(self, data: Dataset, is_incremental: bool) -> Array | None:
        return None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Train until `tol` or `max_iter` stops it, from scratch unless `warm_start` is set.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
        X_val, y_val, sample_weight_val : array-like, optional
            A validation set, with shapes like those above. It is scored after each epoch into
            `validation_scores_` and `validation_loss_curve_`, and replaces early stopping's split.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the data or a parameter is invalid, or training diverges. The estimator is unchanged.
        RuntimeError
            If another fit of this estimator is running.
        """
        validation = (X_val, y_val, sample_weight_val)
        has_validation = any(part is not None for part in validation)
        if has_validation and (X_val is None or y_val is None):
            raise ValueError("a validation set needs both X_val and y_val")
        return self._fit(X, y, sample_weight, validation=validation if has_validation else None)

    def _fit(
        self,
        x: Any,
        y: Any,
        sample_weight: ArrayLike | None,
        classes: ArrayLike | None = None,
        validation: tuple[Any, Any, Any] | None = None,
        is_incremental: bool = False,
    ) -> Self:
        """An error leaves the estimator unchanged. KeyboardInterrupt keeps the completed steps."""
        options = read_options(self, self._option_names)
        if is_incremental and options.early_stopping:
            raise ValueError("early_stopping=True needs fit: partial_fit runs a single epoch")
        if validation and options.solver == "lbfgs":
            raise ValueError("X_val is scored after each epoch, so it needs solver='adam' or 'sgd'")
        if y is None:
            validate_data(self, x, y, reset=False)  # refuses it
        with get_fit_lock(self):
            old_attributes, old_model, features = self.__dict__.copy(), self._model, None
            old_model_state = vars(old_model).copy() if old_model else {}
            try:
                if not (is_incremental or options.warm_start):
                    for name in _FITTED_STATE:
                        self.__dict__.pop(name, None)
                if self._model is None:
                    self._schema = get_schema(x, "X")
                features = check_features(self, x, self._schema, reset=self._model is None)
                random = _get_random_state(self.random_state)
                model, y = self._prepare_model(
                    options, features, y, classes, random, is_incremental
                )
                data = self._create_dataset(model, features, "y", y, sample_weight)
                problem = self._solve(options, model, data, validation, random, is_incremental)
            except BaseException as error:
                schema = self._schema
                if isinstance(error, Exception) or self._model is None:
                    self.__dict__.clear()
                    self.__dict__.update(old_attributes)
                    if old_model:  # partial_fit gives new parameters to the model itself
                        old_model.parameters.update(vars(old_model).update, old_model_state)
                if isinstance(error, ValueError) and features is not None:
                    check_finite(self, features, schema)
                if isinstance(error, FloatingPointError):
                    raise ValueError(
                        "training diverged to non-finite values, and the estimator is left as it "
                        "was. Scale X and y, or lower learning_rate_init."
                    ) from None
                raise
        if problem and not is_incremental:
            warnings.warn(problem, ConvergenceWarning, stacklevel=3)
        return self

    def _prepare_model(
        self,
        options: Options,
        x: RowStorage,
        y: Any,
        classes: ArrayLike | None,
        random: np.random.RandomState,
        is_incremental: bool,
    ) -> tuple[EstimatorModel, RowStorage]:
        """Return the model to train, and the validated `y`."""
        model = self._model
        if model is None:
            schema, y = get_schema(y, "y"), check_targets("y", y)
            task = self._create_task(options, y, classes)
            task = replace(task, schema=schema) if schema and y.ndim == 2 else task
            settings = options.get_settings(task.loss)
            self.n_iter_ = self.t_ = 0
            self.n_outputs_, self.n_layers_ = task.output_count, len(settings.hidden) + 2
            self._model = model = create_model(
                options, settings, task, int(x.shape[1]), x.dtype, random
            )
            for name in self.__dict__.keys() & {"coefs_", "intercepts_"}:
                setattr(self, name, self.__dict__.pop(name))
            return model, y
        y = check_targets("y", align_targets(y, model.task.schema))
        settings = options.get_settings(self._get_loss_name(options, model.task))
        if settings is not model.settings:
            model.check_compatible(settings)
        self._check_continuation(y, classes, is_incremental)
        if not is_incremental or settings.optimizer != model.settings.optimizer:
            # On copies, so that an error in a later epoch can undo all of it.
            self._model = model = model.copy_without_optimizer()
            self.__dict__.pop("_descent_state", None)
            for name in self.__dict__.keys() & _CURVES:
                setattr(self, name, copy(getattr(self, name)))
        if settings is not model.settings:
            model.configure(settings)
        return model, y

    def _create_dataset(
        self,
        model: EstimatorModel,
        x: RowStorage,
        name: str,
        y: RowStorage,
        sample_weight: ArrayLike | None,
    ) -> Dataset:
        if x.shape[0] != y.shape[0]:
            raise ValueError(f"X has {x.shape[0]} rows, but {name} has {y.shape[0]}")
        weights = convert_sample_weight(sample_weight, y.shape[0])
        targets = self._encode_targets(model, name, y)
        data = Dataset({"x": create_column(x, model.dtype)}, targets, weights)
        if weights is None or follows_sklearn_order(model, data):
            return data
        return data.select(data.rows)

    def _solve(
        self,
        options: Options,
        model: EstimatorModel,
        data: Dataset,
        given_validation: tuple[Any, Any, Any] | None,
        random: np.random.RandomState,
        is_incremental: bool,
    ) -> str | None:
        """Return why the solver has not converged, if it has not."""
        validation = given_validation and self._read_validation(model, *given_validation)
        if not is_incremental:
            self._reset_stopping_for_new_data(data, validation)
        if options.early_stopping and options.solver != "lbfgs" and not validation:
            data, validation = split_dataset(model, data, options.validation_fraction, random)
            validation.check_finite()
        data.class_weight = self._get_class_weights(data, is_incremental)
        if data.class_weight is not None:
            present = data.select(data.rows)
            if not present.row_count:
                raise ValueError("class_weight is zero for every training row")
            data = data if follows_sklearn_order(model, data) else present
        if options.solver == "lbfgs":
            self.n_iter_, self.loss_, problem = run_lbfgs(model, options, data)
            return problem
        if validation:
            validation.class_weight = data.class_weight
        return Descent(self.__dict__, options, data, validation, is_incremental).run(random)

    def _reset_stopping_for_new_data(self, data: Dataset, validation: Dataset | None) -> None:
        """A warm start must not stop because other data had a lower loss."""
        fingerprint = [part.compute_fingerprint() for part in (data, validation) if part]
        if fingerprint != self.__dict__.get("_fingerprint", fingerprint):
            for name in _STOPPING_STATE:
                self.__dict__.pop(name, None)
        self._fingerprint = fingerprint

    def _read_validation(
        self, model: EstimatorModel, x: Any, y: Any, sample_weight: ArrayLike | None
    ) -> Dataset:
        try:
            y = check_targets("y_val", align_targets(y, model.task.schema))
            features = check_features(self, x, self._schema)
            data = self._create_dataset(model, features, "y_val", y, sample_weight)
            Column(features, model.dtype, None, self._schema).check_finite("X_val", data.rows)
        except ValueError as error:
            raise ValueError(f"in the validation set: {error}") from None
        return data

    def _get_model(self) -> EstimatorModel:
        model = self._model
        if model is None:
            check_is_fitted(self)
            return self._get_model()
        if model.has_batch_norm:  # predictions do not read `coefs_`, which a user may have changed
            model.parameters.absorb_user_writes()
        return model

    def _predict(self, x: Any, finish: Finisher) -> Array:
        model = self._get_model()
        x = check_features(self, x, self._schema)
        try:
            if x.dtype is model.dtype:
                return predict_rows(model, x, finish)
            # As in scikit-learn, the result has the wider of the data's and the weights' dtypes.
            dtype = np.result_type(x.dtype, model.dtype)
            return predict_rows(model, x, lambda head, s: finish(head, s.astype(dtype, copy=False)))
        except ValueError:
            check_finite(self, x, self._schema)
            raise

    def to_network(self) -> Network:
        """Copy the weights to a `fastnn.Network`, which can `save` them without pickle.

        Returns
        -------
        fastnn.Network
            It has a fresh optimizer, and `alpha` and `l1` divided by the batch size.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or has seen a single class.
        """
        model = self._get_model()
        if model.task.labels is not None and len(self.classes_) == 1:
            raise ValueError(f"a Network needs two classes, but there is only {self.classes_}")
        batch_size = read_options(self, self._option_names).batch_size
        return wrap_model(model.copy_as_network(batch_size, self._schema), Network)

    def get_model_definition(self) -> ModelDefinition:
        """Describe the estimator for `fastnn.compile_model` and `fastnn.export_onnx`.

        Returns
        -------
        ModelDefinition
            The graph, a copy of the weights, and the labels.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator is not fitted.
        """
        return replace(self._get_model().get_definition(), schema=self._schema)

    def __copy__(self) -> Self:
        """In a shallow copy, assigning `coefs_` would change the original's too."""
        return deepcopy(self)

    def __sklearn_is_fitted__(self) -> bool:
        return self._model is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _get_random_state(seed: object) -> np.random.RandomState:
    """Like `check_random_state`. Seeding a generator again is far faster than creating one."""
    if not isinstance(seed, Integral):
        return check_random_state(seed)  # type: ignore[no-any-return]
    if not hasattr(_thread_state, "random"):
        _thread_state.random = np.random.RandomState()
    random: np.random.RandomState = _thread_state.random
    random.seed(int(seed))
    return random
