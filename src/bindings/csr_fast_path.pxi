# A whole call of the linear layer on a SciPy CSR matrix, whose indices are validated as the kernel runs.

from runtime.interface cimport Workspace
from runtime.parallel cimport Range
from simd.vector cimport real
# requires: bindings/array_checks.pxi bindings/arrays.pxi bindings/layer_fast_paths.pxi bindings/linear.pxi
# requires: bindings/post_ops.pxi gemm/csr.pxi math/post_ops.pxi ops/csr_linear.pxi ops/linear.pxi


cdef inline bint is_index_vector(array, Py_ssize_t size) noexcept:
    return (
        is_plain_array(array) and cnp.PyArray_ISSIGNED(array) and cnp.PyArray_ITEMSIZE(array) >= 4
        and cnp.PyArray_NDIM(array) == 1 and get_dimension(array, 0) == size
    )


cdef inline UncheckedIndices parse_unchecked_indices(array) noexcept:
    return UncheckedIndices(get_array_address(array), cnp.PyArray_ITEMSIZE(array) == 4, False)


cdef object allocate_indices(Py_ssize_t size):
    return pooled_output((size,), cnp.PyArray_DescrFromType(cnp.NPY_INT64))


cdef object copy_checked_indptr(indptr, Py_ssize_t row_count, Py_ssize_t stored_count):
    """Returns an int64 copy, or None unless `indptr` rises from 0 to `stored_count`."""
    copy = allocate_indices(row_count + 1)
    cdef int64_t* offsets = <int64_t*>get_array_address(copy)
    cdef UncheckedIndices source = parse_unchecked_indices(indptr)
    cdef int64_t signs = 0
    cdef Py_ssize_t row
    if not copy_checked_indices(&source, Range(0, row_count + 1), stored_count + 1, offsets):
        return None
    for row in range(row_count):
        signs |= offsets[row + 1] - offsets[row]
    return copy if signs >= 0 and offsets[0] == 0 and offsets[row_count] == stored_count else None


def try_csr_linear_forward(x, w, b, tuple post_ops, bint saves_derivative):
    """Return y, `post_ops` with its derivative array, and x's values with copies of its index arrays.

    Return None if an argument needs validation in Python.
    """
    values, indices, indptr, shape = x.data, x.indices, x.indptr, x.shape
    if not (is_real_array(values) and cnp.PyArray_NDIM(values) == 1 and is_real_array(w)):
        return None
    if not (cnp.PyArray_NDIM(w) == len(shape) == 2 and shape[1] == get_dimension(w, 0) and shape[0] > 0):
        return None
    cdef Py_ssize_t rows = shape[0], out_features = get_dimension(w, 1), count = get_dimension(values, 0)
    if not (is_index_vector(indices, count) and is_index_vector(indptr, rows + 1)):
        return None
    indptr = copy_checked_indptr(indptr, rows, count)
    if indptr is None or not is_optional_vector(b, out_features):
        return None
    cdef cnp.npy_intp dims[2]
    dims[:] = [rows, out_features]
    y, arrays = allocate_real_array(2, dims), (values, allocate_indices(count), indptr)
    if saves_derivative:
        post_ops = post_ops[:6] + (allocate_output_like(y),)
    cdef LinearArgs layer = make_linear_args(rows, shape[1], out_features, NULL, get_data_pointer(w))
    cdef CsrMatrix matrix = parse_csr_matrix(arrays)
    cdef UncheckedIndices unchecked = parse_unchecked_indices(indices)
    cdef PostOps parsed_post_ops = parse_post_ops(post_ops)
    cdef const real* bias = get_data_pointer(b)
    cdef real* result = get_data_pointer(y)
    cdef bint is_valid
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        is_valid = run_unchecked_csr_linear_forward(
            workspace, &layer, &matrix, unchecked, bias, parsed_post_ops, result
        )
    release_workspace(workspace)
    return (y, post_ops, arrays) if is_valid else None
