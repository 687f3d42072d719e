"""Interoperation with the other thread pools of the process, through threadpoolctl.

Importing this module registers fastnn with threadpoolctl.
"""

from __future__ import annotations

import ctypes

import threadpoolctl

from fastnn import __version__
from fastnn._native import runtime


class ThreadLimitController(threadpoolctl.LibController):  # type: ignore[misc]
    """Receives the limits that OpenMP's own setting cannot convey.

    These are a limit equal to the one that `set_num_threads` overrode, and any limit in a build
    without OpenMP.
    """

    user_api = "openmp"
    internal_api = "fastnn"
    filename_prefixes = ("runtime.",)
    check_symbols = ("fastnn_runtime_marker",)

    def get_num_threads(self) -> int:
        return runtime.get_thread_limit()

    def set_num_threads(self, num_threads: int) -> None:
        runtime.set_thread_limit(min(num_threads, runtime.max_threads))

    def get_version(self) -> str:
        return __version__


def find_openmp_cpus(bound_cpus: set[int]) -> set[int]:
    """Returns the CPUs of each loaded OpenMP runtime that has a place equal to `bound_cpus`.

    A runtime derives its places from the affinity mask, and then binds the main thread to one.
    """
    cpus = set(bound_cpus)
    runtimes = threadpoolctl.ThreadpoolController().select(internal_api="openmp")
    for controller in runtimes.lib_controllers:
        places = _get_places(controller.dynlib)
        if bound_cpus in places:
            cpus.update(*places)
    return cpus


def _get_places(library: ctypes.CDLL) -> list[set[int]]:
    places = []
    for index in range(library.omp_get_num_places()):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(index))()
        library.omp_get_place_proc_ids(index, cpus)
        places.append(set(cpus))
    return places


threadpoolctl.register(ThreadLimitController)
