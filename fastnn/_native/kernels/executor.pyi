from collections.abc import Iterable, Sequence
from typing import Protocol

from fastnn._graph.prediction import PredictionDescription
from fastnn._graph.program import ProgramDescription
from fastnn._graph.training import CsrArrays, RowSource, StepOptions, TrainingDescription
from fastnn._types import Array

class NativeProgram:
    def __init__(self, description: ProgramDescription, /) -> None: ...
    def get_arena_size(self, batch_size: int, /) -> int: ...
    def run(
        self,
        batch_size: int,
        buffers: Sequence[Array | int | None],
        arena: Array | int | None,
        seed: int | Sequence[int],
        /,
    ) -> None: ...

class NativeTrainingRunner:
    def __init__(self, program: NativeProgram, description: TrainingDescription, /) -> None: ...
    def run(
        self, sources: list[RowSource], row_count: int, counters: Array, options: StepOptions, /
    ) -> int: ...

class NativePredictionRunner:
    def __init__(self, program: NativeProgram, description: PredictionDescription, /) -> None: ...
    def predict(self, inputs: tuple[Array | CsrArrays, ...], /) -> list[Array] | None: ...

class ExecutorKernels(Protocol):
    lane_count: int
    Program: type[NativeProgram]
    TrainingRunner: type[NativeTrainingRunner]
    PredictionRunner: type[NativePredictionRunner]
    def shuffle(self, order: Array, start: int, stop: int, seed: int, /) -> None: ...
    def are_finite(self, arrays: Iterable[Array], /) -> bool: ...
