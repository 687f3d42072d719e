# The microkernel: a tile of up to MR rows by NR columns, accumulated in registers.

from math.lanes cimport zero
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, VECTOR_REGISTERS, force_to_memory, likely, load, load_partial, multiply_add,
    multiply_add_bf16, prefetch_for_write, real, splat, store_partial, vec,
)

cdef enum:
    MR = 6
    NR_VECTORS = VECTOR_REGISTERS // 8
    NR = NR_VECTORS * LANES
    MIN_PREFETCH_DEPTH = 32     # from this depth on, prefetched lines of C arrive before the stores

# c = a @ b + addend, for a (rows, depth) and b (depth, cols).
cdef struct GemmTile:
    Py_ssize_t rows
    Py_ssize_t cols
    Py_ssize_t depth
    Py_ssize_t run_depth        # terms per partial sum, which bounds the rounding error
    const real* a
    Py_ssize_t a_row_stride
    Py_ssize_t a_k_stride
    const real* b               # whole vectors must be readable, even past `cols`
    Py_ssize_t b_stride
    const real* addend          # the bias (stride 0), earlier sums, or NULL
    Py_ssize_t addend_stride
    real* c
    Py_ssize_t c_stride

# Equal tiles along a row or a column of C, and the offset from each tile's pointers to the next's.
cdef struct TileSequence:
    Py_ssize_t count
    Py_ssize_t a_step
    Py_ssize_t b_step
    Py_ssize_t addend_step
    Py_ssize_t c_step


cdef inline void accumulate_tile(
    const GemmTile* tile, const real* a, const real* b, vec* sums, int rows, int vectors, bint uses_bf16
) noexcept nogil:
    """Sets sums[i * NR_VECTORS + j] to vector j of row i of a @ b."""
    cdef vec b_row[NR_VECTORS]
    cdef vec earlier_sums[MR * NR_VECTORS]
    cdef Py_ssize_t a_offsets[MR]
    cdef Py_ssize_t _, a_stride = tile.a_k_stride, b_stride = tile.b_stride
    cdef Py_ssize_t run_depth = tile.run_depth, remaining = tile.depth
    cdef int i, j, index
    cdef vec factor
    for i in range(rows):
        a_offsets[i] = (tile.rows - 1 if i == rows - 1 else i) * tile.a_row_stride
    while True:
        for i in range(rows):
            for j in range(vectors):
                sums[i * NR_VECTORS + j] = zero()
        for _ in range(run_depth):
            for j in range(vectors):
                b_row[j] = load(b + j * LANES)
            for i in range(rows):
                factor = splat(a[a_offsets[i]])
                for j in range(vectors):
                    index = i * NR_VECTORS + j
                    if uses_bf16:
                        sums[index] = multiply_add_bf16(factor, b_row[j], sums[index])
                    else:
                        sums[index] = multiply_add(factor, b_row[j], sums[index])
            a += a_stride
            b += b_stride
        # Without the barrier, the compiler keeps `earlier_sums` in registers and spills the accumulators.
        force_to_memory(earlier_sums)
        if remaining < tile.depth:
            for i in range(rows):
                for j in range(vectors):
                    sums[i * NR_VECTORS + j] += earlier_sums[i * NR_VECTORS + j]
        remaining -= run_depth
        if remaining == 0:
            return
        for i in range(rows):
            for j in range(vectors):
                earlier_sums[i * NR_VECTORS + j] = sums[i * NR_VECTORS + j]
        run_depth = min(run_depth, remaining)


