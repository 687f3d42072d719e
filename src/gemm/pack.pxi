# Copies blocks of an operand into scratch, in the layout that the kernels read.
#
# A "line" is a row of a row-major operand or a column of a column-major one.

from math.activation_gradient cimport ActivationGradient, load_gradient
from math.lanes cimport transpose, zero
from runtime.enums cimport Activation, IDENTITY, RELU
from runtime.parallel cimport Range, ceil_div, get_range_size
from simd.vector cimport CACHE_LINE_ELEMENTS, LANES, likely, prefetch, prefetch_l2, real, store, vec
# requires: gemm/args.pxi gemm/microkernel.pxi gemm/target_table.pxi

cdef enum:
    PACKED_A_STRIDE = KC + LANES        # not a power of two, to avoid cache set conflicts
    PREFETCH_LINE_DISTANCE = 12         # for lines too short for the hardware prefetchers
    L1_OPERAND_BYTES = 24 * 1024        # fixed, because the choice of method depends on these two
    UNCACHED_OPERAND_BYTES = 3 * 1024 * 1024

# A block of A as the microkernel reads it.
cdef struct PackedA:
    const real* data
    Py_ssize_t row_stride
    Py_ssize_t k_stride
    Py_ssize_t tile_stride              # from one group of MR rows to the next

# `count` lines of `length` elements, which start at data + offset and are `stride` apart.
cdef struct Lines:
    const real* data
    ActivationGradient activation_gradient
    Py_ssize_t offset
    Py_ssize_t stride
    Py_ssize_t count
    Py_ssize_t length


cdef inline bint fits_l1_cache(Py_ssize_t size) noexcept nogil:
    return size * sizeof(real) <= L1_OPERAND_BYTES


cdef inline bint exceeds_cache(Py_ssize_t size) noexcept nogil:
    return size * sizeof(real) >= UNCACHED_OPERAND_BYTES


cdef inline bint should_prefetch_operand(Py_ssize_t size) noexcept nogil:
    """Prefetching gains 15% on an operand in main memory, and loses 4% on a cached one."""
    return size * <Py_ssize_t>sizeof(real) >= gemm_target.min_prefetch_bytes


cdef inline Lines get_lines(const GemmOperand* source, Range rows, Range cols) noexcept nogil:
    cdef Py_ssize_t offset = rows.start * source.row_stride + cols.start * source.col_stride
    cdef Py_ssize_t stride = source.row_stride
    if source.col_stride != 1:
        rows, cols, stride = cols, rows, source.col_stride
    return Lines(
        source.data, source.activation_gradient, offset, stride, get_range_size(rows), get_range_size(cols)
    )


cdef inline Lines specialize_lines(Lines lines, Activation activation) noexcept nogil:
    """Returns `lines` with its activation replaced by an equal compile-time constant."""
    lines.activation_gradient.activation = activation
    return lines


cdef inline vec load_line(const Lines* lines, Py_ssize_t offset, Py_ssize_t lane_count) noexcept nogil:
    return load_gradient(lines.data, &lines.activation_gradient, lines.offset + offset, lane_count)


cdef inline void copy_lines_specialized(Lines lines, real* target, Py_ssize_t panel_width) noexcept nogil:
    cdef Py_ssize_t line, start, i, offset, panel_size = lines.count * panel_width
    cdef real* panel
    for line in range(lines.count):
        offset, panel, start = line * lines.stride, target + line * panel_width, 0
        while start + panel_width < lines.length:
            for i from 0 <= i < panel_width by LANES:
                store(panel + i, load_line(&lines, offset + start + i, LANES))
            start += panel_width
            panel += panel_size
        i = 0
        while start + i + LANES <= lines.length:
            store(panel + i, load_line(&lines, offset + start + i, LANES))
            i += LANES
        if start + i < lines.length:
            store(panel + i, load_line(&lines, offset + start + i, lines.length & (LANES - 1)))


cdef inline void copy_lines(Lines lines, real* target, Py_ssize_t panel_width) noexcept nogil:
    """Copies the lines into consecutive (count, panel_width) panels, zero-padded to a whole vector."""
    if lines.activation_gradient.activation == IDENTITY:
        copy_lines_specialized(specialize_lines(lines, IDENTITY), target, panel_width)
    elif lines.activation_gradient.activation == RELU:
        copy_lines_specialized(specialize_lines(lines, RELU), target, panel_width)
    else:
        copy_lines_specialized(lines, target, panel_width)


cdef inline void transpose_square(
    const Lines* lines, Py_ssize_t offset, Py_ssize_t count, Py_ssize_t length, real* target,
    Py_ssize_t target_stride,
) noexcept nogil:
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        square[i] = load_line(lines, offset + i * lines.stride, length) if likely(i < count) else zero()
    transpose(square)
    for i in range(LANES):
        if i < length:
            store(target + i * target_stride, square[i])


cdef inline void transpose_whole_squares(
    Lines lines, Py_ssize_t line, real* target, Py_ssize_t target_stride
) noexcept nogil:
    cdef Py_ssize_t k
    for k from 0 <= k <= lines.length - LANES by LANES:
        transpose_square(
            &lines, line * lines.stride + k, LANES, LANES, target + k * target_stride + line, target_stride
        )


