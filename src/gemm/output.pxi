# Writes sums to C, with the bias, beta and the post-ops, or adds them to the float64 accumulators.

from runtime.parallel cimport Range, get_next_range, get_range_size, partition_subrange, round_up
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load, load_partial, load_wide, narrow, prefetch_for_write, real, splat, store,
    store_partial, store_wide, vec, wide, wide_add, wide_zero, widen,
)
# requires: gemm/args.pxi gemm/plan.pxi math/post_ops.pxi math/transpose.pxi

# One task's part of a product.
cdef struct GemmBlock:
    Range rows
    Range cols
    Range depth
    Py_ssize_t unpacked_cols    # the number of leading columns of B that are read without packing
    double* totals              # the float64 accumulator of the block's first element, or NULL
    bint starts_totals          # the accumulators are overwritten, not added to
    char* scratch


cdef inline Py_ssize_t get_totals_size(const GemmPlan* plan) noexcept nogil:
    return get_range_size(plan.rows) * round_up(get_range_size(plan.cols), LANES)


cdef inline double* get_totals(
    const GemmArgs* args, Py_ssize_t k_slice, Py_ssize_t row, Range cols
) noexcept nogil:
    """Each column part is a matrix of its own, so that no row is divided between two cores."""
    cdef const GemmPlan* plan = &args.plan
    return (
        args.totals + k_slice * get_totals_size(plan)
        + (cols.start - plan.cols.start) * get_range_size(plan.rows)
        + (row - plan.rows.start) * round_up(get_range_size(cols), LANES)
    )


cdef inline void gemm_apply_post_ops(const GemmArgs* args, Range rows, Range cols) noexcept nogil:
    """Applies the post-ops in place. `rows` and `cols` index C as it is stored."""
    if not has_post_ops(&args.post_ops):
        return
    cdef Py_ssize_t row, width = args.m if args.transposes_result else args.n, count = get_range_size(cols)
    cdef real* c = args.c + rows.start * args.ldc + cols.start
    if count == args.ldc:
        apply_post_ops(&args.post_ops, c, c, rows.start * width, get_range_size(rows) * width)
        return
    for row in range(rows.start, rows.stop):
        apply_post_ops(&args.post_ops, c, c, row * width + cols.start, count)
        c += args.ldc


cdef inline void prefetch_output(const real* c, Py_ssize_t stride, Range rows, Range cols) noexcept nogil:
    cdef Py_ssize_t row, col
    for row in range(rows.start, rows.stop):
        for col from cols.start <= col < cols.stop by CACHE_LINE_ELEMENTS:
            prefetch_for_write(c + row * stride + col)


cdef void scale_and_add_bias(const GemmArgs* args, real beta, Range rows, Range cols) noexcept nogil:
    """Computes C = beta * C + bias on a block."""
    cdef Py_ssize_t row, col
    cdef real* c
    cdef vec value
    for row in range(rows.start, rows.stop):
        c = args.c + row * args.ldc
        for col from cols.start <= col < cols.stop by LANES:
            value = splat(beta) * load_partial(c + col, cols.stop - col)
            if args.bias != NULL:
                value = value + load_partial(args.bias + col, cols.stop - col)
            store_partial(c + col, value, cols.stop - col)


cdef void add_to_totals(
    const GemmBlock* block, const real* sums, Py_ssize_t sums_stride, Range rows, Range cols, bint overwrites
) noexcept nogil:
    cdef Py_ssize_t row, col, width = get_range_size(cols)
    cdef Py_ssize_t stride = round_up(get_range_size(block.cols), LANES)
    cdef double* totals = block.totals + (rows.start - block.rows.start) * stride
    totals += cols.start - block.cols.start
    cdef wide total
    for row in range(get_range_size(rows)):
        for col from 0 <= col < width by LANES:
            total = widen(load_partial(sums + row * sums_stride + col, width - col))
            if not overwrites:
                total = wide_add(total, load_wide(totals + row * stride + col))
            store_wide(totals + row * stride + col, total)


