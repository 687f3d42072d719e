"""One epoch of a classifier with batch norm, ReLU, dropout and Adam, in each library."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.cases import Array


@dataclass(frozen=True)
class Epoch:
    sizes: tuple[int, ...]
    batch: int
    rows: int
    dropout: float = 0.2

    @property
    def group(self) -> str:
        return "under 100 units" if max(self.sizes) < 100 else "from 100 units"

    def __str__(self) -> str:
        sizes = "-".join(map(str, self.sizes))
        return f"{sizes}, batch {self.batch}, {self.rows} rows, dropout {self.dropout}"

    def create_data(self, dtype: Any) -> tuple[Array, Array]:
        """Dense inputs, and labels that can be learnt."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.rows, self.sizes[0]), np.float32).astype(dtype, copy=False)
        teacher = rng.standard_normal((min(32, self.sizes[0]), self.sizes[-1]))
        return x, np.einsum("ij,jk", x[:, : len(teacher)], teacher).argmax(axis=1)
