# Python entry points of the embedding lookup.

from libc.stdint cimport int64_t

from runtime.interface cimport Workspace
from simd.vector cimport real
# requires: bindings/arrays.pxi ops/embedding.pxi


cdef EmbeddingArgs parse_embedding_args(indices, Py_ssize_t table_rows, Py_ssize_t width) noexcept:
    return EmbeddingArgs(
        get_trailing_size(indices, 0), table_rows, width, <int64_t*>get_array_address(indices)
    )


def embedding_forward(indices, table, y):
    """Return whether all indices are in range. If not, y is unchanged."""
    cdef EmbeddingArgs args = parse_embedding_args(indices, get_dimension(table, 0), get_dimension(table, 1))
    cdef const real* table_data = get_data_pointer(table)
    cdef real* y_data = get_data_pointer(y)
    cdef Py_ssize_t invalid_position
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        invalid_position = run_embedding_forward(workspace, &args, table_data, y_data)
    release_workspace(workspace)
    return invalid_position < 0


def embedding_backward(dy, indices, Py_ssize_t table_rows, gradient, row_indices):
    """Return the number of rows written to `gradient`. `row_indices` is None for a dense gradient."""
    cdef EmbeddingArgs args = parse_embedding_args(indices, table_rows, get_dimension(gradient, 1))
    cdef const real* dy_data = get_data_pointer(dy)
    cdef real* gradient_data = get_data_pointer(gradient)
    cdef int64_t* row_index_data = <int64_t*>get_array_address(row_indices)
    cdef Py_ssize_t row_count
    cdef Workspace* workspace = acquire_workspace(get_embedding_shared_bytes(args.index_count, table_rows))
    with nogil:
        row_count = run_embedding_backward(workspace, &args, dy_data, gradient_data, row_index_data)
    release_workspace(workspace)
    return row_count
