# Softmax of attention scores with an additive mask: a row that is minus infinity throughout gives 0.

from ops.nodes.step cimport ExecutionContext, Step, count_vectors, get_input_data, get_output_data
from simd.vector cimport real
# requires: ops/nodes/softmax.pxi ops/nodes/table.pxi


cdef bint masked_softmax_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    if not softmax_node_forward(context, step):
        return False
    cdef const real* x = get_input_data(context, step, 0)
    cdef Py_ssize_t row, col, width = step.output.width
    for row in range(count_vectors(&step.output, context.batch_size)):
        for col in range(width):
            if x[row * width + col] != -INFINITY:
                break
        else:
            memset(get_output_data(context, step) + row * width, 0, width * sizeof(real))
    return True


register_kernel("masked_softmax", masked_softmax_node_forward, softmax_node_backward, NULL)
