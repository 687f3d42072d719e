# Add, subtract, multiply and divide with broadcasting, and their gradients.
#
# The output is (batch, extents[0], extents[1], extents[2]), and each input has a stride per axis that
# is 0 where it is broadcast. A broadcast input's gradient is summed in float64, in chunks of the batch
# that follow from the shapes alone.

from libc.string cimport memset

from math.lanes cimport pad_lanes, zero
from ops.nodes.step cimport (
    ExecutionContext, Step, StepOperand, count_elements, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient,
)
from runtime.interface cimport CACHE_LINE, SHARED_BYTES
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, round_up, run_parallel
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load, load_partial, load_wide, real, splat, store, store_partial, store_wide,
    vec, wide, wide_add, wide_reduce_sum, wide_zero, widen,
)
# requires: ops/nodes/table.pxi

cdef enum BinaryFormula:
    FORMULA_ADD
    FORMULA_SUBTRACT
    FORMULA_MULTIPLY
    FORMULA_DIVIDE
    FORMULA_FIRST               # a
    FORMULA_NEGATED_FIRST       # -a
    FORMULA_DIVISOR_GRADIENT    # -a * c / b**2

cdef enum:
    BINARY_CHUNK_SIZE = 16384   # output elements, at least, per chunk of a reduction
    MAX_BINARY_CHUNKS = 64

cdef struct BroadcastOperand:
    const real* data
    Py_ssize_t strides[4]

cdef struct BinaryJob:
    BinaryFormula formula
    Py_ssize_t extents[4]
    BroadcastOperand a
    BroadcastOperand b
    BroadcastOperand c
    BroadcastOperand result
    Py_ssize_t task_count
    double* sums                # `sums_stride` per task if the result is broadcast, else NULL
    Py_ssize_t sums_stride
    Py_ssize_t result_size      # per batch row if the result is batched


cdef inline const real* get_broadcast_line(
    const BroadcastOperand* operand, Py_ssize_t row, Py_ssize_t outer, Py_ssize_t middle
) noexcept nogil:
    return operand.data + row * operand.strides[0] + outer * operand.strides[1] + middle * operand.strides[2]


cdef inline vec load_broadcast(
    const real* line, Py_ssize_t stride, Py_ssize_t index, Py_ssize_t count
) noexcept nogil:
    return load_partial(line + index, count) if stride else splat(line[0])


cdef inline vec evaluate_binary_formula(BinaryFormula formula, vec a, vec b, vec c) noexcept nogil:
    if formula == FORMULA_ADD:
        return a + b
    if formula == FORMULA_SUBTRACT:
        return a - b
    if formula == FORMULA_MULTIPLY:
        return a * b
    if formula == FORMULA_DIVIDE:
        return a / b
    if formula == FORMULA_NEGATED_FIRST:
        return -a
    return -a * (c / b / b) if formula == FORMULA_DIVISOR_GRADIENT else a


cdef inline void compute_binary_line(
    BinaryFormula formula, const BinaryJob* job, Py_ssize_t row, Py_ssize_t outer, Py_ssize_t middle,
    Range cols, double* sums,
) noexcept nogil:
    cdef const real* a = get_broadcast_line(&job.a, row, outer, middle)
    cdef const real* b = get_broadcast_line(&job.b, row, outer, middle)
    cdef const real* c = get_broadcast_line(&job.c, row, outer, middle)
    cdef real* result = <real*>get_broadcast_line(&job.result, row, outer, middle)
    cdef Py_ssize_t i, count, start = cols.start
    cdef wide total = wide_zero()
    cdef vec value
    # Whole vectors of contiguous lines need no branch in the loop.
    if job.a.strides[3] and job.b.strides[3] and job.c.strides[3] and job.result.strides[3]:
        start = cols.stop - <size_t>(cols.stop - start) % LANES
        for i from cols.start <= i < start by LANES:
            value = evaluate_binary_formula(formula, load(a + i), load(b + i), load(c + i))
            if sums == NULL:
                store(result + i, value)
            else:
                store_wide(sums + i, wide_add(load_wide(sums + i), widen(value)))
    for i from start <= i < cols.stop by LANES:
        count = cols.stop - i
        value = evaluate_binary_formula(
            formula, load_broadcast(a, job.a.strides[3], i, count),
            load_broadcast(b, job.b.strides[3], i, count), load_broadcast(c, job.c.strides[3], i, count),
        )
        if sums == NULL:
            store_partial(result + i, value, count)
        elif job.result.strides[3]:
            store_wide(sums + i, wide_add(load_wide(sums + i), widen(pad_lanes(value, count, zero()))))
        else:
            total = wide_add(total, widen(pad_lanes(value, count, zero())))
    if sums != NULL and not job.result.strides[3]:
        sums[0] += wide_reduce_sum(total)


