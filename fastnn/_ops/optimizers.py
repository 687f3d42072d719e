"""The optimizers' arguments and state. `fastnn.optim` and its reference add the arithmetic."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastnn._ops import optimizer_validation as checks
from fastnn._ops.embedding_validation import RowGradient
from fastnn._ops.native import RULE_CODES
from fastnn._ops.scalars import FLOAT_MIN, validate_float, validate_integer

if TYPE_CHECKING:
    from collections.abc import Iterable

    from numpy.typing import ArrayLike

    from fastnn._types import Array

RULES_WITH_FIRST_MOMENT = ("momentum", "nesterov", "rmsprop_momentum", "adam")
RULES_WITH_SECOND_MOMENT = ("rmsprop", "rmsprop_momentum", "adam")


class ParameterUpdate(NamedTuple):
    """One array's part of a step. `step` counts from 1."""

    value: Array
    grad: Array
    first: Array | None
    second: Array | None
    is_regularized: bool
    step: int


class Settings(NamedTuple):
    """The leading fields of the kernels' `OptimizerArgs`, with the rule by name."""

    rule: str
    lr: float
    beta1: float
    beta2: float
    eps: float
    l1: float
    l2: float
    weight_decay: float
    max_norm: float


class Optimizer(ABC):
    """Updates a list of arrays in place. `first` and `second` hold each array's moments."""

    _decouples_decay = False
    _native_settings: tuple[Settings | None, tuple[float, ...]] = None, ()  # and their source

    def __init__(
        self,
        params: Iterable[Array],
        rule: tuple[str, float, float, float],
        lr: float,
        weight_decay: float,
        l1: float,
        l2: float,
        max_norm: float | None,
        regularised: bool | Iterable[bool] | None,
    ) -> None:
        rule_name, beta1, beta2, eps = rule
        l2, weight_decay = validate_float("l2", l2), validate_float("weight_decay", weight_decay)
        if not self._decouples_decay:
            l2, weight_decay = l2 + weight_decay, 0.0
        limit = math.inf if max_norm is None else validate_float("max_norm", max_norm, FLOAT_MIN)
        penalties = (validate_float("l1", l1), l2, weight_decay, limit)
        self._settings = Settings(
            rule_name,
            validate_float("lr", lr),
            beta1,
            beta2,
            validate_float("eps", eps),
            *penalties,
        )
        self._params = checks.validate_parameters(params)
        self._regularised = checks.validate_regularised(regularised, self._params)
        self.first = self._allocate_moments(rule_name in RULES_WITH_FIRST_MOMENT)
        self.second = self._allocate_moments(rule_name in RULES_WITH_SECOND_MOMENT)
        self._steps = 0
        self._skipped_steps = [0] * len(self._params)  # Adam's bias correction is per array

    def _allocate_moments(self, is_needed: bool) -> list[Any]:
        return [
            np.zeros(
                param.shape,
                param.dtype,
                "F" if self._is_updated_transposed(param, self._regularised[i]) else "C",
            )
            if is_needed
            else None
            for i, param in enumerate(self._params)
        ]

    def _is_updated_transposed(self, value: Array, is_regularized: bool) -> bool:
        """Only max-norm distinguishes rows from columns, so a Fortran array needs no copy."""
        return value.flags.fnc and not (is_regularized and self._settings.max_norm < math.inf)

    @property
    def params(self) -> tuple[Array, ...]:
        """The arrays that `step` updates."""
        return self._params

    @property
    def regularised(self) -> tuple[bool, ...]:
        """For each array: do the penalties, the decay and the max-norm limit apply?"""
        return self._regularised

    @property
    def lr(self) -> float:
        """The learning rate. Assign to it to follow a schedule."""
        return self._settings.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._settings = Settings(
            self._settings.rule, validate_float("lr", value), *self._settings[2:]
        )

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._steps

    @steps.setter
    def steps(self, value: int) -> None:
        self._steps = validate_integer("steps", value, 0, 2**62)
        self._skipped_steps = [0] * len(self._params)

    def get_native_settings(self) -> tuple[float, ...]:
        """Return the settings in the kernels' form."""
        settings, native_settings = self._native_settings
        if settings is not self._settings:
            native_settings = RULE_CODES[self._settings.rule], *self._settings[1:]
            self._native_settings = self._settings, native_settings
        return native_settings

    def step(self, grads: Iterable[ArrayLike | RowGradient | None]) -> None:
        """Update the arrays in place.

        Parameters
        ----------
        grads : iterable of array_like, RowGradient or None
            One gradient per array, of its shape. A `RowGradient` updates only its rows and their
            moments. None leaves an array, its moments and its step count unchanged.

        Raises
        ------
        TypeError, ValueError
            If a gradient has the wrong type or shape. Nothing is written then.
        """
        given = tuple(grads) if type(grads) is list else checks.as_tuple("grads", grads)
        if not self._try_fast_step(given):
            self._step_with_checks(given)
        self._steps += 1

    def _try_fast_step(self, grads: tuple[object, ...]) -> bool:
        return False

    def _step_with_checks(self, grads: tuple[object, ...]) -> None:
        gradients = checks.validate_gradients(grads, self._params)
        self._check_state(gradients)
        updates, scatters = [], []
        for i, grad in gradients.items():
            arrays = [self._params[i], self.first[i], self.second[i]]
            if isinstance(grad, RowGradient):
                if self._regularised[i] and self._settings.max_norm < math.inf:
                    raise ValueError(f"max_norm limits whole columns, so grads[{i}] must be dense")
                indices, grad = grad
                rows = [None if array is None else array[indices] for array in arrays]
                scatters += [
                    (a, indices, r) for a, r in zip(arrays, rows, strict=True) if a is not None
                ]
                arrays = rows
            value, first, second = arrays
            step = self._steps - self._skipped_steps[i] + 1
            updates.append(ParameterUpdate(value, grad, first, second, self._regularised[i], step))
        self._apply_updates(updates)
        for array, indices, updated_rows in scatters:
            array[indices] = updated_rows
        self._skipped_steps = [
            count + (i not in gradients) for i, count in enumerate(self._skipped_steps)
        ]

    def _check_state(self, indices: Iterable[int]) -> None:
        """These arrays are public, so they may have been reshaped, locked or replaced."""
        checks.check_count("first", self.first, self._params)
        checks.check_count("second", self.second, self._params)
        for i in indices:
            checks.check_updatable(f"params[{i}]", self._params[i])
            if self._settings.rule in RULES_WITH_FIRST_MOMENT:
                checks.check_updatable(f"first[{i}]", self.first[i], self._params[i])
            if self._settings.rule in RULES_WITH_SECOND_MOMENT:
                checks.check_updatable(f"second[{i}]", self.second[i], self._params[i])

    def _get_written_arrays(self) -> list[Any]:
        """The lists of arrays that a step writes."""
        rule = self._settings.rule
        first, second = rule in RULES_WITH_FIRST_MOMENT, rule in RULES_WITH_SECOND_MOMENT
        return [self._params, *[self.first] * first, *[self.second] * second]

    @abstractmethod
    def _apply_updates(self, updates: list[ParameterUpdate]) -> None: ...

    @abstractmethod
    def penalty(self) -> float:
        """Compute `l1 * sum(abs(w)) + l2 / 2 * sum(w**2)` over the regularised arrays.

        Returns
        -------
        float
            The penalty of the current values.
        """

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._params)} arrays, lr={self.lr:g}>"


