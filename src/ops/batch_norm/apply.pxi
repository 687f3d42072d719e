# The pass that writes batch norm's output or input gradient, from per-channel coefficients.
#
# Narrow rows are folded into longer runs over repeated coefficients. A pass that prefetches follows each
# run, and loads every vector's coefficients from L1. Otherwise it follows the columns of a few runs at a
# time, with their coefficients in registers.

from cpython.pyport cimport PY_SSIZE_T_MAX

from math.activation_gradient cimport ActivationGradient, load_gradient, prefetch_gradient
from math.activations cimport evaluate_relu
from math.cache_policy cimport (
    CACHE_DEFAULT, CACHE_PREFETCH, CACHE_STREAM, CachePolicy, PREFETCH_DISTANCE, flush_streaming_stores,
    prefetch_source,
)
from math.channel_grid cimport (
    CHANNEL_ALIGNMENT, ChannelGrid, get_channel_sums_bytes, get_task_channels, is_aliasing_stride,
    make_channel_grid,
)
from math.lanes cimport zero
from math.random cimport RandomStream, generate_random_bits, generate_strided_random_bits, make_random_stream
from math.reduction cimport choose_task_count
from runtime.enums cimport IDENTITY, RELU
from runtime.parallel cimport Range, get_range_size, get_reversed_task_index, partition_range
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load_partial, multiply_add, not_equal, prefetch_for_write, real, splat,
    splat_word, store, store_partial, store_streaming, vec, words, words_less, zero_unless,
)
# requires: math/channel_sum_kernels.pxi math/channel_sums.pxi math/post_ops.pxi

cdef enum:
    MAX_FOLDED_RUN = 512        # elements
    MAX_EXPANDED_PLANE = 4 * LANES
    MIN_EXPANDED_ROWS = 4
    MAX_GROUP_RUNS = 16
    ALIASED_GROUP_RUNS = 2      # more would compete for L1's sets
    POST_OPS_TILE_SIZE = 2048   # elements, so that unfused post-ops find them in L1

cdef enum NormFormula:
    NORMALIZE                   # (x - center) * scale + shift
    NORMALIZE_RELU_DROPOUT
    TRAINING_GRADIENT           # ((dy - dy_center) + (x - center) * slope + shift) * scale
    WEIGHTED_GRADIENT           # (dy + row weight * ((x - center) * slope + shift - dy_center)) * scale
    INFERENCE_GRADIENT          # dy * scale

cdef enum Coefficient:
    CENTER                      # the mean, rounded to `real`
    SCALE
    SHIFT
    DY_CENTER
    SLOPE
    MEAN_RESIDUAL               # mean - CENTER; enters the formulas through SHIFT
    PREVIOUS_MEAN               # the running statistics, for the rollback after an invalid channel
    PREVIOUS_VARIANCE
    COEFFICIENT_COUNT

cdef struct NormPass:
    NormFormula formula
    ChannelGrid grid
    const real* x
    const real* dy
    ActivationGradient activation_gradient
    const real* coefficients[<int>MEAN_RESIDUAL]
    const double* row_weights
    double weight_scale         # multiplies `row_weights`
    PostOps post_ops
    real* result
    Py_ssize_t fold_rows        # the rows that the coefficients are repeated for
    CachePolicy cache_policy

# `run_count` runs of `size` elements, `stride` apart from the flat index `offset`.
cdef struct NormTile:
    Py_ssize_t offset
    Py_ssize_t run_count
    Py_ssize_t stride
    Py_ssize_t size
    Py_ssize_t channel          # of a run's first element. With planes, each run is the next channel
    real weight


cdef inline Py_ssize_t get_coefficient_stride(const ChannelGrid* grid) noexcept nogil:
    """Not a multiple of 4 KiB for the usual sizes, so that the arrays map to different sets of L1."""
    return max(grid.stride, <Py_ssize_t>MAX_FOLDED_RUN) + CHANNEL_ALIGNMENT


