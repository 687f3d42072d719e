# The operand of the max-shifted cross-entropy formulas.
#
# A strip is either one wide row, or LANES narrow rows transposed so that each lane is a row. A
# per-row value is a vec in both layouts, so each formula is written once.

from libc.stdint cimport uint32_t

from math.compensated_sum cimport CompensatedSum, get_compensated_sum
from math.lanes cimport reduce_sum
from simd.vector cimport (
    LANES, get_lane_indices, load, load_words, mask, narrow, real, splat, splat_word, vec, words_equal,
)

cdef struct Strip:
    Py_ssize_t size             # elements
    Py_ssize_t classes
    const real* scores
    const real* targets         # NULL with labels
    real* grad                  # may be `scores` or NULL
    const real* next_scores     # `size` elements to prefetch
    const real* class_weight    # NULL, or one per class
    real smoothing
    const uint32_t* labels      # one per row
    const real* factors         # one per row, which multiplies its gradient


cdef inline vec reduce_rows(bint transposed, const CompensatedSum* total) noexcept nogil:
    cdef vec lanes = narrow(get_compensated_sum(total))
    return lanes if transposed else reduce_sum(lanes)


cdef inline vec load_row_factors(bint transposed, const Strip* strip) noexcept nogil:
    return load(strip.factors) if transposed else splat(strip.factors[0])


cdef inline mask mask_labels(bint transposed, const Strip* strip, Py_ssize_t i) noexcept nogil:
    """The lanes of the vector at element `i` whose class is their row's label."""
    if transposed:
        return words_equal(load_words(strip.labels), splat_word(<size_t>i // LANES))
    return words_equal(splat_word(strip.labels[0]) - get_lane_indices(), splat_word(i))


cdef inline Py_ssize_t get_vectorized_size(bint transposed, const Strip* strip) noexcept nogil:
    """The number of elements in whole vectors."""
    return strip.size if transposed else strip.size - <size_t>strip.size % LANES


cdef inline Py_ssize_t get_lane_count(bint transposed, const Strip* strip, Py_ssize_t i) noexcept nogil:
    return LANES if transposed else strip.size - i
