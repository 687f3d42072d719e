# The description of one matrix product: C = post_ops(A @ B + bias + beta * C).

from math.activation_gradient cimport ActivationGradient, make_identity_gradient
from runtime.enums cimport IDENTITY
from simd.vector cimport HAS_BF16, real
# requires: gemm/plan.pxi math/post_ops.pxi

cdef enum GemmDtype:
    GEMM_REAL                   # the operands are multiplied as they are stored
    GEMM_BF16                   # the operands may be rounded to bfloat16, where that is faster

cdef enum GemmMethod:
    GEMM_TILED                  # tiled.pxi
    GEMM_TILED_BF16             # tiled.pxi, on operands packed by bf16.pxi
    GEMM_BLAS                   # blas.pxi
    GEMM_SPARSE_A               # sparse_a.pxi
    GEMM_MASKED                 # masked.pxi
    GEMM_SMALL_M                # skinny.pxi
    GEMM_DOT                    # skinny.pxi
    GEMM_GEMV                   # gemv.pxi

# One stride is 1, and the other is the leading dimension (lda or ldb). Both count elements.
cdef struct GemmOperand:
    const real* data
    Py_ssize_t row_stride
    Py_ssize_t col_stride
    # Applied on every load. Its array has the same strides as `data`.
    ActivationGradient activation_gradient

# All of B in the microkernel's layout: panels of NR columns, each of the full depth k.
cdef struct PackedWeights:
    const real* panels          # NULL if B is not prepacked
    GemmDtype dtype

cdef struct GemmArgs:
    Py_ssize_t m
    Py_ssize_t n
    Py_ssize_t k
    GemmOperand a
    GemmOperand b               # `data` may be NULL if `packed_b` is set
    PackedWeights packed_b
    GemmDtype dtype
    real* c                     # row-major
    Py_ssize_t ldc
    real beta                   # C is not read if beta is 0
    const real* bias            # n elements, or NULL
    PostOps post_ops            # indexed by row * n + col, whatever ldc is
    const real* output_mask     # (m, n), or NULL; C is unspecified where it is <= 0
    Py_ssize_t mask_stride
    # Set by gemm_choose_method:
    GemmMethod method
    double cycles
    bint transposes_result      # the kernel computes C.T; never if `writes_in_place`
    # Set by the driver:
    bint allows_k_slices
    GemmPlan plan
    double* totals              # float64 accumulators, or NULL


cdef inline GemmOperand make_operand(
    const real* data, Py_ssize_t row_stride, Py_ssize_t col_stride
) noexcept nogil:
    return GemmOperand(data, row_stride, col_stride, make_identity_gradient())


cdef inline GemmOperand transpose_operand(GemmOperand operand) noexcept nogil:
    operand.row_stride, operand.col_stride = operand.col_stride, operand.row_stride
    return operand


cdef inline Py_ssize_t get_leading_dimension(const GemmOperand* operand) noexcept nogil:
    return max(operand.row_stride, operand.col_stride)


cdef inline bint has_activation_gradient(const GemmOperand* operand) noexcept nogil:
    return operand.activation_gradient.activation != IDENTITY


cdef inline GemmArgs make_gemm_args(
    GemmOperand a, GemmOperand b, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, real* c
) noexcept nogil:
    """Returns the arguments of C = A @ B, for A (m, k), B (k, n) and a contiguous C (m, n)."""
    cdef GemmArgs args
    args.m, args.n, args.k = m, n, k
    args.a, args.b, args.c = a, b, c
    args.ldc = args.mask_stride = n
    args.beta = 0
    args.bias = args.output_mask = NULL
    args.post_ops = make_identity_post_ops()
    args.dtype = GEMM_REAL
    args.packed_b = PackedWeights(NULL, GEMM_REAL)
    args.method = GEMM_TILED
    args.transposes_result = False
    args.allows_k_slices = True
    args.totals = NULL
    return args


cdef inline bint is_bf16(const GemmArgs* args) noexcept nogil:
    return HAS_BF16 and args.method == GEMM_TILED_BF16


cdef inline bint is_tiled(const GemmArgs* args) noexcept nogil:
    return args.method == GEMM_TILED or is_bf16(args)


cdef inline bint uses_packed_b(const GemmArgs* args) noexcept nogil:
    return args.packed_b.panels != NULL and (args.packed_b.dtype == GEMM_BF16) == is_bf16(args)


cdef inline bint writes_in_place(const GemmArgs* args) noexcept nogil:
    """Returns whether the method accumulates in C itself, and not in scratch."""
    return is_tiled(args) or args.method == GEMM_BLAS


cdef inline void gemm_transpose_args(GemmArgs* args) noexcept nogil:
    """Replaces A @ B with B.T @ A.T. Leaves `c` and `ldc` unchanged."""
    args.a, args.b = transpose_operand(args.b), transpose_operand(args.a)
    args.m, args.n = args.n, args.m
    args.packed_b.panels = NULL
