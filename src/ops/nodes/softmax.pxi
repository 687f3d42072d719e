# Softmax along the last axis.

from ops.losses.args cimport LossArgs, make_loss_args
from ops.nodes.step cimport (
    ExecutionContext, Step, count_vectors, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient,
)
from runtime.enums cimport SOFTMAX, SUM
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport (
    LANES, load_partial, real, splat, store_partial, vec, wide, wide_fma, wide_reduce_sum, wide_zero, widen,
)
# requires: ops/losses/driver.pxi ops/nodes/table.pxi

cdef struct SoftmaxBackwardJob:
    const real* y
    const real* dy
    real* dx
    Py_ssize_t row_count
    Py_ssize_t width
    Py_ssize_t task_count


cdef bint softmax_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef double unused
    cdef LossArgs loss = make_loss_args(
        SOFTMAX, 0, count_vectors(&step.output, context.batch_size), step.output.width,
        get_input_data(context, step, 0),
    )
    loss.reduction, loss.grad = SUM, get_output_data(context, step)
    return run_loss(context.workspace, &loss, &unused)


cdef void softmax_backward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    """dx = y * (dy - sum(y * dy))."""
    cdef SoftmaxBackwardJob job = (<SoftmaxBackwardJob*>shared_job)[0]
    cdef Range rows = partition_range(job.row_count, 1, job.task_count, index)
    cdef Py_ssize_t row, i, stop
    cdef wide total
    cdef vec y, dy, mean
    for row in range(rows.start, rows.stop):
        total, stop = wide_zero(), (row + 1) * job.width
        for i from row * job.width <= i < stop by LANES:
            y, dy = load_partial(job.y + i, stop - i), load_partial(job.dy + i, stop - i)
            total = wide_fma(widen(y), widen(dy), total)
        mean = splat(<real>wide_reduce_sum(total))
        for i from row * job.width <= i < stop by LANES:
            y, dy = load_partial(job.y + i, stop - i), load_partial(job.dy + i, stop - i)
            store_partial(job.dx + i, y * (dy - mean), stop - i)


cdef bint softmax_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef Py_ssize_t rows = count_vectors(&step.output, context.batch_size), width = step.output.width
    cdef int threads = choose_thread_count(context.workspace, rows * (20 + 6.0 * width / LANES))
    cdef SoftmaxBackwardJob job = SoftmaxBackwardJob(
        get_output_data(context, step), get_output_gradient(context, step),
        get_input_gradient(context, step, 0), rows, width, threads,
    )
    run_parallel(context.workspace, TaskSet(softmax_backward_task, &job, threads), threads)
    return True


register_kernel("softmax", softmax_node_forward, softmax_node_backward, NULL)
