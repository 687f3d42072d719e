# The output layer and its cross-entropy, without storing all logits.

from libc.stdint cimport int64_t

from ops.losses.args cimport LossArgs, make_loss_args
from ops.nodes.step cimport (
    ExecutionContext, Step, count_vectors, get_input_data, get_input_gradient, get_output_data,
    report_failure,
)
from runtime.enums cimport CROSS_ENTROPY, ELEMENT_INDEX, MEAN, SUM
from runtime.interface cimport CACHE_LINE, SHARED_BYTES, Workspace
from runtime.parallel cimport round_up
from simd.vector cimport real
# requires: gemm/args.pxi ops/linear.pxi ops/linear_cross_entropy.pxi ops/nodes/table.pxi


cdef inline Py_ssize_t count_node_classes(const Step* step) noexcept nogil:
    return step.inputs[1].size // step.inputs[0].width


cdef inline size_t get_logits_offset(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    """The logits follow the part of the shared scratch that the linear layer and the loss use."""
    cdef Py_ssize_t classes = count_node_classes(step)
    cdef Py_ssize_t rows = get_max_logit_rows(count_vectors(&step.inputs[0], batch_size), classes)
    return round_up(max(get_linear_shared_bytes(rows, classes), <size_t>SHARED_BYTES), CACHE_LINE)


cdef size_t get_linear_cross_entropy_workspace_size(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    cdef Py_ssize_t classes = count_node_classes(step)
    cdef Py_ssize_t rows = get_max_logit_rows(count_vectors(&step.inputs[0], batch_size), classes)
    return get_logits_offset(step, batch_size) + rows * classes * sizeof(real)


cdef bint linear_cross_entropy_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef LinearArgs layer = make_linear_args(
        count_vectors(&step.inputs[0], context.batch_size), step.inputs[0].width, count_node_classes(step),
        get_input_data(context, step, 0), get_input_data(context, step, 1),
    )
    if step.arguments[0]:
        set_transposed_weights(&layer)
    if step.arguments[1]:
        layer.dtype = GEMM_BF16
    cdef LossArgs loss = make_loss_args(
        CROSS_ENTROPY, step.arguments[2], layer.rows, layer.out_features, NULL
    )
    loss.reduction, loss.gain = MEAN if step.arguments[3] else SUM, step.arguments[4]
    loss.has_ignore_index, loss.ignore_index = step.arguments[5] != 0, <int64_t>step.arguments[6]
    if step.inputs[3].element_type == ELEMENT_INDEX:
        loss.labels = <int64_t*>get_input_data(context, step, 3)
    else:
        loss.targets = get_input_data(context, step, 3)
    loss.sample_weight = <double*>get_input_data(context, step, 4)
    loss.class_weight = get_input_data(context, step, 5)
    cdef Workspace* workspace = context.workspace
    cdef size_t shared_bytes = workspace.shared_bytes
    workspace.shared_bytes = get_logits_offset(step, context.batch_size)    # hides the logits from the GEMM
    cdef bint is_valid = run_linear_cross_entropy(
        workspace, &layer, get_input_data(context, step, 2), loss,
        <real*>(workspace.shared + workspace.shared_bytes), get_input_gradient(context, step, 0),
        get_input_gradient(context, step, 1), get_input_gradient(context, step, 2), &context.loss,
    )
    workspace.shared_bytes = shared_bytes
    get_output_data(context, step)[0] = <real>context.loss
    return is_valid or report_failure(context, 0)


register_kernel(
    "linear_cross_entropy", linear_cross_entropy_node_forward, NULL, get_linear_cross_entropy_workspace_size
)
