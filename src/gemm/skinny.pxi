# The methods for few rows or few columns. Each element of the large operand is used so rarely that
# packing would cost more than the arithmetic, so that operand is read once, in memory order.

from math.lanes cimport reduce_sum_each, zero
from runtime.interface cimport SCRATCH_BYTES
from runtime.parallel cimport Range, get_next_range, get_range_size, round_up
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, VECTOR_REGISTERS, load_partial, multiply_add, prefetch, real, store, vec,
)
# requires: gemm/args.pxi gemm/microkernel.pxi gemm/output.pxi gemm/pack.pxi gemm/plan.pxi
# requires: gemm/target_table.pxi

cdef enum:
    SKINNY_SIZE = 16
    SKINNY_TASK_LENGTH = 64 * CACHE_LINE_ELEMENTS
    SMALL_M = MC
    SMALL_M_KC = 256
    DOT_ROWS = VECTOR_REGISTERS // 8
    DOT_COLS = 4
    DOT_KC = 64 * LANES
    DOT_STRIDE = DOT_KC + LANES

cdef struct SkinnyScratch:
    real a[SMALL_M * (DOT_STRIDE + PACKED_A_STRIDE)]     # enough for either method
    real b[SKINNY_SIZE * DOT_STRIDE]
    real sums[SMALL_M * SKINNY_TASK_LENGTH]

assert sizeof(SkinnyScratch) <= SCRATCH_BYTES and SMALL_M_KC * NR <= SKINNY_SIZE * DOT_STRIDE


cdef inline Py_ssize_t get_small_m_kc(const GemmArgs* args) noexcept nogil:
    return LONG_KC if args.k > LONG_K else SMALL_M_KC


cdef void gemm_block_small_m(const GemmArgs* args, const GemmBlock* block) noexcept nogil:
    """For at most SMALL_M rows and a row-major B."""
    cdef SkinnyScratch* scratch = <SkinnyScratch*>block.scratch
    cdef const GemmOperand* b = &args.b
    cdef Py_ssize_t row, col, height = get_range_size(block.rows), width = get_range_size(block.cols)
    cdef Range depth = Range(0, block.depth.start)
    cdef PackedA a
    cdef GemmTile tile
    tile.c_stride = tile.addend_stride = round_up(width, LANES)
    while depth.stop < block.depth.stop:
        depth = get_next_range(depth, get_small_m_kc(args), block.depth)
        a = pack_a(&args.a, block.rows, depth, scratch.a)
        tile.depth = get_range_size(depth)
        tile.run_depth = choose_kr(tile.depth)
        tile.a_row_stride, tile.a_k_stride = a.row_stride, a.k_stride
        for col from 0 <= col < width by NR:
            tile.cols = min(<Py_ssize_t>NR, width - col)
            tile.b = b.data + depth.start * b.row_stride + block.cols.start + col
            tile.b_stride = b.row_stride
            # A partial vector is loaded whole, which would read past the end of B in its last rows.
            if tile.cols % LANES and (args.k - depth.stop) * b.row_stride < LANES:
                pack_block(
                    b, depth, Range(block.cols.start + col, block.cols.stop), scratch.b, NR
                )
                tile.b, tile.b_stride = scratch.b, NR
            tile.cols = round_up(tile.cols, LANES)
            for row from 0 <= row < height by MR:
                tile.rows = min(<Py_ssize_t>MR, height - row)
                tile.a = a.data + row // MR * a.tile_stride
                tile.c = scratch.sums + row * tile.c_stride + col
                tile.addend = NULL if depth.start == block.depth.start else tile.c
                run_microkernel(&tile)
    store_block_sums(args, block, scratch.sums, tile.c_stride, block.rows, block.cols)


# Rows of A and columns of B, all contiguous along k.
cdef struct DotTile:
    Py_ssize_t depth
    const real* a
    Py_ssize_t a_stride
    const real* b
    Py_ssize_t b_stride
    real* sums
    Py_ssize_t sums_stride
    bint is_first


cdef inline void accumulate_dot_terms(
    const DotTile* tile, vec* sums, Py_ssize_t k, Py_ssize_t n, int rows, int cols
) noexcept nogil:
    cdef vec b[DOT_COLS]
    cdef vec a
    cdef int i, j
    for j in range(cols):
        b[j] = load_partial(tile.b + j * tile.b_stride + k, n)
        if rows == 1:       # memory-bound, and the hardware prefetcher restarts on each column
            prefetch(tile.b + (j + cols) * tile.b_stride + k)
    for i in range(rows):
        a = load_partial(tile.a + i * tile.a_stride + k, n)
        for j in range(cols):
            sums[i * cols + j] = multiply_add(a, b[j], sums[i * cols + j])


