# The hierarchical softmax's loss. Only the visited nodes get a gradient.

from libc.string cimport memcpy

from ops.nodes.step cimport (
    ExecutionContext, SparseGradient, Step, get_input_data, get_input_gradient, get_output_data,
    report_failure,
)
from simd.vector cimport real
# requires: ops/hierarchical/gradients.pxi ops/hierarchical/paths.pxi ops/nodes/table.pxi


cdef size_t get_tree_node_workspace_size(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    return get_tree_loss_buffer_bytes(batch_size, batch_size * <Py_ssize_t>step.arguments[0])


cdef bint tree_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef const ClassTree* tree = <ClassTree*>context.class_tree
    if tree == NULL:
        return report_failure(context, 0)
    cdef TreeLossArgs loss = make_tree_loss_args(
        tree[0], step.inputs[0].size, get_input_data(context, step, 1), get_input_data(context, step, 2),
        context.batch_size, get_input_data(context, step, 0), <int64_t*>get_input_data(context, step, 3),
    )
    loss.sample_weight = <double*>get_input_data(context, step, 4)
    loss.dx = get_input_gradient(context, step, 0)
    if count_node_visits(&loss) < 0:
        return report_failure(context, 0)
    context.loss = run_tree_loss(context.workspace, &loss, context.workspace.shared)
    get_output_data(context, step)[0] = <real>context.loss
    cdef SparseGradient* weight = <SparseGradient*>get_input_gradient(context, step, 1)
    cdef SparseGradient* bias = <SparseGradient*>get_input_gradient(context, step, 2)
    if step.inputs[1].has_sparse_gradient and step.inputs[2].has_sparse_gradient:
        compute_node_gradients(context.workspace, &loss, weight.row_indices, weight.rows, bias.rows)
        weight.row_count = bias.row_count = loss.node_count
        memcpy(bias.row_indices, weight.row_indices, loss.node_count * sizeof(int64_t))
    elif weight != NULL:
        return report_failure(context, 0)
    return True


register_kernel("hierarchical_softmax", tree_node_forward, NULL, get_tree_node_workspace_size)
