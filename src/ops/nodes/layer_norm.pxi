# Layer norm and RMS norm with post-ops.

from ops.nodes.step cimport (
    ExecutionContext, Step, count_vectors, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient,
)
# requires: ops/layer_norm/backward.pxi ops/layer_norm/forward.pxi ops/layer_norm/statistics.pxi
# requires: ops/nodes/table.pxi


cdef size_t get_layer_norm_node_workspace_size(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    return get_layer_norm_shared_bytes(count_vectors(&step.output, batch_size), step.output.width)


cdef LayerNormArgs make_layer_norm_node_args(
    const ExecutionContext* context, const Step* step
) noexcept nogil:
    return LayerNormArgs(
        count_vectors(&step.output, context.batch_size), step.output.width, step.arguments[1] != 0,
        get_input_data(context, step, 0), get_input_data(context, step, 1),
        <RowStatistics*>context.buffers[step.state],
    )


cdef bint layer_norm_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LayerNormArgs args = make_layer_norm_node_args(context, step)
    run_layer_norm_forward(
        context.workspace, &args, get_input_data(context, step, 2), step.arguments[0],
        get_step_post_ops(context, step), get_output_data(context, step),
    )
    return True


cdef bint layer_norm_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LayerNormArgs args = make_layer_norm_node_args(context, step)
    run_layer_norm_backward(
        context.workspace, &args, get_output_gradient(context, step),
        get_step_activation_gradient(context, step), get_input_gradient(context, step, 0),
        get_input_gradient(context, step, 1), get_input_gradient(context, step, 2),
    )
    return True


register_kernel(
    "layer_norm", layer_norm_node_forward, layer_norm_node_backward, get_layer_norm_node_workspace_size
)
