# Channel sums for rows or planes too short to fill vectors, through a wider view of the same memory.

from runtime.enums cimport IDENTITY
from runtime.parallel cimport Range, get_range_size, round_up
from simd.vector cimport LANES, real
# requires: math/channel_sum_kernels.pxi

cdef enum:
    MAX_FOLDED_CHANNELS = 2 * LANES
    MAX_FOLDED_PLANE = 16
    FOLDED_WIDTH = 512          # at least MAX_FOLDED_CHANNELS * LANES

cdef struct FoldedView:
    real center[FOLDED_WIDTH]
    real dy_center[FOLDED_WIDTH]
    real inverse_std[FOLDED_WIDTH]
    double sums[2 * FOLDED_WIDTH]


cdef inline void set_view_channel(
    FoldedView* view, Py_ssize_t column, const ChannelSums* job, Py_ssize_t channel
) noexcept nogil:
    if job.kind != GRADIENT:
        view.center[column] = job.terms.center[channel]
    if is_covariance(job.kind):
        view.dy_center[column] = job.terms.dy_center[channel]
        view.inverse_std[column] = job.terms.inverse_std[channel]


cdef void sum_view_columns(
    const ChannelSums* job, FoldedView* view, Py_ssize_t offset, Py_ssize_t rows, Py_ssize_t row_stride,
    Py_ssize_t width,
) noexcept nogil:
    """Fills `view.sums` from the (rows, width) matrix that starts at the flat index `offset`."""
    cdef ChannelSums matrix = job[0]
    cdef ChannelTerms terms = ChannelTerms(&view.center[0], &view.dy_center[0], &view.inverse_std[0], NULL, 1)
    matrix.grid.channels, matrix.grid.spatial_size, matrix.grid.stride = row_stride, 1, FOLDED_WIDTH
    matrix.grid.prefetches = job.grid.prefetches and width == row_stride
    matrix.terms = &terms
    if job.x != NULL:
        matrix.x += offset
    if job.dy != NULL:
        matrix.dy += offset
    if job.activation_gradient.activation != IDENTITY:
        matrix.activation_gradient.output += offset
    memset(view.sums, 0, round_up(width, LANES) * sizeof(double))
    memset(&view.sums[<int>FOLDED_WIDTH], 0, round_up(width, LANES) * sizeof(double))
    add_sums(&matrix, Range(0, rows), Range(0, width), view.sums)


cdef void add_narrow_rows(const ChannelSums* job, Range rows, Range channels, double* sums) noexcept nogil:
    """Views each LANES rows as one, which fills its vectors. The row count is a multiple of LANES."""
    cdef FoldedView view
    cdef Py_ssize_t row, channel, width = job.grid.channels
    for row in range(LANES):
        for channel in range(width):
            set_view_channel(&view, row * width + channel, job, channel)
    sum_view_columns(
        job, &view, rows.start * width, get_range_size(rows) // LANES, LANES * width, LANES * width
    )
    for row in range(LANES):
        for channel in range(channels.start, channels.stop):
            sums[channel] += view.sums[row * width + channel]
            sums[job.grid.stride + channel] += view.sums[FOLDED_WIDTH + row * width + channel]


cdef void add_small_planes(const ChannelSums* job, Range rows, Range channels, double* sums) noexcept nogil:
    """Sums over the rows first, and then over each plane's positions."""
    cdef FoldedView view
    cdef Py_ssize_t first, count, i, column, size = job.grid.spatial_size
    cdef Py_ssize_t row_stride = job.grid.channels * size, max_count = FOLDED_WIDTH // size
    cdef double first_sum, second_sum
    for first from channels.start <= first < channels.stop by max_count:
        count = min(max_count, channels.stop - first)
        for i in range(count):
            for column in range(i * size, (i + 1) * size):
                set_view_channel(&view, column, job, first + i)
        sum_view_columns(
            job, &view, rows.start * row_stride + first * size, get_range_size(rows), row_stride, count * size
        )
        for i in range(count):
            first_sum = second_sum = 0
            for column in range(i * size, (i + 1) * size):
                first_sum += view.sums[column]
                second_sum += view.sums[FOLDED_WIDTH + column]
            sums[first + i] += first_sum
            sums[job.grid.stride + first + i] += second_sum
