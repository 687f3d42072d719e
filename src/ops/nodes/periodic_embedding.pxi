# The periodic embedding: per feature, a linear map of cos(2 pi frequency x + phase).
#
# Lanes run over rows, so the lane utilization does not depend on the feature count. One task computes
# all gradients of a feature's parameters, which makes them independent of the thread count.

from math.lanes cimport reduce_sum, zero
from ops.nodes.step cimport (
    ExecutionContext, Step, count_vectors, get_input_data, get_input_gradient, get_output_data,
    get_output_gradient,
)
from runtime.interface cimport TaskFunction, Workspace
from runtime.parallel cimport TaskSet, ceil_div, choose_thread_count, round_up, run_parallel
from simd.vector cimport (
    IS_FLOAT32, LANES, MANTISSA_BITS, as_bits, as_vec, get_first_lane, load, load_partial, multiply_add, real,
    splat, store, store_partial, vec, vec_bits, vec_min,
)
# requires: ops/nodes/table.pxi

cdef enum:
    PERIODIC_BLOCK_ROWS = 256
    PERIODIC_TILE_VECTORS = 4
    # Taylor terms on [-pi / 2, pi / 2], for a truncation error below one unit in the last place of 1.
    COSINE_TERMS = 7 * IS_FLOAT32 + 11 * (1 - IS_FLOAT32)
    SINE_TERMS = 6 * IS_FLOAT32 + 11 * (1 - IS_FLOAT32)
    PERIODIC_CYCLES = 10        # per vector and frequency, in the forward pass

cdef struct PeriodicEmbeddingArgs:
    Py_ssize_t rows
    Py_ssize_t feature_count
    Py_ssize_t frequency_count
    Py_ssize_t units
    const real* x               # (rows, feature_count)
    const real* frequency       # (feature_count, frequency_count), as is `phase`
    const real* phase
    const real* weight          # (feature_count, frequency_count, units)
    real* y                     # (rows, feature_count, units), as is `dy`
    const real* dy
    real* dx                    # each gradient may be NULL
    real* dfrequency
    real* dphase
    real* dweight


cdef inline vec reduce_half_turns(vec u, vec_bits* sign) noexcept nogil:
    """Return r in [-0.5, 0.5], with cos(pi u) = +-cos(pi r), and likewise the sine."""
    cdef vec shifter = splat(1.5 * (<uint64_t>1 << MANTISSA_BITS))
    cdef vec shifted = u + shifter
    sign[0] = as_bits(shifted) << <int>(8 * sizeof(real) - 1)
    return u - (shifted - shifter)


cdef inline vec evaluate_taylor_series(vec square, int term_count, int first_power) noexcept nogil:
    """cos(pi r) for `first_power` 0, and sin(pi r) / r for 1. `square` is r * r."""
    cdef double coefficients[11]
    cdef int k
    coefficients[0] = M_PI if first_power else 1.0
    for k in range(1, term_count):
        coefficients[k] = coefficients[k - 1] * -M_PI * M_PI / (2 * k + first_power - 1)
        coefficients[k] /= 2 * k + first_power
    # The clamp bounds the result where u is too large to be reduced. NaN passes through it.
    square = vec_min(splat(0.25), square)
    cdef vec series = splat(coefficients[term_count - 1])
    for k in range(term_count - 2, -1, -1):
        series = multiply_add(series, square, splat(coefficients[k]))
    return series


cdef inline vec evaluate_cosine(vec x, vec frequency, vec phase) noexcept nogil:
    """cos(pi (frequency x + phase))."""
    cdef vec_bits sign
    cdef vec r = reduce_half_turns(multiply_add(x, frequency, phase), &sign)
    return as_vec(as_bits(evaluate_taylor_series(r * r, COSINE_TERMS, 0)) ^ sign)


cdef inline void gather_column(
    const real* source, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t padded_count, real* target
) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        target[row] = source[row * stride]
    for row in range(count, padded_count):
        target[row] = 0


cdef inline void embed_tile(
    const PeriodicEmbeddingArgs* args, Py_ssize_t feature, const real* x, int vector_count, real* cosines,
    real* y,
) noexcept nogil:
    """Embed `vector_count` vectors of one feature. `y` has a row of PERIODIC_BLOCK_ROWS per unit."""
    cdef Py_ssize_t k, unit, count = args.frequency_count, units = args.units
    cdef const real* weight = args.weight + feature * count * units
    cdef vec sums[PERIODIC_TILE_VECTORS]
    cdef vec frequency, phase, r
    cdef int i
    for k in range(count):
        frequency = splat(2 * args.frequency[feature * count + k])
        phase = splat(args.phase[feature * count + k]) * splat(1 / M_PI)
        for i in range(vector_count):
            r = evaluate_cosine(load(x + i * LANES), frequency, phase)
            store(cosines + (k * vector_count + i) * LANES, r)
    for unit in range(units):
        for i in range(vector_count):
            sums[i] = zero()
        for k in range(count):
            for i in range(vector_count):
                r = load(cosines + (k * vector_count + i) * LANES)
                sums[i] = multiply_add(splat(weight[k * units + unit]), r, sums[i])
        for i in range(vector_count):
            store(y + unit * PERIODIC_BLOCK_ROWS + i * LANES, sums[i])


