/* Any CPU, with the compiler's baseline flags. Without FMA hardware, fusing would be a slow call. */
#define TARGET TARGET_PORTABLE
#define VECTOR_REGISTERS 16
#define HAS_FMA 0
#include "vector128.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE doubles doubles_fma(doubles a, doubles b, doubles c) { return a * b + c; }
