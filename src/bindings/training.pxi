# The training loop as Python calls it.

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from ops.nodes.step cimport (
    ExecutionContext, SparseGradient, Step, StepOperand, count_elements, get_input_gradient, get_operand_data,
)
from ops.optim.args cimport Parameter, make_parameter
from runtime.enums cimport ELEMENT_CSR, ELEMENT_FLOAT64, ELEMENT_INDEX, ElementType, FAILED, OK
from runtime.interface cimport CACHE_LINE, Workspace
from runtime.parallel cimport Range
from simd.vector cimport LANES, real
# requires: bindings/arrays.pxi bindings/hierarchical.pxi bindings/linear.pxi bindings/optimizer.pxi
# requires: bindings/program.pxi executor/gather.pxi executor/program.pxi executor/replica.pxi
# requires: executor/tracing.pxi executor/training.pxi gemm/csr.pxi ops/hierarchical/paths.pxi

lane_count = LANES


def shuffle(order, Py_ssize_t start, Py_ssize_t stop, uint64_t seed):
    cdef int64_t* indices = <int64_t*>get_array_address(order)
    cdef Py_ssize_t count = get_dimension(order, 0)
    with nogil:
        shuffle_indices(indices, count, Range(start, stop), seed)


def are_finite(arrays):
    cdef const real* values
    cdef Py_ssize_t size
    cdef bint is_finite = True
    cdef Workspace* workspace = acquire_workspace(0)
    try:
        for array in arrays:
            values, size = get_data_pointer(array), get_trailing_size(array, 0)
            with nogil:
                is_finite = is_finite and are_values_finite(workspace, values, size)
    finally:
        release_workspace(workspace)
    return is_finite


cdef bint call_custom_loss(ExecutionContext* context, const Step* step) noexcept with gil:
    """The function fills the gradient and returns the loss. An exception waits for the loop to end."""
    cdef TrainingRunner runner = <TrainingRunner>context.custom_loss
    try:
        context.loss = runner.custom_loss(
            copy_step_input(context, step, 0), copy_step_input(context, step, 1),
            copy_step_input(context, step, 2), runner.loss_gradient[:context.batch_size],
        )
    except BaseException as error:
        runner.loss_error = error
        return False
    if step.inputs[0].gradient:
        memcpy(
            get_input_gradient(context, step, 0), get_array_address(runner.loss_gradient),
            count_elements(step.inputs, context.batch_size) * sizeof(real),
        )
    return True


cdef object copy_step_input(const ExecutionContext* context, const Step* step, Py_ssize_t index):
    """A (rows, size) array, or None."""
    cdef const StepOperand* operand = &step.inputs[index]
    cdef cnp.npy_intp shape[2]
    if get_operand_data(context, operand) == NULL:
        return None
    shape[:] = [context.batch_size, operand.size]
    array = cnp.PyArray_SimpleNew(2, shape, get_numpy_type(operand.element_type))
    memcpy(get_array_address(array), get_operand_data(context, operand), cnp.PyArray_NBYTES(array))
    return array


cdef int parse_row_source(TrainingInput* input, object source, Py_ssize_t row_count) except -1:
    if input.element_type == ELEMENT_CSR:
        input.csr = parse_csr_matrix(source)
        return 0
    array, order = source
    input.source.data = NULL
    if array is None and input.element_type == ELEMENT_FLOAT64:
        return 0
    if not (
        has_element_type(array, input.element_type) and cnp.PyArray_NDIM(array)
        and get_trailing_size(array, 1) * cnp.PyArray_ITEMSIZE(array) == input.source.row_bytes
        and (order is None or has_element_type(order, ELEMENT_INDEX))
        and len(array if order is None else order) >= row_count
    ):
        raise ValueError("a row source does not have its input's dtype, row size or row count")
    input.source.data, input.source.row_count = <char*>get_array_address(array), row_count
    input.source.order = <int64_t*>get_array_address(order)
    return 0


