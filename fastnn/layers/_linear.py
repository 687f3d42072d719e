"""The linear layer."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from fastnn._graph import ParameterSpec
from fastnn._ops.scalars import validate_choice, validate_integer
from fastnn.init import BY_NAME
from fastnn.layers._base import MAX_UNITS, Layer, set_fields
from fastnn.layers._builder import GraphBuilder


@dataclass(frozen=True, repr=False)
class Linear(Layer):
    """`x @ weight + bias`, with `weight` of shape (inputs, units).

    Parameters
    ----------
    units : int
        The output width.
    bias : bool, default True
        Whether to add a bias.
    init : str, optional
        "zeros", "auto" or a name from `fastnn.init`. The default is the network's `init`.
    learning_rate_factor : float, default 1
        Multiplies the learning rate. 0 freezes the layer.
    bias_learning_rate_factor : float, default 1
        A further factor for the bias alone.
    decay_factor : float, default 1
        Multiplies `l1`, `l2` and the weight decay. 0 also lifts `max_norm`.
    ntk : bool, default False
        The neural tangent parameterization: under Adam and AdamW, the layer trains as
        `x @ w / sqrt(inputs) + bias` with standard normal `w`. `weight` holds `w / sqrt(inputs)`.

    Raises
    ------
    TypeError, ValueError
        If an argument has the wrong type or is out of range.
    """

    units: int
    _: KW_ONLY
    bias: bool = True
    init: str | None = None
    learning_rate_factor: float = 1.0
    bias_learning_rate_factor: float = 1.0
    decay_factor: float = 1.0
    ntk: bool = False

    def __post_init__(self) -> None:
        if self.init is not None:
            validate_choice("init", self.init, ["auto", "zeros", *BY_NAME])
        units = validate_integer("units", self.units, 1, MAX_UNITS)
        set_fields(self, units=units, bias=bool(self.bias), ntk=bool(self.ntk))

    def lower(self, builder: GraphBuilder, x: str) -> str:
        prefix, input_width = builder.create_prefix("dense"), builder.get_width(x)
        initializer = self.init or ("lecun" if self.ntk else builder.initializer)
        scale = 1 / math.sqrt(input_width) if self.ntk else 1.0
        spec = ParameterSpec(
            (input_width, self.units),
            "constant" if initializer == "zeros" else initializer,
            learning_rate_factor=self.learning_rate_factor * scale,
            decay_factor=self.decay_factor / scale,  # the decay is a multiple of the rate
        )
        weight, bias = builder.add_parameter(f"{prefix}.weight", spec), None
        if self.bias:
            rate_factor = self.learning_rate_factor * self.bias_learning_rate_factor
            spec = ParameterSpec((self.units,), "constant", builder.bias_value, rate_factor)
            bias = builder.add_parameter(f"{prefix}.bias", spec)
        return builder.graph.add_node("linear", x, weight, bias)