cdef inline void store_tile(
    const GemmTile* tile, vec* sums, const real* addend, real* c, int rows, int vectors, Py_ssize_t last_lanes
) noexcept nogil:
    """Loads all addends before the first store, because the last two rows may be the same row."""
    cdef Py_ssize_t stride = tile.addend_stride
    cdef bint repeats_last_row = tile.rows < rows
    cdef int i, j
    if addend != NULL:
        for i in range(rows):
            for j in range(vectors):
                sums[i * NR_VECTORS + j] += load_partial(
                    addend + j * LANES, LANES if j < vectors - 1 else last_lanes
                )
            addend += 0 if i == rows - 2 and repeats_last_row else stride
    stride = tile.c_stride
    for i in range(rows):
        for j in range(vectors):
            store_partial(c + j * LANES, sums[i * NR_VECTORS + j], LANES if j < vectors - 1 else last_lanes)
        c += 0 if i == rows - 2 and repeats_last_row else stride


cdef inline void compute_tiles(
    const GemmTile* tile, const TileSequence* sequence, int rows, int vectors, bint uses_bf16
) noexcept nogil:
    """`rows` is even, which halves the number of variants: an odd tile computes its last row twice."""
    cdef vec sums[MR * NR_VECTORS]
    cdef Py_ssize_t index, last_lanes = tile.cols - (vectors - 1) * LANES
    cdef const real* addend = tile.addend
    cdef const real* row_end
    cdef real* c = tile.c
    cdef int i, j
    for index in range(sequence.count):
        # For writing, because another core's hardware prefetcher has often taken a copy of the line.
        if tile.depth >= MIN_PREFETCH_DEPTH:
            for i in range(rows):
                row_end = c + (tile.rows - 1 if i == rows - 1 else i) * tile.c_stride + tile.cols - 1
                for j in range((vectors * LANES + CACHE_LINE_ELEMENTS - 1) // CACHE_LINE_ELEMENTS):
                    prefetch_for_write(row_end - j * CACHE_LINE_ELEMENTS)
        accumulate_tile(
            tile, tile.a + index * sequence.a_step, tile.b + index * sequence.b_step, sums, rows, vectors,
            uses_bf16,
        )
        if likely(last_lanes == LANES):
            store_tile(tile, sums, addend, c, rows, vectors, LANES)
        else:
            store_tile(tile, sums, addend, c, rows, vectors, last_lanes & (LANES - 1))
        c += sequence.c_step
        if addend != NULL:
            addend += sequence.addend_step


cdef inline void dispatch_tile_columns(
    const GemmTile* tile, const TileSequence* sequence, int rows, bint uses_bf16
) noexcept nogil:
    if tile.cols > NR - LANES:
        compute_tiles(tile, sequence, rows, NR_VECTORS, uses_bf16)
    elif NR_VECTORS > 2 and tile.cols > 2 * LANES:
        compute_tiles(tile, sequence, rows, NR_VECTORS - 1, uses_bf16)
    elif NR_VECTORS > 2 and tile.cols > LANES:
        compute_tiles(tile, sequence, rows, 2, uses_bf16)
    else:
        compute_tiles(tile, sequence, rows, 1, uses_bf16)


cdef inline void dispatch_tile_rows(
    const GemmTile* tile, const TileSequence* sequence, bint uses_bf16
) noexcept nogil:
    if tile.rows > 4:
        dispatch_tile_columns(tile, sequence, MR, uses_bf16)
    elif tile.rows > 2:
        dispatch_tile_columns(tile, sequence, 4, uses_bf16)
    else:
        dispatch_tile_columns(tile, sequence, 2, uses_bf16)


cdef void run_tile_sequence(const GemmTile* tile, const TileSequence* sequence) noexcept nogil:
    dispatch_tile_rows(tile, sequence, False)


cdef void run_tile_sequence_bf16(const GemmTile* tile, const TileSequence* sequence) noexcept nogil:
    """Each element of the operands is a pair of bf16 values, and `tile.depth` counts pairs."""
    dispatch_tile_rows(tile, sequence, True)


cdef inline void run_microkernel(const GemmTile* tile) noexcept nogil:
    cdef TileSequence sequence = TileSequence(1, 0, 0, 0, 0)
    run_tile_sequence(tile, &sequence)
