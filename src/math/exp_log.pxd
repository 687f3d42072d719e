# Vector exp and log, accurate to about 1 ulp, and tanh and the logistic function, to about 2 ulp.
# NaN propagates.

from libc.stdint cimport uint64_t

from math.lanes cimport zero
from simd.vector cimport (
    EXPONENT_BIAS, IS_FLOAT32, MANTISSA_BITS, REAL_MIN, as_bits, as_vec, less, mask, multiply_add, not_less,
    splat, splat_bits, vec, vec_abs, vec_bits, vec_min, vec_select, zero_unless,
)

cdef enum:
    # Series lengths that put the first dropped term below 0.1 ulp.
    EXP_DEGREE = 7 * IS_FLOAT32 + 13 * (1 - IS_FLOAT32)
    LOG_TERMS = 4 * IS_FLOAT32 + 10 * (1 - IS_FLOAT32)


cdef inline vec ln2_high() noexcept nogil:
    """ln 2 with enough trailing zero bits that a multiple of it by an exponent is exact."""
    return splat(45426.0 / 65536 if IS_FLOAT32 else 2977044472.0 / 4294967296.0)


cdef inline vec ln2_low() noexcept nogil:
    return splat(1.4286068203094173e-06 if IS_FLOAT32 else -4.2009150726810846e-11)


cdef inline vec get_rounding_shifter() noexcept nogil:
    """Adding this rounds to an integer, and leaves its biased exponent in the lowest bits."""
    return splat(1.5 * (<uint64_t>1 << MANTISSA_BITS) + EXPONENT_BIAS)


cdef inline vec reduce_for_exp(vec x, vec* power) noexcept nogil:
    """Returns r, with |r| <= ln(2) / 2 and exp(x) = power * exp(r), if `power` is in range."""
    cdef vec shifted = multiply_add(x, splat(1.4426950408889634), get_rounding_shifter())
    cdef vec negated = get_rounding_shifter() - shifted
    power[0] = as_vec(as_bits(shifted) << <int>MANTISSA_BITS)
    return multiply_add(negated, ln2_low(), multiply_add(negated, ln2_high(), x))


cdef inline vec compute_exp_remainder(vec r) noexcept nogil:
    """(exp(r) - 1 - r) / r**2 as a Taylor series, in pairs of terms to halve the dependency chain."""
    cdef double factorial = 1
    cdef int k
    for k in range(1, EXP_DEGREE + 1):
        factorial *= k
    cdef vec pair, series = zero()
    for k in range(EXP_DEGREE, 1, -2):
        pair = multiply_add(r, splat(1 / factorial), splat(k / factorial))
        series = pair if k == EXP_DEGREE else multiply_add(series, r * r, pair)
        factorial /= k * (k - 1)
    return series


cdef inline vec compute_expm1_series(vec r) noexcept nogil:
    """exp(r) - 1."""
    return multiply_add(compute_exp_remainder(r), r * r, r)


cdef inline vec assemble_exp(vec x, vec series, vec power) noexcept nogil:
    """A result below the smallest normal number is 0: denormals would slow down later kernels."""
    cdef mask normal = not_less(x, splat(-87.3365 if IS_FLOAT32 else -708.3964))
    return zero_unless(normal, multiply_add(series, power, power))


cdef inline vec vec_exp_nonpositive(vec x) noexcept nogil:
    cdef vec power
    cdef vec r = reduce_for_exp(x, &power)
    return assemble_exp(x, compute_expm1_series(r), power)


cdef inline vec clamp_exp_argument(vec x) noexcept nogil:
    """Clamps x to just above the overflow threshold."""
    return vec_min(splat(89 if IS_FLOAT32 else 710), x)


cdef inline vec vec_exp(vec x) noexcept nogil:
    """Scales by half the power of 2, which cannot overflow. Results below twice REAL_MIN are 0."""
    cdef vec power
    cdef vec r = reduce_for_exp(clamp_exp_argument(x), &power)
    cdef vec half = as_vec(as_bits(power) - as_bits(splat(REAL_MIN)))
    cdef mask normal = not_less(x, splat(-86.98 if IS_FLOAT32 else -708.04))
    return zero_unless(normal, multiply_add(compute_expm1_series(r), splat(2), splat(2)) * half)


cdef inline vec unbias_exponent(vec_bits biased) noexcept nogil:
    cdef vec shifter = get_rounding_shifter()
    return as_vec(as_bits(shifter) - splat_bits(EXPONENT_BIAS) + biased) - shifter


cdef inline vec compute_log_remainder(vec e, vec f) noexcept nogil:
    """log(2**e * (1 + f)) less e * ln2_high, from the series of 2 atanh(f / (2 + f))."""
    cdef vec s = f / (splat(2) + f)
    cdef vec series = zero()
    cdef int k
    for k in range(LOG_TERMS, 0, -1):
        series = multiply_add(series, s * s, splat(2.0 / (2 * k + 1)))
    return f + multiply_add(s, multiply_add(series, s * s, -f), e * ln2_low())


cdef inline vec vec_log1p(vec x) noexcept nogil:
    """For finite x >= 0."""
    cdef vec one = splat(1)
    cdef vec_bits biased = as_bits((one + x) * splat(1.4142135623730951)) >> <int>MANTISSA_BITS
    cdef vec power = as_vec(biased << <int>MANTISSA_BITS)
    cdef vec inverse = as_vec((splat_bits(2 * EXPONENT_BIAS) - biased) << <int>MANTISSA_BITS)
    cdef vec e = unbias_exponent(biased)
    return multiply_add(e, ln2_high(), compute_log_remainder(e, (x - (power - one)) * inverse))


cdef inline vec subtract_log(vec a, vec x) noexcept nogil:
    """a - log(x) for normal x > 0, without rounding the logarithm first."""
    cdef vec_bits one = as_bits(splat(1))
    cdef vec_bits biased = (as_bits(x) + one - as_bits(splat(0.7071067811865476))) >> <int>MANTISSA_BITS
    cdef vec f = as_vec(as_bits(x) + one - (biased << <int>MANTISSA_BITS)) - splat(1)
    cdef vec e = unbias_exponent(biased)
    return multiply_add(-e, ln2_high(), a) - compute_log_remainder(e, f)


cdef inline vec copy_sign(vec x, vec magnitude) noexcept nogil:
    return as_vec(as_bits(magnitude) | (as_bits(x) ^ as_bits(vec_abs(x))))


cdef inline vec vec_tanh(vec x) noexcept nogil:
    """From exp(2|x|) - 1, which does not cancel near 0. Past 20 the result rounds to 1."""
    cdef vec power
    cdef vec r = reduce_for_exp(vec_min(splat(40), vec_abs(x + x)), &power)
    cdef vec expm1 = multiply_add(compute_expm1_series(r), power, power - splat(1))
    return copy_sign(x, expm1 / (expm1 + splat(2)))


cdef inline vec vec_sigmoid(vec x) noexcept nogil:
    cdef vec odds = vec_exp_nonpositive(-vec_abs(x))
    return vec_select(less(x, zero()), odds, splat(1)) / (splat(1) + odds)
