"""Threads, memory and CPU detection, built once with baseline flags."""

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport _Py_REFCNT
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from runtime.interface cimport RuntimeApi

cdef extern from "pythread.h" nogil:
    ctypedef void* PyThread_type_lock
    enum:
        WAIT_LOCK
    PyThread_type_lock PyThread_allocate_lock()
    void PyThread_free_lock(PyThread_type_lock lock)
    int PyThread_acquire_lock(PyThread_type_lock lock, int wait)
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int interrupt)
    void PyThread_release_lock(PyThread_type_lock lock)
    unsigned long PyThread_start_new_thread(void (*run)(void*) noexcept nogil, void* argument)

cdef extern from "runtime/platform.h" nogil:
    enum:
        OPENMP_VERSION
    int omp_get_max_threads()
    ctypedef struct CpuSet:
        pass
    void add_cpu(CpuSet* cpus, int cpu)
    void set_thread_affinity(const CpuSet* cpus)
    int64_t atomic_read(int64_t* p)
    int64_t atomic_add(int64_t* p, int64_t n)           # these two return the old value
    int64_t atomic_swap(int64_t* p, int64_t value)
    bint atomic_compare_swap(int64_t* p, int64_t expected, int64_t value)
    void atomic_release(int64_t* p, int64_t value)
    void advise_huge_pages(void* start, size_t size)
    bint advise_free_pages(void* start, size_t size)
    void yield_thread()
    void spin_hint()
    int64_t get_time_ns()
    uint64_t get_float_mode()
    void set_float_mode(uint64_t mode)

cdef extern from "runtime/cpu_detection.h" nogil:
    const char* get_supported_targets()
    size_t get_data_cache_bytes(int level)

cnp.import_array()

include "enums.pxd"     # as text, so that this module creates the Python enum classes
include "memory.pxi"
include "thread_pool.pxi"
include "rounds.pxi"
include "external_openmp.pxi"
include "workspace.pxi"
include "output_pool.pxi"
include "array_checks.pxi"
include "fingerprint.pxi"
include "cache.pxi"

cdef RuntimeApi exported = RuntimeApi(acquire, try_acquire, release)
interface = PyCapsule_New(&exported, "fastnn.runtime", NULL)

max_threads = MAX_THREADS
openmp_version = OPENMP_VERSION
cpu_targets = tuple(get_supported_targets().decode().split())
cache_sizes = get_data_cache_bytes(1), get_data_cache_bytes(2)


def require_cpu_target(str target):
    """Raises ImportError unless this CPU supports `target`. Each kernel module calls it first."""
    if target not in cpu_targets:
        raise ImportError(
            f"the {target} kernels cannot run on this CPU, which supports: {', '.join(cpu_targets)}"
        )
