# The single-threaded loops of the per-channel sums.
#
# With spatial_size == 1 a vector holds adjacent channels; otherwise it runs along one channel's plane.
# MOMENTS and COVARIANCE add at most 16 centered terms in `real` before they convert to float64:
# converting each term would take twice the time that L2 needs to deliver it.

from math.activation_gradient cimport ActivationGradient, load_gradient
from math.cache_policy cimport PREFETCH_DISTANCE
from math.channel_grid cimport ChannelGrid
from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.lanes cimport pad_lanes, zero
from runtime.enums cimport Activation, IDENTITY, RELU
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load_partial, load_wide, load_widened, multiply_add, prefetch, real, splat,
    store_wide, vec, wide, wide_add, wide_fma, wide_reduce_sum, wide_sub, wide_zero, widen,
)

cdef enum ChannelSumKind:
    GRADIENT            # first = sum(dy), in float64
    MOMENTS             # first = sum(x - center), second = sum((x - center) ** 2); not for planes
    WEIGHTED_MOMENTS    # MOMENTS in float64, with each term multiplied by its row's weight
    COVARIANCE          # first = sum(dy - dy_center), second = sum((dy - dy_center) * normalized x)
    MASKED_COVARIANCE   # COVARIANCE without the rows of weight 0

cdef enum:
    MAX_TILE_VECTORS = 4
    PLANE_TILE_ROWS = 32
    PLANE_BLOCK_SIZE = 32 * LANES       # two accumulators of 16 terms

# The per-channel and per-row inputs of every kind but GRADIENT.
cdef struct ChannelTerms:
    const real* center
    const real* dy_center               # covariances only, as is `inverse_std`
    const real* inverse_std
    const double* row_weights           # NULL means 1
    double weight_scale                 # multiplies `row_weights`

cdef struct ChannelSums:
    ChannelSumKind kind
    ChannelGrid grid
    const real* x
    const real* dy
    ActivationGradient activation_gradient
    const ChannelTerms* terms
    double* sums                        # (chunks, 2, stride); the totals replace the first chunk

# The registers of one vector of channels. Each kind uses only some fields.
cdef struct Accumulator:
    vec center
    vec dy_center
    vec inverse_std
    vec first
    vec second
    wide wide_first                     # planes always use this in place of `first`
    wide wide_second


cdef inline bint is_covariance(ChannelSumKind kind) noexcept nogil:
    return kind == COVARIANCE or kind == MASKED_COVARIANCE


cdef inline vec load_per_channel(const real* values, Py_ssize_t lane_count) noexcept nogil:
    """`lane_count` adjacent channels, or one channel in every lane if it is 0."""
    return load_partial(values, lane_count) if lane_count else splat(values[0])


cdef inline Accumulator make_accumulator(
    ChannelSumKind kind, const ChannelTerms* terms, Py_ssize_t channel, Py_ssize_t lane_count
) noexcept nogil:
    cdef Accumulator sums = Accumulator(zero(), zero(), zero(), zero(), zero(), wide_zero(), wide_zero())
    if kind != GRADIENT:
        sums.center = load_per_channel(terms.center + channel, lane_count)
    if is_covariance(kind):
        sums.dy_center = load_per_channel(terms.dy_center + channel, lane_count)
        sums.inverse_std = load_per_channel(terms.inverse_std + channel, lane_count)
    return sums


cdef inline double get_row_weight(
    ChannelSumKind kind, const ChannelTerms* terms, Py_ssize_t row
) noexcept nogil:
    if kind not in (WEIGHTED_MOMENTS, MASKED_COVARIANCE) or terms.row_weights == NULL:
        return 1
    return terms.row_weights[row] * terms.weight_scale


cdef inline wide splat_wide(double value) noexcept nogil:
    cdef double lanes[LANES]
    cdef int i
    for i in range(LANES):
        lanes[i] = value
    return load_wide(lanes)


