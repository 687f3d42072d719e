# The vector API. Cython treats `vec`, `vec_bits` and `words` as scalars, so it passes their operators
# through to C, where they apply to each lane. Use `splat` for constants.

from libc.stdint cimport uint32_t, uint64_t

cdef extern from "simd/vector.h" nogil:
    ctypedef double real            # float or double, as defined by the build
    ctypedef double vec             # LANES reals
    ctypedef uint64_t vec_bits      # the bits of a vec
    ctypedef uint32_t words         # LANES 32-bit integers, whatever `real` is
    ctypedef struct mask:           # one truth value per lane
        pass
    ctypedef struct wide:           # LANES doubles, for long sums
        pass

    enum:
        LANES
        SUBVECTOR_LANES             # lanes in a 128-bit subvector
        CACHE_LINE_ELEMENTS         # reals in a cache line
        VECTOR_BYTES
        VECTOR_REGISTERS
        TARGET                      # one of the next four
        TARGET_PORTABLE
        TARGET_NEON
        TARGET_AVX2
        TARGET_AVX512
        IS_FLOAT32
        HAS_FMA
        HAS_BF16
        MANTISSA_BITS
        EXPONENT_BIAS
    const real REAL_MAX
    const real REAL_MIN             # the smallest normal number

    bint likely "LIKELY"(bint condition)
    int popcount(uint64_t bits)
    int count_trailing_zeros(uint64_t bits)
    void prefetch(const void* p)
    void prefetch_for_write(const void* p)              # requests exclusive ownership of the line
    void prefetch_l2(const void* p)                     # into L2
    void force_to_memory(void* p)                       # a compiler barrier for the array at p

    vec splat(real value)
    real get_first_lane(vec v)
    vec load(const real* p)
    void store(real* p, vec v)
    void store_streaming(real* p, vec v)                # non-temporal; p must be aligned
    void store_fence()                                  # before another thread reads such stores
    vec load_partial(const real* p, Py_ssize_t n)       # reads min(n, LANES) reals; the rest are 0
    void store_partial(real* p, vec v, Py_ssize_t n)
    vec load_expand(const real* p, unsigned bits)       # p[0], p[1]... in the set bits' lanes; reads LANES

    vec multiply_add(vec a, vec b, vec c)               # a * b + c, fused where the target can
    vec vec_max(vec a, vec b)                           # b if either is NaN
    vec vec_min(vec a, vec b)                           # b if either is NaN
    vec vec_abs(vec v)
    vec vec_sqrt(vec v)

    # A pair is two bf16 values in one lane. The other three require `detect_fast_bf16()`.
    bint detect_fast_bf16()
    vec pack_bf16_adjacent(vec first, vec second)       # adjacent lanes: first's, then second's
    vec pack_bf16_interleaved(vec first, vec second)    # each lane of first with that of second
    vec multiply_add_bf16(vec a, vec b, vec c)          # c plus both products; denormals count as 0

    mask less(vec a, vec b)
    mask equal(vec a, vec b)
    mask not_equal(vec a, vec b)                        # these three are true for NaN
    mask not_less(vec a, vec b)
    mask not_less_equal(vec a, vec b)
    mask mask_first_lanes(Py_ssize_t n)                 # for n <= LANES
    vec vec_select(mask m, vec yes, vec no)
    vec zero_unless(mask m, vec v)                      # 0 outside m
    unsigned mask_to_bits(mask m)
    mask bits_to_mask(unsigned bits)

    vec zip_low(vec a, vec b)                           # interleaves within each subvector
    vec zip_high(vec a, vec b)
    vec select_even_subvectors(vec a, vec b)            # a's even subvectors, then b's
    vec select_odd_subvectors(vec a, vec b)

    vec_bits as_bits(vec v)
    vec as_vec(vec_bits p)
    vec_bits splat_bits(uint64_t value)

    words splat_word(uint32_t value)
    words load_words(const uint32_t* p)
    words get_lane_indices()
    mask words_less(words a, words b)                   # as signed integers
    mask words_equal(words a, words b)
    mask words_not_equal(words a, words b)

    wide wide_zero()
    wide widen(vec v)
    vec narrow(wide w)
    wide wide_add(wide a, wide b)
    wide wide_sub(wide a, wide b)
    wide wide_fma(wide a, wide b, wide c)
    wide load_widened(const real* p)
    wide load_wide(const double* p)
    void store_wide(double* p, wide w)
    double wide_reduce_sum(wide w)
