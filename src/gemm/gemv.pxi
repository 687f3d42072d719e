# The method for up to four rows, which is limited by memory bandwidth. The microkernel would read B
# by columns, which defeats the hardware prefetcher. This reads it by rows, and keeps the sums in L1.

from math.lanes cimport zero
from runtime.parallel cimport Range, get_next_range, get_range_size, round_up
from simd.vector cimport LANES, load, load_partial, multiply_add, prefetch, real, splat, store, vec
# requires: gemm/args.pxi gemm/microkernel.pxi gemm/output.pxi gemm/pack.pxi gemm/skinny.pxi

cdef enum:
    GEMV_MAX_ROWS = 4
    GEMV_UNROLL = 4             # rows of B that are read concurrently


cdef inline void accumulate_gemv_vector(
    const GemmTile* tile, const vec* factors, Py_ssize_t col, Py_ssize_t n, int rows, int depth
) noexcept nogil:
    cdef vec terms[GEMV_UNROLL]
    cdef vec total
    cdef real* sums
    cdef int i, k
    for k in range(depth):
        terms[k] = load_partial(tile.b + k * tile.b_stride + col, n)
        prefetch(tile.b + (k + depth) * tile.b_stride + col)
    for i in range(rows):
        total = factors[i * depth] * terms[0]
        for k in range(1, depth):
            total = multiply_add(factors[i * depth + k], terms[k], total)
        sums = tile.c + i * tile.c_stride + col
        store(sums, load(sums) + total)


cdef inline void accumulate_gemv_terms(GemmTile* tile, int rows, int depth) noexcept nogil:
    cdef vec factors[GEMV_MAX_ROWS * GEMV_UNROLL]
    cdef Py_ssize_t col, vectorized_length = tile.cols - tile.cols % LANES
    cdef int i, k
    while tile.depth >= depth:
        for i in range(rows):
            for k in range(depth):
                factors[i * depth + k] = splat(tile.a[i * tile.a_row_stride + k * tile.a_k_stride])
        for col from 0 <= col < vectorized_length by LANES:
            accumulate_gemv_vector(tile, factors, col, LANES, rows, depth)
        if vectorized_length < tile.cols:
            accumulate_gemv_vector(tile, factors, vectorized_length, tile.cols % LANES, rows, depth)
        tile.a += depth * tile.a_k_stride
        tile.b += depth * tile.b_stride
        tile.depth -= depth


cdef inline void compute_gemv_tile(GemmTile tile, int rows) noexcept nogil:
    accumulate_gemv_terms(&tile, rows, GEMV_UNROLL)
    accumulate_gemv_terms(&tile, rows, 1)


cdef void run_gemv_tile(const GemmTile* tile) noexcept nogil:
    if tile.rows == 1:
        compute_gemv_tile(tile[0], 1)
    elif tile.rows == 2:
        compute_gemv_tile(tile[0], 2)
    elif tile.rows == 3:
        compute_gemv_tile(tile[0], 3)
    else:
        compute_gemv_tile(tile[0], 4)


cdef void gemm_block_gemv(const GemmArgs* args, const GemmBlock* block) noexcept nogil:
    cdef SkinnyScratch* scratch = <SkinnyScratch*>block.scratch
    cdef Range depth = Range(0, block.depth.start)
    cdef PackedA a
    cdef GemmTile tile
    tile.rows, tile.cols = get_range_size(block.rows), get_range_size(block.cols)
    tile.b_stride, tile.c_stride = args.b.row_stride, round_up(tile.cols, LANES)
    cdef Py_ssize_t i, size = tile.rows * tile.c_stride
    tile.c = scratch.sums + size       # the partial sums of one block along k
    memset(scratch.sums, 0, 2 * size * sizeof(real))
    while depth.stop < block.depth.stop:
        depth = get_next_range(depth, get_small_m_kc(args), block.depth)
        a = pack_a(&args.a, block.rows, depth, scratch.a)
        tile.depth = get_range_size(depth)
        tile.a, tile.a_row_stride, tile.a_k_stride = a.data, a.row_stride, a.k_stride
        tile.b = args.b.data + depth.start * tile.b_stride + block.cols.start
        run_gemv_tile(&tile)
        for i from 0 <= i < size by LANES:
            store(scratch.sums + i, load(scratch.sums + i) + load(tile.c + i))
            store(tile.c + i, zero())
    store_block_sums(args, block, scratch.sums, tile.c_stride, block.rows, block.cols)
