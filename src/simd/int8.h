/* Dot products of bytes, four to a 32-bit lane; int8.pxd documents them. `vec` only carries the bits.
 *
 * The dot-product instructions are assembly, because their intrinsics need a flag that would let the
 * compiler use them on CPUs that lack them.
 */
#ifndef FASTNN_INT8_H
#define FASTNN_INT8_H

#include "simd/vector.h"

typedef int16_t int16_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t uint16_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t int32_lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t lane_bytes __attribute__((vector_size(LANES)));

#if defined(__AVX2__) && VECTOR_BYTES >= 32
#include <cpuid.h>

#if VECTOR_BYTES == 64
#define INTEGER_OP(name, a, b) ((vec)_mm512_##name((__m512i)(a), (__m512i)(b)))
#define HAS_INT8_DOT 1
#define INT8_DOT "vpdpbusd %2, %1, %0"
#else
#define INTEGER_OP(name, a, b) ((vec)_mm256_##name((__m256i)(a), (__m256i)(b)))
#if __has_include(<avxvnniintrin.h>) /* then the assembler knows the instruction too */
#define HAS_INT8_DOT 1
#define INT8_DOT "%{vex%} vpdpbusd %2, %1, %0"
#endif
#endif

/* Without this barrier, GCC reorders a tile's additions and runs out of registers. */
INLINE vec keep_in_register(vec v) {
    __asm__ volatile("" : "+v"(v));
    return v;
}
INLINE vec multiply_byte_pairs(vec x, vec w) { return INTEGER_OP(maddubs_epi16, x, w); }
INLINE vec widen_pair_sums(vec sums) { return INTEGER_OP(madd_epi16, sums, (int16_lanes){0} + 1); }

#ifdef HAS_INT8_DOT
static inline int detect_int8_dot(void) {
    unsigned eax, ebx, ecx, edx;
    __cpuid_count(7, 0, eax, ebx, ecx, edx);
    if (VECTOR_BYTES == 64) return ecx >> 11 & 1; /* AVX512-VNNI */
    if (eax == 0) return 0;
    __cpuid_count(7, 1, eax, ebx, ecx, edx);
    return eax >> 4 & 1; /* AVX-VNNI */
}
INLINE vec add_byte_dots(vec totals, vec x, vec w) {
    __asm__(INT8_DOT : "+v"(totals) : "v"(x), "v"(w));
    return totals;
}
#endif

#else
INLINE vec keep_in_register(vec v) { return v; }
INLINE vec multiply_byte_pairs(vec x, vec w) {
    int16_lanes low = (int16_lanes)((uint16_lanes)w << 8) >> 8, high = (int16_lanes)w >> 8;
    return (vec)(((int16_lanes)x & 0xFF) * low + ((int16_lanes)x >> 8) * high);
}
INLINE vec widen_pair_sums(vec sums) {
    return (vec)((((int32_lanes)sums << 16) >> 16) + ((int32_lanes)sums >> 16));
}

#if defined(__aarch64__) && VECTOR_REGISTERS == 32
#ifdef __ARM_FEATURE_DOTPROD
#define HAS_INT8_DOT 1
static inline int detect_int8_dot(void) { return 1; }
INLINE vec add_byte_dots(vec totals, vec x, vec w) {
    return (vec)vdotq_s32((int32x4_t)totals, (int8x16_t)x, (int8x16_t)w);
}
#elif defined(__linux__)
#include <sys/auxv.h>
#define HAS_INT8_DOT 1
static inline int detect_int8_dot(void) { return getauxval(AT_HWCAP) >> 20 & 1; /* HWCAP_ASIMDDP */ }
INLINE vec add_byte_dots(vec totals, vec x, vec w) {
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(totals) : "w"(x), "w"(w));
    return totals;
}
#endif
#endif
#endif

#ifndef HAS_INT8_DOT
#define HAS_INT8_DOT 0
INLINE int detect_int8_dot(void) { return 0; }
INLINE vec add_byte_dots(vec totals, vec x, vec w) { __builtin_trap(); }
#endif

INLINE vec add_int16_lanes(vec a, vec b) { return (vec)((int16_lanes)a + (int16_lanes)b); }
INLINE vec add_int32_lanes(vec a, vec b) { return (vec)((int32_lanes)a + (int32_lanes)b); }

INLINE vec splat_four_bytes(const uint8_t *p) {
    int32_t bytes;
    memcpy(&bytes, p, 4);
    return (vec)((int32_lanes){0} + bytes);
}

#if IS_FLOAT32
INLINE vec convert_int32_lanes(vec v) { return __builtin_convertvector((int32_lanes)v, vec); }

INLINE void store_as_bytes(uint8_t *p, vec v) {
    int32_lanes integers = __builtin_convertvector(v, int32_lanes);
#if defined(__AVX2__) && VECTOR_BYTES == 32 /* GCC narrows these lane by lane */
    __m256i low_bytes = _mm256_shuffle_epi8((__m256i)integers, _mm256_set1_epi32(0x0C080400));
    __m128i bytes = _mm_unpacklo_epi32(
        _mm256_castsi256_si128(low_bytes), _mm256_extracti128_si256(low_bytes, 1));
#else
    lane_bytes bytes = __builtin_convertvector(integers, lane_bytes);
#endif
    memcpy(p, &bytes, LANES);
}
#else /* No int8 kernel is registered for float64. */
INLINE vec convert_int32_lanes(vec v) { __builtin_trap(); }
INLINE void store_as_bytes(uint8_t *p, vec v) { __builtin_trap(); }
#endif

#endif
