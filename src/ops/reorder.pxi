# Parallel C-ordered copies of transposed and strided arrays. NumPy copies those on one thread, unblocked.

from math.lanes cimport transpose
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, TaskSet, ceil_div, choose_thread_count, partition_range, run_parallel
from simd.vector cimport LANES, load_partial, real, store_partial, vec
# requires: math/transpose.pxi

cdef enum:
    REORDER_TILE_ROWS = 64      # a tile's rows and columns both span several cache lines
    REORDER_TILE_COLS = 256
    MAX_REORDER_AXES = 6

# The destination is contiguous along `cols`. The batch axes are those other than `rows` and `cols`.
cdef struct ReorderJob:
    const real* source
    real* destination
    Py_ssize_t rows
    Py_ssize_t cols
    Py_ssize_t source_row_stride
    Py_ssize_t destination_row_stride
    int col_axis_count          # above 1 only if `source_row_stride` is 1; the innermost comes first
    Py_ssize_t col_shape[MAX_REORDER_AXES]
    Py_ssize_t source_col_strides[MAX_REORDER_AXES]
    int batch_axis_count
    Py_ssize_t batch_shape[MAX_REORDER_AXES]
    Py_ssize_t source_batch_strides[MAX_REORDER_AXES]
    Py_ssize_t destination_batch_strides[MAX_REORDER_AXES]
    # Set by `run_reorder`:
    Py_ssize_t tile_count
    Py_ssize_t task_count


cdef inline void copy_strided(
    const real* source, Py_ssize_t stride, Py_ssize_t count, real* destination
) noexcept nogil:
    cdef Py_ssize_t i
    if stride == 1:
        for i from 0 <= i < count by LANES:
            store_partial(destination + i, load_partial(source + i, count - i), count - i)
    elif stride == 2:       # with a constant stride, the compiler shuffles whole vectors
        for i in range(count):
            destination[i] = source[2 * i]
    else:
        for i in range(count):
            destination[i] = source[i * stride]


cdef void transpose_tile_by_offsets(
    const ReorderJob* job, const real* source, Py_ssize_t rows, Range cols, real* destination
) noexcept nogil:
    """For contiguous source rows, and columns that span several axes."""
    cdef Py_ssize_t offsets[LANES]
    cdef Py_ssize_t indices[MAX_REORDER_AXES]
    cdef vec square[LANES]
    cdef Py_ssize_t row, col, offset = 0, quotient = cols.start
    cdef int axis, i
    for axis in range(job.col_axis_count):
        indices[axis] = quotient % job.col_shape[axis]
        offset += indices[axis] * job.source_col_strides[axis]
        quotient //= job.col_shape[axis]
    for col from cols.start <= col < cols.stop by LANES:
        for i in range(LANES):      # past the last column, the indices wrap around
            offsets[i] = offset
            for axis in range(job.col_axis_count):
                indices[axis] += 1
                offset += job.source_col_strides[axis]
                if indices[axis] < job.col_shape[axis]:
                    break
                indices[axis] = 0
                offset -= job.col_shape[axis] * job.source_col_strides[axis]
        for row from 0 <= row < rows by LANES:
            for i in range(LANES):
                square[i] = load_partial(source + offsets[i] + row, rows - row)
            transpose(square)
            for i in range(LANES):
                if row + i < rows:
                    store_partial(
                        destination + (row + i) * job.destination_row_stride + col - cols.start, square[i],
                        cols.stop - col,
                    )


cdef void reorder_tile(const ReorderJob* job, Py_ssize_t tile) noexcept nogil:
    cdef Py_ssize_t col_tiles = ceil_div(job.cols, REORDER_TILE_COLS)
    cdef Py_ssize_t row_tiles = ceil_div(job.rows, REORDER_TILE_ROWS)
    cdef Py_ssize_t col = tile % col_tiles * REORDER_TILE_COLS
    cdef Py_ssize_t row = tile // col_tiles % row_tiles * REORDER_TILE_ROWS
    cdef Py_ssize_t matrix = tile // (col_tiles * row_tiles)
    cdef const real* source = job.source + row * job.source_row_stride
    cdef real* destination = job.destination + row * job.destination_row_stride + col
    cdef int axis
    for axis in range(job.batch_axis_count):
        source += matrix % job.batch_shape[axis] * job.source_batch_strides[axis]
        destination += matrix % job.batch_shape[axis] * job.destination_batch_strides[axis]
        matrix //= job.batch_shape[axis]
    cdef Py_ssize_t rows = min(job.rows - row, <Py_ssize_t>REORDER_TILE_ROWS)
    cdef Py_ssize_t cols = min(job.cols - col, <Py_ssize_t>REORDER_TILE_COLS)
    if job.col_axis_count > 1:
        transpose_tile_by_offsets(job, source, rows, Range(col, col + cols), destination)
        return
    cdef Py_ssize_t col_stride = job.source_col_strides[0]
    source += col * col_stride
    if job.source_row_stride == 1:
        transpose_matrix(source, col_stride, cols, rows, destination, job.destination_row_stride)
        return
    for row in range(rows):
        copy_strided(
            source + row * job.source_row_stride, col_stride, cols,
            destination + row * job.destination_row_stride,
        )


cdef void reorder_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ReorderJob* job = <ReorderJob*>shared_job
    cdef Range tiles = partition_range(job.tile_count, 1, job.task_count, index)
    cdef Py_ssize_t tile
    for tile in range(tiles.start, tiles.stop):
        reorder_tile(job, tile)


cdef void run_reorder(Workspace* workspace, ReorderJob* job) noexcept nogil:
    cdef Py_ssize_t matrix_count = 1
    cdef int axis
    for axis in range(job.batch_axis_count):
        matrix_count *= job.batch_shape[axis]
    cdef int threads = choose_thread_count(workspace, 8.0 * matrix_count * job.rows * job.cols / LANES)
    job.tile_count = ceil_div(job.rows, REORDER_TILE_ROWS) * ceil_div(job.cols, REORDER_TILE_COLS)
    job.tile_count *= matrix_count
    job.task_count = min(job.tile_count, 4 * threads)
    run_parallel(workspace, TaskSet(reorder_task, job, job.task_count), threads)
