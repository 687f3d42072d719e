# The update rules, with PyTorch's formulas. Penalty, moments and step take one pass over the weights.
#
# A value that decays geometrically becomes denormal, where arithmetic is slow and rounding stops the
# decay. So a moment below REAL_MIN is flushed to 0, and so is a decaying weight below sqrt(REAL_MIN):
# with a lower threshold, its squared gradient would be flushed first and the weight would stay.

from libc.math cimport pow, sqrt
from libc.stdint cimport int64_t

from math.cache_policy cimport PREFETCH_DISTANCE
from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.exp_log cimport copy_sign
from math.lanes cimport zero
from ops.optim.args cimport (
    OptimizerArgs, Parameter, has_auxiliary_moment, has_first_moment, has_second_moment,
)
from runtime.enums cimport RULE_ADAM, RULE_AMSGRAD, RULE_MOMENTUM, RULE_NO_STEP, RULE_SGD, UpdateRule
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, REAL_MIN, load_partial, multiply_add, not_equal, not_less, prefetch,
    prefetch_for_write, real, splat, store_partial, vec, vec_abs, vec_max, vec_sqrt, wide_reduce_sum, widen,
    zero_unless,
)

cdef enum:
    PENALTY_BLOCK_SIZE = 32 * LANES     # elements whose penalty is summed in `real`

cdef enum Regularization:
    NO_REGULARIZATION
    DECOUPLED_DECAY
    PENALTIES               # l1 and l2, and the decoupled decay

# The constants of one step.
cdef struct UpdateConstants:
    UpdateRule rule
    bint prefetches
    bint regularizes        # whether l1, l2 or weight_decay is positive
    real step_size          # minus the learning rate, including the bias corrections
    real gradient_scale
    real beta1
    real beta2
    real gain1              # the gradient's weight in the first moment
    real gain2              # 1 - beta2
    real eps
    real l1
    real l2
    real decay
    real min_weight         # smaller weights are flushed to 0


cdef inline UpdateConstants make_update_constants(
    const OptimizerArgs* optimizer, int64_t step
) noexcept nogil:
    """`step` counts from 1."""
    cdef double rate = optimizer.learning_rate, eps = optimizer.eps, correction
    cdef double gain1 = 1 if step == 1 else 1 - optimizer.dampening
    cdef bint decays = optimizer.l2 > 0 or optimizer.weight_decay > 0
    if optimizer.rule in (RULE_ADAM, RULE_AMSGRAD):
        correction = sqrt(1 - pow(optimizer.beta2, step))
        rate *= correction / (1 - pow(optimizer.beta1, step))
        eps *= correction
        gain1 = 1 - optimizer.beta1
    return UpdateConstants(
        rule=optimizer.rule,
        prefetches=True,
        regularizes=decays or optimizer.l1 > 0,
        step_size=-rate,
        gradient_scale=optimizer.gradient_scale,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        gain1=gain1,
        gain2=1 - optimizer.beta2,
        eps=max(eps, sqrt(REAL_MIN)),       # the root of the largest second moment that is flushed
        l1=optimizer.l1,
        l2=optimizer.l2,
        decay=optimizer.learning_rate * optimizer.weight_decay,
        min_weight=sqrt(REAL_MIN) if decays else 0,
    )


cdef inline void apply_parameter_factors(
    UpdateConstants* constants, const Parameter* parameter
) noexcept nogil:
    constants.regularizes = constants.regularizes and parameter.regularized and parameter.decay_factor != 0
    constants.step_size *= parameter.learning_rate_factor
    constants.l1 *= parameter.decay_factor
    constants.l2 *= parameter.decay_factor
    constants.decay *= parameter.learning_rate_factor * parameter.decay_factor


cdef inline vec flush_to_zero(vec values, real threshold) noexcept nogil:
    """Zeroes the lanes whose magnitude is below `threshold`. NaN propagates."""
    return zero_unless(not_less(vec_abs(values), splat(threshold)), values)


cdef inline vec update_moment(real* moment, Py_ssize_t lane_count, real beta, vec increment) noexcept nogil:
    """Stores and returns `beta * moment + increment`."""
    cdef vec value = multiply_add(splat(beta), load_partial(moment, lane_count), increment)
    value = flush_to_zero(value, REAL_MIN)
    store_partial(moment, value, lane_count)
    return value


