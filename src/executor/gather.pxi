# Copies a batch's rows out of the data set, and checks that they are finite.

from libc.string cimport memcpy

from math.lanes cimport zero
from math.random cimport splitmix64
from runtime.interface cimport CACHE_LINE, Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_range_size, partition_subrange, run_parallel,
)
from simd.vector cimport (
    LANES, as_bits, as_vec, load_partial, mask_to_bits, not_equal, prefetch_l2, real, store_partial, vec,
)
# requires: gemm/csr.pxi

cdef enum:
    GATHER_PREFETCH_BYTES = 4096    # how far ahead of the copy the randomly ordered rows are prefetched
    GATHER_PREFETCH_ROWS = 32

cdef struct RowSource:
    const char* data
    Py_ssize_t row_bytes
    const int64_t* order            # NULL: the rows are consecutive
    Py_ssize_t row_count

cdef struct GatherJob:
    RowSource source
    Range rows
    real* target                    # NULL: only check
    Py_ssize_t task_count
    bint is_finite


cdef void shuffle_indices(int64_t* indices, Py_ssize_t count, Range steps, uint64_t seed) noexcept nogil:
    """These steps of the Fisher-Yates shuffle, which finalize the same positions."""
    cdef Py_ssize_t i, j
    seed = splitmix64(seed)
    for i in range(steps.start, steps.stop):
        j = i + <Py_ssize_t>(splitmix64(seed + i) % <uint64_t>(count - i))
        indices[i], indices[j] = indices[j], indices[i]


cdef inline const char* get_source_row(const RowSource* source, Py_ssize_t index) noexcept nogil:
    return source.data + (index if source.order == NULL else source.order[index]) * source.row_bytes


cdef inline vec copy_and_check(const real* source, real* target, Py_ssize_t size, vec flags) noexcept nogil:
    """Returns `flags`, which become NaN at a value that is not finite."""
    cdef Py_ssize_t i
    cdef vec value
    for i from 0 <= i < size by LANES:
        value = load_partial(source + i, size - i)
        # The difference is +0 or NaN, and a bitwise or has a lower latency than an addition.
        flags = as_vec(as_bits(flags) | as_bits(value - value))
        if target != NULL:
            store_partial(target + i, value, size - i)
    return flags


cdef inline void prefetch_source_row(const RowSource* source, Py_ssize_t row) noexcept nogil:
    if row >= source.row_count:
        return
    cdef const char* start = get_source_row(source, row)
    cdef Py_ssize_t offset, size = min(source.row_bytes, GATHER_PREFETCH_BYTES)
    for offset from 0 <= offset < size by CACHE_LINE:
        prefetch_l2(start + offset)
    prefetch_l2(start + size - 1)


cdef inline vec copy_long_row(const real* source, real* target, Py_ssize_t size, vec flags) noexcept nogil:
    """For at least LANES elements. The last vector overlaps the one before, and needs no mask."""
    cdef Py_ssize_t i
    for i from 0 <= i < size - LANES by LANES:
        flags = copy_and_check(source + i, target + i, LANES, flags)
    return copy_and_check(source + size - LANES, target + size - LANES, LANES, flags)


cdef void gather_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef GatherJob job = (<GatherJob*>shared_job)[0]    # a copy, which stores cannot alias
    cdef Range rows = partition_subrange(job.rows, 1, job.task_count, index)
    cdef Py_ssize_t row, size = job.source.row_bytes // sizeof(real)
    cdef Py_ssize_t distance = min(GATHER_PREFETCH_ROWS, GATHER_PREFETCH_BYTES // job.source.row_bytes + 1)
    cdef const real* source
    cdef real* target
    cdef vec flags = zero()
    if job.target == NULL:
        source = <real*>get_source_row(&job.source, rows.start)
        flags = copy_and_check(source, NULL, get_range_size(rows) * size, flags)
    else:
        for row in range(rows.start, rows.stop):
            prefetch_source_row(&job.source, row + distance)
            source = <real*>get_source_row(&job.source, row)
            target = job.target + (row - job.rows.start) * size
            if size >= LANES:
                flags = copy_long_row(source, target, size, flags)
            else:
                flags = copy_and_check(source, target, size, flags)
    if mask_to_bits(not_equal(flags, zero())):
        (<GatherJob*>shared_job).is_finite = False


cdef bint gather_float_rows(
    Workspace* workspace, const RowSource* source, Range rows, real* target
) noexcept nogil:
    """Returns whether all values are finite. A NULL `target` needs consecutive rows."""
    cdef int threads = choose_thread_count(workspace, 0.15 * get_range_size(rows) * source.row_bytes)
    cdef GatherJob job = GatherJob(source[0], rows, target, threads, True)
    run_parallel(workspace, TaskSet(gather_task, &job, job.task_count), threads)
    return job.is_finite


cdef bint are_values_finite(Workspace* workspace, const real* values, Py_ssize_t size) noexcept nogil:
    cdef RowSource source = RowSource(<char*>values, sizeof(real), NULL, size)
    return gather_float_rows(workspace, &source, Range(0, size), NULL)


cdef void gather_raw_rows(const RowSource* source, Range rows, char* target) noexcept nogil:
    """For indices and weights."""
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        prefetch_source_row(source, row + GATHER_PREFETCH_ROWS)
        if source.row_bytes == 8:
            memcpy(target, get_source_row(source, row), 8)
        else:
            memcpy(target, get_source_row(source, row), source.row_bytes)
        target += source.row_bytes


cdef inline bint is_csr_finite(Workspace* workspace, const CsrMatrix* x, Py_ssize_t rows) noexcept nogil:
    return are_values_finite(workspace, x.values + x.indptr[0], x.indptr[rows] - x.indptr[0])
