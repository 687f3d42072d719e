# PCA's two products: the scatter matrix of centered samples, and their projection.
#
# Both call the GEMM microkernel directly, because packing converts and centers the samples. The
# right operand is packed in slabs of three cache lines. That width is also a multiple of MR, so one
# packed copy serves as both operands of the scatter matrix.

from runtime.interface cimport SCRATCH_BYTES, Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, get_range_size, partition_range, partition_subrange,
    round_up, run_parallel,
)
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load_wide, load_widened, prefetch, prefetch_l2, real, store, store_wide, wide,
    wide_add,
)
# requires: gemm/microkernel.pxi gemm/plan.pxi ops/preprocessing/samples.pxi ops/preprocessing/transform.pxi

cdef enum:
    SLAB_COLS = 3 * CACHE_LINE_ELEMENTS
    SLAB_DEPTH = 512
    SLAB_ELEMENTS = SLAB_DEPTH * SLAB_COLS
    BAND_SLABS = 4              # resident in L2 while the other slabs stream
    PACKED_ROWS = 128
    PROJECTED_ROWS = 96
    PROJECTED_STRIDE = SLAB_DEPTH + CACHE_LINE_ELEMENTS    # avoids cache set conflicts

assert SAMPLE_BLOCK_BYTES + PROJECTED_ROWS * PROJECTED_STRIDE * sizeof(real) <= SCRATCH_BYTES

cdef struct ScatterJob:
    SampleMatrix x
    const real* terms           # centers, then residuals
    Py_ssize_t slab_count
    Py_ssize_t slice_count           # of the rows; each has its own totals
    Range rows                   # of this round: up to SLAB_DEPTH for each slice
    real* packed                # (slices, slabs, SLAB_ELEMENTS)
    double* totals              # (slices, side, side)
    Py_ssize_t side

cdef struct ProjectionJob:
    SampleMatrix x
    const real* terms
    const real* axes            # (slabs, x.cols, SLAB_COLS)
    real* y
    Py_ssize_t outputs
    Py_ssize_t task_count


cdef inline GemmTile make_slab_tile(
    Py_ssize_t depth, Py_ssize_t row_stride, Py_ssize_t k_stride
) noexcept nogil:
    cdef GemmTile tile
    memset(&tile, 0, sizeof(GemmTile))
    tile.depth, tile.run_depth = depth, choose_kr(depth)
    tile.a_row_stride, tile.a_k_stride = row_stride, k_stride
    tile.b_stride = SLAB_COLS
    return tile


cdef void multiply_slab(
    GemmTile* tile, const real* slab, Py_ssize_t cols, real* result, Py_ssize_t stride, bint accumulates
) noexcept nogil:
    cdef Py_ssize_t col, width = min(<Py_ssize_t>SLAB_COLS, <Py_ssize_t>NR)
    tile.c_stride = tile.addend_stride = stride
    for col from 0 <= col < cols by width:
        tile.cols = min(width, cols - col)
        tile.b = slab + col
        tile.c = result + col
        tile.addend = tile.c if accumulates else NULL
        run_microkernel(tile)


cdef void center_block(
    const SampleIterator* iterator, const real* terms, real* target, Py_ssize_t row_stride,
    Py_ssize_t slab_stride
) noexcept nogil:
    """`target` is the origin of the iterator's range. Rows are padded with zeros to a whole vector."""
    cdef Py_ssize_t row, col, i, width = get_range_size(iterator.cols), cols = iterator.matrix.cols
    cdef Py_ssize_t vector_end = width - width % SLAB_COLS
    cdef const real* x
    cdef real* destination
    terms += iterator.cols.start
    target += (iterator.cols.start - iterator.all_cols.start) // SLAB_COLS * slab_stride
    for row in range(iterator.rows.start, iterator.rows.stop):
        x = iterator.data + (row - iterator.rows.start) * iterator.stride
        destination = target + (row - iterator.all_rows.start) * row_stride
        for col from 0 <= col < vector_end by SLAB_COLS:
            for i from 0 <= i < SLAB_COLS by CACHE_LINE_ELEMENTS:
                prefetch(x + col + i + 2 * iterator.stride)
            for i from 0 <= i < SLAB_COLS by LANES:
                store(destination + i, load_centered(x + col + i, terms + col + i, cols, LANES))
            destination += slab_stride
        for col from vector_end <= col < width by LANES:
            store(destination + col - vector_end, load_centered(x + col, terms + col, cols, width - col))


cdef void pack_scatter_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ScatterJob* job = <ScatterJob*>shared_job
    cdef Py_ssize_t parts = SLAB_DEPTH // PACKED_ROWS, slice_index = index // parts
    cdef Range block = partition_subrange(job.rows, 1, job.slice_count, slice_index)
    cdef Range rows = partition_subrange(block, 1, parts, index % parts)
    cdef real* target = job.packed + slice_index * job.slab_count * SLAB_ELEMENTS
    target += (rows.start - block.start) * SLAB_COLS
    cdef SampleIterator iterator = make_sample_iterator(&job.x, rows, Range(0, job.x.cols), scratch)
    while load_next_block(&iterator):
        center_block(&iterator, job.terms, target, SLAB_COLS, SLAB_ELEMENTS)


