# The int8 product. Each row of x is quantized on its own, as `minimum + step * q` with q in [0, 127].
#
# Without a dot-product instruction, widening every product to int32 would take as long as the
# multiplication. So the products of INT8_GROUP_DEPTH terms are first summed in int16, 8 to a lane.
# fastnn._inference.int8 scales the weights so that no such sum can overflow or saturate. The integer
# sums are therefore exact, and equal on every instruction set.
#
# The weights are strips of INT8_STRIP_COLS columns, each laid out as (k / 4, columns, 4). After them
# come three padded vectors of floats: the columns' scales, their sums of weights, and the bias.

from libc.stdint cimport uint8_t

from math.lanes cimport pad_lanes, reduce_max, zero
from runtime.interface cimport CACHE_LINE, SCRATCH_BYTES, Workspace
from runtime.parallel cimport Range, ceil_div, get_next_range, get_range_size, round_up
from simd.int8 cimport (
    HAS_INT8_DOT, add_byte_dots, add_int16_lanes, add_int32_lanes, convert_int32_lanes, detect_int8_dot,
    keep_in_register, multiply_byte_pairs, splat_four_bytes, store_as_bytes, widen_pair_sums,
)
from simd.vector cimport (
    LANES, REAL_MAX, REAL_MIN, VECTOR_REGISTERS, as_bits, as_vec, get_first_lane, load, load_partial,
    mask_to_bits, multiply_add, not_equal, real, splat, vec, vec_max, vec_min,
)
# requires: gemm/fixed_order.pxi math/post_ops.pxi

cdef enum:
    INT8_GROUP_DEPTH = 16
    INT8_MAX_LEVEL = 127
    INT8_TILE_ROWS = 3 * VECTOR_REGISTERS // 16
    INT8_STRIP_VECTORS = 2 + VECTOR_REGISTERS // 16
    INT8_STRIP_COLS = INT8_STRIP_VECTORS * LANES
    INT8_CHUNK_ROWS = 96
    MAX_INT8_K = 65536

cdef struct RowScale:
    real minimum
    real step

cdef struct Int8Scratch:
    RowScale scales[INT8_CHUNK_ROWS]
    uint8_t levels[8 * MAX_INT8_K]

assert sizeof(Int8Scratch) <= SCRATCH_BYTES

# Quantized rows against one strip.
cdef struct Int8Strip:
    Py_ssize_t rows
    Py_ssize_t cols
    Py_ssize_t depth            # a multiple of INT8_GROUP_DEPTH
    const uint8_t* levels
    Py_ssize_t level_stride
    const RowScale* scales
    const real* weights         # four to an element
    const real* column_terms
    Py_ssize_t term_stride
    real* y
    Py_ssize_t y_stride
    real lower_bound

cdef bint has_int8_dot = HAS_INT8_DOT and detect_int8_dot()


cdef RowScale quantize_row(const real* x, Py_ssize_t size, uint8_t* levels) noexcept nogil:
    """Writes whole vectors. The step is NaN or infinite if an element is."""
    cdef vec low[4]
    cdef vec high[4]
    cdef vec value, first = splat(x[0]), flags = zero()
    cdef Py_ssize_t i, whole = size - size % (4 * LANES)
    cdef int j
    for j in range(4):
        low[j] = high[j] = first
    for i from 0 <= i < whole by 4 * LANES:
        for j in range(4):
            value = load(x + i + j * LANES)
            low[j], high[j] = vec_min(low[j], value), vec_max(high[j], value)
            flags = as_vec(as_bits(flags) | as_bits(value - value))
    for i from whole <= i < size by LANES:
        value = pad_lanes(load_partial(x + i, size - i), size - i, first)
        low[0], high[0] = vec_min(low[0], value), vec_max(high[0], value)
        flags = as_vec(as_bits(flags) | as_bits(value - value))
    cdef vec minimum = -reduce_max(-vec_min(vec_min(low[0], low[1]), vec_min(low[2], low[3])))
    cdef vec maximum = reduce_max(vec_max(vec_max(high[0], high[1]), vec_max(high[2], high[3])))
    cdef real step = get_first_lane(maximum - minimum) / INT8_MAX_LEVEL
    if mask_to_bits(not_equal(flags, zero())):
        step = NAN
    if not REAL_MIN <= step <= REAL_MAX:
        memset(levels, 0, size)
        return RowScale(get_first_lane(minimum), step)
    cdef vec inverse = splat(1 / step)
    for i from 0 <= i < size by LANES:
        value = pad_lanes(load_partial(x + i, size - i), size - i, first)
        store_as_bytes(levels + i, multiply_add(value - minimum, inverse, splat(0.5)))
    return RowScale(get_first_lane(minimum), step)


