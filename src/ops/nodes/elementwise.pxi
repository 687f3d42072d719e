# Nodes with one elementwise pass: post-ops alone, a scalar affine map, and the planner's fill and scaling.

from math.lanes cimport zero
from ops.nodes.step cimport (
    ExecutionContext, Step, count_elements, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient,
)
from runtime.enums cimport IDENTITY
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load_partial, multiply_add, not_equal, real, splat, store_partial, vec,
    zero_unless,
)
# requires: ops/elementwise.pxi ops/nodes/table.pxi

cdef struct AffineJob:
    const real* x               # NULL counts as zeros
    real* y
    real scale
    real shift
    Py_ssize_t size
    Py_ssize_t task_count

cdef struct GradientScalingJob:
    const real* gradient
    const real* factors
    real* result
    Py_ssize_t size
    Py_ssize_t size_per_factor
    Py_ssize_t task_count


cdef bint identity_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    run_post_ops(
        context.workspace, get_step_post_ops(context, step), get_input_data(context, step, 0),
        get_output_data(context, step), count_elements(&step.output, context.batch_size),
    )
    return True


cdef bint identity_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef const real* dy = get_output_gradient(context, step)
    cdef real* dx = get_input_gradient(context, step, 0)
    cdef Py_ssize_t size = count_elements(&step.output, context.batch_size)
    if step.activation == IDENTITY:     # dropout is its own backward
        run_post_ops(context.workspace, get_step_post_ops(context, step), dy, dx, size)
    else:
        run_activation_backward(context.workspace, get_step_activation_gradient(context, step), dy, dx, size)
    return True


cdef void affine_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef AffineJob job = (<AffineJob*>shared_job)[0]
    cdef Range elements = partition_range(job.size, CACHE_LINE_ELEMENTS, job.task_count, index)
    cdef Py_ssize_t i
    cdef vec x
    for i from elements.start <= i < elements.stop by LANES:
        x = zero() if job.x == NULL else load_partial(job.x + i, elements.stop - i)
        store_partial(job.y + i, multiply_add(x, splat(job.scale), splat(job.shift)), elements.stop - i)


cdef bint run_affine(
    ExecutionContext* context, const Step* step, const real* x, real* y, double scale, double shift
) noexcept nogil:
    cdef Py_ssize_t size = count_elements(&step.output, context.batch_size)
    cdef int threads = choose_thread_count(context.workspace, 3.0 * size / LANES)
    cdef AffineJob job = AffineJob(x, y, scale, shift, size, threads)
    run_parallel(context.workspace, TaskSet(affine_task, &job, threads), threads)
    return True


cdef bint affine_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef const real* x = get_input_data(context, step, 0)
    return run_affine(context, step, x, get_output_data(context, step), step.arguments[0], step.arguments[1])


cdef bint affine_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef const real* dy = get_output_gradient(context, step)
    return run_affine(context, step, dy, get_input_gradient(context, step, 0), step.arguments[0], 0)


cdef bint fill_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_affine(context, step, NULL, get_output_data(context, step), 0, step.arguments[0])


cdef void gradient_scaling_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef GradientScalingJob job = (<GradientScalingJob*>shared_job)[0]
    cdef Range elements = partition_range(job.size, CACHE_LINE_ELEMENTS, job.task_count, index)
    cdef Py_ssize_t i, stop, start = elements.start, row = start // job.size_per_factor
    cdef vec value, factor
    while start < elements.stop:
        stop, factor = min((row + 1) * job.size_per_factor, elements.stop), splat(job.factors[row])
        for i from start <= i < stop by LANES:
            value = load_partial(job.gradient + i, stop - i)
            store_partial(job.result + i, zero_unless(not_equal(value, zero()), value * factor), stop - i)
        start, row = stop, row + 1


cdef bint scale_gradient_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    """Multiplies a loss's gradient by a scalar or by one factor per row. Zeros stay 0, even times NaN."""
    cdef Py_ssize_t size = count_elements(&step.output, context.batch_size)
    cdef int threads = choose_thread_count(context.workspace, 3.0 * size / LANES)
    cdef GradientScalingJob job = GradientScalingJob(
        get_input_data(context, step, 0), get_input_data(context, step, 1), get_output_data(context, step),
        size, step.output.size if step.inputs[1].batched else max(size, 1), threads,
    )
    run_parallel(context.workspace, TaskSet(gradient_scaling_task, &job, threads), threads)
    return True


register_kernel("identity", identity_node_forward, identity_node_backward, NULL)
register_kernel("affine", affine_node_forward, affine_node_backward, NULL)
register_kernel("fill", fill_node_forward, NULL, NULL)
register_kernel("scale_gradient", scale_gradient_node_forward, NULL, NULL)
