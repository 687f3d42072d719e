# Single-threaded operations on a contiguous span of one parameter.

from ops.optim.args cimport Parameter, has_auxiliary_moment, has_first_moment, has_second_moment
from ops.optim.rules cimport UpdateConstants, apply_parameter_factors, apply_update_rule, flush_to_zero
from runtime.enums cimport (
    RULE_ADAM, RULE_AMSGRAD, RULE_CENTERED_RMSPROP, RULE_CENTERED_RMSPROP_MOMENTUM, RULE_MOMENTUM,
    RULE_NESTEROV, RULE_NO_STEP, RULE_RMSPROP, RULE_RMSPROP_MOMENTUM, RULE_SGD, UpdateRule,
)
from simd.vector cimport (
    LANES, REAL_MIN, load_partial, load_widened, multiply_add, real, splat, store_partial, vec, wide,
    wide_add, wide_fma, wide_reduce_sum, wide_zero, widen,
)


cdef double update_span(
    const UpdateConstants* step_constants, const Parameter* parameter, const real* grad,
    Py_ssize_t start, Py_ssize_t size,
) noexcept nogil:
    """Updates `size` weights from index `start` by `grad[:size]`. Returns their penalty before that."""
    # Local copies, which the stores cannot alias.
    cdef UpdateConstants constants = step_constants[0]
    cdef Parameter span = parameter[0]
    cdef UpdateRule rule = RULE_NO_STEP if grad == NULL else constants.rule
    apply_parameter_factors(&constants, parameter)
    span.value += start
    span.grad = grad
    if has_first_moment(rule):
        span.first_moment += start
    if has_second_moment(rule):
        span.second_moment += start
    if has_auxiliary_moment(rule):
        span.auxiliary_moment += start
    if rule == RULE_ADAM:
        return apply_update_rule(RULE_ADAM, &constants, &span, size)
    if rule == RULE_SGD:
        return apply_update_rule(RULE_SGD, &constants, &span, size)
    if rule == RULE_MOMENTUM:
        return apply_update_rule(RULE_MOMENTUM, &constants, &span, size)
    if rule == RULE_NESTEROV:
        return apply_update_rule(RULE_NESTEROV, &constants, &span, size)
    if rule == RULE_RMSPROP:
        return apply_update_rule(RULE_RMSPROP, &constants, &span, size)
    if rule == RULE_RMSPROP_MOMENTUM:
        return apply_update_rule(RULE_RMSPROP_MOMENTUM, &constants, &span, size)
    if rule == RULE_AMSGRAD:
        return apply_update_rule(RULE_AMSGRAD, &constants, &span, size)
    if rule == RULE_CENTERED_RMSPROP:
        return apply_update_rule(RULE_CENTERED_RMSPROP, &constants, &span, size)
    if rule == RULE_CENTERED_RMSPROP_MOMENTUM:
        return apply_update_rule(RULE_CENTERED_RMSPROP_MOMENTUM, &constants, &span, size)
    return apply_update_rule(RULE_NO_STEP, &constants, &span, size)


cdef void update_average_span(real* average, const real* value, Py_ssize_t size, real decay) noexcept nogil:
    """`average = value + decay * (average - value)`, which is exact for a constant `value`."""
    cdef Py_ssize_t i
    cdef vec weights
    for i from 0 <= i < size by LANES:
        weights = load_partial(value + i, size - i)
        weights = multiply_add(splat(decay), load_partial(average + i, size - i) - weights, weights)
        store_partial(average + i, flush_to_zero(weights, REAL_MIN), size - i)


cdef double sum_span_squares(const real* values, Py_ssize_t size) noexcept nogil:
    """Accumulates in float64, so that float32 values cannot overflow."""
    cdef wide sums[4]
    cdef wide terms
    cdef Py_ssize_t i, unrolled_size = size - size % (4 * LANES)
    cdef int j
    for j in range(4):
        sums[j] = wide_zero()
    for i from 0 <= i < unrolled_size by 4 * LANES:
        for j in range(4):
            terms = load_widened(values + i + j * LANES)
            sums[j] = wide_fma(terms, terms, sums[j])
    for i from unrolled_size <= i < size by LANES:
        terms = widen(load_partial(values + i, size - i))
        sums[0] = wide_fma(terms, terms, sums[0])
    return wide_reduce_sum(wide_add(wide_add(sums[0], sums[1]), wide_add(sums[2], sums[3])))


cdef void scale_span(real* values, Py_ssize_t size, real factor) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < size by LANES:
        store_partial(values + i, load_partial(values + i, size - i) * splat(factor), size - i)


cdef inline double get_max_norm_factor(double squared_norm, double max_norm) noexcept nogil:
    return max_norm / sqrt(squared_norm) if squared_norm > max_norm * max_norm else 1


cdef void constrain_row_norm(const Parameter* parameter, Py_ssize_t row, double max_norm) noexcept nogil:
    """Scales a row of a regularized parameter down to a norm of at most `max_norm`."""
    if not (parameter.regularized and max_norm < INFINITY):
        return
    cdef real* weights = parameter.value + row * parameter.cols
    cdef real factor = get_max_norm_factor(sum_span_squares(weights, parameter.cols), max_norm)
    if factor != 1:
        scale_span(weights, parameter.cols, factor)