cdef size_t get_batch_norm_shared_bytes(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size
) noexcept nogil:
    """Monotonic in `rows`."""
    cdef ChannelGrid grid = make_channel_grid(rows, channels, spatial_size)
    return get_channel_sums_bytes(&grid) + COEFFICIENT_COUNT * get_coefficient_stride(&grid) * sizeof(real)


cdef inline bint uses_coefficient(NormFormula formula, int index) noexcept nogil:
    if formula == INFERENCE_GRADIENT:
        return index == SCALE
    return index <= SHIFT or formula >= TRAINING_GRADIENT


cdef inline void load_coefficients(
    NormFormula formula, const NormPass* job, Py_ssize_t channel, Py_ssize_t lane_count, vec* coefficients
) noexcept nogil:
    cdef int index
    for index in range(<int>MEAN_RESIDUAL):
        if uses_coefficient(formula, index):
            coefficients[index] = load_per_channel(job.coefficients[index] + channel, lane_count)
        else:
            coefficients[index] = zero()


cdef inline vec evaluate_norm_formula(
    NormFormula formula, const NormPass* job, const vec* coefficients, real weight, RandomStream* stream,
    Py_ssize_t offset, Py_ssize_t stride, Py_ssize_t lane_count,
) noexcept nogil:
    """For the vector at `offset`. The next call's is `stride` elements further."""
    cdef vec value, dy, scale = coefficients[<int>SCALE]
    cdef words last_dropped = splat_word(<uint32_t>(job.post_ops.drop_threshold - 1) ^ 0x80000000U)
    if formula == INFERENCE_GRADIENT:
        return load_gradient(job.dy, &job.activation_gradient, offset, lane_count) * scale
    value = multiply_add(
        load_partial(job.x + offset, lane_count) - coefficients[<int>CENTER],
        coefficients[<int>SLOPE] if formula >= TRAINING_GRADIENT else scale,
        coefficients[<int>SHIFT],
    )
    if formula == NORMALIZE:
        return value
    if formula == NORMALIZE_RELU_DROPOUT:
        value = evaluate_relu(value, zero()).value * splat(job.post_ops.scale)
        if job.post_ops.drop_threshold == 0:
            return value
        return zero_unless(words_less(last_dropped, generate_strided_random_bits(stream, stride)), value)
    dy = load_gradient(job.dy, &job.activation_gradient, offset, lane_count)
    if formula == TRAINING_GRADIENT:
        return ((dy - coefficients[<int>DY_CENTER]) + value) * scale
    value = multiply_add(splat(weight), value, multiply_add(splat(-weight), coefficients[<int>DY_CENTER], dy))
    return zero_unless(not_equal(splat(weight), zero()), value * scale)


cdef inline void apply_tile_loops(
    NormFormula formula, bint has_planes, CachePolicy cache_policy, const NormPass* job, NormTile tile
) noexcept nogil:
    cdef vec coefficients[<int>MEAN_RESIDUAL]
    cdef vec value
    cdef RandomStream stream
    cdef Py_ssize_t run, i, j, offset, tail
    cdef Py_ssize_t step = LANES if cache_policy == CACHE_DEFAULT else CACHE_LINE_ELEMENTS
    for run in range(tile.run_count):
        offset = tile.offset + run * tile.stride
        if formula == NORMALIZE_RELU_DROPOUT:
            stream = make_random_stream(job.post_ops.hashed_seed, job.post_ops.first_index + offset)
        load_coefficients(formula, job, tile.channel + run * has_planes, 0, coefficients)
        i = 0
        while i + step <= tile.size:
            if formula != INFERENCE_GRADIENT:
                prefetch_source(cache_policy, job.x + offset + i)
            if formula >= TRAINING_GRADIENT:
                prefetch_gradient(cache_policy, job.dy, &job.activation_gradient, offset + i)
            if cache_policy == CACHE_PREFETCH:
                prefetch_for_write(job.result + offset + i + PREFETCH_DISTANCE)
            for j from 0 <= j < step by LANES:
                if not has_planes:
                    load_coefficients(formula, job, tile.channel + i + j, LANES, coefficients)
                value = evaluate_norm_formula(
                    formula, job, coefficients, tile.weight, &stream, offset + i + j, LANES, LANES
                )
                if cache_policy == CACHE_STREAM:
                    store_streaming(job.result + offset + i + j, value)
                else:
                    store(job.result + offset + i + j, value)
            i += step
        while i < tile.size:
            tail = tile.size - i
            if not has_planes:
                load_coefficients(formula, job, tile.channel + i, tail, coefficients)
            value = evaluate_norm_formula(
                formula, job, coefficients, tile.weight, &stream, offset + i, LANES, tail
            )
            store_partial(job.result + offset + i, value, tail)
            i += LANES


