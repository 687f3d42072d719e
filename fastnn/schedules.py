"""Learning-rate schedules for `Network.fit`.

A schedule is a function of the number of epochs done and of the network's history, and returns a
factor for the learning rate. It holds no state, so a resumed fit continues where it stopped. A
`StepSchedule` changes the rate at every step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastnn._ops.scalars import validate_float, validate_integer
from fastnn._types import Array

__all__ = ["StepSchedule", "cosine", "exponential", "linear", "plateau", "step"]

Schedule: TypeAlias = Callable[[int, dict[str, list[float]]], float]


class StepSchedule:
    """A schedule with a factor for every step.

    Parameters
    ----------
    function : callable
        Takes an array of shape (steps,): the epochs done at the middle of each step, as fractions
        that count the epochs of all fits. Returns the learning rate's factors, of shape (steps,),
        or factors of shape (steps, 3) for the learning rate, the penalties and weight decay, and
        the dropout probabilities. The dropout factors are at most 1.

    Raises
    ------
    TypeError
        If `function` is not callable.

    Examples
    --------
    >>> warmup = StepSchedule(lambda epochs: np.minimum(epochs / 0.5, 1))
    """

    def __init__(self, function: Callable[[Array], ArrayLike]) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, got {function!r:.80}")
        self.function = function

    def __call__(self, epoch: int, history: dict[str, list[float]]) -> float:
        """Return the learning rate's factor at the middle of `epoch`, which the history records.

        Parameters
        ----------
        epoch : int
            The number of epochs done.
        history : dict
            Ignored.

        Returns
        -------
        float

        Raises
        ------
        ValueError
            As in `compute_factors`.
        """
        return float(self.compute_factors(np.array([epoch + 0.5]))[0, 0])

    def compute_factors(self, epochs: Array) -> Array:
        """Evaluate the function.

        Parameters
        ----------
        epochs : ndarray of shape (steps,)
            The epochs done at each step.

        Returns
        -------
        ndarray of shape (steps, 3)
            The factors for the learning rate, the decay and dropout.

        Raises
        ------
        ValueError
            If the function's result has another shape, or is out of range.
        """
        values, factors = np.asarray(self.function(epochs), float), np.ones((len(epochs), 3))
        if values.shape not in ((), epochs.shape, factors.shape):
            raise ValueError(
                f"a step schedule must return shape {epochs.shape} or {factors.shape}, "
                f"got {values.shape}"
            )
        factors[:, slice(None) if values.ndim == 2 else 0] = values
        if not (0 <= factors.min() <= factors.max() < math.inf and factors[:, 2].max() <= 1):
            raise ValueError(
                "the schedule's factors must be finite and at least 0, and those of dropout at "
                f"most 1, got {factors.min()} to {factors.max()} in epoch {int(epochs[0]) + 1}"
            )
        return factors


def cosine(epochs: int, *, warmup: float = 0, per_step: bool = False) -> Schedule:
    """Rise linearly to 1, then fall along half a cosine to 0.

    Parameters
    ----------
    epochs : int
        The epochs of all fits together. An epoch past the end raises ValueError.
    warmup : int or float, default 0
        The epochs of the rise, which may be a fraction if `per_step`.
    per_step : bool, default False
        Whether the rate changes at every step rather than every epoch.

    Returns
    -------
    callable
        The schedule.

    Raises
    ------
    ValueError
        Unless `0 <= warmup < epochs`.
    """
    return _make_falling(epochs, warmup, per_step, lambda done: (1 + np.cos(np.pi * done)) / 2)


def linear(epochs: int, *, warmup: float = 0, per_step: bool = False) -> Schedule:
    """Rise linearly to 1, then fall linearly to 0.

    Parameters
    ----------
    epochs : int
        The epochs of all fits together. An epoch past the end raises ValueError.
    warmup : int or float, default 0
        The epochs of the rise, which may be a fraction if `per_step`.
    per_step : bool, default False
        Whether the rate changes at every step rather than every epoch.

    Returns
    -------
    callable
        The schedule.

    Raises
    ------
    ValueError
        Unless `0 <= warmup < epochs`.
    """
    return _make_falling(epochs, warmup, per_step, lambda done: 1 - done)


def _make_falling(
    epochs: int, warmup: float, per_step: bool, curve: Callable[[Array], Array]
) -> Schedule:
    epochs = validate_integer("epochs", epochs, 1)
    if per_step:
        warmup = validate_float("warmup", warmup, 0.0, math.nextafter(epochs, 0))
    else:
        warmup = validate_integer("warmup", warmup, 0, epochs - 1)

    def check_epoch(epoch: int) -> None:
        if epoch >= epochs:
            raise ValueError(
                f"the schedule ends after {epochs} epochs, and the network has had {epoch}: "
                "a schedule counts the epochs of all fits"
            )

    def compute_epoch_factor(epoch: int, history: dict[str, list[float]]) -> float:
        check_epoch(epoch)
        if epoch < warmup:
            return (epoch + 1) / (warmup + 1)
        return float(curve(np.asarray((epoch - warmup) / (epochs - warmup))))

    def compute_step_factors(done: Array) -> Array:
        check_epoch(int(done[0]))
        falling = curve(np.minimum((done - warmup) / (epochs - warmup), 1))
        return np.where(done < warmup, done / (warmup or 1), falling)

    return StepSchedule(compute_step_factors) if per_step else compute_epoch_factor


def step(every: int, factor: float = 0.1) -> Schedule:
    """Multiply the rate by `factor` at regular intervals.

    Parameters
    ----------
    every : int
        The interval in epochs.
    factor : float, default 0.1
        In [0, 1].

    Returns
    -------
    callable
        The schedule.

    Raises
    ------
    ValueError
        If an argument is out of range.
    """
    every, factor = validate_integer("every", every, 1), validate_float("factor", factor, 0.0, 1.0)
    return lambda epoch, history: factor ** (epoch // every)


def exponential(factor: float, *, per_step: bool = False) -> Schedule:
    """Multiply the rate by `factor` in each epoch.

    Parameters
    ----------
    factor : float
        In [0, 1].
    per_step : bool, default False
        Whether the rate falls at every step rather than after every epoch.

    Returns
    -------
    callable
        The schedule.

    Raises
    ------
    ValueError
        If `factor` is out of range.
    """
    factor = validate_float("factor", factor, 0.0, 1.0)
    return StepSchedule(lambda done: factor**done) if per_step else step(1, factor)


def plateau(patience: int = 3, factor: float = 0.5) -> Schedule:
    """Multiply the rate by `factor` each time `patience` epochs bring no lower loss.

    It watches the fit's validation loss if there is one, or else its training loss. It starts again
    when a fit measures that loss on other data.

    Parameters
    ----------
    patience : int, default 3
        The epochs without improvement before each reduction.
    factor : float, default 0.5
        In [0, 1].

    Returns
    -------
    callable
        The schedule.

    Raises
    ------
    ValueError
        If an argument is out of range.
    """
    patience = validate_integer("patience", patience, 1)
    factor = validate_float("factor", factor, 0.0, 1.0)

    def compute_factor(epoch: int, history: dict[str, list[float]]) -> float:
        # A fit passes a ScheduleHistory, whose cache spares scanning the same epochs again.
        default_name = "validation_loss" if "validation_loss" in history else "loss"
        name = getattr(history, "loss_name", default_name)
        first_epoch, cache = getattr(history, "first_epoch", 0), getattr(history, "cache", {})
        series, state = cache.get(("plateau", patience), (None, None))
        if series != (name, first_epoch):
            state = first_epoch, math.inf, 0, 0
        start, lowest, stalled_epochs, reductions = state
        losses = history.get(name, [])[start:]
        for loss in losses:
            if loss < lowest:
                lowest, stalled_epochs = loss, 0
            elif not math.isnan(loss):
                stalled_epochs += 1
                reductions += stalled_epochs % patience == 0
        state = start + len(losses), lowest, stalled_epochs, reductions
        cache["plateau", patience] = (name, first_epoch), state
        return float(factor**reductions)

    return compute_factor
