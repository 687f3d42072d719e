# Softmax, and its cross-entropy with labels, without subtracting each row's maximum.
#
# A block of rows is exponentiated as one flat array, into scratch: no row has a tail or a reduction
# there, and no subtraction rounds. The exponentials share a constant factor, which cancels. A row
# whose sum is out of range is then redone by `evaluate_shifted_row`. In float32 the range holds for a
# largest score from -12 to about 60. Each row's result depends on that row alone.
#
# Long rows go one at a time. The loop that exponentiates a row also sums it and writes the previous row's
# gradient, because its multiply-adds leave the adders and the memory system idle.

from math.cache_policy cimport PREFETCH_DISTANCE
from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.exp_log cimport compute_expm1_series, get_rounding_shifter, ln2_high, ln2_low, vec_log1p
from math.lanes cimport pad_lanes, reduce_sum, reduce_sum_each, zero
from ops.losses.args cimport LossArgs, SUM_BLOCK_SIZE
from ops.losses.batch cimport BATCH_BUFFER_SIZE, BATCH_ROWS, LossBatch
from ops.losses.strip cimport Strip
from runtime.enums cimport SOFTMAX
from runtime.parallel cimport Range, ceil_div, get_range_size
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, EXPONENT_BIAS, HAS_FMA, IS_FLOAT32, LANES, MANTISSA_BITS, REAL_MAX, REAL_MIN,
    VECTOR_BYTES, as_bits, as_vec, count_trailing_zeros, get_first_lane, less, likely, load, load_partial,
    mask, mask_first_lanes, mask_to_bits, multiply_add, narrow, not_less, not_less_equal, prefetch,
    prefetch_for_write, real, splat, store, store_partial, store_streaming, vec, vec_abs, vec_max, vec_min,
    vec_select, widen, zero_unless,
)
# requires: ops/losses/cross_entropy.pxi

cdef enum:
    SOFTMAX_BLOCK_SIZE = 2560       # elements, so that a block's scores, exponentials and result fit in L1
    SOFTMAX_MAX_COLS = BATCH_BUFFER_SIZE - 8 * LANES
    MIN_LONG_SOFTMAX_COLS = 64 * LANES
    MIN_ROW_SUM = 1024              # above the polynomial's values
    FLAT_PIPELINE_WIDTH = 4         # vectors
    ROW_PIPELINE_WIDTH = 2          # which leaves registers for the sums
    EXP_OFFSET = 18 * IS_FLOAT32 + 400 * (1 - IS_FLOAT32)       # log2 of the constant factor, roughly

# score = n * ln(2) + remainder
cdef struct ReducedScores:
    vec exponent        # its lowest bits are the biased exponent of 2 ** (n + EXP_OFFSET)
    vec remainder

# How to write the gradient of the row whose exponentials are being replaced.
cdef enum PendingWrite:
    NO_WRITE
    CACHED_WRITE
    STREAMING_WRITE

# One row per lane.
cdef struct RowNormalizers:
    vec factor          # turns an exponential into its gradient
    vec ratio           # the loss is log(1 + ratio)
    vec label_gradient
    unsigned rejected   # a bit for each NaN, overflow or underflow that the shifted formula avoids


cdef inline ReducedScores reduce_scores(vec scores) noexcept nogil:
    """Clamps to where the exponential becomes exactly 0 or inf. NaN propagates."""
    cdef vec ln2 = splat(0.6931471805599453), shifter = get_rounding_shifter() + splat(EXP_OFFSET)
    scores = vec_max(splat(-EXPONENT_BIAS - EXP_OFFSET) * ln2, scores)
    scores = vec_min(splat(EXPONENT_BIAS + 1 - EXP_OFFSET) * ln2, scores)
    cdef vec exponent = multiply_add(scores, splat(1.4426950408889634), shifter)
    cdef vec negated = shifter - exponent
    if IS_FLOAT32 and HAS_FMA:      # the error of `ln2` scales the scores by only 1 - 2.7e-9
        return ReducedScores(exponent, multiply_add(negated, ln2, scores))
    return ReducedScores(
        exponent, multiply_add(negated, ln2_low(), multiply_add(negated, ln2_high(), scores))
    )


cdef inline vec evaluate_scaled_exp(ReducedScores scores) noexcept nogil:
    """A constant times exp(score)."""
    cdef vec value, r = scores.remainder
    if IS_FLOAT32:      # the monic minimax polynomial of degree 6 that is proportional to exp, within 1e-8
        value = multiply_add(multiply_add(r + splat(6.05255795), r, splat(30.1139812)), r, splat(120.449669))
        value = multiply_add(multiply_add(value, r, splat(361.354187)), r, splat(722.708557))
        value = multiply_add(value, r, splat(722.708557))
    else:
        value = compute_expm1_series(r) + splat(1)
    return value * as_vec(as_bits(scores.exponent) << <int>MANTISSA_BITS)


