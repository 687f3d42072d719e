"""Principal component analysis, with whitening."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from fastnn._ops.linear import linear
from fastnn._ops.scalars import validate_float, validate_integer
from fastnn._types import FLOAT32, FLOAT64, Array, DType, Shape
from fastnn.preprocessing._eigen import (
    EPSILON,
    complete_basis,
    compute_graded_eigenpairs,
    compute_graded_factor,
    compute_leading_eigenpairs,
)
from fastnn.preprocessing._maps import Projection
from fastnn.preprocessing._moments import CONSTANT_TOLERANCE, Moments
from fastnn.preprocessing._samples import BLOCK_ELEMENTS, Layout
from fastnn.preprocessing._scatter import Scatter, choose_working_dtype, update_scatter
from fastnn.preprocessing._step import FittedState, NotFittedError, Params, Step

SIGN_TIE_RATIO = 1 - 1e-3  # entries this close to the largest are tied, so rounding flips no sign
# An eigenvalue below this fraction of the trace has few correct digits.
UNRESOLVED_EIGENVALUE = 1e-11
# The same for a float32 Gram matrix, as a fraction of the largest feature's sum of squares.
UNRESOLVED_FLOAT32_EIGENVALUE = 1e-4
SMALL_FEATURE = 1e-8  # as a fraction of the trace
DATA_ROUNDING_FACTOR = 32  # epsilons of rounding error that computed samples may have


class PCA(Step):
    """Project centered samples on the directions of largest variance.

    Parameters
    ----------
    n_components : int, float or None, default None
        A count, a fraction of the variance in (0, 1), or None for min(samples, features).
    whiten : bool, default False
        Divide each output by sqrt(variance + eps).
    eps : float, optional
        By default 0, except for components whose variance is only rounding noise: those are divided
        by the first component's standard deviation.

    Attributes
    ----------
    mean_ : ndarray of the shape of a sample
    components_ : ndarray of shape (n_components_, n_features_in_)
        Orthonormal rows. The entry of largest magnitude in each is positive.
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components_,)
        The unbiased variance of each component, and its fraction of the total.
    n_components_ : int

    Raises
    ------
    TypeError, ValueError
        In a fit, if a parameter is invalid or does not suit the samples' shape.
    """

    _parameter_names = ("n_components", "whiten", "eps")

    def __init__(
        self,
        n_components: int | float | None = None,
        whiten: bool = False,
        *,
        eps: float | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.eps = eps

    @property
    def mean_(self) -> Array:
        """The mean sample."""
        return self._get_array("mean")

    @property
    def components_(self) -> Array:
        """The orthonormal principal axes, of shape (n_components_, n_features_in_)."""
        return self._get_array("components")

    @property
    def explained_variance_(self) -> Array:
        """Each component's unbiased variance, of shape (n_components_,)."""
        return self._get_array("variance")

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each component's fraction of the total variance, of shape (n_components_,)."""
        return self._get_array("variance_ratio")

    @property
    def n_components_(self) -> int:
        """The number of components kept."""
        return self.n_features_out_

    def _validate_params(self, shape: Shape) -> Params:
        count = self.n_components
        if isinstance(count, (float, np.floating)):
            count = float(count)
            if not 0 < count < 1:
                raise ValueError(f"n_components must be an integer or in (0, 1), got {count}")
        elif count is not None:
            count = validate_integer("n_components", count, 1, prod(shape))
        if not isinstance(self.whiten, (bool, np.bool_)):
            raise TypeError(f"whiten must be True or False, got {self.whiten!r}")
        eps = None if self.eps is None else validate_float("eps", self.eps)
        return {"n_components": count, "whiten": bool(self.whiten), "eps": eps}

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
        history = None
        if previous and previous.moments and previous.scatter:
            history = previous.moments, previous.scatter
        scatter = update_scatter(x, weights, moments, history)
        dtype = _get_factor_dtype(moments, scatter)
        is_resumable = not (is_final and scatter.blocks and prod(x.shape) > BLOCK_ELEMENTS)
        if is_resumable and scatter.blocks:
            scatter = scatter.detach(dtype)
        if not is_final:
            return make_deferred_state(layout, params, moments, scatter)

        spectrum = _decompose_scatter(moments, scatter, params["n_components"])
        if params["whiten"] and not params["eps"] and scatter.sum_dtype == FLOAT32:
            max_rank = min(moments.row_count - 1, int(moments.is_varying().sum()))
            if not _find_signal(spectrum, moments, scatter)[:max_rank].all():
                # float64 products may resolve the components that float32 lost.
                scatter = update_scatter(x, weights, moments, None, FLOAT64)
                scatter = scatter.detach(FLOAT64) if is_resumable else scatter
                spectrum = _decompose_scatter(moments, scatter, params["n_components"])
        projection = _make_projection(layout.shape, params, moments, scatter, spectrum)
        resumable = (moments, scatter) if is_resumable else (None, None)
        return FittedState(layout, params, moments.total_weight, projection, *resumable)


