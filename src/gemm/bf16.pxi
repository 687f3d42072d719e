# Packing for bf16 products, in which two terms that are adjacent along k share one lane.
#
# A pair is as wide as a `real`, so the packed layouts are those of pack.pxi, with the depth counted in
# pairs. For an odd depth, the last pair's second term is 0 in both operands.

from math.activation_gradient cimport make_identity_gradient
from math.lanes cimport zero
from runtime.enums cimport IDENTITY
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport (
    HAS_BF16, LANES, detect_fast_bf16, likely, pack_bf16_adjacent, pack_bf16_interleaved, real, store, vec,
)
# requires: gemm/args.pxi gemm/microkernel.pxi gemm/pack.pxi gemm/target_table.pxi

cdef bint has_fast_bf16 = HAS_BF16 and detect_fast_bf16()


cdef inline Py_ssize_t count_pairs(Py_ssize_t depth) noexcept nogil:
    return (depth + 1) >> 1


cdef inline vec load_adjacent_pairs(const Lines* lines, Py_ssize_t offset, Py_ssize_t count) noexcept nogil:
    """Converts min(count, 2 * LANES) contiguous elements."""
    return pack_bf16_adjacent(
        load_line(lines, offset, count),
        load_line(lines, offset + LANES, count - LANES) if likely(count > LANES) else zero(),
    )


cdef inline void pair_within_lines(Lines lines, real* target) noexcept nogil:
    """Converts lines that run along k to rows that are PACKED_A_STRIDE apart."""
    cdef Py_ssize_t line, k, offset, tail = lines.length % (2 * LANES)
    for line in range(lines.count):
        offset = line * lines.stride
        for k from 0 <= k < lines.length - tail by 2 * LANES:
            store(target + (k >> 1), load_adjacent_pairs(&lines, offset + k, 2 * LANES))
        if tail:
            k = lines.length - tail
            store(target + (k >> 1), load_adjacent_pairs(&lines, offset + k, tail))
        target += PACKED_A_STRIDE


cdef inline vec load_interleaved_pairs(
    const Lines* lines, Py_ssize_t line, Py_ssize_t start, Py_ssize_t lane_count
) noexcept nogil:
    cdef Py_ssize_t offset = line * lines.stride + start
    return pack_bf16_interleaved(
        load_line(lines, offset, lane_count),
        load_line(lines, offset + lines.stride, lane_count) if likely(line + 1 < lines.count) else zero(),
    )


cdef inline void pair_across_lines(Lines lines, real* target, Py_ssize_t panel_width) noexcept nogil:
    """Like `copy_lines`, but merges each two lines into one line of pairs."""
    cdef Py_ssize_t line, start, i, panel_size = count_pairs(lines.count) * panel_width
    cdef real* panel
    for line from 0 <= line < lines.count by 2:
        panel, start = target + (line >> 1) * panel_width, 0
        while start + panel_width <= lines.length:
            for i from 0 <= i < panel_width by LANES:
                store(panel + i, load_interleaved_pairs(&lines, line, start + i, LANES))
            start += panel_width
            panel += panel_size
        for i from 0 <= i < lines.length - start by LANES:
            store(panel + i, load_interleaved_pairs(&lines, line, start + i, lines.length - start - i))


cdef PackedA pack_a_bf16(const GemmOperand* a, Range rows, Range depth, real* buffer) noexcept nogil:
    cdef Lines lines = get_lines(a, rows, depth)
    if a.col_stride == 1:
        if has_activation_gradient(a):
            pair_within_lines(lines, buffer)
        else:
            pair_within_lines(specialize_lines(lines, IDENTITY), buffer)
        return PackedA(buffer, PACKED_A_STRIDE, 1, MR * PACKED_A_STRIDE)
    if has_activation_gradient(a):
        pair_across_lines(lines, buffer, MC)
    else:
        pair_across_lines(specialize_lines(lines, IDENTITY), buffer, MC)
    return PackedA(buffer, 1, MC, MR)


cdef void pack_b_panels_bf16(
    const GemmOperand* b, Range depth, Range cols, real* panels, real* buffer
) noexcept nogil:
    """`buffer` is scratch of LANES * PACKED_A_STRIDE elements."""
    if b.col_stride == 1:
        if has_activation_gradient(b):
            pair_across_lines(get_lines(b, depth, cols), panels, NR)
        else:
            pair_across_lines(specialize_lines(get_lines(b, depth, cols), IDENTITY), panels, NR)
        return
    # Converting the columns first halves the data to transpose.
    cdef GemmOperand columns = transpose_operand(b[0])
    cdef Py_ssize_t col, count, pair_count = count_pairs(get_range_size(depth))
    for col from 0 <= col < get_range_size(cols) by LANES:
        count = min(<Py_ssize_t>LANES, get_range_size(cols) - col)
        pack_a_bf16(&columns, Range(cols.start + col, cols.start + col + count), depth, buffer)
        transpose_lines(
            Lines(buffer, make_identity_gradient(), 0, PACKED_A_STRIDE, count, pair_count),
            panels + col // NR * NR * pair_count + col % NR, NR,
        )
