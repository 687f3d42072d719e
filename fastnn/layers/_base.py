"""The base class of layers, and their JSON form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Any

from fastnn._ops.scalars import validate_choice, validate_float

if TYPE_CHECKING:
    from fastnn.layers._builder import GraphBuilder

MAX_UNITS = 2**31 - 1

_LAYER_TYPES: dict[str, type[Layer]] = {}


@dataclass(frozen=True, repr=False)
class Layer:
    """The base class of all layers, for `isinstance` and type annotations."""

    def __init_subclass__(cls) -> None:
        _LAYER_TYPES.setdefault(cls.__name__, cls)

    def lower(self, builder: GraphBuilder, x: str) -> str:
        """Add this layer's parameters and nodes to a graph.

        Parameters
        ----------
        builder : GraphBuilder
            Holds the graph.
        x : str
            The name of the input value.

        Returns
        -------
        str
            The name of the output value.

        Raises
        ------
        ValueError
            If the input's shape or type does not suit the layer.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        arguments = (
            repr(value) if field.default is MISSING else f"{field.name}={value!r}"
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


def set_fields(layer: Layer, **values: object) -> None:
    """Replace fields of a frozen layer by their validated values, and validate its factors."""
    vars(layer).update(values)
    for name, value in vars(layer).items():
        if name.endswith("_factor"):
            vars(layer)[name] = validate_float(name, value)


def validate_layers(name: str, layers: Layer | Iterable[Any]) -> tuple[Layer, ...]:
    """Return the layers as a tuple. A nested list becomes a `Sequential`."""
    from fastnn.layers._containers import Sequential

    items = layers if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    result = []
    for item in items:
        if not isinstance(item, (Layer, list, tuple)):
            raise TypeError(
                f"{name} must hold only layers, such as fastnn.layers.Linear(64), got {item!r:.80}"
            )
        result.append(item if isinstance(item, Layer) else Sequential(item))
    return tuple(result)


def describe_layer(layer: Layer) -> dict[str, Any]:
    """Return the layer's type and fields, in types that JSON can hold."""
    description = {"type": type(layer).__name__, **vars(layer)}
    if "layers" in description:
        description["layers"] = list(map(describe_layer, description["layers"]))
    return description


def restore_layer(description: dict[str, Any]) -> Layer:
    """Invert `describe_layer`."""
    arguments = dict(description)
    layer_type = _LAYER_TYPES[validate_choice("layer type", arguments.pop("type"), _LAYER_TYPES)]
    if "layers" in arguments:
        arguments["layers"] = list(map(restore_layer, arguments["layers"]))
    return layer_type(**arguments)
