# Fast paths of argument validation. False means only that fastnn._ops must run the full checks.

cdef inline bint is_plain_array(object array, int type_num) noexcept:
    return (
        cnp.PyArray_CheckExact(array)
        and cnp.PyArray_TYPE(array) == type_num
        and cnp.PyArray_ISCARRAY_RO(array)
    )


cdef inline bint may_overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    cdef char* a_start = cnp.PyArray_BYTES(a)
    cdef char* b_start = cnp.PyArray_BYTES(b)
    return a_start < b_start + cnp.PyArray_NBYTES(b) and b_start < a_start + cnp.PyArray_NBYTES(a)


def are_plain_floats(first, *others):
    """Returns whether all are C-contiguous, aligned and of one float dtype."""
    if not (is_plain_array(first, cnp.NPY_FLOAT32) or is_plain_array(first, cnp.NPY_FLOAT64)):
        return False
    for array in others:
        if not is_plain_array(array, cnp.PyArray_TYPE(first)):
            return False
    return True


def is_plain_index_array(array):
    return is_plain_array(array, cnp.NPY_INT64)


def is_plain_output(out, tuple shape, cnp.dtype dtype, dict inputs, replaceable):
    """Returns whether a kernel can write directly to `out`, which may be the input named `replaceable`."""
    if not (is_plain_array(out, dtype.type_num) and cnp.PyArray_ISWRITEABLE(out)):
        return False
    if cnp.PyArray_NDIM(out) != len(shape):
        return False
    cdef int axis
    for axis in range(len(shape)):
        if cnp.PyArray_DIM(out, axis) != <cnp.npy_intp>shape[axis]:
            return False
    for name, array in inputs.items():
        if array is None or (array is out and name == replaceable):
            continue
        if not (cnp.PyArray_Check(array) and cnp.PyArray_ISONESEGMENT(array)):
            return False
        if may_overlap(out, array):
            return False
    return True


cdef inline bint is_plain_vector(object array, int type_num, Py_ssize_t length) noexcept:
    if not is_plain_array(array, type_num):
        return False
    return cnp.PyArray_NDIM(array) == 1 and cnp.PyArray_DIM(array, 0) == length


ctypedef fused csr_index:
    cnp.int32_t
    cnp.int64_t


cdef bint are_csr_indices_valid(
    const csr_index* indices, const csr_index* indptr, Py_ssize_t stored_count, Py_ssize_t row_count,
    Py_ssize_t col_count,
) noexcept:
    cdef Py_ssize_t i
    cdef csr_index last_col = <csr_index>(col_count - 1), signs = 0
    if indptr[0] != 0 or indptr[row_count] != stored_count or last_col != col_count - 1:
        return False
    for i in range(row_count):
        signs |= -(indptr[i + 1] < indptr[i])
    for i in range(stored_count):
        signs |= indices[i] | (last_col - indices[i])
    return signs >= 0


def is_plain_csr(data, indices, indptr, Py_ssize_t row_count, Py_ssize_t col_count):
    """Returns whether these are the contiguous arrays of a well-formed CSR matrix of floats."""
    if not (is_plain_array(data, cnp.NPY_FLOAT32) or is_plain_array(data, cnp.NPY_FLOAT64)):
        return False
    if cnp.PyArray_NDIM(data) != 1 or not cnp.PyArray_CheckExact(indices):
        return False
    cdef int type_num = cnp.PyArray_TYPE(indices)
    cdef Py_ssize_t count = cnp.PyArray_DIM(data, 0)
    if row_count < 0 or not is_plain_vector(indices, type_num, count):
        return False
    if not is_plain_vector(indptr, type_num, row_count + 1):
        return False
    cdef void* index_data = cnp.PyArray_DATA(indices)
    cdef void* offsets = cnp.PyArray_DATA(indptr)
    if type_num == cnp.NPY_INT32:
        return are_csr_indices_valid(
            <const cnp.int32_t*>index_data, <const cnp.int32_t*>offsets, count, row_count, col_count
        )
    return type_num == cnp.NPY_INT64 and are_csr_indices_valid(
        <const cnp.int64_t*>index_data, <const cnp.int64_t*>offsets, count, row_count, col_count
    )
