/* AVX-512 F, DQ, BW and VL. */
#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET TARGET_AVX512
#define VECTOR_REGISTERS 32
DECLARE_VECTOR_TYPES

#define OP(name) BY_DTYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#define COMPARE BY_DTYPE(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)
#define SHUFFLE_SUBVECTORS BY_DTYPE(_mm512_shuffle_f32x4, _mm512_shuffle_f64x2)
#define COMPARE_WORDS(a, b, test)                                  \
    BY_DTYPE(_mm512_cmp_epi32_mask((__m512i)a, (__m512i)b, test), \
             _mm256_cmp_epi32_mask((__m256i)a, (__m256i)b, test))

typedef BY_DTYPE(__mmask16, __mmask8) mask;

INLINE mask less(vec a, vec b) { return COMPARE(a, b, _CMP_LT_OQ); }
INLINE mask equal(vec a, vec b) { return COMPARE(a, b, _CMP_EQ_OQ); }
INLINE mask not_equal(vec a, vec b) { return COMPARE(a, b, _CMP_NEQ_UQ); }
INLINE mask not_less(vec a, vec b) { return COMPARE(a, b, _CMP_NLT_UQ); }
INLINE mask not_less_equal(vec a, vec b) { return COMPARE(a, b, _CMP_NLE_UQ); }
INLINE mask words_less(words a, words b) { return COMPARE_WORDS(a, b, _MM_CMPINT_LT); }
INLINE mask words_equal(words a, words b) { return COMPARE_WORDS(a, b, _MM_CMPINT_EQ); }
INLINE mask words_not_equal(words a, words b) { return COMPARE_WORDS(a, b, _MM_CMPINT_NE); }
INLINE vec vec_select(mask m, vec yes, vec no) { return OP(mask_blend)(m, no, yes); }
INLINE vec zero_unless(mask m, vec v) { return OP(maskz_mov)(m, v); }
INLINE unsigned mask_to_bits(mask m) { return m; }
INLINE mask bits_to_mask(unsigned bits) { return bits; }

INLINE vec load_masked(const real *p, ptrdiff_t n) { return OP(maskz_loadu)((1u << n) - 1, p); }
INLINE void store_masked(real *p, vec v, ptrdiff_t n) { OP(mask_storeu)(p, (1u << n) - 1, v); }

INLINE void store_streaming(real *p, vec v) { OP(stream)(p, v); }
INLINE void store_fence(void) { _mm_sfence(); }

INLINE vec load_expand(const real *p, unsigned bits) { return OP(maskz_expand)(bits, OP(loadu)(p)); }

INLINE vec multiply_add(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
INLINE vec vec_sqrt(vec v) { return OP(sqrt)(v); }
INLINE vec vec_max(vec a, vec b) { return OP(max)(a, b); }
INLINE vec vec_min(vec a, vec b) { return OP(min)(a, b); }

INLINE vec zip_low(vec a, vec b) { return OP(unpacklo)(a, b); }
INLINE vec zip_high(vec a, vec b) { return OP(unpackhi)(a, b); }
INLINE vec select_even_subvectors(vec a, vec b) { return SHUFFLE_SUBVECTORS(a, b, 0x88); }
INLINE vec select_odd_subvectors(vec a, vec b) { return SHUFFLE_SUBVECTORS(a, b, 0xDD); }

INLINE doubles doubles_fma(doubles a, doubles b, doubles c) { return _mm512_fmadd_pd(a, b, c); }

#if IS_FLOAT32
INLINE doubles widen_half(vec v, int high) {
    return _mm512_cvtps_pd(high ? _mm512_extractf32x8_ps(v, 1) : _mm512_castps512_ps256(v));
}
INLINE doubles load_widened_half(const real *p) { return _mm512_cvtps_pd(_mm256_loadu_ps(p)); }
INLINE vec narrow_halves(doubles low, doubles high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}
#endif

/* As assembly, because the intrinsics need a flag that would let the compiler use bf16 anywhere.
 * The assemblers that came with GCC 9 may not support these instructions. */
#if IS_FLOAT32 && (defined(__clang__) || __GNUC__ >= 10)
#include <cpuid.h>
#define HAS_BF16 1

/* AMD's dot product does twice the work of a multiply-add in the same time. Intel's is slower. */
static inline int detect_fast_bf16(void) {
    unsigned eax, ebx, ecx, edx;
    __cpuid(0, eax, ebx, ecx, edx);
    if (ebx != signature_AMD_ebx) return 0;
    __cpuid_count(7, 1, eax, ebx, ecx, edx);
    return eax >> 5 & 1;
}

INLINE vec pack_bf16_adjacent(vec first, vec second) {
    vec pairs;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
}

INLINE vec pack_bf16_interleaved(vec first, vec second) {
    const words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    words order = lanes | (lanes + LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pack_bf16_adjacent(first, second));
}

INLINE vec multiply_add_bf16(vec a, vec b, vec c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
#endif
