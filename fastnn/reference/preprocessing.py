"""`fastnn.preprocessing`'s arithmetic, in float64. These steps store all fitted samples."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import numpy as np

from fastnn._ops.arrays import as_numeric_array
from fastnn._ops.outputs import copy_to_output, prepare_output
from fastnn._types import FLOAT32, FLOAT64, Array

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["PCA", "Center", "MaxAbs", "Standardize"]


class _Step:
    _samples: Array | None = None
    _weights: Array
    mean_: Array | float = 0.0
    scale_: Array | float = 1.0

    def fit(self, x: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        weights = _get_weights(x, sample_weight)
        samples, weights = as_numeric_array("x", x)[weights > 0], weights[weights > 0]
        if samples.ndim < 2 or not samples.size or not np.isfinite(samples).all():
            raise ValueError("x must be finite, not empty, and of shape (samples, features, ...)")
        self._samples, self._weights = samples, weights
        self._fit_statistics(samples.astype(FLOAT64))
        return self

    def partial_fit(
        self, x: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        if self._samples is None:
            return self.fit(x, y, sample_weight)
        weights = np.concatenate([self._weights, _get_weights(x, sample_weight)])
        return self.fit(np.concatenate([self._samples, x]), y, weights)

    def fit_transform(
        self,
        x: ArrayLike,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        return self.fit(x, y, sample_weight).transform(x, out=out)

    def transform(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        x = as_numeric_array("x", x)
        return _round_result(self._apply_forward(x.astype(FLOAT64)), x, out)

    def inverse_transform(self, x: ArrayLike, *, out: Array | None = None) -> Array:
        x = as_numeric_array("x", x)
        return _round_result(self._apply_inverse(x.astype(FLOAT64)), x, out)

    def _fit_statistics(self, x: Array) -> None:
        raise NotImplementedError

    def _apply_forward(self, x: Array) -> Array:
        return (x - self.mean_) / self.scale_

    def _apply_inverse(self, y: Array) -> Array:
        return y * self.scale_ + self.mean_


def _round_result(result: Array, x: Array, out: Array | None) -> Array:
    dtype = np.result_type(x.dtype, FLOAT32)
    if out is None:
        return result.astype(dtype)
    target = prepare_output("out", out, result.shape, dtype, {"x": x}, "x")
    target[...] = result
    return copy_to_output(out, target)


def _get_weights(x: ArrayLike, sample_weight: ArrayLike | None) -> Array:
    return np.ones(np.shape(x)[:1]) if sample_weight is None else np.asarray(sample_weight, FLOAT64)


def _compute_mean(x: Array, axes: tuple[int, ...], weights: Array) -> Array:
    """The second pass makes the mean of a constant feature exact."""
    weights = np.broadcast_to(weights, x.shape[::-1]).T
    estimate = np.average(x, axes, weights, keepdims=True)
    mean: Array = (estimate + np.average(x - estimate, axes, weights, keepdims=True))[0]
    return mean


class Center(_Step):
    def __init__(self, per: str = "feature", *, channel_axis: int = -1) -> None:
        self.per, self.channel_axis = per, channel_axis

    def _get_pooled_axes(self, x: Array) -> tuple[int, ...]:
        kept = {"feature": range(1, x.ndim), "channel": [self.channel_axis % x.ndim], "global": []}
        return tuple(axis for axis in range(x.ndim) if axis not in kept[self.per])

    def _fit_statistics(self, x: Array) -> None:
        self.mean_ = _compute_mean(x, self._get_pooled_axes(x), self._weights)


class Standardize(Center):
    def _fit_statistics(self, x: Array) -> None:
        super()._fit_statistics(x)
        deviation = np.sqrt(
            _compute_mean((x - self.mean_) ** 2, self._get_pooled_axes(x), self._weights)
        )
        is_varying = deviation > 2 * np.finfo(FLOAT64).eps * np.abs(self.mean_)
        self.scale_ = np.where(is_varying, deviation, 1.0)


class MaxAbs(_Step):
    def _fit_statistics(self, x: Array) -> None:
        peak = abs(x).max(axis=0)
        self.scale_ = np.where(peak > 0, peak, 1.0)


class PCA(_Step):
    """By a singular value decomposition of the centered samples."""

    def __init__(
        self,
        n_components: int | float | None = None,
        whiten: bool = False,
        *,
        eps: float | None = None,
    ) -> None:
        self.n_components, self.whiten, self.eps = n_components, whiten, eps

    def _fit_statistics(self, x: Array) -> None:
        self.mean_ = _compute_mean(x, (0,), self._weights)
        centered = (x - self.mean_).reshape(len(x), -1) * np.sqrt(self._weights)[:, None]
        _, singular, axes = np.linalg.svd(centered, full_matrices=False)
        variance = singular**2 / (self._weights.sum() - min(1.0, self._weights.mean()))
        ratio = variance / (variance.sum() or 1.0)
        count = self.n_components
        if isinstance(count, float):
            count = int(np.searchsorted(ratio.cumsum(), count)) + 1
        axes, variance = axes[:count], variance[:count]
        leading = (abs(axes) >= 0.999 * abs(axes).max(axis=1, keepdims=True)).argmax(axis=1)
        self.components_ = axes * np.sign(axes[np.arange(len(axes)), leading])[:, None]
        self.explained_variance_, self.explained_variance_ratio_ = variance, ratio[:count]
        is_noise = variance <= 1e-14 * variance[0]
        eps = self.eps or np.where(is_noise, variance[0] or 1.0, 0.0)
        self.scale_ = np.sqrt(variance + eps) if self.whiten else 1.0

    def _apply_forward(self, x: Array) -> Array:
        y: Array = (x - self.mean_).reshape(len(x), np.size(self.mean_)) @ self.components_.T
        return y / self.scale_

    def _apply_inverse(self, y: Array) -> Array:
        x: Array = (y * self.scale_) @ self.components_
        return x.reshape(len(y), *np.shape(self.mean_)) + self.mean_
