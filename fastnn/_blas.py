"""Whether large products use SciPy's BLAS, which on Apple's chips runs on the matrix unit."""

from __future__ import annotations

import os
import platform
import sys

forced = os.environ.get("FASTNN_GEMM", "").strip().lower()
if forced not in ("", "blas", "own"):
    raise ImportError(f"FASTNN_GEMM is {forced!r}, but must be 'blas' or 'own'")


def is_possible() -> bool:
    """Returns whether the BLAS may be used, without importing SciPy."""
    if forced:
        return forced == "blas"
    return sys.platform == "darwin" and platform.machine() == "arm64"


def is_used() -> bool:
    return is_possible() and (forced == "blas" or _scipy_links_accelerate())


def find_routine(name: str) -> object:
    """Returns the routine's capsule from `cython_blas`, or None if the BLAS is not used."""
    if not is_used():
        return None
    from scipy.linalg import cython_blas

    return cython_blas.__pyx_capi__[name]


def _scipy_links_accelerate() -> bool:
    """SciPy's wheels for macOS 14 and later do. Those for older systems bundle OpenBLAS."""
    import scipy

    name = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"]
    return "accelerate" in name.lower()
