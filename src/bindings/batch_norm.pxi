# Python entry points of batch norm.

from numpy import may_share_memory

from math.activation_gradient cimport ActivationGradient
from ops.batch_norm.args cimport BatchNormArgs, make_batch_norm_args
from runtime.enums cimport Activation, IDENTITY
from runtime.interface cimport Workspace
from simd.vector cimport real
# requires: bindings/array_checks.pxi bindings/arrays.pxi bindings/post_ops.pxi bindings/reorder.pxi
# requires: math/post_ops.pxi ops/batch_norm/apply.pxi ops/batch_norm/backward.pxi ops/batch_norm/forward.pxi


cdef BatchNormArgs parse_batch_norm_args(x, gamma, statistics, bint training, row_weights) noexcept:
    cdef BatchNormArgs norm = make_batch_norm_args(
        get_dimension(x, 0), get_dimension(x, 1), get_trailing_size(x, 2), training, get_data_pointer(x),
        get_data_pointer(gamma), <double*>get_array_address(statistics),
    )
    norm.row_weights = <double*>get_array_address(row_weights)
    return norm


cpdef batch_norm_forward(
    x, gamma, beta, running_mean, running_var, statistics, y, bint training, double decay,
    double eps, tuple post_op_arguments, bint defers_output=False, row_weights=None,
):
    cdef BatchNormArgs norm = parse_batch_norm_args(x, gamma, statistics, training, row_weights)
    cdef PostOps post_ops = parse_post_ops(post_op_arguments)
    cdef NormForwardJob job = NormForwardJob(
        get_data_pointer(beta), get_data_pointer(running_mean), get_data_pointer(running_var), decay, eps,
        post_ops, get_data_pointer(y), defers_output, -1
    )
    cdef Py_ssize_t invalid_channel
    cdef Workspace* workspace = acquire_workspace(
        get_batch_norm_shared_bytes(norm.grid.rows, norm.grid.channels, norm.grid.spatial_size)
    )
    with nogil:
        invalid_channel = run_norm_forward_job(workspace, &norm, &job)
    release_workspace(workspace)
    return invalid_channel


cpdef batch_norm_backward(
    dy, x, gamma, statistics, y, bint training, int activation, double scale, dx, dgamma, dbeta,
    row_weights=None,
):
    cdef BatchNormArgs norm = parse_batch_norm_args(x, gamma, statistics, training, row_weights)
    cdef ActivationGradient activation_gradient = ActivationGradient(
        <Activation>activation, get_data_pointer(y), scale
    )
    cdef real* arrays[4]
    arrays[:] = [
        get_data_pointer(dy), get_data_pointer(dx), get_data_pointer(dgamma), get_data_pointer(dbeta)
    ]
    cdef Workspace* workspace = acquire_workspace(
        get_batch_norm_shared_bytes(norm.grid.rows, norm.grid.channels, norm.grid.spatial_size)
    )
    with nogil:
        run_batch_norm_backward(
            workspace, &norm, arrays[0], activation_gradient, arrays[1], arrays[2], arrays[3]
        )
    release_workspace(workspace)


cdef inline bint is_per_channel(object values, object x) noexcept:
    return (
        is_real_array(values) and cnp.PyArray_NDIM(values) == 1
        and get_dimension(values, 0) == get_dimension(x, 1)
    )


cdef inline bint is_valid_norm_input(object x, object gamma) noexcept:
    return is_real_array(x) and cnp.PyArray_NDIM(x) >= 2 and is_per_channel(gamma, x)


def try_batch_norm_forward(
    given_x, gamma, beta, mean, var, bint training, double decay, double eps, tuple post_ops, out
):
    """Returns (y, statistics), or None if an argument needs validation in Python."""
    x = reordered(given_x) if out is None else given_x
    if not (is_valid_norm_input(x, gamma) and is_per_channel(beta, x)):
        return None
    if training and get_dimension(x, 0) * get_trailing_size(x, 2) < 2:
        return None
    if not (training and mean is None and var is None):
        if not (is_per_channel(mean, x) and is_per_channel(var, x)):
            return None
        if training and not (
            is_separate_output(mean, (x, gamma, beta, var)) and is_separate_output(var, (x, gamma, beta))
        ):
            return None
        if training and x is not given_x:
            if may_share_memory(mean, given_x) or may_share_memory(var, given_x):
                return None
    y = x       # a reordered copy is normalized in place
    if x is given_x:
        y = select_output(out, cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), (x, gamma, beta, mean, var))
    if y is None:
        return None
    statistics = pooled_output((2, get_dimension(x, 1)), cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64))
    invalid_channel = batch_norm_forward(
        x, gamma, beta, mean, var, statistics, y, training, decay, eps, post_ops, out is not None
    )
    return (y, statistics) if invalid_channel < 0 else None


def try_batch_norm_backward(dy, tuple inputs, tuple state, y, int activation, double scale, out):
    """For a cache's `inputs` and `state`. Returns (dx, dgamma, dbeta), or None as above."""
    x, gamma = inputs
    statistics, training = state
    if out is None:
        x, dy, dx, dgamma, dbeta = reordered(x), reordered(dy), None, None, None
    elif type(out) is tuple and len(out) == 3:
        dx, dgamma, dbeta = out
    else:
        return None
    if not (is_valid_norm_input(x, gamma) and is_real_array(dy) and cnp.PyArray_SAMESHAPE(dy, x)):
        return None
    if activation != IDENTITY and not (is_real_array(y) and cnp.PyArray_SAMESHAPE(y, x)):
        return None
    if not (is_plain_array(statistics) and cnp.PyArray_NBYTES(statistics) == 16 * get_dimension(x, 1)):
        return None
    dx = select_output(dx, cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), (dy, x, gamma, y))
    dgamma = select_output(dgamma, 1, cnp.PyArray_DIMS(gamma), (dy, x, gamma, y, dx))
    dbeta = select_output(dbeta, 1, cnp.PyArray_DIMS(gamma), (dy, x, gamma, y, dx, dgamma))
    if dx is None or dgamma is None or dbeta is None:
        return None
    batch_norm_backward(dy, x, gamma, statistics, y, training, activation, scale, dx, dgamma, dbeta)
    return dx, dgamma, dbeta
