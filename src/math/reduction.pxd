# Parallel reductions whose summation order depends on the problem size and not on the thread count.

from runtime.interface cimport CACHE_LINE

cdef enum:
    TASK_SUM_STRIDE = CACHE_LINE // 8       # doubles between two tasks' results, against false sharing


cdef inline Py_ssize_t choose_task_count(Py_ssize_t preferred_count, Py_ssize_t max_count) noexcept nogil:
    """The largest power of two up to both arguments, or 1. The usual thread counts divide it evenly."""
    cdef Py_ssize_t task_count = 1
    while 2 * task_count <= min(preferred_count, max_count):
        task_count *= 2
    return task_count


cdef inline double reduce_task_sums(double* task_sums, Py_ssize_t task_count) noexcept nogil:
    """Sums pairwise, in place. `task_count` is a power of two."""
    cdef Py_ssize_t i, distance = TASK_SUM_STRIDE, size = task_count * TASK_SUM_STRIDE
    while distance < size:
        for i from 0 <= i < size by 2 * distance:
            task_sums[i] += task_sums[i + distance]
        distance *= 2
    return task_sums[0]
