# The partition of a (rows, channels, spatial_size) array into tasks: chunks of rows, by parts of the
# channels. The chunks fix the summation order, so they depend on the shape alone.

from math.reduction cimport choose_task_count
from runtime.interface cimport TaskFunction, Workspace
from runtime.parallel cimport Range, TaskSet, ceil_div, choose_thread_count, partition_range, round_up
from simd.vector cimport real

cdef enum:
    MIN_CHUNK_ROWS = 128        # so that a chunk costs more than merging its sums
    MIN_CHUNK_SIZE = 8192
    MIN_SPLIT_ROWS = 32         # with fewer, split the channels, despite the false sharing in each row
    MAX_CHUNKS = 256
    MAX_CHUNK_SUMS = 65536
    CHANNEL_ALIGNMENT = 16      # at least LANES, and a cache line of float32

cdef struct ChannelGrid:
    Py_ssize_t rows
    Py_ssize_t channels
    Py_ssize_t spatial_size
    Py_ssize_t stride           # of per-channel arrays: `channels`, rounded up to CHANNEL_ALIGNMENT
    Py_ssize_t chunks
    Py_ssize_t channel_parts
    Py_ssize_t tile_rows        # rows that are summed in registers
    int threads
    bint prefetches


cdef inline bint is_aliasing_stride(size_t stride) noexcept nogil:
    """Whether rows that are `stride` elements apart map to nearly the same sets of L1."""
    return stride * sizeof(real) > 64 and (stride * sizeof(real) + 32) % 2048 <= 64


cdef inline bint should_prefetch(const ChannelGrid* grid) noexcept nogil:
    """Hardware prefetchers do not keep up with strided tiles, above all where rows share a page."""
    cdef Py_ssize_t row_bytes = grid.channels * sizeof(real)
    return grid.rows * row_bytes > (1 if row_bytes <= 2048 else 4) << 20


cdef inline ChannelGrid make_channel_grid(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size
) noexcept nogil:
    cdef Py_ssize_t stride = round_up(channels, CHANNEL_ALIGNMENT)
    cdef Py_ssize_t chunks = min(
        rows, rows * spatial_size // MIN_CHUNK_ROWS, rows * channels * spatial_size // MIN_CHUNK_SIZE
    )
    if rows >= MIN_SPLIT_ROWS and rows * channels >= 16384:
        chunks = max(chunks, 2)
    chunks = choose_task_count(min(chunks, MAX_CHUNK_SUMS // max(stride, 1)), MAX_CHUNKS)
    cdef ChannelGrid grid = ChannelGrid(rows, channels, spatial_size, stride, chunks, 1, 8, 1, False)
    if rows * channels * sizeof(real) <= 128 * 1024:
        grid.tile_rows = 16
    elif is_aliasing_stride(channels):
        grid.tile_rows = 4
    return grid


cdef inline size_t get_channel_sums_bytes(const ChannelGrid* grid) noexcept nogil:
    return grid.chunks * 2 * grid.stride * sizeof(double)


cdef inline Py_ssize_t get_channel_alignment(const ChannelGrid* grid) noexcept nogil:
    return CHANNEL_ALIGNMENT if grid.spatial_size == 1 else 1


cdef inline void partition_grid(Workspace* workspace, ChannelGrid* grid, double cycles) noexcept nogil:
    """Chooses the fewest channel parts that balance the threads, up to four tasks per thread."""
    grid.threads = choose_thread_count(workspace, cycles)
    grid.channel_parts = 1
    if grid.threads > 1:
        while grid.chunks * grid.channel_parts % grid.threads and grid.channel_parts < min(
            ceil_div(4 * grid.threads, grid.chunks), ceil_div(grid.channels, get_channel_alignment(grid))
        ):
            grid.channel_parts += 1
    grid.prefetches = grid.channel_parts == 1 and should_prefetch(grid)


cdef inline TaskSet make_grid_tasks(const ChannelGrid* grid, TaskFunction task, void* job) noexcept nogil:
    return TaskSet(task, job, grid.chunks * grid.channel_parts)


cdef inline Range get_task_channels(const ChannelGrid* grid, Py_ssize_t index) noexcept nogil:
    return partition_range(
        grid.channels, get_channel_alignment(grid), grid.channel_parts, index % grid.channel_parts
    )
