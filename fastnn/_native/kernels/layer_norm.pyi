from typing import Protocol

from fastnn._ops.post_ops import PostOpsArguments
from fastnn._types import Array

class LayerNormKernels(Protocol):
    def layer_norm_forward(
        self,
        x: Array,
        gamma: Array | None,
        beta: Array | None,
        statistics: Array | None,
        y: Array,
        centered: bool,
        eps: float,
        post_ops: PostOpsArguments,
    ) -> None: ...
    def layer_norm_backward(
        self,
        dy: Array,
        x: Array,
        gamma: Array | None,
        statistics: Array,
        centered: bool,
        y: Array | None,
        activation: int,
        scale: float,
        dx: Array | None,
        dgamma: Array | None,
        dbeta: Array | None = None,
    ) -> None: ...
    def try_layer_norm_forward(
        self,
        x: object,
        gamma: object,
        beta: object,
        centered: bool,
        eps: float,
        post_ops: PostOpsArguments,
    ) -> tuple[Array, Array] | None: ...
    def try_layer_norm_backward(
        self,
        dy: object,
        x: object,
        gamma: object,
        statistics: Array,
        centered: bool,
        source: Array | None,
        activation: int,
        scale: float,
        has_beta: bool,
    ) -> tuple[Array | None, ...] | None: ...