cdef Parameter parse_trained_parameter(object description) except *:
    cdef Parameter parameter = make_parameter(
        get_data_pointer(description.value), get_data_pointer(description.gradient),
        get_data_pointer(description.first_moment), get_data_pointer(description.second_moment),
        description.row_count, description.column_count, description.decay_factor != 0,
    )
    parameter.learning_rate_factor = description.learning_rate_factor
    parameter.decay_factor = description.decay_factor
    parameter.average = get_data_pointer(description.average)
    return parameter


cdef TrainingOptions parse_training_options(object options) except *:
    cdef TrainingOptions parsed
    parsed.updates = options.optimizer is not None
    if parsed.updates:
        parsed.optimizer = parse_optimizer_args(options.optimizer)
        parsed.optimizer.average_decay = options.average_decay
    parsed.seed, parsed.mean_weight, parsed.clip_norm = options.seed, options.mean_weight, options.clip_norm
    parsed.factors = <ScheduleFactors*>get_array_address(options.factors)
    parsed.divides_penalty_by_weight = options.divides_penalty_by_weight
    parsed.corrects_epsilon, parsed.averages_by_rows = options.corrects_epsilon, options.averages_by_rows
    parsed.measures_penalty, parsed.allows_replicas = options.measures_penalty, options.allows_replicas
    return parsed


