# Softmax and its cross-entropy, with the row's maximum subtracted before the exponential. These
# formulas serve soft targets, and the rows that unshifted_softmax.pxi cannot represent.
#
# The sum of the exponentials is held as 1 + remainder, without the top class's 1, so that the loss
# and the gradient of a confident row do not cancel.

from math.cache_policy cimport CACHE_STREAM, choose_cache_policy
from math.compensated_sum cimport CompensatedSum, add_partial_sum, make_compensated_sum
from math.exp_log cimport assemble_exp, compute_expm1_series, reduce_for_exp, vec_exp_nonpositive, vec_log1p
from math.lanes cimport pad_lanes, reduce_max, reduce_sum, transpose_block, zero
from ops.losses.args cimport LossArgs, SUM_BLOCK_SIZE
from ops.losses.batch cimport BATCH_BUFFER_SIZE, LossBatch
from ops.losses.strip cimport (
    Strip, get_lane_count, get_vectorized_size, load_row_factors, mask_labels, reduce_rows,
)
from runtime.enums cimport LossKind, SOFTMAX
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, VECTOR_BYTES, as_bits, as_vec, equal, get_first_lane, less, load,
    load_partial, mask, multiply_add, not_equal, prefetch_l2, real, splat, store, store_partial,
    store_streaming, vec, vec_max, vec_select, widen, zero_unless,
)

cdef enum:
    EXP_UNROLL = 4
    MIN_ALIGNED_ROW_SIZE = 16 * LANES   # from here, aligning the stores is worth a partial vector
    MAX_TRANSPOSED_COLS = 8 * LANES     # up to here, a row's fixed costs outweigh its transposition


cdef inline vec find_max_score(bint transposed, const Strip* strip) noexcept nogil:
    cdef vec padding = splat(-INFINITY)
    cdef vec maxima[4]
    cdef Py_ssize_t i, lane_count, unrolled_size = strip.size - strip.size % (4 * LANES)
    cdef int j
    for j in range(4):
        maxima[j] = padding
    for i from 0 <= i < unrolled_size by 4 * LANES:
        for j in range(4):
            maxima[j] = vec_max(maxima[j], load(strip.scores + i + j * LANES))
    cdef vec maximum = vec_max(vec_max(maxima[0], maxima[1]), vec_max(maxima[2], maxima[3]))
    for i from unrolled_size <= i < strip.size by LANES:
        lane_count = get_lane_count(transposed, strip, i)
        maximum = vec_max(maximum, pad_lanes(load_partial(strip.scores + i, lane_count), lane_count, padding))
    return maximum if transposed else reduce_max(maximum)


cdef inline void add_exponentials(
    int count, const Strip* strip, vec maximum, vec* smaller_sum, vec* tie_count, Py_ssize_t i,
    Py_ssize_t lane_count,
) noexcept nogil:
    """Interleaves `count` vectors, to hide the latency of each one's dependency chain."""
    cdef vec shifted[EXP_UNROLL]
    cdef vec powers[EXP_UNROLL]
    cdef vec series[EXP_UNROLL]
    cdef vec exponential, tie
    cdef int j
    for j in range(count):
        shifted[j] = load_partial(strip.scores + i + j * LANES, lane_count) - maximum
        shifted[j] = pad_lanes(shifted[j], lane_count, splat(-1000))
    for j in range(count):
        series[j] = reduce_for_exp(shifted[j], &powers[j])
    for j in range(count):
        series[j] = compute_expm1_series(series[j])
    for j in range(count):
        exponential = assemble_exp(shifted[j], series[j], powers[j])
        tie = zero_unless(equal(shifted[j], zero()), exponential)
        smaller_sum[0] = smaller_sum[0] + as_vec(as_bits(exponential) ^ as_bits(tie))
        tie_count[0] = tie_count[0] + tie
        if strip.grad != NULL:
            store_partial(strip.grad + i + j * LANES, exponential, lane_count)


