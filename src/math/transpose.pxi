# Out-of-place matrix transposition.

from math.lanes cimport transpose_block
from simd.vector cimport LANES, real


cdef void transpose_matrix(
    const real* source, Py_ssize_t source_stride, Py_ssize_t rows, Py_ssize_t cols,
    real* target, Py_ssize_t target_stride,
) noexcept nogil:
    cdef Py_ssize_t row, col
    cdef const real* source_block
    cdef real* target_block
    for col from 0 <= col < cols by LANES:
        for row from 0 <= row < rows by LANES:
            source_block = source + row * source_stride + col
            target_block = target + col * target_stride + row
            if row + LANES <= rows and col + LANES <= cols:
                transpose_block(source_block, source_stride, LANES, LANES, target_block, target_stride, LANES)
            else:
                transpose_block(
                    source_block, source_stride, rows - row, cols - col, target_block, target_stride,
                    rows - row,
                )
