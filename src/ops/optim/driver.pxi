# Parallel passes over a list of parameters: the update, the moving average and gradient clipping.
#
# Each task takes an equal part of every large array, as the GEMM tasks do, and of the concatenation
# of the small arrays. The partition depends only on the sizes, so sums are the same on any thread
# count, and a core visits the same weights in every step. Odd steps run each core's tasks in reverse
# order, starting with the data that is still in its cache.

from math.reduction cimport TASK_SUM_STRIDE, choose_task_count, reduce_task_sums
from ops.optim.args cimport OptimizerArgs, Parameter, estimate_update_cycles, make_parameter
from ops.optim.rules cimport UpdateConstants, make_update_constants
from runtime.enums cimport RULE_SGD, UpdateRule
from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_range_size, get_reversed_task_index, partition_range, round_up,
    run_parallel,
)
from simd.vector cimport CACHE_LINE_ELEMENTS, real
# requires: ops/optim/max_norm.pxi ops/optim/spans.pxi

cdef enum:
    MAX_UPDATE_TASKS = 256
    MIN_UPDATE_TASK_SIZE = 12288    # elements
    MIN_UPDATE_SPAN_SIZE = 2048     # elements per task of an array that is partitioned separately
    MAX_PREFETCHED_BYTES = 1 << 24  # of weights; from DRAM, hardware prefetching alone is faster

cdef struct ParameterPass:
    # Processes a span of one parameter, and returns its term of the pass's sum.
    double (*visit)(const ParameterPass* job, const Parameter* parameter, Range span) noexcept nogil
    const Parameter* parameters
    Py_ssize_t count
    UpdateConstants constants
    double factor                   # the average's decay, or the gradients' scale
    bint skips_constrained          # leaves the parameters under a max-norm constraint out
    bint is_reversed
    double* task_sums               # NULL discards the sum
    # Set by `run_parameter_pass`:
    Py_ssize_t concatenated_size
    Py_ssize_t task_count
    int threads


cdef inline ParameterPass make_parameter_pass(const Parameter* parameters, Py_ssize_t count) noexcept nogil:
    cdef ParameterPass job
    memset(&job, 0, sizeof(job))
    job.parameters = parameters
    job.count = count
    return job


cdef inline bint is_constrained(const ParameterPass* job, const Parameter* parameter) noexcept nogil:
    return job.skips_constrained and parameter.regularized and parameter.grad != NULL


cdef inline Py_ssize_t get_visited_size(const ParameterPass* job, const Parameter* parameter) noexcept nogil:
    return 0 if is_constrained(job, parameter) else parameter.rows * parameter.cols


cdef inline bint is_partitioned_separately(const ParameterPass* job, Py_ssize_t size) noexcept nogil:
    return size >= job.task_count * MIN_UPDATE_SPAN_SIZE


cdef void parameter_pass_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ParameterPass* job = <ParameterPass*>shared_job
    if job.is_reversed:
        index = get_reversed_task_index(job.task_count, job.threads, index)
    cdef Range span, part = partition_range(job.concatenated_size, CACHE_LINE_ELEMENTS, job.task_count, index)
    cdef Py_ssize_t i, size, offset = 0
    cdef double total = 0
    for i in range(job.count):
        size = get_visited_size(job, &job.parameters[i])
        if is_partitioned_separately(job, size):
            span = partition_range(size, CACHE_LINE_ELEMENTS, job.task_count, index)
        else:
            span = Range(max(part.start - offset, 0), min(part.stop - offset, size))
            offset += round_up(size, CACHE_LINE_ELEMENTS)
        if span.start < span.stop:
            total += job.visit(job, &job.parameters[i], span)
    if job.task_sums != NULL:
        job.task_sums[index * TASK_SUM_STRIDE] = total


