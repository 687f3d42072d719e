"""What this installation runs on."""

from __future__ import annotations

from typing import Any

from fastnn import __version__, _blas, _dispatch
from fastnn._native import runtime
from fastnn._types import FLOAT32


def info() -> dict[str, Any]:
    """Describe this installation and the CPU features that it uses.

    Returns
    -------
    dict
        version : str
        isa : str
            The instruction set in use.
        available_isas, isas_left_out : tuple of str
            The instruction sets of this CPU that the build includes, and those that it lacks.
        bf16 : bool
            Whether `precision="bf16"` has an effect.
        gemm : str
            "blas" if large products use SciPy's BLAS, and otherwise "own".
        threads : int
            The value of `get_num_threads()`.
        openmp : bool
            Whether the build follows OpenMP's thread limit.
    """
    return {
        "version": __version__,
        "isa": _dispatch.active,
        "available_isas": _dispatch.available,
        "isas_left_out": _dispatch.left_out,
        "bf16": _dispatch.kernels[FLOAT32].runs_bf16(),
        "gemm": "blas" if _blas.is_used() else "own",
        "threads": runtime.get_thread_count(),
        "openmp": bool(runtime.openmp_version),
    }


def release_memory() -> None:
    """Free the blocks that the output pool keeps for reuse. Live arrays are unaffected."""
    runtime.release_memory()
