# Row statistics of layer norm and RMS norm. Up to LANES rows form a group, with one row per lane.
#
# Every pass takes a tile of rows at a time, which share its loop overhead and its per-column operands.

from libc.math cimport NAN, fabs, fmax, frexp, hypot, isfinite, ldexp, sqrt

from math.cache_policy cimport CACHE_DEFAULT, CACHE_PREFETCH, CACHE_STREAM, CachePolicy, should_stream
from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.lanes cimport pad_lanes, reduce_sum_each, zero
from runtime.interface cimport Workspace
from runtime.parallel cimport choose_thread_count
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, IS_FLOAT32, LANES, REAL_MAX, less, likely, load, load_partial, mask, mask_to_bits,
    multiply_add, narrow, prefetch, prefetch_for_write, real, splat, store, vec, vec_abs, vec_max, vec_sqrt,
    widen, zero_unless,
)

cdef enum:
    NORM_GROUP_BYTES = 16 * 1024        # of x, so that a group's second pass reads from L1
    NORM_TILE_ROWS = 2
    NORM_BLOCK_SIZE = 64 * LANES        # elements that are summed without compensation
    NORM_MAX_SHIFT_COUNT = 4
    NORM_PREFETCH_BYTES = 4 << 20       # of x; within L3, the hardware prefetchers alone are faster

# normalized = (x - shift) * inverse_std + offset. Two terms hold a mean that `real` cannot.
cdef struct RowStatistics:
    real shift
    real inverse_std
    real offset

cdef struct LayerNormArgs:
    Py_ssize_t rows
    Py_ssize_t width
    bint centered               # False for RMS norm
    const real* x
    const real* gamma           # or NULL
    RowStatistics* statistics   # one per row; forward writes them unless this is NULL

cdef struct VectorPair:
    vec first
    vec second