cdef void write_rows(
    const GemmArgs* args, const real* sums, Py_ssize_t stride, const real* bias, Range rows, Range cols
) noexcept nogil:
    """Computes C = post_ops(sums + bias + beta * C) on a block. `sums` is padded to whole vectors."""
    cdef Py_ssize_t row, i, width = get_range_size(cols)
    cdef real beta = args.beta
    cdef real* c
    cdef vec value
    for row in range(rows.start, rows.stop):
        c = args.c + row * args.ldc + cols.start
        for i from 0 <= i < width by LANES:
            value = load(sums + i)
            if bias != NULL:
                value = value + load_partial(bias + cols.start + i, width - i)
            if beta != 0:
                value = value + splat(beta) * load_partial(c + i, width - i)
            store_partial(c + i, value, width - i)
        sums += stride
    gemm_apply_post_ops(args, rows, cols)


cdef void write_transposed(
    const GemmArgs* args, const real* sums, Py_ssize_t stride, const real* bias, Range rows, Range cols
) noexcept nogil:
    """`write_rows` for the sums of C.T, which `rows` and `cols` index."""
    cdef real transposed[16 * 64]
    cdef bint is_direct = bias == NULL and args.beta == 0
    cdef Range c_rows = Range(0, cols.start), c_cols
    while c_rows.stop < cols.stop:
        c_rows, c_cols = get_next_range(c_rows, LANES, cols), Range(0, rows.start)
        while c_cols.stop < rows.stop:
            c_cols = get_next_range(c_cols, 64, rows)
            prefetch_output(args.c, args.ldc, get_next_range(c_rows, LANES, cols), c_cols)
            transpose_matrix(
                sums + (c_cols.start - rows.start) * stride + c_rows.start - cols.start, stride,
                get_range_size(c_cols), get_range_size(c_rows),
                args.c + c_rows.start * args.ldc + c_cols.start if is_direct else &transposed[0],
                args.ldc if is_direct else 64,
            )
            if not is_direct:
                write_rows(args, transposed, 64, bias, c_rows, c_cols)
    if is_direct:
        gemm_apply_post_ops(args, cols, rows)


cdef inline void write_result(
    const GemmArgs* args, const real* sums, Py_ssize_t stride, const real* bias, Range rows, Range cols
) noexcept nogil:
    if args.transposes_result:
        write_transposed(args, sums, stride, bias, rows, cols)
    else:
        write_rows(args, sums, stride, bias, rows, cols)


cdef void round_column_part(const GemmArgs* args, Range cols, real* staging) noexcept nogil:
    cdef const GemmPlan* plan = &args.plan
    cdef Py_ssize_t row, col, k_slice, stride = round_up(get_range_size(cols), LANES)
    cdef const double* totals = get_totals(args, 0, plan.rows.start, cols)
    cdef Range rows = Range(0, plan.rows.start)
    cdef wide total
    while rows.stop < plan.rows.stop:
        rows = get_next_range(rows, LANES, plan.rows)
        for row in range(get_range_size(rows)):
            for col from 0 <= col < stride by LANES:
                total = wide_zero()
                if args.bias != NULL and args.transposes_result:
                    total = widen(splat(args.bias[rows.start + row]))
                elif args.bias != NULL:
                    total = widen(load_partial(args.bias + cols.start + col, get_range_size(cols) - col))
                for k_slice in range(plan.slices):
                    total = wide_add(total, load_wide(totals + k_slice * get_totals_size(plan)))
                store(staging + row * stride + col, narrow(total))
                totals += LANES
        write_result(args, staging, stride, NULL, rows, cols)


cdef void round_totals(const GemmArgs* args, real* staging) noexcept nogil:
    """Adds the bias and the k slices' float64 accumulators, and writes the plan's window of C."""
    cdef Py_ssize_t part
    for part in range(args.plan.col_parts):
        round_column_part(args, partition_subrange(args.plan.cols, LANES, args.plan.col_parts, part), staging)


cdef inline void store_block_sums(
    const GemmArgs* args, const GemmBlock* block, const real* sums, Py_ssize_t stride, Range rows, Range cols
) noexcept nogil:
    """Stores a part of the block that has been summed over `block.depth`."""
    if block.totals != NULL:
        add_to_totals(block, sums, stride, rows, cols, block.starts_totals)
    else:
        write_result(args, sums, stride, args.bias, rows, cols)
