# Runs a product as parallel tasks. A product with a large k is accumulated in float64, by windows of C.

from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, get_next_range, get_range_size, partition_range,
    partition_subrange, run_parallel,
)
from simd.vector cimport CACHE_LINE_ELEMENTS, LANES, real
# requires: gemm/args.pxi gemm/blas.pxi gemm/gemv.pxi gemm/masked.pxi gemm/microkernel.pxi gemm/output.pxi
# requires: gemm/plan.pxi gemm/skinny.pxi gemm/sparse_a.pxi gemm/target_table.pxi gemm/tiled.pxi


cdef void run_gemm_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const GemmArgs* args = <GemmArgs*>job
    cdef const GemmPlan* plan = &args.plan
    cdef Py_ssize_t k_slice = 0, row_part = 0, col_part = 0
    if index:
        k_slice = index // (plan.row_parts * plan.col_parts)
        row_part, col_part = index // plan.col_parts % plan.row_parts, index % plan.col_parts
    cdef GemmBlock block
    block.depth = partition_range(args.k, LANES, plan.slices, k_slice)
    block.rows = partition_subrange(plan.rows, plan.row_unit, plan.row_parts, row_part)
    block.cols = partition_subrange(plan.cols, LANES, plan.col_parts, col_part)
    block.scratch = scratch
    block.totals = NULL if args.totals == NULL else get_totals(args, k_slice, block.rows.start, block.cols)
    if is_tiled(args):
        gemm_block_tiled(args, &block)
        return

    cdef Range slice_depth = block.depth
    block.depth.stop = slice_depth.start
    while block.depth.stop < slice_depth.stop:
        block.starts_totals = block.depth.stop == slice_depth.start
        block.depth = get_next_range(block.depth, plan.block_depth, slice_depth)
        if args.method == GEMM_SPARSE_A:
            gemm_block_sparse_a(args, &block)
        elif args.method == GEMM_MASKED:
            gemm_block_masked(args, &block)
        elif args.method == GEMM_SMALL_M:
            gemm_block_small_m(args, &block)
        elif args.method == GEMM_GEMV:
            gemm_block_gemv(args, &block)
        else:
            gemm_block_dot(args, &block)


cdef inline double gemm_estimate_cycles(const GemmArgs* args) noexcept nogil:
    """Returns the cycles for `choose_thread_count`, reduced for the transfers between cores."""
    if args.m == 0:
        return 0
    if is_tiled(args):
        return 0.4 * (0.5 * args.m + 3) * ceil_div(args.n, LANES) * (args.k + 8)
    # Each core caches its own part of large weights, and already holds its rows of a tall input.
    cdef double cache_lines = <double>max(args.m, args.n) * args.k / CACHE_LINE_ELEMENTS
    return max(0.4 * args.cycles, (12 if args.n <= SKINNY_SIZE else 3) * cache_lines)


cdef inline Py_ssize_t gemm_count_k_slices(const GemmArgs* args) noexcept nogil:
    if args.method == GEMM_MASKED or not args.allows_k_slices:
        return 1
    return count_slices(args.m, args.n, args.k)


cdef inline bint needs_float64_sums(const GemmArgs* args) noexcept nogil:
    if args.m == 0 or args.n == 0:
        return False
    cdef Py_ssize_t limit = KR * SPARSE_KC if args.method == GEMM_SPARSE_A else FLOAT64_SUM_MIN_K
    return args.k > limit or gemm_count_k_slices(args) > 1


cdef TaskSet gemm_plan_window(GemmArgs* args, Range rows, Range cols, int threads) noexcept nogil:
    cdef GemmPlan* plan = &args.plan
    cdef TaskShape shape
    if get_range_size(rows) == 0 or get_range_size(cols) == 0:
        return TaskSet(run_gemm_task, args, 0)
    plan.rows, plan.cols = rows, cols
    plan.slices = gemm_count_k_slices(args)
    plan.row_unit = 4
    plan.block_depth = args.k
    if args.totals != NULL:
        plan.block_depth = KC if args.k > LONG_K else 4 * KC
    if is_tiled(args):
        plan.row_unit = MR
        plan.block_depth = choose_kc(args.k, get_max_tiled_depth(args))
        shape = get_tiled_task_shape(args, threads)
    elif args.method == GEMM_SPARSE_A:
        plan.row_unit = SPARSE_GROUP_ROWS if args.transposes_result or args.a.col_stride != 1 else 4
        shape = get_sparse_task_shape(args)
    elif args.method == GEMM_MASKED:
        shape = TaskShape(MASKED_MAX_ROWS, MASKED_MAX_COLS, 24, 4 * LANES)
    elif args.method == GEMM_DOT and args.n <= SKINNY_SIZE:
        shape = TaskShape(SKINNY_TASK_LENGTH, SKINNY_SIZE, 8, SKINNY_TASK_LENGTH)
    else:
        plan.row_unit = SMALL_M
        shape = TaskShape(SMALL_M, SKINNY_TASK_LENGTH, 0, 2 * LANES)
    partition_gemm(plan, threads, shape)
    return TaskSet(run_gemm_task, args, plan.slices * plan.row_parts * plan.col_parts)


cdef inline TaskSet gemm_plan_tasks(GemmArgs* args, int threads) noexcept nogil:
    """Returns the tasks of a product that has no float64 accumulators, or one window of them."""
    return gemm_plan_window(args, Range(0, args.m), Range(0, args.n), threads)


cdef void gemm_run(Workspace* workspace, GemmArgs* args) noexcept nogil:
    cdef Py_ssize_t row, col
    cdef int threads = choose_thread_count(workspace, gemm_estimate_cycles(args))
    cdef Range rows, cols
    if args.method == GEMM_BLAS:
        gemm_run_blas(workspace, args)
        return
    if not needs_float64_sums(args):
        run_parallel(workspace, gemm_plan_tasks(args, threads), threads)
        return
    args.totals = <double*>workspace.shared
    for row from 0 <= row < args.m by WINDOW_ROWS:
        rows = Range(row, min(row + WINDOW_ROWS, args.m))
        for col from 0 <= col < args.n by WINDOW_COLS:
            cols = Range(col, min(col + WINDOW_COLS, args.n))
            run_parallel(workspace, gemm_plan_window(args, rows, cols, threads), threads)
            round_totals(args, <real*>workspace.scratch)


cdef void gemm_run_serial(GemmArgs* args, char* scratch) noexcept nogil:
    """Runs the product inside a task, without float64 accumulators. Requires k <= FLOAT64_SUM_MIN_K."""
    cdef Py_ssize_t index
    args.allows_k_slices = False
    if args.method == GEMM_BLAS:
        args.method = GEMM_TILED
    for index in range(gemm_plan_tasks(args, 1).count):
        run_gemm_task(args, index, scratch)
