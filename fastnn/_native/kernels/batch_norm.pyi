from typing import Protocol

from fastnn._ops.post_ops import PostOpsArguments
from fastnn._types import Array

class BatchNormKernels(Protocol):
    def batch_norm_forward(
        self,
        x: Array,
        gamma: Array,
        beta: Array,
        running_mean: Array | None,
        running_var: Array | None,
        statistics: Array,
        y: Array,
        training: bool,
        decay: float,
        eps: float,
        post_ops: PostOpsArguments,
        defers_output: bool = False,
        row_weights: Array | None = None,
    ) -> int: ...
    def batch_norm_backward(
        self,
        dy: Array,
        x: Array,
        gamma: Array,
        statistics: Array,
        y: Array | None,
        training: bool,
        activation: int,
        scale: float,
        dx: Array,
        dgamma: Array,
        dbeta: Array,
        row_weights: Array | None = None,
    ) -> None: ...
    def try_batch_norm_forward(
        self,
        x: Array,
        gamma: object,
        beta: object,
        mean: object,
        var: object,
        training: bool,
        decay: float,
        eps: float,
        post_ops: PostOpsArguments,
        out: object,
    ) -> tuple[Array, Array] | None: ...
    def try_batch_norm_backward(
        self,
        dy: Array,
        inputs: tuple[Array | None, ...],
        state: tuple[Array, bool],
        y: Array | None,
        activation: int,
        scale: float,
        out: object,
    ) -> tuple[Array, Array, Array] | None: ...
