from typing import Protocol

from fastnn._types import Array

class LinearCrossEntropyKernels(Protocol):
    def linear_cross_entropy(
        self,
        x: Array,
        w: Array,
        b: Array | None,
        labels: Array | None,
        targets: Array | None,
        sample_weight: Array | None,
        class_weight: Array | None,
        ignore_index: int | None,
        smoothing: float,
        reduction: int,
        bf16: bool,
        row_losses: Array | None,
        dx: Array | None,
        dw: Array | None,
        db: Array | None,
    ) -> float | None: ...
