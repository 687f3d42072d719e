/* Shared by the 128-bit targets. Compilers translate these patterns to single instructions. */
#define VECTOR_BYTES 16
DECLARE_VECTOR_TYPES
#include "lane_masks.h"

INLINE unsigned mask_to_bits(mask m) {
    unsigned bits = 0;
    for (int i = 0; i < LANES; i++) bits |= m[i] & (1 << i);
    return bits;
}

INLINE vec load_masked(const real *p, ptrdiff_t n) {
    vec v = {0};
    for (int i = 0; i < LANES - 1; i++) if (i < n) v[i] = p[i];
    return v;
}

INLINE void store_masked(real *p, vec v, ptrdiff_t n) {
    for (int i = 0; i < LANES - 1; i++) if (i < n) p[i] = v[i];
}

INLINE vec load_expand(const real *p, unsigned bits) {
    vec v;
    for (int i = 0; i < LANES; i++) {
        v[i] = *p;
        p += bits >> i & 1;
    }
    return zero_unless(bits_to_mask(bits), v);
}

INLINE vec vec_sqrt(vec v) {
    for (int i = 0; i < LANES; i++) v[i] = BY_DTYPE(__builtin_sqrtf, __builtin_sqrt)(v[i]);
    return v;
}

/* As on x86, the result is `b` if either is NaN. */
INLINE vec vec_max(vec a, vec b) { return vec_select(less(b, a), a, b); }
INLINE vec vec_min(vec a, vec b) { return vec_select(less(a, b), a, b); }

/* Never called: a vector is a single 128-bit subvector. */
INLINE vec select_even_subvectors(vec a, vec b) { return a; }
INLINE vec select_odd_subvectors(vec a, vec b) { return b; }

#if IS_FLOAT32
INLINE vec zip_low(vec a, vec b) { return (vec){a[0], b[0], a[1], b[1]}; }
INLINE vec zip_high(vec a, vec b) { return (vec){a[2], b[2], a[3], b[3]}; }
INLINE doubles widen_half(vec v, int high) { return (doubles){v[2 * high], v[2 * high + 1]}; }
INLINE doubles load_widened_half(const real *p) { return (doubles){p[0], p[1]}; }
INLINE vec narrow_halves(doubles low, doubles high) { return (vec){low[0], low[1], high[0], high[1]}; }
#else
INLINE vec zip_low(vec a, vec b) { return (vec){a[0], b[0]}; }
INLINE vec zip_high(vec a, vec b) { return (vec){a[1], b[1]}; }
#endif

INLINE void store_streaming(real *p, vec v) { *(vec *)p = v; }
INLINE void store_fence(void) {}
