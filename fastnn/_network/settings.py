"""A network's validated hyperparameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fastnn import init
from fastnn._network.custom_loss import UserLoss
from fastnn._ops.activation_table import ACTIVATIONS
from fastnn._ops.optimizer_validation import validate_decay_rate
from fastnn._ops.scalars import (
    FLOAT_MAX,
    FLOAT_MIN,
    is_bf16_requested,
    validate_choice,
    validate_float,
    validate_integer,
)
from fastnn._training.losses import CUSTOM_LOSS, LOSSES, get_loss_info
from fastnn._training.optimizer import OPTIMIZERS, OptimizerOptions
from fastnn.layers import Activation, BatchNorm, Dropout, Layer, Linear
from fastnn.layers._base import MAX_UNITS, describe_layer, restore_layer, validate_layers

MAX_HIDDEN_LAYERS = 1000
# These shape the arrays or give them their meaning, so they cannot change once those exist.
FIXED_SETTINGS = frozenset(
    {"hidden", "activation", "batch_norm", "init", "bias_init", "optimizer", "dtype", "seed"}
)
# These describe the layers that `hidden` gives by size.
SIZE_SETTINGS = ("activation", "dropout", "batch_norm", "norm_decay", "norm_eps")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Settings:
    """`Network` documents the fields. Those typed Any take several forms, and are normalized."""

    hidden: Any = (100,)
    activation: Any = "relu"
    dropout: Any = 0.0
    input_dropout: float = 0.0
    batch_norm: bool | str = False
    norm_decay: float = 0.9
    norm_eps: float = 1e-5
    loss: str | UserLoss = "cross_entropy"
    loss_options: Any = field(default_factory=dict)
    init: str = "auto"
    bias_init: float = 0.0
    optimizer: str = "adam"
    learning_rate: float = 1e-3
    optimizer_options: Any = field(default_factory=dict)
    l1: float = 0.0
    l2: float = 0.0
    max_norm: float | None = None
    clip_norm: float | None = None
    ema_decay: float | None = None
    dtype: Any = None
    precision: str | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (callable(self.loss) or self.loss == CUSTOM_LOSS):
            validate_choice("loss", self.loss, LOSSES)
        options = _validate_mapping("optimizer_options", self.optimizer_options)
        vars(self).update(
            hidden=_validate_hidden(self.hidden),
            input_dropout=validate_decay_rate("input_dropout", self.input_dropout),
            batch_norm=_validate_placement(self.batch_norm),
            norm_decay=validate_float("norm_decay", self.norm_decay, 0.0, 1.0),
            norm_eps=validate_float("norm_eps", self.norm_eps, FLOAT_MIN),
            loss_options=_validate_loss_options(self.loss_name, self.loss_options),
            init=validate_choice("init", self.init, ["auto", *init.BY_NAME]),
            bias_init=validate_float("bias_init", self.bias_init, -FLOAT_MAX),
            optimizer=validate_choice("optimizer", self.optimizer, OPTIMIZERS),
            learning_rate=validate_float("learning_rate", self.learning_rate),
            optimizer_options={name: np.asarray(value).tolist() for name, value in options.items()},
            l1=validate_float("l1", self.l1),
            l2=validate_float("l2", self.l2),
        )
        optional: dict[str, Callable[[str, Any], object]] = {
            "max_norm": lambda name, value: validate_float(name, value, FLOAT_MIN),
            "clip_norm": lambda name, value: validate_float(name, value, FLOAT_MIN),
            "ema_decay": validate_decay_rate,
            "dtype": lambda name, value: validate_dtype(np.dtype(value).name),
            "seed": lambda name, value: validate_integer(name, value, 0, 2**64 - 1),
        }
        for name, validate in optional.items():
            if vars(self)[name] is not None:
                vars(self)[name] = validate(name, vars(self)[name])
        self._validate_size_settings()
        is_bf16_requested(self.precision, np.dtype(self.dtype or "float32"))
        _ = self.optimizer_spec

    @property
    def loss_name(self) -> str:
        return CUSTOM_LOSS if callable(self.loss) else self.loss

    @property
    def has_layer_list(self) -> bool:
        return bool(self.hidden) and isinstance(self.hidden[0], Layer)

    @cached_property
    def optimizer_spec(self) -> OptimizerOptions:
        return OptimizerOptions(
            self.optimizer,
            self.learning_rate,
            self.optimizer_options,
            l1=self.l1,
            l2=self.l2,
            max_norm=self.max_norm,
            clip_norm=self.clip_norm or math.inf,
            average_decay=self.ema_decay or 0.0,
        )

    def create_layers(self) -> list[Layer]:
        """Return all layers before the output layer."""
        layers: list[Layer] = [Dropout(self.input_dropout)]
        if self.has_layer_list:
            return [*layers, *self.hidden]
        norm = BatchNorm(decay=self.norm_decay, eps=self.norm_eps)
        before, after = ([norm] * (self.batch_norm == where) for where in ("before", "after"))
        for units, function, rate in zip(self.hidden, self.activation, self.dropout, strict=True):
            layers += [Linear(units), *before, Activation(function), *after, Dropout(rate)]
        return layers

    def to_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return values | {name: deepcopy(values[name]) for name in values if "options" in name}

    def to_brief_dict(self) -> dict[str, Any]:
        """Like `to_dict`, with one value where all layers have the same."""
        values = self.to_dict()
        for name in ("activation", "dropout"):
            if isinstance(values[name], tuple) and len(set(values[name])) <= 1:
                values[name] = (*values[name], getattr(Settings, name))[0]
        return values

    def to_json(self) -> dict[str, Any]:
        hidden = list(map(describe_layer, self.hidden)) if self.has_layer_list else self.hidden
        return self.to_dict() | {"hidden": hidden, "loss": self.loss_name}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> Settings:
        hidden = [restore_layer(h) if isinstance(h, dict) else h for h in description["hidden"]]
        arguments: dict[str, Any] = description | {"hidden": hidden}
        return cls(**arguments)

    def _validate_size_settings(self) -> None:
        if self.has_layer_list:
            for name in SIZE_SETTINGS:
                if not np.array_equal(getattr(self, name), getattr(Settings, name)):
                    raise ValueError(
                        f"{name}={getattr(self, name)!r} applies only to hidden sizes; with a "
                        "list of layers, use fastnn.layers.Activation, Dropout and BatchNorm"
                    )
            return
        count = len(self.hidden)
        vars(self).update(
            activation=_validate_per_layer(
                "activation", self.activation, count, _validate_function
            ),
            dropout=_validate_per_layer("dropout", self.dropout, count, validate_decay_rate),
        )


def validate_dtype(name: object) -> str:
    return validate_choice("dtype", name, ("float32", "float64"))


def _validate_hidden(hidden: Any) -> tuple[int, ...] | tuple[Layer, ...]:
    items = tuple(hidden) if isinstance(hidden, Iterable) else (hidden,)
    if any(isinstance(item, (Layer, list, tuple, type)) for item in items):
        return validate_layers("hidden, unless it holds sizes,", items)
    if len(items) > MAX_HIDDEN_LAYERS:
        raise ValueError(f"hidden may list {MAX_HIDDEN_LAYERS} layers at most, got {len(items)}")
    return tuple(validate_integer("each size in hidden", size, 1, MAX_UNITS) for size in items)


def _validate_per_layer(
    name: str, value: Any, count: int, validate: Callable[[str, Any], Item]
) -> tuple[Item, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (validate(name, value),) * count
    values = tuple(validate(name, item) for item in value)
    if len(values) != count:
        raise ValueError(f"{name} needs one value, or {count} for the hidden layers, got {value}")
    return values


def _validate_function(name: str, value: object) -> str:
    return validate_choice(name, value, ACTIVATIONS)


def _validate_placement(batch_norm: object) -> bool | str:
    if batch_norm is None or isinstance(batch_norm, (bool, np.bool_)):
        return "before" if batch_norm else False
    return validate_choice("batch_norm, unless True or False,", batch_norm, ("before", "after"))


def _validate_mapping(name: str, options: object) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"{name} must be a dict, got {options!r}")
    return options or {}


def _validate_loss_options(loss: str, options: object) -> dict[str, Any]:
    family, parameter, _ = get_loss_info(loss)
    allowed = [parameter.name] if parameter else []
    if family != "classes":
        allowed += ["output_count"] if family == "custom" else ["output_weight", "mask_missing"]
    validated: dict[str, Any] = {}
    for name, value in _validate_mapping("loss_options", options).items():
        if name not in allowed:
            takes = f"only {', '.join(map(repr, allowed))}" if allowed else "no options"
            raise ValueError(f"loss {loss!r} takes {takes}, got {name!r:.80}")
        if name == "mask_missing":
            validated[name] = bool(value)
        elif name == "output_count":
            validated[name] = validate_integer(name, value, 1, MAX_UNITS)
        elif name == "output_weight":
            validated[name] = _validate_output_weight(value)
        elif name == "quantile" and np.ndim(value) == 1 and len(value):
            validated[name] = [validate_float(name, level, 0.0, 1.0) for level in value]
        elif parameter:
            validated[name] = validate_float(name, value, parameter.low, parameter.high)
    return validated


def _validate_output_weight(value: Any) -> list[float] | dict[str, float]:
    """A mapping or a pandas Series stays keyed by column name."""
    if hasattr(value, "items"):
        return {str(key): validate_float("output_weight", weight) for key, weight in value.items()}
    return [validate_float("output_weight", weight) for weight in np.ravel(value).tolist()]
