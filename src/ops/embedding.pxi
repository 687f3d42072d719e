# Embedding lookup. Backward groups the positions by index, and sums each group in position order.
#
# For narrow rows the grouping would dominate. They are added straight to the gradient if no index is
# frequent, or, for a small table, to one float64 copy of the gradient per chunk of positions.

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from math.cache_policy cimport (
    CACHE_PREFETCH, CACHE_STREAM, CachePolicy, choose_cache_policy, flush_streaming_stores, store_result,
)
from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.lanes cimport zero
from math.reduction cimport choose_task_count
from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_range_size, partition_range, round_up, run_parallel,
)
from simd.vector cimport (
    IS_FLOAT32, LANES, load_partial, load_wide, narrow, prefetch, real, store, store_partial, store_wide, vec,
    wide, wide_add, wide_zero, widen,
)
# requires: ops/elementwise.pxi

cdef enum:
    EMBEDDING_RUN_LENGTH = 64       # rows that are summed without compensation
    EMBEDDING_PREFETCH_ROWS = 8
    MAX_CACHED_TABLE_SIZE = 65536   # elements of a table that needs no prefetching
    MAX_SCATTERED_SIZE = 8192       # float64 elements of one chunk's table
    MAX_SCATTERED_WIDTH = 8 * LANES
    MAX_SCATTER_CHUNKS = 32         # whose tables fit in SHARED_BYTES
    EMBEDDING_VECTORS = 4           # per pass over a group

cdef struct EmbeddingArgs:
    Py_ssize_t index_count
    Py_ssize_t table_rows
    Py_ssize_t width
    const int64_t* indices

# Group g has the index row_indices[g], at positions[starts[g]:starts[g + 1]].
cdef struct IndexGroups:
    Py_ssize_t count
    int64_t* row_indices
    int64_t* starts
    int64_t* positions

cdef struct EmbeddingJob:
    EmbeddingArgs args
    const real* source
    real* target
    Py_ssize_t task_count
    IndexGroups groups
    bint is_dense
    double* chunk_tables


cdef Py_ssize_t find_invalid_index(const EmbeddingArgs* args) noexcept nogil:
    """The position of the first index outside [0, table_rows), or -1."""
    cdef Py_ssize_t position
    cdef int64_t signs = 0
    for position in range(args.index_count):
        signs |= args.indices[position] | <int64_t>(<uint64_t>args.table_rows - 1 - args.indices[position])
    for position in range(args.index_count if signs < 0 else 0):
        if not 0 <= args.indices[position] < args.table_rows:
            return position
    return -1


cdef inline int choose_embedding_threads(Workspace* workspace, const EmbeddingArgs* args) noexcept nogil:
    return choose_thread_count(workspace, args.index_count * (8 + 5.0 * args.width / LANES))


cdef void embedding_forward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef EmbeddingJob job = (<EmbeddingJob*>shared_job)[0]
    cdef Py_ssize_t width = job.args.width, position, ahead, i
    cdef Range positions = partition_range(job.args.index_count, 1, job.task_count, index)
    cdef CachePolicy cache_policy = choose_cache_policy(job.target, job.args.index_count * width, NULL)
    cdef const real* row
    cdef const real* upcoming
    if cache_policy == CACHE_STREAM and width % LANES:
        cache_policy = CACHE_PREFETCH
    if width <= 2 * LANES and job.args.table_rows * width <= MAX_CACHED_TABLE_SIZE:
        # Whole vectors, where the following rows overwrite the excess.
        while (positions.stop - positions.start) * width >= 2 * LANES:
            row = job.source + job.args.indices[positions.start] * width
            store(job.target + positions.start * width, load_partial(row, width))
            if width > LANES:
                store(job.target + positions.start * width + LANES, load_partial(row + LANES, width - LANES))
            positions.start += 1
    for position in range(positions.start, positions.stop):
        row = job.source + job.args.indices[position] * width
        ahead = min(position + EMBEDDING_PREFETCH_ROWS, positions.stop - 1)
        upcoming = job.source + job.args.indices[ahead] * width
        for i from 0 <= i < width by LANES:
            prefetch(upcoming + i)
            store_result(
                cache_policy, job.target + position * width + i, load_partial(row + i, width - i), width - i
            )
    flush_streaming_stores(cache_policy)


