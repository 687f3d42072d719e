from collections.abc import Iterator
from typing import Any, Protocol

class OptimKernels(Protocol):
    def optimizer_step(
        self,
        settings: tuple[Any, ...],
        step: int,
        values: tuple[Any, ...],
        grads: tuple[Any, ...],
        first: tuple[Any, ...],
        second: tuple[Any, ...],
        regularised: tuple[bool, ...],
    ) -> float | None: ...
    def update_parameters_at(
        self,
        settings: tuple[float, ...],
        gradient_scale: float,
        dampening: float,
        counter_size: int,
        sizes: list[int],
        addresses: Iterator[int],
    ) -> bool: ...
    def clip_gradients_at(
        self, max_norm: float, eps: float, sizes: list[int], addresses: Iterator[int]
    ) -> float | None: ...