cdef inline vec compute_step_direction(
    UpdateRule rule, const UpdateConstants* constants, const Parameter* parameter, Py_ssize_t i,
    Py_ssize_t lane_count, vec grad,
) noexcept nogil:
    """Updates the moments at index `i`, and returns the vector that `step_size` multiplies."""
    cdef vec velocity, variance, mean
    cdef vec gain1 = splat(constants.gain1), gain2 = splat(constants.gain2)
    if rule == RULE_SGD:
        return grad
    if not has_second_moment(rule):
        velocity = update_moment(parameter.first_moment + i, lane_count, constants.beta1, gain1 * grad)
        return velocity if rule == RULE_MOMENTUM else multiply_add(splat(constants.beta1), velocity, grad)
    variance = update_moment(parameter.second_moment + i, lane_count, constants.beta2, gain2 * grad * grad)
    if rule == RULE_AMSGRAD:
        variance = vec_max(load_partial(parameter.auxiliary_moment + i, lane_count), variance)
        store_partial(parameter.auxiliary_moment + i, variance, lane_count)
    elif has_auxiliary_moment(rule):
        mean = update_moment(parameter.auxiliary_moment + i, lane_count, constants.beta2, gain2 * grad)
        variance = vec_max(zero(), multiply_add(-mean, mean, variance))     # rounding can make it negative
    cdef vec denominator = vec_sqrt(variance) + splat(constants.eps)
    if not has_first_moment(rule):
        return grad / denominator
    if rule in (RULE_ADAM, RULE_AMSGRAD):
        velocity = update_moment(parameter.first_moment + i, lane_count, constants.beta1, gain1 * grad)
        return velocity / denominator
    return update_moment(parameter.first_moment + i, lane_count, constants.beta1, grad / denominator)


cdef inline vec update_vector(
    UpdateRule rule, Regularization regularization, const UpdateConstants* constants,
    const Parameter* parameter, Py_ssize_t i, Py_ssize_t lane_count, vec penalty,
) noexcept nogil:
    """Updates `lane_count` weights from index `i`. Returns `penalty` plus their penalty before that."""
    cdef vec grad, l1_gradient, weights = load_partial(parameter.value + i, lane_count)
    cdef vec magnitude = vec_abs(weights), l1 = splat(constants.l1), l2 = splat(constants.l2)
    if regularization == PENALTIES:
        penalty = multiply_add(magnitude, multiply_add(magnitude, l2 * splat(0.5), l1), penalty)
    if rule == RULE_NO_STEP:
        return penalty
    grad = load_partial(parameter.grad + i, lane_count) * splat(constants.gradient_scale)
    if regularization == PENALTIES:
        l1_gradient = zero_unless(not_equal(weights, zero()), copy_sign(weights, l1))
        grad = multiply_add(l2, weights, grad + l1_gradient)
    if regularization != NO_REGULARIZATION:
        weights = multiply_add(splat(-constants.decay), weights, weights)
    cdef vec direction = compute_step_direction(rule, constants, parameter, i, lane_count, grad)
    weights = multiply_add(splat(constants.step_size), direction, weights)
    if regularization != NO_REGULARIZATION:
        weights = flush_to_zero(weights, constants.min_weight)
    store_partial(parameter.value + i, weights, lane_count)
    return penalty


cdef inline vec update_block(
    UpdateRule rule, Regularization regularization, const UpdateConstants* constants,
    const Parameter* parameter, Py_ssize_t start, Py_ssize_t stop,
) noexcept nogil:
    cdef vec penalty = zero()
    cdef Py_ssize_t i
    while start + CACHE_LINE_ELEMENTS <= stop:
        if rule != RULE_NO_STEP and constants.prefetches:
            # Other cores share these cache lines, so each store would stall on their invalidation.
            prefetch_for_write(parameter.value + start + PREFETCH_DISTANCE)
            prefetch(parameter.grad + start + PREFETCH_DISTANCE)
        for i from 0 <= i < CACHE_LINE_ELEMENTS by LANES:
            penalty = update_vector(rule, regularization, constants, parameter, start + i, LANES, penalty)
        start += CACHE_LINE_ELEMENTS
    for i from start <= i < stop by LANES:
        penalty = update_vector(rule, regularization, constants, parameter, i, stop - i, penalty)
    return penalty


cdef inline double apply_update_rule(
    UpdateRule rule, const UpdateConstants* constants, const Parameter* parameter, Py_ssize_t size
) noexcept nogil:
    """Updates the first `size` weights, and returns their penalty before the update."""
    if not constants.regularizes:
        update_block(rule, NO_REGULARIZATION, constants, parameter, 0, size)
        return 0
    if rule == RULE_ADAM and constants.l1 == 0 and constants.l2 == 0:
        update_block(rule, DECOUPLED_DECAY, constants, parameter, 0, size)
        return 0
    cdef CompensatedSum penalty = make_compensated_sum()
    cdef Py_ssize_t start, stop
    for start from 0 <= start < size by PENALTY_BLOCK_SIZE:
        stop = min(start + PENALTY_BLOCK_SIZE, size)
        add_partial_sum(&penalty, widen(update_block(rule, PENALTIES, constants, parameter, start, stop)))
    return wide_reduce_sum(get_compensated_sum(&penalty))
