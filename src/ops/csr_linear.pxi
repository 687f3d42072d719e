# The linear operator on an input in CSR format. `w` and `dw` are row-major, (in_features, out_features).

from math.activation_gradient cimport ActivationGradient, load_gradient
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, get_next_range
from simd.vector cimport get_first_lane, real
# requires: gemm/args.pxi gemm/csr.pxi math/post_ops.pxi ops/linear.pxi

cdef enum:
    MIN_CSR_CHUNK = 256 * 1024      # stored elements per transposition, if the batch does not fit


cdef inline size_t get_csr_linear_shared_bytes(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, Py_ssize_t stored_count
) noexcept nogil:
    """Returns the shared scratch for backward. `stored_count` may be 0 if it is not known."""
    return max(
        get_linear_shared_bytes(rows, out_features),
        get_csr_bytes(in_features, max(stored_count, <Py_ssize_t>MIN_CSR_CHUNK)),
    )


cdef void run_csr_linear_forward(
    Workspace* workspace, const LinearArgs* layer, const CsrMatrix* x, const real* bias, PostOps post_ops,
    real* y,
) noexcept nogil:
    """Computes y = post_ops(x @ w + bias). `layer.x` is unused."""
    cdef GemmArgs args = make_forward_args(layer, bias, post_ops, y)
    gemm_run_csr(workspace, &args, x, NULL)


cdef bint run_unchecked_csr_linear_forward(
    Workspace* workspace, const LinearArgs* layer, const CsrMatrix* x, UncheckedIndices indices,
    const real* bias, PostOps post_ops, real* y,
) noexcept nogil:
    """The same, while it copies `indices` to `x.indices`. Returns whether they are all in range."""
    cdef GemmArgs args = make_forward_args(layer, bias, post_ops, y)
    gemm_run_csr(workspace, &args, x, &indices)
    return not indices.has_invalid_index


cdef void scatter_csr_gradient(
    const LinearArgs* layer, const CsrMatrix* x, const real* dy, ActivationGradient activation_gradient,
    double* sums, real* dw,
) noexcept nogil:
    """Computes dw for one output, where transposing x would cost more than the product."""
    cdef Py_ssize_t row, i
    cdef double dz
    for i in range(layer.in_features):
        sums[i] = dw[i * layer.dw_stride] if layer.accumulates_dw else 0
    for row in range(layer.rows):
        dz = get_first_lane(load_gradient(dy, &activation_gradient, row * layer.y_stride, 1))
        for i in range(x.indptr[row], x.indptr[row + 1]):
            sums[x.indices[i]] += x.values[i] * dz
    for i in range(layer.in_features):
        dw[i * layer.dw_stride] = <real>sums[i]


cdef void run_csr_linear_backward(
    Workspace* workspace, const LinearArgs* layer, const CsrMatrix* x, const real* dy,
    ActivationGradient activation_gradient, real* dw, real* db,
) noexcept nogil:
    """Computes dw = x.T @ dz and db = sum(dz), where dz = activation_gradient(dy). Skips a NULL output."""
    if db != NULL:
        run_linear_backward(workspace, layer, dy, activation_gradient, NULL, NULL, db)
    if dw == NULL:
        return
    if layer.out_features == 1:
        scatter_csr_gradient(layer, x, dy, activation_gradient, <double*>workspace.shared, dw)
        return
    cdef GemmOperand dz = GemmOperand(dy, layer.y_stride, 1, activation_gradient)
    cdef GemmArgs args = make_gemm_args(dz, dz, layer.in_features, layer.out_features, layer.rows, dw)
    args.ldc, args.beta = layer.dw_stride, layer.accumulates_dw
    cdef Py_ssize_t capacity = (
        (workspace.shared_bytes - get_csr_bytes(layer.in_features, 0)) // (sizeof(int64_t) + sizeof(real))
    )
    cdef Range all_terms = Range(x.indptr[0], x.indptr[layer.rows])
    cdef Range terms = Range(0, all_terms.start)
    cdef CsrMatrix x_transposed
    while True:
        terms = get_next_range(terms, capacity, all_terms)
        x_transposed = transpose_csr(x, Range(0, layer.rows), terms, layer.in_features, workspace.shared)
        gemm_run_csr(workspace, &args, &x_transposed, NULL)
        if terms.stop == all_terms.stop:
            return
        args.beta = 1
