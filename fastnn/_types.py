"""Type aliases and the supported dtypes."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[int, ...]
Outs: TypeAlias = "tuple[Array | None, ...]"
Reduction: TypeAlias = Literal["mean", "sum", "none"]
# The loss is a float, or an array with reduction="none"; the gradient is None if not needed.
LossResult: TypeAlias = tuple[Any, Any]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