cdef inline vec exponentiate_scores(
    int width, PendingWrite pending_write, const real* scores, Py_ssize_t size, real* values, real* grad,
    real factor,
) noexcept nogil:
    """Writes whole vectors of exponentials to `values`, and returns their per-lane sums.

    `grad` receives the previous `values` times `factor`, or under NO_WRITE is only prefetched. The loop is
    software-pipelined over `width` vectors: compilers serialize an unrolled one, which is then latency-bound.
    """
    cdef ReducedScores pending[FLAT_PIPELINE_WIDTH]
    cdef vec sums[FLAT_PIPELINE_WIDTH]
    cdef vec value, remainder = zero()
    cdef CompensatedSum total = make_compensated_sum()
    cdef Py_ssize_t line, stop, at, i = 0, step = width * LANES
    cdef Py_ssize_t head = -<size_t>grad % VECTOR_BYTES // sizeof(real)
    cdef int j
    if pending_write != NO_WRITE:
        store(grad, load(values) * splat(factor))
    if size >= step:
        for j in range(width):
            pending[j] = reduce_scores(load(scores + j * LANES))
        while i + 2 * step <= size:
            stop = min(i + width * SUM_BLOCK_SIZE, size - 2 * step + 1)
            for j in range(width):
                sums[j] = zero()
            while i < stop:
                for line from 0 <= line < step by CACHE_LINE_ELEMENTS:
                    prefetch(scores + i + line + PREFETCH_DISTANCE)
                    if pending_write != STREAMING_WRITE:
                        prefetch_for_write(grad + i + line + (PREFETCH_DISTANCE if pending_write else 0))
                for j in range(width):
                    at = i + j * LANES
                    if pending_write == CACHED_WRITE:
                        store(grad + head + at, load(values + head + at) * splat(factor))
                    elif pending_write == STREAMING_WRITE:
                        store_streaming(grad + head + at, load(values + head + at) * splat(factor))
                    value = evaluate_scaled_exp(pending[j])
                    store(values + at, value)
                    sums[j] = sums[j] + value
                    pending[j] = reduce_scores(load(scores + at + step))
                i += step
            for j in range(1, width):
                sums[0] = sums[0] + sums[j]
            add_partial_sum(&total, widen(sums[0]))
        if pending_write != NO_WRITE:
            scale_row(False, values + head + i, factor, size - head - i, grad + head + i)
        for j in range(width):
            value = evaluate_scaled_exp(pending[j])
            store(values + i + j * LANES, value)
            remainder = remainder + value
        i += step
    while i < size:
        value = evaluate_scaled_exp(reduce_scores(load_partial(scores + i, size - i)))
        store(values + i, value)
        remainder = remainder + pad_lanes(value, size - i, zero())
        i += LANES
    add_partial_sum(&total, widen(remainder))
    return narrow(get_compensated_sum(&total))


cdef inline vec exponentiate_row(
    PendingWrite pending_write, const real* scores, Py_ssize_t size, real* values, real* grad, real factor
) noexcept nogil:
    return exponentiate_scores(ROW_PIPELINE_WIDTH, pending_write, scores, size, values, grad, factor)


cdef inline vec sum_long_row(const real* values, Py_ssize_t size) noexcept nogil:
    """The per-lane sums of a row that may be read past its end."""
    cdef CompensatedSum total = make_compensated_sum()
    cdef vec sums[4]
    cdef Py_ssize_t stop, i = 0
    cdef int j
    while i < size:
        stop = min(i + 4 * SUM_BLOCK_SIZE, size)
        for j in range(4):
            sums[j] = zero()
        while i + 4 * LANES <= stop:
            for j in range(4):
                sums[j] = sums[j] + load(values + i + j * LANES)
            i += 4 * LANES
        while i < stop:
            sums[0] = sums[0] + pad_lanes(load(values + i), stop - i, zero())
            i += LANES
        sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3])
        if size <= 4 * SUM_BLOCK_SIZE:
            return sums[0]
        add_partial_sum(&total, widen(sums[0]))
    return narrow(get_compensated_sum(&total))


cdef vec sum_long_rows(const real* values, Py_ssize_t cols, Py_ssize_t count) noexcept nogil:
    cdef vec sums[LANES]
    cdef int row
    for row in range(LANES):
        sums[row] = sum_long_row(values + row * cols, cols) if row < count else zero()
    return reduce_sum_each(sums)


