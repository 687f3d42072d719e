# Python entry points of the linear operator.

from math.activation_gradient cimport ActivationGradient
from runtime.enums cimport Activation
from runtime.interface cimport Workspace
from simd.vector cimport real
# requires: bindings/arrays.pxi bindings/post_ops.pxi gemm/args.pxi gemm/csr.pxi math/post_ops.pxi
# requires: ops/csr_linear.pxi ops/linear.pxi


cdef GemmOperand parse_gemm_operand(object matrix) noexcept:
    """For a matrix in C or Fortran order. NumPy leaves the stride of a length-1 axis arbitrary."""
    if PyArray_IS_C_CONTIGUOUS(<PyArrayObject*>matrix):
        return make_operand(get_data_pointer(matrix), get_dimension(matrix, 1), 1)
    return make_operand(get_data_pointer(matrix), 1, get_dimension(matrix, 0))


cdef LinearArgs parse_linear_args(object x, object w, bint bf16) noexcept:
    cdef LinearArgs layer = make_linear_args(
        get_dimension(x, 0), get_dimension(w, 0), get_dimension(w, 1), NULL, NULL
    )
    layer.x, layer.w = parse_gemm_operand(x), parse_gemm_operand(w)
    layer.dtype = GEMM_BF16 if bf16 else GEMM_REAL
    return layer


def linear_forward(x, w, b, y, tuple post_op_arguments, bint bf16=False):
    cdef LinearArgs layer = parse_linear_args(x, w, bf16)
    cdef PostOps post_ops = parse_post_ops(post_op_arguments)
    cdef const real* bias = get_data_pointer(b)
    cdef real* result = get_data_pointer(y)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_linear_forward(workspace, &layer, bias, post_ops, result)
    release_workspace(workspace)


def linear_backward(
    dy, x, w, y, int activation, double scale, dx, dw, db, bint masks_dx=False, bint bf16=False
):
    cdef LinearArgs layer = parse_linear_args(x, w, bf16)
    layer.masks_dx = masks_dx
    if dw is not None and not PyArray_IS_C_CONTIGUOUS(<PyArrayObject*>dw):
        layer.transposed_dw, layer.dw_stride = True, layer.in_features
    cdef ActivationGradient activation_gradient = ActivationGradient(
        <Activation>activation, get_data_pointer(y), scale
    )
    cdef real* arrays[4]
    arrays[:] = [get_data_pointer(dy), get_data_pointer(dx), get_data_pointer(dw), get_data_pointer(db)]
    cdef Workspace* workspace = acquire_workspace(get_linear_shared_bytes(layer.rows, layer.out_features))
    with nogil:
        run_linear_backward(
            workspace, &layer, arrays[0], activation_gradient, arrays[1], arrays[2], arrays[3]
        )
    release_workspace(workspace)


cdef CsrMatrix parse_csr_matrix(tuple arrays) noexcept:
    """Takes contiguous (values, int64 indices, int64 indptr)."""
    return CsrMatrix(
        get_data_pointer(arrays[0]), <int64_t*>get_array_address(arrays[1]),
        <int64_t*>get_array_address(arrays[2]),
    )


def csr_linear_forward(tuple x, w, b, y, tuple post_op_arguments):
    """`linear_forward` for a CSR `x`, given as for `parse_csr_matrix`, and a row-major `w`."""
    cdef CsrMatrix matrix = parse_csr_matrix(x)
    cdef LinearArgs layer = make_linear_args(
        get_dimension(y, 0), get_dimension(w, 0), get_dimension(w, 1), NULL, get_data_pointer(w)
    )
    cdef PostOps post_ops = parse_post_ops(post_op_arguments)
    cdef const real* bias = get_data_pointer(b)
    cdef real* result = get_data_pointer(y)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_csr_linear_forward(workspace, &layer, &matrix, bias, post_ops, result)
    release_workspace(workspace)


def csr_linear_backward(dy, tuple x, y, int activation, double scale, dw, db):
    """Computes the row-major `dw` and the optional `db` for a CSR `x`, given as for `parse_csr_matrix`."""
    cdef CsrMatrix matrix = parse_csr_matrix(x)
    cdef LinearArgs layer = make_linear_args(
        get_dimension(dy, 0), get_dimension(dw, 0), get_dimension(dw, 1), NULL, NULL
    )
    cdef ActivationGradient activation_gradient = ActivationGradient(
        <Activation>activation, get_data_pointer(y), scale
    )
    cdef const real* gradient = get_data_pointer(dy)
    cdef real* dw_data = get_data_pointer(dw)
    cdef real* db_data = get_data_pointer(db)
    cdef Workspace* workspace = acquire_workspace(
        max(
            get_linear_shared_bytes(layer.rows, layer.out_features),
            get_csr_bytes(layer.in_features, count_stored_elements(&matrix, layer.rows)),
        )
    )
    with nogil:
        run_csr_linear_backward(workspace, &layer, &matrix, gradient, activation_gradient, dw_data, db_data)
    release_workspace(workspace)
