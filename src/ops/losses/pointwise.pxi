# Divides a pointwise loss into runs of elements. A row's loss is the sum of its terms, and rows matter
# only where there are per-row weights or results, or per-column options.

from math.cache_policy cimport (
    CACHE_PREFETCH, CACHE_STREAM, CachePolicy, choose_cache_policy, flush_streaming_stores,
)
from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.lanes cimport pad_lanes, reduce_sum, zero
from ops.losses.args cimport LossArgs, REAL_TARGETS, has_sample_weight, is_pointwise
from ops.losses.batch cimport BATCH_ROWS, LossBatch
from ops.losses.terms cimport multiply_no_nan
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, equal, get_first_lane, load, load_partial, real, splat, store, vec,
    wide_reduce_sum, widen, zero_unless,
)
# requires: ops/losses/pointwise_runs.pxi ops/losses/targets.pxi

cdef enum:
    MAX_SHORT_ROW = 4 * LANES
    POINTWISE_BUFFER_SIZE = BATCH_ROWS * MAX_SHORT_ROW + 5 * CACHE_LINE_ELEMENTS    # > TARGET_CHUNK_SIZE

# The layout of `LossBatch.buffer`, with one value per element of a run.
cdef struct PointwiseBuffers:
    real targets[POINTWISE_BUFFER_SIZE]
    real factors[POINTWISE_BUFFER_SIZE]
    real losses[POINTWISE_BUFFER_SIZE]
    real weights[POINTWISE_BUFFER_SIZE]
    real quantiles[POINTWISE_BUFFER_SIZE]


cdef inline bint has_column_options(const LossArgs* loss) noexcept nogil:
    return loss.output_weight != NULL or loss.quantiles != NULL or loss.masks_missing_targets


cdef inline bint is_flat_loss(const LossArgs* loss) noexcept nogil:
    return is_pointwise(loss.kind) and not (
        has_sample_weight(loss) or loss.row_losses != NULL or has_column_options(loss)
    )


cdef inline bint has_short_pointwise_rows(const LossArgs* loss) noexcept nogil:
    """If so, a whole batch of rows is one run."""
    return is_pointwise(loss.kind) and loss.cols <= MAX_SHORT_ROW


cdef inline CachePolicy choose_pointwise_cache_policy(const LossArgs* loss) noexcept nogil:
    cdef CachePolicy cache_policy = choose_cache_policy(loss.grad, loss.rows * loss.cols, loss.scores)
    return CACHE_PREFETCH if cache_policy == CACHE_STREAM and not is_flat_loss(loss) else cache_policy


cdef inline PointwiseRun make_pointwise_run(
    const LossArgs* loss, PointwiseBuffers* buffers, Py_ssize_t offset, Py_ssize_t size, const real* factors,
    real* losses,
) noexcept nogil:
    cdef real* grad = NULL if loss.grad == NULL else loss.grad + offset
    return PointwiseRun(
        size, loss.scores + offset, read_targets(loss, offset, size, buffers.targets), loss.trusted,
        loss.negative_target, grad, factors, losses, NULL, choose_pointwise_cache_policy(loss),
    )


cdef double sum_pointwise_loss(
    const LossArgs* loss, LossBatch* batch, Range elements, real factor
) noexcept nogil:
    """The loss of `elements`, whose gradient `factor` multiplies."""
    cdef CompensatedSum total = make_compensated_sum()
    cdef PointwiseRun run
    cdef Py_ssize_t offset, step = TARGET_CHUNK_SIZE
    if loss.target_type == REAL_TARGETS:
        step = get_range_size(elements)
    for offset from elements.start <= offset < elements.stop by step:
        run = make_pointwise_run(
            loss, <PointwiseBuffers*>batch.buffer, offset, min(step, elements.stop - offset), &factor, NULL
        )
        evaluate_pointwise_run(loss.kind, loss.parameter, &run, &total)
    flush_streaming_stores(choose_pointwise_cache_policy(loss))
    return wide_reduce_sum(get_compensated_sum(&total))


cdef void evaluate_with_column_options(
    const LossArgs* loss, PointwiseBuffers* buffers, Py_ssize_t offset, Py_ssize_t row_count, Range columns
) noexcept nogil:
    """Evaluates part of one row, or whole rows, from the row factors in `buffers.factors`.

    Leaves each element's loss, multiplied by its output weight and mask, in `buffers.losses`.
    """
    cdef Py_ssize_t row, i, width = get_range_size(columns), size = row_count * width
    cdef PointwiseRun run = make_pointwise_run(loss, buffers, offset, size, buffers.factors, buffers.losses)
    cdef vec weights, targets
    for row in range(row_count):
        for i from 0 <= i < width by LANES:
            weights = splat(1)
            if loss.output_weight != NULL:
                weights = load_partial(loss.output_weight + columns.start + i, width - i)
            store(buffers.weights + row * width + i, weights)
            if loss.quantiles != NULL:
                store(
                    buffers.quantiles + row * width + i,
                    load_partial(loss.quantiles + columns.start + i, width - i),
                )
    if loss.quantiles != NULL:
        run.quantiles = &buffers.quantiles[0]
    for i from 0 <= i < size by LANES:
        weights = load(buffers.weights + i)
        if loss.masks_missing_targets:
            targets = load_partial(run.targets + i, size - i)
            weights = zero_unless(equal(targets, targets), weights)
            store(buffers.weights + i, weights)
        store(buffers.factors + i, load(buffers.factors + i) * weights)
    evaluate_pointwise_run(loss.kind, loss.parameter, &run, NULL)
    for i from 0 <= i < size by LANES:
        store(buffers.losses + i, multiply_no_nan(load(buffers.weights + i), load(buffers.losses + i)))


