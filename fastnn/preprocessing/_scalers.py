"""The steps that shift or scale each feature."""

from __future__ import annotations

from typing import Literal

import numpy as np

from fastnn._ops.scalars import validate_integer
from fastnn._types import Array, Shape
from fastnn.preprocessing._maps import Rescaling
from fastnn.preprocessing._moments import Moments, pool_moments
from fastnn.preprocessing._samples import Layout
from fastnn.preprocessing._step import FittedState, Params, Step


def get_pooled_axes(shape: Shape, params: Params) -> tuple[int, ...]:
    """Return the axes of a sample along which features share their statistics."""
    per = params.get("per", "feature")
    if per == "feature":
        return ()
    channel_axis = params["channel_axis"] % (len(shape) + 1) - 1 if per == "channel" else None
    return tuple(axis for axis in range(len(shape)) if axis != channel_axis)


class Scaler(Step):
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
        pooled = pool_moments(moments, layout.shape, get_pooled_axes(layout.shape, params))
        rescaling = Rescaling(layout.shape, self._compute_arrays(pooled))
        return FittedState(layout, params, moments.total_weight, rescaling, moments)

    def _compute_arrays(self, moments: Moments) -> dict[str, Array]:
        raise NotImplementedError


class _CenteringScaler(Scaler):
    _parameter_names = ("per", "channel_axis")

    def __init__(
        self, per: Literal["feature", "global", "channel"] = "feature", *, channel_axis: int = -1
    ) -> None:
        self.per = per
        self.channel_axis = channel_axis

    @property
    def mean_(self) -> Array:
        """The means that `transform` subtracts. They broadcast against one sample."""
        return self._get_array("mean")

    def _validate_params(self, shape: Shape) -> Params:
        if not isinstance(self.per, str) or self.per not in ("feature", "global", "channel"):
            raise ValueError(f"per must be 'feature', 'global' or 'channel', got {self.per!r}")
        axis = validate_integer("channel_axis", self.channel_axis, -64, 64)
        if self.per == "channel" and len(shape) < 2:
            raise ValueError(
                "per='channel' needs x of a shape like (samples, height, width, channels), "
                f"but its samples are flat, of shape {shape}"
            )
        if self.per == "channel" and not 0 < abs(axis) <= len(shape):
            raise ValueError(
                f"channel_axis must be one of x's {len(shape) + 1} axes but the first, got {axis}"
            )
        return {"per": str(self.per), "channel_axis": axis}

    def _compute_arrays(self, moments: Moments) -> dict[str, Array]:
        return {"mean": moments.mean, "mean_residue": moments.residual}


class Center(_CenteringScaler):
    """Subtract the mean.

    Parameters
    ----------
    per : {"feature", "channel", "global"}, default "feature"
        Which elements of a sample share a mean.
    channel_axis : int, default -1
        With per="channel", an axis of x: -1 for (N, H, W, C), and 1 for (N, C, H, W).

    Attributes
    ----------
    mean_ : ndarray
        Read-only float64, broadcastable to a sample.

    Raises
    ------
    TypeError, ValueError
        In a fit, if a parameter is invalid or does not suit the samples' shape.
    """


class Standardize(_CenteringScaler):
    """Subtract the mean, and divide by the standard deviation.

    Parameters
    ----------
    per : {"feature", "channel", "global"}, default "feature"
        Which elements of a sample share their statistics.
    channel_axis : int, default -1
        With per="channel", an axis of x: -1 for (N, H, W, C), and 1 for (N, C, H, W).

    Attributes
    ----------
    mean_, scale_ : ndarray
        Read-only float64, broadcastable to a sample. `scale_` is the biased standard deviation, or
        1 for a constant feature.

    Raises
    ------
    TypeError, ValueError
        In a fit, if a parameter is invalid or does not suit the samples' shape.
    """

    @property
    def scale_(self) -> Array:
        """The divisors of `transform`. They broadcast against one sample."""
        return self._get_array("scale")

    def _compute_arrays(self, moments: Moments) -> dict[str, Array]:
        scale = np.where(moments.is_varying(), moments.deviation, 1.0)
        return {**super()._compute_arrays(moments), "scale": scale}


class MaxAbs(Scaler):
    """Divide each feature by its largest magnitude, which maps the fitted data into [-1, 1].

    Attributes
    ----------
    scale_ : ndarray of the shape of a sample
        Read-only float64: the largest magnitude, or 1 for a feature that was always 0.
    """

    @property
    def scale_(self) -> Array:
        """The divisors of `transform`. They broadcast against one sample."""
        return self._get_array("scale")

    def _compute_arrays(self, moments: Moments) -> dict[str, Array]:
        return {"scale": np.where(moments.peak > 0, moments.peak, 1.0)}
