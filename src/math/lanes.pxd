# Work across the lanes of a vector: reductions and transposition.

from simd.vector cimport (
    LANES, SUBVECTOR_LANES, likely, load_partial, mask_first_lanes, real, select_even_subvectors,
    select_odd_subvectors, splat, store_partial, vec, vec_max, vec_select, zip_high, zip_low,
)

cdef enum:
    SUBVECTORS = LANES // SUBVECTOR_LANES
    SUBVECTOR_ROUNDS = SUBVECTORS // 2          # log2, for 1, 2 and 4
    ZIP_ROUNDS = SUBVECTOR_LANES // 2


cdef inline vec zero() noexcept nogil:
    return splat(0)


cdef inline vec pad_lanes(vec v, Py_ssize_t n, vec padding) noexcept nogil:
    """`v` in the first n lanes, `padding` in any others."""
    if likely(n >= LANES):
        return v
    return vec_select(mask_first_lanes(n), v, padding)


cdef inline vec reduce_sum(vec v) noexcept nogil:
    """In every lane."""
    cdef int _
    for _ in range(SUBVECTOR_ROUNDS):
        v = select_even_subvectors(v, v) + select_odd_subvectors(v, v)
    for _ in range(ZIP_ROUNDS):
        v = zip_sum(v, v)
    return v


cdef inline vec reduce_max(vec v) noexcept nogil:
    """In every lane."""
    cdef int _
    for _ in range(SUBVECTOR_ROUNDS):
        v = vec_max(select_even_subvectors(v, v), select_odd_subvectors(v, v))
    for _ in range(ZIP_ROUNDS):
        v = vec_max(zip_low(v, v), zip_high(v, v))
    return v


cdef inline void zip_vectors(vec* square) noexcept nogil:
    cdef vec original[LANES]
    cdef int i, first, pair
    for i in range(LANES):
        original[i] = square[i]
    for i in range(LANES // 2):
        first = i // (SUBVECTOR_LANES // 2) * SUBVECTOR_LANES
        pair = i % (SUBVECTOR_LANES // 2)
        square[2 * i] = zip_low(original[first + pair], original[first + pair + SUBVECTOR_LANES // 2])
        square[2 * i + 1] = zip_high(original[first + pair], original[first + pair + SUBVECTOR_LANES // 2])


cdef inline void shuffle_subvectors(vec* square) noexcept nogil:
    cdef vec original[LANES]
    cdef int i, first
    for i in range(LANES):
        original[i] = square[i]
    for i in range(LANES // 2):
        first = i // SUBVECTOR_LANES * 2 * SUBVECTOR_LANES + i % SUBVECTOR_LANES
        square[i] = select_even_subvectors(original[first], original[first + SUBVECTOR_LANES])
        square[i + LANES // 2] = select_odd_subvectors(original[first], original[first + SUBVECTOR_LANES])


cdef inline void transpose(vec* square) noexcept nogil:
    """Transposes LANES vectors in registers: within subvectors, then the subvectors themselves."""
    zip_vectors(square)
    if ZIP_ROUNDS > 1:
        zip_vectors(square)
    if SUBVECTOR_ROUNDS > 0:
        shuffle_subvectors(square)
    if SUBVECTOR_ROUNDS > 1:
        shuffle_subvectors(square)


cdef inline vec zip_sum(vec a, vec b) noexcept nogil:
    return zip_low(a, b) + zip_high(a, b)


cdef inline vec reduce_sum_each(const vec* square) noexcept nogil:
    """Lane i is the sum of the lanes of vector i, added in the same order for every i."""
    cdef vec sums[4]
    cdef const vec* part
    cdef int i
    for i in range(SUBVECTORS):
        part = square + i * SUBVECTOR_LANES
        if ZIP_ROUNDS > 1:
            sums[i] = zip_sum(zip_sum(part[0], part[2]), zip_sum(part[1], part[3]))
        else:
            sums[i] = zip_sum(part[0], part[1])
    for i in range(SUBVECTORS // 2):
        sums[i] = (
            select_even_subvectors(sums[2 * i], sums[2 * i + 1])
            + select_odd_subvectors(sums[2 * i], sums[2 * i + 1])
        )
    if SUBVECTOR_ROUNDS > 1:
        return select_even_subvectors(sums[0], sums[1]) + select_odd_subvectors(sums[0], sums[1])
    return sums[0]


cdef inline void transpose_block(
    const real* source, Py_ssize_t source_stride, Py_ssize_t rows, Py_ssize_t cols,
    real* target, Py_ssize_t target_stride, Py_ssize_t target_cols,
) noexcept nogil:
    """Transposes at most LANES x LANES. Lanes from `rows` up to `target_cols` become 0."""
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        square[i] = load_partial(source + i * source_stride, cols) if likely(i < rows) else zero()
    transpose(square)
    for i in range(LANES):
        if i < cols:
            store_partial(target + i * target_stride, square[i], target_cols)
