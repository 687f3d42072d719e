# Python entry points of the activations and dropout.

from libc.math cimport isnan

from math.activation_gradient cimport ActivationGradient
from runtime.enums cimport Activation
from runtime.interface cimport Workspace
from simd.vector cimport real
# requires: bindings/array_checks.pxi bindings/arrays.pxi bindings/post_ops.pxi bindings/reorder.pxi
# requires: math/activation_table.pxi math/post_ops.pxi ops/elementwise.pxi


def get_activation_table():
    """Return each activation's (name, default parameter or None), in the order of their codes."""
    return [
        (entry.name.decode(), None if isnan(entry.default_parameter) else entry.default_parameter)
        for entry in activation_table[:activation_count]
    ]


cdef int run_elementwise(x, y, PostOps post_ops) except -1:
    cdef const real* source = get_data_pointer(x)
    cdef real* target = get_data_pointer(y)
    cdef Py_ssize_t size = get_trailing_size(x, 0)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_post_ops(workspace, post_ops, source, target, size)
    release_workspace(workspace)
    return 0


def elementwise(x, y, tuple post_ops):
    """y = post_ops(x). All arrays are contiguous in the same order, and y may be x."""
    run_elementwise(x, y, parse_post_ops(post_ops))


cpdef elementwise_backward(dy, y, dx, int activation, double scale):
    cdef ActivationGradient activation_gradient = ActivationGradient(
        <Activation>activation, get_data_pointer(y), scale
    )
    cdef const real* source = get_data_pointer(dy)
    cdef real* target = get_data_pointer(dx)
    cdef Py_ssize_t size = get_trailing_size(dy, 0)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_activation_backward(workspace, activation_gradient, source, target, size)
    release_workspace(workspace)


cdef object allocate_in_same_order(array):
    return allocate_output_like(array) if is_plain_array(array) else allocate_output_like(array.T).T


def try_activation(x, tuple post_ops, bint saves_derivative):
    """Return y and `post_ops` with its derivative array, or None if x needs a conversion."""
    if is_real_array(x) or is_real_fortran_array(x):
        y = allocate_in_same_order(x)
    else:
        x = y = reordered(x)
        if not is_real_array(x):
            return None
    if saves_derivative:
        post_ops = post_ops[:6] + (allocate_in_same_order(x),)
    run_elementwise(x, y, parse_post_ops(post_ops))
    return y, post_ops


def try_activation_backward(dy, y, int activation, double scale):
    """Return dx, or None unless dy and y have the same dtype, shape and order."""
    if not (is_real_array(dy) and is_real_array(y) or is_real_fortran_array(dy) and is_real_fortran_array(y)):
        return None
    if not cnp.PyArray_SAMESHAPE(dy, y):
        return None
    dx = allocate_in_same_order(dy)
    elementwise_backward(dy, y, dx, activation, scale)
    return dx