@cython.final
@cython.auto_pickle(False)
cdef class TrainingRunner:
    """Built from a fastnn._graph.training.TrainingDescription, whose arrays it keeps alive."""

    cdef TrainingLoop loop
    cdef ClassTree class_tree
    cdef Program program
    cdef size_t shared_bytes
    cdef int replica_count
    cdef object custom_loss
    cdef object loss_gradient
    cdef object loss_error
    cdef object description
    cdef list memory

    def __init__(self, Program program, description):
        cdef TrainingLoop* loop = &self.loop
        cdef Py_ssize_t index
        dense, sparse = description.dense_parameters, description.sparse_parameters
        self.program, self.description, self.memory = program, description, []
        loop.max_kernel_threads = description.max_threads
        loop.program, loop.stream_count = &program.program, program.stream_count
        loop.batch_size, loop.min_batch_size = description.batch_size, description.min_batch_size
        loop.input_count, loop.weight_input = len(description.inputs), description.weight_input
        loop.dense_count, loop.sparse_count = len(dense), len(sparse)
        loop.min_replicated_rows = description.min_replicated_rows
        loop.replicates_weighted_rows = description.replicates_weighted_rows
        loop.gradient_stride = description.gradient_stride
        loop.inputs = <TrainingInput*>self.allocate(loop.input_count * sizeof(TrainingInput))
        loop.parameters = <Parameter*>self.allocate((len(dense) + len(sparse)) * sizeof(Parameter))
        loop.sparse_gradients = <SparseGradient*>self.allocate(len(sparse) * sizeof(SparseGradient))
        for index, (element_type, must_be_finite, row_bytes) in enumerate(description.inputs):
            loop.inputs[index].element_type = <ElementType><int>element_type
            loop.inputs[index].must_be_finite = must_be_finite
            loop.inputs[index].source.row_bytes = row_bytes
        for index, parameter in enumerate(dense + sparse):
            loop.parameters[index] = parse_trained_parameter(parameter)
        for index, parameter in enumerate(sparse):
            loop.sparse_gradients[index] = SparseGradient(
                0, <int64_t*>get_array_address(parameter.row_indices), get_data_pointer(parameter.gradient)
            )
        if description.class_tree is not None:
            self.class_tree = parse_class_tree(description.class_tree)
        self.custom_loss, self.loss_gradient = description.custom_loss, description.loss_gradient
        cdef Py_ssize_t capacity = loop.batch_size + loop.min_batch_size - 1
        self.replica_count = count_replicas(capacity, loop.min_replicated_rows)
        self.shared_bytes = program.get_sizes(capacity).shared
        loop.partials_size = get_partials_size(loop.program)
        loop.partials = <double*>self.allocate(2 * self.replica_count * loop.partials_size * sizeof(double))
        for index in range(self.replica_count):
            self.create_replica(index, get_max_replica_rows(capacity) if index else capacity)

    cdef char* allocate(self, size_t size) except NULL:
        """Zeroed memory for the runner's lifetime, which shares no cache line, nor its neighbor."""
        cdef cnp.npy_intp padded_size = size + 4 * CACHE_LINE
        array = cnp.PyArray_ZEROS(1, &padded_size, cnp.NPY_UINT8, 0)
        self.memory.append(array)
        return align_to_cache_line(<char*>get_array_address(array) + CACHE_LINE)

    cdef int create_replica(self, Py_ssize_t replica_index, Py_ssize_t capacity) except -1:
        cdef TrainingLoop* loop = &self.loop
        cdef Replica* replica = <Replica*>self.allocate(sizeof(Replica))
        cdef ExecutionContext* context = &replica.context
        cdef Py_ssize_t index
        loop.replicas[replica_index] = replica
        replica.parameters = <Parameter*>self.allocate(loop.dense_count * sizeof(Parameter))
        replica.batches = <char**>self.allocate(loop.input_count * sizeof(char*))
        for index in range(loop.input_count):
            replica.batches[index] = self.allocate(
                max(capacity * <size_t>loop.inputs[index].source.row_bytes, sizeof(CsrMatrix))
            )
        context[0] = make_execution_context(
            loop.program, capacity, NULL, self.allocate(self.program.get_sizes(capacity).scratch)
        )
        context.in_training_loop = True
        if self.description.class_tree is not None:
            context.class_tree = &self.class_tree
        if self.custom_loss is not None:
            context.run_custom_loss, context.custom_loss = call_custom_loss, <void*>self
        # After the inputs: the parameters, the loss, the dense gradients and the sparse ones.
        cdef void** buffers = context.buffers + 1 + loop.input_count
        for array in self.description.parameters:
            buffers[0] = get_array_address(array)
            buffers += 1
        buffers[0] = &replica.rounded_loss
        for index in range(loop.dense_count):
            buffers[1 + index] = <real*>loop.parameters[index].grad + replica_index * loop.gradient_stride
        for index in range(loop.sparse_count):
            buffers[1 + loop.dense_count + index] = &loop.sparse_gradients[index]
        return 0

    def run(self, list sources, Py_ssize_t row_count, counters, options):
        trace_events, traced_threads = options.trace_events, options.traced_thread_count
        cdef TrainingLoop* loop = &self.loop
        cdef Py_ssize_t index
        for index in range(loop.input_count):
            parse_row_source(&loop.inputs[index], sources[index], row_count)
        loop.options = parse_training_options(options)
        loop.counters = <TrainingCounters*>get_array_address(counters)
        cdef Workspace* workspace = acquire_workspace(self.shared_bytes)
        cdef Workspace* kernel_workspace = workspace
        cdef Workspace serial_workspace = workspace[0]
        cdef int thread_count = workspace.threads if loop.options.allows_replicas else 1
        serial_workspace.threads, loop.workspaces[0], loop.replica_threads = 1, &serial_workspace, 1
        cdef Trace trace
        cdef const Replica* failed
        try:
            for index in range(1, min(thread_count, self.replica_count)):
                loop.workspaces[index] = acquire_workspace(self.shared_bytes)
                loop.workspaces[index].threads, loop.replica_threads = 1, index + 1
            if trace_events is not None:
                trace = make_trace(workspace, <TraceEvent*>get_array_address(trace_events), len(trace_events))
                trace.workspace.threads, kernel_workspace = traced_threads, &trace.workspace
            kernel_workspace.threads = <int>max(1.0, min(kernel_workspace.threads, loop.max_kernel_threads))
            with nogil:
                failed = train_batches(loop, kernel_workspace, row_count)
        finally:
            for index in range(1, loop.replica_threads):
                release_workspace(loop.workspaces[index])
            release_workspace(workspace)
        if failed != NULL and failed.status == FAILED:
            error, self.loss_error = self.loss_error, None
            if error is None:
                error = self.program.make_error(failed.next_instruction, failed.context.failure_detail)
            raise error
        return <int>(OK if failed == NULL else failed.status)


def get_replica_count(Py_ssize_t row_count, Py_ssize_t min_replicated_rows):
    return count_replicas(row_count, min_replicated_rows)