def make_deferred_state(
    layout: Layout, params: Params, moments: Moments, scatter: Scatter
) -> FittedState:
    """Return a state that computes its components on first use."""
    solve = partial(_make_projection, layout.shape, params, moments, scatter)
    return FittedState(layout, params, moments.total_weight, solve, moments, scatter)


class Spectrum(NamedTuple):
    """Eigenpairs of the scatter matrix, and what bounds their rounding error."""

    values: Array
    components: Array
    trace: float
    magnitudes: Array  # of the products that each eigenvalue sums
    solver_error: float
    error_growth: float


def _get_factor_dtype(moments: Moments, scatter: Scatter) -> DType:
    return choose_working_dtype(moments, scatter.sum_dtype) if scatter.blocks else FLOAT64


def _decompose_scatter(
    moments: Moments, scatter: Scatter, n_components: int | float | None
) -> Spectrum:
    min_count = max(2, n_components) if isinstance(n_components, int) else 2
    if moments.sample_count < min_count:
        raise NotFittedError(
            f"PCA with n_components={n_components} needs {min_count} samples, "
            f"but has {moments.sample_count} sample(s)"
        )
    feature_count = len(moments.mean)
    count = n_components or min(moments.sample_count, feature_count)
    squares = moments.deviation**2 * moments.total_weight
    dtype = _get_factor_dtype(moments, scatter)
    if scatter.matrix is not None:
        matrix = scatter.matrix
    elif moments.row_count > 1:
        matrix = scatter.compute_gram_matrix(dtype, moments.row_count - 1, feature_count)
    else:
        matrix = np.zeros((1, 1))
    values, vectors = compute_leading_eigenpairs(matrix, min(count, len(matrix)))
    trace, error_growth = float(matrix.trace()), 8 + 2 * len(matrix) ** 0.5

    if _is_graded(values[-1], trace, squares, dtype):
        factor = scatter.read_factor() if scatter.matrix is None else compute_graded_factor(matrix)
        values, vectors, solver_error = compute_graded_eigenpairs(factor, len(values))
        magnitudes = (vectors * vectors * squares).sum(axis=1)
    else:
        solver_error = EPSILON * values[0]
        magnitudes = (vectors * vectors * matrix.diagonal()).sum(axis=1)

    # The directions without variance are arbitrary, so they are chosen reproducibly.
    rank = int(np.count_nonzero(values > error_growth * solver_error))
    components = vectors[:rank]
    if components.shape[1] != feature_count:
        components = _compute_feature_axes(scatter, components, dtype, feature_count)
    if null_count := (count if isinstance(count, int) else len(values)) - rank:
        components = complete_basis(components, rank + null_count)
        values, magnitudes = (np.pad(a[:rank], (0, null_count)) for a in (values, magnitudes))
    return Spectrum(values, components, trace, magnitudes, solver_error, error_growth)


