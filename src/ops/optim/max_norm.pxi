# The update under a max-norm constraint. Blocks of rows are updated, and their columns' squares are
# summed while they are in L1. A second pass over the weights follows if a column's norm is too large.
# Column strips would need no second pass, but their stride causes cache misses.

from math.reduction cimport choose_task_count
from ops.optim.args cimport Parameter, estimate_update_cycles
from ops.optim.rules cimport UpdateConstants
from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, get_range_size, partition_range, round_up, run_parallel,
)
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load, load_partial, load_wide, real, store_partial, store_wide, vec, wide,
    wide_add, wide_fma, wide_zero, widen,
)
# requires: ops/optim/spans.pxi

cdef enum:
    MAX_NORM_PANEL_COLS = 4096      # columns per pass, so that the blocks' sums fit in shared memory
    MAX_NORM_MAX_BLOCKS = 64
    MAX_NORM_MIN_BLOCK_SIZE = 32768
    MAX_NORM_TILE_ROWS = 8          # rows whose squares are summed in registers

cdef struct MaxNormJob:
    const UpdateConstants* constants
    const Parameter* parameter
    Range columns
    Py_ssize_t block_count
    double* squares                 # (block_count, columns rounded up to CACHE_LINE_ELEMENTS)
    real* factors                   # per column
    double penalties[MAX_NORM_MAX_BLOCKS]


cdef inline double* get_block_squares(const MaxNormJob* job, Py_ssize_t block) noexcept nogil:
    return job.squares + block * round_up(get_range_size(job.columns), CACHE_LINE_ELEMENTS)


cdef inline void add_column_squares(
    const real* tile, Py_ssize_t row_stride, Py_ssize_t rows, Py_ssize_t cols, double* squares
) noexcept nogil:
    cdef Py_ssize_t row, col
    cdef wide weights, total
    for col from 0 <= col < cols by LANES:
        total = wide_zero()
        for row in range(rows):
            weights = widen(load_partial(tile + row * row_stride + col, cols - col))
            total = wide_fma(weights, weights, total)
        store_wide(squares + col, wide_add(load_wide(squares + col), total))


cdef void update_and_measure_task(void* shared_job, Py_ssize_t block, char* scratch) noexcept nogil:
    cdef MaxNormJob* job = <MaxNormJob*>shared_job
    cdef const Parameter* parameter = job.parameter
    cdef Range rows = partition_range(parameter.rows, 1, job.block_count, block)
    cdef Py_ssize_t cols = get_range_size(job.columns), row_stride = parameter.cols
    cdef Py_ssize_t row, start, offset, row_count, tile_rows = MAX_NORM_TILE_ROWS * max(1, 128 // cols)
    cdef double penalty = 0
    cdef double* squares = get_block_squares(job, block)
    memset(squares, 0, round_up(cols, LANES) * sizeof(double))
    for row from rows.start <= row < rows.stop by tile_rows:
        row_count = min(tile_rows, rows.stop - row)
        start = row * row_stride + job.columns.start
        if cols == row_stride:
            penalty += update_span(job.constants, parameter, parameter.grad + start, start, row_count * cols)
        else:
            for offset from start <= offset < start + row_count * row_stride by row_stride:
                penalty += update_span(job.constants, parameter, parameter.grad + offset, offset, cols)
        add_column_squares(parameter.value + start, row_stride, row_count, cols, squares)
    job.penalties[block] = penalty


cdef void rescale_columns_task(void* shared_job, Py_ssize_t block, char* scratch) noexcept nogil:
    cdef const MaxNormJob* job = <MaxNormJob*>shared_job
    cdef Range rows = partition_range(job.parameter.rows, 1, job.block_count, block)
    cdef Py_ssize_t row, col, cols = get_range_size(job.columns)
    cdef const real* factors = job.factors
    cdef real* weights
    cdef vec scaled
    for row in range(rows.start, rows.stop):
        weights = job.parameter.value + row * job.parameter.cols + job.columns.start
        for col from 0 <= col < cols by LANES:
            scaled = load_partial(weights + col, cols - col) * load(factors + col)
            store_partial(weights + col, scaled, cols - col)


cdef bint compute_max_norm_factors(MaxNormJob* job, double max_norm) noexcept nogil:
    """Fills `job.factors`. Returns whether any column's norm exceeds `max_norm`."""
    cdef Py_ssize_t block, col, cols = get_range_size(job.columns)
    cdef const double* block_squares
    cdef bint exceeds_limit = False
    for block in range(1, job.block_count):
        block_squares = get_block_squares(job, block)
        for col in range(cols):
            job.squares[col] += block_squares[col]
    for col in range(cols):
        job.factors[col] = get_max_norm_factor(job.squares[col], max_norm)
        exceeds_limit |= job.factors[col] != 1
    for col in range(cols, round_up(cols, LANES)):
        job.factors[col] = 1
    return exceeds_limit


cdef double update_with_max_norm(
    Workspace* workspace, const UpdateConstants* constants, const Parameter* parameter, double max_norm
) noexcept nogil:
    """Returns the penalty before the update."""
    cdef MaxNormJob job
    cdef Py_ssize_t panel, block, size, panel_count = ceil_div(parameter.cols, MAX_NORM_PANEL_COLS)
    cdef double penalty = 0
    cdef int threads
    job.constants = constants
    job.parameter = parameter
    job.factors = <real*>workspace.shared
    job.squares = <double*>(job.factors + MAX_NORM_PANEL_COLS)
    for panel in range(panel_count):
        job.columns = partition_range(parameter.cols, CACHE_LINE_ELEMENTS, panel_count, panel)
        size = parameter.rows * get_range_size(job.columns)
        job.block_count = choose_task_count(size // MAX_NORM_MIN_BLOCK_SIZE, MAX_NORM_MAX_BLOCKS)
        threads = choose_thread_count(workspace, estimate_update_cycles(constants.rule, size))
        run_parallel(workspace, TaskSet(update_and_measure_task, &job, job.block_count), threads)
        if compute_max_norm_factors(&job, max_norm):
            run_parallel(workspace, TaskSet(rescale_columns_task, &job, job.block_count), threads)
        for block in range(job.block_count):
            penalty += job.penalties[block]
    return penalty