cdef inline void compute_binary_rows(
    BinaryFormula formula, const BinaryJob* job, Range rows, Range cols, double* sums
) noexcept nogil:
    cdef Py_ssize_t row, outer, middle, offset
    for row in range(rows.start, rows.stop):
        for outer in range(job.extents[1]):
            for middle in range(job.extents[2]):
                offset = outer * job.result.strides[1] + middle * job.result.strides[2]
                if sums == NULL:
                    compute_binary_line(formula, job, row, outer, middle, cols, NULL)
                else:
                    compute_binary_line(formula, job, row, outer, middle, cols, sums + offset)


cdef void compute_binary_block(
    const BinaryJob* shared_job, Range rows, Range cols, double* sums
) noexcept nogil:
    cdef BinaryJob job = shared_job[0]      # a copy, which stores cannot alias
    if job.formula == FORMULA_ADD:
        compute_binary_rows(FORMULA_ADD, &job, rows, cols, NULL)
    elif job.formula == FORMULA_MULTIPLY:
        compute_binary_rows(FORMULA_MULTIPLY, &job, rows, cols, sums)
    elif job.formula == FORMULA_FIRST:
        compute_binary_rows(FORMULA_FIRST, &job, rows, cols, sums)
    else:
        compute_binary_rows(job.formula, &job, rows, cols, sums)


