from typing import Protocol

from fastnn._types import Array

class ElementwiseKernels(Protocol):
    def elementwise(
        self, x: Array, y: Array, activation: int, drop_prob: float, scale: float, seed: int
    ) -> None: ...
    def elementwise_backward(self, dy: Array, y: Array, dx: Array, activation: int) -> None: ...
