# Accumulates partial sums without drift: float32 in float64, and float64 with a compensation term
# for each addition's rounding error.

from libc.math cimport INFINITY

from simd.vector cimport (
    IS_FLOAT32, less, narrow, splat, vec, vec_abs, wide, wide_add, wide_sub, wide_zero, widen, zero_unless,
)

cdef struct CompensatedSum:
    wide sum
    wide error


cdef inline CompensatedSum make_compensated_sum() noexcept nogil:
    return CompensatedSum(wide_zero(), wide_zero())


cdef inline void add_partial_sum(CompensatedSum* total, wide run) noexcept nogil:
    cdef wide previous_sum = total.sum
    total.sum = wide_add(previous_sum, run)
    if not IS_FLOAT32:
        total.error = wide_add(total.error, wide_sub(run, wide_sub(total.sum, previous_sum)))


cdef inline wide get_compensated_sum(const CompensatedSum* total) noexcept nogil:
    if IS_FLOAT32:
        return total.sum
    cdef vec error = narrow(total.error)
    return wide_add(total.sum, widen(zero_unless(less(vec_abs(error), splat(INFINITY)), error)))
