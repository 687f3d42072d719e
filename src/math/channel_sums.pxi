# Per-channel float64 sums of a (rows, channels, spatial_size) array, in an order set by the shape.

from math.channel_grid cimport (
    CHANNEL_ALIGNMENT, ChannelGrid, get_channel_alignment, get_channel_sums_bytes, get_task_channels,
    make_grid_tasks,
)
from runtime.interface cimport CACHE_LINE, Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_range_size, partition_range, round_up, run_parallel,
)
from simd.vector cimport LANES, prefetch
# requires: math/channel_sum_kernels.pxi math/folded_sums.pxi


cdef void prefetch_all(const void* start, Py_ssize_t size) noexcept nogil:
    """For `size` bytes that another core has just written, which load slowly one line at a time."""
    cdef Py_ssize_t i
    for i from 0 <= i < min(size, 65536) by CACHE_LINE:
        prefetch(<const char*>start + i)


cdef void sum_chunk(const ChannelSums* job, Py_ssize_t chunk, Range channels) noexcept nogil:
    cdef const ChannelGrid* grid = &job.grid
    cdef Range rows = partition_range(grid.rows, 1, grid.chunks, chunk)
    cdef double* sums = job.sums + chunk * 2 * grid.stride
    cdef size_t size_bytes = round_up(get_range_size(channels), get_channel_alignment(grid)) * sizeof(double)
    memset(sums + channels.start, 0, size_bytes)
    memset(sums + grid.stride + channels.start, 0, size_bytes)
    cdef bint can_fold = job.terms == NULL or job.terms.row_weights == NULL
    if can_fold and 1 < grid.spatial_size <= MAX_FOLDED_PLANE:
        add_small_planes(job, rows, channels, sums)
        return
    cdef Range folded = Range(rows.start, rows.stop - get_range_size(rows) % LANES)
    if can_fold and grid.spatial_size == 1 and grid.rows >= 256:
        if grid.channels < MAX_FOLDED_CHANNELS and grid.channels % LANES:
            add_narrow_rows(job, folded, channels, sums)
            rows.start = folded.stop
    add_sums(job, rows, channels, sums)


cdef void sum_channels_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ChannelSums* job = <ChannelSums*>shared_job
    sum_chunk(job, index // job.grid.channel_parts, get_task_channels(&job.grid, index))


cdef void merge_chunks(const ChannelSums* job, Range channels) noexcept nogil:
    cdef Py_ssize_t chunk, sum_index, channel, stride = job.grid.stride
    cdef double* total
    for sum_index in range(1 if job.kind == GRADIENT else 2):
        total = job.sums + sum_index * stride
        for chunk in range(1, job.grid.chunks):
            for channel in range(channels.start, channels.stop):
                total[channel] += total[chunk * 2 * stride + channel]


cdef void merge_chunks_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ChannelSums* job = <ChannelSums*>shared_job
    merge_chunks(job, partition_range(job.grid.channels, CHANNEL_ALIGNMENT, job.grid.channel_parts, index))


cdef void merge_chunks_parallel(Workspace* workspace, const ChannelSums* job) noexcept nogil:
    """Adds all chunks' sums to the first chunk's."""
    cdef ChannelSums parts = job[0]
    cdef size_t size_bytes = get_channel_sums_bytes(&job.grid)
    cdef int threads = choose_thread_count(workspace, 16.0 * size_bytes / CACHE_LINE)
    if threads > 1 and job.grid.chunks > 1:
        parts.grid.channel_parts = threads
        run_parallel(workspace, TaskSet(merge_chunks_task, &parts, threads), threads)
        return
    if job.grid.threads > 1:
        prefetch_all(job.sums, size_bytes)
    merge_chunks(job, Range(0, job.grid.channels))


cdef void sum_channels(Workspace* workspace, ChannelSums* job) noexcept nogil:
    run_parallel(workspace, make_grid_tasks(&job.grid, sum_channels_task, job), job.grid.threads)
    merge_chunks_parallel(workspace, job)