cdef void scatter_slabs(
    const ScatterJob* job, Py_ssize_t slice_index, Py_ssize_t left, Py_ssize_t right, real* staging
) noexcept nogil:
    cdef const real* packed = job.packed + slice_index * job.slab_count * SLAB_ELEMENTS
    cdef GemmTile tile = make_slab_tile(
        get_range_size(partition_subrange(job.rows, 1, job.slice_count, slice_index)), 1, SLAB_COLS
    )
    cdef Py_ssize_t row, i, col, cols, height = min(<Py_ssize_t>SLAB_COLS, job.x.cols - left * SLAB_COLS)
    cdef double* totals
    cdef wide added
    for row from 0 <= row < height by MR:
        tile.rows = min(<Py_ssize_t>MR, height - row)
        tile.a = packed + left * SLAB_ELEMENTS + row
        cols = round_up(row + tile.rows, LANES) if left == right else SLAB_COLS
        totals = job.totals + (slice_index * job.side + left * SLAB_COLS + row) * job.side + right * SLAB_COLS
        for i in range(tile.rows):
            for col from 0 <= col < cols by 8:
                prefetch_l2(totals + i * job.side + col)
        multiply_slab(&tile, packed + right * SLAB_ELEMENTS, cols, staging, SLAB_COLS, False)
        for i in range(tile.rows):
            for col from 0 <= col < cols by LANES:
                added = load_widened(staging + i * SLAB_COLS + col)
                store_wide(totals + col, wide_add(load_wide(totals + col), added))
            totals += job.side


cdef inline Py_ssize_t count_scatter_tasks(const ScatterJob* job) noexcept nogil:
    """In one slice: each band of slabs, with each slab from the band's first on."""
    cdef Py_ssize_t bands = ceil_div(job.slab_count, BAND_SLABS)
    return bands * job.slab_count - BAND_SLABS * bands * (bands - 1) // 2


cdef void scatter_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ScatterJob* job = <ScatterJob*>shared_job
    cdef Py_ssize_t right, band = 0, slice_index = index // count_scatter_tasks(job)
    index %= count_scatter_tasks(job)
    while index >= job.slab_count - band:
        index -= job.slab_count - band
        band += BAND_SLABS
    for right in range(band, band + min(<Py_ssize_t>BAND_SLABS, index + 1)):
        scatter_slabs(job, slice_index, band + index, right, <real*>scratch)


cdef void scatter_samples(Workspace* workspace, ScatterJob* job) noexcept nogil:
    cdef Py_ssize_t round_index, round_count = ceil_div(job.x.rows, job.slice_count * SLAB_DEPTH)
    cdef int threads = choose_thread_count(
        workspace, 0.2 * job.x.rows / round_count * job.x.cols * job.side / LANES
    )
    for round_index in range(round_count):
        job.rows = partition_range(job.x.rows, 1, round_count, round_index)
        run_parallel(
            workspace, TaskSet(pack_scatter_task, job, job.slice_count * SLAB_DEPTH // PACKED_ROWS), threads
        )
        run_parallel(
            workspace, TaskSet(scatter_task, job, job.slice_count * count_scatter_tasks(job)), threads
        )


cdef void project_block(const ProjectionJob* job, Range rows, Range depth, char* scratch) noexcept nogil:
    cdef real* centered = <real*>(scratch + SAMPLE_BLOCK_BYTES)
    cdef SampleIterator iterator = make_sample_iterator(&job.x, rows, depth, scratch)
    while load_next_block(&iterator):
        center_block(&iterator, job.terms, centered, PROJECTED_STRIDE, SLAB_COLS)
    cdef GemmTile tile = make_slab_tile(get_range_size(depth), PROJECTED_STRIDE, 1)
    cdef Py_ssize_t row, col
    for col from 0 <= col < job.outputs by SLAB_COLS:
        for row from rows.start <= row < rows.stop by MR:
            tile.rows = min(<Py_ssize_t>MR, rows.stop - row)
            tile.a = centered + (row - rows.start) * PROJECTED_STRIDE
            multiply_slab(
                &tile, job.axes + col * job.x.cols + depth.start * SLAB_COLS,
                min(<Py_ssize_t>SLAB_COLS, job.outputs - col),
                job.y + row * job.outputs + col, job.outputs, depth.start > 0,
            )


cdef void project_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ProjectionJob* job = <ProjectionJob*>shared_job
    cdef Range rows = partition_range(job.x.rows, MR, job.task_count, index)
    cdef Py_ssize_t part, parts = ceil_div(job.x.cols, SLAB_DEPTH)
    for part in range(parts):
        project_block(job, rows, partition_range(job.x.cols, CACHE_LINE_ELEMENTS, parts, part), scratch)
