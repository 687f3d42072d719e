# The state of a training loop, and of the replicas that its batches are divided among.
#
# The kernels of a small network are too short to run in parallel. So each replica takes a range of the
# batch's rows through the whole program on one thread, in its own buffers. The replicas synchronize only
# where a kernel needs sums over all rows, and around the update, of which each computes a part.
# Their number depends on the network and the row count alone, so no result depends on the thread count.

from math.reduction cimport choose_task_count
from ops.nodes.step cimport ExecutionContext, SparseGradient
from ops.optim.args cimport OptimizerArgs, Parameter
from ops.replica_group cimport ReplicaGroup, get_replica_partials
from runtime.enums cimport ElementType, StepStatus
from runtime.interface cimport CACHE_LINE, MAX_ROUND_TASKS, Workspace
from runtime.parallel cimport Range, get_range_size, partition_range, partition_subrange, round_up
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load_partial, prefetch_for_write, real, store_partial, vec,
)
# requires: executor/gather.pxi executor/program.pxi gemm/csr.pxi

cdef enum:
    # Rows per replica, if there are more than two. On few cores, each costs as much as 6 more rows.
    MIN_EXTRA_REPLICA_ROWS = 96
    # Parallel kernels need about this many times the threads of parallel replicas to be faster.
    KERNEL_THREAD_FACTOR = 3

# Written after each step, so that they match the weights whenever Python is interrupted.
cdef struct TrainingCounters:
    double steps
    double rows
    double weight               # the sums below are weighted by this
    double loss
    double penalty

cdef struct TrainingInput:
    ElementType element_type
    bint must_be_finite
    RowSource source            # without data if the input is absent
    CsrMatrix csr               # in place of `source`; its rows are consecutive

cdef struct ScheduleFactors:
    double learning_rate
    double decay
    double dropout

# fastnn._graph.training.StepOptions documents these.
cdef struct TrainingOptions:
    bint updates
    OptimizerArgs optimizer
    uint64_t seed
    double mean_weight
    double clip_norm
    const ScheduleFactors* factors      # one per batch, or NULL
    bint divides_penalty_by_weight
    bint corrects_epsilon
    bint averages_by_rows
    bint measures_penalty
    bint allows_replicas

cdef enum StepPhase:
    BEGIN_STEP
    RUN_PROGRAM
    SUM_GRADIENTS
    APPLY_UPDATE
    END_STEP

cdef struct Replica:
    ExecutionContext context
    char** batches              # per input: the gathered rows, or a CsrMatrix
    Parameter* parameters       # its part of the dense ones
    Py_ssize_t parameter_count
    StepPhase phase
    Range rows                  # the whole batch
    double step_count
    double batch_weight
    double loss                 # of the whole batch
    Py_ssize_t next_instruction
    bint has_published          # for that instruction
    Py_ssize_t barrier_count
    StepStatus status
    real rounded_loss           # the program's output

cdef struct TrainingLoop:
    const StepProgram* program
    TrainingInput* inputs       # these are the program's first external buffers
    Py_ssize_t input_count
    Py_ssize_t weight_input     # or -1
    Parameter* parameters       # the dense ones, then the sparse ones
    Py_ssize_t dense_count
    Py_ssize_t sparse_count
    SparseGradient* sparse_gradients
    Py_ssize_t batch_size
    Py_ssize_t min_batch_size
    uint64_t stream_count
    TrainingOptions options
    TrainingCounters* counters
    Range rows                  # the batches that the replicas are running
    Replica* replicas[MAX_ROUND_TASKS]
    Py_ssize_t replica_count    # of those, in use for these batches
    Py_ssize_t min_replicated_rows      # a smaller batch has one replica
    bint replicates_weighted_rows
    Py_ssize_t gradient_stride  # from a dense gradient to the next replica's
    # Two buffers per replica, so that it can publish while the others still read its last partials.
    double* partials
    Py_ssize_t partials_size
    Workspace* workspaces[MAX_ROUND_TASKS]      # of one thread each, for two or more replicas
    int replica_threads
    double max_kernel_threads   # that an undivided step has work for
    bint has_parallel_replicas  # or else they take turns, and their kernels run in parallel