cdef inline vec sum_rows(const real* values, Py_ssize_t cols, Py_ssize_t count) noexcept nogil:
    """Lane i is the sum of row i, for i below `count`."""
    cdef vec sums[LANES]
    cdef Py_ssize_t i, last = (cols - 1) // LANES * LANES
    cdef mask tail = mask_first_lanes(cols - last)
    cdef int row
    if cols > SUM_BLOCK_SIZE:
        return sum_long_rows(values, cols, count)
    for row in range(LANES):        # rows from `count` on hold stale values, which are not used
        sums[row] = zero_unless(tail, load(values + row * cols + last))
    for i from 0 <= i < last by LANES:
        for row in range(LANES):
            sums[row] = sums[row] + load(values + row * cols + i)
    return reduce_sum_each(sums)


cdef inline void scale_rows(
    const real* values, const real* factors, Py_ssize_t cols, Py_ssize_t count, real* result
) noexcept nogil:
    """Short rows store whole vectors wherever the following rows overwrite the excess."""
    cdef Py_ssize_t row, i, padded_count = 0
    if cols < MIN_ALIGNED_ROW_SIZE:
        padded_count = max(0, count - ceil_div(2 * LANES - 1, cols))
    cdef vec factor
    for row in range(padded_count):
        factor = splat(factors[row])
        for i from row * cols <= i < (row + 1) * cols by 2 * LANES:
            store(result + i, load(values + i) * factor)
            store(result + i + LANES, load(values + i + LANES) * factor)
    for row in range(padded_count, count):
        scale_row(False, values + row * cols, factors[row], cols, result + row * cols)


cdef inline RowNormalizers compute_normalizers(
    bint has_labels, vec others, vec own, vec row_factor
) noexcept nogil:
    """`own` is the label's exponential. `others` leaves it out, so that a confident row does not cancel."""
    cdef vec total = others + own if has_labels else others
    cdef vec factor = row_factor / total, ratio = others / own if has_labels else zero()
    cdef vec label_gradient = vec_select(       # whichever has the smaller rounded term
        less(others, own), zero() - others * factor, multiply_add(own, factor, -row_factor)
    )
    return RowNormalizers(factor, ratio, label_gradient, (
        mask_to_bits(less(total, splat(MIN_ROW_SUM)))       # a flushed probability could be above REAL_MIN
        | mask_to_bits(less(own, splat(MIN_ROW_SUM * REAL_MIN)))
        | mask_to_bits(not_less(ratio, splat(REAL_MAX / 16)))
        | mask_to_bits(not_less_equal(splat(REAL_MIN), vec_abs(factor)))
    ))


cdef real redo_rejected_row(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t row, real* gradient
) noexcept nogil:
    """Writes the loss and `gradient` of the batch's `row`, and returns its label's gradient."""
    if batch.weights[row] == 0:     # `clear_zero_weight_rows` follows
        return 0
    cdef Strip strip = make_row_strip(loss, batch, first, row)
    strip.grad = gradient
    batch.losses[row] = evaluate_shifted_row(loss.kind, &strip)
    return 0 if loss.kind == SOFTMAX else gradient[batch.labels[row]]


cdef inline void normalize_block(
    bint has_labels, const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Range rows
) noexcept nogil:
    """Turns the exponentials of the batch's short `rows` into their losses and gradients."""
    cdef real label_values[BATCH_ROWS + LANES]      # each label's exponential, and then its gradient
    cdef real factors[BATCH_ROWS + LANES]           # each row's sum, and then its normalizer
    cdef real* values = batch.buffer
    cdef const uint32_t* labels = batch.labels + rows.start
    cdef Py_ssize_t i, row, cols = loss.cols, count = get_range_size(rows)
    cdef vec sums, own = splat(1)
    cdef RowNormalizers normalizers
    cdef unsigned rejected
    if has_labels:
        for row in range(count):
            label_values[row] = values[row * cols + labels[row]]
            values[row * cols + labels[row]] = 0
    for i from 0 <= i < count by LANES:
        sums = sum_rows(values + i * cols, cols, count - i)
        store(factors + i, pad_lanes(sums, count - i, splat(MIN_ROW_SUM)))
    for i from 0 <= i < count by LANES:
        if has_labels:
            own = pad_lanes(load(label_values + i), count - i, splat(MIN_ROW_SUM))
        normalizers = compute_normalizers(
            has_labels, load(factors + i), own, load_partial(batch.factors + rows.start + i, count - i)
        )
        if has_labels:
            store_partial(batch.losses + rows.start + i, vec_log1p(normalizers.ratio), count - i)
        store(factors + i, normalizers.factor)
        store(label_values + i, normalizers.label_gradient)
        rejected = normalizers.rejected & mask_to_bits(mask_first_lanes(min(count - i, <Py_ssize_t>LANES)))
        while rejected:
            row = i + count_trailing_zeros(rejected)
            rejected &= rejected - 1
            factors[row] = 1
            label_values[row] = redo_rejected_row(loss, batch, first, rows.start + row, values + row * cols)
    if loss.grad == NULL:
        return
    cdef real* grad = loss.grad + (first + rows.start) * cols
    scale_rows(values, factors, cols, count, grad)
    if has_labels:
        for row in range(count):
            grad[row * cols + labels[row]] = label_values[row]


