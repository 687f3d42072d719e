"""The reference's cache where the extension is not built. It copies the arrays that it needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastnn._ops.post_ops import PostOpsArguments
    from fastnn._types import Array


class CopyingCache:
    """Has the interface of `fastnn._native.runtime.Cache`."""

    def __init__(
        self,
        name: str,
        inputs: tuple[Array | None, ...],
        state: object,
        y: Array,
        activation: str,
        post_ops: PostOpsArguments,
    ) -> None:
        self.name, self.state, self.shape, self.scale = name, state, y.shape, post_ops[3]
        self.inputs = tuple(None if array is None else array.copy("K") for array in inputs)
        self.source, self.gradient_kind = post_ops[6], "saved"
        if self.source is None:
            self.source = None if activation == "identity" else y.copy()
            self.gradient_kind = activation

    def is_valid_for(self, name: str) -> bool:
        return name == self.name

    def accepts_gradient(self, dy: Array) -> bool:
        return bool(dy.shape == self.shape)