cdef Py_ssize_t count_replicas(Py_ssize_t row_count, Py_ssize_t min_replicated_rows) noexcept nogil:
    if row_count < min_replicated_rows:
        return 1
    return max(2, choose_task_count(row_count // MIN_EXTRA_REPLICA_ROWS, MAX_ROUND_TASKS))


cdef inline Range get_replica_rows(Range rows, const ReplicaGroup* group) noexcept nogil:
    return partition_subrange(rows, 2, group.count, group.index)


cdef inline Py_ssize_t get_max_replica_rows(Py_ssize_t max_batch_size) noexcept nogil:
    """An upper bound on `get_replica_rows`, for two or more replicas."""
    cdef Py_ssize_t row_count = max(max_batch_size // MAX_ROUND_TASKS, 2 * MIN_EXTRA_REPLICA_ROWS)
    return min(row_count, max_batch_size // 2) + 2


cdef Py_ssize_t get_partials_size(const StepProgram* program) noexcept nogil:
    cdef Py_ssize_t index, size = 1
    for index in range(program.instruction_count):
        if program.instructions[index].publish != NULL:
            size = max(size, 2 * program.instructions[index].step.output.size + 1)
    return round_up(size, 2 * CACHE_LINE // sizeof(double))


cdef inline double* begin_partials(const TrainingLoop* loop, Replica* replica) noexcept nogil:
    """Returns the buffer for what the replica publishes at the next barrier."""
    cdef ReplicaGroup* group = &replica.context.replicas
    group.partials = loop.partials + (replica.barrier_count & 1) * loop.partials_size
    return get_replica_partials(group, group.index)


cdef inline void publish_value(const TrainingLoop* loop, Replica* replica, double value) noexcept nogil:
    begin_partials(loop, replica)[0] = value


cdef inline Parameter slice_parameter(Parameter parameter, Range span) noexcept nogil:
    if get_range_size(span) == parameter.rows * parameter.cols:
        return parameter
    parameter.rows, parameter.cols = 1, get_range_size(span)
    parameter.value += span.start
    parameter.grad += span.start
    if parameter.first_moment != NULL:
        parameter.first_moment += span.start
    if parameter.second_moment != NULL:
        parameter.second_moment += span.start
    if parameter.average != NULL:
        parameter.average += span.start
    return parameter


cdef void assign_parameters(const TrainingLoop* loop, Replica* replica) noexcept nogil:
    """Gives the replica an equal part of the concatenated dense parameters."""
    cdef const ReplicaGroup* group = &replica.context.replicas
    cdef Range part = partition_range(loop.gradient_stride, CACHE_LINE_ELEMENTS, group.count, group.index)
    if loop.options.updates and loop.options.optimizer.max_norm < INFINITY:     # needs whole columns
        part = Range(0, 0 if group.index else loop.gradient_stride)
    cdef Py_ssize_t index, offset
    cdef Parameter parameter
    cdef Range span
    replica.parameter_count = 0
    for index in range(loop.dense_count):
        parameter = loop.parameters[index]
        offset = parameter.grad - loop.parameters[0].grad
        span = Range(max(part.start - offset, 0), min(part.stop - offset, parameter.rows * parameter.cols))
        if span.start < span.stop:
            replica.parameters[replica.parameter_count] = slice_parameter(parameter, span)
            replica.parameter_count += 1


cdef void sum_replica_gradients(const TrainingLoop* loop, const Replica* replica) noexcept nogil:
    """Adds the other replicas' gradients to replica 0's, in this replica's part."""
    cdef Py_ssize_t index, source_index, i, size
    cdef const real* weights
    cdef const real* source
    cdef real* total
    cdef vec value
    for index in range(replica.parameter_count):
        weights, total = replica.parameters[index].value, <real*>replica.parameters[index].grad
        size = replica.parameters[index].rows * replica.parameters[index].cols
        for source_index in range(1, loop.replica_count):
            source = total + source_index * loop.gradient_stride
            for i from 0 <= i < size by LANES:
                prefetch_for_write(weights + i)     # for the update: every core has read them
                value = load_partial(total + i, size - i) + load_partial(source + i, size - i)
                store_partial(total + i, value, size - i)
