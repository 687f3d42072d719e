# The steps of an epoch: gather, the program (forward, loss and backward), clipping and the update.
#
# Updating each tile of a weight gradient while it is in cache was rejected. It saves only the
# gradient's round trip, and breaks the update's long runs: steps took from 2% less to 9% more time.

from libc.math cimport INFINITY, fabs, pow, sqrt

from ops.nodes.step cimport ExecutionContext, SparseGradient
from ops.optim.args cimport OptimizerArgs, Parameter, make_parameter
from ops.replica_group cimport ReplicaGroup, sum_replica_partials
from runtime.enums cimport DIVERGED, ELEMENT_CSR, ELEMENT_FLOAT, FAILED, INVALID_INPUT, OK, StepStatus
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, ceil_div, get_range_size
from simd.vector cimport real
# requires: executor/gather.pxi executor/program.pxi executor/replica.pxi executor/tracing.pxi gemm/csr.pxi
# requires: ops/optim/driver.pxi ops/optim/sparse.pxi


cdef bint gather_batch(const TrainingLoop* loop, Replica* replica, Range rows) noexcept nogil:
    """Returns whether the inputs that must be finite are."""
    cdef Workspace* workspace = replica.context.workspace
    cdef const TrainingInput* input
    cdef CsrMatrix* csr
    cdef char* batch
    cdef Py_ssize_t index
    cdef bint is_finite
    for index in range(loop.input_count):
        input, batch, is_finite = &loop.inputs[index], replica.batches[index], True
        replica.context.buffers[1 + index] = batch
        if input.element_type == ELEMENT_CSR:
            csr = <CsrMatrix*>batch
            csr[0] = input.csr
            csr.indptr += rows.start
            is_finite = is_csr_finite(workspace, csr, get_range_size(rows))
        elif input.source.data == NULL:
            replica.context.buffers[1 + index] = NULL
        elif input.element_type == ELEMENT_FLOAT:
            is_finite = gather_float_rows(workspace, &input.source, rows, <real*>batch)
        else:
            gather_raw_rows(&input.source, rows, batch)
        if input.must_be_finite and not is_finite:
            return False
    return True


cdef inline bint has_row_weights(const TrainingLoop* loop) noexcept nogil:
    return loop.weight_input >= 0 and loop.inputs[loop.weight_input].source.data != NULL


cdef double sum_batch_weights(const TrainingLoop* loop, Range rows) noexcept nogil:
    if not has_row_weights(loop):
        return get_range_size(rows)
    cdef double total = 0
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        total += (<const double*>get_source_row(&loop.inputs[loop.weight_input].source, row))[0]
    return total


