# The product for prediction, whose summation order depends on nothing but the depth.
#
# An output is the bias plus one partial sum per RUN_DEPTH terms, each accumulated in order from 0.
# Skipping a zero term changes no bit of that. So the dense tile and the zero-skipping row kernel, on
# packed or unpacked weights, give bitwise identical rows for every batch size and thread count.
#
# Packed weights are column panels, each row-major, so that one run of a panel is contiguous and
# stays in L1 while all rows pass it.

from math.lanes cimport zero
from runtime.enums cimport IDENTITY, RELU
from runtime.interface cimport SCRATCH_BYTES, Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, get_next_range, get_range_size, partition_range, round_up,
    run_parallel,
)
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, VECTOR_BYTES, count_trailing_zeros, likely, load, load_partial, mask_to_bits,
    multiply_add, not_equal, popcount, prefetch, real, splat, store, store_partial, vec, vec_max,
)
# requires: gemm/args.pxi gemm/microkernel.pxi gemm/pack.pxi gemm/sparse_a.pxi math/post_ops.pxi

cdef enum:
    RUN_DEPTH = 64                      # the bits of a mask
    MAX_PANEL_VECTORS = 12 - 4 * (VECTOR_BYTES // 64)
    MAX_PANEL_COLS = MAX_PANEL_VECTORS * LANES
    MAX_FIXED_ORDER_K = 16384           # deeper sums need float64 accumulators
    MAX_RUN_COUNT = MAX_FIXED_ORDER_K // RUN_DEPTH
    ROW_CHUNK_SIZE = 32 * MR
    DENSITY_SAMPLE_ROWS = 4

cdef struct FixedOrderScratch:
    real weights[RUN_DEPTH * MAX_PANEL_COLS]            # one run of weights that are not packed
    real bias[MAX_PANEL_COLS]
    real sums[ROW_CHUNK_SIZE * MAX_PANEL_COLS]
    uint64_t masks[MAX_RUN_COUNT * ROW_CHUNK_SIZE]

assert sizeof(FixedOrderScratch) <= SCRATCH_BYTES

# y (m, n) = post_ops(x (m, k) @ weights + bias), with contiguous x and y.
cdef struct InferenceProduct:
    Py_ssize_t m
    Py_ssize_t n
    Py_ssize_t k
    const real* x
    GemmOperand weights
    bint is_packed
    const real* bias                    # or NULL
    real* y
    PostOps post_ops
    # Set by `run_inference_product`:
    real lower_bound                    # 0 applies a ReLU in registers, and -inf nothing
    Py_ssize_t panel_cols
    Py_ssize_t row_parts
    Py_ssize_t col_parts
    void (*multiply_block)(
        const InferenceProduct* product, Range rows, Range cols, char* scratch
    ) noexcept nogil

# One run of one panel, for some rows: sums = max(lower_bound, addend + x @ weights).
cdef struct PanelRun:
    Py_ssize_t rows
    Py_ssize_t cols
    Py_ssize_t depth
    const real* x
    Py_ssize_t x_stride
    const uint64_t* masks               # each row's non-zero terms, or NULL for all
    const real* weights
    Py_ssize_t weight_stride
    const real* addend
    Py_ssize_t addend_stride
    real* sums
    Py_ssize_t sums_stride
    real lower_bound


cdef inline Py_ssize_t choose_panel_cols(Py_ssize_t n) noexcept nogil:
    """Nearly equal panels of whole tiles. An even count divides between two threads."""
    cdef Py_ssize_t vectors = ceil_div(n, LANES), count = ceil_div(vectors, MAX_PANEL_VECTORS)
    if count == 1:
        return vectors * LANES
    return round_up(ceil_div(vectors, round_up(count, 2)), NR_VECTORS) * LANES


cdef inline Py_ssize_t get_panel_stride(Py_ssize_t n, Py_ssize_t panel_cols, Py_ssize_t col) noexcept nogil:
    """The padded width of the panel that starts at `col`, and at `col * k` in the packed weights."""
    return min(panel_cols, round_up(n - col, LANES))


cdef void pack_fixed_order_panels(
    const GemmOperand* weights, Py_ssize_t k, Py_ssize_t n, real* panels
) noexcept nogil:
    """`panels` holds `k * round_up(n, LANES)` elements."""
    cdef Py_ssize_t col, panel_cols = choose_panel_cols(n)
    for col from 0 <= col < n by panel_cols:
        pack_block(
            weights, Range(0, k), Range(col, min(col + panel_cols, n)), panels + col * k,
            get_panel_stride(n, panel_cols, col),
        )


cdef void store_partial_rows(
    real* target, Py_ssize_t stride, const vec* values, int rows, Py_ssize_t count
) noexcept nogil:
    cdef int i
    for i in range(rows):
        store_partial(target + i * stride, values[i], count)


cdef inline void store_vector_column(
    real* target, Py_ssize_t stride, const vec* values, int rows, Py_ssize_t count
) noexcept nogil:
    """Stores `count` elements, or a whole vector, in each row."""
    cdef vec spilled[MR]
    cdef int i
    if likely(count >= LANES):
        for i in range(rows):
            store(target + i * stride, values[i])
    elif rows == 1:
        store_partial(target, values[0], count)
    else:
        for i in range(rows):
            spilled[i] = values[i]
        store_partial_rows(target, stride, spilled, rows, count)


cdef inline void store_run_sums(
    const PanelRun* run, const vec* sums, Py_ssize_t row, Py_ssize_t col, int rows, int vectors
) noexcept nogil:
    cdef const real* addend = run.addend + row * run.addend_stride + col
    cdef real* target = run.sums + row * run.sums_stride + col
    cdef Py_ssize_t addend_stride = run.addend_stride, target_stride = run.sums_stride
    cdef Py_ssize_t last_count = run.cols - col - (vectors - 1) * LANES
    cdef vec value, lower_bound = splat(run.lower_bound)
    cdef vec last_values[MR]
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            value = vec_max(lower_bound, sums[i * vectors + j] + load(addend + j * LANES))
            if j < vectors - 1:
                store(target + i * target_stride + j * LANES, value)
        last_values[i] = value
        addend += addend_stride
    store_vector_column(target + (vectors - 1) * LANES, target_stride, last_values, rows, last_count)


cdef inline void prefetch_run_rows(const PanelRun* run, Py_ssize_t first_row, int rows) noexcept nogil:
    """A run reads short pieces of distant rows, which hardware prefetchers do not follow."""
    cdef int i, k
    for i in range(rows):
        for k from 0 <= k < RUN_DEPTH by CACHE_LINE_ELEMENTS:
            prefetch(run.x + (first_row + i) * run.x_stride + k)


cdef inline void multiply_run_tile(
    const PanelRun* run, Py_ssize_t row, Py_ssize_t col, int vectors
) noexcept nogil:
    cdef vec sums[MR * NR_VECTORS]
    cdef vec terms[NR_VECTORS]
    cdef vec factor
    cdef const real* x = run.x + row * run.x_stride
    cdef const real* weights = run.weights + col
    cdef Py_ssize_t k
    cdef int i, j
    for i in range(MR):
        for j in range(vectors):
            sums[i * vectors + j] = zero()
    for k in range(max(run.depth, 1)):      # so that the compiler omits the path for no terms
        for j in range(vectors):
            terms[j] = load(weights + j * LANES)
        for i in range(MR):
            factor = splat(x[i * run.x_stride + k])
            for j in range(vectors):
                sums[i * vectors + j] = multiply_add(factor, terms[j], sums[i * vectors + j])
        weights += run.weight_stride
    store_run_sums(run, sums, row, col, MR, vectors)


cdef void multiply_full_tile(const PanelRun* run, Py_ssize_t row, Py_ssize_t col) noexcept nogil:
    multiply_run_tile(run, row, col, NR_VECTORS)


cdef void multiply_edge_tile(const PanelRun* run, Py_ssize_t row, Py_ssize_t col) noexcept nogil:
    if NR_VECTORS > 2 and run.cols - col > LANES:
        multiply_run_tile(run, row, col, 2)
        col += 2 * LANES
    if col < run.cols:
        multiply_run_tile(run, row, col, 1)


# Called through pointers, because inlined into the loops below they run out of address registers.
ctypedef void (*RunTileFunction)(const PanelRun* run, Py_ssize_t row, Py_ssize_t col) noexcept nogil
cdef RunTileFunction tile_functions[2]
tile_functions[0], tile_functions[1] = multiply_edge_tile, multiply_full_tile


cdef Py_ssize_t multiply_run_by_tiles(PanelRun run) noexcept nogil:
    """Returns how many rows it computed: all that fill whole tiles."""
    cdef Py_ssize_t row, col, stop = run.rows - run.rows % MR
    for row from 0 <= row < stop by MR:
        prefetch_run_rows(&run, row + MR, MR)
        for col from 0 <= col < run.cols by NR:
            tile_functions[run.cols - col > NR - LANES](&run, row, col)
    return stop


cdef inline void multiply_run_rows(const PanelRun* run, Py_ssize_t first_row, int vectors) noexcept nogil:
    cdef vec sums[12]
    cdef vec factor
    cdef const real* x
    cdef const real* weights
    cdef uint64_t bits
    cdef Py_ssize_t row, k
    cdef int j
    for row in range(first_row, run.rows):
        x = run.x + row * run.x_stride
        prefetch_run_rows(run, row + 2, 1)
        for j in range(vectors):
            sums[j] = zero()
        bits = ~(<uint64_t>0) >> (RUN_DEPTH - run.depth) if run.masks == NULL else run.masks[row]
        while bits:
            k = count_trailing_zeros(bits)
            bits &= bits - 1
            factor, weights = splat(x[k]), run.weights + k * run.weight_stride
            for j in range(vectors):
                sums[j] = multiply_add(factor, load(weights + j * LANES), sums[j])
        store_run_sums(run, sums, row, 0, 1, vectors)


cdef void multiply_run_by_rows(PanelRun run, Py_ssize_t first_row) noexcept nogil:
    cdef int actual = ceil_div(run.cols, LANES)
    if actual == 1:
        multiply_run_rows(&run, first_row, 1)
    elif actual == 2:
        multiply_run_rows(&run, first_row, 2)
    elif actual == 3:
        multiply_run_rows(&run, first_row, 3)
    elif actual == 4:
        multiply_run_rows(&run, first_row, 4)
    elif actual == 5:
        multiply_run_rows(&run, first_row, 5)
    elif actual == 6:
        multiply_run_rows(&run, first_row, 6)
    elif actual == 7:
        multiply_run_rows(&run, first_row, 7)
    elif actual == 8 or MAX_PANEL_VECTORS == 8:
        multiply_run_rows(&run, first_row, 8)
    elif actual == 9:
        multiply_run_rows(&run, first_row, 9)
    elif actual == 10:
        multiply_run_rows(&run, first_row, 10)
    elif actual == 11:
        multiply_run_rows(&run, first_row, 11)
    else:
        multiply_run_rows(&run, first_row, 12)


cdef inline uint64_t find_nonzeros(const real* x, Py_ssize_t count) noexcept nogil:
    cdef uint64_t bits = 0
    cdef Py_ssize_t k
    for k from 0 <= k < count by LANES:
        bits |= <uint64_t>mask_to_bits(not_equal(load_partial(x + k, count - k), zero())) << k
    return bits


cdef Py_ssize_t mask_rows(
    const real* x, Py_ssize_t k, Range rows, Py_ssize_t mask_stride, uint64_t* masks
) noexcept nogil:
    """Writes one mask per row and run, and returns the number of non-zeros."""
    cdef Py_ssize_t row, start, count = 0
    cdef uint64_t* target
    for row in range(rows.start, rows.stop):
        target = masks + row
        for start from 0 <= start < k by RUN_DEPTH:
            if likely(start + RUN_DEPTH <= k):
                target[0] = find_nonzeros(x + row * k + start, RUN_DEPTH)
            else:
                target[0] = find_nonzeros(x + row * k + start, k - start)
            count += popcount(target[0])
            target += mask_stride
    return count


cdef bint mask_if_sparse(
    const InferenceProduct* product, const real* x, Py_ssize_t rows, uint64_t* masks
) noexcept nogil:
    """Returns whether skipping zeros is faster than tiles. If so, all masks are written."""
    cdef Py_ssize_t sampled = min(rows, <Py_ssize_t>DENSITY_SAMPLE_ROWS)
    cdef Py_ssize_t vectors = product.panel_cols // LANES
    cdef double nonzero_count = mask_rows(x, product.k, Range(0, sampled), rows, masks)
    cdef double density = nonzero_count / (sampled * product.k)
    # In units of one multiply-add. A term takes a load per vector and one more, or at least its latency.
    if rows >= MR and density * max(vectors + 1, 7) + 0.8 > vectors:
        return False
    mask_rows(x, product.k, Range(sampled, rows), rows, masks)
    return True


cdef inline void set_run_weights(
    PanelRun* run, const InferenceProduct* product, Range depth, Range cols, real* buffer
) noexcept nogil:
    cdef const GemmOperand* weights = &product.weights
    cdef Py_ssize_t stride = round_up(get_range_size(cols), LANES)
    run.weight_stride = stride
    if product.is_packed:
        run.weights = weights.data + cols.start * product.k + depth.start * stride
        return
    # In place, whole vectors are read, which must not pass the end of the array.
    cdef bint is_readable = (depth.stop - 1) * product.n + cols.start + stride <= product.k * product.n
    if weights.col_stride == 1 and is_readable and run.rows < 2 * MR:
        run.weights = weights.data + depth.start * product.n + cols.start
        run.weight_stride, run.masks = product.n, NULL
    else:
        pack_block(weights, depth, cols, buffer, stride)
        run.weights = buffer
        if run.masks != NULL and not slice_is_finite(buffer, run.depth * stride // LANES):
            run.masks = NULL        # 0 * inf is NaN


cdef void multiply_panel(
    const InferenceProduct* product, Range rows, Range cols, bint is_sparse, FixedOrderScratch* scratch
) noexcept nogil:
    cdef Py_ssize_t col, first_row, width = get_range_size(cols)
    cdef Range depth = Range(0, 0)
    cdef PanelRun run
    for col from 0 <= col < width by LANES:
        store(
            scratch.bias + col,
            zero() if product.bias == NULL else load_partial(product.bias + cols.start + col, width - col),
        )
    run.rows, run.cols, run.x_stride = get_range_size(rows), round_up(width, LANES), product.k
    run.addend, run.addend_stride = scratch.bias, 0
    run.sums, run.sums_stride, run.lower_bound = scratch.sums, run.cols, -INFINITY
    while depth.stop < product.k:
        depth = get_next_range(depth, RUN_DEPTH, Range(0, product.k))
        run.depth, run.x = get_range_size(depth), product.x + rows.start * product.k + depth.start
        run.masks = scratch.masks + depth.start // RUN_DEPTH * run.rows if is_sparse else NULL
        if depth.stop == product.k:
            run.cols, run.lower_bound = width, product.lower_bound
            run.sums, run.sums_stride = product.y + rows.start * product.n + cols.start, product.n
        set_run_weights(&run, product, depth, cols, scratch.weights)
        first_row = multiply_run_by_tiles(run) if run.masks == NULL and run.rows >= MR else 0
        if first_row < run.rows:
            multiply_run_by_rows(run, first_row)
        run.addend, run.addend_stride = run.sums, run.sums_stride


cdef void multiply_float_block(
    const InferenceProduct* product, Range rows, Range cols, char* memory
) noexcept nogil:
    cdef FixedOrderScratch* scratch = <FixedOrderScratch*>memory
    cdef Range chunk = Range(0, rows.start), panel
    cdef bint is_sparse
    while chunk.stop < rows.stop:
        chunk, panel = get_next_range(chunk, ROW_CHUNK_SIZE, rows), Range(0, cols.start)
        is_sparse = mask_if_sparse(
            product, product.x + chunk.start * product.k, get_range_size(chunk), scratch.masks
        )
        while panel.stop < cols.stop:
            panel = get_next_range(panel, product.panel_cols, cols)
            multiply_panel(product, chunk, panel, is_sparse, scratch)
        apply_post_ops_to_block(&product.post_ops, product.y, product.n, chunk, cols)


cdef void run_inference_task(void* shared_product, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const InferenceProduct* product = <InferenceProduct*>shared_product
    cdef Range rows = partition_range(product.m, MR, product.row_parts, index // product.col_parts)
    cdef Range cols = partition_range(
        product.n, product.panel_cols, product.col_parts, index % product.col_parts
    )
    product.multiply_block(product, rows, cols, scratch)


cdef void run_inference_product(
    Workspace* workspace, InferenceProduct* product, double cycles
) noexcept nogil:
    """Needs `multiply_block` and `panel_cols`. Threads divide the columns, and with them the weights."""
    cdef int threads = choose_thread_count(workspace, cycles)
    product.lower_bound = -INFINITY
    if product.post_ops.activation == RELU:
        product.lower_bound, product.post_ops.activation = 0, IDENTITY
    if threads == 1:
        product.multiply_block(product, Range(0, product.m), Range(0, product.n), workspace.scratch)
        return
    cdef Py_ssize_t panel_count = ceil_div(product.n, product.panel_cols)
    product.col_parts = min(threads, panel_count)
    product.row_parts = min(threads // product.col_parts, ceil_div(product.m, MR))
    run_parallel(
        workspace, TaskSet(run_inference_task, product, product.row_parts * product.col_parts), threads
    )


cdef void run_fixed_order_product(Workspace* workspace, InferenceProduct* product) noexcept nogil:
    """`k` is at most MAX_FIXED_ORDER_K, and packed weights are finite."""
    product.multiply_block, product.panel_cols = multiply_float_block, choose_panel_cols(product.n)
    run_inference_product(workspace, product, (0.4 * product.m + 2) * product.k * ceil_div(product.n, LANES))