cdef inline void multiply_int8_tile(
    const Int8Strip* strip, Py_ssize_t row, Py_ssize_t col, int rows, int vectors, bint uses_dot
) noexcept nogil:
    cdef vec totals[INT8_TILE_ROWS][INT8_STRIP_VECTORS]
    cdef vec sums[INT8_TILE_ROWS][INT8_STRIP_VECTORS]
    cdef const uint8_t* levels = strip.levels + row * strip.level_stride
    cdef const real* weights = strip.weights + col
    cdef const real* terms
    cdef const RowScale* scales = strip.scales + row
    cdef vec results[INT8_TILE_ROWS]
    cdef vec x, w, value, scale, weight_sum, bias
    cdef Py_ssize_t k
    cdef int i, j, quad
    for i in range(rows):
        for j in range(vectors):
            totals[i][j] = zero()
    for k from 0 <= k < strip.depth by INT8_GROUP_DEPTH:
        for quad in range(INT8_GROUP_DEPTH // 4):
            for i in range(rows):
                x = splat_four_bytes(levels + i * strip.level_stride + k + 4 * quad)
                for j in range(vectors):
                    w = load(weights + j * LANES)
                    if uses_dot:
                        totals[i][j] = add_byte_dots(totals[i][j], x, w)
                    else:
                        value = multiply_byte_pairs(x, w)
                        sums[i][j] = keep_in_register(add_int16_lanes(sums[i][j], value) if quad else value)
            weights += INT8_STRIP_COLS
        if not uses_dot:
            for i in range(rows):
                for j in range(vectors):
                    totals[i][j] = add_int32_lanes(totals[i][j], widen_pair_sums(sums[i][j]))
    for j in range(vectors):
        terms = strip.column_terms + col + j * LANES
        scale, weight_sum, bias = load(terms), load(terms + strip.term_stride), load(
            terms + 2 * strip.term_stride
        )
        for i in range(rows):
            value = multiply_add(splat(scales[i].minimum), weight_sum, bias)
            value = multiply_add(convert_int32_lanes(totals[i][j]) * scale, splat(scales[i].step), value)
            results[i] = vec_max(splat(strip.lower_bound), value)
        store_vector_column(
            strip.y + row * strip.y_stride + col + j * LANES, strip.y_stride, results, rows,
            LANES if j < vectors - 1 else strip.cols - col - j * LANES,
        )


cdef inline void multiply_int8_rows(
    const Int8Strip* strip, Py_ssize_t row, int rows, bint uses_dot
) noexcept nogil:
    cdef Py_ssize_t col
    if strip.cols > INT8_STRIP_COLS - LANES:
        multiply_int8_tile(strip, row, 0, rows, INT8_STRIP_VECTORS, uses_dot)
        return
    for col from 0 <= col < strip.cols by LANES:
        multiply_int8_tile(strip, row, col, rows, 1, uses_dot)


cdef inline void multiply_int8_strip_with(const Int8Strip* strip, bint uses_dot) noexcept nogil:
    cdef Py_ssize_t row, whole = strip.rows - strip.rows % INT8_TILE_ROWS
    for row from 0 <= row < whole by INT8_TILE_ROWS:
        multiply_int8_rows(strip, row, INT8_TILE_ROWS, uses_dot)
    for row in range(whole, strip.rows):
        multiply_int8_rows(strip, row, 1, uses_dot)


cdef void multiply_int8_strip(Int8Strip strip) noexcept nogil:
    if HAS_INT8_DOT and has_int8_dot:
        multiply_int8_strip_with(&strip, True)
    else:
        multiply_int8_strip_with(&strip, False)


cdef void multiply_int8_block(
    const InferenceProduct* product, Range rows, Range cols, char* memory
) noexcept nogil:
    cdef Int8Scratch* scratch = <Int8Scratch*>memory
    cdef Range chunk = Range(0, rows.start)
    cdef Py_ssize_t row, col
    cdef Int8Strip strip
    strip.depth = round_up(product.k, INT8_GROUP_DEPTH)
    strip.level_stride = round_up(strip.depth, CACHE_LINE) | CACHE_LINE     # odd, to spread over cache sets
    strip.levels, strip.scales, strip.lower_bound = scratch.levels, scratch.scales, product.lower_bound
    strip.term_stride, strip.y_stride = round_up(product.n, INT8_STRIP_COLS), product.n
    cdef Py_ssize_t chunk_rows = min(<size_t>INT8_CHUNK_ROWS, sizeof(scratch.levels) // strip.level_stride)
    while chunk.stop < rows.stop:
        chunk = get_next_range(chunk, chunk_rows, rows)
        strip.rows = get_range_size(chunk)
        for row in range(strip.rows):
            scratch.scales[row] = quantize_row(
                product.x + (chunk.start + row) * product.k, product.k,
                scratch.levels + row * strip.level_stride
            )
        for col from cols.start <= col < cols.stop by INT8_STRIP_COLS:
            strip.cols = min(<Py_ssize_t>INT8_STRIP_COLS, cols.stop - col)
            strip.weights = product.weights.data + col * strip.depth // 4
            strip.column_terms = product.weights.data + strip.term_stride * strip.depth // 4 + col
            strip.y = product.y + chunk.start * product.n + col
            multiply_int8_strip(strip)
        apply_post_ops_to_block(&product.post_ops, product.y, product.n, chunk, cols)


cdef void run_int8_product(Workspace* workspace, InferenceProduct* product) noexcept nogil:
    """`k` is at most MAX_INT8_K. The packed weights include the bias."""
    product.multiply_block, product.panel_cols = multiply_int8_block, INT8_STRIP_COLS
    run_inference_product(
        workspace, product, (0.2 * product.m + 0.6) * product.k * ceil_div(product.n, LANES)
    )