cdef Py_ssize_t run_embedding_forward(
    Workspace* workspace, const EmbeddingArgs* args, const real* table, real* y
) noexcept nogil:
    """y[i] = table[indices[i]]. Returns -1, or the position of an invalid index, with y unchanged."""
    cdef Py_ssize_t invalid_position = find_invalid_index(args)
    if invalid_position >= 0:
        return invalid_position
    cdef int threads = choose_embedding_threads(workspace, args)
    cdef EmbeddingJob job
    job.args, job.source, job.target = args[0], table, y
    job.task_count = count_tasks(args.index_count * args.width, threads)
    run_parallel(workspace, TaskSet(embedding_forward_task, &job, job.task_count), threads)
    return -1


cdef inline int get_index_hash_bits(Py_ssize_t index_count, Py_ssize_t table_rows) noexcept nogil:
    cdef int bits = 1
    while <Py_ssize_t>1 << bits < min(4 * index_count, table_rows):
        bits += 1
    return bits


cdef inline size_t get_embedding_shared_bytes(Py_ssize_t index_count, Py_ssize_t table_rows) noexcept nogil:
    """For backward. Forward needs none."""
    cdef size_t bucket_count = <size_t>1 << get_index_hash_bits(index_count, table_rows)
    return sizeof(int64_t) * (bucket_count + 2 * index_count + 2 * min(index_count, table_rows) + 2)


cdef IndexGroups group_indices(const EmbeddingArgs* args, int64_t* memory) noexcept nogil:
    """A counting sort on a hash table's group numbers. Groups are in order of first occurrence."""
    cdef int bits = get_index_hash_bits(args.index_count, args.table_rows)
    cdef Py_ssize_t bucket_count = <Py_ssize_t>1 << bits, index_count = args.index_count
    cdef Py_ssize_t position, bucket, group, group_count = 0
    cdef int64_t* buckets = memory
    cdef int64_t* position_groups = buckets + bucket_count
    cdef int64_t* positions = position_groups + index_count
    cdef int64_t* row_indices = positions + index_count
    cdef int64_t* starts = row_indices + min(index_count, args.table_rows)
    cdef bint is_direct = args.table_rows <= bucket_count
    cdef int64_t index
    memset(buckets, -1, bucket_count * sizeof(int64_t))
    starts[0] = starts[1] = 0
    for position in range(index_count):
        index = args.indices[position]
        bucket = index if is_direct else <uint64_t>index * 0x9E3779B97F4A7C15ULL >> (64 - bits)
        while not is_direct and buckets[bucket] >= 0 and row_indices[buckets[bucket]] != index:
            bucket = (bucket + 1) & (bucket_count - 1)
        group = buckets[bucket]
        if group < 0:
            group = buckets[bucket] = group_count
            row_indices[group], starts[group + 2] = index, 0
            group_count += 1
        position_groups[position] = group
        starts[group + 2] += 1
    # starts[group + 1] becomes the group's write cursor, and ends as the next group's start.
    for group in range(group_count):
        starts[group + 2] += starts[group + 1]
    for position in range(index_count):
        group = position_groups[position] + 1
        positions[starts[group]] = position
        starts[group] += 1
    return IndexGroups(group_count, row_indices, starts, positions)


