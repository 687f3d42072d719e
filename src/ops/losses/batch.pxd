# A batch of rows in a thread's scratch: their labels and weights, and the weighted sum of their losses.

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset

from math.compensated_sum cimport CompensatedSum, add_partial_sum
from ops.losses.args cimport (
    LossArgs, SUM_BLOCK_SIZE, has_soft_targets, is_class_index, is_ignored_label, read_sample_weights,
)
from runtime.interface cimport SCRATCH_BYTES
from runtime.parallel cimport round_up
from simd.vector cimport (
    IS_FLOAT32, LANES, load, load_partial, load_wide, load_words, mask, real, splat_word, store, wide,
    wide_fma, wide_zero, widen, words_not_equal, zero_unless,
)

cdef enum:
    BATCH_ROWS = 256
    BATCH_BUFFER_SIZE = (SCRATCH_BYTES - 64 * 1024) // 8 * (1 + IS_FLOAT32)     # elements

# Per-row arrays are padded with zeros to a whole vector.
cdef struct LossBatch:
    double weights[BATCH_ROWS]
    real factors[BATCH_ROWS]        # weight * scale, which multiplies the row's gradient
    real losses[BATCH_ROWS]         # unweighted
    uint32_t labels[BATCH_ROWS]     # 0 for an ignored row
    real buffer[BATCH_BUFFER_SIZE]  # for the kernel


cdef inline bint prepare_batch(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Reads `count` rows from row `first`. Returns whether any has weight 0."""
    cdef Py_ssize_t i, zero_weight_count = 0
    cdef int64_t label
    cdef bint is_included
    cdef const int64_t* labels = loss.labels
    cdef uint32_t last_class = loss.cols - 1
    read_sample_weights(loss, first, count, batch.weights)
    if labels != NULL and not loss.has_ignore_index:
        for i in range(count):      # clamped, because another thread may have changed the labels
            batch.labels[i] = min(<uint32_t>labels[first + i], last_class)
    elif labels != NULL:
        for i in range(count):
            label = labels[first + i]
            is_included = is_class_index(loss, label) & (not is_ignored_label(loss, label))
            batch.labels[i] = <uint32_t>label * is_included
            batch.weights[i] *= is_included
    if labels != NULL and loss.class_weight != NULL and not has_soft_targets(loss):
        for i in range(count):
            batch.weights[i] *= loss.class_weight[batch.labels[i]]
    for i in range(count):
        batch.factors[i] = <real>(batch.weights[i] * loss.scale)
        zero_weight_count += batch.weights[i] == 0
    for i in range(count, round_up(count, LANES)):
        batch.labels[i] = 0
        batch.factors[i] = 0
        batch.weights[i] = 0
    return zero_weight_count != 0


cdef inline mask mask_nonzero_weights(const double* weights) noexcept nogil:
    cdef uint32_t flags[LANES]
    cdef int i
    for i in range(LANES):
        flags[i] = weights[i] != 0
    return words_not_equal(load_words(flags), splat_word(0))


cdef inline void clear_zero_weight_rows(
    const LossArgs* loss, LossBatch* batch, Py_ssize_t first, Py_ssize_t count, bint clears_gradient
) noexcept nogil:
    """A row of weight 0 has loss 0 and gradient 0, even if its scores are not finite."""
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store(batch.losses + i, zero_unless(mask_nonzero_weights(batch.weights + i), load(batch.losses + i)))
    if loss.grad != NULL and clears_gradient:
        for i in range(count):
            if batch.weights[i] == 0:
                memset(loss.grad + (first + i) * loss.cols, 0, loss.cols * sizeof(real))


cdef inline void accumulate_batch(
    const LossArgs* loss, const LossBatch* batch, Py_ssize_t first, Py_ssize_t count, CompensatedSum* total
) noexcept nogil:
    """Adds the weighted losses to `total`, and writes them to `loss.row_losses`."""
    cdef Py_ssize_t start, i
    if loss.row_losses != NULL:
        for i in range(count):
            loss.row_losses[first + i] = <real>(batch.weights[i] * batch.losses[i] * loss.gain)
    cdef wide losses
    for start from 0 <= start < count by SUM_BLOCK_SIZE:
        losses = wide_zero()
        for i from start <= i < min(start + SUM_BLOCK_SIZE, count) by LANES:
            losses = wide_fma(
                load_wide(&batch.weights[i]), widen(load_partial(&batch.losses[i], count - i)), losses
            )
        add_partial_sum(total, losses)