cdef void transpose_lines(Lines lines, real* target, Py_ssize_t target_stride) noexcept nogil:
    """Copies each line to a column of `target`, whose rows are zero-padded to a whole vector."""
    cdef Activation activation = lines.activation_gradient.activation
    cdef Py_ssize_t line, k, start
    for line from 0 <= line < lines.count by LANES:
        start = 0
        if line + LANES <= lines.count and (activation == IDENTITY or activation == RELU):
            start = lines.length - lines.length % LANES
            if activation == IDENTITY:
                transpose_whole_squares(specialize_lines(lines, IDENTITY), line, target, target_stride)
            else:
                transpose_whole_squares(specialize_lines(lines, RELU), line, target, target_stride)
        for k from start <= k < lines.length by LANES:
            transpose_square(
                &lines, line * lines.stride + k, lines.count - line, lines.length - k,
                target + k * target_stride + line, target_stride,
            )


cdef inline void pack_b_panels(
    const GemmOperand* b, Range depth, Range cols, real* panels, Py_ssize_t panel_cols
) noexcept nogil:
    """Packs a block into row-major panels of `panel_cols` columns, zero-padded to a whole vector."""
    cdef Py_ssize_t col
    if b.col_stride == 1:
        copy_lines(get_lines(b, depth, cols), panels, panel_cols)
        return
    for col from cols.start <= col < cols.stop by panel_cols:
        transpose_lines(
            get_lines(b, depth, Range(col, min(col + panel_cols, cols.stop))),
            panels + (col - cols.start) * get_range_size(depth), panel_cols,
        )


cdef void pack_block(
    const GemmOperand* source, Range rows, Range cols, real* target, Py_ssize_t stride
) noexcept nogil:
    """Packs a block in row-major order, with rows `stride` apart."""
    pack_b_panels(source, rows, cols, target, stride)


cdef inline void interleave_lines(Lines lines, real* target) noexcept nogil:
    """Copies the lines into (count, MR) panels. Each store's excess lanes are overwritten by the next."""
    cdef Py_ssize_t line, start, offset
    cdef real* panel
    cdef int i
    for line in range(lines.count):
        offset, panel = line * lines.stride, target + line * MR
        for start from 0 <= start < lines.length + CACHE_LINE_ELEMENTS - 1 by CACHE_LINE_ELEMENTS:
            prefetch(lines.data + lines.offset + offset + PREFETCH_LINE_DISTANCE * lines.stride + start)
        for start from 0 <= start < lines.length by MR:
            for i from 0 <= i < MR by LANES:
                if i == 0 or start + i < lines.length:
                    store(panel + i, load_line(&lines, offset + start + i, lines.length - start - i))
            panel += MR * PACKED_A_STRIDE


cdef inline bint should_pack_a(const GemmOperand* a, Py_ssize_t depth) noexcept nogil:
    return has_activation_gradient(a) or (a.col_stride != 1 and not fits_l1_cache(depth * a.col_stride))


cdef PackedA copy_a(const GemmOperand* a, Range rows, Range depth, real* buffer) noexcept nogil:
    cdef Lines lines = get_lines(a, rows, depth)
    if a.col_stride == 1:
        pack_block(a, rows, depth, buffer, PACKED_A_STRIDE)
        return PackedA(buffer, PACKED_A_STRIDE, 1, MR * PACKED_A_STRIDE)
    if not gemm_target.interleaves_a:
        copy_lines(lines, buffer, MC)
        return PackedA(buffer, 1, MC, MR)
    if has_activation_gradient(a):
        interleave_lines(lines, buffer)
    else:
        interleave_lines(specialize_lines(lines, IDENTITY), buffer)
    return PackedA(buffer, 1, MR, MR * PACKED_A_STRIDE)


cdef inline PackedA pack_a(const GemmOperand* a, Range rows, Range depth, real* buffer) noexcept nogil:
    """Returns a block of A, which is copied to `buffer` (at most MC rows) if `should_pack_a`."""
    if should_pack_a(a, get_range_size(depth)):
        return copy_a(a, rows, depth, buffer)
    return PackedA(
        a.data + rows.start * a.row_stride + depth.start * a.col_stride, a.row_stride, a.col_stride,
        MR * a.row_stride,
    )


# Prefetches a block into L2 in several steps, between the computations that precede its use.
cdef struct Prefetcher:
    Lines lines
    Py_ssize_t lines_per_step


cdef inline Prefetcher make_prefetcher(
    const GemmOperand* source, Py_ssize_t source_size, Range rows, Range cols, Py_ssize_t step_count
) noexcept nogil:
    cdef Prefetcher prefetcher = Prefetcher(get_lines(source, rows, cols), 0)
    if should_prefetch_operand(source_size):
        prefetcher.lines_per_step = ceil_div(prefetcher.lines.count, step_count)
    return prefetcher


cdef inline void advance_prefetcher(Prefetcher* prefetcher) noexcept nogil:
    cdef Lines* lines = &prefetcher.lines
    cdef Py_ssize_t _, i, count = min(lines.count, prefetcher.lines_per_step)
    for _ in range(count):
        for i from lines.offset <= i < lines.offset + lines.length by CACHE_LINE_ELEMENTS:
            prefetch_l2(lines.data + i)
            if lines.activation_gradient.activation != IDENTITY:
                prefetch_l2(lines.activation_gradient.output + i)
        lines.offset += lines.stride
    lines.count -= count
