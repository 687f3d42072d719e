"""Early stopping, which also keeps the best epoch's weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fastnn._types import Array

if TYPE_CHECKING:
    from fastnn._training.model import TrainableModel


class Checkpoint(NamedTuple):
    """The state of early stopping. The values are negated for a metric that is maximized."""

    key: str = ""
    best_value: float = math.inf
    reference_value: float = math.inf  # an epoch must improve on this by `min_delta`
    stalled_epochs: int = 0
    arrays: dict[str, Array] | None = None


@dataclass(slots=True)
class EarlyStopping:
    """Stops after `patience` epochs in which `metric` has not improved by more than `min_delta`.

    Small improvements add up, unless `compares_to_best` requires a single epoch to improve on the
    best one by at least `min_delta`. With `keeps_best`, the fit ends with the best weights, however
    small their advantage. With `includes_start`, the starting weights are a candidate too.

    With a `key`, the model holds the state until the fit ends, and a fit with the same key resumes
    from it.
    """

    metric: str
    patience: float = math.inf
    min_delta: float = 0.0
    maximizes: bool = False
    keeps_best: bool = True
    compares_to_best: bool = False
    includes_start: bool = False
    key: str = ""
    state: Checkpoint = Checkpoint()  # noqa: RUF009

    @property
    def should_stop(self) -> bool:
        return self.state.stalled_epochs >= self.patience

    def update(self, model: TrainableModel, value: float) -> None:
        """Account for the model's present weights, whose metric is `value`."""
        value = -value if self.maximizes else value
        _, best_value, reference_value, stalled_epochs, arrays = self.state
        if self.compares_to_best:
            has_improved = value <= best_value - self.min_delta
        else:
            has_improved = value < reference_value - self.min_delta
        if value < best_value:
            best_value = value
            arrays = model.parameters.copy_state() if self.keeps_best else None
        if has_improved:
            self.state = Checkpoint(self.key, best_value, value, 0, arrays)
        else:
            stalled_epochs += 1
            self.state = Checkpoint(self.key, best_value, reference_value, stalled_epochs, arrays)

    def restore_best(self, model: TrainableModel) -> None:
        if self.state.arrays is not None:
            model.parameters.restore_state(self.state.arrays)
        model.checkpoint = None
