"""Layers that combine other layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from fastnn._ops.scalars import validate_integer
from fastnn.layers._base import Layer, set_fields, validate_layers
from fastnn.layers._builder import GraphBuilder


@dataclass(frozen=True, repr=False)
class Sequential(Layer):
    """Applies layers one after another. A nested list of layers means the same.

    Parameters
    ----------
    layers : sequence of Layer
        The layers, in order.
    learning_rate_factor, decay_factor : float, default 1
        Multiply the factors of all layers inside.

    Raises
    ------
    TypeError
        If an element of `layers` is no layer.
    """

    layers: Sequence[Layer]
    _: KW_ONLY
    learning_rate_factor: float = 1.0
    decay_factor: float = 1.0

    def __post_init__(self) -> None:
        set_fields(self, layers=validate_layers("layers", self.layers))

    def lower(self, builder: GraphBuilder, x: str) -> str:
        return builder.add_layers(self.layers, x, self.learning_rate_factor, self.decay_factor)


class Residual(Sequential):
    """`x + layers(x)`. The layers must keep the width of `x`.

    Parameters
    ----------
    layers : sequence of Layer
        The residual branch.
    learning_rate_factor, decay_factor : float, default 1
        Multiply the factors of all layers inside.

    Raises
    ------
    TypeError
        If an element of `layers` is no layer.
    """

    def lower(self, builder: GraphBuilder, x: str) -> str:
        branch = super().lower(builder, x)
        if builder.get_width(branch) != builder.get_width(x):
            raise ValueError(
                f"a Residual's layers must keep the width of its input, {builder.get_width(x)}, "
                f"got {builder.get_width(branch)} from {self!r:.300}"
            )
        return builder.graph.add_node("add", x, branch)


class Concatenate(Sequential):
    """Applies each layer to the same input, and concatenates the outputs.

    Parameters
    ----------
    layers : sequence of Layer or of lists of Layer
        The branches. An empty list passes the input on.
    learning_rate_factor, decay_factor : float, default 1
        Multiply the factors of all layers inside.

    Raises
    ------
    TypeError, ValueError
        If an element of `layers` is no layer, or there is none.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.layers:
            raise ValueError("Concatenate needs at least one branch in layers")

    def lower(self, builder: GraphBuilder, x: str) -> str:
        factors = self.learning_rate_factor, self.decay_factor
        branches = [builder.add_layers([layer], x, *factors) for layer in self.layers]
        return builder.graph.add_node("concatenate", *branches)


@dataclass(frozen=True, repr=False)
class Columns(Layer):
    """Selects `x[:, start:stop]`, typically at the start of a branch of `Concatenate`.

    Parameters
    ----------
    start : int
        The first column.
    stop : int, optional
        The column after the last. The default is the input's width.

    Raises
    ------
    ValueError
        If the range is empty or negative.
    """

    start: int
    stop: int | None = None

    def __post_init__(self) -> None:
        set_fields(self, start=validate_integer("start", self.start, 0))
        if self.stop is not None:
            set_fields(self, stop=validate_integer("stop", self.stop, self.start + 1))

    def lower(self, builder: GraphBuilder, x: str) -> str:
        stop = self.stop or builder.get_width(x)
        return builder.graph.add_node("slice", x, start=self.start, stop=stop)
