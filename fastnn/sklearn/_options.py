"""An MLP estimator's validated parameters, and the network settings that they stand for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastnn._network.settings import Settings
from fastnn._ops.activation_table import ACTIVATIONS
from fastnn._ops.optimizer_validation import validate_decay_rate
from fastnn._ops.scalars import FLOAT_MIN, validate_choice, validate_float, validate_integer
from fastnn._training.losses import LOSSES
from fastnn.layers._base import MAX_UNITS

AUTO_BATCH_SIZE = 200
# The network's loss for one of many classes, and for a yes or no per output.
CLASSIFIER_LOSSES = {
    "log_loss": ("cross_entropy", "sigmoid_cross_entropy"),
    "hinge": ("hinge", "binary_hinge"),
    "squared_hinge": ("squared_hinge", "squared_binary_hinge"),
}
REGRESSOR_LOSSES = [name for name, info in LOSSES.items() if info.family == "values"]
COMMON_PARAMETERS = (
    *("hidden_layer_sizes", "activation", "solver", "alpha", "batch_size", "learning_rate"),
    *("learning_rate_init", "power_t", "max_iter", "shuffle", "tol", "verbose", "warm_start"),
    *("momentum", "nesterovs_momentum", "early_stopping", "validation_fraction", "beta_1"),
    *("beta_2", "epsilon", "n_iter_no_change", "max_fun", "dropout", "batch_norm", "l1"),
    *("max_norm", "precision", "loss"),
)


class InvalidInputError(ValueError, TypeError):
    """Of both types, as scikit-learn's error for a parameter is."""


def store_parameters(estimator: object, arguments: Mapping[str, object]) -> None:
    """Set an attribute for each of a constructor's `locals()`, as scikit-learn requires."""
    for name, value in arguments.items():
        if name != "self":
            setattr(estimator, name, value)


def read_options(estimator: object, names: tuple[str, ...]) -> Options:
    """Validating takes as long as a `partial_fit` on a few rows, so the results are cached."""
    values = itemgetter(*names)(vars(estimator))
    try:
        try:
            return _get_cached_options(names, *values)
        except TypeError:  # a value is invalid or unhashable
            return _get_cached_options.__wrapped__(names, *values)
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"{type(estimator).__name__}: {error}") from None


@lru_cache(64, typed=True)
def _get_cached_options(names: tuple[str, ...], *values: object) -> Options:
    return Options(SimpleNamespace(**dict(zip(names, values, strict=True))))


class Options:
    """All the parameters are validated, also those that the chosen solver ignores."""

    def __init__(self, parameters: SimpleNamespace) -> None:
        self._settings: dict[str, Settings] = {}
        self._read_loop(parameters)
        self._read_optimizer(parameters)
        self._read_network(parameters)
        self._read_loss(parameters)

    def get_settings(self, loss: str) -> Settings:
        """`loss` is the network's name for it, which can depend on the targets."""
        if loss not in self._settings:
            parameter = LOSSES[loss].parameter
            options = {
                n: v for n, v in self._loss_options.items() if parameter and n == parameter.name
            }
            self._settings[loss] = Settings(loss=loss, loss_options=options, **self._fields)
        return self._settings[loss]

    def _read_loop(self, given: SimpleNamespace) -> None:
        self.has_auto_batch_size = isinstance(given.batch_size, str) and given.batch_size == "auto"
        self.batch_size = AUTO_BATCH_SIZE
        if not self.has_auto_batch_size:
            self.batch_size = validate_integer("batch_size, unless 'auto',", given.batch_size, 1)
        self.max_iter = validate_integer("max_iter", given.max_iter, 1)
        self.max_fun = validate_integer("max_fun", given.max_fun, 1)
        self.tol = validate_float("tol", given.tol)
        self.n_iter_no_change: float = given.n_iter_no_change
        if self.n_iter_no_change != math.inf:
            validate_integer("n_iter_no_change, unless infinite,", self.n_iter_no_change, 1)
        self.shuffle = _validate_bool("shuffle", given.shuffle)
        self.warm_start = _validate_bool("warm_start", given.warm_start)
        self.early_stopping = _validate_bool("early_stopping", given.early_stopping)
        fraction = given.validation_fraction
        self.validation_fraction = validate_decay_rate("validation_fraction", fraction)
        self.verbose = given.verbose
        if not isinstance(self.verbose, (bool, np.bool_)):
            validate_integer("verbose", self.verbose, 0)

    def _read_optimizer(self, given: SimpleNamespace) -> None:
        self.solver = validate_choice("solver", given.solver, ("adam", "sgd", "lbfgs"))
        schedules = ("constant", "invscaling", "adaptive")
        schedule = validate_choice("learning_rate", given.learning_rate, schedules)
        self.schedule = schedule if self.solver == "sgd" else "constant"
        self.rate = validate_float("learning_rate_init", given.learning_rate_init, FLOAT_MIN)
        self.power_t = validate_float("power_t", given.power_t)
        sgd = {
            "momentum": validate_float("momentum", given.momentum, 0.0, 1.0),
            "nesterov": _validate_bool("nesterovs_momentum", given.nesterovs_momentum),
        }
        betas = [validate_decay_rate(name, getattr(given, name)) for name in ("beta_1", "beta_2")]
        adam = {"betas": betas, "eps": validate_float("epsilon", given.epsilon, FLOAT_MIN)}
        self._fields: dict[str, Any] = {  # of `Settings`
            "optimizer": "sgd" if self.solver == "sgd" else "adam",
            "optimizer_options": sgd if self.solver == "sgd" else adam,
            "learning_rate": self.rate,
            "l1": validate_float("l1", given.l1),
            "l2": validate_float("alpha", given.alpha),
        }

    def _read_network(self, given: SimpleNamespace) -> None:
        sizes, norm = given.hidden_layer_sizes, given.batch_norm
        self.activation = validate_choice("activation", given.activation, ACTIVATIONS)
        self._fields |= {
            "hidden": tuple(
                validate_integer("each size in hidden_layer_sizes", size, 1, MAX_UNITS)
                for size in (sizes if isinstance(sizes, Iterable) else [sizes])
            ),
            "activation": self.activation,
            "dropout": given.dropout,
            "batch_norm": norm if isinstance(norm, str) else _validate_bool("batch_norm", norm),
            "max_norm": given.max_norm,
            "precision": given.precision,
        }
        Settings(**self._fields)
        for name in ("dropout", "batch_norm", "l1", "max_norm", "precision"):
            if self.solver == "lbfgs" and np.any(np.asarray(self._fields[name], object)):
                raise ValueError(
                    f"{name} needs solver='adam' or 'sgd', since L-BFGS takes a fixed, smooth "
                    "objective without constraints"
                )

    def _read_loss(self, given: SimpleNamespace) -> None:
        if hasattr(given, "label_smoothing"):
            self.loss = validate_choice("loss", given.loss, CLASSIFIER_LOSSES)
            smoothing = validate_float("label_smoothing", given.label_smoothing, 0.0, 1.0)
            if smoothing and self.loss != "log_loss":
                raise ValueError(f"label_smoothing needs loss='log_loss', got {self.loss!r}")
            self._loss_options = {"label_smoothing": smoothing}
        else:
            self.loss = validate_choice("loss", given.loss, REGRESSOR_LOSSES)
            self._loss_options = {
                "delta": validate_float("delta", given.delta, FLOAT_MIN),
                "quantile": validate_float("quantile", given.quantile, 0.0, 1.0),
            }


def _validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)
