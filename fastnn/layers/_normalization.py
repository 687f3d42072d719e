"""Batch norm, layer norm and RMS norm."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from fastnn._graph import ParameterSpec
from fastnn._ops.scalars import FLOAT_MIN, validate_float
from fastnn.layers._base import Layer, set_fields
from fastnn.layers._builder import GraphBuilder

INITIAL_VALUES = {"gamma": 1.0, "beta": 0.0, "running_mean": 0.0, "running_var": 1.0}


@dataclass(frozen=True, repr=False)
class _Normalization(Layer):
    _: KW_ONLY
    eps: float = 1e-5
    learning_rate_factor: float = 1.0

    _prefix: ClassVar[str]
    _parameter_count: ClassVar[int]  # of `INITIAL_VALUES`

    def __post_init__(self) -> None:
        set_fields(self, eps=validate_float("eps", self.eps, FLOAT_MIN))

    def _add_parameters(self, builder: GraphBuilder, x: str) -> list[str]:
        prefix, shape = builder.create_prefix(self._prefix), (builder.get_width(x),)
        names = []
        for name, value in list(INITIAL_VALUES.items())[: self._parameter_count]:
            trainable = not name.startswith("running")
            spec = ParameterSpec(
                shape, "constant", value, self.learning_rate_factor, trainable=trainable
            )
            names.append(builder.add_parameter(f"{prefix}.{name}", spec))
        return names


@dataclass(frozen=True, repr=False, kw_only=True)
class BatchNorm(_Normalization):
    """Normalizes each column over the batch, then applies a learned scale and shift.

    Prediction uses statistics that `Network.fit` measures with the final weights.

    Parameters
    ----------
    decay : float, default 0.9
        The fraction of the running statistics that each step of `partial_fit` keeps.
    eps : float, default 1e-5
        Added to the variance.
    learning_rate_factor : float, default 1
        Multiplies the learning rate. 0 freezes the scale and shift.

    Raises
    ------
    ValueError
        If an argument is out of range.
    """

    decay: float = 0.9

    _prefix, _parameter_count = "norm", 4

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, decay=validate_float("decay", self.decay, 0.0, 1.0))

    def lower(self, builder: GraphBuilder, x: str) -> str:
        parameters = self._add_parameters(builder, x)
        return builder.graph.add_node("batch_norm", x, *parameters, decay=self.decay, eps=self.eps)


class LayerNorm(_Normalization):
    """Normalizes each row to mean 0 and variance 1, then applies a learned scale and shift.

    Parameters
    ----------
    eps : float, default 1e-5
        Added to the variance.
    learning_rate_factor : float, default 1
        Multiplies the learning rate. 0 freezes the layer.

    Raises
    ------
    ValueError
        If an argument is out of range.
    """

    _prefix, _parameter_count = "layer_norm", 2

    def lower(self, builder: GraphBuilder, x: str) -> str:
        parameters = self._add_parameters(builder, x)
        return builder.graph.add_node("layer_norm", x, *parameters, eps=self.eps)


class RMSNorm(_Normalization):
    """Divides each row by its root mean square, then applies a learned scale.

    Parameters
    ----------
    eps : float, default 1e-5
        Added to the mean square.
    learning_rate_factor : float, default 1
        Multiplies the learning rate. 0 freezes the layer.

    Raises
    ------
    ValueError
        If an argument is out of range.
    """

    _prefix, _parameter_count = "rms_norm", 1

    def lower(self, builder: GraphBuilder, x: str) -> str:
        parameters = self._add_parameters(builder, x)
        return builder.graph.add_node("layer_norm", x, *parameters, eps=self.eps, centered=False)
