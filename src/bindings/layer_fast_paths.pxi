# Whole calls of the linear layer and the row norms on plain arrays, where validating and allocating from
# Python would take longer than a small kernel. Each returns None for arguments that it does not accept.
# In backward, the cache has checked the shapes.

# requires: bindings/array_checks.pxi bindings/arrays.pxi bindings/elementwise.pxi bindings/layer_norm.pxi
# requires: bindings/linear.pxi bindings/reorder.pxi


cdef inline bint is_optional_vector(array, Py_ssize_t size) noexcept:
    if array is None:
        return True
    return is_real_array(array) and cnp.PyArray_NDIM(array) == 1 and get_dimension(array, 0) == size


cdef inline bint is_real_matrix(array) noexcept:
    return (is_real_array(array) or is_real_fortran_array(array)) and cnp.PyArray_NDIM(array) == 2


cdef inline bint has_real_gradient_arrays(dy, source) noexcept:
    return is_real_array(dy) and (source is None or is_real_array(source))


def try_linear_forward(x, w, b, tuple post_ops, bint saves_derivative, out):
    """Return y, and `post_ops` with its derivative array."""
    if not (is_real_matrix(x) and is_real_matrix(w) and get_dimension(x, 1) == get_dimension(w, 0)):
        return None
    if not is_optional_vector(b, get_dimension(w, 1)):
        return None
    cdef cnp.npy_intp dims[2]
    dims[:] = [get_dimension(x, 0), get_dimension(w, 1)]
    y = select_output(out, 2, dims, (x, w, b))
    if y is None:
        return None
    if saves_derivative:
        post_ops = post_ops[:6] + (allocate_output_like(y),)
    linear_forward(x, w, b, y, post_ops)
    return y, post_ops


def try_linear_backward(dy, x, w, source, activation, scale, bint need_dx, bint has_bias, bf16, out):
    """Return (dx, dw, db)."""
    if out is None:
        dy = reordered(dy)
    if not (is_real_matrix(x) and is_real_matrix(w) and has_real_gradient_arrays(dy, source)):
        return None
    if out is None:
        dx = allocate_output_like(x) if need_dx else None
        dw = allocate_in_same_order(w)
        db = allocate_real_array(1, cnp.PyArray_DIMS(w) + 1) if has_bias else None
    elif type(out) is tuple and len(out) == 3 and is_plain_array(w):
        dx, dw, db = out
        if not (need_dx or dx is None) or not (has_bias or db is None):
            return None
        if need_dx:
            dx = select_output(dx, 2, cnp.PyArray_DIMS(x), (dy, x, w, source))
        dw = select_output(dw, 2, cnp.PyArray_DIMS(w), (dy, x, w, source, dx))
        if has_bias:
            db = select_output(db, 1, cnp.PyArray_DIMS(w) + 1, (dy, x, w, source, dx, dw))
        if need_dx and dx is None or dw is None or has_bias and db is None:
            return None
    else:
        return None
    linear_backward(dy, x, w, source, activation, scale, dx, dw, db, False, bf16)
    return dx, dw, db


def try_layer_norm_forward(given_x, gamma, beta, centered, eps, tuple post_ops):
    """Return (y, statistics), for post-ops that save no derivative."""
    x = reordered(given_x)
    if not (is_real_array(x) and cnp.PyArray_NDIM(x) and get_trailing_size(x, 0)):
        return None
    cdef Py_ssize_t width = get_dimension(x, cnp.PyArray_NDIM(x) - 1)
    if not (is_optional_vector(gamma, width) and is_optional_vector(beta, width)):
        return None
    cdef cnp.npy_intp dims[2]
    dims[:] = [get_trailing_size(x, 0) // width, 3]
    y = allocate_output_like(x) if x is given_x else x      # a reordered copy is normalized in place
    statistics = allocate_real_array(2, dims)
    layer_norm_forward(x, gamma, beta, statistics, y, centered, eps, post_ops)
    return y, statistics


def try_layer_norm_backward(
    dy, x, gamma, statistics, bint centered, source, activation, scale, bint has_beta
):
    """Return (dx, dgamma, dbeta), or (dx, dgamma) unless `centered`."""
    x, dy = reordered(x), reordered(dy)
    if not (is_real_array(x) and is_real_array(statistics) and has_real_gradient_arrays(dy, source)):
        return None
    cdef cnp.npy_intp width = get_dimension(x, cnp.PyArray_NDIM(x) - 1)
    if not is_optional_vector(gamma, width):
        return None
    dx = allocate_output_like(x)
    dgamma = None if gamma is None else allocate_real_array(1, &width)
    dbeta = allocate_real_array(1, &width) if has_beta else None
    layer_norm_backward(dy, x, gamma, statistics, centered, source, activation, scale, dx, dgamma, dbeta)
    return (dx, dgamma, dbeta) if centered else (dx, dgamma)
