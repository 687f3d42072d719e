# The dense method.
#
# A task packs a block of B into its L2 and multiplies rows of A by it. Tasks share no buffer, so a
# product has no internal barrier. A BLAS has no post-ops, and would bring a second thread pool.

from runtime.interface cimport SCRATCH_BYTES
from runtime.parallel cimport Range, ceil_div, get_next_range, get_range_size, round_up
from simd.vector cimport LANES, VECTOR_BYTES, real
# requires: gemm/args.pxi gemm/bf16.pxi gemm/microkernel.pxi gemm/output.pxi gemm/pack.pxi gemm/plan.pxi
# requires: gemm/target_table.pxi

cdef enum:
    SMALL_K = KR // 2                   # at most this deep, storing C is much of a product's time
    NARROW_BLOCK_COLS = 8 * LANES
    TALL_ROWS = 512
    MIN_THREAD_ROWS = 80                # for which a thread packs all of B

cdef struct TiledScratch:
    real a[MC * PACKED_A_STRIDE]
    real staging[MR * MAX_NC]           # one row of tiles, before it is added to the float64 accumulators
    real panels[KC * MAX_NC]

assert sizeof(TiledScratch) <= SCRATCH_BYTES


cdef inline Py_ssize_t count_packed_terms(const GemmArgs* args, Py_ssize_t depth) noexcept nogil:
    return count_pairs(depth) if is_bf16(args) else depth


