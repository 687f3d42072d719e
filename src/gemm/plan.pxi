# The division of a product into tasks.
#
# The order in which an element is summed depends only on the shape. The rows and columns are divided
# according to the thread count, and k never is.

from runtime.parallel cimport Range, ceil_div, get_range_size, round_up
from simd.vector cimport LANES
# requires: gemm/target_table.pxi

cdef enum:
    TASK_ROWS = 1536                    # maximum rows per task of the tiled method
    FLOAT64_SUM_MIN_K = 16384           # longer sums are accumulated in float64
    LONG_K = 131072                     # longer sums use partial sums of LONG_KC terms
    LONG_KC = 64
    MIN_K_SLICE = 512
    MAX_SLICED_SIZE = 128 * 128         # a smaller C has too few tiles for the threads, so k is sliced
    WINDOW_ROWS = 504                   # the float64 accumulators of one window fill the shared scratch
    WINDOW_COLS = 1024

cdef struct GemmPlan:
    Range rows                          # the window of C that the tasks cover
    Range cols
    Py_ssize_t row_unit                 # tasks start at multiples of this many rows, and of LANES columns
    Py_ssize_t row_parts
    Py_ssize_t col_parts
    Py_ssize_t slices                   # of k; each has its own float64 accumulators
    Py_ssize_t block_depth

cdef struct TaskShape:
    Py_ssize_t max_rows
    Py_ssize_t max_cols
    # A task's fixed costs, as the rows and the columns whose arithmetic takes as long.
    Py_ssize_t overhead_rows            # packing B
    Py_ssize_t overhead_cols            # packing A


cdef inline Py_ssize_t count_slices(Py_ssize_t m, Py_ssize_t n, Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t slices = 1, size = max(m * round_up(n, LANES), n * round_up(m, LANES))
    if size <= MAX_SLICED_SIZE:
        while slices < 32 and 2 * slices * max(<Py_ssize_t>MIN_K_SLICE, size // 16) <= k:
            slices *= 2
    return slices


cdef inline Py_ssize_t choose_kc(Py_ssize_t k, Py_ssize_t max_kc) noexcept nogil:
    if k <= max_kc:
        return k
    if k > LONG_K:
        return LONG_KC
    return round_up(ceil_div(k, ceil_div(k, max_kc)), LANES)


cdef inline Py_ssize_t choose_kr(Py_ssize_t depth) noexcept nogil:
    if depth <= KR // 2:
        return depth
    return ceil_div(depth, max(2, ceil_div(depth, KR)))


cdef inline void partition_gemm(GemmPlan* plan, int threads, TaskShape shape) noexcept nogil:
    """Sets `row_parts` and `col_parts` to the grid of tasks with the lowest estimated time."""
    cdef Py_ssize_t height = get_range_size(plan.rows), width = get_range_size(plan.cols)
    plan.row_parts = ceil_div(height, shape.max_rows) if height > shape.max_rows else 1
    plan.col_parts = ceil_div(width, shape.max_cols) if width > shape.max_cols else 1
    if threads > 1:
        partition_for_threads(plan, threads, shape)


cdef void partition_for_threads(GemmPlan* plan, int threads, TaskShape shape) noexcept nogil:
    cdef Py_ssize_t row_units = ceil_div(get_range_size(plan.rows), plan.row_unit)
    cdef Py_ssize_t col_units = ceil_div(get_range_size(plan.cols), LANES)
    cdef Py_ssize_t min_row_parts = plan.row_parts, min_col_parts = plan.col_parts
    cdef Py_ssize_t row_parts, col_parts, rounds
    cdef double height, width, cost, best_cost = INFINITY
    for col_parts in range(min_col_parts, min(min_col_parts + threads, col_units + 1)):
        rounds = ceil_div(min_row_parts * col_parts * plan.slices, threads)
        row_parts = min(row_units, rounds * threads // (col_parts * plan.slices))
        height = ceil_div(row_units, row_parts) * plan.row_unit
        width = ceil_div(col_units, col_parts) * LANES
        cost = rounds * (height + shape.overhead_rows) * (width + shape.overhead_cols)
        if cost < best_cost:
            best_cost, plan.row_parts, plan.col_parts = cost, row_parts, col_parts
