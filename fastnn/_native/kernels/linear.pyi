from collections.abc import Callable
from typing import Protocol

from fastnn._ops.post_ops import PostOpsArguments
from fastnn._types import Array

class LinearKernels(Protocol):
    def linear_forward(
        self,
        x: Array,
        w: Array,
        b: Array | None,
        y: Array,
        post_ops: PostOpsArguments,
        bf16: bool = False,
    ) -> None: ...
    def try_linear_forward(
        self,
        x: object,
        w: object,
        b: object,
        post_ops: PostOpsArguments,
        saves_derivative: bool,
        out: object,
    ) -> tuple[Array, PostOpsArguments] | None: ...
    def try_csr_linear_forward(
        self, x: object, w: object, b: object, post_ops: PostOpsArguments, saves_derivative: bool
    ) -> tuple[Array, PostOpsArguments, tuple[Array, Array, Array]] | None: ...
    def try_linear_backward(
        self,
        dy: object,
        x: object,
        w: object,
        source: Array | None,
        activation: int,
        scale: float,
        need_dx: bool,
        has_bias: bool,
        bf16: bool,
        out: object,
    ) -> tuple[Array | None, Array, Array | None] | None: ...
    def linear_backward(
        self,
        dy: Array,
        x: Array,
        w: Array,
        y: Array | None,
        activation: int,
        scale: float,
        dx: Array | None,
        dw: Array | None,
        db: Array | None,
        masks_dx: bool = False,
        bf16: bool = False,
    ) -> None: ...
    def set_blas_loader(self, loader: Callable[[str], object] | None) -> None: ...
    def set_cache_sizes(self, l1_bytes: int, l2_bytes: int) -> None: ...
    def runs_bf16(self) -> bool: ...
    def csr_linear_forward(
        self,
        x: tuple[Array, ...],
        w: Array,
        b: Array | None,
        y: Array,
        post_ops: PostOpsArguments,
    ) -> None: ...
    def csr_linear_backward(
        self,
        dy: Array,
        x: tuple[Array, ...],
        y: Array | None,
        activation: int,
        scale: float,
        dw: Array,
        db: Array | None,
    ) -> None: ...