cdef inline Py_ssize_t get_max_tiled_depth(const GemmArgs* args) noexcept nogil:
    """Half as deep, if all columns of B then fit one block, so that a tall A is read only once."""
    cdef Py_ssize_t nc = default_block_sizes.nc
    cdef bint is_halved = args.a.col_stride == 1 and args.m >= TALL_ROWS and nc < args.n <= 2 * nc
    is_halved &= args.packed_b.panels == NULL       # a prediction must not depend on its batch's size
    return (KC // 2 if is_halved else KC) << is_bf16(args)


cdef inline TaskShape get_tiled_task_shape(const GemmArgs* args, int threads) noexcept nogil:
    cdef TaskShape shape = TaskShape(TASK_ROWS, block_sizes.nc, 2 * MR, 2 * LANES)
    if args.a.col_stride != 1:      # packing a column-major A costs more than reading B from L3
        shape.max_cols = min(2 * shape.max_cols, <Py_ssize_t>MAX_NC)
    if get_range_size(args.plan.cols) * args.k > block_sizes.nc * KC:       # B comes from beyond L2
        shape.overhead_rows = 4 * MR
    if args.k <= SMALL_K and not is_bf16(args):      # stores are fastest along long rows
        shape.max_cols *= 2 * SMALL_K // max(args.k, 8)
        shape.overhead_cols += SMALL_K // max(args.k, 2) * LANES
    elif count_packed_terms(args, args.plan.block_depth) <= KC // 2 and args.totals == NULL:
        shape.max_cols *= 2
    # Where threads share the rows of C, each one's hardware prefetcher takes the others' cache lines.
    cdef Py_ssize_t height = get_range_size(args.plan.rows)
    if threads > 1 and args.plan.slices == 1 and height >= threads * MIN_THREAD_ROWS:
        shape.max_rows = ceil_div(height, round_up(ceil_div(height, TASK_ROWS), threads))
    return shape


cdef inline TileSequence set_b_panel(
    GemmTile* tile, const GemmArgs* args, const GemmBlock* block, Range depth, Py_ssize_t col
) noexcept nogil:
    """Sets the tile's B and width for the block's column `col`. Returns the equal tiles from there on."""
    cdef Py_ssize_t panel_offset, remaining = get_range_size(block.cols) - col
    cdef TileSequence sequence = TileSequence(1, 0, NR * tile.depth, NR, NR)
    tile.b_stride = NR
    if uses_packed_b(args):
        panel_offset = (block.cols.start + col) % NR        # a block may start inside a panel
        if panel_offset:
            remaining = min(remaining, NR - panel_offset)
        sequence.b_step = NR * count_packed_terms(args, args.k)
        tile.b = args.packed_b.panels + (block.cols.start + col) // NR * sequence.b_step
        tile.b += count_packed_terms(args, depth.start) * NR + panel_offset
    elif col < block.unpacked_cols:
        remaining = block.unpacked_cols - col
        tile.b_stride, sequence.b_step = args.b.row_stride, NR
        tile.b = args.b.data + depth.start * tile.b_stride + block.cols.start + col
    else:
        tile.b = (<TiledScratch*>block.scratch).panels + (col - block.unpacked_cols) * tile.depth
    tile.cols = min(<Py_ssize_t>NR, remaining)
    sequence.count = max(remaining // NR, 1)
    return sequence


cdef inline void run_tiles(
    const GemmArgs* args, const GemmTile* tile, const TileSequence* sequence
) noexcept nogil:
    if is_bf16(args):
        run_tile_sequence_bf16(tile, sequence)
    else:
        run_tile_sequence(tile, sequence)


cdef inline void multiply_tile_rows(
    const GemmArgs* args, const GemmBlock* block, GemmTile tile, Range depth, Py_ssize_t tile_row_count,
    Py_ssize_t a_tile_stride, Prefetcher* prefetcher,
) noexcept nogil:
    """Computes rows of tiles across the block, from `tile`, which describes the first tile but for B."""
    cdef TileSequence sequence
    cdef Py_ssize_t width, col = 0
    while col < get_range_size(block.cols):
        sequence = set_b_panel(&tile, args, block, depth, col)
        if prefetcher != NULL:
            advance_prefetcher(prefetcher)
            sequence.count = 1
        width = sequence.count * tile.cols
        if tile_row_count > 1:
            sequence = TileSequence(
                tile_row_count, a_tile_stride, 0, MR * tile.addend_stride, MR * tile.c_stride
            )
            width = tile.cols
        run_tiles(args, &tile, &sequence)
        col += width
        tile.c += width
        if tile.addend != NULL:
            tile.addend += width


cdef inline bint should_prefetch_a(const GemmArgs* args, Range depth, Py_ssize_t width) noexcept nogil:
    """Short rows from main memory gain up to 1.9x. Long rows would stall the microkernel."""
    if args.a.col_stride != 1 or not should_prefetch_operand(args.m * args.k):
        return False
    if args.k <= SMALL_K and width <= NR:
        return False
    return get_range_size(depth) <= 256 * ceil_div(width, NR)


cdef void gemm_row_panel(
    const GemmArgs* args, const GemmBlock* block, Range rows, Range depth
) noexcept nogil:
    """Adds the terms `depth` to `rows` of the block."""
    cdef TiledScratch* scratch = <TiledScratch*>block.scratch
    cdef bint is_first = depth.start == block.depth.start, reads_c = not is_first or args.beta != 0
    cdef Py_ssize_t width = get_range_size(block.cols)
    cdef PackedA a
    cdef GemmTile tile
    tile.depth = count_packed_terms(args, get_range_size(depth))
    if is_bf16(args):
        a, tile.run_depth = pack_a_bf16(&args.a, rows, depth, scratch.a), tile.depth
    else:
        a, tile.run_depth = pack_a(&args.a, rows, depth, scratch.a), choose_kr(tile.depth)
    tile.a, tile.a_row_stride, tile.a_k_stride = a.data, a.row_stride, a.k_stride
    tile.c, tile.c_stride = scratch.staging, MAX_NC
    tile.addend, tile.addend_stride = NULL, args.ldc if reads_c else 0

    cdef Prefetcher prefetcher
    cdef bint prefetches = should_prefetch_a(args, depth, width)
    # A narrow block has few tiles per row, so the microkernel iterates down its columns instead.
    cdef Py_ssize_t remaining, tile_row_count, max_tile_rows = 1
    if width <= NARROW_BLOCK_COLS and tile.depth <= KR and block.totals == NULL and not prefetches:
        max_tile_rows = 16 if tile.depth <= SMALL_K else 6
    # A tile of 2 rows is limited by latency, so the last 7 or 8 rows become two tiles of 4.
    cdef bint can_rebalance = a.tile_stride == MR * a.row_stride
    cdef Range group = Range(0, rows.start)
    while group.stop < rows.stop:
        remaining = rows.stop - group.stop
        tile.rows = 4 if MR < remaining <= 8 and can_rebalance else min(<Py_ssize_t>MR, remaining)
        tile_row_count = max(1, min(max_tile_rows, (remaining - 3 if remaining % MR else remaining) // MR))
        group = get_next_range(group, tile_row_count * tile.rows, rows)
        if block.totals == NULL:
            tile.c, tile.c_stride = args.c + group.start * args.ldc + block.cols.start, args.ldc
            if is_first and reads_c and (args.beta != 1 or args.bias != NULL):
                scale_and_add_bias(args, args.beta, group, block.cols)
            if reads_c:
                tile.addend = tile.c
            elif args.bias != NULL:
                tile.addend = args.bias + block.cols.start
        if prefetches:
            prefetcher = make_prefetcher(
                &args.a, args.m * args.k, Range(group.stop + MR, group.stop + 2 * MR), depth,
                ceil_div(width, NR),
            )
        if args.post_ops.derivative != NULL and depth.stop == block.depth.stop:
            prefetch_output(args.post_ops.derivative, args.n, group, block.cols)
        multiply_tile_rows(
            args, block, tile, depth, tile_row_count, a.tile_stride, &prefetcher if prefetches else NULL
        )
        if block.totals != NULL:
            add_to_totals(block, scratch.staging, MAX_NC, group, block.cols, is_first)
        elif depth.stop == block.depth.stop:
            gemm_apply_post_ops(args, group, block.cols)
        tile.a += tile_row_count * a.tile_stride if tile.rows == MR else tile.rows * a.row_stride


cdef inline bint is_unpacked_readable(const GemmOperand* b, Py_ssize_t k) noexcept nogil:
    """Returns whether B is row-major, aligned, and small enough for packing to gain nothing."""
    if b.col_stride != 1 or has_activation_gradient(b):
        return False
    cdef bint is_aligned = <size_t>b.data % VECTOR_BYTES == 0 and b.row_stride % LANES == 0
    return is_aligned and (b.row_stride == NR or fits_l1_cache(k * b.row_stride))


cdef void gemm_block_tiled(const GemmArgs* args, GemmBlock* block) noexcept nogil:
    cdef const GemmOperand* b = &args.b
    cdef TiledScratch* scratch = <TiledScratch*>block.scratch
    cdef Py_ssize_t height = get_range_size(block.rows), width = get_range_size(block.cols)
    # Long rows of A are packed one tile at a time, so that they stay in L1.
    cdef Py_ssize_t panel_rows = MR if args.a.col_stride == 1 and args.k > KR else MC
    if not is_bf16(args) and not should_pack_a(&args.a, args.plan.block_depth):
        panel_rows = height
    block.unpacked_cols = 0
    if b.col_stride == 1 and not has_activation_gradient(b) and not is_bf16(args):
        if height <= MR or is_unpacked_readable(b, args.k):
            block.unpacked_cols = width - width % NR if width % LANES else width
    cdef Range packed_cols = Range(block.cols.start + block.unpacked_cols, block.cols.stop)

    cdef Range rows, depth = Range(0, block.depth.start)
    while True:
        depth = get_next_range(depth, args.plan.block_depth, block.depth)
        if get_range_size(packed_cols) and not uses_packed_b(args):
            if is_bf16(args):
                pack_b_panels_bf16(b, depth, packed_cols, scratch.panels, scratch.a)
            else:
                pack_b_panels(b, depth, packed_cols, scratch.panels, NR)
        rows = Range(0, block.rows.start)
        while rows.stop < block.rows.stop:
            rows = get_next_range(rows, panel_rows, block.rows)
            gemm_row_panel(args, block, rows, depth)
        if depth.stop == block.depth.stop:
            return
