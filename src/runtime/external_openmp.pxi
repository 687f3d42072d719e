# Runs jobs on another library's OpenMP threads.
#
# That library's workers spin for milliseconds after each of its operations, and so occupy the cores
# that our workers need. Its runtime is called by address, as it may not be the one that we link to.

from runtime.interface cimport TaskFunction, Workspace
# requires: runtime/thread_pool.pxi

cdef extern from *:
    """
    static _Thread_local int external_thread_count;
    """
    int external_thread_count       # nonzero during `call_with_external_threads`

ctypedef void (*GompParallel)(
    void (*body)(void*) noexcept nogil, void* argument, unsigned threads, unsigned flags
) noexcept nogil
ctypedef int (*OmpGetThreadNum)() noexcept nogil

cdef struct ExternalJob:
    ThreadPool* pool
    char* caller_scratch

cdef GompParallel external_parallel = NULL
cdef OmpGetThreadNum get_external_thread_index = NULL
cdef ThreadPool* external_pool = NULL       # task ranges and scratch, guarded by `pool_lock`
cdef bint is_forked_child = False           # libgomp deadlocks there if the parent has opened a region


cdef inline bint uses_external_openmp() noexcept nogil:
    return external_parallel != NULL and not is_forked_child and external_thread_count != 0


cdef void run_external_worker(void* argument) noexcept nogil:
    cdef const ExternalJob* job = <ExternalJob*>argument
    cdef int index = get_external_thread_index()
    cdef uint64_t original_mode = get_float_mode()
    if index < job.pool.job_threads:
        set_float_mode(job.pool.float_mode)
        run_tasks(job.pool, index, get_worker_scratch(job.pool, index) if index else job.caller_scratch)
        set_float_mode(original_mode)


cdef bint try_run_on_external_openmp(
    Workspace* workspace, TaskFunction task, void* job, Py_ssize_t count, int threads
) noexcept nogil:
    """Runs the job and returns True, unless there is no memory for scratch. Requires `pool_lock`."""
    global external_pool
    if external_pool != NULL and external_pool.capacity < threads:
        release_pool(external_pool)
        external_pool = NULL
    if external_pool == NULL:
        external_pool = create_pool(max(workspace.threads, threads))
    if external_pool == NULL:
        return False
    partition_tasks(external_pool, task, job, count, threads)
    cdef ExternalJob external_job = ExternalJob(external_pool, workspace.scratch)
    # The default team size, because libgomp terminates the threads that a smaller team omits.
    external_parallel(run_external_worker, &external_job, 0, 0)
    return True


def set_external_openmp(size_t gomp_parallel, size_t omp_get_thread_num):
    """Registers the addresses of the external runtime's two functions."""
    global external_parallel, get_external_thread_index
    get_external_thread_index = <OmpGetThreadNum>omp_get_thread_num
    external_parallel = <GompParallel>gomp_parallel


def call_with_external_threads(int thread_count, function, *arguments):
    """Calls `function(*arguments)`, whose kernels use `thread_count` threads of the external runtime."""
    global external_thread_count
    cdef int previous_count = external_thread_count
    external_thread_count = min(thread_count, <int>MAX_THREADS)
    try:
        return function(*arguments)
    finally:
        external_thread_count = previous_count
