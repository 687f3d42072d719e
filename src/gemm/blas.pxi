# Large products through SciPy's BLAS, for Apple's matrix unit, which only Accelerate can use.
#
# The BLAS has its own threads, so one thread calls it, block by block. An activation gradient is
# applied to a copy of each block, and the bias and the post-ops to each finished window of C.

from runtime.interface cimport SHARED_BYTES, Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_next_range, get_range_size, partition_subrange, round_up,
    run_parallel,
)
from simd.vector cimport CACHE_LINE_ELEMENTS, IS_FLOAT32, LANES, likely, real
# requires: gemm/args.pxi gemm/output.pxi gemm/pack.pxi gemm/plan.pxi gemm/skinny.pxi gemm/target_table.pxi
# requires: math/post_ops.pxi

cdef enum:
    MIN_BLAS_TERMS = 1 << 18      # below this, the call and the separate post-ops cost too much
    BLAS_BLOCK_SIZE = 2048                # with strides up to MAX_BLAS_STRIDE, such a block
    MAX_BLAS_STRIDE = 1 << 19        # has offsets that fit 32 bits
    BLAS_COPY_SIZE = 512            # rows or columns of a block that is copied to scratch
    BLAS_FLOAT64_ROWS = 256
    BLAS_KC = 64 * CACHE_LINE_ELEMENTS
    BLAS_FLOAT64_MIN_K = 4096         # a BLAS may accumulate all terms sequentially

cdef struct BlasScratch:
    real operand[BLAS_COPY_SIZE * BLAS_KC]
    real sums[BLAS_FLOAT64_ROWS * BLAS_COPY_SIZE]
    double totals[BLAS_FLOAT64_ROWS * BLAS_COPY_SIZE]

assert sizeof(BlasScratch) <= SHARED_BYTES

# With `high` = 0, this is valid for both the 32-bit and the 64-bit BLAS interface.
cdef struct BlasInt:
    int32_t low
    int32_t high

ctypedef void (*BlasGemm)(
    const char* transa, const char* transb, BlasInt* m, BlasInt* n, BlasInt* k, real* alpha,
    const real* a, BlasInt* lda, const real* b, BlasInt* ldb, real* beta, real* c, BlasInt* ldc,
) noexcept nogil

cdef extern from "Python.h":
    const char* PyCapsule_GetName(object capsule) except? NULL
    void PyErr_SetInterrupt()

cdef BlasGemm blas_gemm = NULL
cdef object blas_loader = None
cdef bint is_blas_pending = False


cdef void load_blas() noexcept with gil:
    global blas_gemm, is_blas_pending
    try:
        capsule = blas_loader("sgemm" if IS_FLOAT32 else "dgemm")
    except KeyboardInterrupt:
        PyErr_SetInterrupt()    # a kernel cannot fail, so this is raised again after it
        return
    except BaseException:
        is_blas_pending = False    # Cython prints the error; do not retry
        raise
    if capsule is not None:
        blas_gemm = <BlasGemm>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))
    is_blas_pending = False


cdef inline bint should_use_blas(const GemmArgs* args) noexcept nogil:
    if likely(blas_gemm == NULL and not is_blas_pending):
        return False
    if (
        min(args.m, args.n, args.k) <= SKINNY_SIZE
        or <double>args.m * args.n * args.k < MIN_BLAS_TERMS
        or max(get_leading_dimension(&args.a), get_leading_dimension(&args.b), args.ldc) > MAX_BLAS_STRIDE
    ):
        return False
    if is_blas_pending:
        load_blas()
    return blas_gemm != NULL


cdef GemmOperand materialize_block(
    const GemmOperand* source, Range rows, Range cols, real* copy
) noexcept nogil:
    cdef GemmOperand block = source[0]
    if not has_activation_gradient(source):
        block.data += rows.start * source.row_stride + cols.start * source.col_stride
        return block
    if source.col_stride != 1:
        block = transpose_operand(block)
        return transpose_operand(materialize_block(&block, cols, rows, copy))
    block = make_operand(copy, round_up(get_range_size(cols), LANES), 1)
    pack_block(source, rows, cols, copy, block.row_stride)
    return block