cdef inline vec exponentiate_strip(bint transposed, const Strip* strip, vec maximum) noexcept nogil:
    """Writes exp(score - maximum) to `strip.grad`, and returns the sum of those minus 1."""
    cdef CompensatedSum total = make_compensated_sum()
    cdef vec smaller_sum, tie_count = zero()
    cdef Py_ssize_t start, i, line, stop, unrolled_stop
    cdef Py_ssize_t vectorized_size = get_vectorized_size(transposed, strip)
    for start from 0 <= start < strip.size by SUM_BLOCK_SIZE:
        smaller_sum = zero()
        stop = min(start + SUM_BLOCK_SIZE, vectorized_size)
        unrolled_stop = stop - <size_t>(stop - start) % (EXP_UNROLL * LANES)
        for i from start <= i < unrolled_stop by EXP_UNROLL * LANES:
            if not transposed:
                for line from 0 <= line < EXP_UNROLL * LANES by CACHE_LINE_ELEMENTS:
                    prefetch_l2(strip.next_scores + i + line)
            add_exponentials(EXP_UNROLL, strip, maximum, &smaller_sum, &tie_count, i, LANES)
        for i from unrolled_stop <= i < stop by LANES:
            add_exponentials(1, strip, maximum, &smaller_sum, &tie_count, i, LANES)
        if vectorized_size < strip.size < start + SUM_BLOCK_SIZE:
            add_exponentials(1, strip, maximum, &smaller_sum, &tie_count, vectorized_size, strip.size % LANES)
        add_partial_sum(&total, widen(smaller_sum))
    return reduce_rows(transposed, &total) + ((tie_count if transposed else reduce_sum(tie_count)) - splat(1))


cdef inline mask is_confident_top_class(vec exponential, vec remainder) noexcept nogil:
    """Whether the probability is above 2/3, where subtracting the target would cancel."""
    return equal(exponential, vec_select(less(remainder, splat(0.5)), splat(1), splat(2)))


cdef inline void scale_row(
    bint streams, const real* source, real factor, Py_ssize_t size, real* result
) noexcept nogil:
    """With `streams`, which needs a `size` of MIN_ALIGNED_ROW_SIZE, the stores bypass the caches."""
    cdef Py_ssize_t j, i = 0, head = -<size_t>result % VECTOR_BYTES // sizeof(real)
    if size >= MIN_ALIGNED_ROW_SIZE and head:
        store_partial(result, load(source) * splat(factor), head)
        i = head
    while i + 2 * LANES <= size:
        for j from i <= j < i + 2 * LANES by LANES:
            if streams:
                store_streaming(result + j, load(source + j) * splat(factor))
            else:
                store(result + j, load(source + j) * splat(factor))
        i += 2 * LANES
    while i < size:
        store_partial(result + i, load_partial(source + i, size - i) * splat(factor), size - i)
        i += LANES


cdef inline bint streams_gradient(const LossArgs* loss) noexcept nogil:
    """Whether the gradient is so large that reading its lines before writing them limits the speed."""
    return (
        loss.grad != NULL and 4 * MIN_ALIGNED_ROW_SIZE <= loss.cols <= BATCH_BUFFER_SIZE
        and choose_cache_policy(loss.grad, loss.rows * loss.cols, loss.scores) == CACHE_STREAM
    )


cdef inline Strip make_row_strip(
    const LossArgs* loss, const LossBatch* batch, Py_ssize_t first, Py_ssize_t i
) noexcept nogil:
    """For row `i` of the batch that starts at row `first`."""
    cdef Py_ssize_t offset = (first + i) * loss.cols
    cdef Strip strip = Strip(
        loss.cols, loss.cols, loss.scores + offset, loss.targets, loss.grad, loss.scores + offset + loss.cols,
        loss.class_weight, <real>loss.parameter, &batch.labels[i], &batch.factors[i],
    )
    if loss.targets != NULL:
        strip.targets += offset
    if loss.grad != NULL:
        strip.grad += offset
    return strip


cdef real evaluate_shifted_row(LossKind kind, const Strip* row) noexcept nogil:
    """SOFTMAX, or CROSS_ENTROPY with a label and no smoothing. Returns the loss."""
    cdef Strip strip = row[0]
    cdef vec maximum = find_max_score(False, &strip)
    cdef vec shifted_label = splat(strip.scores[strip.labels[0]] if kind != SOFTMAX else 0) - maximum
    cdef vec remainder = exponentiate_strip(False, &strip, maximum)
    cdef vec row_factor = load_row_factors(False, &strip), factor = row_factor / (splat(1) + remainder)
    if strip.grad != NULL:
        scale_row(False, strip.grad, get_first_lane(factor), strip.size, strip.grad)
    if kind == SOFTMAX:
        return 0
    cdef vec exponential = vec_exp_nonpositive(shifted_label)
    if strip.grad != NULL:
        strip.grad[strip.labels[0]] = get_first_lane(vec_select(
            is_confident_top_class(exponential, remainder),
            zero() - remainder * factor,
            multiply_add(exponential, factor, -row_factor),
        ))
    return get_first_lane(vec_log1p(remainder) - shifted_label)