cdef inline void apply_to_column(
    NormFormula formula, const NormPass* job, const NormTile* tile, Py_ssize_t i, Py_ssize_t lane_count,
    RandomStream stream,
) noexcept nogil:
    cdef vec coefficients[<int>MEAN_RESIDUAL]
    cdef Py_ssize_t _, offset = tile.offset + i
    cdef vec value
    load_coefficients(formula, job, tile.channel + i, lane_count, coefficients)
    for _ in range(tile.run_count):
        value = evaluate_norm_formula(formula, job, coefficients, 1, &stream, offset, tile.stride, lane_count)
        store_partial(job.result + offset, value, lane_count)
        offset += tile.stride


cdef inline void apply_to_run_groups(NormFormula formula, const NormPass* job, NormTile tile) noexcept nogil:
    cdef Py_ssize_t i, remaining_count = tile.run_count, lane_count = <size_t>tile.size % LANES
    cdef Py_ssize_t group_size = ALIASED_GROUP_RUNS if is_aliasing_stride(tile.stride) else MAX_GROUP_RUNS
    cdef RandomStream stream
    while remaining_count > 0:
        tile.run_count = min(group_size, remaining_count)
        stream = make_random_stream(job.post_ops.hashed_seed, job.post_ops.first_index + tile.offset)
        for i from 0 <= i < tile.size - lane_count by LANES:
            apply_to_column(formula, job, &tile, i, LANES, stream)
            generate_random_bits(&stream)
        if lane_count:
            apply_to_column(formula, job, &tile, tile.size - lane_count, lane_count, stream)
        tile.offset += group_size * tile.stride
        remaining_count -= group_size


cdef inline void apply_tile_formula(
    NormFormula formula, CachePolicy cache_policy, const NormPass* job, NormTile tile
) noexcept nogil:
    if job.grid.spatial_size != 1:
        if cache_policy == CACHE_STREAM:
            apply_tile_loops(formula, True, CACHE_STREAM, job, tile)
        else:
            apply_tile_loops(formula, True, CACHE_PREFETCH, job, tile)
    elif cache_policy == CACHE_DEFAULT:
        apply_to_run_groups(formula, job, tile)
    elif cache_policy == CACHE_PREFETCH:
        apply_tile_loops(formula, False, CACHE_PREFETCH, job, tile)
    else:
        apply_tile_loops(formula, False, CACHE_STREAM, job, tile)


cdef void apply_aligned_tile(
    const NormPass* shared_job, CachePolicy cache_policy, const NormTile* tile
) noexcept nogil:
    """Under CACHE_STREAM, each run starts at a cache line."""
    cdef NormPass job = shared_job[0]       # a local copy, which the stores cannot alias
    cdef bint has_planes = job.grid.spatial_size != 1
    # Repeated calls specialize the loops for the activation that their condition tests.
    if job.formula == NORMALIZE:
        apply_tile_formula(NORMALIZE, cache_policy, &job, tile[0])
    elif job.formula == NORMALIZE_RELU_DROPOUT:
        apply_tile_formula(NORMALIZE_RELU_DROPOUT, cache_policy, &job, tile[0])
    elif job.formula == INFERENCE_GRADIENT:
        apply_tile_loops(INFERENCE_GRADIENT, has_planes, CACHE_PREFETCH, &job, tile[0])
    elif job.formula == WEIGHTED_GRADIENT:
        apply_tile_loops(WEIGHTED_GRADIENT, has_planes, CACHE_DEFAULT, &job, tile[0])
    elif job.activation_gradient.activation == IDENTITY:
        apply_tile_formula(TRAINING_GRADIENT, cache_policy, &job, tile[0])
    elif job.activation_gradient.activation == RELU:
        apply_tile_formula(TRAINING_GRADIENT, cache_policy, &job, tile[0])
    else:
        apply_tile_loops(TRAINING_GRADIENT, has_planes, CACHE_PREFETCH, &job, tile[0])


