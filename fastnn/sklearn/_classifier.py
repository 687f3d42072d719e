"""The MLP classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from fastnn._data.columns import INT64, Column, RowStorage, convert_rows, iterate_chunks
from fastnn._data.dataset import Dataset, balance_classes, convert_class_weight
from fastnn._data.labels import LabelEncoder, convert_labels, find_classes
from fastnn._inference.head import compute_predictions, compute_probabilities
from fastnn._network.task import Task
from fastnn._ops.loss_validation import check_elements
from fastnn._training.losses import LOSSES
from fastnn._types import Array
from fastnn.sklearn._base import BaseMLP, has_epochs
from fastnn.sklearn._docstrings import fill_docstring
from fastnn.sklearn._inputs import align_targets
from fastnn.sklearn._models import EstimatorModel
from fastnn.sklearn._options import CLASSIFIER_LOSSES, COMMON_PARAMETERS, Options, store_parameters

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def _has_probabilities(estimator: MLPClassifier) -> bool:
    if estimator._model is None:
        return bool(estimator.loss == "log_loss")
    return estimator._model.task.head.link is not None


def _has_margins(estimator: MLPClassifier) -> bool:
    return not _has_probabilities(estimator)


@fill_docstring
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A multilayer perceptron that replaces `sklearn.neural_network.MLPClassifier`.

    It has that class's parameters, defaults and fitted attributes. The parameters from `dropout`
    on are additions, and "lbfgs" refuses the first five of them.

    Parameters
    ----------
    $mlp_parameters
    loss : {"log_loss", "hinge", "squared_hinge"}, default "log_loss"
        The hinges have `decision_function` instead of `predict_proba`.
    class_weight : "balanced" or mapping by label, optional
        Multiplies `sample_weight`.
    label_smoothing : float, default 0
        The fraction of each target that "log_loss" spreads over all classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels, or the column indices of a multilabel `y`.
    $mlp_attributes

    $parameter_errors
    """

    _option_names = (*COMMON_PARAMETERS, "label_smoothing")

    def __init__(
        self,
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
        loss: str = "log_loss",
        class_weight: str | Mapping[Any, float] | None = None,
        label_smoothing: float = 0.0,
        precision: str | None = None,
    ) -> None:
        store_parameters(self, locals())

    @available_if(has_epochs)  # type: ignore[untyped-decorator]
    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Train for one epoch on these rows, continuing from any earlier training.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array-like of shape (n_samples,), optional
        classes : array-like of shape (n_classes,), optional
            Every label that will occur. The first call needs it.

        Returns
        -------
        self

        Raises
        ------
        ValueError, RuntimeError
            As in `fit`.
        """
        if classes is None and self._model is None:
            classes = getattr(self, "classes_", None)
            if classes is None:
                raise ValueError("the first partial_fit needs classes=, with every label to come")
        return self._fit(X, y, sample_weight, classes, is_incremental=True)

    def predict(self, X: Any) -> Any:
        """Predict labels.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            A matrix of 0 and 1 if `y` was one, and sparse if that was.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` has other columns or is not finite.
        """
        predictions = self._predict(X, compute_predictions)
        if not self._has_sparse_targets:
            return predictions
        is_array = get_config()["sparse_interface"] == "sparray"
        return (sparse.csr_array if is_array else sparse.csr_matrix)(predictions)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each of `classes_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` has other columns or is not finite.
        """
        return self._predict(X, compute_probabilities)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """Compute the logarithm of `predict_proba`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` has other columns or is not finite.
        """
        probabilities: Array = self.predict_proba(X)
        return np.log(probabilities, out=probabilities)

    @available_if(_has_margins)  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Array:
        """Compute a score for each of `classes_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            Two classes have one score, which is positive for the second.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` has other columns or is not finite.
        """
        return self._predict(X, lambda _, scores: scores[:, 0] if scores.shape[1] == 1 else scores)

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Measure the accuracy of `predict(X)`.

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
        return CLASSIFIER_LOSSES[options.loss][task.head.task != "multiclass"]

    def _create_task(self, options: Options, y: RowStorage, classes: ArrayLike | None) -> Task:
        self._has_sparse_targets, self._class_totals = sparse.issparse(y), np.zeros(())
        if classes is not None:
            self.classes_ = _find_distinct("classes", classes)
        else:
            self.classes_ = _find_distinct("y", y) if y.ndim == 1 else np.arange(y.shape[1])
        count = len(self.classes_)
        loss = CLASSIFIER_LOSSES[options.loss][y.ndim > 1 or count <= 2]
        self.out_activation_ = LOSSES[loss].link or "identity"
        if y.ndim == 1:  # a single class stands for both signs of the one output
            return Task(loss, LabelEncoder(np.repeat(self.classes_, 2 if count == 1 else 1)))
        if count != y.shape[1]:
            raise ValueError(f"classes must number y's {y.shape[1]} columns, got {self.classes_}")
        return Task(loss, None, (count,), (count,))

    def _check_continuation(
        self, y: RowStorage, classes: ArrayLike | None, is_incremental: bool
    ) -> None:
        if is_incremental:
            labels = self._model.task.labels if self._model else None
            if classes is None or (labels and labels.has_classes(classes)):
                return
            name, found = "classes", _find_distinct("classes", classes)
        elif y.ndim == 1:
            name, found = "with warm_start, y's classes", _find_distinct("y", y)
        else:
            return
        if not np.array_equal(found, self.classes_):
            raise ValueError(f"{name} must be those of the first fit, {self.classes_}, got {found}")

    def _encode_targets(self, model: EstimatorModel, name: str, y: RowStorage) -> Column:
        task = model.task
        if task.labels is not None:
            encoder = LabelEncoder(self.classes_) if len(self.classes_) == 1 else task.labels
            codes = encoder.encode(name, convert_labels(name, y))
            return Column(codes, model.dtype if task.is_binary else INT64)
        if y.shape[1:] != task.target_shape:
            raise ValueError(f"{name} must have {task.output_count} columns, got shape {y.shape}")
        column = Column(y if sparse.issparse(y) else convert_rows(name, y), model.dtype)
        for span in iterate_chunks(y.shape[0], column.width):
            assert isinstance(span, slice)
            chunk, problem = column.read_stored(span), "must be 0 or 1 in a column per label"
            check_elements(name, chunk, (chunk != 0) & (chunk != 1), problem, span.start)
        return column

    def _get_class_weights(self, data: Dataset, is_incremental: bool) -> Array | None:
        given = self.class_weight
        if given is None:
            return None
        if data.targets.values.ndim != 1:
            raise ValueError("class_weight needs one label per row; use sample_weight")
        if isinstance(given, str) and given == "balanced":
            earlier_totals = self._class_totals if is_incremental else 0.0
            self._class_totals = earlier_totals + data.sum_class_weights(len(self.classes_))
            return balance_classes(self._class_totals)
        if hasattr(given, "items") and set(given.keys()) >= set(self.classes_):
            given = {label: given[label] for label in self.classes_}  # a fold may lack a class
        return convert_class_weight(given, self.classes_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.class_weight is None
        return tags


def _find_distinct(name: str, labels: Any) -> Array:
    try:
        classes = find_classes(name, convert_labels(name, labels))
    except (ValueError, TypeError):
        # Users and tools know scikit-learn's errors for these.
        assert_all_finite(np.asarray(labels), input_name=name)
        check_classification_targets(labels)
        raise
    if not len(classes):
        raise ValueError(f"{name} is empty")
    return convert_labels(name, classes.tolist()) if classes.dtype == object else classes