def _is_graded(last_value: float, trace: float, squares: Array, dtype: DType) -> bool:
    """Return whether the rounding error of large features hides components of small ones."""
    value_limit, feature_limit = UNRESOLVED_EIGENVALUE * trace, SMALL_FEATURE * trace
    if dtype == FLOAT32:
        value_limit = feature_limit = UNRESOLVED_FLOAT32_EIGENVALUE * squares.max()
    return bool(last_value < value_limit and ((squares > 0) & (squares < feature_limit)).any())


def _compute_feature_axes(
    scatter: Scatter, vectors: Array, dtype: DType, feature_count: int
) -> Array:
    """Convert eigenvectors of the Gram matrix to orthonormal components."""
    from scipy.linalg import qr

    axes = np.empty((len(vectors), feature_count))
    if not len(vectors):
        return axes
    for columns, block in scatter.iterate_columns(dtype):
        axes[:, columns] = linear(vectors.astype(dtype), block)[0]
    orthonormal = qr(axes.T, overwrite_a=True, mode="economic", check_finite=False)[0]
    return np.ascontiguousarray(orthonormal.T)


def _find_signal(spectrum: Spectrum, moments: Moments, scatter: Scatter) -> Array:
    """Return which eigenvalues exceed the rounding error of the products and of the samples.

    The error of a sum of products is in proportion to its own factors, so a component of small
    features is compared with those. Only the solver's error is in proportion to the largest.
    """

    def exceeds_sum_error(dtype: DType) -> Array:
        error = float(np.finfo(dtype).eps) * spectrum.magnitudes + spectrum.solver_error
        return spectrum.values > spectrum.error_growth * error

    def exceeds_sample_error(errors: Array) -> Array:
        # The cap makes a large constant feature contribute nothing.
        errors, axes = np.minimum(errors, 2 * moments.deviation), spectrum.components
        variances: Array = np.einsum("ij,ij,j->i", axes, axes, errors**2)
        return spectrum.values > moments.total_weight * variances

    is_signal = exceeds_sum_error(scatter.data_dtype)
    if scatter.sum_dtype != scatter.data_dtype:
        epsilon = DATA_ROUNDING_FACTOR * float(np.finfo(scatter.data_dtype).eps)
        errors = epsilon * (moments.deviation + abs(moments.mean))
        is_signal |= exceeds_sum_error(scatter.sum_dtype) & exceeds_sample_error(errors)
    return is_signal & exceeds_sample_error(CONSTANT_TOLERANCE * abs(moments.mean))


def _make_projection(
    shape: Shape,
    params: Params,
    moments: Moments,
    scatter: Scatter,
    spectrum: Spectrum | None = None,
) -> Projection:
    spectrum = spectrum or _decompose_scatter(moments, scatter, params["n_components"])
    values, components, weight = spectrum.values, spectrum.components, moments.total_weight
    # Bessel's correction removes one repeat, or one average row if the weights are normalized.
    variance = values / (weight - min(1.0, weight / moments.row_count))
    scale = np.ones(len(values))
    if params["whiten"] and params["eps"]:
        scale = np.sqrt(variance + params["eps"])
    elif params["whiten"]:
        is_signal = _find_signal(spectrum, moments, scatter)
        noise_variance = variance[0] if is_signal[0] else max(variance[0], 1.0)
        scale = np.sqrt(np.where(is_signal, variance, noise_variance))
    magnitudes = abs(components)
    leading = (magnitudes >= SIGN_TIE_RATIO * magnitudes.max(axis=1, keepdims=True)).argmax(axis=1)
    components *= np.sign(components[np.arange(len(values)), leading])[:, None]
    arrays = {
        "mean": moments.mean.reshape(shape),
        "mean_residue": moments.residual.reshape(shape),
        "components": components,
        "variance": variance,
        "variance_ratio": values / (spectrum.trace or 1.0),
        "scale": scale,
    }
    return Projection(shape, arrays)