cdef void apply_tile(const NormPass* job, NormTile tile) noexcept nogil:
    """The formula, and then any post-ops that it does not include."""
    cdef Py_ssize_t run, offset, head, channel
    cdef bint has_planes = job.grid.spatial_size != 1
    cdef NormTile part
    if job.cache_policy != CACHE_STREAM or (tile.offset | tile.stride) % CACHE_LINE_ELEMENTS == 0:
        apply_aligned_tile(job, job.cache_policy, &tile)
    elif tile.size < 16 * CACHE_LINE_ELEMENTS:
        apply_aligned_tile(job, CACHE_PREFETCH, &tile)
    else:
        for run in range(tile.run_count):
            offset, channel = tile.offset + run * tile.stride, tile.channel + run * has_planes
            head = <size_t>-offset % CACHE_LINE_ELEMENTS
            prefetch_for_write(job.result + offset + tile.size)
            prefetch_for_write(job.result + offset + tile.stride)
            part = NormTile(offset, 1, head, head, channel, tile.weight)
            apply_aligned_tile(job, CACHE_DEFAULT, &part)
            part.offset, part.size = offset + head, tile.size - head
            part.channel += 0 if has_planes else head
            apply_aligned_tile(job, CACHE_STREAM, &part)
    if job.formula != NORMALIZE or not has_post_ops(&job.post_ops):
        return
    if tile.stride == tile.size:
        tile.run_count, tile.size = 1, tile.run_count * tile.size
    for run in range(tile.run_count):
        offset = tile.offset + run * tile.stride
        apply_post_ops(&job.post_ops, job.result + offset, job.result + offset, offset, tile.size)


