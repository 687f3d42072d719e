# Python entry point of the C-ordered copy.

from runtime.interface cimport Workspace
# requires: bindings/array_checks.pxi bindings/arrays.pxi ops/reorder.pxi


cdef int choose_row_axis(object array) noexcept:
    """A contiguous axis if possible. -1 if the array needs no copy, or is better copied by NumPy."""
    if not cnp.PyArray_CheckExact(array) or cnp.PyArray_IS_C_CONTIGUOUS(array):
        return -1
    cdef int axis, last = cnp.PyArray_NDIM(array) - 1
    if not (has_real_dtype(array) and 1 <= last <= MAX_REORDER_AXES and cnp.PyArray_ISBEHAVED_RO(array)):
        return -1
    if get_dimension(array, last) < 2:
        return -1
    for axis in range(last):
        if get_element_stride(array, axis) == 1 and get_dimension(array, axis) >= 4:
            return axis
    return last - 1 if get_dimension(array, last - 1) >= 4 else -1


cpdef reordered(array, bint pooled=True):
    """Returns a C-ordered copy of a transposed or strided array of this dtype, or else `array`."""
    cdef int axis, row_axis = choose_row_axis(array)
    if row_axis < 0:
        return array
    copy = allocate_output_like(array) if pooled else allocate_unpooled_like(array)
    cdef int last = cnp.PyArray_NDIM(array) - 1
    cdef ReorderJob job
    job.source, job.destination = get_data_pointer(array), get_data_pointer(copy)
    job.rows, job.cols = get_dimension(array, row_axis), get_dimension(array, last)
    job.source_row_stride = get_element_stride(array, row_axis)
    job.col_axis_count = 1
    job.col_shape[0], job.source_col_strides[0] = job.cols, get_element_stride(array, last)
    job.destination_row_stride = get_element_stride(copy, row_axis)
    while last - 1 > row_axis:
        axis = job.col_axis_count - 1
        if get_element_stride(array, last - 1) == job.col_shape[axis] * job.source_col_strides[axis]:
            job.col_shape[axis] *= get_dimension(array, last - 1)       # as in channels-last images
        elif job.source_row_stride == 1:
            job.col_shape[axis + 1] = get_dimension(array, last - 1)
            job.source_col_strides[axis + 1] = get_element_stride(array, last - 1)
            job.col_axis_count += 1
        else:
            break
        last -= 1
        job.cols *= get_dimension(array, last)
    job.batch_axis_count = 0
    for axis in range(last - 1, -1, -1):
        if axis != row_axis:
            job.batch_shape[job.batch_axis_count] = get_dimension(array, axis)
            job.source_batch_strides[job.batch_axis_count] = get_element_stride(array, axis)
            job.destination_batch_strides[job.batch_axis_count] = get_element_stride(copy, axis)
            job.batch_axis_count += 1
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_reorder(workspace, &job)
    release_workspace(workspace)
    return copy