cdef inline Py_ssize_t get_norm_group_size(Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t tile_count = NORM_GROUP_BYTES // (NORM_TILE_ROWS * width * <Py_ssize_t>sizeof(real))
    return min(<Py_ssize_t>LANES, max(1, tile_count) * NORM_TILE_ROWS)


cdef inline void add_partial_sums(CompensatedSum* totals, VectorPair sums) noexcept nogil:
    add_partial_sum(&totals[0], widen(sums.first))
    add_partial_sum(&totals[1], widen(sums.second))


cdef inline VectorPair get_compensated_sums(const CompensatedSum* totals) noexcept nogil:
    return VectorPair(narrow(get_compensated_sum(&totals[0])), narrow(get_compensated_sum(&totals[1])))


cdef inline void add_row_moments(
    int row_count, const real* x, Py_ssize_t width, Py_ssize_t lane_count, const real* shifts,
    VectorPair* moments,
) noexcept nogil:
    cdef vec deviation
    cdef int row
    for row in range(row_count):
        deviation = load_partial(x + row * width, lane_count) - splat(shifts[row])
        deviation = pad_lanes(deviation, lane_count, zero())
        moments[row].first = moments[row].first + deviation
        moments[row].second = multiply_add(deviation, deviation, moments[row].second)


cdef inline void sum_block_moments(
    int row_count, const real* x, Py_ssize_t width, Py_ssize_t size, const real* shifts, VectorPair* moments
) noexcept nogil:
    """For each row, the lane-wise sums of x - shift and of its square over the first `size` columns."""
    cdef VectorPair even[NORM_TILE_ROWS]
    cdef VectorPair odd[NORM_TILE_ROWS]
    cdef Py_ssize_t i = 0
    cdef int row
    for row in range(row_count):
        even[row] = odd[row] = VectorPair(zero(), zero())
    while i + 2 * LANES <= size:
        add_row_moments(row_count, x + i, width, LANES, shifts, even)
        add_row_moments(row_count, x + i + LANES, width, LANES, shifts, odd)
        i += 2 * LANES
    if i + LANES <= size:
        add_row_moments(row_count, x + i, width, LANES, shifts, even)
        i += LANES
    if i < size:
        add_row_moments(row_count, x + i, width, <size_t>size % LANES, shifts, odd)
    for row in range(row_count):
        moments[row] = VectorPair(even[row].first + odd[row].first, even[row].second + odd[row].second)


cdef inline void sum_tile_moments(
    int row_count, const real* x, Py_ssize_t width, const real* shifts, vec* sums, vec* squares
) noexcept nogil:
    cdef VectorPair moments[NORM_TILE_ROWS]
    cdef CompensatedSum totals[NORM_TILE_ROWS][2]
    cdef Py_ssize_t start, size
    cdef int row
    if width <= NORM_BLOCK_SIZE:
        sum_block_moments(row_count, x, width, width, shifts, moments)
    else:
        for row in range(row_count):
            totals[row][0] = totals[row][1] = make_compensated_sum()
        for start from 0 <= start < width by NORM_BLOCK_SIZE:
            size = min(width - start, <Py_ssize_t>NORM_BLOCK_SIZE)
            sum_block_moments(row_count, x + start, width, size, shifts, moments)
            for row in range(row_count):
                add_partial_sums(totals[row], moments[row])
        for row in range(row_count):
            moments[row] = get_compensated_sums(totals[row])
    for row in range(row_count):
        sums[row], squares[row] = moments[row].first, moments[row].second


cdef RowStatistics compute_scaled_statistics(
    const real* x, Py_ssize_t width, bint centered, double eps
) noexcept nogil:
    """For a row whose squares overflow or underflow: works in float64, on x scaled by a power of 2."""
    cdef double largest = 0, shift = 0, mean = 0, variance = 0, deviation
    cdef Py_ssize_t i, _
    cdef int exponent
    for i in range(width):
        if not isfinite(x[i]):
            return RowStatistics(0, NAN, NAN)
        largest = fmax(largest, fabs(x[i]))
    frexp(largest, &exponent)
    for _ in range(3 if centered else 0):
        shift, mean = <real>(shift + mean), 0
        for i in range(width):
            mean += ldexp(x[i], -exponent) - shift
        mean /= width
    for i in range(width):
        deviation = ldexp(x[i], -exponent) - shift - mean
        variance += deviation * deviation
    cdef double inverse_std = min(1 / hypot(ldexp(sqrt(variance / width), exponent), sqrt(eps)), REAL_MAX)
    return RowStatistics(ldexp(shift, exponent), inverse_std, -ldexp(mean, exponent) * inverse_std)


cdef inline void compute_group_statistics(
    const real* x, Py_ssize_t row_count, Py_ssize_t width, bint centered, double eps,
    RowStatistics* statistics,
) noexcept nogil:
    """One pass, unless a row's mean is large beside its spread: then it is repeated about that mean."""
    cdef vec sums[LANES]
    cdef vec squares[LANES]
    cdef real shifts[LANES]
    cdef real inverse_stds[LANES]
    cdef real offsets[LANES]
    cdef vec mean = zero(), variance = zero()
    cdef mask cancels
    cdef Py_ssize_t row
    cdef int attempt
    store(shifts, zero())
    for row in range(LANES):
        sums[row] = squares[row] = zero()
    for attempt in range(NORM_MAX_SHIFT_COUNT):
        row = 0
        while row + NORM_TILE_ROWS <= row_count:
            sum_tile_moments(NORM_TILE_ROWS, x + row * width, width, shifts + row, sums + row, squares + row)
            row += NORM_TILE_ROWS
        if row < row_count:
            sum_tile_moments(1, x + row * width, width, shifts + row, sums + row, squares + row)
        if centered:
            mean = reduce_sum_each(sums) / splat(width)
        variance = multiply_add(-mean, mean, reduce_sum_each(squares) / splat(width))
        cancels = less(variance + variance, mean * mean)
        if likely(mask_to_bits(cancels) == 0) or attempt == NORM_MAX_SHIFT_COUNT - 1:
            break
        store(shifts, load(shifts) + zero_unless(cancels, mean))
    cdef vec inverse_std = splat(1) / vec_sqrt(vec_max(zero(), variance) + splat(eps))
    store(inverse_stds, inverse_std)
    store(offsets, -mean * inverse_std)
    cdef unsigned in_range = (
        mask_to_bits(less(vec_abs(variance), splat(REAL_MAX)))
        & mask_to_bits(less(inverse_std, splat(1e15 if IS_FLOAT32 else 1e145)))
    )
    for row in range(row_count):
        if likely(in_range >> row & 1):
            statistics[row] = RowStatistics(shifts[row], inverse_stds[row], offsets[row])
        else:
            statistics[row] = compute_scaled_statistics(x + row * width, width, centered, eps)


cdef inline vec normalize_vector(vec x, RowStatistics statistics) noexcept nogil:
    return multiply_add(x - splat(statistics.shift), splat(statistics.inverse_std), splat(statistics.offset))


# A vector of `width` elements, or a constant: then `index_mask` is 0, and the loops need no branch.
cdef struct OptionalVector:
    const real* data
    Py_ssize_t index_mask


cdef inline OptionalVector make_optional_vector(const real* data, real default, real* storage) noexcept nogil:
    """`storage` holds LANES elements."""
    if data != NULL:
        return OptionalVector(data, -1)
    store(storage, splat(default))
    return OptionalVector(storage, 0)


cdef inline vec load_optional(OptionalVector vector, Py_ssize_t index, Py_ssize_t count) noexcept nogil:
    return load_partial(vector.data + (index & vector.index_mask), count)


cdef inline void prefetch_tile(int row_count, const real* tile, Py_ssize_t column) noexcept nogil:
    """Over all vectors of columns, this covers the tile's rows in address order."""
    cdef Py_ssize_t line
    for line from 0 <= line < row_count * LANES by CACHE_LINE_ELEMENTS:
        prefetch(tile + row_count * column + line)


cdef inline void prefetch_result_tile(int row_count, const real* tile, Py_ssize_t column) noexcept nogil:
    cdef Py_ssize_t line
    for line from 0 <= line < row_count * LANES by CACHE_LINE_ELEMENTS:
        prefetch_for_write(tile + row_count * column + line)


cdef inline int choose_norm_threads(Workspace* workspace, const LayerNormArgs* args) noexcept nogil:
    """Alike in both directions, so that backward finds x in each core's own cache."""
    return choose_thread_count(workspace, args.rows * (50 + 11.0 * args.width / LANES))


cdef inline CachePolicy choose_norm_cache_policy(
    const LayerNormArgs* args, const real* result, const real* source, bint is_read_again
) noexcept nogil:
    cdef Py_ssize_t size = args.rows * args.width
    if should_stream(result, size, source, 3) and not (is_read_again or args.width % LANES):
        return CACHE_STREAM
    return CACHE_PREFETCH if size * sizeof(real) >= NORM_PREFETCH_BYTES else CACHE_DEFAULT
