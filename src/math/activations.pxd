# Each activation's value and derivative on one vector. The compiler drops an unused derivative.
# NaN propagates, and an infinite input gives the limit.
#
# A long formula has two stages: `exponentiate_*`, and `evaluate_*`, which takes that stage's result.

from libc.stdint cimport int64_t

from math.exp_log cimport (
    assemble_exp, compute_expm1_series, get_rounding_shifter, ln2_high, ln2_low, reduce_for_exp,
    vec_exp_nonpositive, vec_sigmoid, vec_tanh,
)
from math.lanes cimport zero
from simd.vector cimport (
    EXPONENT_BIAS, HAS_FMA, IS_FLOAT32, MANTISSA_BITS, as_bits, as_vec, less, mask, multiply_add,
    not_less_equal, splat, splat_bits, vec, vec_abs, vec_bits, vec_max, vec_min, vec_select, zero_unless,
)

cdef enum:
    # Tails are computed times 2**TAIL_SHIFT, so that exp does not underflow before x * exp does.
    TAIL_SHIFT = 12

cdef struct ActivationResult:
    vec value
    vec derivative


cdef inline vec get_tail_unit() noexcept nogil:
    return splat(1.0 / (1 << TAIL_SHIFT))


cdef inline vec multiply_add_exact(vec a, vec b, vec c) noexcept nogil:
    """a * b + c for c near -a * b, without the product's rounding error."""
    if HAS_FMA:
        return multiply_add(a, b, c)
    cdef vec_bits high_bits = ~splat_bits((1 << (MANTISSA_BITS // 2 + 1)) - 1)
    cdef vec a_high = as_vec(as_bits(a) & high_bits), b_high = as_vec(as_bits(b) & high_bits)
    return (a_high * b_high + c) + (a_high * (b - b_high) + (a - a_high) * b)


cdef inline vec get_tail_exponent(vec x, double factor, vec* power) noexcept nogil:
    """Returns n = -round(factor * x / ln(2)), and sets `power` to 2**(TAIL_SHIFT - n), or 0 if subnormal."""
    cdef vec shifter = get_rounding_shifter() + splat(TAIL_SHIFT)
    cdef vec shifted = multiply_add(x, splat(factor * 1.4426950408889634), shifter)
    shifted = vec_max(get_rounding_shifter() - splat(EXPONENT_BIAS), shifted)
    power[0] = as_vec(as_bits(shifted) << <int>MANTISSA_BITS)
    return shifter - shifted


cdef inline vec scale_exp(vec r, double factor, vec power) noexcept nogil:
    """power * exp(factor * r), for |factor * r| <= ln(2) / 2 and a `factor` of plus or minus 2**k."""
    cdef double coefficients[6]
    cdef double scale = 1
    cdef int k
    if not IS_FLOAT32:
        return multiply_add(compute_expm1_series(r * splat(factor)), power, power)
    # The coefficients of r to r**6 that minimize the relative error, to 3e-09.
    coefficients[:] = [1.0, 0.499999933, 0.166665183, 0.0416684158, 0.00836900109, 0.00138140072]
    for k in range(6):
        scale *= factor
        coefficients[k] *= scale
    cdef vec series = splat(coefficients[5])
    for k in range(4, -1, -1):
        series = multiply_add(series, r, splat(coefficients[k]))
    return multiply_add(series, r, splat(1)) * power


cdef inline vec compute_exp_tail(vec x, double sign) noexcept nogil:
    """2**TAIL_SHIFT * exp(sign * x), or 0 if that is subnormal, for |x| <= 720."""
    cdef vec power
    cdef vec n = get_tail_exponent(x, sign, &power)
    cdef vec r = multiply_add(n, splat(sign) * ln2_low(), multiply_add(n, splat(sign) * ln2_high(), x))
    return scale_exp(r, sign, power)


cdef inline vec compute_product_exp_tail(vec a, vec b, double factor, vec correction) noexcept nogil:
    """2**TAIL_SHIFT * exp(factor * (a * b + correction)), or 0 if that is subnormal.

    Rounding a * b would cost as many ulp as its magnitude, so the range reduction uses the exact product.
    """
    cdef vec power
    cdef vec n = get_tail_exponent(a * b, factor, &power)
    cdef vec r = multiply_add_exact(a, b, n * (ln2_high() / splat(factor)))
    return scale_exp(multiply_add(n, ln2_low() / splat(factor), r) + correction, factor, power)


cdef inline vec compute_mills_ratio(vec a, double scale) noexcept nogil:
    """scale * P(Z > a) * exp(a**2 / 2), Z standard normal. tools/fit_normal_tail.py fits the coefficients."""
    cdef double numerator[10]
    cdef double denominator[11]
    cdef int k, degree = 4 if IS_FLOAT32 else 9
    if IS_FLOAT32:
        numerator[:5] = [
            0.5, 0.43545717570695935, 0.18111267165952857, 0.03991172489468067, 0.004007367440212256,
        ]
        denominator[:6] = [
            1.0, 1.6687991613756346, 1.1937309517503543, 0.46386177491336755, 0.10005121170314389,
            0.010044838535801138,
        ]
    else:
        numerator[:] = [
            0.5, 0.7739515723265876, 0.5927034702107405, 0.2883692804629874, 0.0972649950557379,
            0.023489067937316137, 0.004060831080124183, 0.00048627162475315414, 3.687462993967044e-05,
            1.3686184498472869e-06,
        ]
        denominator[:] = [
            1.0, 2.3457877054560345, 2.557074733526275, 1.710056679161999, 0.7793097101402487,
            0.25380130644298976, 0.06009040325614485, 0.010271424981970548, 0.0012223328216766915,
            9.24309900209879e-05, 3.4306177035803452e-06,
        ]
    cdef vec p = splat(scale * numerator[degree])
    cdef vec q = multiply_add(splat(denominator[degree + 1]), a, splat(denominator[degree]))
    for k in range(degree - 1, -1, -1):
        p = multiply_add(p, a, splat(scale * numerator[k]))
        q = multiply_add(q, a, splat(denominator[k]))
    return p / q


cdef inline ActivationResult reflect_tail(vec x, vec tail, vec unit, vec tail_derivative) noexcept nogil:
    """x * F(x) for a symmetric distribution function F, whose value at -|x| is -tail * unit."""
    return ActivationResult(
        multiply_add(-tail, unit, vec_max(zero(), x)),
        vec_select(less(x, zero()), tail_derivative, splat(1) - tail_derivative),
    )


cdef inline ActivationResult reflect_logistic_tail(vec x, vec a, vec odds, vec slope) noexcept nogil:
    """x * logistic(u(x)) for an odd u, with a = |x|, odds = 2**TAIL_SHIFT * exp(-u(a)), slope = a * u'(a)."""
    cdef vec tail = odds / multiply_add(odds, get_tail_unit(), splat(1))
    cdef vec negated_complement = multiply_add(tail, get_tail_unit(), splat(-1))
    cdef vec derivative = tail * multiply_add(slope, negated_complement, splat(1)) * get_tail_unit()
    return reflect_tail(x, a * tail, get_tail_unit(), derivative)


cdef inline ActivationResult evaluate_identity(vec x, vec parameter) noexcept nogil:
    return ActivationResult(x, splat(1))


cdef inline ActivationResult evaluate_relu(vec x, vec parameter) noexcept nogil:
    # In this argument order, vec_max propagates NaN.
    return ActivationResult(vec_max(zero(), x), zero_unless(not_less_equal(x, zero()), splat(1)))


cdef inline ActivationResult evaluate_tanh(vec x, vec parameter) noexcept nogil:
    cdef vec y = vec_tanh(x)
    return ActivationResult(y, (splat(1) - y) * (splat(1) + y))


cdef inline ActivationResult evaluate_logistic(vec x, vec parameter) noexcept nogil:
    cdef vec y = vec_sigmoid(x)
    return ActivationResult(y, (splat(1) - y) * y)


cdef inline vec clamp_gelu_magnitude(vec x) noexcept nogil:
    return vec_min(splat(13.9 if IS_FLOAT32 else 37.9), vec_abs(x))


cdef inline vec exponentiate_gelu(vec x) noexcept nogil:
    cdef vec a = clamp_gelu_magnitude(x)
    return compute_product_exp_tail(a, a, -0.5, splat(-0.0))


cdef inline ActivationResult evaluate_gelu(vec x, vec gaussian) noexcept nogil:
    cdef vec a = clamp_gelu_magnitude(x)
    cdef vec ratio = compute_mills_ratio(a, 1.0 / (1 << TAIL_SHIFT))
    cdef vec derivative = gaussian * multiply_add(a, splat(-0.3989422804014327) * get_tail_unit(), ratio)
    return reflect_tail(x, a * gaussian, ratio, derivative)


cdef inline vec clamp_gelu_tanh_magnitude(vec x) noexcept nogil:
    return vec_min(splat(10.5 if IS_FLOAT32 else 21.3), vec_abs(x))


cdef inline vec exponentiate_gelu_tanh(vec x) noexcept nogil:
    """For x * logistic(x * factor), with factor = sqrt(8 / pi) * (1 + 0.044715 * x**2) as a two-term sum."""
    cdef vec a = clamp_gelu_tanh_magnitude(x), square = a * a
    # These leading parts are short enough that they, and `linear - factor`, are exact.
    cdef vec linear = splat(418321.0 / (1 << 18)), cubic = splat(4788541.0 / (1 << 26))
    cdef vec factor = multiply_add(cubic, square, linear)
    cdef vec error = multiply_add_exact(cubic, square, linear - factor) + multiply_add(
        cubic, multiply_add_exact(a, a, -square),
        multiply_add(square, splat(-5.051748200930693e-09), splat(1.1467522150867598e-06)),
    )
    return compute_product_exp_tail(a, factor, -1, a * error)


cdef inline ActivationResult evaluate_gelu_tanh(vec x, vec odds) noexcept nogil:
    cdef vec a = clamp_gelu_tanh_magnitude(x)
    cdef vec slope = a * multiply_add(a * a, splat(0.21406444881780073), splat(1.5957691216057308))
    return reflect_logistic_tail(x, a, odds, slope)


cdef inline vec clamp_silu_magnitude(vec x) noexcept nogil:
    return vec_min(splat(720), vec_abs(x))


cdef inline vec exponentiate_silu(vec x) noexcept nogil:
    return compute_exp_tail(clamp_silu_magnitude(x), -1)


cdef inline ActivationResult evaluate_silu(vec x, vec odds) noexcept nogil:
    cdef vec a = clamp_silu_magnitude(x)
    return reflect_logistic_tail(x, a, odds, a)


cdef inline ActivationResult evaluate_leaky_relu(vec x, vec negative_slope) noexcept nogil:
    cdef vec derivative = vec_select(not_less_equal(x, zero()), splat(1), negative_slope)
    return ActivationResult(x * derivative, derivative)


cdef inline ActivationResult evaluate_scaled_elu(
    vec x, vec positive_scale, vec negative_scale
) noexcept nogil:
    cdef vec power
    cdef vec clamped = vec_max(splat(-87.5 if IS_FLOAT32 else -708.5), x)
    cdef vec series = compute_expm1_series(reduce_for_exp(clamped, &power))
    cdef mask is_positive = less(zero(), x)
    return ActivationResult(
        vec_select(
            is_positive, positive_scale * x, negative_scale * multiply_add(series, power, power - splat(1))
        ),
        vec_select(is_positive, positive_scale, negative_scale * assemble_exp(x, series, power)),
    )


cdef inline ActivationResult evaluate_elu(vec x, vec alpha) noexcept nogil:
    return evaluate_scaled_elu(x, splat(1), alpha)


cdef inline ActivationResult evaluate_selu(vec x, vec parameter) noexcept nogil:
    return evaluate_scaled_elu(x, splat(1.0507009873554805), splat(1.7580993408473768))


cdef inline vec exponentiate_softplus(vec x) noexcept nogil:
    return vec_exp_nonpositive(-vec_abs(x))


cdef inline ActivationResult evaluate_softplus(vec x, vec e) noexcept nogil:
    """With e = exp(-|x|), log(1 + e) = 2 * atanh(s) for s = e / (2 + e), which is at most 1 / 3."""
    cdef vec doubled = e / multiply_add(e, splat(0.5), splat(1)), square = doubled * doubled
    cdef int k, term_count = 6 if IS_FLOAT32 else 15
    cdef vec series = splat(1.0 / ((2 * term_count + 1) * (<int64_t>1 << 2 * term_count)))
    for k in range(term_count - 1, 0, -1):
        series = multiply_add(series, square, splat(1.0 / ((2 * k + 1) * (<int64_t>1 << 2 * k))))
    return ActivationResult(
        vec_max(zero(), x) + multiply_add(series, square * doubled, doubled),
        vec_select(less(x, zero()), e, splat(1)) / (splat(1) + e),
    )


cdef inline vec clamp_mish_argument(vec x) noexcept nogil:
    return vec_min(splat(22), vec_max(splat(-720), x))


cdef inline vec exponentiate_mish(vec x) noexcept nogil:
    return compute_exp_tail(clamp_mish_argument(x), 1)


cdef inline ActivationResult evaluate_mish(vec x, vec scaled) noexcept nogil:
    """With e = exp(x), tanh(softplus(x)) = e * (e + 2) / (e * (e + 2) + 2). It rounds to 1 before x = 22."""
    cdef vec clamped = clamp_mish_argument(x), e = scaled * get_tail_unit()
    cdef vec numerator = scaled * (e + splat(2))
    cdef vec denominator = multiply_add(numerator, get_tail_unit(), splat(2))
    cdef vec gate = numerator / denominator, inverse = splat(2) / denominator
    cdef vec gate_derivative = (scaled * inverse) * multiply_add(e, inverse, inverse)
    return ActivationResult(
        vec_select(less(clamped, x), x, clamped * gate * get_tail_unit()),
        multiply_add(clamped, gate_derivative, gate) * get_tail_unit(),
    )