cdef inline void accumulate_terms(
    ChannelSumKind kind, const ChannelSums* job, Py_ssize_t offset, Py_ssize_t lane_count, double weight,
    Accumulator* sums,
) noexcept nogil:
    cdef vec x, term
    cdef wide deviation, weighted
    if kind == GRADIENT:
        if lane_count >= LANES and job.activation_gradient.activation == IDENTITY:
            weighted = load_widened(job.dy + offset)
        else:
            weighted = widen(load_gradient(job.dy, &job.activation_gradient, offset, lane_count))
        sums.wide_first = wide_add(sums.wide_first, weighted)
        return
    x = pad_lanes(load_partial(job.x + offset, lane_count), lane_count, sums.center)
    if kind == WEIGHTED_MOMENTS:
        deviation = wide_sub(widen(x), widen(sums.center))
        weighted = wide_fma(deviation, splat_wide(weight), wide_zero())
        sums.wide_first = wide_add(sums.wide_first, weighted)
        sums.wide_second = wide_fma(weighted, deviation, sums.wide_second)
        return
    x = term = x - sums.center
    if is_covariance(kind):
        x = x * sums.inverse_std
        term = load_gradient(job.dy, &job.activation_gradient, offset, lane_count) - sums.dy_center
        term = pad_lanes(term, lane_count, zero())
    sums.first = sums.first + term
    if is_covariance(kind) and job.grid.spatial_size != 1:
        sums.wide_first = wide_add(sums.wide_first, widen(term))
    sums.second = multiply_add(term, x, sums.second)


cdef inline wide get_first_sum(ChannelSumKind kind, const Accumulator* sums) noexcept nogil:
    return sums.wide_first if kind in (GRADIENT, WEIGHTED_MOMENTS) else widen(sums.first)


cdef inline wide get_second_sum(ChannelSumKind kind, const Accumulator* sums) noexcept nogil:
    return sums.wide_second if kind == WEIGHTED_MOMENTS else widen(sums.second)


cdef inline void prefetch_terms(
    ChannelSumKind kind, const ChannelSums* job, Py_ssize_t offset
) noexcept nogil:
    if kind != GRADIENT:
        prefetch(job.x + offset)
    if kind == GRADIENT or is_covariance(kind):
        prefetch(job.dy + offset)
        if job.activation_gradient.activation != IDENTITY:
            prefetch(job.activation_gradient.output + offset)


cdef inline void sum_tile(
    ChannelSumKind kind, int vector_count, const ChannelSums* job, Range rows, Py_ssize_t channel,
    Py_ssize_t lane_count, double* sums,
) noexcept nogil:
    """Adds `rows` of `vector_count` vectors of channels to `sums`."""
    cdef Accumulator tile[MAX_TILE_VECTORS]
    cdef Py_ssize_t row, line, offset = rows.start * job.grid.channels + channel
    # The tiles of `rows` together prefetch the following rows in address order.
    cdef Py_ssize_t ahead = rows.stop * job.grid.channels + channel * get_range_size(rows) + PREFETCH_DISTANCE
    cdef double weight
    cdef int j
    for j in range(vector_count):
        tile[j] = make_accumulator(kind, job.terms, channel + j * LANES, lane_count)
    for row in range(rows.start, rows.stop):
        if job.grid.prefetches:
            for line from 0 <= line < vector_count * LANES by CACHE_LINE_ELEMENTS:
                prefetch_terms(kind, job, ahead + line)
            ahead += vector_count * LANES
        weight = get_row_weight(kind, job.terms, row)
        if weight != 0:
            for j in range(vector_count):
                accumulate_terms(kind, job, offset + j * LANES, lane_count, weight, &tile[j])
        offset += job.grid.channels
    cdef double* first = sums + channel
    cdef double* second = first + job.grid.stride
    for j in range(vector_count):
        store_wide(first + j * LANES, wide_add(load_wide(first + j * LANES), get_first_sum(kind, &tile[j])))
        if kind != GRADIENT:
            store_wide(
                second + j * LANES, wide_add(load_wide(second + j * LANES), get_second_sum(kind, &tile[j]))
            )


