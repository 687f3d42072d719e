/* AArch64 Advanced SIMD. */
#include <arm_neon.h>

#define TARGET TARGET_NEON
#define VECTOR_REGISTERS 32
#include "vector128.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return BY_DTYPE(vfmaq_f32, vfmaq_f64)(c, a, b); }
INLINE doubles doubles_fma(doubles a, doubles b, doubles c) { return vfmaq_f64(c, a, b); }