cdef inline Py_ssize_t get_max_run_count(const NormPass* job, Py_ssize_t run_size) noexcept nogil:
    if job.formula == NORMALIZE and has_post_ops(&job.post_ops):
        return max(1, POST_OPS_TILE_SIZE // run_size)
    return PY_SSIZE_T_MAX


cdef inline real get_gradient_weight(const NormPass* job, Py_ssize_t row) noexcept nogil:
    return job.row_weights[row] * job.weight_scale if job.formula == WEIGHTED_GRADIENT else 1


cdef void apply_to_planes(const NormPass* job, Range rows, Range channels) noexcept nogil:
    cdef Py_ssize_t row, channel, offset, count, size = job.grid.spatial_size
    cdef Py_ssize_t max_count = get_max_run_count(job, size)
    for row in range(rows.start, rows.stop):
        channel = channels.start
        while channel < channels.stop:
            count = min(max_count, channels.stop - channel)
            offset = (row * job.grid.channels + channel) * size
            apply_tile(job, NormTile(offset, count, size, size, channel, get_gradient_weight(job, row)))
            channel += count


cdef void apply_to_small_planes(const NormPass* job, Range rows, Range channels) noexcept nogil:
    """Repeats each channel's coefficients over its plane, and treats the planes' positions as columns."""
    cdef real table[<int>MEAN_RESIDUAL][MAX_FOLDED_RUN]
    cdef NormPass view = job[0]
    cdef Py_ssize_t first, count, row, i, column, size = job.grid.spatial_size
    cdef Py_ssize_t stride = job.grid.channels * size, max_count = MAX_FOLDED_RUN // size
    cdef int index
    view.grid.spatial_size, view.cache_policy = 1, CACHE_DEFAULT
    for first from channels.start <= first < channels.stop by max_count:
        count = min(max_count, channels.stop - first)
        for index in range(<int>MEAN_RESIDUAL):
            view.coefficients[index] = table[index]
            for i in range(count if uses_coefficient(job.formula, index) else 0):
                for column in range(i * size, (i + 1) * size):
                    table[index][column] = job.coefficients[index][first + i]
        for row from rows.start <= row < rows.stop by MAX_GROUP_RUNS:
            apply_tile(&view, NormTile(
                row * stride + first * size, min(rows.stop - row, <Py_ssize_t>MAX_GROUP_RUNS), stride,
                count * size, 0, 1,
            ))


cdef void apply_to_columns(const NormPass* job, Range rows, Range channels) noexcept nogil:
    cdef Py_ssize_t count, row = rows.start, fold_rows = job.fold_rows, size = get_range_size(channels)
    cdef Py_ssize_t max_count = get_max_run_count(job, fold_rows * size), row_stride = job.grid.channels
    if job.formula == WEIGHTED_GRADIENT:
        max_count = 1
    while row < rows.stop:
        fold_rows = min(fold_rows, rows.stop - row)
        count = min(max_count, (rows.stop - row) // fold_rows)
        apply_tile(job, NormTile(
            row * row_stride + channels.start, count, fold_rows * row_stride, fold_rows * size,
            channels.start, get_gradient_weight(job, row),
        ))
        row += count * fold_rows


cdef void apply_to_block(const NormPass* job, Range rows, Range channels) noexcept nogil:
    cdef bint can_expand = job.formula != WEIGHTED_GRADIENT and get_range_size(rows) >= MIN_EXPANDED_ROWS
    if job.grid.spatial_size == 1:
        apply_to_columns(job, rows, channels)
    elif job.grid.spatial_size < MAX_EXPANDED_PLANE and can_expand:
        apply_to_small_planes(job, rows, channels)
    else:
        apply_to_planes(job, rows, channels)
    flush_streaming_stores(job.cache_policy)


cdef void fold_coefficients(NormPass* job, real* table) noexcept nogil:
    """Repeats the coefficients in `table`, if narrow rows can be processed as longer runs."""
    cdef Py_ssize_t row, channels = job.grid.channels
    cdef Py_ssize_t fold_rows = min(MAX_FOLDED_RUN // channels, job.grid.rows // 16)
    if fold_rows < 2 or job.grid.spatial_size != 1 or job.grid.channel_parts > 1:
        return
    if job.formula == WEIGHTED_GRADIENT:
        return
    job.fold_rows = choose_task_count(fold_rows, fold_rows)     # a power of two aligns the runs
    cdef int index
    for index in range(<int>MEAN_RESIDUAL):
        if uses_coefficient(job.formula, index):
            if job.coefficients[index] != table:
                memcpy(table, job.coefficients[index], channels * sizeof(real))
            row = 1
            while row < job.fold_rows:
                memcpy(table + row * channels, table, row * channels * sizeof(real))
                row *= 2
            job.coefficients[index] = table
        table += get_coefficient_stride(&job.grid)


cdef void norm_pass_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const NormPass* job = <NormPass*>shared_job
    cdef const ChannelGrid* grid = &job.grid
    index = get_reversed_task_index(grid.chunks * grid.channel_parts, grid.threads, index)
    cdef Range channels = get_task_channels(grid, index)
    cdef Range rows = partition_range(grid.rows, job.fold_rows, grid.chunks, index // grid.channel_parts)
    cdef Py_ssize_t size_bytes = job.fold_rows * get_range_size(channels) * sizeof(real)
    cdef int coefficient
    if size_bytes == 0:
        return
    if grid.threads > 1:
        for coefficient in range(<int>MEAN_RESIDUAL):
            if uses_coefficient(job.formula, coefficient):
                prefetch_all(job.coefficients[coefficient] + channels.start, size_bytes)
    apply_to_block(job, rows, channels)
