"""The periodic embedding layer."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from fastnn._graph import ParameterSpec
from fastnn._graph.operators.periodic import MAX_FREQUENCY_COUNT, MAX_UNITS
from fastnn._ops.scalars import validate_float, validate_integer
from fastnn.layers._base import Layer, set_fields
from fastnn.layers._builder import GraphBuilder


@dataclass(frozen=True, repr=False)
class PeriodicEmbedding(Layer):
    """Maps each input column to `units` learned sums of `cos(2 * pi * frequency * x + phase)`.

    `k` columns give `k * units` outputs. The inputs should have a scale of about 1.

    Parameters
    ----------
    units : int, default 3
        The outputs per column, at most 64.
    frequency_count : int, default 16
        The cosines per column, at most 256.
    frequency_std : float, default 0.5
        The standard deviation of the initial frequencies.
    learning_rate_factor : float, default 1
        Multiplies the learning rate. 0 freezes the layer.
    decay_factor : float, default 0
        Multiplies `l1`, `l2` and the weight decay of the sums' weights.

    Raises
    ------
    TypeError, ValueError
        If an argument has the wrong type or is out of range.
    """

    units: int = 3
    _: KW_ONLY
    frequency_count: int = 16
    frequency_std: float = 0.5
    learning_rate_factor: float = 1.0
    decay_factor: float = 0.0

    def __post_init__(self) -> None:
        set_fields(
            self,
            units=validate_integer("units", self.units, 1, MAX_UNITS),
            frequency_count=validate_integer(
                "frequency_count", self.frequency_count, 1, MAX_FREQUENCY_COUNT
            ),
            frequency_std=validate_float("frequency_std", self.frequency_std),
        )

    def lower(self, builder: GraphBuilder, x: str) -> str:
        prefix, rate_factor = builder.create_prefix("periodic"), self.learning_rate_factor
        shape, bound = (builder.get_width(x), self.frequency_count), self.frequency_count**-0.5
        specs = {
            "frequency": ParameterSpec(shape, "normal", self.frequency_std, rate_factor),
            "phase": ParameterSpec(shape, "uniform", math.pi, rate_factor),
            "weight": ParameterSpec(
                (*shape, self.units), "uniform", bound, rate_factor, self.decay_factor
            ),
        }
        names = [builder.add_parameter(f"{prefix}.{name}", spec) for name, spec in specs.items()]
        return builder.graph.add_node("periodic_embedding", x, *names)
