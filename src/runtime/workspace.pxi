# Workspaces, the thread count, and the parallel-for that kernels call.

from runtime.interface cimport CACHE_LINE, SCRATCH_BYTES, SHARED_BYTES, TaskFunction, Workspace
# requires: runtime/external_openmp.pxi runtime/memory.pxi runtime/rounds.pxi runtime/thread_pool.pxi

cdef extern from *:
    """
    static _Thread_local int local_thread_limit;
    """
    int local_thread_limit                  # 0 if the calling thread has no limit

cdef enum:
    MAX_FREE_WORKSPACES = 64

cdef int64_t free_workspaces[MAX_FREE_WORKSPACES]   # addresses or 0; lock-free, so a fork is safe
cdef int thread_setting = 1
cdef int overridden_openmp_limit = 0        # the OpenMP limit that the setting overrides, or 0


cpdef int get_thread_limit() noexcept nogil:
    """Returns the thread setting, capped by `set_thread_limit`."""
    return min(thread_setting, local_thread_limit) if local_thread_limit else thread_setting


def set_thread_limit(int limit):
    """Caps the thread count of the calling thread's kernels. A limit that does not bind is dropped."""
    global local_thread_limit
    local_thread_limit = limit if 0 < limit < thread_setting else 0


cpdef int get_thread_count() noexcept nogil:
    """Returns the maximum number of threads for a kernel that the calling thread starts now."""
    cdef int count = get_thread_limit()
    if external_thread_count:
        if overridden_openmp_limit or local_thread_limit:
            return min(count, external_thread_count)
        return external_thread_count
    cdef int openmp_limit = omp_get_max_threads()
    return count if openmp_limit == overridden_openmp_limit else min(count, openmp_limit)


def set_thread_count(int count, bint overrides_openmp):
    """Sets the count for the process. With `overrides_openmp`, OpenMP's current limit does not cap it."""
    global thread_setting, overridden_openmp_limit
    thread_setting = max(1, min(count, <int>MAX_THREADS))
    overridden_openmp_limit = omp_get_max_threads() if overrides_openmp else 0


def reset_after_fork():
    """Discards the parent's workers, which do not exist in the child."""
    global current_pool, external_pool, pool_lock, is_forked_child
    current_pool = external_pool = NULL
    pool_lock = 0
    is_forked_child = True


cdef void parallel_for(
    Workspace* workspace, TaskFunction task, void* job, Py_ssize_t count, int threads
) noexcept nogil:
    """Runs tasks 0 to count - 1, in any order, on at most `threads` threads."""
    cdef Py_ssize_t index
    cdef bint is_done = False
    threads = min(threads, count)
    # If another Python thread holds the lock, its job occupies the cores.
    if threads > 1 and not atomic_swap(&pool_lock, 1):
        if uses_external_openmp():
            is_done = try_run_on_external_openmp(workspace, task, job, count, threads)
        else:
            is_done = try_run_on_pool(workspace, task, job, count, threads)
        atomic_swap(&pool_lock, 0)
    if not is_done:
        for index in range(count):
            task(job, index, workspace.scratch)


cdef Workspace* try_acquire(size_t shared_bytes) noexcept nogil:
    """Returns NULL if the allocation fails."""
    cdef Workspace* workspace = NULL
    cdef int slot = 0
    shared_bytes = max(shared_bytes, <size_t>SHARED_BYTES)
    while workspace == NULL and slot < MAX_FREE_WORKSPACES and shared_bytes == SHARED_BYTES:
        if atomic_read(&free_workspaces[slot]):
            workspace = <Workspace*><size_t>atomic_swap(&free_workspaces[slot], 0)
        slot += 1
    if workspace == NULL:
        workspace = <Workspace*>allocate_scratch(CACHE_LINE + SCRATCH_BYTES + shared_bytes)
        if workspace == NULL:
            return NULL
        workspace.scratch = <char*>workspace + CACHE_LINE
        workspace.shared = workspace.scratch + SCRATCH_BYTES
        workspace.shared_bytes = shared_bytes
        workspace.parallel_for, workspace.run_rounds = parallel_for, run_rounds
    workspace.threads = get_thread_count()
    return workspace


cdef Workspace* acquire(size_t shared_bytes) except NULL:
    cdef Workspace* workspace = try_acquire(shared_bytes)
    if workspace == NULL:
        raise MemoryError(f"cannot allocate {SCRATCH_BYTES + shared_bytes} bytes of scratch")
    return workspace


cdef void release(Workspace* workspace) noexcept nogil:
    cdef int slot = 0
    while workspace != NULL and slot < MAX_FREE_WORKSPACES and workspace.shared_bytes == SHARED_BYTES:
        if not atomic_read(&free_workspaces[slot]):
            workspace = <Workspace*><size_t>atomic_swap(&free_workspaces[slot], <size_t>workspace)
        slot += 1
    free_aligned(workspace)
