"""An optimizer's options, independent of the arrays that it updates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastnn import optim

OPTIMIZERS = {"sgd": optim.SGD, "rmsprop": optim.RMSProp, "adam": optim.Adam, "adamw": optim.AdamW}


@dataclass(frozen=True)
class OptimizerOptions:
    """`options` are further arguments of the class in `fastnn.optim`, which validates them."""

    name: str = "adam"
    learning_rate: float = 1e-3
    options: Mapping[str, Any] = field(default_factory=dict)
    l1: float = 0.0
    l2: float = 0.0
    max_norm: float | None = None
    clip_norm: float = math.inf
    average_decay: float = 0.0
    moment_kinds: tuple[str, ...] = field(init=False, compare=False)  # of "first" and "second"
    _settings: tuple[float, ...] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        optimizer = OPTIMIZERS[self.name](
            [np.zeros((1, 1))],
            lr=self.learning_rate,
            l1=self.l1,
            l2=self.l2,
            max_norm=self.max_norm,
            regularised=None,  # each ParameterSpec decides, so `options` may not hold it
            **self.options,
        )
        kinds = (kind for kind in ("first", "second") if getattr(optimizer, kind)[0] is not None)
        vars(self).update(moment_kinds=tuple(kinds), _settings=optimizer.get_native_settings())

    def get_native_settings(self, learning_rate: float) -> tuple[float, ...]:
        return (self._settings[0], learning_rate, *self._settings[2:])
