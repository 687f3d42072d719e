"""The embedding layer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from fastnn._graph import ParameterSpec
from fastnn._ops.scalars import validate_float, validate_integer
from fastnn.layers._base import MAX_UNITS, Layer, set_fields
from fastnn.layers._builder import GraphBuilder


@dataclass(frozen=True, repr=False)
class Embedding(Layer):
    """Looks up each input column in one table, and concatenates the vectors.

    The input holds whole numbers in `range(index_count)`. `k` columns give `k * units` outputs.

    Parameters
    ----------
    index_count : int
        The number of rows of the table.
    units : int
        The length of each vector.
    std : float, default 1
        The standard deviation of the initial vectors.
    sparse : bool, default True
        Whether a step updates only the rows that its batch uses. The other rows then keep their
        values and optimizer moments, and do not decay.
    learning_rate_factor : float, default 1
        Multiplies the learning rate. 0 freezes the table.
    decay_factor : float, default 0
        Multiplies `l1`, `l2` and the weight decay.

    Raises
    ------
    TypeError, ValueError
        If an argument has the wrong type or is out of range.
    """

    index_count: int
    units: int
    _: KW_ONLY
    std: float = 1.0
    sparse: bool = True
    learning_rate_factor: float = 1.0
    decay_factor: float = 0.0

    def __post_init__(self) -> None:
        set_fields(
            self,
            index_count=validate_integer("index_count", self.index_count, 1, MAX_UNITS),
            units=validate_integer("units", self.units, 1, MAX_UNITS),
            std=validate_float("std", self.std),
            sparse=bool(self.sparse),
        )

    def lower(self, builder: GraphBuilder, x: str) -> str:
        upstream = builder.graph.get_dependencies([x])
        for node in builder.graph.nodes:
            if node.output in upstream and node.operator == "dropout":
                raise ValueError(
                    "dropout before an Embedding would change its indices; place Dropout after it"
                )
        spec = ParameterSpec(
            (self.index_count, self.units),
            "normal",
            self.std,
            self.learning_rate_factor,
            self.decay_factor,
            sparse=self.sparse,
        )
        table = builder.add_parameter(f"{builder.create_prefix('embedding')}.weight", spec)
        vectors = builder.graph.add_node("embedding", x, table)
        width = builder.graph.values[vectors].size
        return builder.graph.add_node("reshape", vectors, shape=(width,))
