# The multiclass hinge loss: the sum over the wrong classes of max(0, score - label's score + margin).

from math.cache_policy cimport PREFETCH_DISTANCE
from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.exp_log cimport get_rounding_shifter
from math.lanes cimport pad_lanes, reduce_sum_each, zero
from ops.losses.args cimport LossArgs
from ops.losses.batch cimport LossBatch
from runtime.enums cimport SQUARED_HINGE
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, as_bits, as_vec, get_lane_indices, less, load, load_partial, mask,
    mask_to_bits, multiply_add, narrow, not_equal, prefetch, prefetch_for_write, real, splat, splat_bits,
    splat_word, store, store_partial, vec, vec_max, vec_select, widen, words_equal, zero_unless,
)
# requires: ops/losses/cross_entropy.pxi

cdef enum:
    HINGE_BLOCK_SIZE = 32 * LANES       # elements summed in `real`, in two accumulators

# The unsquared losses include the label's own term, `margin`, and start at `-margin`. That does not cancel,
# because every small term is a multiple of half an ulp of `margin`.
cdef enum HingeFormula:
    MASKED_HINGE
    MASKED_SQUARED_HINGE
    UNMASKED_HINGE      # a third faster, and bitwise equal to MASKED_HINGE unless its loss is NaN

cdef struct HingeRow:
    const real* scores
    real* grad              # may be `scores` or NULL
    uint32_t label
    vec label_score
    vec margin
    vec factor
    Py_ssize_t tail_access_size     # LANES where the last vector may overrun into the following rows

cdef struct HingeSums:
    vec losses
    vec slopes


cdef inline void add_hinge_terms(
    HingeFormula formula, const HingeRow* row, Py_ssize_t i, Py_ssize_t lane_count, HingeSums* sums
) noexcept nogil:
    cdef Py_ssize_t access_size = LANES if lane_count == LANES else row.tail_access_size
    cdef vec slope, difference = load_partial(row.scores + i, access_size) - row.label_score
    difference = pad_lanes(difference, lane_count, splat(-INFINITY))
    cdef vec excess = vec_max(zero(), difference + row.margin)
    cdef mask is_active = less(-row.margin, difference)
    if formula == UNMASKED_HINGE:
        store_partial(row.grad + i, zero_unless(is_active, row.factor), access_size)
        sums.losses = sums.losses + excess
        sums.slopes = as_vec(as_bits(sums.slopes) - as_bits(zero_unless(is_active, as_vec(~splat_bits(0)))))
        return
    excess = vec_select(
        words_equal(splat_word(row.label - i), get_lane_indices()),
        row.margin if formula == MASKED_HINGE else zero(), excess,
    )
    if formula == MASKED_HINGE:
        slope = vec_select(less(zero(), excess), splat(1), excess)      # propagates 0 and NaN
        sums.losses = sums.losses + excess
    else:
        slope = excess
        sums.losses = multiply_add(excess, excess, sums.losses)
    sums.slopes = sums.slopes + slope
    if row.grad != NULL:
        store_partial(row.grad + i, slope * row.factor, access_size)


