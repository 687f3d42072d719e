# Functions of one input that no layer fuses as its activation.

from libc.math cimport M_2_SQRTPI, cos, erf, exp, log, sin

from math.exp_log cimport subtract_log, vec_exp, vec_exp_nonpositive
from math.lanes cimport pad_lanes, reduce_max, zero
from ops.nodes.step cimport (
    ExecutionContext, Step, count_vectors, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient, report_failure,
)
from runtime.enums cimport (
    UNARY_ABS, UNARY_CLIP, UNARY_COS, UNARY_ERF, UNARY_EXP, UNARY_GREATER, UNARY_HARDTANH, UNARY_LOG,
    UNARY_LOG_SOFTMAX, UNARY_RECIPROCAL, UNARY_SQRT, UnaryFunction,
)
from runtime.interface cimport TaskFunction
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport (
    LANES, REAL_MAX, REAL_MIN, equal, less, likely, load, load_partial, mask_to_bits, not_less_equal, real,
    splat, store, store_partial, vec, vec_abs, vec_max, vec_min, vec_sqrt, wide, wide_add, wide_reduce_sum,
    wide_zero, widen, zero_unless,
)
# requires: ops/nodes/table.pxi

cdef struct UnaryJob:
    UnaryFunction function
    const real* x
    real* y
    real low
    real high
    Py_ssize_t row_count
    Py_ssize_t width
    Py_ssize_t task_count
    const real* dy
    real* dx


cdef inline vec evaluate_logarithm(vec x) noexcept nogil:
    """The C library computes the lanes that are not positive, normal and finite."""
    cdef unsigned special_lanes = (
        mask_to_bits(not_less_equal(splat(REAL_MIN), x)) | mask_to_bits(less(splat(REAL_MAX), x))
    )
    cdef vec y = zero() - subtract_log(zero(), x)
    if likely(special_lanes == 0):
        return y
    cdef real inputs[LANES]
    cdef real outputs[LANES]
    cdef int lane
    store(inputs, x)
    store(outputs, y)
    for lane in range(LANES):
        if special_lanes >> lane & 1:
            outputs[lane] = <real>log(inputs[lane])
    return load(outputs)


cdef inline vec evaluate_vector_function(const UnaryJob* job, vec x) noexcept nogil:
    if job.function == UNARY_CLIP or job.function == UNARY_HARDTANH:
        return vec_min(splat(job.high), vec_max(splat(job.low), x))     # in this order NaN propagates
    if job.function == UNARY_GREATER:
        return zero_unless(less(splat(job.low), x), splat(1))
    if job.function == UNARY_LOG:
        return evaluate_logarithm(x)
    if job.function == UNARY_RECIPROCAL:
        return splat(1) / x
    if job.function == UNARY_SQRT:
        return vec_sqrt(x)
    return vec_exp(x) if job.function == UNARY_EXP else vec_abs(x)


cdef inline double evaluate_scalar_function(UnaryFunction function, double x) noexcept nogil:
    if function == UNARY_ERF:
        return erf(x)
    return cos(x) if function == UNARY_COS else sin(x)


cdef inline vec compute_vector_gradient(const UnaryJob* job, vec x, vec y, vec dy) noexcept nogil:
    if job.function == UNARY_ABS:
        return dy * (zero_unless(less(zero(), x), splat(1)) - zero_unless(less(x, zero()), splat(1)))
    if job.function == UNARY_CLIP:
        return zero_unless(equal(x, y), dy)
    if job.function == UNARY_HARDTANH:
        dy = zero_unless(not_less_equal(x, splat(job.low)), dy)
        return zero_unless(not_less_equal(splat(job.high), x), dy)
    if job.function == UNARY_EXP:
        return dy * y
    if job.function == UNARY_LOG:
        return dy / x
    if job.function == UNARY_RECIPROCAL:
        return -dy * (y * y)
    return dy / (y + y) if job.function == UNARY_SQRT else zero()


cdef inline double evaluate_scalar_derivative(UnaryFunction function, double x) noexcept nogil:
    if function == UNARY_ERF:
        return M_2_SQRTPI * exp(-x * x)
    return -sin(x) if function == UNARY_COS else cos(x)


cdef void compute_log_softmax(const real* x, real* y, Py_ssize_t width) noexcept nogil:
    cdef vec maximum = splat(-INFINITY), terms, logarithm
    cdef wide total = wide_zero()
    cdef Py_ssize_t i
    for i from 0 <= i < width by LANES:
        maximum = vec_max(maximum, pad_lanes(load_partial(x + i, width - i), width - i, maximum))
    maximum = reduce_max(maximum)
    for i from 0 <= i < width by LANES:
        terms = vec_exp_nonpositive(load_partial(x + i, width - i) - maximum)
        total = wide_add(total, widen(pad_lanes(terms, width - i, zero())))
    logarithm = splat(<real>log(wide_reduce_sum(total)))
    for i from 0 <= i < width by LANES:
        store_partial(y + i, (load_partial(x + i, width - i) - maximum) - logarithm, width - i)