cdef void embed_row(const PeriodicEmbeddingArgs* args, Py_ssize_t row, real* cosines) noexcept nogil:
    """`embed_tile`'s arithmetic on one row, with the lanes over frequencies and then over units."""
    cdef Py_ssize_t feature, k, unit, index, count = args.frequency_count, units = args.units
    cdef const real* x = args.x + row * args.feature_count
    cdef real* y = args.y + row * args.feature_count * units
    cdef const real* weight
    cdef Py_ssize_t remaining
    cdef vec frequency, value, total
    for feature in range(args.feature_count):
        index = feature * count
        for k from 0 <= k < count by LANES:
            frequency = load_partial(args.frequency + index + k, count - k)
            store(cosines + k, evaluate_cosine(
                splat(x[feature]), frequency + frequency,
                load_partial(args.phase + index + k, count - k) * splat(1 / M_PI),
            ))
        for unit from 0 <= unit < units by LANES:
            # Masked accesses are slow, so only the arrays' ends use them. Surplus lanes are overwritten.
            total, weight = zero(), args.weight + index * units + unit
            remaining = (args.feature_count - feature) * units - unit
            if remaining >= LANES:
                for k in range(count):
                    total = multiply_add(load(weight + k * units), splat(cosines[k]), total)
            else:
                for k in range(count):
                    value = load_partial(weight + k * units, remaining)
                    total = multiply_add(value, splat(cosines[k]), total)
            store_partial(y + feature * units + unit, total, remaining)


cdef void periodic_forward_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    """One block of rows."""
    cdef PeriodicEmbeddingArgs args = (<PeriodicEmbeddingArgs*>job)[0]  # a copy, which stores cannot alias
    cdef Py_ssize_t feature, row, unit, first = index * PERIODIC_BLOCK_ROWS
    cdef Py_ssize_t count = min(<Py_ssize_t>PERIODIC_BLOCK_ROWS, args.rows - first)
    cdef Py_ssize_t tiled = count - count % (PERIODIC_TILE_VECTORS * LANES)
    cdef Py_ssize_t width = args.feature_count * args.units
    cdef real* x = <real*>scratch
    cdef real* y = x + PERIODIC_BLOCK_ROWS
    cdef real* cosines = y + args.units * PERIODIC_BLOCK_ROWS
    cdef real* target
    if 4 * count <= LANES:
        for row in range(first, first + count):
            embed_row(&args, row, cosines)
        return
    for feature in range(args.feature_count):
        gather_column(
            args.x + first * args.feature_count + feature, args.feature_count, count,
            round_up(count, LANES), x,
        )
        for row from 0 <= row < tiled by PERIODIC_TILE_VECTORS * LANES:
            embed_tile(&args, feature, x + row, PERIODIC_TILE_VECTORS, cosines, y + row)
        for row from tiled <= row < count by LANES:
            embed_tile(&args, feature, x + row, 1, cosines, y + row)
        for unit in range(args.units):
            target = args.y + first * width + feature * args.units + unit
            for row in range(count):
                target[row * width] = y[unit * PERIODIC_BLOCK_ROWS + row]


cdef void accumulate_frequency_gradients(
    const PeriodicEmbeddingArgs* args, Py_ssize_t index, Py_ssize_t count, const real* x, const real* dy,
    real* dx, real* buffers, double* sums,
) noexcept nogil:
    """Add a block's terms to `sums`: of parameter `index`'s frequency, phase and weights."""
    cdef real* cosines = buffers
    cdef real* sines = cosines + PERIODIC_BLOCK_ROWS
    cdef real* dcosines = sines + PERIODIC_BLOCK_ROWS
    cdef vec frequency = splat(2 * args.frequency[index])
    cdef vec phase = splat(args.phase[index]) * splat(1 / M_PI)
    cdef vec r, square, weight, gradient, weight_sum, phase_sum = zero(), frequency_sum = zero()
    cdef vec_bits sign
    cdef Py_ssize_t row, unit
    for row from 0 <= row < count by LANES:
        r = reduce_half_turns(multiply_add(load(x + row), frequency, phase), &sign)
        square = r * r
        store(cosines + row, as_vec(as_bits(evaluate_taylor_series(square, COSINE_TERMS, 0)) ^ sign))
        store(sines + row, as_vec(as_bits(r * evaluate_taylor_series(square, SINE_TERMS, 1)) ^ sign))
        store(dcosines + row, zero())
    for unit in range(args.units):
        weight, weight_sum = splat(args.weight[index * args.units + unit]), zero()
        for row from 0 <= row < count by LANES:
            gradient = load(dy + unit * PERIODIC_BLOCK_ROWS + row)
            weight_sum = weight_sum + gradient * load(cosines + row)
            store(dcosines + row, multiply_add(gradient, weight, load(dcosines + row)))
        sums[2 + unit] += get_first_lane(reduce_sum(weight_sum))
    for row from 0 <= row < count by LANES:
        gradient = load(dcosines + row) * load(sines + row)
        phase_sum = phase_sum + gradient
        frequency_sum = frequency_sum + gradient * load(x + row)
        if dx != NULL:
            store(dx + row, multiply_add(gradient, frequency, load(dx + row)))
    sums[0] -= 2 * M_PI * get_first_lane(reduce_sum(frequency_sum))
    sums[1] -= get_first_lane(reduce_sum(phase_sum))