cdef inline HingeSums sum_hinge_block(
    HingeFormula formula, bint is_whole_row, const HingeRow* row, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    # UNMASKED_HINGE counts with integer additions, in the mantissa of a number whose ulp is 1.
    cdef vec origin = get_rounding_shifter() if formula == UNMASKED_HINGE else zero()
    cdef HingeSums even = HingeSums(zero(), origin), odd = HingeSums(zero(), zero())
    cdef Py_ssize_t line
    cdef mask is_label_lane = words_equal(splat_word(row.label % LANES), get_lane_indices())
    if formula != MASKED_SQUARED_HINGE and (is_whole_row or start <= row.label < stop):
        even.losses = zero_unless(is_label_lane, -row.margin)
    while start + 2 * LANES <= stop:
        if formula == UNMASKED_HINGE:
            for line from 0 <= line < 2 * LANES by CACHE_LINE_ELEMENTS:
                prefetch(row.scores + start + line + PREFETCH_DISTANCE)
                prefetch_for_write(row.grad + start + line + PREFETCH_DISTANCE)
        add_hinge_terms(formula, row, start, LANES, &even)
        add_hinge_terms(formula, row, start + LANES, LANES, &odd)
        start += 2 * LANES
    if start + LANES <= stop:
        add_hinge_terms(formula, row, start, LANES, &even)
        start += LANES
    if start < stop:
        add_hinge_terms(formula, row, start, <size_t>stop % LANES, &odd)
    if formula == UNMASKED_HINGE:
        even.slopes = as_vec(as_bits(even.slopes) + as_bits(odd.slopes))
        odd.slopes = -origin
    return HingeSums(even.losses + odd.losses, even.slopes + odd.slopes)


cdef inline HingeSums sum_long_hinge_row(
    HingeFormula formula, const HingeRow* row, Py_ssize_t cols
) noexcept nogil:
    """Writes the row's gradient except the label's, and returns the per-lane sums."""
    cdef CompensatedSum losses = make_compensated_sum(), slopes = make_compensated_sum()
    cdef HingeSums block, group
    cdef Py_ssize_t first, start
    for first from 0 <= first < cols by 4 * HINGE_BLOCK_SIZE:
        group = HingeSums(zero(), zero())
        for start from first <= start < min(first + 4 * HINGE_BLOCK_SIZE, cols) by HINGE_BLOCK_SIZE:
            block = sum_hinge_block(formula, False, row, start, min(start + HINGE_BLOCK_SIZE, cols))
            group = HingeSums(group.losses + block.losses, group.slopes + block.slopes)
        add_partial_sum(&losses, widen(group.losses))
        add_partial_sum(&slopes, widen(group.slopes))
    return HingeSums(narrow(get_compensated_sum(&losses)), narrow(get_compensated_sum(&slopes)))


cdef inline bint evaluate_hinge_group(
    HingeFormula formula, bint has_short_rows, bint may_overrun, const LossArgs* loss, LossBatch* batch,
    Py_ssize_t first, Range rows,
) noexcept nogil:
    """Reduces the sums of at most LANES `rows` together. Returns False if a loss is NaN."""
    cdef vec losses[LANES]
    cdef vec slopes[LANES]
    cdef real label_gradients[LANES]
    cdef Py_ssize_t i, cols = loss.cols, count = get_range_size(rows), offset = (first + rows.start) * cols
    cdef vec multiplier = splat(2 if formula == MASKED_SQUARED_HINGE else 1)
    cdef const uint32_t* labels = batch.labels + rows.start
    cdef HingeRow row = HingeRow(
        loss.scores + offset, loss.grad, 0, zero(), splat(loss.parameter), zero(),
        LANES if may_overrun else <size_t>cols % LANES,
    )
    cdef HingeSums sums
    cdef bint streams = formula == UNMASKED_HINGE and not has_short_rows and streams_gradient(loss)
    if streams:
        row.grad = &batch.buffer[0]
    elif row.grad != NULL:
        row.grad += offset
    for i in range(count):
        row.label = labels[i]
        row.label_score = splat(row.scores[row.label])
        row.factor = splat(batch.factors[rows.start + i]) * multiplier
        if has_short_rows:
            sums = sum_hinge_block(formula, True, &row, 0, cols)
        else:
            sums = sum_long_hinge_row(formula, &row, cols)
        losses[i], slopes[i] = sums.losses, sums.slopes
        row.scores += cols
        if streams:
            scale_row(True, row.grad, 1, cols, loss.grad + offset + i * cols)
        elif formula == UNMASKED_HINGE or row.grad != NULL:
            row.grad += cols
    for i in range(count, LANES):
        losses[i] = slopes[i] = zero()
    sums.losses = reduce_sum_each(losses)
    store(batch.losses + rows.start, sums.losses)
    if loss.grad != NULL:
        sums.slopes = reduce_sum_each(slopes)
        if formula != MASKED_SQUARED_HINGE:     # without the label's own slope
            sums.slopes = sums.slopes - zero_unless(less(zero(), row.margin), splat(1))
        store(label_gradients, zero() - sums.slopes * load(batch.factors + rows.start) * multiplier)
        for i in range(count):
            loss.grad[offset + i * cols + labels[i]] = label_gradients[i]
    return not mask_to_bits(not_equal(sums.losses, sums.losses))


cdef void evaluate_hinge_rows(
    const LossArgs* shared_loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef LossArgs loss = shared_loss[0]     # a local copy, which the stores cannot alias
    cdef bint is_done, can_redo = loss.grad != NULL and loss.grad != loss.scores
    cdef bint has_short_rows = loss.cols <= HINGE_BLOCK_SIZE
    cdef Py_ssize_t start
    cdef Range rows
    for start from 0 <= start < count by LANES:
        rows = Range(start, min(start + LANES, count))
        if loss.kind == SQUARED_HINGE:
            evaluate_hinge_group(MASKED_SQUARED_HINGE, has_short_rows, False, &loss, batch, first, rows)
            continue
        if not can_redo:
            is_done = False
        elif has_short_rows and (count - rows.stop) * loss.cols >= LANES:
            is_done = evaluate_hinge_group(
                UNMASKED_HINGE, True, True, &loss, batch, first, Range(start, start + LANES)
            )
        else:
            is_done = evaluate_hinge_group(UNMASKED_HINGE, has_short_rows, False, &loss, batch, first, rows)
        if not is_done:
            evaluate_hinge_group(MASKED_HINGE, has_short_rows, False, &loss, batch, first, rows)