cdef inline void compute_dot_tile(const DotTile* tile, int rows, int cols) noexcept nogil:
    cdef vec sums[16]
    cdef real dots[16]
    cdef real* target
    cdef Py_ssize_t k, vectorized_length = tile.depth - tile.depth % LANES
    cdef int i, j
    for i in range(16):
        sums[i] = zero()
    for k from 0 <= k < vectorized_length by LANES:
        accumulate_dot_terms(tile, sums, k, LANES, rows, cols)
    if vectorized_length < tile.depth:
        accumulate_dot_terms(tile, sums, vectorized_length, tile.depth % LANES, rows, cols)
    for i in range((rows * cols + LANES - 1) // LANES):
        store(dots + i * LANES, reduce_sum_each(sums + i * LANES))
    for i in range(rows):
        target = tile.sums + i * tile.sums_stride
        if not tile.is_first:
            for j in range(cols):
                dots[i * cols + j] += target[j]
        memcpy(target, dots + i * cols, cols * sizeof(real))


cdef inline void dispatch_dot_columns(const DotTile* tile, int rows, Py_ssize_t cols) noexcept nogil:
    if cols == 4:
        compute_dot_tile(tile, rows, 4)
    elif cols == 3:
        compute_dot_tile(tile, rows, 3)
    elif cols == 2:
        compute_dot_tile(tile, rows, 2)
    else:
        compute_dot_tile(tile, rows, 1)


cdef void run_dot_tiles(DotTile tile, Py_ssize_t rows, Py_ssize_t cols) noexcept nogil:
    cdef Py_ssize_t row_count
    while rows:
        if rows >= DOT_ROWS:
            row_count = DOT_ROWS
            dispatch_dot_columns(&tile, DOT_ROWS, cols)
        elif DOT_ROWS > 2 and rows >= 2:
            row_count = 2
            dispatch_dot_columns(&tile, 2, cols)
        else:
            row_count = 1
            dispatch_dot_columns(&tile, 1, cols)
        rows -= row_count
        tile.a += row_count * tile.a_stride
        tile.sums += row_count * tile.sums_stride


cdef inline GemmOperand get_contiguous_rows(
    const GemmOperand* source, Range rows, Range depth, real* packed, bint must_pack
) noexcept nogil:
    if must_pack or source.col_stride != 1 or has_activation_gradient(source):
        pack_block(source, rows, depth, packed, DOT_STRIDE)
        return make_operand(packed, DOT_STRIDE, 1)
    return make_operand(source.data + rows.start * source.row_stride + depth.start, source.row_stride, 1)


cdef void gemm_block_dot(const GemmArgs* args, const GemmBlock* block) noexcept nogil:
    """For few columns, or for few rows and a column-major B."""
    cdef SkinnyScratch* scratch = <SkinnyScratch*>block.scratch
    cdef GemmOperand a, b, columns = transpose_operand(args.b)
    cdef Py_ssize_t col, height = get_range_size(block.rows), width = get_range_size(block.cols)
    cdef Range rows, depth = Range(0, block.depth.start)
    cdef real* sums
    cdef DotTile tile
    tile.sums_stride = round_up(width, LANES)
    while depth.stop < block.depth.stop:
        tile.is_first = depth.stop == block.depth.start
        depth = get_next_range(depth, DOT_KC, block.depth)
        tile.depth = get_range_size(depth)
        # An operand that is read many times is copied, to align it.
        b = get_contiguous_rows(&columns, block.cols, depth, scratch.b, height > 4 * SKINNY_SIZE)
        tile.b_stride = b.row_stride
        rows = Range(0, block.rows.start)
        while rows.stop < block.rows.stop:
            rows = get_next_range(rows, SKINNY_SIZE if width <= SKINNY_SIZE else SMALL_M, block.rows)
            a = get_contiguous_rows(&args.a, rows, depth, scratch.a, width > SKINNY_SIZE)
            tile.a, tile.a_stride = a.data, a.row_stride
            sums = scratch.sums + (rows.start - block.rows.start) * tile.sums_stride
            for col from 0 <= col < width by DOT_COLS:
                tile.b = b.data + col * b.row_stride
                tile.sums = sums + col
                run_dot_tiles(tile, get_range_size(rows), min(<Py_ssize_t>DOT_COLS, width - col))
    store_block_sums(args, block, scratch.sums, tile.sums_stride, block.rows, block.cols)
