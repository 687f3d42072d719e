# The rows' total weight, and the validation that precedes any write. Python formats the error message.

from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.lanes cimport zero
from ops.losses.args cimport (
    LossArgs, SUM_BLOCK_SIZE, has_sample_weight, is_class_index, is_ignored_label, is_pointwise,
    read_sample_weights,
)
from runtime.parallel cimport Range, get_range_size, round_up
from simd.vector cimport (
    LANES, less, load_partial, load_wide, mask_to_bits, real, vec, vec_min, wide, wide_add, wide_fma,
    wide_reduce_sum, wide_zero, widen,
)


cdef inline bint is_valid_weight(double weight) noexcept nogil:
    return (0 <= weight) & (weight < INFINITY)


cdef double compute_soft_target_weight(const LossArgs* loss, const real* target) noexcept nogil:
    """The mean class weight under `target`, or NaN if that is not a probability distribution."""
    cdef wide mass = wide_zero(), weight = wide_zero()
    cdef vec probability, minimum = zero()
    cdef Py_ssize_t i
    for i from 0 <= i < loss.cols by LANES:
        probability = load_partial(target + i, loss.cols - i)
        minimum = vec_min(minimum, probability)
        mass = wide_add(mass, widen(probability))
        if loss.class_weight != NULL:
            weight = wide_fma(
                widen(probability), widen(load_partial(loss.class_weight + i, loss.cols - i)), weight
            )
    if mask_to_bits(less(minimum, zero())) or not fabs(wide_reduce_sum(mass) - 1) <= 0.01:
        return NAN
    return 1 if loss.class_weight == NULL else wide_reduce_sum(weight)


cdef inline double get_target_weight(const LossArgs* loss, Py_ssize_t row) noexcept nogil:
    """The factor that a row's label or probabilities contribute to its weight."""
    if loss.labels == NULL:
        return compute_soft_target_weight(loss, loss.targets + row * loss.cols)
    cdef int64_t label = loss.labels[row]
    if is_ignored_label(loss, label) or not is_class_index(loss, label):
        return 0
    return 1 if loss.class_weight == NULL else loss.class_weight[label]


cdef double compute_total_weight(const LossArgs* loss, Range rows) noexcept nogil:
    """The total weight of `rows`, or NaN if a label, probability or sample weight is invalid."""
    cdef Py_ssize_t row, included_count = get_range_size(rows), invalid_count = 0
    cdef int64_t label
    if loss.labels != NULL:
        if loss.has_ignore_index:
            for row in range(rows.start, rows.stop):
                label = loss.labels[row]
                included_count -= is_ignored_label(loss, label)
                invalid_count += not (is_ignored_label(loss, label) | is_class_index(loss, label))
        else:
            for row in range(rows.start, rows.stop):
                invalid_count += not is_class_index(loss, loss.labels[row])
        if invalid_count:
            return NAN
        if not has_sample_weight(loss) and loss.class_weight == NULL:
            return included_count

    cdef double weights[SUM_BLOCK_SIZE]
    cdef CompensatedSum total = make_compensated_sum()
    cdef wide block_weight
    cdef Py_ssize_t first, count, i
    for first from rows.start <= first < rows.stop by SUM_BLOCK_SIZE:
        count = min(<Py_ssize_t>SUM_BLOCK_SIZE, rows.stop - first)
        read_sample_weights(loss, first, count, weights)
        for i in range(count):
            invalid_count += not is_valid_weight(weights[i])
        if not is_pointwise(loss.kind):
            for i in range(count):
                weights[i] *= get_target_weight(loss, first + i)
        for i in range(count, round_up(count, LANES)):
            weights[i] = 0
        block_weight = wide_zero()
        for i from 0 <= i < count by LANES:
            block_weight = wide_add(block_weight, load_wide(weights + i))
        add_partial_sum(&total, block_weight)
    return NAN if invalid_count else wide_reduce_sum(get_compensated_sum(&total))


cdef bint are_valid_weights(const real* weights, Py_ssize_t count) noexcept nogil:
    """`weights` may be NULL."""
    cdef Py_ssize_t i, invalid_count = 0
    if weights != NULL:
        for i in range(count):
            invalid_count += not is_valid_weight(weights[i])
    return not invalid_count
