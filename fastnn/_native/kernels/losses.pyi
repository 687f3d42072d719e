from typing import Protocol

from fastnn._types import Array, LossResult

class LossesKernels(Protocol):
    def evaluate_loss(
        self,
        kind: int,
        parameter: float,
        scores: Array,
        labels: Array | None,
        targets: Array | None,
        sample_weight: Array | None,
        class_weight: Array | None,
        ignore_index: int | None,
        reduction: int,
        grad: Array | None,
        row_losses: Array | None,
    ) -> float | None: ...
    def try_softmax(self, scores: Array) -> Array | None: ...
    def try_loss(
        self,
        kind: int,
        parameter: float,
        scores: object,
        truth: object,
        reduction: object,
        need_grad: bool,
        out: object,
    ) -> LossResult | None: ...
