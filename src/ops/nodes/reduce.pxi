# The sum or mean of an (outer, reduced, inner) array over its middle axis.

from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from ops.nodes.step cimport (
    ExecutionContext, Step, count_elements, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient,
)
from runtime.interface cimport TaskFunction
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport (
    LANES, load_partial, real, splat, store_partial, store_wide, vec, wide, wide_add, wide_reduce_sum,
    wide_zero, widen,
)
# requires: ops/nodes/table.pxi

cdef enum:
    REDUCTION_RUN = 64          # vectors that are added before they join the compensated sum

cdef struct ReductionJob:
    real* full                  # x or dx
    real* reduced               # y or dy
    Py_ssize_t outer_size
    Py_ssize_t reduced_size
    Py_ssize_t inner_size
    double divisor
    Py_ssize_t task_count


cdef wide sum_strided_vectors(
    const real* x, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t lane_count
) noexcept nogil:
    cdef CompensatedSum total = make_compensated_sum()
    cdef Py_ssize_t start, i
    cdef wide partial
    for start from 0 <= start < count by REDUCTION_RUN:
        partial = wide_zero()
        for i in range(start, min(start + REDUCTION_RUN, count)):
            partial = wide_add(partial, widen(load_partial(x + i * stride, lane_count)))
        add_partial_sum(&total, partial)
    return get_compensated_sum(&total)


cdef void reduce_forward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef ReductionJob job = (<ReductionJob*>shared_job)[0]
    cdef Range rows = partition_range(job.outer_size, 1, job.task_count, index)
    cdef Py_ssize_t row, col, lane, inner = job.inner_size, remainder = job.reduced_size % LANES
    cdef double sums[LANES]
    cdef const real* x
    cdef wide total
    for row in range(rows.start, rows.stop):
        x = job.full + row * job.reduced_size * inner
        if inner == 1:
            total = sum_strided_vectors(x, LANES, job.reduced_size // LANES, LANES)
            if remainder:
                total = wide_add(total, widen(load_partial(x + job.reduced_size - remainder, remainder)))
            job.reduced[row] = <real>(wide_reduce_sum(total) / job.divisor)
            continue
        for col from 0 <= col < inner by LANES:
            store_wide(sums, sum_strided_vectors(x + col, inner, job.reduced_size, inner - col))
            for lane in range(min(<Py_ssize_t>LANES, inner - col)):
                job.reduced[row * inner + col + lane] = <real>(sums[lane] / job.divisor)


cdef void reduce_backward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef ReductionJob job = (<ReductionJob*>shared_job)[0]
    cdef Range rows = partition_range(job.outer_size, 1, job.task_count, index)
    cdef Py_ssize_t row, col, i, inner = job.inner_size
    cdef real* dx
    cdef vec dy
    for row in range(rows.start, rows.stop):
        dx = job.full + row * job.reduced_size * inner
        if inner == 1:
            dy = splat(<real>(job.reduced[row] / job.divisor))
            for i from 0 <= i < job.reduced_size by LANES:
                store_partial(dx + i, dy, job.reduced_size - i)
            continue
        for col from 0 <= col < inner by LANES:
            dy = load_partial(job.reduced + row * inner + col, inner - col) / splat(job.divisor)
            for i in range(job.reduced_size):
                store_partial(dx + i * inner + col, dy, inner - col)


cdef bint run_reduction(
    ExecutionContext* context, const Step* step, TaskFunction task, real* full, real* reduced
) noexcept nogil:
    cdef Py_ssize_t size = count_elements(step.inputs, context.batch_size)
    cdef Py_ssize_t output_size = count_elements(&step.output, context.batch_size)
    if output_size == 0:
        return True
    cdef Py_ssize_t inner_size = <Py_ssize_t>step.arguments[0], reduced_size = size // output_size
    cdef int threads = choose_thread_count(context.workspace, 3.0 * size / LANES + 10.0 * output_size)
    cdef ReductionJob job = ReductionJob(
        full, reduced, output_size // inner_size, reduced_size, inner_size,
        reduced_size if step.arguments[1] else 1, min(threads, output_size // inner_size),
    )
    run_parallel(context.workspace, TaskSet(task, &job, job.task_count), threads)
    return True


cdef bint reduce_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef real* y = get_output_data(context, step)
    return run_reduction(context, step, reduce_forward_task, get_input_data(context, step, 0), y)


cdef bint reduce_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef real* dy = <real*>get_output_gradient(context, step)
    return run_reduction(context, step, reduce_backward_task, get_input_gradient(context, step, 0), dy)


register_kernel("reduce", reduce_node_forward, reduce_node_backward, NULL)