cdef inline void sum_columns(
    ChannelSumKind kind, const ChannelSums* job, Range rows, Range channels, double* sums
) noexcept nogil:
    cdef int vector_count = MAX_TILE_VECTORS if kind == MOMENTS else 2
    cdef Py_ssize_t row, channel
    cdef Range tile_rows
    for row from rows.start <= row < rows.stop by job.grid.tile_rows:
        tile_rows = Range(row, min(row + job.grid.tile_rows, rows.stop))
        channel = channels.start
        while channel + vector_count * LANES <= channels.stop:
            sum_tile(kind, vector_count, job, tile_rows, channel, LANES, sums)
            channel += vector_count * LANES
        while channel + LANES <= channels.stop:
            sum_tile(kind, 1, job, tile_rows, channel, LANES, sums)
            channel += LANES
        if channel < channels.stop:
            sum_tile(kind, 1, job, tile_rows, channel, <size_t>(channels.stop - channel) % LANES, sums)


cdef inline void sum_planes(
    ChannelSumKind kind, const ChannelSums* job, Range rows, Range channels, double* sums
) noexcept nogil:
    cdef Py_ssize_t first_row, row, channel, offset, start, stop, i, size = job.grid.spatial_size
    cdef Accumulator even, odd
    cdef CompensatedSum first, second
    cdef double weight
    for first_row from rows.start <= first_row < rows.stop by PLANE_TILE_ROWS:
        for channel in range(channels.start, channels.stop):
            first = second = make_compensated_sum()
            for row in range(first_row, min(first_row + PLANE_TILE_ROWS, rows.stop)):
                weight = get_row_weight(kind, job.terms, row)
                if weight == 0:
                    continue
                offset = (row * job.grid.channels + channel) * size
                for start from 0 <= start < size by PLANE_BLOCK_SIZE:
                    even = odd = make_accumulator(kind, job.terms, channel, 0)
                    i, stop = start, min(start + PLANE_BLOCK_SIZE, size)
                    while i + 2 * LANES <= stop:
                        accumulate_terms(kind, job, offset + i, LANES, weight, &even)
                        accumulate_terms(kind, job, offset + i + LANES, LANES, weight, &odd)
                        i += 2 * LANES
                    while i < stop:
                        accumulate_terms(kind, job, offset + i, stop - i, weight, &even)
                        i += LANES
                    even.second = even.second + odd.second
                    even.wide_first = wide_add(even.wide_first, odd.wide_first)
                    even.wide_second = wide_add(even.wide_second, odd.wide_second)
                    add_partial_sum(&first, even.wide_first)
                    add_partial_sum(&second, get_second_sum(kind, &even))
            sums[channel] += wide_reduce_sum(get_compensated_sum(&first))
            sums[job.grid.stride + channel] += wide_reduce_sum(get_compensated_sum(&second))


cdef inline void sum_block(
    ChannelSumKind kind, const ChannelSums* job, Range rows, Range channels, double* sums
) noexcept nogil:
    if kind in (GRADIENT, MOMENTS) or job.grid.spatial_size == 1:
        sum_columns(kind, job, rows, channels, sums)
    else:
        sum_planes(kind, job, rows, channels, sums)


cdef void add_sums(const ChannelSums* shared_job, Range rows, Range channels, double* sums) noexcept nogil:
    """Adds a block's sums to `sums`, of shape (2, grid.stride). `channels.start` is aligned."""
    cdef ChannelSums job = shared_job[0]        # a local copy, which the stores cannot alias
    cdef Activation activation = job.activation_gradient.activation
    # Repeated calls specialize the loops for the activation that their condition tests.
    if job.kind == MOMENTS:
        sum_block(MOMENTS, &job, rows, channels, sums)
    elif job.kind == WEIGHTED_MOMENTS:
        sum_block(WEIGHTED_MOMENTS, &job, rows, channels, sums)
    elif job.kind == GRADIENT:
        if activation == IDENTITY:
            sum_block(GRADIENT, &job, rows, channels, sums)
        elif activation == RELU:
            sum_block(GRADIENT, &job, rows, channels, sums)
        else:
            sum_block(GRADIENT, &job, rows, channels, sums)
    elif job.kind == COVARIANCE and activation == IDENTITY:
        sum_block(COVARIANCE, &job, rows, channels, sums)
    elif job.kind == COVARIANCE and activation == RELU:
        sum_block(COVARIANCE, &job, rows, channels, sums)
    else:
        sum_block(MASKED_COVARIANCE, &job, rows, channels, sums)
