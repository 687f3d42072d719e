/* Masks for targets without mask registers: a lane of all ones or all zeros. */
typedef BY_DTYPE(int32_t, int64_t) mask_lane;
typedef mask_lane mask __attribute__((vector_size(VECTOR_BYTES)));

/* SSE2 cannot compare 64-bit integers. GCC 12 can crash when a vector of booleans that it derives
 * from a float64 comparison needs that, and it derives none from an intrinsic. */
#if defined(__SSE2__) && VECTOR_BYTES == 16 && !IS_FLOAT32
#include <emmintrin.h>
#define COMPARE(a, operator, b, name) ((mask)_mm_cmp##name##_pd(a, b))
#else
#define COMPARE(a, operator, b, name) ((mask)(a operator b))
#endif

INLINE mask less(vec a, vec b) { return COMPARE(a, <, b, lt); }
INLINE mask equal(vec a, vec b) { return COMPARE(a, ==, b, eq); }
INLINE mask not_equal(vec a, vec b) { return COMPARE(a, !=, b, neq); }
INLINE mask not_less(vec a, vec b) { return ~COMPARE(a, <, b, lt); }
INLINE mask not_less_equal(vec a, vec b) { return ~COMPARE(a, <=, b, le); }
INLINE mask words_equal(words a, words b) { return __builtin_convertvector(a == b, mask); }
INLINE mask words_not_equal(words a, words b) { return ~words_equal(a, b); }
INLINE mask words_less(words a, words b) {
    return __builtin_convertvector((signed_words)a < (signed_words)b, mask);
}
INLINE vec vec_select(mask m, vec yes, vec no) { return (vec)((m & (mask)yes) | (~m & (mask)no)); }
INLINE vec zero_unless(mask m, vec v) { return (vec)(m & (mask)v); }

INLINE mask bits_to_mask(unsigned bits) {
    mask lane_bits;
    for (int i = 0; i < LANES; i++) lane_bits[i] = 1 << i;
    return (lane_bits & (mask_lane)bits) == lane_bits;
}
