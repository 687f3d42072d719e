# Post-ops as Python passes them.

from runtime.enums cimport Activation
# requires: bindings/arrays.pxi math/activation_table.pxi math/post_ops.pxi


cdef PostOps parse_post_ops(tuple arguments) except *:
    """From (activation, parameter, drop_prob, scale, seed, residual, derivative), or None for no post-ops."""
    if arguments is None:
        return make_identity_post_ops()
    activation, parameter, drop_prob, scale, seed, residual, derivative = arguments
    if not 0 <= <int>activation < activation_count:
        raise ValueError(f"unknown activation code {activation}")
    cdef PostOps post_ops = make_post_ops(<Activation><int>activation, drop_prob, scale, seed)
    post_ops.activation_parameter = <double>parameter
    post_ops.residual, post_ops.derivative = get_data_pointer(residual), get_data_pointer(derivative)
    return post_ops
