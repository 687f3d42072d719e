# Index ranges, their partitioning into tasks, and the parallel-for.

from runtime.interface cimport TaskFunction, Workspace

cdef extern from * nogil:
    """
    #define fetch_and_add(p, n) __atomic_fetch_add(p, n, __ATOMIC_RELAXED)
    """
    Py_ssize_t fetch_and_add(Py_ssize_t* p, Py_ssize_t n)       # for tasks that share a counter

cdef enum:
    # Dispatching to another core takes about a microsecond, plus the transfer of its data.
    CYCLES_PER_THREAD = 12000


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t multiple) noexcept nogil:
    return ceil_div(a, multiple) * multiple


cdef inline int choose_thread_count(Workspace* workspace, double cycles) noexcept nogil:
    """Returns the number of threads for a job of about `cycles` cycles."""
    return <int>max(1.0, min(<double>workspace.threads, cycles / CYCLES_PER_THREAD))


cdef struct Range:
    Py_ssize_t start
    Py_ssize_t stop


cdef inline Py_ssize_t get_range_size(Range span) noexcept nogil:
    return span.stop - span.start


cdef inline Range partition_range(
    Py_ssize_t total, Py_ssize_t unit, Py_ssize_t parts, Py_ssize_t part
) noexcept nogil:
    """Returns one of `parts` nearly equal subranges of range(total), split at multiples of `unit`."""
    if parts == 1:
        return Range(0, total)
    cdef Py_ssize_t units = ceil_div(total, unit)
    return Range(units * part // parts * unit, min(units * (part + 1) // parts * unit, total))


cdef inline Range get_next_range(Range span, Py_ssize_t size, Range whole) noexcept nogil:
    return Range(span.stop, min(span.stop + size, whole.stop))


cdef inline Range partition_subrange(
    Range whole, Py_ssize_t unit, Py_ssize_t parts, Py_ssize_t part
) noexcept nogil:
    cdef Range span = partition_range(get_range_size(whole), unit, parts, part)
    return Range(whole.start + span.start, whole.start + span.stop)


cdef inline Py_ssize_t get_reversed_task_index(
    Py_ssize_t count, int threads, Py_ssize_t index
) noexcept nogil:
    """Reverses each thread's tasks, so that a second pass starts on what is still in its cache."""
    cdef Range own = partition_range(count, 1, threads, ((index + 1) * threads - 1) // count)
    return own.start + own.stop - 1 - index


cdef struct TaskSet:
    TaskFunction task
    void* job
    Py_ssize_t count


cdef inline void run_parallel(Workspace* workspace, TaskSet work, int threads) noexcept nogil:
    workspace.parallel_for(workspace, work.task, work.job, work.count, threads)
