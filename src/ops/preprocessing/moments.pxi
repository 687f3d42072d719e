# Weighted mean, standard deviation and maximum magnitude per feature, merged into running statistics.
#
# Sums are float64 and shifted by an estimate of the mean, which avoids cancellation.
# Features whose squares would leave float64's range are scaled by a power of two.

from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, get_range_size, partition_range, round_up, run_parallel,
)
from simd.vector cimport (
    IS_FLOAT32, LANES, load, load_partial, load_wide, load_widened, mask_first_lanes, prefetch, real, splat,
    store, store_wide, vec, vec_abs, vec_max, wide, wide_add, wide_fma, wide_zero, widen, zero_unless,
)
# requires: ops/preprocessing/samples.pxi

cdef enum:
    MAX_MOMENT_PASSES = 4           # worst case: one change of range scale and two shift refinements
    MOMENT_CHUNK_ROWS = 256           # bounds the rounding error of a chunk's sums
    SHIFT_ESTIMATE_ROWS = 16
    MERGE_GROUP_COUNT = 32

cdef struct FeatureSums:
    SampleMatrix x
    const real* weights         # one per row, in (0, 1]; NULL for unit weights
    double total_weight
    Py_ssize_t fold_factor
    Py_ssize_t stride           # of every array below
    Py_ssize_t chunk_count           # depends only on the shape
    Py_ssize_t col_parts
    double* range_scale                # a deviation is x * range_scale + shift
    double* shift
    double* sums                # (chunks, 3, stride): deviations, their squares, and peaks as reals


cdef inline void accumulate_sweep(
    const FeatureSums* job, const real* x, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t col,
    Py_ssize_t n, const real* weights, double* sums,
) noexcept nogil:
    cdef real* peaks = <real*>(sums + 2 * job.stride) + col
    cdef wide range_scale = load_wide(job.range_scale + col), shift = load_wide(job.shift + col)
    cdef wide deviation, weighted, first = wide_zero(), second = wide_zero()
    cdef vec value, peak = load(peaks)
    cdef Py_ssize_t row
    for row in range(rows):
        prefetch(x + (row + rows) * stride)
        value = load_partial(x + row * stride, n)
        peak = vec_max(vec_abs(value), peak)
        deviation = wide_fma(
            load_widened(x + row * stride) if n >= LANES else widen(value), range_scale, shift
        )
        weighted = deviation
        if weights != NULL:
            weighted = wide_fma(deviation, widen(splat(weights[row])), wide_zero())
        first = wide_add(first, weighted)
        second = wide_fma(weighted, deviation, second)
    if n < LANES:
        first, second = zero_wide_tail(first, n), zero_wide_tail(second, n)
    store(peaks, peak)
    store_wide(sums + col, wide_add(load_wide(sums + col), first))
    store_wide(sums + job.stride + col, wide_add(load_wide(sums + job.stride + col), second))


cdef inline wide zero_wide_tail(wide w, Py_ssize_t n) noexcept nogil:
    """`w` in the first n lanes, and 0 in the others."""
    return wide_fma(w, widen(zero_unless(mask_first_lanes(n), splat(1))), wide_zero())


cdef void accumulate_block(
    const FeatureSums* shared_job, const real* x, Py_ssize_t stride, Py_ssize_t rows, Range cols,
    const real* weights, double* sums,
) noexcept nogil:
    cdef FeatureSums job = shared_job[0]    # a copy, which stores cannot alias
    cdef Py_ssize_t row, col, height, width = get_range_size(cols), vector_end = width - width % LANES
    for row from 0 <= row < rows by SAMPLE_SWEEP_ROWS:
        height = min(<Py_ssize_t>SAMPLE_SWEEP_ROWS, rows - row)
        if weights != NULL:
            for col from 0 <= col < width by LANES:
                accumulate_sweep(
                    &job, x + row * stride + col, stride, height, cols.start + col, width - col,
                    weights + row, sums,
                )
            continue
        for col from 0 <= col < vector_end by LANES:
            accumulate_sweep(
                &job, x + row * stride + col, stride, height, cols.start + col, LANES, NULL, sums
            )
        if vector_end < width:
            accumulate_sweep(
                &job, x + row * stride + vector_end, stride, height, cols.start + vector_end,
                width % LANES, NULL, sums,
            )