cdef inline ScheduleFactors get_schedule_factors(const TrainingLoop* loop, Range rows) noexcept nogil:
    if loop.options.factors == NULL:
        return ScheduleFactors(1, 1, 1)
    return loop.options.factors[rows.start // loop.batch_size]


cdef double sum_gradient_squares(const TrainingLoop* loop, const Replica* replica) noexcept nogil:
    cdef Workspace* workspace = replica.context.workspace
    cdef const Parameter* sparse = loop.parameters + loop.dense_count
    cdef const SparseGradient* gradient
    cdef Parameter rows
    cdef Py_ssize_t index
    cdef double total = compute_squared_gradient_norm(workspace, replica.parameters, replica.parameter_count)
    for index in range(loop.sparse_count):
        gradient = &loop.sparse_gradients[index]
        rows = make_parameter(NULL, gradient.rows, NULL, NULL, gradient.row_count, sparse[index].cols, False)
        total += compute_squared_gradient_norm(workspace, &rows, 1)
    return total


cdef OptimizerArgs make_step_optimizer(const TrainingLoop* loop, const Replica* replica) noexcept nogil:
    cdef const TrainingOptions* options = &loop.options
    cdef OptimizerArgs optimizer = options.optimizer
    cdef ScheduleFactors factors = get_schedule_factors(loop, replica.rows)
    cdef double norm
    # The loss node divides by the batch's own weight, which would bias the step toward light rows.
    if options.mean_weight:
        optimizer.gradient_scale = replica.batch_weight / (get_range_size(replica.rows) * options.mean_weight)
    cdef double penalty_factor = factors.decay
    if options.divides_penalty_by_weight:
        penalty_factor *= optimizer.gradient_scale / replica.batch_weight
    optimizer.learning_rate *= factors.learning_rate
    optimizer.l1 *= penalty_factor
    optimizer.l2 *= penalty_factor
    optimizer.weight_decay *= factors.decay
    # The average's horizon grows with the steps, so that it forgets the initial weights.
    optimizer.average_decay = min(optimizer.average_decay, replica.step_count / (replica.step_count + 9))
    if options.corrects_epsilon:
        optimizer.eps /= sqrt(1 - pow(optimizer.beta2, replica.step_count + 1))
    if options.clip_norm < INFINITY:
        norm = optimizer.gradient_scale * sqrt(sum_replica_partials(&replica.context.replicas, 0))
        if norm > options.clip_norm:
            optimizer.gradient_scale *= options.clip_norm / norm
    return optimizer


cdef double apply_update(const TrainingLoop* loop, Replica* replica) noexcept nogil:
    """Returns the penalty of the replica's parameters, if it is measured."""
    cdef Workspace* workspace = replica.context.workspace
    cdef OptimizerArgs optimizer = make_step_optimizer(loop, replica)
    cdef const SparseGradient* gradient
    cdef Py_ssize_t index
    replica.step_count += 1
    for index in range(loop.sparse_count):
        gradient = &loop.sparse_gradients[index]
        update_rows(
            workspace, &optimizer, <int64_t>replica.step_count, &loop.parameters[loop.dense_count + index],
            gradient.row_count, gradient.row_indices, gradient.rows,
        )
    return update_parameters(
        workspace, &optimizer, <int64_t>replica.step_count, replica.parameters, replica.parameter_count,
        loop.options.measures_penalty,
    )


cdef void count_step(const TrainingLoop* loop, const Replica* replica) noexcept nogil:
    cdef TrainingCounters* counters = loop.counters
    cdef double weight = replica.batch_weight
    counters.steps = replica.step_count
    counters.rows += get_range_size(replica.rows)
    if weight == 0:
        return
    if loop.options.averages_by_rows:
        weight = get_range_size(replica.rows)
    counters.weight += weight
    counters.loss += weight * replica.loss
    if loop.options.updates and loop.options.measures_penalty:
        counters.penalty += weight * sum_replica_partials(&replica.context.replicas, 0)


cdef inline Range get_next_batch(const TrainingLoop* loop, Range previous) noexcept nogil:
    """A last batch of fewer than `min_batch_size` rows joins the one before."""
    cdef Range rows = Range(previous.stop, previous.stop + loop.batch_size)
    if rows.stop + loop.min_batch_size > loop.rows.stop:
        rows.stop = loop.rows.stop
    return rows


cdef bint begin_step(const TrainingLoop* loop, Replica* replica) noexcept nogil:
    """Returns whether the inputs are valid."""
    cdef ExecutionContext* context = &replica.context
    replica.rows, replica.next_instruction = get_next_batch(loop, replica.rows), 0
    cdef Range rows = get_replica_rows(replica.rows, &context.replicas)
    context.batch_size, context.replicas.row_count = get_range_size(rows), get_range_size(replica.rows)
    context.replicas.first_row = rows.start - replica.rows.start
    context.dropout_factor = get_schedule_factors(loop, replica.rows).dropout
    context.seed = loop.options.seed + <uint64_t>replica.step_count * loop.stream_count
    trace_phase(context.workspace, GATHER_PHASE)
    replica.batch_weight = sum_batch_weights(loop, replica.rows)
    return gather_batch(loop, replica, rows)


cdef bint advance_program(const TrainingLoop* loop, Replica* replica) noexcept nogil:
    """Runs instructions until the next barrier. Returns False if one fails."""
    cdef ExecutionContext* context = &replica.context
    cdef const Instruction* instruction
    while replica.next_instruction < loop.program.instruction_count:
        instruction = &loop.program.instructions[replica.next_instruction]
        trace_phase(context.workspace, replica.next_instruction)
        if instruction.publish != NULL and context.replicas.count > 1 and not replica.has_published:
            replica.has_published = instruction.publish(
                context, &instruction.step, begin_partials(loop, replica)
            )
            if replica.has_published:
                return True
        replica.has_published = False
        if not instruction.function(context, &instruction.step):
            return False
        replica.next_instruction += 1
    publish_value(loop, replica, context.loss)
    replica.phase = SUM_GRADIENTS
    return True


cdef inline bint stop_replica(Replica* replica, StepStatus status) noexcept nogil:
    replica.status = status
    return False


cdef bint advance_replica(void* shared_loop, int index, int thread) noexcept nogil:
    """Runs a replica until its next barrier. Returns False after the last batch, or a failure."""
    cdef TrainingLoop* loop = <TrainingLoop*>shared_loop
    cdef Replica* replica = loop.replicas[index]
    if loop.has_parallel_replicas:
        replica.context.workspace = loop.workspaces[thread]
    replica.barrier_count += 1
    if replica.phase == END_STEP:
        if index == 0:
            count_step(loop, replica)
        replica.phase = BEGIN_STEP
    if replica.phase == BEGIN_STEP:
        if replica.rows.stop == loop.rows.stop:
            return False
        if not begin_step(loop, replica):
            return stop_replica(replica, INVALID_INPUT)
        replica.phase = RUN_PROGRAM if replica.batch_weight else END_STEP
        if replica.phase == END_STEP:
            return True
    if replica.phase == RUN_PROGRAM:
        return advance_program(loop, replica) or stop_replica(replica, FAILED)
    if replica.phase == SUM_GRADIENTS:
        replica.loss = sum_replica_partials(&replica.context.replicas, 0)
        if not fabs(replica.loss) < INFINITY:
            return stop_replica(replica, DIVERGED)
        trace_phase(replica.context.workspace, UPDATE_PHASE)
        sum_replica_gradients(loop, replica)
        if loop.options.updates and loop.options.clip_norm < INFINITY:
            publish_value(loop, replica, sum_gradient_squares(loop, replica))
            replica.phase = APPLY_UPDATE
            return True
    if loop.options.updates:
        publish_value(loop, replica, apply_update(loop, replica))
    replica.phase = END_STEP
    return True


cdef Py_ssize_t count_batch_replicas(const TrainingLoop* loop, Py_ssize_t row_count) noexcept nogil:
    if loop.options.allows_replicas and (loop.replicates_weighted_rows or not has_row_weights(loop)):
        return count_replicas(row_count, loop.min_replicated_rows)
    return 1


cdef const Replica* train_rows(
    TrainingLoop* loop, Workspace* workspace, Range rows, Py_ssize_t replica_count
) noexcept nogil:
    """Returns the first replica that failed, or NULL."""
    cdef Replica* replica
    cdef Py_ssize_t index
    loop.rows, loop.replica_count = rows, replica_count
    for index in range(replica_count):
        replica = loop.replicas[index]
        replica.context.workspace = workspace
        replica.context.replicas = ReplicaGroup(replica_count, index, 0, 0, NULL, 2 * loop.partials_size)
        replica.phase, replica.status, replica.has_published = BEGIN_STEP, OK, False
        replica.rows, replica.step_count, replica.barrier_count = Range(0, rows.start), loop.counters.steps, 0
        assign_parameters(loop, replica)
    cdef int threads = ceil_div(replica_count, ceil_div(replica_count, loop.replica_threads))
    cdef double kernel_threads = min(workspace.threads, loop.max_kernel_threads / replica_count)
    if kernel_threads >= KERNEL_THREAD_FACTOR * replica_count:
        threads = 1
    loop.has_parallel_replicas = threads > 1
    workspace.run_rounds(workspace, advance_replica, loop, replica_count, threads)
    for index in range(replica_count):
        if loop.replicas[index].status != OK:
            return loop.replicas[index]
    return NULL


cdef const Replica* train_batches(
    TrainingLoop* loop, Workspace* workspace, Py_ssize_t row_count
) noexcept nogil:
    """Returns the replica that failed, or NULL."""
    cdef Py_ssize_t last_start = max(row_count - loop.min_batch_size, 0) // loop.batch_size * loop.batch_size
    cdef Py_ssize_t count = count_batch_replicas(loop, loop.batch_size)
    cdef Py_ssize_t last_count = count_batch_replicas(loop, row_count - last_start)
    cdef Range rows = Range(0, 0)
    cdef const Replica* failed = NULL
    if last_start and count != last_count:
        rows.stop = last_start
        failed = train_rows(loop, workspace, rows, count)
    if failed == NULL:
        failed = train_rows(loop, workspace, Range(rows.stop, row_count), last_count)
    return failed
