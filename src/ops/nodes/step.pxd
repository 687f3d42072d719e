# What the executor passes to an operator's kernel: the step, and the state of the call.

from libc.stdint cimport int64_t, uint64_t

from ops.replica_group cimport ReplicaGroup
from runtime.enums cimport Activation, ELEMENT_FLOAT, ElementType
from runtime.interface cimport Workspace
from simd.vector cimport real

cdef enum:
    MAX_ARGUMENT_COUNT = 12

# Buffers are indices into `ExecutionContext.buffers`, whose entry 0 is NULL. An absent input, data
# that backward does not read, and a gradient that is not needed all have index 0.
cdef struct StepOperand:
    Py_ssize_t data
    Py_ssize_t gradient         # written for an input, read for the output
    Py_ssize_t size             # in elements, per batch row if `batched`
    Py_ssize_t width            # the length of the last axis
    ElementType element_type
    bint batched
    bint has_sparse_gradient    # the gradient buffer holds a SparseGradient

cdef struct SparseGradient:
    Py_ssize_t row_count
    int64_t* row_indices        # distinct
    real* rows

cdef struct Step:
    const StepOperand* inputs
    Py_ssize_t input_count
    StepOperand output
    Py_ssize_t state            # the buffer of the schema's `get_state_size`
    Py_ssize_t derivative       # of the post-ops, if the output does not determine it
    Py_ssize_t residual
    Activation activation
    double activation_parameter
    double drop_prob
    uint64_t stream_id
    bint has_relu_input         # the first input's gradient does not matter where that input is 0
    double arguments[MAX_ARGUMENT_COUNT]

cdef struct ExecutionContext:
    Workspace* workspace
    void** buffers
    Py_ssize_t batch_size       # this replica's rows
    ReplicaGroup replicas
    uint64_t seed               # a step's seed is this plus its stream id,
    const uint64_t* stream_seeds    # or its entry here, unless this is NULL
    double dropout_factor       # multiplies every drop probability
    bint in_training_loop       # the targets are validated, and the weights change between calls
    double loss                 # the last scalar loss, before it is rounded to `real`
    int64_t failure_detail
    const void* class_tree      # for hierarchical_softmax, or NULL
    bint (*run_custom_loss)(ExecutionContext* context, const Step* step) noexcept nogil
    void* custom_loss

# Returns False on failure. It writes only the output, the state and the derivative, or in backward
# only the inputs' gradients, which it overwrites.
ctypedef bint (*StepFunction)(ExecutionContext* context, const Step* step) noexcept nogil
# The bytes of `Workspace.shared` that forward and backward need. It must not fall as the batch grows.
ctypedef size_t (*WorkspaceSizeFunction)(const Step* step, Py_ssize_t batch_size) noexcept nogil
# Precedes the step if there are several replicas. Writes what the step needs of this replica's rows, in
# at most 2 * output.size + 1 doubles, and returns True; or returns False if the step needs nothing.
ctypedef bint (*PublishFunction)(ExecutionContext* context, const Step* step, double* partials) noexcept nogil

cdef struct OpKernel:
    StepFunction forward
    StepFunction backward                       # may be NULL
    WorkspaceSizeFunction get_workspace_size    # may be NULL
    PublishFunction publish_forward             # these two are NULL for a row-wise operator
    PublishFunction publish_backward


cdef inline real* get_operand_data(
    const ExecutionContext* context, const StepOperand* operand
) noexcept nogil:
    return <real*>context.buffers[operand.data]


cdef inline real* get_input_data(
    const ExecutionContext* context, const Step* step, Py_ssize_t index
) noexcept nogil:
    return <real*>context.buffers[step.inputs[index].data]


cdef inline real* get_input_gradient(
    const ExecutionContext* context, const Step* step, Py_ssize_t index
) noexcept nogil:
    return <real*>context.buffers[step.inputs[index].gradient]


cdef inline real* get_output_data(const ExecutionContext* context, const Step* step) noexcept nogil:
    return <real*>context.buffers[step.output.data]


cdef inline const real* get_output_gradient(const ExecutionContext* context, const Step* step) noexcept nogil:
    return <real*>context.buffers[step.output.gradient]


cdef inline Py_ssize_t count_elements(const StepOperand* operand, Py_ssize_t batch_size) noexcept nogil:
    return operand.size * batch_size if operand.batched else operand.size


cdef inline Py_ssize_t count_vectors(const StepOperand* operand, Py_ssize_t batch_size) noexcept nogil:
    """The operand's row count as a matrix of `width` columns."""
    cdef Py_ssize_t per_row = 1 if operand.size == operand.width else operand.size // operand.width
    return per_row * batch_size if operand.batched else per_row


cdef inline size_t get_element_bytes(const StepOperand* operand) noexcept nogil:
    return sizeof(real) if operand.element_type == ELEMENT_FLOAT else 8


cdef inline bint report_failure(ExecutionContext* context, int64_t detail) noexcept nogil:
    """The schema's `describe_failure` receives `detail`. Returns False."""
    context.failure_detail = detail
    return False