cdef inline void sum_gradient_rows(
    const real* dy, Py_ssize_t width, const int64_t* positions, Py_ssize_t position_count, int vector_count,
    Py_ssize_t last_size, real* result,
) noexcept nogil:
    """Sums `vector_count` vectors of the rows at `positions`. The last has `last_size` elements."""
    cdef CompensatedSum totals[EMBEDDING_VECTORS]
    cdef vec sums[EMBEDDING_VECTORS]
    cdef Py_ssize_t start, i, j
    for j in range(vector_count):
        totals[j], sums[j] = make_compensated_sum(), zero()
    for start from 0 <= start < position_count by EMBEDDING_RUN_LENGTH:
        for j in range(vector_count):
            sums[j] = zero()
        for i in range(start, min(start + EMBEDDING_RUN_LENGTH, position_count)):
            for j in range(vector_count):
                sums[j] = sums[j] + load_partial(
                    dy + positions[i] * width + j * LANES, last_size if j == vector_count - 1 else LANES
                )
        if position_count > EMBEDDING_RUN_LENGTH:
            for j in range(vector_count):
                add_partial_sum(&totals[j], widen(sums[j]))
                sums[j] = narrow(get_compensated_sum(&totals[j]))
    for j in range(vector_count):
        store_partial(result + j * LANES, sums[j], last_size if j == vector_count - 1 else LANES)


cdef void embedding_backward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    """Owns the groups that start in its range of the sorted positions."""
    cdef EmbeddingJob job = (<EmbeddingJob*>shared_job)[0]
    cdef Range span = partition_range(job.args.index_count, 1, job.task_count, index)
    cdef Py_ssize_t width = job.args.width, wide_count = width - width % (EMBEDDING_VECTORS * LANES)
    cdef Py_ssize_t group = 0, high = job.groups.count, middle, i, size
    cdef const int64_t* starts = job.groups.starts
    cdef const int64_t* positions
    cdef real* row
    while group < high:
        middle = (group + high) // 2
        if starts[middle] < span.start:
            group = middle + 1
        else:
            high = middle
    while starts[group] < span.stop:
        positions, size = job.groups.positions + starts[group], starts[group + 1] - starts[group]
        row = job.target + (job.groups.row_indices[group] if job.is_dense else group) * width
        for i from 0 <= i < wide_count by EMBEDDING_VECTORS * LANES:
            sum_gradient_rows(job.source + i, width, positions, size, EMBEDDING_VECTORS, LANES, row + i)
        for i from wide_count <= i < width by LANES:
            sum_gradient_rows(job.source + i, width, positions, size, 1, width - i, row + i)
        group += 1


cdef void clear_table_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const EmbeddingJob* job = <EmbeddingJob*>shared_job
    cdef Range span = partition_range(job.args.table_rows * job.args.width, 16, job.task_count, index)
    memset(<real*>job.target + span.start, 0, get_range_size(span) * sizeof(real))


cdef void scatter_gradient_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef EmbeddingJob job = (<EmbeddingJob*>shared_job)[0]
    cdef Range positions = partition_range(job.args.index_count, 1, job.task_count, index)
    cdef Py_ssize_t position, i, width = job.args.width, stride = round_up(width, LANES)
    cdef double* table = job.chunk_tables + index * job.args.table_rows * stride
    cdef double* row
    cdef wide terms
    memset(table, 0, job.args.table_rows * stride * sizeof(double))
    for position in range(positions.start, positions.stop):
        row = table + job.args.indices[position] * stride
        for i from 0 <= i < width by LANES:
            terms = widen(load_partial(job.source + position * width + i, width - i))
            store_wide(row + i, wide_add(load_wide(row + i), terms))


