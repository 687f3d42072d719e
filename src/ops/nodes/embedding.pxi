# Embedding lookup, on integer or float indices, with a dense or a sparse gradient.

from libc.math cimport fabs, floor
from libc.stdint cimport INT64_MIN, int64_t

from ops.nodes.step cimport (
    ExecutionContext, SparseGradient, Step, count_elements, count_vectors, get_input_data, get_input_gradient,
    get_output_data, get_output_gradient, report_failure,
)
from runtime.enums cimport ELEMENT_INDEX
from simd.vector cimport real
# requires: ops/embedding.pxi ops/nodes/table.pxi


cdef inline size_t get_embedding_node_group_bytes(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    return get_embedding_shared_bytes(
        count_elements(&step.inputs[0], batch_size), count_vectors(&step.inputs[1], 1)
    )


cdef size_t get_embedding_node_workspace_size(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    """The kernel's scratch, then the converted indices."""
    cdef size_t index_bytes = count_elements(&step.inputs[0], batch_size) * sizeof(int64_t)
    return get_embedding_node_group_bytes(step, batch_size) + index_bytes


cdef EmbeddingArgs make_embedding_node_args(const ExecutionContext* context, const Step* step) noexcept nogil:
    """A float index that is not a whole number becomes INT64_MIN."""
    cdef const real* values = get_input_data(context, step, 0)
    cdef EmbeddingArgs args = EmbeddingArgs(
        count_elements(&step.inputs[0], context.batch_size), count_vectors(&step.inputs[1], 1),
        step.output.width, <const int64_t*>values,
    )
    if step.inputs[0].element_type == ELEMENT_INDEX:
        return args
    cdef int64_t* indices = <int64_t*>(
        context.workspace.shared + get_embedding_node_group_bytes(step, context.batch_size)
    )
    cdef Py_ssize_t i
    for i in range(args.index_count):
        if floor(values[i]) == values[i] and fabs(values[i]) < 9e18:
            indices[i] = <int64_t>values[i]
        else:
            indices[i] = INT64_MIN
    args.indices = indices
    return args


cdef bint embedding_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef EmbeddingArgs args = make_embedding_node_args(context, step)
    cdef Py_ssize_t invalid_position = run_embedding_forward(
        context.workspace, &args, get_input_data(context, step, 1), get_output_data(context, step)
    )
    return invalid_position < 0 or report_failure(context, args.indices[invalid_position])


cdef bint embedding_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef EmbeddingArgs args = make_embedding_node_args(context, step)
    cdef Py_ssize_t invalid_position = find_invalid_index(&args)    # the caller owns the indices
    if invalid_position >= 0:
        return report_failure(context, args.indices[invalid_position])
    cdef const real* dy = get_output_gradient(context, step)
    cdef real* gradient = get_input_gradient(context, step, 1)
    cdef SparseGradient* sparse = <SparseGradient*>gradient
    if step.inputs[1].has_sparse_gradient:
        sparse.row_count = run_embedding_backward(
            context.workspace, &args, dy, sparse.rows, sparse.row_indices
        )
    elif gradient != NULL:
        run_embedding_backward(context.workspace, &args, dy, gradient, NULL)
    return True


register_kernel(
    "embedding", embedding_node_forward, embedding_node_backward, get_embedding_node_workspace_size
)
