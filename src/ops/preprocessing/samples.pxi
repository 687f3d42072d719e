# Iterates over a sample matrix in row-major blocks. uint8 and column-major input is converted block
# by block in scratch memory, so results are bitwise identical for all layouts.

from libc.stdint cimport uint8_t

from runtime.parallel cimport Range, get_next_range, get_range_size
from simd.vector cimport real
# requires: math/transpose.pxi

cdef enum:
    SAMPLE_SWEEP_ROWS = 8           # concurrent row streams, within the hardware prefetcher's limit
    FOLDED_ROWS = 16            # short rows are concatenated to fill vectors
    TALL_BLOCK_ROWS = SAMPLE_SWEEP_ROWS * FOLDED_ROWS
    TALL_BLOCK_COLS = 240
    WIDE_BLOCK_COLS = 16 * TALL_BLOCK_COLS
    SAMPLE_BLOCK_BYTES = TALL_BLOCK_ROWS * TALL_BLOCK_COLS * 8

cdef struct SampleMatrix:
    const void* data
    Py_ssize_t rows
    Py_ssize_t cols
    bint is_uint8
    Py_ssize_t col_stride         # 1 in C order; otherwise the matrix is column-major

cdef struct SampleIterator:
    const SampleMatrix* matrix
    Range all_rows
    Range all_cols
    real* staging
    Range rows                   # the current block
    Range cols
    const real* data
    Py_ssize_t stride


cdef inline Py_ssize_t get_fold_factor(const SampleMatrix* matrix) noexcept nogil:
    return FOLDED_ROWS if matrix.cols < 64 and matrix.rows >= TALL_BLOCK_ROWS else 1


cdef inline SampleIterator make_sample_iterator(
    const SampleMatrix* matrix, Range rows, Range cols, char* scratch
) noexcept nogil:
    """Uses the first SAMPLE_BLOCK_BYTES of `scratch`."""
    return SampleIterator(
        matrix, rows, cols, <real*>scratch,
        Range(rows.start, rows.start), Range(cols.stop, cols.stop), NULL, 0,
    )


cdef void convert_uint8(const uint8_t* source, real* target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        target[i] = source[i]


cdef bint load_next_block(SampleIterator* iterator) noexcept nogil:
    cdef const SampleMatrix* matrix = iterator.matrix
    cdef bint is_tall = matrix.col_stride != 1 or matrix.cols <= TALL_BLOCK_COLS
    if iterator.cols.stop == iterator.all_cols.stop:
        if iterator.rows.stop == iterator.all_rows.stop:
            return False
        iterator.rows = get_next_range(
            iterator.rows, TALL_BLOCK_ROWS if is_tall else SAMPLE_SWEEP_ROWS, iterator.all_rows
        )
        iterator.cols.stop = iterator.all_cols.start
    iterator.cols = get_next_range(
        iterator.cols, TALL_BLOCK_COLS if is_tall else WIDE_BLOCK_COLS, iterator.all_cols
    )

    cdef Py_ssize_t row, height = get_range_size(iterator.rows), width = get_range_size(iterator.cols)
    cdef Py_ssize_t offset = iterator.rows.start * matrix.cols + iterator.cols.start
    iterator.data, iterator.stride = iterator.staging, width
    if matrix.col_stride != 1:
        offset = iterator.cols.start * matrix.col_stride + iterator.rows.start
        transpose_matrix(
            <const real*>matrix.data + offset, matrix.col_stride, width, height, iterator.staging, width
        )
    elif not matrix.is_uint8:
        iterator.data, iterator.stride = <const real*>matrix.data + offset, matrix.cols
    elif width == matrix.cols:
        convert_uint8(<const uint8_t*>matrix.data + offset, iterator.staging, height * width)
    else:
        for row in range(height):
            convert_uint8(
                <const uint8_t*>matrix.data + offset + row * matrix.cols, iterator.staging + row * width,
                width
            )
    return True
