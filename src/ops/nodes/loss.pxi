# The losses of the loss driver, and a loss that the caller computes.

from ops.losses.args cimport LossArgs, has_sample_weight, make_loss_args
from ops.nodes.step cimport (
    ExecutionContext, Step, get_input_data, get_input_gradient, get_output_data, report_failure,
)
from ops.replica_group cimport ReplicaGroup, sum_replica_partials
from runtime.enums cimport ELEMENT_INDEX, LossKind, MEAN, Reduction
from runtime.parallel cimport Range
from simd.vector cimport real
# requires: ops/linear_cross_entropy.pxi ops/losses/driver.pxi ops/losses/weights.pxi ops/nodes/table.pxi


cdef LossArgs make_loss_node_args(const ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LossArgs loss = make_loss_args(
        <LossKind><int>step.arguments[0], step.arguments[1], context.batch_size, step.inputs[0].size,
        get_input_data(context, step, 0),
    )
    loss.reduction, loss.gain = <Reduction><int>step.arguments[2], step.arguments[3]
    loss.has_ignore_index, loss.ignore_index = step.arguments[4] != 0, <int64_t>step.arguments[5]
    loss.masks_missing_targets = step.arguments[6] != 0
    if step.inputs[1].element_type == ELEMENT_INDEX:
        loss.labels = <int64_t*>get_input_data(context, step, 1)
    else:
        loss.targets = get_input_data(context, step, 1)
    loss.sample_weight = <double*>get_input_data(context, step, 2)
    loss.class_weight = get_input_data(context, step, 3)
    loss.output_weight = get_input_data(context, step, 4)
    loss.quantiles = get_input_data(context, step, 5)
    loss.grad, loss.trusted = get_input_gradient(context, step, 0), context.in_training_loop
    return loss


cdef inline bint has_weighted_mean(const LossArgs* loss) noexcept nogil:
    return loss.reduction == MEAN and (
        has_sample_weight(loss) or loss.class_weight != NULL or loss.has_ignore_index
    )


cdef bint publish_loss_weight(ExecutionContext* context, const Step* step, double* partials) noexcept nogil:
    cdef LossArgs loss = make_loss_node_args(context, step)
    if has_weighted_mean(&loss):
        partials[0] = compute_total_weight(&loss, Range(0, loss.rows))
    return has_weighted_mean(&loss)


cdef bint loss_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    """Among several replicas, the result is this one's term of the batch's loss."""
    cdef LossArgs loss = make_loss_node_args(context, step)
    cdef const ReplicaGroup* replicas = &context.replicas
    if replicas.count > 1:
        convert_mean_to_sum(
            &loss, sum_replica_partials(replicas, 0) if has_weighted_mean(&loss) else replicas.row_count
        )
    cdef real* output = get_output_data(context, step)
    if step.output.batched:
        loss.row_losses = output
    if not run_loss(context.workspace, &loss, &context.loss):
        return report_failure(context, 0)
    if not step.output.batched:
        output[0] = <real>context.loss
    return True


cdef bint custom_loss_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    if context.run_custom_loss == NULL or not context.run_custom_loss(context, step):
        return report_failure(context, 0)
    get_output_data(context, step)[0] = <real>context.loss
    return True


register_kernel("loss", loss_node_forward, NULL, NULL, publish_loss_weight)
register_kernel("custom_loss", custom_loss_node_forward, NULL, NULL)
