# For calls so small that checking and allocating from Python would cost more than the kernel.

cimport numpy as cnp

from fastnn._native.runtime import empty as pooled_output

from simd.vector cimport IS_FLOAT32, real
# requires: bindings/arrays.pxi

cnp.import_array()

cdef enum:
    TINY_OUTPUT = 2048      # elements, below which the runtime's pool has nothing to add


cdef inline bint is_plain_array(object array) noexcept:
    return cnp.PyArray_CheckExact(array) and cnp.PyArray_ISCARRAY_RO(array)


cdef inline bint has_real_dtype(object array) noexcept:
    cdef int real_code = cnp.NPY_FLOAT32 if IS_FLOAT32 else cnp.NPY_FLOAT64
    return cnp.PyArray_TYPE(array) == real_code


cdef inline bint is_real_array(object array) noexcept:
    return is_plain_array(array) and has_real_dtype(array)


cdef inline bint is_real_fortran_array(object array) noexcept:
    return cnp.PyArray_CheckExact(array) and cnp.PyArray_ISFARRAY_RO(array) and has_real_dtype(array)


cdef inline Py_ssize_t get_element_stride(object array, int axis) noexcept:
    return cnp.PyArray_STRIDE(array, axis) // <Py_ssize_t>sizeof(real)


cdef object allocate_unpooled_like(object array):
    return cnp.PyArray_SimpleNew(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), cnp.PyArray_TYPE(array))


cdef object allocate_real_array(int ndim, cnp.npy_intp* dims):
    cdef int type_code = cnp.NPY_FLOAT32 if IS_FLOAT32 else cnp.NPY_FLOAT64
    if cnp.PyArray_MultiplyList(dims, ndim) < TINY_OUTPUT:
        return cnp.PyArray_SimpleNew(ndim, dims, type_code)
    return pooled_output(tuple([dims[axis] for axis in range(ndim)]), cnp.PyArray_DescrFromType(type_code))


cdef object allocate_output_like(object array):
    if get_trailing_size(array, 0) >= TINY_OUTPUT:
        return pooled_output(array.shape, array.dtype)
    return allocate_unpooled_like(array)


cdef inline char* get_end_address(object array) noexcept:
    return cnp.PyArray_BYTES(array) + get_trailing_size(array, 0) * cnp.PyArray_ITEMSIZE(array)


cdef bint is_separate_output(object out, tuple others) noexcept:
    """Whether `out` is writable and overlaps none of `others`. All are contiguous arrays, or None."""
    cdef char* start = cnp.PyArray_BYTES(out)
    cdef char* stop = get_end_address(out)
    for other in others:
        if other is not None and start < get_end_address(other) and cnp.PyArray_BYTES(other) < stop:
            return False
    return cnp.PyArray_ISWRITEABLE(out)


cdef object select_output(object out, int ndim, cnp.npy_intp* dims, tuple inputs):
    """Returns `out` if a kernel can write to it, a new array if it is None, and otherwise None."""
    if out is None:
        return allocate_real_array(ndim, dims)
    if not (is_real_array(out) and cnp.PyArray_NDIM(out) == ndim):
        return None
    if cnp.PyArray_CompareLists(cnp.PyArray_DIMS(out), dims, ndim) and is_separate_output(out, inputs):
        return out
    return None
