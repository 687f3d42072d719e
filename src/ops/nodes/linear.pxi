# The linear layer with post-ops, on dense or CSR input.

from math.activation_gradient cimport ActivationGradient
from ops.nodes.step cimport (
    ExecutionContext, Step, count_vectors, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient,
)
from runtime.enums cimport ELEMENT_CSR
from simd.vector cimport real
# requires: gemm/args.pxi gemm/csr.pxi math/post_ops.pxi ops/csr_linear.pxi ops/linear.pxi ops/nodes/table.pxi


cdef size_t get_linear_node_workspace_size(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    if step.inputs[0].element_type == ELEMENT_CSR:
        return get_csr_linear_shared_bytes(batch_size, step.inputs[0].width, step.output.width, 0)
    return get_linear_shared_bytes(count_vectors(&step.output, batch_size), step.output.width)


cdef LinearArgs make_linear_node_args(const ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LinearArgs layer = make_linear_args(
        count_vectors(&step.output, context.batch_size), step.inputs[0].width, step.output.width,
        get_input_data(context, step, 0), get_input_data(context, step, 1),
    )
    if step.arguments[0]:
        set_transposed_weights(&layer)
    if step.arguments[1]:
        layer.dtype = GEMM_BF16
    layer.in_training, layer.masks_dx = context.in_training_loop, step.has_relu_input
    return layer


cdef bint linear_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LinearArgs layer = make_linear_node_args(context, step)
    cdef const real* bias = get_input_data(context, step, 2)
    cdef PostOps post_ops = get_step_post_ops(context, step)
    cdef real* y = get_output_data(context, step)
    if step.inputs[0].element_type == ELEMENT_CSR:
        run_csr_linear_forward(context.workspace, &layer, <CsrMatrix*>layer.x.data, bias, post_ops, y)
    else:
        run_linear_forward(context.workspace, &layer, bias, post_ops, y)
    return True


cdef bint linear_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LinearArgs layer = make_linear_node_args(context, step)
    cdef const real* dy = get_output_gradient(context, step)
    cdef ActivationGradient gradient = get_step_activation_gradient(context, step)
    cdef real* dw = get_input_gradient(context, step, 1)
    cdef real* db = get_input_gradient(context, step, 2)
    if step.inputs[0].element_type == ELEMENT_CSR:
        run_csr_linear_backward(context.workspace, &layer, <CsrMatrix*>layer.x.data, dy, gradient, dw, db)
    else:
        run_linear_backward(
            context.workspace, &layer, dy, gradient, get_input_gradient(context, step, 0), dw, db
        )
    return True


register_kernel("linear", linear_node_forward, linear_node_backward, get_linear_node_workspace_size)