cdef void compute_log_softmax_gradient(
    const real* y, const real* dy, real* dx, Py_ssize_t width
) noexcept nogil:
    """dx = dy - exp(y) * sum(dy)."""
    cdef wide total = wide_zero()
    cdef Py_ssize_t i
    for i from 0 <= i < width by LANES:
        total = wide_add(total, widen(load_partial(dy + i, width - i)))
    cdef vec probabilities, dy_sum = splat(<real>wide_reduce_sum(total))
    for i from 0 <= i < width by LANES:
        probabilities = vec_exp_nonpositive(load_partial(y + i, width - i))
        store_partial(dx + i, load_partial(dy + i, width - i) - probabilities * dy_sum, width - i)


cdef void run_unary_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef UnaryJob job = (<UnaryJob*>shared_job)[0]
    cdef Range rows = partition_range(job.row_count, 1, job.task_count, index)
    cdef Py_ssize_t i, start = rows.start * job.width, stop = rows.stop * job.width
    cdef vec x
    if job.function == UNARY_LOG_SOFTMAX:
        for i from start <= i < stop by job.width:
            compute_log_softmax(job.x + i, job.y + i, job.width)
    elif job.function >= UNARY_COS:
        for i in range(start, stop):
            job.y[i] = <real>evaluate_scalar_function(job.function, job.x[i])
    else:
        for i from start <= i < stop by LANES:
            x = pad_lanes(load_partial(job.x + i, stop - i), stop - i, splat(1))
            store_partial(job.y + i, evaluate_vector_function(&job, x), stop - i)


cdef void run_unary_backward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef UnaryJob job = (<UnaryJob*>shared_job)[0]
    cdef Range rows = partition_range(job.row_count, 1, job.task_count, index)
    cdef Py_ssize_t i, start = rows.start * job.width, stop = rows.stop * job.width
    cdef vec x, y, dy
    if job.function == UNARY_LOG_SOFTMAX:
        for i from start <= i < stop by job.width:
            compute_log_softmax_gradient(job.y + i, job.dy + i, job.dx + i, job.width)
    elif job.function >= UNARY_COS:
        for i in range(start, stop):
            job.dx[i] = <real>(job.dy[i] * evaluate_scalar_derivative(job.function, job.x[i]))
    else:
        for i from start <= i < stop by LANES:
            x, y = load_partial(job.x + i, stop - i), load_partial(job.y + i, stop - i)
            dy = load_partial(job.dy + i, stop - i)
            store_partial(job.dx + i, compute_vector_gradient(&job, x, y, dy), stop - i)


cdef bint run_unary_node(ExecutionContext* context, const Step* step, TaskFunction task) noexcept nogil:
    cdef Py_ssize_t rows = count_vectors(&step.output, context.batch_size), width = step.output.width
    cdef int threads = choose_thread_count(context.workspace, 8.0 * rows * width / LANES)
    cdef UnaryJob job = UnaryJob(
        <UnaryFunction><int>step.arguments[0], get_input_data(context, step, 0),
        get_output_data(context, step), step.arguments[1], step.arguments[2], rows, width, threads,
        get_output_gradient(context, step), get_input_gradient(context, step, 0),
    )
    run_parallel(context.workspace, TaskSet(task, &job, threads), threads)
    return True


cdef bint unary_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_unary_node(context, step, run_unary_task)


cdef bint unary_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_unary_node(context, step, run_unary_backward_task)


cdef bint float64_affine_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef const double* x = <double*>get_input_data(context, step, 0)
    cdef const double* scale = <double*>get_input_data(context, step, 1)
    cdef const double* shift = <double*>get_input_data(context, step, 2)
    cdef real* y = get_output_data(context, step)
    cdef Py_ssize_t row, col, width = step.output.width
    cdef int invalid_count = 0
    for row in range(count_vectors(&step.output, context.batch_size)):
        for col in range(width):
            y[col] = <real>(x[col] * scale[col] + shift[col])
            invalid_count += y[col] - y[col] != 0
        if invalid_count:
            return report_failure(context, 0)
        x += width
        y += width
    return True


register_kernel("unary", unary_node_forward, unary_node_backward, NULL)
register_kernel("float64_affine", float64_affine_node_forward, NULL, NULL)
