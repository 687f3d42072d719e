"""The optimizers of `fastnn.optim`, as plain NumPy formulas."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastnn._ops import optimizers
from fastnn._ops.optimizers import ParameterUpdate, Settings
from fastnn._types import Array
from fastnn.reference._common import ignore_float_errors

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSProp"]


def _flush_to_zero(value: Array, threshold: float) -> Array:
    return np.where(abs(value) < threshold, 0, value)


def _update_moment(moment: Array, beta: float, increment: Array) -> Array:
    value = _flush_to_zero(
        beta * moment.astype(np.float64) + increment, float(np.finfo(moment.dtype).tiny)
    )
    moment[...] = value
    return value


def _compute_direction(
    settings: Settings, step: int, g: Array, first: Any, second: Any, threshold: float
) -> Any:
    if settings.rule == "sgd":
        return g
    if settings.rule == "momentum":
        return _update_moment(first, settings.beta1, g)
    if settings.rule == "nesterov":
        return g + settings.beta1 * _update_moment(first, settings.beta1, g)
    root = np.sqrt(_update_moment(second, settings.beta2, (1 - settings.beta2) * g**2))
    if settings.rule == "adam":
        mean = _update_moment(first, settings.beta1, (1 - settings.beta1) * g) / (
            1 - settings.beta1**step
        )
        correction = np.sqrt(1 - settings.beta2**step)
        return mean / (root / correction + max(settings.eps, threshold / correction))
    scaled = g / (root + max(settings.eps, threshold))
    return scaled if settings.rule == "rmsprop" else _update_moment(first, settings.beta1, scaled)


@ignore_float_errors
def apply_update(settings: Settings, update: ParameterUpdate) -> None:
    """One step on one array and its moments, in place."""
    value, grad, first, second, is_regularized, step = update
    threshold = float(np.finfo(value.dtype).tiny) ** 0.5
    w, g = value.astype(np.float64), grad.astype(np.float64)
    if is_regularized and (settings.l1 or settings.l2 or settings.weight_decay):
        g = g + settings.l1 * np.sign(w) + settings.l2 * w
        w = w - settings.lr * settings.weight_decay * w
    w = w - settings.lr * _compute_direction(settings, step, g, first, second, threshold)
    if is_regularized and (settings.l2 or settings.weight_decay):
        w = _flush_to_zero(w, threshold)
    if is_regularized:
        norms = np.sqrt(np.sum(w**2, axis=tuple(range(w.ndim - 1)) or None))
        w = w * np.where(norms > settings.max_norm, settings.max_norm / norms, 1)
    value[...] = w


class Optimizer(optimizers.Optimizer):
    """See `fastnn.optim.Optimizer`."""

    def _apply_updates(self, updates: list[ParameterUpdate]) -> None:
        for update in updates:
            apply_update(self._settings, update)

    @ignore_float_errors
    def penalty(self) -> float:
        l1, l2 = self._settings.l1, self._settings.l2
        pairs = zip(self._params, self._regularised, strict=True)
        magnitudes = (
            abs(w.astype(np.float64))
            for w, is_regularized in pairs
            if is_regularized and (l1 or l2)
        )
        return float(sum(np.sum(magnitude * (l1 + l2 / 2 * magnitude)) for magnitude in magnitudes))


class SGD(Optimizer, optimizers.SGD):
    """See `fastnn.optim.SGD`."""


class RMSProp(Optimizer, optimizers.RMSProp):
    """See `fastnn.optim.RMSProp`."""


class Adam(Optimizer, optimizers.Adam):
    """See `fastnn.optim.Adam`."""


class AdamW(Optimizer, optimizers.AdamW):
    """See `fastnn.optim.AdamW`."""
