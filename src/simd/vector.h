/* The vector API of the kernels; vector.pxd documents it.
 *
 * The build defines FASTNN_TARGET_HEADER and FASTNN_REAL_BYTES. Arithmetic comes from the vector
 * extensions of GCC and Clang, so a target's header defines only what those cannot express efficiently.
 */
#ifndef FASTNN_VECTOR_H
#define FASTNN_VECTOR_H

#include <float.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

/* Kernels specialise a `cdef inline` function by passing it constants, so inlining is mandatory. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))

#if FASTNN_REAL_BYTES == 4
typedef float real;
typedef uint32_t real_bits;
#define BY_DTYPE(for_float32, for_float64) for_float32
#else
typedef double real;
typedef uint64_t real_bits;
#define BY_DTYPE(for_float32, for_float64) for_float64
#endif

#define IS_FLOAT32 BY_DTYPE(1, 0)
#define REAL_MAX BY_DTYPE(FLT_MAX, DBL_MAX)
#define REAL_MIN BY_DTYPE(FLT_MIN, DBL_MIN)
#define MANTISSA_BITS BY_DTYPE(23, 52)
#define EXPONENT_BIAS BY_DTYPE(127, 1023)
#define LANES (VECTOR_BYTES / FASTNN_REAL_BYTES)
#define SUBVECTOR_LANES (16 / FASTNN_REAL_BYTES)
#define CACHE_LINE_ELEMENTS (64 / FASTNN_REAL_BYTES)
#define WIDE_PARTS BY_DTYPE(2, 1)

#define DECLARE_VECTOR_TYPES                                                \
    typedef real vec __attribute__((vector_size(VECTOR_BYTES)));            \
    typedef real_bits vec_bits __attribute__((vector_size(VECTOR_BYTES))); \
    typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));      \
    typedef uint32_t words __attribute__((vector_size(4 * LANES)));         \
    typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));

enum { TARGET_PORTABLE, TARGET_NEON, TARGET_AVX2, TARGET_AVX512 };

#include FASTNN_TARGET_HEADER

#ifndef HAS_FMA
#define HAS_FMA 1
#endif

#ifndef HAS_BF16 /* The bf16 method is then never selected. */
#define HAS_BF16 0
INLINE int detect_fast_bf16(void) { return 0; }
INLINE vec pack_bf16_adjacent(vec first, vec second) { __builtin_trap(); }
INLINE vec pack_bf16_interleaved(vec first, vec second) { __builtin_trap(); }
INLINE vec multiply_add_bf16(vec a, vec b, vec c) { __builtin_trap(); }
#endif

INLINE vec splat(real value) { return value - (vec){0}; }
INLINE words splat_word(uint32_t value) { return value + (words){0}; }
INLINE vec_bits splat_bits(real_bits value) { return value + (vec_bits){0}; }
INLINE real get_first_lane(vec v) { return v[0]; }
INLINE vec_bits as_bits(vec v) { return (vec_bits)v; }
INLINE vec as_vec(vec_bits p) { return (vec)p; }
INLINE vec vec_abs(vec v) { return (vec)((vec_bits)v & ~(vec_bits)splat(-0.0)); }
INLINE int popcount(uint64_t bits) { return __builtin_popcountll(bits); }
INLINE int count_trailing_zeros(uint64_t bits) { return __builtin_ctzll(bits); }
INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 3); }
#ifdef __x86_64__   /* the builtin needs a compiler flag; CPUs without the instruction ignore it */
INLINE void prefetch_for_write(const void *p) { __asm__("prefetchw (%0)" : : "r"(p)); }
#else
INLINE void prefetch_for_write(const void *p) { __builtin_prefetch(p, 1, 3); }
#endif
INLINE void force_to_memory(void *p) { __asm__("" : : "r"(p) : "memory"); }
INLINE void prefetch_l2(const void *p) { __builtin_prefetch(p, 0, 2); }

typedef vec unaligned_vec __attribute__((aligned(FASTNN_REAL_BYTES)));
typedef doubles unaligned_doubles __attribute__((aligned(8)));
typedef words unaligned_words __attribute__((aligned(4)));

INLINE vec load(const real *p) { return *(const unaligned_vec *)p; }
INLINE void store(real *p, vec v) { *(unaligned_vec *)p = v; }
INLINE words load_words(const uint32_t *p) { return *(const unaligned_words *)p; }

INLINE vec load_partial(const real *p, ptrdiff_t n) {
    return LIKELY(n >= LANES) ? load(p) : load_masked(p, n);
}

INLINE void store_partial(real *p, vec v, ptrdiff_t n) {
    if (LIKELY(n >= LANES)) store(p, v);
    else store_masked(p, v, n);
}

INLINE words get_lane_indices(void) {
    static const uint32_t indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_words(indices);
}

INLINE mask mask_first_lanes(ptrdiff_t n) { return words_less(get_lane_indices(), splat_word(n)); }

/* A struct, because GCC keeps a vector of twice the register width in memory. */
typedef struct { doubles part[WIDE_PARTS]; } wide;

#define WIDE_OF(expression)                                       \
    wide result;                                                  \
    for (int i = 0; i < WIDE_PARTS; i++) result.part[i] = (expression); \
    return result

INLINE wide wide_zero(void) { WIDE_OF((doubles){0}); }
INLINE wide widen(vec v) { WIDE_OF(BY_DTYPE(widen_half(v, i), v)); }
INLINE vec narrow(wide w) { return BY_DTYPE(narrow_halves(w.part[0], w.part[1]), w.part[0]); }
INLINE wide wide_add(wide a, wide b) { WIDE_OF(a.part[i] + b.part[i]); }
INLINE wide wide_sub(wide a, wide b) { WIDE_OF(a.part[i] - b.part[i]); }
INLINE wide wide_fma(wide a, wide b, wide c) { WIDE_OF(doubles_fma(a.part[i], b.part[i], c.part[i])); }
INLINE wide load_widened(const real *p) { WIDE_OF(BY_DTYPE(load_widened_half(p + i * LANES / 2), load(p))); }
INLINE wide load_wide(const double *p) { WIDE_OF(((const unaligned_doubles *)p)[i]); }

INLINE void store_wide(double *p, wide w) {
    for (int i = 0; i < WIDE_PARTS; i++) ((unaligned_doubles *)p)[i] = w.part[i];
}

INLINE double wide_reduce_sum(wide w) {
    doubles sum = BY_DTYPE(w.part[0] + w.part[1], w.part[0]);
    double total = 0;
    for (int i = 0; i < VECTOR_BYTES / 8; i++) total += sum[i];
    return total;
}

#endif
