# Backward pass of layer norm and RMS norm. With g = dz * gamma and n the normalized x:
# dx = inverse_std * (g - mean(g) - n * mean(g * n)), without mean(g) for RMS norm.
#
# Each chunk of rows sums its own dgamma and dbeta. Chunks depend only on the shape, and merge in order.

from libc.string cimport memset

from math.activation_gradient cimport ActivationGradient, load_gradient, make_identity_gradient
from math.cache_policy cimport (
    CACHE_DEFAULT, CACHE_PREFETCH, CACHE_STREAM, CachePolicy, PREFETCH_DISTANCE, flush_streaming_stores,
    store_result,
)
from math.compensated_sum cimport CompensatedSum, make_compensated_sum
from math.lanes cimport pad_lanes, reduce_sum_each, zero
from runtime.enums cimport IDENTITY
from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, partition_range, round_up, run_parallel,
)
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load, load_partial, multiply_add, real, splat, store, store_partial, vec,
)
# requires: ops/elementwise.pxi ops/layer_norm/statistics.pxi

cdef enum:
    NORM_MAX_CHUNK_ROWS = 128           # rows that are summed without compensation
    NORM_PARALLEL_CHUNKS = 16
    NORM_MIN_CHUNK_SIZE = 16384         # elements

cdef struct LayerNormBackwardJob:
    LayerNormArgs args
    const real* dy
    ActivationGradient activation_gradient
    real* dx
    real* dgamma
    real* dbeta
    real* chunk_sums                    # per chunk: dgamma, then dbeta, each padded
    Py_ssize_t chunk_count
    Py_ssize_t task_count


cdef inline Py_ssize_t get_chunk_sums_stride(Py_ssize_t width) noexcept nogil:
    return round_up(width, CACHE_LINE_ELEMENTS)


