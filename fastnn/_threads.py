"""The thread count, and the workers' affinity."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from fastnn._cgroup import get_cpu_quota
from fastnn._native import runtime
from fastnn._ops.scalars import validate_integer

# With any of these, an OpenMP runtime narrows the affinity mask of the thread that loads it.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")

_explicit_count: int | None = None


def set_num_threads(n: int | None) -> None:
    """Set the maximum number of threads per kernel, for the whole process.

    Results do not depend on the thread count.

    Parameters
    ----------
    n : int or None
        From 1 to 256. None restores the default: `OMP_NUM_THREADS` if it is set, and otherwise
        the number of CPUs that the affinity mask and the cgroup quota allow.

    Raises
    ------
    TypeError
        If `n` is not an integer or None.
    ValueError
        If `n` is out of range.
    """
    global _explicit_count
    _explicit_count = None if n is None else validate_integer("n", n, 1, runtime.max_threads)
    if n is not None or not runtime.openmp_version:
        import_module("fastnn._threadpoolctl")
    runtime.set_thread_limit(0)
    _apply_thread_count()


def get_num_threads() -> int:
    """Return the maximum number of threads for a kernel that is called now.

    Returns
    -------
    int
        The count from `set_num_threads`, capped by any threadpoolctl limit on the calling thread.
    """
    return runtime.get_thread_count()


def _apply_thread_count() -> None:
    cpu_count, is_bound = _configure_worker_affinity()
    count = _explicit_count or _get_default_count(cpu_count)
    # An OpenMP runtime that loads on a bound thread derives its limit from the narrowed mask.
    runtime.set_thread_count(count, overrides_openmp=is_bound or _explicit_count is not None)


def _get_default_count(cpu_count: int) -> int:
    # The OpenMP runtime may have been loaded before the variable was set, so it is read here too.
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), runtime.max_threads)
    return min(cpu_count, get_cpu_quota() or cpu_count)


def _configure_worker_affinity() -> tuple[int, bool]:
    """Exempts the workers from OpenMP's binding. Returns their CPU count, and whether it binds."""
    if sys.platform != "linux":
        return os.cpu_count() or 1, False
    cpus = os.sched_getaffinity(0)
    is_bound = any(name in os.environ for name in _BINDING_VARIABLES)
    if is_bound:
        from fastnn._threadpoolctl import find_openmp_cpus

        cpus = find_openmp_cpus(cpus)
    runtime.set_worker_affinity(cpus if is_bound else ())
    return len(cpus), is_bound


def _reset_after_fork() -> None:
    runtime.reset_after_fork()
    if _explicit_count is None:
        _apply_thread_count()


set_num_threads(None)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