cdef void scatter_embedding_gradient(Workspace* workspace, EmbeddingJob* job) noexcept nogil:
    cdef Py_ssize_t row, i, chunk, table_rows = job.args.table_rows, width = job.args.width
    cdef Py_ssize_t stride = round_up(width, LANES)
    cdef wide total
    job.chunk_tables = <double*>workspace.shared
    job.task_count = choose_task_count(job.args.index_count // max(8 * table_rows, 512), MAX_SCATTER_CHUNKS)
    run_parallel(
        workspace, TaskSet(scatter_gradient_task, job, job.task_count),
        choose_embedding_threads(workspace, &job.args),
    )
    for row in range(table_rows):
        for i from 0 <= i < width by LANES:
            total = wide_zero()
            for chunk in range(job.task_count):
                total = wide_add(total, load_wide(job.chunk_tables + (chunk * table_rows + row) * stride + i))
            store_partial(job.target + row * width + i, narrow(total), width - i)


cdef inline bint can_scatter_gradient(const EmbeddingArgs* args) noexcept nogil:
    """Wide rows amortize the sort. Long sums of float64 terms need its compensation."""
    return (
        (IS_FLOAT32 or args.index_count <= MAX_SCATTER_CHUNKS * 4096)
        and args.width <= MAX_SCATTERED_WIDTH and args.index_count >= 4 * args.table_rows
        and args.table_rows * round_up(args.width, LANES) <= MAX_SCATTERED_SIZE
    )


cdef bint are_all_groups_short(const EmbeddingArgs* args, unsigned char* counts) noexcept nogil:
    """Whether no index occurs more than EMBEDDING_RUN_LENGTH times. Hash collisions may give False."""
    cdef Py_ssize_t position, bucket, bucket_count = 1
    bucket_count <<= get_index_hash_bits(args.index_count, args.table_rows)
    memset(counts, 0, bucket_count)
    for position in range(args.index_count):
        bucket = args.indices[position] & (bucket_count - 1)
        if counts[bucket] == EMBEDDING_RUN_LENGTH:
            return False
        counts[bucket] += 1
    return True


cdef void add_rows_to_gradient(EmbeddingArgs args, const real* dy, real* gradient) noexcept nogil:
    cdef Py_ssize_t position, i, width = args.width
    cdef real* row
    cdef vec terms
    for position in range(args.index_count):
        row = gradient + args.indices[position] * width
        for i from 0 <= i < width by LANES:
            terms = load_partial(dy + position * width + i, width - i)
            store_partial(row + i, load_partial(row + i, width - i) + terms, width - i)


cdef void clear_gradient_table(Workspace* workspace, EmbeddingJob* job) noexcept nogil:
    cdef int threads = choose_thread_count(workspace, 2.0 * job.args.table_rows * job.args.width / LANES)
    job.task_count = threads
    run_parallel(workspace, TaskSet(clear_table_task, job, threads), threads)


cdef Py_ssize_t run_embedding_backward(
    Workspace* workspace, const EmbeddingArgs* args, const real* dy, real* gradient, int64_t* row_indices
) noexcept nogil:
    """The indices must all be valid. Returns the number of rows of `gradient`.

    If `row_indices` is NULL, `gradient` has the table's shape. Otherwise both receive one row per
    distinct index, in order of first occurrence.
    """
    cdef EmbeddingJob job
    job.args, job.source, job.target, job.is_dense = args[0], dy, gradient, row_indices == NULL
    if job.is_dense and can_scatter_gradient(args):
        scatter_embedding_gradient(workspace, &job)
        return args.table_rows
    if job.is_dense and args.width <= 2 * LANES:
        if are_all_groups_short(args, <unsigned char*>workspace.shared):
            clear_gradient_table(workspace, &job)
            add_rows_to_gradient(args[0], dy, gradient)
            return args.table_rows
    job.groups = group_indices(args, <int64_t*>workspace.shared)
    if not job.is_dense:
        memcpy(row_indices, job.groups.row_indices, job.groups.count * sizeof(int64_t))
    elif job.groups.count < args.table_rows:
        clear_gradient_table(workspace, &job)
    cdef int threads = choose_embedding_threads(workspace, args)
    job.task_count = count_tasks(args.index_count * args.width, threads)
    run_parallel(workspace, TaskSet(embedding_backward_task, &job, job.task_count), threads)
    return args.table_rows if job.is_dense else job.groups.count