cdef inline vec load_soft_targets(bint transposed, const Strip* strip, Py_ssize_t i) noexcept nogil:
    """Smoothed, and multiplied by the class weights."""
    cdef Py_ssize_t lane_count = get_lane_count(transposed, strip, i)
    cdef vec target
    if strip.targets == NULL:
        target = zero_unless(mask_labels(transposed, strip, i), splat(1))
    else:
        target = load_partial(strip.targets + i, lane_count)
    target = multiply_add(target, splat(1 - strip.smoothing), splat(strip.smoothing / strip.classes))
    if strip.class_weight != NULL and transposed:
        target = target * splat(strip.class_weight[i // LANES])
    elif strip.class_weight != NULL:
        target = target * load_partial(strip.class_weight + i, lane_count)
    return pad_lanes(target, lane_count, zero())


cdef inline vec evaluate_soft_cross_entropy(bint transposed, const Strip* strip) noexcept nogil:
    cdef vec maximum = find_max_score(transposed, strip)
    cdef CompensatedSum mass_total = make_compensated_sum(), distance_total = make_compensated_sum()
    cdef vec target, mass, distance, distances
    cdef Py_ssize_t start, i, lane_count
    for start from 0 <= start < strip.size by SUM_BLOCK_SIZE:
        mass = distances = zero()
        for i from start <= i < min(start + SUM_BLOCK_SIZE, strip.size) by LANES:
            target = load_soft_targets(transposed, strip, i)
            mass = mass + target
            distance = maximum - load_partial(strip.scores + i, get_lane_count(transposed, strip, i))
            # A class with target 0 adds nothing, even if its score is -inf.
            distances = distances + zero_unless(not_equal(target, zero()), target * distance)
        add_partial_sum(&mass_total, widen(mass))
        add_partial_sum(&distance_total, widen(distances))
    mass = reduce_rows(transposed, &mass_total)

    cdef vec remainder = exponentiate_strip(transposed, strip, maximum)
    cdef vec normalizer = mass / (splat(1) + remainder), factor = load_row_factors(transposed, strip)
    cdef vec exponential, gradient
    cdef mask has_mass = not_equal(mass, zero())
    if strip.grad != NULL:
        for i from 0 <= i < strip.size by LANES:
            lane_count = get_lane_count(transposed, strip, i)
            target = load_soft_targets(transposed, strip, i)
            exponential = load_partial(strip.grad + i, lane_count)
            gradient = vec_select(
                is_confident_top_class(exponential, remainder),
                (mass - target) - normalizer * remainder,
                multiply_add(exponential, normalizer, -target),
            )
            store_partial(strip.grad + i, zero_unless(has_mass, gradient * factor), lane_count)
    distances = reduce_rows(transposed, &distance_total)
    return zero_unless(has_mass, multiply_add(mass, vec_log1p(remainder), distances))


cdef void transpose_to_lanes(const real* rows, Py_ssize_t count, Py_ssize_t cols, real* lanes) noexcept nogil:
    cdef Py_ssize_t col
    for col from 0 <= col < cols by LANES:
        transpose_block(rows + col, cols, count, cols - col, lanes + col * LANES, LANES, LANES)


cdef void transpose_to_rows(const real* lanes, Py_ssize_t count, Py_ssize_t cols, real* rows) noexcept nogil:
    cdef Py_ssize_t col
    for col from 0 <= col < cols by LANES:
        transpose_block(lanes + col * LANES, LANES, cols - col, count, rows + col, cols, cols - col)


cdef void evaluate_soft_target_rows(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef Strip strip
    cdef Py_ssize_t i
    if loss.cols > MAX_TRANSPOSED_COLS:
        for i in range(count):
            if batch.weights[i] != 0:
                strip = make_row_strip(loss, batch, first, i)
                batch.losses[i] = get_first_lane(evaluate_soft_cross_entropy(False, &strip))
        return
    cdef real* scores = batch.buffer
    cdef real* targets = scores + MAX_TRANSPOSED_COLS * LANES
    cdef real* grad = targets + MAX_TRANSPOSED_COLS * LANES
    for i from 0 <= i < count by LANES:
        strip = make_row_strip(loss, batch, first, i)
        transpose_to_lanes(strip.scores, count - i, loss.cols, scores)
        strip.size, strip.scores = loss.cols * LANES, scores
        if loss.targets != NULL:
            transpose_to_lanes(strip.targets, count - i, loss.cols, targets)
            strip.targets = targets
        if loss.grad != NULL:
            strip.grad = grad
        store(batch.losses + i, evaluate_soft_cross_entropy(True, &strip))
        if loss.grad != NULL:
            transpose_to_rows(grad, count - i, loss.cols, loss.grad + (first + i) * loss.cols)
