from collections.abc import Callable
from typing import Any, Protocol

from fastnn._types import Array

class HierarchicalKernels(Protocol):
    def tree_loss(
        self,
        tree: tuple[Any, ...],
        weights: Array,
        bias: Array,
        x: Array,
        labels: Array,
        sample_weight: Array | None,
        reduction: int,
        dx: Array | None,
        row_losses: Array | None,
        allocate: Callable[[int], tuple[Array, Array, Array]] | None,
        update: tuple[Any, ...] | None,
    ) -> tuple[float, Any] | None: ...
    def tree_update(self, nodes: Array, dw: Array, db: Array, update: tuple[Any, ...]) -> None: ...
    def tree_scan(
        self,
        tree: tuple[Any, ...],
        scores: Array,
        returns_log: bool,
        classes: Array | None,
        values: Array,
    ) -> None: ...
    def tree_search(
        self,
        tree: tuple[Any, ...],
        weights: Array,
        bias: Array,
        x: Array,
        returns_log: bool,
        classes: Array,
        values: Array,
    ) -> None: ...
