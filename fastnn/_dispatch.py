"""Selects the kernel modules for this CPU."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

from fastnn import _blas
from fastnn._native import runtime
from fastnn._types import FLOAT32, FLOAT64, DType

if TYPE_CHECKING:
    from fastnn._native.kernels import Kernels

# The targets that were built and that this CPU supports, fastest first.
available = tuple(
    target for target in runtime.cpu_targets if find_spec(f"fastnn._native.{target}_float32")
)
left_out = tuple(target for target in runtime.cpu_targets if target not in available)
if not available:
    raise ImportError(f"fastnn was built with none of this CPU's targets: {', '.join(left_out)}")
kernels: dict[DType, Kernels] = {}
active = ""


def use(isa: str) -> None:
    global active
    if isa not in available:
        raise ImportError(f"FASTNN_ISA is {isa!r}, but this machine runs: {', '.join(available)}")
    for dtype in (FLOAT32, FLOAT64):
        kernels[dtype] = cast("Kernels", import_module(f"fastnn._native.{isa}_{dtype}"))
        kernels[dtype].set_cache_sizes(*runtime.cache_sizes)
        kernels[dtype].set_blas_loader(_blas.find_routine if _blas.is_possible() else None)
    active = isa


use(os.environ.get("FASTNN_ISA", "").strip().lower() or available[0])