cdef double run_parameter_pass(Workspace* workspace, ParameterPass* job, UpdateRule cost_rule) noexcept nogil:
    """Returns the sum of the results of `job.visit`, which costs about as much as `cost_rule`."""
    cdef Py_ssize_t i, size, total_size = 0
    for i in range(job.count):
        total_size += get_visited_size(job, &job.parameters[i])
    job.constants.prefetches = total_size * sizeof(real) <= MAX_PREFETCHED_BYTES
    job.task_count = choose_task_count(total_size // MIN_UPDATE_TASK_SIZE, MAX_UPDATE_TASKS)
    job.concatenated_size = 0
    for i in range(job.count):
        size = get_visited_size(job, &job.parameters[i])
        if not is_partitioned_separately(job, size):
            job.concatenated_size += round_up(size, CACHE_LINE_ELEMENTS)
    job.threads = choose_thread_count(workspace, estimate_update_cycles(cost_rule, total_size))
    job.threads = min(job.task_count, job.threads)
    run_parallel(workspace, TaskSet(parameter_pass_task, job, job.task_count), job.threads)
    return 0 if job.task_sums == NULL else reduce_task_sums(job.task_sums, job.task_count)


cdef double visit_average(const ParameterPass* job, const Parameter* parameter, Range span) noexcept nogil:
    update_average_span(
        parameter.average + span.start, parameter.value + span.start, get_range_size(span), job.factor
    )
    return 0


cdef void update_average(
    Workspace* workspace, real* average, const real* value, Py_ssize_t size, double decay
) noexcept nogil:
    """`average = decay * average + (1 - decay) * value`, for `size` elements."""
    cdef Parameter parameter = make_parameter(<real*>value, NULL, NULL, NULL, size, 1, False)
    parameter.average = average
    cdef ParameterPass job = make_parameter_pass(&parameter, 1)
    job.visit, job.factor = visit_average, decay
    run_parameter_pass(workspace, &job, RULE_SGD)


cdef double visit_update(const ParameterPass* job, const Parameter* parameter, Range span) noexcept nogil:
    cdef const real* grad = parameter.grad
    if grad != NULL:
        grad += span.start
    cdef double penalty = update_span(&job.constants, parameter, grad, span.start, get_range_size(span))
    if parameter.average != NULL and grad != NULL:
        visit_average(job, parameter, span)
    return penalty


cdef double update_parameters(
    Workspace* workspace, const OptimizerArgs* optimizer, int64_t step, const Parameter* parameters,
    Py_ssize_t count, bint returns_penalty,
) noexcept nogil:
    """Updates each parameter that has a gradient, and then its average. `step` counts from 1.

    Returns the penalty of the weights before the update if `returns_penalty`, and otherwise 0.
    """
    cdef ParameterPass job = make_parameter_pass(parameters, count)
    cdef const Parameter* parameter
    cdef Py_ssize_t i
    cdef double penalty = 0
    job.visit, job.factor = visit_update, optimizer.average_decay
    job.constants = make_update_constants(optimizer, step)
    job.skips_constrained = optimizer.max_norm < INFINITY
    job.is_reversed = step & 1
    if returns_penalty and job.constants.regularizes:
        job.task_sums = <double*>workspace.shared
    for i in range(count):
        parameter = &parameters[i]
        if is_constrained(&job, parameter):
            penalty += update_with_max_norm(workspace, &job.constants, parameter, optimizer.max_norm)
            if parameter.average != NULL:
                update_average(
                    workspace, parameter.average, parameter.value, parameter.rows * parameter.cols, job.factor
                )
    penalty += run_parameter_pass(workspace, &job, optimizer.rule)
    return penalty if returns_penalty else 0


cdef double visit_norm(const ParameterPass* job, const Parameter* parameter, Range span) noexcept nogil:
    if parameter.grad == NULL:
        return 0
    return sum_span_squares(parameter.grad + span.start, get_range_size(span))


cdef double compute_squared_gradient_norm(
    Workspace* workspace, const Parameter* parameters, Py_ssize_t count
) noexcept nogil:
    """The sum of the squares of all non-NULL gradients, each of `rows * cols` elements."""
    cdef ParameterPass job = make_parameter_pass(parameters, count)
    job.visit, job.task_sums = visit_norm, <double*>workspace.shared
    return run_parameter_pass(workspace, &job, RULE_SGD)


cdef double visit_scale(const ParameterPass* job, const Parameter* parameter, Range span) noexcept nogil:
    if parameter.grad != NULL:
        scale_span(<real*>parameter.grad + span.start, get_range_size(span), job.factor)
    return 0


cdef void scale_gradients(
    Workspace* workspace, const Parameter* parameters, Py_ssize_t count, double factor
) noexcept nogil:
    """Multiplies all non-NULL gradients by `factor`, in place."""
    cdef ParameterPass job = make_parameter_pass(parameters, count)
    job.visit, job.factor = visit_scale, factor
    run_parameter_pass(workspace, &job, RULE_SGD)
