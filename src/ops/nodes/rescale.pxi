# x * scale + shift per column, whose backward multiplies by a vector of its own.

from math.lanes cimport zero
from ops.nodes.step cimport (
    ExecutionContext, Step, get_input_data, get_input_gradient, get_output_data, get_output_gradient,
)
from simd.vector cimport LANES, load_partial, multiply_add, real, splat, store_partial, vec
# requires: ops/nodes/table.pxi


cdef void rescale_rows(
    const real* x, const real* scale, const real* shift, real* y, Py_ssize_t row_count, Py_ssize_t width
) noexcept nogil:
    """A NULL `shift` counts as zeros."""
    cdef Py_ssize_t row, i
    cdef vec value, offset
    if width == 1:
        offset = zero() if shift == NULL else splat(shift[0])
        for i from 0 <= i < row_count by LANES:
            value = multiply_add(load_partial(x + i, row_count - i), splat(scale[0]), offset)
            store_partial(y + i, value, row_count - i)
        return
    for row in range(row_count):
        for i from 0 <= i < width by LANES:
            offset = zero() if shift == NULL else load_partial(shift + i, width - i)
            value = multiply_add(load_partial(x + i, width - i), load_partial(scale + i, width - i), offset)
            store_partial(y + i, value, width - i)
        x += width
        y += width


cdef bint rescale_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    rescale_rows(
        get_input_data(context, step, 0), get_input_data(context, step, 1), get_input_data(context, step, 2),
        get_output_data(context, step), context.batch_size, step.output.size,
    )
    return True


cdef bint rescale_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    rescale_rows(
        get_output_gradient(context, step), get_input_data(context, step, 3), NULL,
        get_input_gradient(context, step, 0), context.batch_size, step.output.size,
    )
    return True


register_kernel("rescale", rescale_node_forward, rescale_node_backward, NULL)
