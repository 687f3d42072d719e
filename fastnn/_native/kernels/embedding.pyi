from typing import Protocol

from fastnn._types import Array

class EmbeddingKernels(Protocol):
    def embedding_forward(self, indices: Array, table: Array, y: Array) -> bool: ...
    def embedding_backward(
        self, dy: Array, indices: Array, table_rows: int, gradient: Array, row_indices: Array | None
    ) -> int: ...
