# The method for an A that is mostly zeros, such as the activations and gradients around a ReLU.
#
# A slice of B, SPARSE_KC deep and a few vectors wide, stays in L1. Each row of A iterates over the
# set bits of its nonzero mask, and adds those rows of the slice to its accumulators. The loop is
# limited by loads, so index lists are 15% slower than masks.

from math.lanes cimport zero
from runtime.enums cimport IDENTITY, RELU
from runtime.interface cimport SCRATCH_BYTES
from runtime.parallel cimport Range, ceil_div, get_next_range, get_range_size, partition_subrange, round_up
from simd.vector cimport (
    LANES, VECTOR_BYTES, as_bits, as_vec, count_trailing_zeros, likely, load, load_partial, mask_to_bits,
    multiply_add, not_equal, real, splat, splat_bits, store, store_partial, vec, vec_bits, zero_unless,
)
# requires: gemm/args.pxi gemm/microkernel.pxi gemm/output.pxi gemm/pack.pxi gemm/plan.pxi
# requires: gemm/target_table.pxi gemm/tiled.pxi

cdef enum:
    SPARSE_MAX_ROWS = 320                       # per task
    SPARSE_SUM_VECTORS = 816 * 1024 // VECTOR_BYTES - SPARSE_MAX_ROWS * SPARSE_KC // LANES
    SPARSE_GROUP_ROWS = 16
    MASK_WORD_BITS = 32

cdef struct SparseScratch:
    real b[SPARSE_KC * MAX_SLICE_VECTORS * LANES]
    real a[SPARSE_MAX_ROWS * SPARSE_KC]         # groups of SPARSE_GROUP_ROWS rows, in A's own order
    uint64_t masks[SPARSE_MAX_ROWS]
    real mask_words[2][SPARSE_MAX_ROWS]
    real sums[SPARSE_SUM_VECTORS * LANES]

assert sizeof(SparseScratch) <= SCRATCH_BYTES

# A group of rows of A times one slice of B. `tile.depth` and `tile.run_depth` are unused.
cdef struct SparseTile:
    GemmTile tile
    const uint64_t* masks
    uint64_t forced_bits                        # treated as set in every mask


cdef inline uint64_t get_low_bits(Py_ssize_t count) noexcept nogil:
    return ~(<uint64_t>0) >> (64 - count)


cdef inline TaskShape get_sparse_task_shape(const GemmArgs* args) noexcept nogil:
    cdef Py_ssize_t height = get_range_size(args.plan.rows)
    cdef Py_ssize_t rows = round_up(ceil_div(height, ceil_div(height, SPARSE_MAX_ROWS)), SPARSE_GROUP_ROWS)
    cdef Py_ssize_t slices = SPARSE_SUM_VECTORS // (rows * block_sizes.slice_vectors)
    return TaskShape(rows, slices * block_sizes.slice_vectors * LANES, 24, 4 * LANES)


cdef inline void pack_sparse_rows(Lines lines, SparseScratch* scratch) noexcept nogil:
    """Copies a block of a row-major A, and computes each row's nonzero mask."""
    cdef Py_ssize_t row, k, offset
    cdef real* target = scratch.a
    cdef uint64_t bits
    cdef vec value
    for row in range(lines.count):
        bits, offset = 0, row * lines.stride
        for k from 0 <= k < lines.length by LANES:
            value = load_line(&lines, offset + k, lines.length - k)
            store(target + k, value)
            bits |= <uint64_t>mask_to_bits(not_equal(value, zero())) << k
        scratch.masks[row] = bits
        target += SPARSE_KC


cdef inline void pack_full_sparse_rows(Lines lines, SparseScratch* scratch) noexcept nogil:
    lines.length = SPARSE_KC        # as a constant, so that the inner loop is unrolled
    pack_sparse_rows(lines, scratch)


