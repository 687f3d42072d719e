"""Layers that map each element on its own."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from fastnn._graph import ParameterSpec
from fastnn._ops.activation_table import ACTIVATIONS
from fastnn._ops.optimizer_validation import validate_decay_rate
from fastnn._ops.scalars import validate_choice, validate_float
from fastnn.layers._base import Layer, set_fields
from fastnn.layers._builder import GraphBuilder


@dataclass(frozen=True, repr=False)
class Activation(Layer):
    """An activation function.

    Parameters
    ----------
    function : str
        "relu", "gelu", "gelu_tanh", "silu", "leaky_relu", "elu", "selu", "softplus", "mish",
        "tanh", "logistic" or "identity".
    parameter : float, optional
        The negative slope of "leaky_relu" (default 0.01) or the alpha of "elu" (default 1).

    Raises
    ------
    ValueError
        If `function` is unknown, or takes no `parameter`.
    """

    function: str
    parameter: float | None = None

    def __post_init__(self) -> None:
        set_fields(self, function=validate_choice("activation", self.function, ACTIVATIONS))
        if self.parameter is not None:
            validate_choice("an activation with a parameter", self.function, ("leaky_relu", "elu"))
            set_fields(self, parameter=validate_float("parameter", self.parameter))

    def lower(self, builder: GraphBuilder, x: str) -> str:
        if self.function == "identity":
            return x
        return builder.graph.add_node(
            "activation", x, function=self.function, parameter=self.parameter
        )


@dataclass(frozen=True, repr=False)
class Dropout(Layer):
    """Inverted dropout, active in training and in `Network.sample_predictions`.

    Parameters
    ----------
    drop_prob : float, default 0.5
        The probability of zeroing an element, in [0, 1).

    Raises
    ------
    ValueError
        If `drop_prob` is out of range.
    """

    drop_prob: float = 0.5

    def __post_init__(self) -> None:
        set_fields(self, drop_prob=validate_decay_rate("drop_prob", self.drop_prob))

    def lower(self, builder: GraphBuilder, x: str) -> str:
        if self.drop_prob == 0:
            return x
        return builder.graph.add_node("dropout", x, drop_prob=self.drop_prob)


@dataclass(frozen=True, repr=False)
class Scale(Layer):
    """Multiplies each column by a learned factor.

    Parameters
    ----------
    initial_value : float, default 1
        The factors' value before training.
    learning_rate_factor : float, default 1
        Multiplies the learning rate. 0 freezes the layer.
    decay_factor : float, default 0
        Multiplies `l1`, `l2` and the weight decay.

    Raises
    ------
    ValueError
        If an argument is negative or not finite.
    """

    initial_value: float = 1.0
    _: KW_ONLY
    learning_rate_factor: float = 1.0
    decay_factor: float = 0.0

    def __post_init__(self) -> None:
        set_fields(self, initial_value=validate_float("initial_value", self.initial_value))

    def lower(self, builder: GraphBuilder, x: str) -> str:
        spec = ParameterSpec(
            (builder.get_width(x),),
            "constant",
            self.initial_value,
            self.learning_rate_factor,
            self.decay_factor,
        )
        gamma = builder.add_parameter(f"{builder.create_prefix('scale')}.gamma", spec)
        return builder.graph.add_node("multiply", x, gamma)