cdef inline Py_ssize_t count_norm_chunks(Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    """Even if above 1, to balance two threads. It does not fall as `rows` grows."""
    cdef Py_ssize_t count = min(
        ceil_div(rows * width + NORM_MIN_CHUNK_SIZE // 2, NORM_MIN_CHUNK_SIZE), ceil_div(rows, 4),
        <Py_ssize_t>NORM_PARALLEL_CHUNKS,
    )
    count = max(count, ceil_div(rows, NORM_MAX_CHUNK_ROWS))
    return 1 if count <= 1 else round_up(count, 2)


cdef inline size_t get_layer_norm_shared_bytes(Py_ssize_t rows, Py_ssize_t width) noexcept nogil:
    """For backward. Forward needs none."""
    return count_norm_chunks(rows, width) * 2 * get_chunk_sums_stride(width) * sizeof(real)


# The operands of a tile of rows. `x`, `dy`, `dx` and the activation gradient are indexed from `offset`.
cdef struct NormGradientTile:
    const real* x
    const real* dy
    real* dx
    ActivationGradient activation_gradient
    Py_ssize_t offset
    Py_ssize_t width
    Py_ssize_t group_stride
    RowStatistics statistics[NORM_TILE_ROWS]
    OptionalVector gamma
    real* dgamma
    real* dbeta


cdef inline void select_tile_rows(
    int row_count, NormGradientTile* tile, const LayerNormArgs* args, Py_ssize_t first
) noexcept nogil:
    cdef int row
    tile.offset = first * tile.width
    for row in range(row_count):
        tile.statistics[row] = args.statistics[first + row]


cdef inline VectorPair load_tile_operands(
    const NormGradientTile* tile, int row, Py_ssize_t i, Py_ssize_t count
) noexcept nogil:
    """Returns dz and n."""
    cdef Py_ssize_t offset = tile.offset + row * tile.width + i
    return VectorPair(
        load_gradient(tile.dy, &tile.activation_gradient, offset, count),
        normalize_vector(load_partial(tile.x + offset, count), tile.statistics[row]),
    )


cdef inline void accumulate_gradient_vectors(
    int row_count, const NormGradientTile* tile, Py_ssize_t i, Py_ssize_t count, VectorPair* sums
) noexcept nogil:
    cdef vec product, gamma = load_optional(tile.gamma, i, count), dgamma = zero(), dbeta = zero()
    cdef VectorPair operands
    cdef int row
    for row in range(row_count):
        operands = load_tile_operands(tile, row, i, count)
        product = operands.first * pad_lanes(operands.second, count, zero())
        sums[row].first = multiply_add(operands.first, gamma, sums[row].first)
        sums[row].second = multiply_add(product, gamma, sums[row].second)
        dgamma = dgamma + product if row else product
        dbeta = dbeta + operands.first if row else operands.first
    store(tile.dgamma + i, load(tile.dgamma + i) + dgamma)
    store(tile.dbeta + i, load(tile.dbeta + i) + dbeta)


cdef inline void accumulate_gradient_tile(
    int row_count, const NormGradientTile* tile, vec* sums, vec* products
) noexcept nogil:
    """Adds to the chunk's dgamma and dbeta, and writes each row's lane-wise sums of g and of g * n."""
    cdef CompensatedSum totals[NORM_TILE_ROWS][2]
    cdef VectorPair block[NORM_TILE_ROWS]
    cdef Py_ssize_t stop, i = 0
    cdef bint is_long = tile.width > NORM_BLOCK_SIZE
    cdef int row
    if is_long:
        for row in range(row_count):
            totals[row][0] = totals[row][1] = make_compensated_sum()
    while True:
        stop = min(i + NORM_BLOCK_SIZE, tile.width)
        for row in range(row_count):
            block[row] = VectorPair(zero(), zero())
        while i + LANES <= stop:
            accumulate_gradient_vectors(row_count, tile, i, LANES, block)
            i += LANES
        if i < stop:
            accumulate_gradient_vectors(row_count, tile, i, <size_t>tile.width % LANES, block)
        if is_long:
            for row in range(row_count):
                add_partial_sums(totals[row], block[row])
        if stop == tile.width:
            break
    for row in range(row_count):
        if is_long:
            block[row] = get_compensated_sums(totals[row])
        sums[row], products[row] = block[row].first, block[row].second


cdef inline void store_dx_vectors(
    int row_count, bint streams, const NormGradientTile* tile, Py_ssize_t i, Py_ssize_t count,
    const VectorPair* negated_means,
) noexcept nogil:
    cdef vec gamma = load_optional(tile.gamma, i, count)
    cdef vec values[NORM_TILE_ROWS]
    cdef VectorPair operands
    cdef int row
    for row in range(row_count):
        operands = load_tile_operands(tile, row, i, count)
        values[row] = multiply_add(
            operands.second, negated_means[row].second,
            multiply_add(operands.first, gamma, negated_means[row].first),
        )
    for row in range(row_count):
        store_result(
            CACHE_STREAM if streams else CACHE_DEFAULT, tile.dx + tile.offset + row * tile.width + i,
            values[row] * splat(tile.statistics[row].inverse_std), count,
        )


cdef inline void store_dx_tile(
    int row_count, CachePolicy cache_policy, const NormGradientTile* tile, const real* means
) noexcept nogil:
    """`means` has shape (2, LANES): the rows' negated means of g, and of g * n."""
    cdef Py_ssize_t i, count = <size_t>tile.width % LANES, full_count = tile.width - count
    cdef VectorPair negated_means[NORM_TILE_ROWS]
    for i in range(row_count):
        negated_means[i] = VectorPair(splat(means[i]), splat(means[LANES + i]))
    for i from 0 <= i < full_count by LANES:
        if cache_policy != CACHE_DEFAULT:
            prefetch_tile(row_count, tile.x + tile.offset + tile.group_stride, i)
            prefetch_tile(row_count, tile.dy + tile.offset + tile.group_stride, i)
        if cache_policy == CACHE_PREFETCH:
            prefetch_result_tile(row_count, tile.dx + tile.offset + PREFETCH_DISTANCE, i)
        store_dx_vectors(row_count, cache_policy == CACHE_STREAM, tile, i, LANES, negated_means)
    if count:
        store_dx_vectors(row_count, False, tile, full_count, count, negated_means)


cdef inline void run_norm_backward_chunk(
    const LayerNormBackwardJob* job, ActivationGradient activation_gradient, Py_ssize_t chunk,
    CachePolicy cache_policy,
) noexcept nogil:
    cdef Py_ssize_t width = job.args.width, stride = get_chunk_sums_stride(width)
    cdef Py_ssize_t group_size = get_norm_group_size(2 * width), first, row, count, tiled_count
    cdef real ones[LANES]
    cdef vec sums[LANES]
    cdef vec products[LANES]
    cdef real negated_means[2 * LANES]
    cdef NormGradientTile tile
    tile.x, tile.dy, tile.dx, tile.activation_gradient = job.args.x, job.dy, job.dx, activation_gradient
    tile.width, tile.group_stride = width, group_size * width
    tile.gamma = make_optional_vector(job.args.gamma, 1, ones)
    tile.dgamma = <real*>job.chunk_sums + 2 * stride * chunk
    tile.dbeta = tile.dgamma + stride
    memset(tile.dgamma, 0, 2 * stride * sizeof(real))
    for row in range(LANES):
        sums[row] = products[row] = zero()
    cdef Range rows = partition_range(job.args.rows, NORM_TILE_ROWS, job.chunk_count, chunk)
    for first from rows.start <= first < rows.stop by group_size:
        count = min(group_size, rows.stop - first)
        tiled_count = count - <size_t>count % NORM_TILE_ROWS
        for row from 0 <= row < tiled_count by NORM_TILE_ROWS:
            select_tile_rows(NORM_TILE_ROWS, &tile, &job.args, first + row)
            accumulate_gradient_tile(NORM_TILE_ROWS, &tile, sums + row, products + row)
        for row in range(tiled_count, count):
            select_tile_rows(1, &tile, &job.args, first + row)
            accumulate_gradient_tile(1, &tile, sums + row, products + row)
        if job.dx == NULL:
            continue
        store(negated_means, reduce_sum_each(sums) / splat(-width) if job.args.centered else zero())
        store(&negated_means[<int>LANES], reduce_sum_each(products) / splat(-width))
        if cache_policy == CACHE_STREAM:    # interleaved streaming stores would be slow
            tiled_count = 0
        for row from 0 <= row < tiled_count by NORM_TILE_ROWS:
            select_tile_rows(NORM_TILE_ROWS, &tile, &job.args, first + row)
            if cache_policy == CACHE_DEFAULT:
                store_dx_tile(NORM_TILE_ROWS, CACHE_DEFAULT, &tile, negated_means + row)
            else:
                store_dx_tile(NORM_TILE_ROWS, CACHE_PREFETCH, &tile, negated_means + row)
        for row in range(tiled_count, count):
            select_tile_rows(1, &tile, &job.args, first + row)
            store_dx_tile(1, cache_policy, &tile, negated_means + row)


cdef void layer_norm_backward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const LayerNormBackwardJob* job = <LayerNormBackwardJob*>shared_job
    cdef Range chunks = partition_range(job.chunk_count, 1, job.task_count, index)
    cdef CachePolicy cache_policy = choose_norm_cache_policy(&job.args, job.dx, job.dy, False)
    cdef Py_ssize_t chunk
    for chunk in range(chunks.start, chunks.stop):
        if job.activation_gradient.activation == IDENTITY:
            run_norm_backward_chunk(job, make_identity_gradient(), chunk, cache_policy)
        else:
            run_norm_backward_chunk(job, job.activation_gradient, chunk, cache_policy)
    flush_streaming_stores(cache_policy)


cdef void merge_norm_chunks_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const LayerNormBackwardJob* job = <LayerNormBackwardJob*>shared_job
    cdef Py_ssize_t stride = get_chunk_sums_stride(job.args.width), i, chunk
    cdef Range cols = partition_range(job.args.width, CACHE_LINE_ELEMENTS, job.task_count, index)
    cdef CompensatedSum totals[2]
    cdef const real* sums
    cdef VectorPair pair
    for i from cols.start <= i < cols.stop by LANES:
        totals[0] = totals[1] = make_compensated_sum()
        for chunk in range(job.chunk_count):
            sums = job.chunk_sums + 2 * stride * chunk + i
            add_partial_sums(totals, VectorPair(load(sums), load(sums + stride)))
        pair = get_compensated_sums(totals)
        if job.dgamma != NULL:
            store_partial(job.dgamma + i, pair.first, cols.stop - i)
        if job.dbeta != NULL:
            store_partial(job.dbeta + i, pair.second, cols.stop - i)


cdef void run_layer_norm_backward(
    Workspace* workspace, const LayerNormArgs* args, const real* dy, ActivationGradient activation_gradient,
    real* dx, real* dgamma, real* dbeta,
) noexcept nogil:
    """A NULL gradient is skipped. dx may be dy."""
    if args.width == 0:
        return
    cdef int threads = choose_norm_threads(workspace, args)
    cdef Py_ssize_t chunk_count = count_norm_chunks(args.rows, args.width)
    cdef LayerNormBackwardJob job = LayerNormBackwardJob(
        args[0], dy, activation_gradient, dx, dgamma, dbeta, <real*>workspace.shared, chunk_count,
        min(chunk_count, count_tasks(args.rows * args.width, threads)),
    )
    run_parallel(workspace, TaskSet(layer_norm_backward_task, &job, job.task_count), threads)
    if dgamma != NULL or dbeta != NULL:
        threads = choose_thread_count(workspace, 8.0 * chunk_count * args.width / LANES)
        job.task_count = threads
        run_parallel(workspace, TaskSet(merge_norm_chunks_task, &job, threads), threads)