cdef void evaluate_short_softmax_rows(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t start, offset, block_rows = max(1, SOFTMAX_BLOCK_SIZE // loss.cols // LANES) * LANES
    cdef Range rows
    for start from 0 <= start < count by block_rows:
        rows, offset = Range(start, min(start + block_rows, count)), (first + start) * loss.cols
        exponentiate_scores(
            FLAT_PIPELINE_WIDTH, NO_WRITE, loss.scores + offset, get_range_size(rows) * loss.cols,
            batch.buffer, &batch.buffer[0] if loss.grad == NULL else loss.grad + offset, 0,
        )
        if loss.kind == SOFTMAX:
            normalize_block(False, loss, batch, first, rows)
        else:
            normalize_block(True, loss, batch, first, rows)


cdef inline RowNormalizers normalize_long_row(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t row, vec total
) noexcept nogil:
    """For the exponentials in `batch.buffer`. The row's loss is `batch.losses[row] + log(1 + ratio)`."""
    cdef RowNormalizers normalizers
    cdef vec own, others, row_factor = splat(batch.factors[row])
    batch.losses[row] = 0
    if loss.kind == SOFTMAX:
        normalizers = compute_normalizers(False, total, splat(1), row_factor)
    else:
        own = splat(batch.buffer[batch.labels[row]])
        others = total - own
        if get_first_lane(total) < 4 * get_first_lane(own):     # the subtraction cancels
            batch.buffer[batch.labels[row]] = 0
            others = reduce_sum(sum_long_row(batch.buffer, loss.cols))
        normalizers = compute_normalizers(True, others, own, row_factor)
    if likely(normalizers.rejected == 0):
        return normalizers
    return RowNormalizers(
        splat(1), zero(), splat(redo_rejected_row(loss, batch, first, row, batch.buffer)), 0
    )


cdef void evaluate_long_softmax_rows(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef real ratios[BATCH_ROWS]
    cdef real* values = batch.buffer
    cdef real* grad = values
    cdef const real* scores
    cdef real factor = 0, label_gradient = 0
    cdef Py_ssize_t row, cols = loss.cols
    cdef bint streams = streams_gradient(loss)
    cdef RowNormalizers normalizers
    cdef vec sums = zero()
    if loss.grad != NULL and not streams:
        grad = loss.grad + first * cols
    for row in range(count + 1):
        scores = loss.scores + (first + row) * cols
        if row == 0 or loss.grad == NULL:
            if row < count:
                sums = exponentiate_row(NO_WRITE, scores, cols, values, grad, 0)
        else:
            grad = loss.grad + (first + row - 1) * cols
            if row == count:
                scale_row(streams, values, factor, cols, grad)
            elif streams:
                sums = exponentiate_row(STREAMING_WRITE, scores, cols, values, grad, factor)
            else:
                sums = exponentiate_row(CACHED_WRITE, scores, cols, values, grad, factor)
            if loss.kind != SOFTMAX:
                grad[batch.labels[row - 1]] = label_gradient
        if row < count:
            normalizers = normalize_long_row(loss, batch, first, row, reduce_sum(sums))
            factor, ratios[row] = get_first_lane(normalizers.factor), get_first_lane(normalizers.ratio)
            label_gradient = get_first_lane(normalizers.label_gradient)
    for row from 0 <= row < count by LANES:
        sums = vec_log1p(load_partial(ratios + row, count - row))
        store(batch.losses + row, load_partial(batch.losses + row, count - row) + sums)


cdef void evaluate_softmax_rows(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """SOFTMAX, or CROSS_ENTROPY with labels and no smoothing."""
    cdef Py_ssize_t row
    cdef Strip strip
    if loss.cols < MIN_LONG_SOFTMAX_COLS:
        evaluate_short_softmax_rows(loss, batch, first, count)
    elif loss.cols <= SOFTMAX_MAX_COLS:
        evaluate_long_softmax_rows(loss, batch, first, count)
    else:
        for row in range(count):
            strip = make_row_strip(loss, batch, first, row)
            batch.losses[row] = evaluate_shifted_row(loss.kind, &strip) if batch.weights[row] else 0
