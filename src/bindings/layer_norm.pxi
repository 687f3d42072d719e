# Python entry points of layer norm and RMS norm. `statistics` has shape (rows, 3), or is None in forward.

from math.activation_gradient cimport ActivationGradient
from runtime.enums cimport Activation
from runtime.interface cimport Workspace
from simd.vector cimport real
# requires: bindings/arrays.pxi bindings/post_ops.pxi math/post_ops.pxi ops/layer_norm/backward.pxi
# requires: ops/layer_norm/forward.pxi ops/layer_norm/statistics.pxi


cdef LayerNormArgs parse_layer_norm_args(x, gamma, statistics, bint centered) noexcept:
    cdef Py_ssize_t width = get_dimension(x, cnp.PyArray_NDIM(x) - 1)
    return LayerNormArgs(
        get_trailing_size(x, 0) // max(width, 1), width, centered, get_data_pointer(x),
        get_data_pointer(gamma), <RowStatistics*>get_array_address(statistics),
    )


def layer_norm_forward(x, gamma, beta, statistics, y, bint centered, double eps, tuple post_ops):
    cdef LayerNormArgs args = parse_layer_norm_args(x, gamma, statistics, centered)
    cdef PostOps parsed_post_ops = parse_post_ops(post_ops)
    cdef const real* beta_data = get_data_pointer(beta)
    cdef real* y_data = get_data_pointer(y)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_layer_norm_forward(workspace, &args, beta_data, eps, parsed_post_ops, y_data)
    release_workspace(workspace)


def layer_norm_backward(
    dy, x, gamma, statistics, bint centered, y, int activation, double scale, dx, dgamma, dbeta=None
):
    cdef LayerNormArgs args = parse_layer_norm_args(x, gamma, statistics, centered)
    cdef ActivationGradient gradient = ActivationGradient(<Activation>activation, get_data_pointer(y), scale)
    cdef real* arrays[4]
    arrays[:] = [
        get_data_pointer(dy), get_data_pointer(dx), get_data_pointer(dgamma), get_data_pointer(dbeta)
    ]
    cdef Workspace* workspace = acquire_workspace(get_layer_norm_shared_bytes(args.rows, args.width))
    with nogil:
        run_layer_norm_backward(workspace, &args, arrays[0], gradient, arrays[1], arrays[2], arrays[3])
    release_workspace(workspace)