cdef inline void pack_sparse_columns(Lines lines, SparseScratch* scratch) noexcept nogil:
    """The same for a column-major A. Only the masks are transposed: each lane collects its row's bits."""
    cdef Py_ssize_t start, row, k
    cdef real* target
    cdef real* words
    cdef vec_bits bits, bit
    cdef vec value
    cdef uint64_t low = 0, high = 0
    for start from 0 <= start < lines.count by 4:
        words = scratch.mask_words[start // MASK_WORD_BITS]
        for row from 0 <= row < lines.length by LANES:
            target = scratch.a + row // SPARSE_GROUP_ROWS * SPARSE_GROUP_ROWS * SPARSE_KC
            target += row % SPARSE_GROUP_ROWS
            bits = as_bits(load(words + row) if start % MASK_WORD_BITS else zero())
            bit = splat_bits(<uint64_t>1 << start % MASK_WORD_BITS)
            for k in range(start, start + 4):
                if likely(k < lines.count):
                    value = load_line(&lines, k * lines.stride + row, lines.length - row)
                    store(target + k * SPARSE_GROUP_ROWS, value)
                    bits |= as_bits(zero_unless(not_equal(value, zero()), as_vec(bit)))
                    bit += bit
            store(words + row, as_vec(bits))
    for row in range(lines.length):
        memcpy(&low, &scratch.mask_words[0][row], sizeof(real))
        if lines.count > MASK_WORD_BITS:
            memcpy(&high, &scratch.mask_words[1][row], sizeof(real))
        scratch.masks[row] = low | high << MASK_WORD_BITS


cdef inline void pack_sparse_lines(Lines lines, bint is_row_major, SparseScratch* scratch) noexcept nogil:
    if not is_row_major:
        pack_sparse_columns(lines, scratch)
    elif lines.length == SPARSE_KC:
        pack_full_sparse_rows(lines, scratch)
    else:
        pack_sparse_rows(lines, scratch)


cdef void pack_sparse_a(const GemmOperand* a, Range rows, Range depth, SparseScratch* scratch) noexcept nogil:
    cdef Lines lines = get_lines(a, rows, depth)
    if lines.activation_gradient.activation == IDENTITY:
        pack_sparse_lines(specialize_lines(lines, IDENTITY), a.col_stride == 1, scratch)
    elif lines.activation_gradient.activation == RELU:
        pack_sparse_lines(specialize_lines(lines, RELU), a.col_stride == 1, scratch)
    else:
        pack_sparse_lines(lines, a.col_stride == 1, scratch)


cdef bint slice_is_finite(const real* values, Py_ssize_t vector_count) noexcept nogil:
    cdef vec probes[8]
    cdef Py_ssize_t i
    cdef int j
    for j in range(8):
        probes[j] = zero()
    for i in range(vector_count // 8):
        for j in range(8):
            probes[j] = multiply_add(load(values + (8 * i + j) * LANES), zero(), probes[j])
    for i in range(vector_count - vector_count % 8, vector_count):
        probes[0] = multiply_add(load(values + i * LANES), zero(), probes[0])
    for j in range(1, 8):
        probes[0] = probes[0] + probes[j]
    return not mask_to_bits(not_equal(probes[0], zero()))


cdef inline void compute_sparse_tile(const SparseTile* sparse, int vectors) noexcept nogil:
    cdef GemmTile tile = sparse.tile            # a local copy, which stores cannot alias
    cdef vec sums[MAX_SLICE_VECTORS]
    cdef vec factor
    cdef const real* b_row
    cdef uint64_t bits
    cdef Py_ssize_t row, k, last_lanes = tile.cols - (vectors - 1) * LANES
    cdef int j
    for row in range(tile.rows):
        for j in range(vectors):
            sums[j] = zero()
        bits = sparse.masks[row] | sparse.forced_bits
        while bits:
            k = count_trailing_zeros(bits)
            bits &= bits - 1
            factor = splat(tile.a[k * tile.a_k_stride])
            b_row = tile.b + k * vectors * LANES
            for j in range(vectors):
                sums[j] = multiply_add(factor, load(b_row + j * LANES), sums[j])
        if tile.addend != NULL:
            for j in range(vectors):
                sums[j] += load_partial(tile.addend + j * LANES, LANES if j < vectors - 1 else last_lanes)
            tile.addend += tile.addend_stride
        else:
            for j in range(vectors):
                sums[j] += zero()       # turns -0 into 0, as a forced term would
        for j in range(vectors):
            store_partial(tile.c + j * LANES, sums[j], LANES if j < vectors - 1 else last_lanes)
        tile.a += tile.a_row_stride
        tile.c += tile.c_stride


cdef void run_sparse_tile(const SparseTile* sparse) noexcept nogil:
    cdef Py_ssize_t vectors = ceil_div(sparse.tile.cols, LANES)
    if vectors == 12:
        compute_sparse_tile(sparse, 12)
    elif vectors == 11:
        compute_sparse_tile(sparse, 11)
    elif vectors == 10:
        compute_sparse_tile(sparse, 10)
    elif vectors == 9:
        compute_sparse_tile(sparse, 9)
    elif vectors == 8:
        compute_sparse_tile(sparse, 8)
    elif vectors == 7:
        compute_sparse_tile(sparse, 7)
    elif vectors == 6:
        compute_sparse_tile(sparse, 6)
    elif vectors == 5:
        compute_sparse_tile(sparse, 5)
    elif vectors == 4:
        compute_sparse_tile(sparse, 4)
    elif vectors == 3:
        compute_sparse_tile(sparse, 3)
    elif vectors == 2:
        compute_sparse_tile(sparse, 2)
    else:
        compute_sparse_tile(sparse, 1)


cdef void multiply_slice(
    const GemmArgs* args, const GemmBlock* block, Range depth, Range cols, real* sums, Prefetcher* prefetchers
) noexcept nogil:
    """Adds the packed block of A times B[depth, cols] to `sums`. The last block's results go to C."""
    cdef SparseScratch* scratch = <SparseScratch*>block.scratch
    cdef Py_ssize_t stride = round_up(get_range_size(cols), LANES)
    cdef bint is_first = depth.start == block.depth.start, is_last = depth.stop == block.depth.stop
    cdef bint is_direct = block.totals == NULL and args.beta == 0 and not args.transposes_result
    cdef SparseTile sparse
    cdef GemmTile* tile = &sparse.tile
    if args.b.row_stride == stride == get_range_size(cols) and is_unpacked_readable(&args.b, args.k):
        tile.b = args.b.data + depth.start * stride + cols.start
    else:
        tile.b = scratch.b
        pack_block(&args.b, depth, cols, scratch.b, stride)
    # Zero times inf or NaN is NaN, so no term of such a slice is skipped.
    sparse.forced_bits = 0
    if not slice_is_finite(tile.b, get_range_size(depth) * stride // LANES):
        sparse.forced_bits = get_low_bits(get_range_size(depth))
    tile.a_row_stride, tile.a_k_stride = SPARSE_KC, 1
    if args.a.col_stride != 1:
        tile.a_row_stride, tile.a_k_stride = 1, SPARSE_GROUP_ROWS
    tile.cols = get_range_size(cols) if is_direct and (is_first or is_last) else stride
    tile.addend, tile.addend_stride = NULL, 0 if is_first else stride
    if is_first and is_direct and args.bias != NULL:
        tile.addend = args.bias + cols.start

    cdef Range rows = Range(0, block.rows.start)
    while rows.stop < block.rows.stop:
        rows = get_next_range(rows, SPARSE_GROUP_ROWS, block.rows)
        tile.rows = get_range_size(rows)
        tile.a = scratch.a + (rows.start - block.rows.start) * SPARSE_KC
        sparse.masks = scratch.masks + rows.start - block.rows.start
        tile.c, tile.c_stride = sums + (rows.start - block.rows.start) * stride, stride
        if not is_first:
            tile.addend = tile.c
        if is_last and is_direct:
            tile.c, tile.c_stride = args.c + rows.start * args.ldc + cols.start, args.ldc
        advance_prefetcher(&prefetchers[0])
        advance_prefetcher(&prefetchers[1])
        run_sparse_tile(&sparse)
        if is_last and is_direct:
            gemm_apply_post_ops(args, rows, cols)
    if is_last and not is_direct:
        store_block_sums(args, block, sums, stride, block.rows, cols)


cdef void gemm_block_sparse_a(const GemmArgs* args, const GemmBlock* block) noexcept nogil:
    cdef SparseScratch* scratch = <SparseScratch*>block.scratch
    cdef Py_ssize_t i, slice_count = ceil_div(get_range_size(block.cols), block_sizes.slice_vectors * LANES)
    cdef Py_ssize_t group_count = ceil_div(get_range_size(block.rows), SPARSE_GROUP_ROWS)
    cdef Range cols, next_cols = partition_subrange(block.cols, LANES, slice_count, 0)
    cdef Range depth, next_depth = get_next_range(Range(0, block.depth.start), SPARSE_KC, block.depth)
    cdef Py_ssize_t next_index, sums_offset = 0
    cdef Prefetcher prefetchers[2]
    while get_range_size(next_depth):
        depth, next_depth = next_depth, get_next_range(next_depth, SPARSE_KC, block.depth)
        pack_sparse_a(&args.a, block.rows, depth, scratch)
        prefetchers[0] = make_prefetcher(
            &args.a, args.m * args.k, block.rows, next_depth, group_count * slice_count
        )
        for i in range(slice_count):
            cols = next_cols
            next_index = i + 1 if i + 1 < slice_count else 0
            next_cols = partition_subrange(block.cols, LANES, slice_count, next_index)
            prefetchers[1] = make_prefetcher(
                &args.b, args.k * args.n, depth if next_index else next_depth, next_cols, group_count
            )
            if block.depth.stop > block.depth.start + SPARSE_KC:
                sums_offset = (cols.start - block.cols.start) * get_range_size(block.rows)
            multiply_slice(args, block, depth, cols, scratch.sums + sums_offset, prefetchers)