cdef void sum_features_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const FeatureSums* job = <FeatureSums*>shared_job
    cdef Py_ssize_t height, chunk = index // job.col_parts, width = job.fold_factor * job.x.cols
    cdef Range cols = partition_range(job.x.cols, 16, job.col_parts, index % job.col_parts)
    cdef double* sums = job.sums + chunk * 3 * job.stride
    cdef Py_ssize_t count = round_up(job.fold_factor * get_range_size(cols), 16)
    memset(sums + cols.start, 0, count * sizeof(double))
    memset(sums + job.stride + cols.start, 0, count * sizeof(double))
    memset(<real*>(sums + 2 * job.stride) + cols.start, 0, count * sizeof(real))
    cdef const real* weights = NULL
    cdef SampleIterator iterator = make_sample_iterator(
        &job.x, partition_range(job.x.rows, FOLDED_ROWS, job.chunk_count, chunk), cols, scratch
    )
    while load_next_block(&iterator):
        height = get_range_size(iterator.rows)
        if job.fold_factor == 1:
            if job.weights != NULL:
                weights = job.weights + iterator.rows.start
            accumulate_block(job, iterator.data, iterator.stride, height, iterator.cols, weights, sums)
            continue
        accumulate_block(job, iterator.data, width, height // FOLDED_ROWS, Range(0, width), NULL, sums)
        accumulate_block(
            job, iterator.data + height // FOLDED_ROWS * width, 0, 1,
            Range(0, height % FOLDED_ROWS * job.x.cols), NULL, sums,
        )


cdef void add_feature_sums(
    double* sums, const double* other, Py_ssize_t stride, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """sums[:count] += other[first:first + count], with the maximum for peaks."""
    cdef real* peaks = <real*>(sums + 2 * stride)
    cdef const real* other_peaks = <const real*>(other + 2 * stride) + first
    cdef Py_ssize_t col
    for col in range(count):
        sums[col] += other[first + col]
    for col in range(count):
        sums[stride + col] += other[stride + first + col]
    for col in range(count):
        peaks[col] = max(peaks[col], other_peaks[col])


cdef void reduce_chunks_pairwise(
    const FeatureSums* job, Py_ssize_t first, Py_ssize_t stride, Py_ssize_t count
) noexcept nogil:
    """Reduce `count` chunks (a power of two), `stride` apart, into chunk `first`."""
    cdef double* sums = job.sums + first * 3 * job.stride
    cdef Py_ssize_t part, size = stride * 3 * job.stride, width = job.fold_factor * job.x.cols
    while count > 1:
        count //= 2
        for part in range(count):
            add_feature_sums(sums + part * size, sums + (count + part) * size, job.stride, 0, width)


cdef void merge_group_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const FeatureSums* job = <FeatureSums*>shared_job
    reduce_chunks_pairwise(job, index, MERGE_GROUP_COUNT, job.chunk_count // MERGE_GROUP_COUNT)


cdef void sum_features(Workspace* workspace, FeatureSums* job) noexcept nogil:
    cdef Py_ssize_t col, part, cols = job.x.cols, width = job.fold_factor * cols
    for col in range(cols, job.stride):
        job.range_scale[col] = job.range_scale[col - cols] if col < width else 0
        job.shift[col] = job.shift[col - cols] if col < width else 0
    cdef int threads = choose_thread_count(workspace, 4.0 * job.x.rows * cols / LANES)
    job.col_parts = 1
    if job.fold_factor == 1:
        job.col_parts = min(ceil_div(threads, job.chunk_count), ceil_div(cols, 16))
    run_parallel(workspace, TaskSet(sum_features_task, job, job.chunk_count * job.col_parts), threads)
    if job.chunk_count > MERGE_GROUP_COUNT:
        threads = choose_thread_count(workspace, 2.0 * job.chunk_count * width)
        run_parallel(workspace, TaskSet(merge_group_task, job, MERGE_GROUP_COUNT), threads)
    reduce_chunks_pairwise(job, 0, 1, min(job.chunk_count, <Py_ssize_t>MERGE_GROUP_COUNT))
    for part in range(1, job.fold_factor):
        add_feature_sums(job.sums, job.sums, job.stride, part * cols, cols)


cdef inline double choose_range_scale(double peak) noexcept nogil:
    if IS_FLOAT32 or peak == 0:
        return 1
    return pow(2, -600) if peak > 1e120 else pow(2, 600) if peak < 1e-120 else 1


cdef bint needs_another_pass(const FeatureSums* job) noexcept nogil:
    """Whether a square left float64's range, or cancellation lost significant digits."""
    cdef const real* peaks = <real*>(job.sums + 2 * job.stride)
    cdef double offset, inverse_weight = 1.0 / job.total_weight
    cdef Py_ssize_t col, failure_count = 0
    for col in range(job.x.cols):
        offset = job.sums[col] * inverse_weight
        failure_count += offset * offset * (1.00002 if IS_FLOAT32 else 1.07) > (
            job.sums[job.stride + col] * inverse_weight
        )
        failure_count += job.range_scale[col] != choose_range_scale(peaks[col])
    return failure_count > 0


cdef void refine_shift(FeatureSums* job) noexcept nogil:
    cdef const real* peaks = <real*>(job.sums + 2 * job.stride)
    cdef Py_ssize_t col
    for col in range(job.x.cols):
        job.shift[col] -= job.sums[col] / job.total_weight
        if job.range_scale[col] != choose_range_scale(peaks[col]):
            job.range_scale[col] = choose_range_scale(peaks[col])
            job.shift[col] = 0


cdef void estimate_feature_shift(Workspace* workspace, FeatureSums job) noexcept nogil:
    """The first row for float32; the mean of the first rows for float64."""
    cdef SampleIterator iterator = make_sample_iterator(
        &job.x, Range(0, 1), Range(0, job.x.cols), workspace.scratch
    )
    cdef Py_ssize_t col
    while load_next_block(&iterator):
        for col in range(iterator.cols.start, iterator.cols.stop):
            job.range_scale[col] = 1
            job.shift[col] = -iterator.data[col - iterator.cols.start]
    if not IS_FLOAT32:
        job.x.rows, job.chunk_count = min(job.x.rows, <Py_ssize_t>SHIFT_ESTIMATE_ROWS), 1
        job.weights, job.total_weight = NULL, job.x.rows
        sum_features(workspace, &job)
        refine_shift(&job)


cdef inline double get_sum_residual(double a, double b) noexcept nogil:
    cdef double rounded_b = (a + b) - a
    return (a - ((a + b) - rounded_b)) + (b - rounded_b)


cdef void merge_moments(const FeatureSums* job, double previous_weight, double* table) noexcept nogil:
    """`table` has four rows: the mean, its rounding residual, the deviation, and the peak."""
    cdef const real* peaks = <real*>(job.sums + 2 * job.stride)
    cdef Py_ssize_t col, cols = job.x.cols
    cdef double weight = job.total_weight
    cdef double new = weight / (previous_weight + weight), old = previous_weight / (previous_weight + weight)
    cdef double peak, range_scale, scale_ratio, offset, variance, mean, residual, deviation, mean_delta
    for col in range(cols):
        peak = max(table[3 * cols + col], <double>peaks[col])
        range_scale = choose_range_scale(peak)
        # A factor that underflows belongs to negligible values.
        scale_ratio = range_scale / job.range_scale[col] if peaks[col] else 0
        offset = job.sums[col] / weight
        variance = max(job.sums[job.stride + col] / weight - offset * offset, 0) * scale_ratio * scale_ratio
        mean = table[col] * range_scale if previous_weight else -job.shift[col] * scale_ratio
        residual, deviation = table[cols + col] * range_scale, table[2 * cols + col] * range_scale
        mean_delta = (-job.shift[col] * scale_ratio - mean) + (offset * scale_ratio - residual)
        residual += new * mean_delta
        table[2 * cols + col] = sqrt(
            old * deviation * deviation + new * variance + old * new * mean_delta * mean_delta
        ) / range_scale
        table[col] = (mean + residual) / range_scale
        table[cols + col] = get_sum_residual(mean, residual) / range_scale
        table[3 * cols + col] = peak


cdef FeatureSums make_feature_sums(SampleMatrix x, const real* weights, double total_weight) noexcept nogil:
    cdef FeatureSums job
    memset(&job, 0, sizeof(FeatureSums))
    job.x, job.weights, job.total_weight = x, weights, total_weight
    job.fold_factor = get_fold_factor(&x) if weights == NULL else 1
    job.stride = round_up(job.fold_factor * x.cols, 16)
    job.chunk_count = 1
    while x.rows > job.chunk_count * job.fold_factor * MOMENT_CHUNK_ROWS:
        job.chunk_count *= 2
    return job


cdef inline size_t get_moments_shared_bytes(const FeatureSums* job) noexcept nogil:
    return (2 + 3 * job.chunk_count) * job.stride * sizeof(double)


cdef void run_moments(
    Workspace* workspace, FeatureSums* job, double previous_weight, double* table
) noexcept nogil:
    cdef int _
    job.range_scale = <double*>workspace.shared
    job.shift = job.range_scale + job.stride
    job.sums = job.shift + job.stride
    estimate_feature_shift(workspace, job[0])
    sum_features(workspace, job)
    for _ in range(MAX_MOMENT_PASSES - 1):
        if not needs_another_pass(job):
            break
        refine_shift(job)
        sum_features(workspace, job)
    merge_moments(job, previous_weight, table)
