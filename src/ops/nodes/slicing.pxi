# Concatenation and slicing. Both view their operands as matrices of `arguments[0]` rows per batch row.

from libc.string cimport memcpy, memset

from ops.nodes.step cimport (
    ExecutionContext, Step, StepOperand, get_element_bytes, get_input_data, get_input_gradient,
    get_output_data, get_output_gradient,
)
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport real
# requires: ops/nodes/table.pxi

cdef struct RowCopyJob:
    const char* source
    size_t source_stride
    char* target
    size_t target_stride
    size_t row_bytes
    Py_ssize_t row_count
    Py_ssize_t task_count
    char* cleared               # NULL, or the matrix that holds `target`, to be set to 0 first


cdef void row_copy_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef RowCopyJob job = (<RowCopyJob*>shared_job)[0]
    cdef Range rows = partition_range(job.row_count, 1, job.task_count, index)
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        if job.cleared != NULL:
            memset(job.cleared + row * job.target_stride, 0, job.target_stride)
        memcpy(job.target + row * job.target_stride, job.source + row * job.source_stride, job.row_bytes)


cdef inline size_t get_matrix_row_bytes(const Step* step, const StepOperand* operand) noexcept nogil:
    return operand.size // <Py_ssize_t>step.arguments[0] * get_element_bytes(operand)


cdef void copy_columns(
    ExecutionContext* context, const Step* step, const StepOperand* whole_operand, char* whole,
    const StepOperand* part_operand, char* part, bint into_whole, char* cleared=NULL,
) noexcept nogil:
    """Copies between `part` and the columns of the wider matrix that begin at `whole`."""
    cdef size_t stride = get_matrix_row_bytes(step, whole_operand)
    cdef size_t row_bytes = get_matrix_row_bytes(step, part_operand)
    cdef Py_ssize_t rows = <Py_ssize_t>step.arguments[0] * (context.batch_size if step.output.batched else 1)
    cdef size_t written_bytes = row_bytes if cleared == NULL else stride
    cdef int threads = choose_thread_count(context.workspace, rows * (10 + 0.1 * written_bytes))
    cdef RowCopyJob job = RowCopyJob(whole, stride, part, row_bytes, row_bytes, rows, threads, NULL)
    if into_whole:
        job = RowCopyJob(part, row_bytes, whole, stride, row_bytes, rows, threads, cleared)
    run_parallel(context.workspace, TaskSet(row_copy_task, &job, threads), threads)


cdef bint run_concatenation(ExecutionContext* context, const Step* step, bint is_forward) noexcept nogil:
    cdef char* whole = <char*>context.buffers[step.output.data if is_forward else step.output.gradient]
    cdef const StepOperand* operand
    cdef char* part
    cdef Py_ssize_t index
    for index in range(step.input_count):
        operand = &step.inputs[index]
        part = <char*>context.buffers[operand.data if is_forward else operand.gradient]
        if part != NULL:
            copy_columns(context, step, &step.output, whole, operand, part, is_forward)
        whole += get_matrix_row_bytes(step, operand)
    return True


cdef bint concatenate_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_concatenation(context, step, True)


cdef bint concatenate_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_concatenation(context, step, False)


cdef bint slice_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef char* x = <char*>get_input_data(context, step, 0)
    x += <Py_ssize_t>step.arguments[1] * get_element_bytes(&step.output)
    copy_columns(context, step, step.inputs, x, &step.output, <char*>get_output_data(context, step), False)
    return True


cdef bint slice_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef real* dx = get_input_gradient(context, step, 0)
    cdef char* columns = <char*>(dx + <Py_ssize_t>step.arguments[1])
    cdef char* dy = <char*>get_output_gradient(context, step)
    copy_columns(context, step, step.inputs, columns, &step.output, dy, True, <char*>dx)
    return True


register_kernel("concatenate", concatenate_node_forward, concatenate_node_backward, NULL)
register_kernel("slice", slice_node_forward, slice_node_backward, NULL)
