# Forward pass of layer norm and RMS norm: y = post_ops(normalized * gamma + beta).

from math.cache_policy cimport (
    CACHE_DEFAULT, CACHE_PREFETCH, CACHE_STREAM, CachePolicy, PREFETCH_DISTANCE, flush_streaming_stores,
    store_result,
)
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, TaskSet, partition_range, run_parallel
from simd.vector cimport LANES, load_partial, multiply_add, real, vec
# requires: math/post_ops.pxi ops/elementwise.pxi ops/layer_norm/statistics.pxi

cdef struct LayerNormForwardJob:
    LayerNormArgs args
    const real* beta
    double eps
    PostOps post_ops
    real* y
    Py_ssize_t task_count

cdef struct NormForwardTile:
    const real* x
    real* y
    Py_ssize_t width
    Py_ssize_t group_stride
    OptionalVector gamma
    OptionalVector beta
    RowStatistics statistics[NORM_TILE_ROWS]


cdef inline void normalize_tile_vectors(
    int row_count, bint streams, const NormForwardTile* tile, Py_ssize_t i, Py_ssize_t lane_count
) noexcept nogil:
    cdef vec gamma = load_optional(tile.gamma, i, lane_count), beta = load_optional(tile.beta, i, lane_count)
    cdef vec values[NORM_TILE_ROWS]
    cdef int row
    for row in range(row_count):
        values[row] = load_partial(tile.x + row * tile.width + i, lane_count)
    for row in range(row_count):
        values[row] = multiply_add(normalize_vector(values[row], tile.statistics[row]), gamma, beta)
        store_result(
            CACHE_STREAM if streams else CACHE_DEFAULT, tile.y + row * tile.width + i, values[row], lane_count
        )


cdef inline void normalize_tile(
    int row_count, CachePolicy cache_policy, NormForwardTile* tile, const RowStatistics* statistics
) noexcept nogil:
    """Then advances `tile` to the following rows."""
    cdef Py_ssize_t i, lane_count = <size_t>tile.width % LANES, full_count = tile.width - lane_count
    for i in range(row_count):
        tile.statistics[i] = statistics[i]
    for i from 0 <= i < full_count by LANES:
        if cache_policy != CACHE_DEFAULT:
            prefetch_tile(row_count, tile.x + tile.group_stride, i)
        if cache_policy == CACHE_PREFETCH:
            prefetch_result_tile(row_count, tile.y + PREFETCH_DISTANCE, i)
        normalize_tile_vectors(row_count, cache_policy == CACHE_STREAM, tile, i, LANES)
    if lane_count:
        normalize_tile_vectors(row_count, False, tile, full_count, lane_count)
    tile.x += row_count * tile.width
    tile.y += row_count * tile.width


cdef void layer_norm_forward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const LayerNormForwardJob* job = <LayerNormForwardJob*>shared_job
    cdef real ones[LANES]
    cdef real zeros[LANES]
    cdef RowStatistics unsaved_statistics[LANES]
    cdef RowStatistics* statistics = unsaved_statistics
    cdef Py_ssize_t width = job.args.width, group_size = get_norm_group_size(width), first, row, count, offset
    cdef NormForwardTile tile
    tile.width, tile.group_stride = width, group_size * width
    tile.gamma = make_optional_vector(job.args.gamma, 1, ones)
    tile.beta = make_optional_vector(job.beta, 0, zeros)
    cdef Range rows = partition_range(job.args.rows, NORM_TILE_ROWS, job.task_count, index)
    cdef bint applies_post_ops = has_post_ops(&job.post_ops)
    cdef CachePolicy cache_policy = choose_norm_cache_policy(&job.args, job.y, job.args.x, applies_post_ops)
    for first from rows.start <= first < rows.stop by group_size:
        count, offset = min(group_size, rows.stop - first), first * width
        if job.args.statistics != NULL:
            statistics = job.args.statistics + first
        compute_group_statistics(job.args.x + offset, count, width, job.args.centered, job.eps, statistics)
        tile.x, tile.y, row = job.args.x + offset, <real*>job.y + offset, 0
        while row + NORM_TILE_ROWS <= count and cache_policy != CACHE_STREAM:
            if cache_policy == CACHE_DEFAULT:
                normalize_tile(NORM_TILE_ROWS, CACHE_DEFAULT, &tile, statistics + row)
            else:
                normalize_tile(NORM_TILE_ROWS, CACHE_PREFETCH, &tile, statistics + row)
            row += NORM_TILE_ROWS
        for row in range(row, count):       # interleaved streaming stores would be slow
            normalize_tile(1, cache_policy, &tile, statistics + row)
        if applies_post_ops:
            apply_post_ops(&job.post_ops, job.y + offset, job.y + offset, offset, count * width)
    flush_streaming_stores(cache_policy)


cdef void run_layer_norm_forward(
    Workspace* workspace, const LayerNormArgs* args, const real* beta, double eps, PostOps post_ops, real* y
) noexcept nogil:
    """x and y are (rows, width), and `beta` may be NULL. A row with inf or NaN gives NaN."""
    if args.rows == 0 or args.width == 0:
        return
    cdef int threads = choose_norm_threads(workspace, args)
    cdef Py_ssize_t task_count = min(args.rows, count_tasks(args.rows * args.width, threads))
    cdef LayerNormForwardJob job = LayerNormForwardJob(args[0], beta, eps, post_ops, y, task_count)
    run_parallel(workspace, TaskSet(layer_norm_forward_task, &job, task_count), threads)
