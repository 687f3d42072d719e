/* AVX2 with FMA and BMI1. */
#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET TARGET_AVX2
#define VECTOR_REGISTERS 16
DECLARE_VECTOR_TYPES
#include "lane_masks.h"

#define OP(name) BY_DTYPE(_mm256_##name##_ps, _mm256_##name##_pd)

INLINE unsigned mask_to_bits(mask m) { return OP(movemask)((vec)m); }

INLINE vec load_masked(const real *p, ptrdiff_t n) {
    static const int32_t window[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    return OP(maskload)(p, _mm256_loadu_si256((const __m256i *)(window + 8 - n * BY_DTYPE(1, 2))));
}

/* In halving steps: vmaskmov stores are microcoded on AMD. */
INLINE void store_masked(real *p, vec v, ptrdiff_t n) {
    char *to = (char *)p;
    size_t bytes = n * sizeof(real);
    __m128 rest = _mm256_castps256_ps128((__m256)v);
    if (bytes & 16) {
        _mm_storeu_ps((float *)to, rest);
        rest = _mm256_extractf128_ps((__m256)v, 1);
        to += 16;
    }
    if (bytes & 8) {
        memcpy(to, &rest, 8);
        rest = _mm_movehl_ps(rest, rest);
        to += 8;
    }
    if (bytes & 4) _mm_store_ss((float *)to, rest);
}

/* A lane's source index is the number of set bits below it, looked up per nibble. */
INLINE vec load_expand(const real *p, unsigned bits) {
    const __m256i popcounts = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m256i lower_lanes = BY_DTYPE(_mm256_setr_epi32(0, 1, 3, 7, 15, 31, 63, 127),
                                         _mm256_setr_epi32(0, 0, 1, 1, 3, 3, 7, 7));
    __m256i below = _mm256_set1_epi32(bits) & lower_lanes;
    __m256i low = _mm256_shuffle_epi8(popcounts, below & _mm256_set1_epi32(15));
    __m256i high = _mm256_shuffle_epi8(popcounts, _mm256_srli_epi32(below, 4));
    __m256i indices = BY_DTYPE(_mm256_add_epi32(low, high),
                               _mm256_add_epi32(low, low) | _mm256_set1_epi64x(1LL << 32));
    vec expanded = (vec)_mm256_permutevar8x32_ps(_mm256_loadu_ps((const float *)p), indices);
    return zero_unless(bits_to_mask(bits), expanded);
}

INLINE void store_streaming(real *p, vec v) { OP(stream)(p, v); }
INLINE void store_fence(void) { _mm_sfence(); }

INLINE vec multiply_add(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
INLINE vec vec_sqrt(vec v) { return OP(sqrt)(v); }
INLINE vec vec_max(vec a, vec b) { return OP(max)(a, b); }
INLINE vec vec_min(vec a, vec b) { return OP(min)(a, b); }

INLINE vec zip_low(vec a, vec b) { return OP(unpacklo)(a, b); }
INLINE vec zip_high(vec a, vec b) { return OP(unpackhi)(a, b); }
INLINE vec select_even_subvectors(vec a, vec b) { return OP(permute2f128)(a, b, 0x20); }
INLINE vec select_odd_subvectors(vec a, vec b) { return OP(permute2f128)(a, b, 0x31); }

INLINE doubles doubles_fma(doubles a, doubles b, doubles c) { return _mm256_fmadd_pd(a, b, c); }

#if IS_FLOAT32
INLINE doubles widen_half(vec v, int high) {
    return _mm256_cvtps_pd(high ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
}
INLINE doubles load_widened_half(const real *p) { return _mm256_cvtps_pd(_mm_loadu_ps(p)); }
INLINE vec narrow_halves(doubles low, doubles high) {
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}
#endif