cdef inline void round_sums(const double* sums, real* result, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        result[i] = <real>sums[i]


cdef void binary_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const BinaryJob* job = <BinaryJob*>shared_job
    cdef Range rows = partition_range(job.extents[0], 1, job.task_count, index)
    cdef Range cols = Range(0, job.extents[3])
    cdef Py_ssize_t row
    if job.sums == NULL:
        if job.extents[0] == 1:
            rows, cols = Range(0, 1), partition_range(cols.stop, CACHE_LINE_ELEMENTS, job.task_count, index)
        compute_binary_block(job, rows, cols, NULL)
        return
    cdef double* sums = job.sums + index * job.sums_stride
    if not job.result.strides[0]:
        memset(sums, 0, job.sums_stride * sizeof(double))
        compute_binary_block(job, rows, cols, sums)
        return
    for row in range(rows.start, rows.stop):
        memset(sums, 0, job.sums_stride * sizeof(double))
        compute_binary_block(job, Range(row, row + 1), cols, sums)
        round_sums(sums, <real*>job.result.data + row * job.result_size, job.result_size)


cdef inline bint is_broadcast(const Step* step, const StepOperand* operand) noexcept nogil:
    return operand.size != step.output.size or operand.batched != step.output.batched


cdef inline Py_ssize_t get_sums_stride(const StepOperand* operand) noexcept nogil:
    """With room for the last vector to overhang."""
    return round_up(operand.size + LANES, CACHE_LINE // sizeof(double))


cdef size_t get_binary_workspace_size(const Step* step, Py_ssize_t batch_size) noexcept nogil:
    cdef size_t size = 0
    cdef int index
    for index in range(2):
        if step.inputs[index].gradient and is_broadcast(step, &step.inputs[index]):
            size = max(size, get_sums_stride(&step.inputs[index]) * sizeof(double))
    return size


cdef BroadcastOperand make_broadcast_operand(const Step* step, int index, const real* data) noexcept nogil:
    """`index` is an input's, or -1 for the output's shape."""
    cdef const StepOperand* operand = &step.output if index < 0 else &step.inputs[index]
    cdef BroadcastOperand result
    cdef int axis
    result.data = data
    result.strides[0] = operand.size if operand.batched else 0
    result.strides[3] = 1
    result.strides[2] = <Py_ssize_t>step.arguments[2]
    result.strides[1] = <Py_ssize_t>step.arguments[1] * result.strides[2]
    if index >= 0:
        for axis in range(3):
            result.strides[1 + axis] = <Py_ssize_t>step.arguments[3 + 3 * index + axis]
    return result


cdef void run_binary(
    ExecutionContext* context, const Step* step, BinaryJob* job, const StepOperand* result
) noexcept nogil:
    cdef Py_ssize_t size = count_elements(&step.output, context.batch_size), chunk, i
    cdef int threads = choose_thread_count(context.workspace, 4.0 * size / LANES)
    job.extents[0] = context.batch_size if step.output.batched else 1
    for i in range(3):
        job.extents[1 + i] = <Py_ssize_t>step.arguments[i]
    job.task_count, job.sums, job.result_size = threads, NULL, result.size
    if is_broadcast(step, result):
        job.sums, job.sums_stride = <double*>context.workspace.shared, get_sums_stride(result)
        job.task_count = max(1, min(
            size // BINARY_CHUNK_SIZE, job.extents[0], <Py_ssize_t>MAX_BINARY_CHUNKS,
            <Py_ssize_t>(SHARED_BYTES // sizeof(double)) // job.sums_stride,
        ))
    elif not (is_broadcast(step, &step.inputs[0]) or is_broadcast(step, &step.inputs[1])):
        job.extents[0], job.extents[3] = 1, size
    run_parallel(context.workspace, TaskSet(binary_task, job, job.task_count), threads)
    if job.sums != NULL and not result.batched:
        for chunk in range(1, job.task_count):
            for i in range(result.size):
                job.sums[i] += job.sums[chunk * job.sums_stride + i]
        round_sums(job.sums, <real*>job.result.data, result.size)


cdef bint run_binary_forward(
    ExecutionContext* context, const Step* step, BinaryFormula formula
) noexcept nogil:
    cdef BinaryJob job
    job.formula = formula
    job.a = job.c = make_broadcast_operand(step, 0, get_input_data(context, step, 0))
    job.b = make_broadcast_operand(step, 1, get_input_data(context, step, 1))
    job.result = make_broadcast_operand(step, -1, get_output_data(context, step))
    run_binary(context, step, &job, &step.output)
    return True


cdef bint run_binary_backward(
    ExecutionContext* context, const Step* step, BinaryFormula a_formula, BinaryFormula b_formula
) noexcept nogil:
    """Each formula is applied to the output's gradient and the other input."""
    cdef BinaryJob job
    cdef int index, other
    for index in range(2):
        if not step.inputs[index].gradient:
            continue
        job.formula = b_formula if index else a_formula
        job.a = job.b = job.c = make_broadcast_operand(step, -1, get_output_gradient(context, step))
        other = 1 if job.formula == FORMULA_DIVISOR_GRADIENT else 1 - index
        if step.inputs[other].data:
            job.b = make_broadcast_operand(step, other, get_input_data(context, step, other))
        if job.formula == FORMULA_DIVISOR_GRADIENT:
            job.c = make_broadcast_operand(step, 0, get_input_data(context, step, 0))
        job.result = make_broadcast_operand(step, index, get_input_gradient(context, step, index))
        run_binary(context, step, &job, &step.inputs[index])
    return True


cdef bint add_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_forward(context, step, FORMULA_ADD)


cdef bint add_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_backward(context, step, FORMULA_FIRST, FORMULA_FIRST)


cdef bint subtract_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_forward(context, step, FORMULA_SUBTRACT)


cdef bint subtract_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_backward(context, step, FORMULA_FIRST, FORMULA_NEGATED_FIRST)


cdef bint multiply_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_forward(context, step, FORMULA_MULTIPLY)


cdef bint multiply_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_backward(context, step, FORMULA_MULTIPLY, FORMULA_MULTIPLY)


cdef bint divide_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_forward(context, step, FORMULA_DIVIDE)


cdef bint divide_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_binary_backward(context, step, FORMULA_DIVIDE, FORMULA_DIVISOR_GRADIENT)


register_kernel("add", add_node_forward, add_node_backward, get_binary_workspace_size)
register_kernel("subtract", subtract_node_forward, subtract_node_backward, get_binary_workspace_size)
register_kernel("multiply", multiply_node_forward, multiply_node_backward, get_binary_workspace_size)
register_kernel("divide", divide_node_forward, divide_node_backward, get_binary_workspace_size)
