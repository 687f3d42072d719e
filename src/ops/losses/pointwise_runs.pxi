# A pointwise loss over a contiguous run of elements, which may be part of a row or span many rows.

from math.cache_policy cimport CachePolicy, prefetch_source, store_result
from math.compensated_sum cimport CompensatedSum, add_partial_sum
from math.exp_log cimport vec_log1p
from math.lanes cimport pad_lanes, zero
from ops.losses.args cimport SUM_BLOCK_SIZE
from ops.losses.terms cimport (
    LossTerm, compute_loss_term, compute_quantile_term, compute_target_errors, exp_negative_abs,
    has_target_errors, multiply_no_nan, requires_target_validation,
)
from runtime.enums cimport (
    ABSOLUTE_ERROR, BINARY_HINGE, HUBER, LossKind, POISSON, QUANTILE, SIGMOID_CROSS_ENTROPY,
    SQUARED_BINARY_HINGE, SQUARED_ERROR,
)
from simd.vector cimport (
    LANES, REAL_MAX, REAL_MIN, load, load_partial, multiply_add, real, splat, splat_bits, store, vec,
    vec_bits, widen,
)

# Terms that share one logarithm: their sum is `direct + log1p(odds)`.
cdef struct TermSum:
    vec direct
    vec odds
    vec_bits target_errors

cdef struct PointwiseRun:
    Py_ssize_t size
    const real* scores
    const real* targets
    bint trusted
    real negative_target
    real* grad              # may be `scores` or NULL
    const real* factors     # multiply the gradient: one per element with `losses`, and otherwise one
    real* losses            # NULL, or one per element
    const real* quantiles   # NULL, or with `losses` one per element
    CachePolicy cache_policy


cdef inline vec add_pointwise_terms(
    LossKind kind, double parameter, const PointwiseRun* run, TermSum* terms, Py_ssize_t i,
    Py_ssize_t lane_count,
) noexcept nogil:
    """Adds the losses of the vector at element `i` to `terms`, and returns its slopes."""
    cdef vec odds, quantile, score = load_partial(run.scores + i, lane_count)
    cdef vec target = load_partial(run.targets + i, lane_count)
    cdef LossTerm term
    if kind == QUANTILE and run.losses != NULL and run.quantiles != NULL:
        quantile = load_partial(run.quantiles + i, lane_count)
        term = compute_quantile_term(score - target, quantile, splat(1) - quantile)
    else:
        term = compute_loss_term(kind, parameter, score, target)
    if requires_target_validation(kind):
        terms.target_errors |= compute_target_errors(kind, run.negative_target, target, lane_count)
    terms.direct = terms.direct + pad_lanes(term.loss, lane_count, zero())
    if kind == SIGMOID_CROSS_ENTROPY:
        odds = pad_lanes(exp_negative_abs(score), lane_count, zero())
        terms.odds = multiply_add(terms.odds, splat(1) + odds, odds)
    return term.slope


cdef inline vec get_term_sum(LossKind kind, TermSum terms) noexcept nogil:
    return terms.direct + vec_log1p(terms.odds) if kind == SIGMOID_CROSS_ENTROPY else terms.direct


cdef inline void store_run_gradient(
    const PointwiseRun* run, vec gradient, Py_ssize_t i, Py_ssize_t lane_count
) noexcept nogil:
    if run.grad != NULL:
        store_result(run.cache_policy, run.grad + i, gradient, lane_count)


cdef inline void evaluate_run_as(
    LossKind kind, double parameter, PointwiseRun run, CompensatedSum* total
) noexcept nogil:
    cdef Py_ssize_t start, stop, i, tail = <size_t>run.size % LANES, vectorized_size = run.size - tail
    cdef vec slopes, factor = splat(run.factors[0])
    cdef TermSum terms = TermSum(zero(), zero(), splat_bits(0))
    if run.losses != NULL:
        for i from 0 <= i < run.size by LANES:
            prefetch_source(run.cache_policy, run.scores + i)
            prefetch_source(run.cache_policy, run.targets + i)
            terms.direct = terms.odds = zero()
            slopes = add_pointwise_terms(kind, parameter, &run, &terms, i, run.size - i)
            store(run.losses + i, get_term_sum(kind, terms))
            store_run_gradient(&run, multiply_no_nan(load(run.factors + i), slopes), i, run.size - i)
        return
    cdef CompensatedSum local_total = total[0]
    for start from 0 <= start < run.size by SUM_BLOCK_SIZE:
        terms.direct = terms.odds = zero()
        stop = min(start + SUM_BLOCK_SIZE, vectorized_size)
        for i from start <= i < stop by LANES:
            prefetch_source(run.cache_policy, run.scores + i)
            prefetch_source(run.cache_policy, run.targets + i)
            slopes = add_pointwise_terms(kind, parameter, &run, &terms, i, LANES)
            store_run_gradient(&run, slopes * factor, i, LANES)
        if tail and run.size < start + SUM_BLOCK_SIZE:
            slopes = add_pointwise_terms(kind, parameter, &run, &terms, vectorized_size, tail)
            store_run_gradient(&run, slopes * factor, vectorized_size, tail)
        add_partial_sum(&local_total, widen(get_term_sum(kind, terms)))
    if not run.trusted and has_target_errors(terms.target_errors):
        add_partial_sum(&local_total, widen(splat(NAN)))
    total[0] = local_total


cdef void evaluate_pointwise_run(
    LossKind kind, double parameter, const PointwiseRun* run, CompensatedSum* total
) noexcept nogil:
    """Writes `run.losses`, or else adds the losses to `total`, which an invalid target makes inf or NaN."""
    if kind == SIGMOID_CROSS_ENTROPY:
        evaluate_run_as(SIGMOID_CROSS_ENTROPY, 0, run[0], total)
    elif kind == BINARY_HINGE:
        evaluate_run_as(BINARY_HINGE, parameter, run[0], total)
    elif kind == SQUARED_BINARY_HINGE:
        evaluate_run_as(SQUARED_BINARY_HINGE, parameter, run[0], total)
    elif kind == SQUARED_ERROR:
        evaluate_run_as(SQUARED_ERROR, 0, run[0], total)
    elif kind == ABSOLUTE_ERROR:
        evaluate_run_as(ABSOLUTE_ERROR, 0, run[0], total)
    elif kind == HUBER:
        evaluate_run_as(HUBER, max(<double>REAL_MIN, min(parameter, <double>REAL_MAX)), run[0], total)
    elif kind == QUANTILE:
        evaluate_run_as(QUANTILE, parameter, run[0], total)
    elif parameter == 0:
        evaluate_run_as(POISSON, 0, run[0], total)
    else:
        evaluate_run_as(POISSON, 1, run[0], total)
