# y = (x - mean) / scale per feature, and its inverse.
#
# The mean is split into a rounded center and its rounding residual, so that a mean far above the
# standard deviation costs no precision. Division maps a feature's maximum to exactly 1.

from math.lanes cimport pad_lanes
from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_range_size, partition_range, run_parallel,
)
from simd.vector cimport (
    LANES, as_bits, as_vec, load_partial, mask_to_bits, multiply_add, not_equal, real, splat, splat_bits,
    store_partial, vec, vec_bits,
)
# requires: ops/preprocessing/samples.pxi

cdef enum:
    RESCALE_TASK_ELEMENTS = 524288

cdef struct RescaleJob:
    SampleMatrix x
    const real* terms           # (3, width): centers, residuals, scales
    Py_ssize_t width
    bint inverse
    real* y
    Py_ssize_t task_count
    bint has_non_finite         # set by any task whose output has NaN or inf


cdef inline vec load_centered(
    const real* x, const real* center, Py_ssize_t width, Py_ssize_t n
) noexcept nogil:
    return (load_partial(x, n) - load_partial(center, n)) - load_partial(center + width, n)


cdef inline vec rescale_vector(
    bint inverse, const real* x, const real* terms, Py_ssize_t width, real* y, Py_ssize_t n
) noexcept nogil:
    cdef vec value, scale = pad_lanes(load_partial(terms + 2 * width, n), n, splat(1))
    if inverse:
        value = multiply_add(
            load_partial(x, n), scale, load_partial(terms + width, n)
        ) + load_partial(terms, n)
    else:
        value = load_centered(x, terms, width, n) / scale
    store_partial(y, value, n)
    return value


cdef inline vec rescale_span(
    bint inverse, const real* x, const real* terms, Py_ssize_t width, real* y, Py_ssize_t count
) noexcept nogil:
    """Returns NaN in some lane if an output is not finite, and otherwise zeros."""
    cdef Py_ssize_t i, vector_end = count - count % LANES
    cdef vec value
    cdef vec_bits flags = splat_bits(0)
    for i from 0 <= i < vector_end by LANES:
        value = rescale_vector(inverse, x + i, terms + i, width, y + i, LANES)
        flags = flags | as_bits(value - value)
    if vector_end < count:
        value = rescale_vector(
            inverse, x + vector_end, terms + vector_end, width, y + vector_end, count % LANES
        )
        flags = flags | as_bits(value - value)
    return as_vec(flags)


cdef void rescale_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef RescaleJob job = (<RescaleJob*>shared_job)[0]    # a copy, which stores cannot alias
    cdef Py_ssize_t row, count, cols = job.x.cols, fold_factor = job.width // cols
    cdef SampleIterator iterator = make_sample_iterator(
        &job.x, partition_range(job.x.rows, fold_factor, job.task_count, index), Range(0, cols), scratch
    )
    cdef const real* x
    cdef real* y
    cdef vec flags = splat(0)
    while load_next_block(&iterator):
        for row from iterator.rows.start <= row < iterator.rows.stop by fold_factor:
            x = iterator.data + (row - iterator.rows.start) * iterator.stride
            y = job.y + row * cols + iterator.cols.start
            count = min(fold_factor, iterator.rows.stop - row) * get_range_size(iterator.cols)
            if job.inverse:
                flags = flags + rescale_span(True, x, job.terms + iterator.cols.start, job.width, y, count)
            else:
                flags = flags + rescale_span(False, x, job.terms + iterator.cols.start, job.width, y, count)
    if mask_to_bits(not_equal(flags, splat(0))):
        (<RescaleJob*>shared_job).has_non_finite = True


cdef void rescale_samples(Workspace* workspace, RescaleJob* job) noexcept nogil:
    cdef Py_ssize_t part, cols = job.x.cols, size = job.x.rows * cols
    cdef real* repeated = <real*>workspace.shared
    if get_fold_factor(&job.x) > 1:
        for part in range(3 * FOLDED_ROWS):
            memcpy(repeated + part * cols, job.terms + part // FOLDED_ROWS * cols, cols * sizeof(real))
        job.terms, job.width = repeated, FOLDED_ROWS * cols
    cdef int threads = choose_thread_count(workspace, 4.0 * size / LANES)
    job.task_count = threads * max(1, size // (threads * RESCALE_TASK_ELEMENTS))
    run_parallel(workspace, TaskSet(rescale_task, job, job.task_count), threads)
