"""The simplest loops that saturate the multiply-add units, or the memory system."""

from simd.vector cimport (
    LANES, VECTOR_REGISTERS, as_bits, as_vec, load, multiply_add, real, splat, store, vec, vec_bits,
    wide_reduce_sum, widen,
)

cdef enum:
    MOST_CHAINS = 16


def multiply_adds(double factor, Py_ssize_t repeats):
    """Returns the floating-point operations done, and a result that keeps them from removal."""
    # Enough independent chains to hide the latency, and few enough to stay in registers.
    cdef int chains = MOST_CHAINS if VECTOR_REGISTERS > MOST_CHAINS else 12
    cdef vec sums[MOST_CHAINS]
    cdef vec step = splat(factor), total = splat(0)
    cdef Py_ssize_t _repeat
    cdef int i
    with nogil:
        for i in range(chains):
            sums[i] = splat(i + 2)
        for _repeat in range(repeats):
            for i in range(chains):
                sums[i] = multiply_add(sums[i], step, step)
        for i in range(chains):
            total = total + sums[i]
    return 2 * <Py_ssize_t>LANES * chains * repeats, wide_reduce_sum(widen(total))


def stream(
    size_t address, Py_ssize_t n, Py_ssize_t pitch, bint backward, bint sums_first, Py_ssize_t repeats
):
    """Reads x and writes y; for a backward pass, also reads x and dy and writes dx.

    With `sums_first`, a pass that only reads the same inputs precedes each of those.
    The arrays hold `n` reals, in whole vectors, and start `pitch` reals apart from `address`.
    """
    cdef real* x = <real*>address
    cdef real* y = x + pitch
    cdef real* dy = x + 2 * pitch
    cdef vec_bits bits = as_bits(splat(1))      # an OR has no latency to limit the loads
    cdef Py_ssize_t _repeat, i
    with nogil:
        for _repeat in range(repeats):
            if sums_first:
                for i from 0 <= i < n by LANES:
                    bits |= as_bits(load(x + i))
            for i from 0 <= i < n by LANES:
                store(y + i, load(x + i) + as_vec(bits))
            if backward and sums_first:
                for i from 0 <= i < n by LANES:
                    bits |= as_bits(load(x + i)) & as_bits(load(dy + i))
            if backward:
                for i from 0 <= i < n by LANES:
                    store(x + 3 * pitch + i, load(x + i) + load(dy + i))