class SGD(Optimizer):
    def __init__(
        self,
        params: Iterable[Array],
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        l1: float = 0.0,
        l2: float = 0.0,
        max_norm: float | None = None,
        regularised: bool | Iterable[bool] | None = None,
    ) -> None:
        momentum = validate_float("momentum", momentum, 0.0, 1.0)
        rule_name = "sgd" if momentum == 0 else "nesterov" if nesterov else "momentum"
        rule = (rule_name, momentum, 0.0, 0.0)
        super().__init__(params, rule, lr, weight_decay, l1, l2, max_norm, regularised)


class RMSProp(Optimizer):
    def __init__(
        self,
        params: Iterable[Array],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        max_norm: float | None = None,
        regularised: bool | Iterable[bool] | None = None,
    ) -> None:
        momentum = validate_float("momentum", momentum, 0.0, 1.0)
        rule_name = "rmsprop_momentum" if momentum else "rmsprop"
        rule = (rule_name, momentum, checks.validate_decay_rate("alpha", alpha), eps)
        super().__init__(params, rule, lr, weight_decay, l1, l2, max_norm, regularised)


class Adam(Optimizer):
    def __init__(
        self,
        params: Iterable[Array],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        max_norm: float | None = None,
        regularised: bool | Iterable[bool] | None = None,
    ) -> None:
        rule = ("adam", *checks.validate_betas(betas), eps)
        super().__init__(params, rule, lr, weight_decay, l1, l2, max_norm, regularised)


class AdamW(Optimizer):
    _decouples_decay = True

    def __init__(
        self,
        params: Iterable[Array],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        max_norm: float | None = None,
        regularised: bool | Iterable[bool] | None = None,
    ) -> None:
        rule = ("adam", *checks.validate_betas(betas), eps)
        super().__init__(params, rule, lr, weight_decay, l1, l2, max_norm, regularised)
