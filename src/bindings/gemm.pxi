# Python entry points that configure and test the matrix product.

from runtime.interface cimport Workspace
# requires: bindings/array_checks.pxi bindings/arrays.pxi bindings/post_ops.pxi gemm/args.pxi gemm/bf16.pxi
# requires: gemm/blas.pxi gemm/cost_model.pxi gemm/driver.pxi gemm/packed_weights.pxi gemm/target_table.pxi


def runs_bf16():
    return has_fast_bf16


def set_cache_sizes(Py_ssize_t l1_bytes, Py_ssize_t l2_bytes):
    """Derives the block sizes from the data caches. 0 means unknown. No product may be running."""
    global block_sizes
    block_sizes = compute_block_sizes(l1_bytes, l2_bytes)


def set_blas_loader(loader):
    """At the first large product, `loader(name)` returns a capsule with that BLAS routine, or None."""
    global blas_gemm, blas_loader, is_blas_pending
    blas_gemm, blas_loader, is_blas_pending = NULL, loader, loader is not None


cdef GemmOperand parse_strided_operand(object matrix) noexcept:
    return make_operand(
        get_data_pointer(matrix), get_element_stride(matrix, 0), get_element_stride(matrix, 1)
    )


def run_gemm(a, b, c, bias, double beta, tuple post_op_arguments, str method, packed_b=None):
    """Computes c = post_ops(a @ b + bias + beta * c) by a given method, for the tests.

    Each matrix has one unit stride, and `c` is row-major. `packed_b` is a buffer to prepack `b` into.
    """
    cdef GemmArgs args = make_gemm_args(
        parse_strided_operand(a), parse_strided_operand(b), get_dimension(c, 0), get_dimension(c, 1),
        get_dimension(a, 1), get_data_pointer(c),
    )
    args.ldc, args.bias, args.beta = get_element_stride(c, 0), get_data_pointer(bias), beta
    args.post_ops = parse_post_ops(post_op_arguments)
    if packed_b is not None:
        args.packed_b = pack_weights_into(&args.b, args.k, args.n, GEMM_REAL, get_data_pointer(packed_b))
    if method.startswith("transposed_"):
        args = make_transposed_args(&args)
    args.cycles = estimate_tile_cycles(args.m, args.n, args.k)
    if method == "auto":
        gemm_choose_method(&args)
    else:
        args.method = <GemmMethod><int>{
            "tiled": GEMM_TILED, "sparse_a": GEMM_SPARSE_A, "masked": GEMM_MASKED, "small_m": GEMM_SMALL_M,
            "dot": GEMM_DOT, "gemv": GEMM_GEMV,
        }[method.removeprefix("transposed_")]
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        gemm_run(workspace, &args)
    release_workspace(workspace)
