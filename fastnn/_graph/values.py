"""The records that a graph consists of."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from fastnn._types import Shape

# "float" is the plan's dtype, "index" is int64, and "csr" is a sparse matrix of the plan's dtype.
ElementType: TypeAlias = Literal["float", "float64", "index", "csr"]
# Each operator's `defaults` give the names and the types, all of which JSON can hold.
Attributes: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Value:
    """A C-contiguous tensor. If `batched`, a batch axis of any length precedes `shape`."""

    shape: Shape
    batched: bool = True
    element_type: ElementType = "float"

    @property
    def size(self) -> int:
        """The element count, per batch row if `batched`."""
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The length of the last axis of `shape`, or 1 if it has none."""
        return self.shape[-1] if self.shape else 1

    def get_full_shape(self, batch_size: int) -> Shape:
        return (batch_size, *self.shape) if self.batched else self.shape


@dataclass(frozen=True, slots=True)
class ParameterSpec:
    """A stored array: a trained parameter, a running statistic or a constant.

    The front end interprets `initializer` and `initializer_value`. `decay_factor` multiplies the
    penalties and the weight decay, and 0 also exempts the array from the max-norm limit. A step
    updates only the accessed rows of a `sparse` parameter.
    """

    shape: Shape
    initializer: str = "constant"
    initializer_value: float = 0.0
    learning_rate_factor: float = 1.0
    decay_factor: float = 0.0
    trainable: bool = True
    sparse: bool = False
    element_type: ElementType = "float"


class PostOps(NamedTuple):
    """What fusion appends to a node, in this order: activation, dropout, residual add."""

    activation: str = "identity"
    activation_parameter: float = 0.0
    drop_prob: float = 0.0
    residual: str | None = None


NO_POST_OPS = PostOps()


@dataclass(frozen=True, slots=True)
class Node:
    """One application of an operator. An optional input that is absent is None.

    A node draws random bits from the call's seed plus `stream_id`, which no pass changes.
    """

    operator: str
    inputs: tuple[str | None, ...]
    output: str
    attributes: Attributes
    stream_id: int = 0
    post_ops: PostOps = NO_POST_OPS

    @property
    def sources(self) -> list[str]:
        """The names of all values that the node reads."""
        return [name for name in (*self.inputs, self.post_ops.residual) if name is not None]


class ByteCount(NamedTuple):
    """A size that grows linearly with the batch size."""

    per_row: int = 0
    fixed: int = 0