cdef void periodic_backward_task(void* job, Py_ssize_t feature, char* scratch) noexcept nogil:
    """One feature."""
    cdef PeriodicEmbeddingArgs args = (<PeriodicEmbeddingArgs*>job)[0]
    cdef Py_ssize_t first, count, padded, row, k, unit, index, units = args.units
    cdef Py_ssize_t stride = args.feature_count
    cdef real* x = <real*>scratch
    cdef real* dx = x + PERIODIC_BLOCK_ROWS
    cdef real* buffers = dx + PERIODIC_BLOCK_ROWS
    cdef real* dy = buffers + 3 * PERIODIC_BLOCK_ROWS
    cdef double* sums = <double*>(dy + units * PERIODIC_BLOCK_ROWS)
    memset(sums, 0, args.frequency_count * (2 + units) * sizeof(double))
    for first from 0 <= first < args.rows by PERIODIC_BLOCK_ROWS:
        count = min(<Py_ssize_t>PERIODIC_BLOCK_ROWS, args.rows - first)
        padded, index = round_up(count, LANES), first * stride + feature
        gather_column(args.x + index, stride, count, padded, x)
        for unit in range(units):
            gather_column(
                args.dy + index * units + unit, stride * units, count, padded, dy + unit * PERIODIC_BLOCK_ROWS
            )
        memset(dx, 0, padded * sizeof(real))
        for k in range(args.frequency_count):
            accumulate_frequency_gradients(
                &args, feature * args.frequency_count + k, count, x, dy, NULL if args.dx == NULL else dx,
                buffers, sums + k * (2 + units),
            )
        if args.dx != NULL:
            for row in range(count):
                args.dx[index + row * stride] = -M_PI * dx[row]
    for k in range(args.frequency_count):
        index = feature * args.frequency_count + k
        if args.dfrequency != NULL:
            args.dfrequency[index] = sums[k * (2 + units)]
        if args.dphase != NULL:
            args.dphase[index] = sums[k * (2 + units) + 1]
        if args.dweight != NULL:
            for unit in range(units):
                args.dweight[index * units + unit] = sums[k * (2 + units) + 2 + unit]


cdef PeriodicEmbeddingArgs make_periodic_embedding_args(
    const ExecutionContext* context, const Step* step
) noexcept nogil:
    return PeriodicEmbeddingArgs(
        count_vectors(&step.output, context.batch_size), step.inputs[0].width, step.inputs[1].width,
        step.inputs[3].width, get_input_data(context, step, 0), get_input_data(context, step, 1),
        get_input_data(context, step, 2), get_input_data(context, step, 3), get_output_data(context, step),
        get_output_gradient(context, step), get_input_gradient(context, step, 0),
        get_input_gradient(context, step, 1), get_input_gradient(context, step, 2),
        get_input_gradient(context, step, 3),
    )


cdef void run_periodic_tasks(
    Workspace* workspace, PeriodicEmbeddingArgs* args, TaskFunction task, Py_ssize_t task_count
) noexcept nogil:
    cdef double cycles = <double>PERIODIC_CYCLES * args.rows * args.feature_count * args.frequency_count
    cdef int threads = min(choose_thread_count(workspace, cycles / LANES), max(task_count, 1))
    run_parallel(workspace, TaskSet(task, args, task_count), threads)


cdef bint periodic_embedding_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef PeriodicEmbeddingArgs args = make_periodic_embedding_args(context, step)
    run_periodic_tasks(
        context.workspace, &args, periodic_forward_task, ceil_div(args.rows, PERIODIC_BLOCK_ROWS)
    )
    return True


cdef bint periodic_embedding_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef PeriodicEmbeddingArgs args = make_periodic_embedding_args(context, step)
    run_periodic_tasks(context.workspace, &args, periodic_backward_task, args.feature_count)
    return True


register_kernel("periodic_embedding", periodic_embedding_node_forward, periodic_embedding_node_backward, NULL)