cdef double sum_row_with_column_options(
    const LossArgs* loss, PointwiseBuffers* buffers, Py_ssize_t row, real factor
) noexcept nogil:
    cdef CompensatedSum total = make_compensated_sum()
    cdef Py_ssize_t start, i, size
    for start from 0 <= start < loss.cols by TARGET_CHUNK_SIZE:
        size = min(<Py_ssize_t>TARGET_CHUNK_SIZE, loss.cols - start)
        for i from 0 <= i < size by LANES:
            store(buffers.factors + i, splat(factor))
        evaluate_with_column_options(loss, buffers, row * loss.cols + start, 1, Range(start, start + size))
        for i from 0 <= i < size by LANES:
            add_partial_sum(&total, widen(load_partial(buffers.losses + i, size - i)))
    return wide_reduce_sum(get_compensated_sum(&total))


cdef void evaluate_long_pointwise_rows(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef PointwiseBuffers* buffers = <PointwiseBuffers*>batch.buffer
    cdef Py_ssize_t i, offset
    for i in range(count):
        offset = (first + i) * loss.cols
        if batch.weights[i] == 0:
            continue
        if has_column_options(loss):
            batch.losses[i] = sum_row_with_column_options(loss, buffers, first + i, batch.factors[i])
        else:
            batch.losses[i] = sum_pointwise_loss(
                loss, batch, Range(offset, offset + loss.cols), batch.factors[i]
            )


cdef inline void broadcast_row_factors(
    const real* factors, Py_ssize_t count, Py_ssize_t cols, bint is_constant, real* result
) noexcept nogil:
    cdef Py_ssize_t i, col
    for i in range(count):
        if is_constant:
            for col in range(cols):
                result[i * cols + col] = factors[i]
        else:
            for col from 0 <= col < MAX_SHORT_ROW by LANES:
                if col < cols:
                    store(result + i * cols + col, splat(factors[i]))


cdef inline void sum_short_rows(
    const real* losses, Py_ssize_t count, Py_ssize_t cols, bint is_constant, real* result
) noexcept nogil:
    cdef Py_ssize_t i, col
    cdef real total
    cdef vec terms
    for i in range(count):
        if is_constant:
            total = 0
            for col in range(cols):
                total += losses[i * cols + col]
        else:
            terms = zero()
            for col from 0 <= col < MAX_SHORT_ROW by LANES:
                if col < cols:
                    terms = terms + pad_lanes(load(losses + i * cols + col), cols - col, zero())
            total = get_first_lane(reduce_sum(terms))
        result[i] = total


cdef inline void evaluate_batch_as_run(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count, Py_ssize_t cols,
    bint is_constant,
) noexcept nogil:
    """If `cols` is a compile-time constant, the compiler vectorizes across the rows."""
    cdef PointwiseBuffers* buffers = <PointwiseBuffers*>batch.buffer
    cdef PointwiseRun run
    broadcast_row_factors(batch.factors, count, cols, is_constant, buffers.factors)
    if has_column_options(loss):
        evaluate_with_column_options(loss, buffers, first * cols, count, Range(0, cols))
    else:
        run = make_pointwise_run(loss, buffers, first * cols, count * cols, buffers.factors, buffers.losses)
        evaluate_pointwise_run(loss.kind, loss.parameter, &run, NULL)
    sum_short_rows(buffers.losses, count, cols, is_constant, batch.losses)


cdef void evaluate_short_pointwise_rows(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef PointwiseRun run
    if loss.cols == 1 and not has_column_options(loss):
        run = make_pointwise_run(
            loss, <PointwiseBuffers*>batch.buffer, first, count, batch.factors, batch.losses
        )
        evaluate_pointwise_run(loss.kind, loss.parameter, &run, NULL)
    elif loss.cols == 2:
        evaluate_batch_as_run(loss, batch, first, count, 2, True)
    elif loss.cols == 3:
        evaluate_batch_as_run(loss, batch, first, count, 3, True)
    elif loss.cols == 4:
        evaluate_batch_as_run(loss, batch, first, count, 4, True)
    else:
        evaluate_batch_as_run(loss, batch, first, count, loss.cols, False)
