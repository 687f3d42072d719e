"""The methods that all steps share: fitting, transforming, and the fitted attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from fastnn._data.tables import ColumnSchema, convert_sample_weight, get_schema
from fastnn._inference.onnx_convertible import OnnxConvertible
from fastnn._ops.arrays import make_shape_error
from fastnn._ops.native import empty
from fastnn._ops.outputs import copy_to_output, prepare_output
from fastnn._types import Array, Shape
from fastnn.preprocessing._maps import Map
from fastnn.preprocessing._moments import Moments, compute_moments
from fastnn.preprocessing._samples import (
    Layout,
    check_magnitudes,
    convert_samples,
    get_result_dtype,
    match_samples,
)
from fastnn.preprocessing._scatter import Scatter
from fastnn.preprocessing._transformer import Transformer, create_frame

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._inference.definition import AffineMap

Params: TypeAlias = dict[str, Any]  # a step's validated constructor arguments
Solution: TypeAlias = Map | Callable[[], Map]  # PCA.partial_fit defers the eigendecomposition


class NotFittedError(ValueError, AttributeError):
    """A step was used before it had seen enough samples."""


class FittedState:
    """All that a step has learned. It is replaced as a whole, so a failed fit changes nothing."""

    def __init__(
        self,
        layout: Layout,
        params: Params,
        total_weight: float,
        solution: Solution,
        moments: Moments | None = None,  # None if partial_fit cannot continue
        scatter: Scatter | None = None,
    ) -> None:
        self.layout, self.params, self.total_weight = layout, params, total_weight
        self.moments, self.scatter, self._solution = moments, scatter, solution

    def get_map(self) -> Map:
        solution = self._solution
        if not isinstance(solution, Map):
            solution = self._solution = solution()
        return solution


class Step(Transformer, OnnxConvertible):
    """The base class of `Center`, `Standardize`, `MaxAbs` and `PCA`.

    Attributes
    ----------
    n_features_in_, n_features_out_ : int
        The element count of one input sample and of one output sample.
    n_samples_seen_ : int or float
        The number of fitted samples, each counted with its weight.
    feature_names_in_ : ndarray of str
        The column names, after a fit on a table.
    """

    _state: FittedState | None = None

    def fit(self, x: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the statistics of `x`, and discard those of earlier fits.

        Parameters
        ----------
        x : array-like of shape (samples, features, ...)
            An array, a pandas, polars or pyarrow table, or an h5py or zarr array.
        y : object
            Ignored. Pipelines pass it.
        sample_weight : array-like of shape (samples,), optional
            Repeat counts, which may be fractional. A sample of weight 0 is absent.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a sample of positive weight is not finite. The step is then unchanged.
        """
        self._state = self._fit_state(x, convert_samples(x), sample_weight, None, is_final=True)
        return self

    def partial_fit(
        self, x: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add `x` to the samples seen so far.

        Parameters
        ----------
        x : array-like of shape (samples, features, ...)
            An array or a table, as in `fit`.
        y : object
            Ignored. Pipelines pass it.
        sample_weight : array-like of shape (samples,), optional
            Repeat counts, which may be fractional.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If `x` has other features than before or a value that is not finite, or if the step
            kept no running statistics: it was loaded from a model file, or is a PCA after `fit` on
            more than 4 million elements with fewer samples than features. It is then unchanged.
        """
        previous = self._state
        if previous and previous.moments is None:
            raise ValueError(
                f"partial_fit cannot continue this {type(self).__name__}, which was loaded from a "
                "model file or fitted at once on a large, wide x; fit a new step"
            )
        samples = match_samples(x, previous.layout, self) if previous else convert_samples(x)
        self._state = self._fit_state(x, samples, sample_weight, previous, is_final=False)
        return self

    def fit_transform(
        self,
        x: ArrayLike,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """Call `fit`, and return `transform(x, out=out)`.

        Parameters
        ----------
        x : array-like of shape (samples, features, ...)
            An array or a table, as in `fit`.
        y : object
            Ignored. Pipelines pass it.
        sample_weight : array-like of shape (samples,), optional
            Repeat counts, which may be fractional.
        out : ndarray, optional
            Receives the result. It may be `x` itself, except in PCA.

        Returns
        -------
        ndarray of the shape of `x`, or (samples, n_components_) in PCA
            A data frame if `set_output` or scikit-learn's configuration asks for one.

        Raises
        ------
        ValueError
            If a sample of positive weight is not finite. The step is then unchanged.
        """
        samples = convert_samples(x)
        state = self._fit_state(x, samples, sample_weight, None, is_final=True)
        assert state is not None
        result = _apply_map(state, samples, out, check_finite=False)
        result = self._format_output(state, x, result) if out is None else result
        self._state = state
        return result

    def transform(
        self, x: ArrayLike, *, out: Array | None = None, check_finite: bool = True
    ) -> Array:
        """Apply the step. Several threads may call this at once.

        Parameters
        ----------
        x : array-like of shape (samples, features, ...)
            A table must have the columns of the fit, in their order.
        out : ndarray, optional
            Receives the result. It may be `x` itself, except in PCA.
        check_finite : bool, default True
            If False, NaN and inf propagate to the result.

        Returns
        -------
        ndarray of the shape of `x`, or (samples, n_components_) in PCA
            A data frame if `set_output` or scikit-learn's configuration asks for one.

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `x` has other features than the fit, or a value that is not finite.
        """
        state = self._get_state()
        result = _apply_map(state, match_samples(x, state.layout, self), out, check_finite)
        return self._format_output(state, x, result) if out is None else result

    def transform_array(self, x: ArrayLike) -> Array:
        """Return `transform(x, check_finite=False)` as an ndarray, whatever the output format.

        Parameters
        ----------
        x : array-like of shape (samples, features, ...)

        Returns
        -------
        ndarray of the shape of `x`, or (samples, n_components_) in PCA

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `x` has other features than the fit.
        """
        state = self._get_state()
        return _apply_map(state, match_samples(x, state.layout, self), None, check_finite=False)

    def inverse_transform(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        """Map outputs of `transform` back to samples.

        Parameters
        ----------
        x : array-like of the fitted shape, or (samples, n_components_) in PCA
        out : ndarray, optional
            Receives the result. It may be `x` itself, except in PCA.

        Returns
        -------
        ndarray of shape (samples, features, ...)

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `x` or `out` has the wrong shape.
        """
        state = self._get_state()
        if state.get_map().keeps_shape:
            samples = match_samples(x, state.layout, self)
        else:
            schema, samples = get_schema(x), convert_samples(x)
            if schema and set(schema.keys) == set(names := self.get_feature_names_out()):
                ColumnSchema(tuple(names)).check_equal("x", schema)
            if samples.shape != (expected := (samples.shape[0], self.n_features_out_)):
                raise make_shape_error("x", samples, expected, "one column per component")
        return _apply_map(state, samples, out, check_finite=False, inverse=True)

    def get_affine_map(self) -> AffineMap:
        """Express the step as `(x - center) @ matrix / scale` on flattened samples, in float64.

        Returns
        -------
        center : ndarray of shape (n_features_in_,)
        scale : ndarray of shape (n_features_out_,)
        matrix : ndarray of shape (n_features_in_, n_features_out_), or None except in PCA

        Raises
        ------
        NotFittedError
            Before a fit.
        """
        from fastnn._inference.definition import AffineMap

        fitted = self._get_state().get_map()
        center = np.broadcast_to(fitted.mean + fitted.residual, fitted.shape).flatten()
        if fitted.keeps_shape:
            return AffineMap(center, np.broadcast_to(fitted.scale, fitted.shape).flatten())
        return AffineMap(center, np.array(fitted.scale), fitted.arrays["components"].T.copy())

    @property
    def is_fitted(self) -> bool:
        """Whether the step has seen a sample."""
        return self._state is not None

    @property
    def schema(self) -> ColumnSchema | None:
        """The columns of the fitted table, or None."""
        return self._state.layout.schema if self._state else None

    @property
    def n_features_in_(self) -> int:
        """The element count of one input sample."""
        return prod(self._get_state().layout.shape)

    @property
    def n_features_out_(self) -> int:
        """The element count of one output sample."""
        return self._get_state().get_map().output_count

    @property
    def n_samples_seen_(self) -> float:
        """The number of fitted samples, each counted with its weight."""
        weight = self._get_state().total_weight
        return int(weight) if weight == int(weight) else weight

    @property
    def feature_names_in_(self) -> Array:
        """The column names, after a fit on a table."""
        schema = self._get_state().layout.schema
        if schema is None:
            raise AttributeError("feature_names_in_ exists only after a fit on a table")
        return np.array(schema.keys, object)

    def get_feature_names_out(self, input_features: Iterable[str] | None = None) -> Array:
        """Return the output names: the input's for a scaler, and "pca0", "pca1"... for PCA.

        Parameters
        ----------
        input_features : iterable of str, optional
            By default, `feature_names_in_`, or "x0", "x1"... after a fit on an array.

        Returns
        -------
        ndarray of str, of shape (n_features_out_,)

        Raises
        ------
        NotFittedError
            Before a fit.
        ValueError
            If `input_features` has the wrong length, or differs from `feature_names_in_`.
        """
        state = self._get_state()
        names = state.layout.schema.keys if state.layout.schema else None
        if input_features is not None:
            given, count = tuple(map(str, input_features)), self.n_features_in_
            # scikit-learn treats numbered columns as unnamed, and generates names for them.
            if names is not None and not all(map(str.isdigit, names)) and names != given:
                raise ValueError("input_features is not equal to feature_names_in_")
            if len(given) != count:
                raise ValueError(f"input_features should have length equal to {count}")
            names = given
        return _get_output_names(state.get_map(), names)

    def __sklearn_is_fitted__(self) -> bool:
        return self.is_fitted

    def _validate_params(self, shape: Shape) -> Params:
        """Return the parameters as plain Python values, validated for samples of `shape`."""
        return {}

    def _solve(
        self,
        x: Array,
        weights: Array | None,
        moments: Moments,
        layout: Layout,
        params: Params,
        previous: FittedState | None,
        is_final: bool,
    ) -> FittedState:
        """Return the state after `x`, which `moments` includes. `is_final` is True in `fit`."""
        raise NotImplementedError

    def _get_state(self) -> FittedState:
        state = self._state
        if state is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")
        return state

    def _get_array(self, name: str) -> Array:
        view = self._get_state().get_map().arrays[name].view()
        view.flags.writeable = False
        return view

    def _fit_state(
        self,
        x: object,
        samples: Array,
        sample_weight: ArrayLike | None,
        previous: FittedState | None,
        is_final: bool,
    ) -> FittedState | None:
        if 0 in samples.shape:
            raise ValueError(
                f"x must have a sample and a feature, got 0 "
                f"{'feature' if samples.shape[0] else 'sample'}(s) (shape={samples.shape}) while a "
                "minimum of 1 is required."
            )
        layout = previous.layout if previous else Layout(samples.shape[1:], get_schema(x))
        params = self._validate_params(layout.shape)
        weights = convert_sample_weight(sample_weight, samples.shape[0], allow_zero=not is_final)
        if weights is not None and not weights.any():
            return previous
        moments = compute_moments(
            samples, weights, previous.moments if previous else None, layout.schema
        )
        return self._solve(samples, weights, moments, layout, params, previous, is_final)

    def _format_output(self, state: FittedState, x: object, result: Array) -> Array:
        if (output_format := self._get_output_format()) == "default":
            return result
        schema = state.layout.schema
        names = _get_output_names(state.get_map(), schema.keys if schema else None)
        return create_frame(output_format, result.reshape(len(result), len(names)), names, x)


def _get_output_names(fitted: Map, names: tuple[str, ...] | None) -> Array:
    if names is None or not fitted.keeps_shape:
        prefix = "x" if fitted.keeps_shape else "pca"
        names = tuple(f"{prefix}{index}" for index in range(fitted.output_count))
    return np.array(names, object)


def _apply_map(
    state: FittedState, x: Array, out: Array | None, check_finite: bool, inverse: bool = False
) -> Array:
    fitted, dtype, shape = state.get_map(), get_result_dtype(x), x.shape
    if not fitted.keeps_shape:
        shape = (shape[0], *fitted.shape) if inverse else (shape[0], fitted.output_count)
    if out is None:
        y = empty(shape, dtype)
    else:
        inputs = {"x": x if isinstance(x, np.ndarray) else None}
        y = prepare_output("out", out, shape, dtype, inputs, "x" if fitted.keeps_shape else None)
        if check_finite:  # before anything is written
            check_magnitudes(x, state.layout.schema)
    if not fitted.apply(x, y, inverse) and check_finite and out is None:
        check_magnitudes(x, state.layout.schema)
    return copy_to_output(out, y)