cdef void call_blas(
    const GemmArgs* args, Range rows, Range cols, Range depth, real* copy, real beta,
    real* sums, Py_ssize_t stride,
) noexcept nogil:
    """sums = a @ b + beta * sums. `copy` is for the operand with an activation gradient."""
    cdef GemmOperand a = materialize_block(&args.a, rows, depth, copy)
    cdef GemmOperand b = materialize_block(&args.b, depth, cols, copy)
    cdef real alpha = 1
    cdef BlasInt m = BlasInt(get_range_size(cols), 0), n = BlasInt(get_range_size(rows), 0)
    cdef BlasInt k = BlasInt(get_range_size(depth), 0), sums_stride = BlasInt(stride, 0)
    cdef BlasInt b_stride = BlasInt(get_leading_dimension(&b), 0)
    cdef BlasInt a_stride = BlasInt(get_leading_dimension(&a), 0)
    cdef const char* transpose_flags = "NT"
    # BLAS is column-major, so this computes the transpose, B.T @ A.T.
    blas_gemm(
        transpose_flags + (b.col_stride != 1), transpose_flags + (a.col_stride != 1), &m, &n, &k, &alpha,
        b.data, &b_stride, a.data, &a_stride, &beta, sums, &sums_stride,
    )


cdef void run_blas_post_ops_task(void* job, Py_ssize_t part, char* scratch) noexcept nogil:
    cdef const GemmArgs* args = <GemmArgs*>job
    cdef Range rows = partition_subrange(args.plan.rows, 1, args.plan.row_parts, part), cols = args.plan.cols
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        if args.bias != NULL:
            scale_and_add_bias(args, 1, Range(row, row + 1), cols)
        gemm_apply_post_ops(args, Range(row, row + 1), cols)


cdef void run_blas_window(Workspace* workspace, GemmArgs* args) noexcept nogil:
    cdef BlasScratch* scratch = <BlasScratch*>workspace.shared
    cdef Range rows = args.plan.rows, cols = args.plan.cols, depth = Range(0, 0)
    cdef real* c = args.c + rows.start * args.ldc + cols.start
    while depth.stop < args.k:
        depth = get_next_range(depth, BLAS_KC, Range(0, args.k))
        call_blas(args, rows, cols, depth, scratch.operand, 1 if depth.start else args.beta, c, args.ldc)
    cdef int threads = choose_thread_count(
        workspace, 4.0 * get_range_size(rows) * get_range_size(cols) / LANES
    )
    if args.bias != NULL or has_post_ops(&args.post_ops):
        args.plan.row_parts = threads
        run_parallel(workspace, TaskSet(run_blas_post_ops_task, args, threads), threads)


cdef void run_float64_blas_window(Workspace* workspace, GemmArgs* args) noexcept nogil:
    cdef BlasScratch* scratch = <BlasScratch*>workspace.shared
    cdef Range rows = args.plan.rows, cols = args.plan.cols, depth = Range(0, 0)
    cdef GemmBlock block
    block.rows, block.cols, block.totals = rows, cols, scratch.totals
    while depth.stop < args.k:
        depth = get_next_range(depth, choose_kc(args.k, KC), Range(0, args.k))
        call_blas(args, rows, cols, depth, scratch.operand, 0, scratch.sums, get_range_size(cols))
        add_to_totals(&block, scratch.sums, get_range_size(cols), rows, cols, depth.start == 0)
    args.totals = scratch.totals
    args.plan.slices = args.plan.col_parts = 1
    round_totals(args, <real*>workspace.scratch)


cdef void gemm_run_blas(Workspace* workspace, GemmArgs* args) noexcept nogil:
    cdef bint uses_float64 = args.k > BLAS_FLOAT64_MIN_K
    cdef Py_ssize_t row, col, height = BLAS_BLOCK_SIZE, width = BLAS_BLOCK_SIZE
    if uses_float64 or has_activation_gradient(&args.a):
        height = BLAS_FLOAT64_ROWS if uses_float64 else BLAS_COPY_SIZE
    if uses_float64 or has_activation_gradient(&args.b):
        width = BLAS_COPY_SIZE
    for row from 0 <= row < args.m by height:
        args.plan.rows = Range(row, min(row + height, args.m))
        for col from 0 <= col < args.n by width:
            args.plan.cols = Range(col, min(col + width, args.n))
            if uses_float64:
                run_float64_blas_window(workspace, args)
            else:
                run_blas_window(workspace, args)
