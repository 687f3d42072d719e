# Batch norm with post-ops.

from ops.batch_norm.args cimport BatchNormArgs, make_batch_norm_args
from ops.nodes.step cimport (
    ExecutionContext, Step, get_input_data, get_input_gradient, get_output_data, get_output_gradient,
    report_failure,
)
# requires: ops/batch_norm/apply.pxi ops/batch_norm/backward.pxi ops/batch_norm/forward.pxi
# requires: ops/batch_norm/replicas.pxi ops/nodes/table.pxi


cdef size_t get_batch_norm_node_workspace_size(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    cdef Py_ssize_t channels = <Py_ssize_t>step.arguments[3]
    return get_batch_norm_shared_bytes(batch_size, channels, step.output.size // channels)


cdef BatchNormArgs make_batch_norm_node_args(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef Py_ssize_t channels = <Py_ssize_t>step.arguments[3]
    cdef BatchNormArgs args = make_batch_norm_args(
        context.batch_size, channels, step.output.size // channels, step.arguments[0] != 0,
        get_input_data(context, step, 0), get_input_data(context, step, 1),
        <double*>context.buffers[step.state],
    )
    args.row_weights = <double*>get_input_data(context, step, 5) if step.arguments[0] else NULL
    args.is_input_distributed = context.in_training_loop
    return args


cdef inline bint merges_replicas(const ExecutionContext* context, const Step* step) noexcept nogil:
    return context.replicas.count > 1 and step.arguments[0] != 0


cdef bint publish_batch_norm_forward(
    ExecutionContext* context, const Step* step, double* partials
) noexcept nogil:
    cdef BatchNormArgs args = make_batch_norm_node_args(context, step)
    if args.training:
        publish_norm_moments(context.workspace, &args, step.arguments[2], partials)
    return args.training


cdef bint batch_norm_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    if step.arguments[0] and context.batch_size * step.output.size == step.arguments[3]:
        return report_failure(context, -1)
    cdef BatchNormArgs args = make_batch_norm_node_args(context, step)
    cdef NormForwardJob job = NormForwardJob(
        get_input_data(context, step, 2), get_input_data(context, step, 3), get_input_data(context, step, 4),
        step.arguments[1], step.arguments[2], get_step_post_ops(context, step),
        get_output_data(context, step), False, -1,
    )
    cdef Py_ssize_t invalid_channel
    if merges_replicas(context, step):
        invalid_channel = run_replica_norm_forward(context.workspace, &args, &context.replicas, &job)
    else:
        invalid_channel = run_norm_forward_job(context.workspace, &args, &job)
    return invalid_channel < 0 or report_failure(context, invalid_channel)


cdef NormBackwardJob make_batch_norm_backward_job(ExecutionContext* context, const Step* step) noexcept nogil:
    return NormBackwardJob(
        get_output_gradient(context, step), get_step_activation_gradient(context, step),
        get_input_gradient(context, step, 0), get_input_gradient(context, step, 1),
        get_input_gradient(context, step, 2),
    )


cdef bint publish_batch_norm_backward(
    ExecutionContext* context, const Step* step, double* partials
) noexcept nogil:
    cdef BatchNormArgs args = make_batch_norm_node_args(context, step)
    cdef NormBackwardJob job = make_batch_norm_backward_job(context, step)
    if args.training:
        publish_norm_gradients(context.workspace, &args, &job, partials)
    return args.training and job.dx != NULL


cdef bint batch_norm_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef BatchNormArgs args = make_batch_norm_node_args(context, step)
    cdef NormBackwardJob job = make_batch_norm_backward_job(context, step)
    if not merges_replicas(context, step):
        run_batch_norm_backward(
            context.workspace, &args, job.dy, job.activation_gradient, job.dx, job.dgamma, job.dbeta
        )
    elif job.dx != NULL:
        run_replica_norm_backward(context.workspace, &args, &context.replicas, &job)
    return True


register_kernel(
    "batch_norm", batch_norm_node_forward, batch_norm_node_backward, get_batch_norm_node_workspace_size,
    publish_batch_norm_forward, publish_batch_norm_backward,
)
