# The method that computes only some elements of C: those that `output_mask` selects, or else those
# that dropout keeps. The others are 0 before the post-ops.
#
# Each element is a dot product. A segment of a row of A stays in registers, and is multiplied by the
# selected columns in a band of B, which stays in L1. The sums are stored contiguously, and are
# expanded to their columns at the end.

from math.activations cimport evaluate_relu
from math.lanes cimport reduce_sum_each, zero
from math.random cimport RandomStream, generate_random_bits, get_segment_length, make_random_stream
from runtime.enums cimport RELU
from runtime.interface cimport SCRATCH_BYTES
from runtime.parallel cimport Range, ceil_div, get_next_range, get_range_size, round_up
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, VECTOR_BYTES, bits_to_mask, count_trailing_zeros, load, load_expand,
    load_partial, mask_to_bits, multiply_add, not_less_equal, popcount, real, splat, splat_word, store,
    store_partial, vec, words, words_less, zero_unless,
)
# requires: gemm/args.pxi gemm/output.pxi gemm/pack.pxi gemm/sparse_a.pxi gemm/target_table.pxi
# requires: math/post_ops.pxi

cdef enum:
    MAX_MASKED_KC = MAX_MASKED_K_VECTORS * LANES
    MASKED_MAX_ROWS = 256                       # per task
    MASKED_MAX_COLS = (32 - 4 * (VECTOR_BYTES // 64)) * CACHE_LINE_ELEMENTS
    MASKED_MAX_BANDS = MASKED_MAX_COLS // 16
    MASKED_GROUP_ROWS = 4                       # per reduction, so that the products stay in L1
    MASKED_CHUNK_ROWS = 16                      # per expansion, so that its loads follow no recent store

cdef struct MaskedScratch:
    real b[MAX_BAND_COLS * MAX_MASKED_KC]
    real products[MASKED_GROUP_ROWS * MAX_BAND_COLS * LANES]    # per dot product, a vector to reduce
    real a[MASKED_MAX_ROWS * MAX_MASKED_KC]
    uint64_t masks[MASKED_MAX_BANDS][MASKED_MAX_ROWS]           # by band and row
    real sums[MASKED_MAX_ROWS * MASKED_MAX_COLS + LANES]

assert sizeof(MaskedScratch) <= SCRATCH_BYTES


cdef inline bint can_skip_dropped(const GemmArgs* args) noexcept nogil:
    """Returns whether dropout discards elements, and its mask is one segment of a random stream."""
    cdef Py_ssize_t size = args.m * args.n
    return args.post_ops.drop_threshold != 0 and get_segment_length(args.post_ops.first_index, size) == size


cdef inline Py_ssize_t count_masked_blocks(Py_ssize_t k) noexcept nogil:
    return 1 if k <= MAX_MASKED_KC else ceil_div(k, MASKED_K_VECTORS * LANES)


cdef void compute_output_masks(const GemmArgs* args, const GemmBlock* block) noexcept nogil:
    cdef MaskedScratch* scratch = <MaskedScratch*>block.scratch
    cdef Py_ssize_t row, col, i, count, band_cols = block_sizes.band_cols
    cdef words last_dropped = splat_word(<uint32_t>(args.post_ops.drop_threshold - 1) ^ 0x80000000U)
    cdef RandomStream stream
    cdef const real* values
    cdef uint64_t* band_mask
    cdef uint64_t bits
    for row in range(block.rows.start, block.rows.stop):
        band_mask = &scratch.masks[0][row - block.rows.start]
        stream = make_random_stream(
            args.post_ops.hashed_seed, args.post_ops.first_index + row * args.n + block.cols.start
        )
        for col from block.cols.start <= col < block.cols.stop by band_cols:
            bits, count = 0, min(band_cols, block.cols.stop - col)
            if args.output_mask != NULL:
                values = args.output_mask + row * args.mask_stride + col
                for i from 0 <= i < count by LANES:
                    bits |= <uint64_t>mask_to_bits(
                        not_less_equal(load_partial(values + i, count - i), zero())
                    ) << i
            else:
                for i from 0 <= i < count by LANES:
                    bits |= <uint64_t>mask_to_bits(
                        words_less(last_dropped, generate_random_bits(&stream))
                    ) << i
            band_mask[0] = bits & get_low_bits(count)
            band_mask += MASKED_MAX_ROWS


cdef void pack_segments(
    const GemmOperand* source, Range rows, Range depth, real* target, Py_ssize_t stride
) noexcept nogil:
    """Like `pack_block`, but pads each row with zeros up to `stride`."""
    cdef Py_ssize_t row, k
    pack_block(source, rows, depth, target, stride)
    for k from round_up(get_range_size(depth), LANES) <= k < stride by LANES:
        for row in range(get_range_size(rows)):
            store(target + row * stride + k, zero())


cdef inline Py_ssize_t compute_masked_products(
    MaskedScratch* scratch, const uint64_t* masks, Range rows, int vectors
) noexcept nogil:
    cdef vec segment[16]
    cdef vec even, odd
    cdef const real* column
    cdef real* products = scratch.products
    cdef uint64_t bits
    cdef Py_ssize_t row
    cdef int j
    for row in range(rows.start, rows.stop):
        for j in range(vectors):
            segment[j] = load(scratch.a + (row * vectors + j) * LANES)
        bits = masks[row]
        while bits:
            column = scratch.b + <Py_ssize_t>count_trailing_zeros(bits) * vectors * LANES
            bits &= bits - 1
            even, odd = segment[0] * load(column), segment[1] * load(column + LANES)
            for j in range(2, vectors, 2):
                even = multiply_add(segment[j], load(column + j * LANES), even)
                odd = multiply_add(segment[j + 1], load(column + (j + 1) * LANES), odd)
            store(products, even + odd)
            products += LANES
    return (products - &scratch.products[0]) // LANES


cdef Py_ssize_t run_masked_products(
    MaskedScratch* scratch, const uint64_t* masks, Range rows, Py_ssize_t vectors
) noexcept nogil:
    """Fills `scratch.products` for segments of an even number of vectors, and returns their count."""
    if MAX_MASKED_K_VECTORS > 14 and vectors == 16:
        return compute_masked_products(scratch, masks, rows, 16)
    if vectors == 14:
        return compute_masked_products(scratch, masks, rows, 14)
    if vectors == 12:
        return compute_masked_products(scratch, masks, rows, 12)
    if vectors == 10:
        return compute_masked_products(scratch, masks, rows, 10)
    if vectors == 8:
        return compute_masked_products(scratch, masks, rows, 8)
    if vectors == 6:
        return compute_masked_products(scratch, masks, rows, 6)
    if vectors == 4:
        return compute_masked_products(scratch, masks, rows, 4)
    return compute_masked_products(scratch, masks, rows, 2)


cdef inline void reduce_products(
    const real* products, Py_ssize_t count, real* sums, bint is_first
) noexcept nogil:
    cdef vec square[LANES]
    cdef Py_ssize_t i
    cdef int j
    for i from 0 <= i < count by LANES:
        for j in range(LANES):
            square[j] = load(products + (i + j) * LANES)
        store(sums + i, reduce_sum_each(square) + (zero() if is_first else load(sums + i)))


cdef inline void expand_sums(
    const GemmArgs* args, const real* sums, const uint64_t* masks, Range rows, Range cols, bint applies_relu
) noexcept nogil:
    """Writes the selected elements, plus the bias, to their columns of C, and 0 to the others."""
    cdef Py_ssize_t row, col, width = get_range_size(cols)
    cdef size_t offset = 0
    cdef const real* bias = args.bias
    cdef vec value, scale = splat(args.post_ops.scale)
    cdef real* c
    cdef uint64_t row_bits
    cdef unsigned bits
    for row in range(get_range_size(rows)):
        if row % MASKED_GROUP_ROWS == 0:        # each group's sums start on a vector boundary
            offset += -offset % LANES
        c, row_bits = args.c + (rows.start + row) * args.ldc + cols.start, masks[row]
        for col from 0 <= col < width by LANES:
            bits = row_bits >> col & get_low_bits(LANES)
            value = load_expand(sums + offset, bits)
            if bias != NULL:
                value += zero_unless(bits_to_mask(bits), load_partial(bias + cols.start + col, width - col))
            if applies_relu:
                value = evaluate_relu(value, zero()).value * scale
            store_partial(c + col, value, width - col)
            offset += popcount(bits)


cdef void write_masked_result(
    const GemmArgs* args, const real* sums, const uint64_t* masks, Range rows, Range cols
) noexcept nogil:
    cdef const PostOps* post_ops = &args.post_ops
    cdef bint is_plain_relu = post_ops.activation == RELU and post_ops.residual == post_ops.derivative == NULL
    if is_plain_relu and args.output_mask == NULL:
        expand_sums(args, sums, masks, rows, cols, True)        # the dropped elements are 0 already
    else:
        expand_sums(args, sums, masks, rows, cols, False)
        gemm_apply_post_ops(args, rows, cols)


cdef real* multiply_band(
    const GemmArgs* args, const GemmBlock* block, Range depth, Range cols, const uint64_t* masks, real* sums,
    Prefetcher* prefetcher,
) noexcept nogil:
    """Adds the packed segments' dot products to `sums`, and returns the end of this band's sums."""
    cdef MaskedScratch* scratch = <MaskedScratch*>block.scratch
    cdef Py_ssize_t count, vectors = round_up(get_range_size(depth), 2 * LANES) // LANES
    cdef Range group, chunk = Range(0, 0), all_rows = Range(0, get_range_size(block.rows))
    cdef real* chunk_sums
    while chunk.stop < all_rows.stop:
        chunk = get_next_range(chunk, MASKED_CHUNK_ROWS, all_rows)
        group, chunk_sums = Range(0, chunk.start), sums
        while group.stop < chunk.stop:
            group = get_next_range(group, MASKED_GROUP_ROWS, chunk)
            advance_prefetcher(prefetcher)
            count = run_masked_products(scratch, masks, group, vectors)
            reduce_products(scratch.products, count, sums, depth.start == 0)
            sums += round_up(count, LANES)
        if depth.stop == args.k:
            write_masked_result(
                args, chunk_sums, masks + chunk.start,
                Range(block.rows.start + chunk.start, block.rows.start + chunk.stop), cols,
            )
    return sums


cdef void gemm_block_masked(const GemmArgs* args, const GemmBlock* block) noexcept nogil:
    cdef MaskedScratch* scratch = <MaskedScratch*>block.scratch
    cdef GemmOperand columns = transpose_operand(args.b)
    cdef Py_ssize_t band, stride, band_cols = block_sizes.band_cols
    cdef Py_ssize_t kc = round_up(ceil_div(args.k, count_masked_blocks(args.k)), 2 * LANES)
    cdef Range cols, depth = Range(0, 0)
    cdef Prefetcher prefetcher
    cdef real* sums
    compute_output_masks(args, block)
    while depth.stop < args.k:
        depth = get_next_range(depth, kc, block.depth)
        stride = round_up(get_range_size(depth), 2 * LANES)
        pack_segments(&args.a, block.rows, depth, scratch.a, stride)
        sums, cols = scratch.sums, Range(0, block.cols.start)
        for band in range(ceil_div(get_range_size(block.cols), band_cols)):
            cols = get_next_range(cols, band_cols, block.cols)
            pack_segments(&columns, cols, depth, scratch.b, stride)
            prefetcher = make_prefetcher(
                &columns, args.k * args.n, get_next_range(cols, band_cols, block.cols), depth,
                ceil_div(get_range_size(block.rows), MASKED_GROUP_ROWS),
            )
            sums = multiply_band(args, block, depth, cols, scratch.masks[band], sums, &prefetcher)
