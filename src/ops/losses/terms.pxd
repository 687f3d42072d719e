# The formulas of the pointwise losses, which compare each score with its own target.

from math.exp_log cimport (
    clamp_exp_argument, compute_exp_remainder, subtract_log, vec_exp, vec_exp_nonpositive,
)
from math.lanes cimport pad_lanes, zero
from ops.losses.args cimport is_binary_hinge
from runtime.enums cimport (
    ABSOLUTE_ERROR, HUBER, LossKind, POISSON, SIGMOID_CROSS_ENTROPY, SQUARED_BINARY_HINGE, SQUARED_ERROR,
)
from simd.vector cimport (
    REAL_MAX, REAL_MIN, as_bits, as_vec, less, mask, mask_to_bits, multiply_add, not_equal, real, splat, vec,
    vec_abs, vec_bits, vec_max, vec_min, vec_select, zero_unless,
)

cdef struct LossTerm:
    vec loss
    vec slope               # the derivative with respect to the score


cdef inline bint requires_target_validation(LossKind kind) noexcept nogil:
    """For the other kinds, an invalid target makes the loss inf or NaN."""
    return kind not in (SQUARED_ERROR, ABSOLUTE_ERROR, HUBER)


cdef inline vec_bits compute_target_errors(
    LossKind kind, real negative_target, vec target, Py_ssize_t lane_count
) noexcept nogil:
    """The bits of +-0 where a target is valid, so that results can be accumulated with `|`."""
    cdef vec low = splat(0 if kind in (SIGMOID_CROSS_ENTROPY, POISSON) else -REAL_MAX)
    cdef vec high = splat(1 if kind == SIGMOID_CROSS_ENTROPY else REAL_MAX)
    target = pad_lanes(target, lane_count, splat(1))
    if is_binary_hinge(kind):
        return as_bits(zero_unless(not_equal(target, splat(1)), target - splat(negative_target)))
    return as_bits(target - vec_max(vec_min(target, high), low))


cdef inline bint has_target_errors(vec_bits errors) noexcept nogil:
    return mask_to_bits(not_equal(as_vec(errors), zero())) != 0


cdef inline vec select_by_sign(vec x, vec if_negative, vec if_positive) noexcept nogil:
    """Propagates 0 and NaN."""
    return vec_select(less(zero(), x), if_positive, vec_select(less(x, zero()), if_negative, x))


cdef inline vec multiply_no_nan(vec factor, vec value) noexcept nogil:
    """`factor * value`, but 0 where `factor` is 0, even if `value` is inf or NaN."""
    return zero_unless(not_equal(factor, zero()), factor * value)


cdef inline vec exp_negative_abs(vec score) noexcept nogil:
    return vec_exp_nonpositive(-vec_abs(score))


cdef inline LossTerm compute_sigmoid_term(vec score, vec target) noexcept nogil:
    """Uses the less likely class, which avoids cancellation. The loss omits log1p(exp(-abs(score)))."""
    cdef mask is_negative = less(score, zero())
    cdef vec odds = exp_negative_abs(score)
    cdef vec probability = odds / (splat(1) + odds)
    target = vec_select(is_negative, target, splat(1) - target)
    return LossTerm(
        multiply_no_nan(target, vec_abs(score)),
        vec_select(is_negative, probability - target, target - probability),
    )


cdef inline LossTerm compute_binary_hinge_term(
    vec score, vec target, vec margin, bint squared
) noexcept nogil:
    cdef vec sign = vec_select(less(zero(), target), splat(-1), splat(1))
    cdef vec excess = vec_max(zero(), multiply_add(sign, score, margin))
    if squared:
        return LossTerm(excess * excess, (excess + excess) * sign)
    return LossTerm(excess, vec_select(less(zero(), excess), sign, excess))


cdef inline LossTerm compute_poisson_term(vec score, vec target, bint half_deviance) noexcept nogil:
    cdef vec rate = vec_exp(score)
    score = clamp_exp_argument(score)       # avoids inf - inf
    if not half_deviance:
        return LossTerm(rate - multiply_no_nan(target, score), rate - target)
    # This is target * (exp(log_ratio) - 1 - log_ratio), which cancels near a good fit.
    cdef vec log_ratio = subtract_log(score, vec_max(splat(REAL_MIN), target))
    cdef vec loss = vec_select(
        less(vec_abs(log_ratio), splat(0.35)),
        target * (log_ratio * log_ratio * compute_exp_remainder(log_ratio)),
        (rate - target) - multiply_no_nan(target, log_ratio),
    )
    return LossTerm(loss, rate - target)


cdef inline LossTerm compute_quantile_term(vec error, vec quantile, vec complement) noexcept nogil:
    cdef vec slope = select_by_sign(error, -quantile, complement)
    return LossTerm(multiply_no_nan(slope, error), slope)


cdef inline LossTerm compute_loss_term(LossKind kind, double parameter, vec score, vec target) noexcept nogil:
    cdef vec error = score - target, slope
    if kind == SIGMOID_CROSS_ENTROPY:
        return compute_sigmoid_term(score, target)
    if is_binary_hinge(kind):
        return compute_binary_hinge_term(score, target, splat(parameter), kind == SQUARED_BINARY_HINGE)
    if kind == SQUARED_ERROR:
        return LossTerm(error * error, error + error)
    if kind == ABSOLUTE_ERROR:
        return LossTerm(vec_abs(error), select_by_sign(error, splat(-1), splat(1)))
    if kind == HUBER:
        slope = vec_max(splat(-parameter), vec_min(splat(parameter), error))
        return LossTerm(slope * multiply_add(slope, splat(-0.5), error), slope)
    if kind == POISSON:
        return compute_poisson_term(score, target, parameter != 0)
    return compute_quantile_term(error, splat(parameter), splat(1 - parameter))
