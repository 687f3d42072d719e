# The operator table, which each node file adds its kernels to at import, and the steps' post-ops.

from libc.string cimport strcmp

from math.activation_gradient cimport ActivationGradient
from ops.nodes.step cimport (
    ExecutionContext, OpKernel, PublishFunction, Step, StepFunction, WorkspaceSizeFunction, get_output_data,
)
from simd.vector cimport real
# requires: math/post_ops.pxi

cdef enum:
    MAX_KERNEL_COUNT = 64

cdef const char* kernel_names[MAX_KERNEL_COUNT]
cdef OpKernel kernel_table[MAX_KERNEL_COUNT]
cdef Py_ssize_t kernel_count = 0


cdef int register_kernel(
    const char* name, StepFunction forward, StepFunction backward, WorkspaceSizeFunction get_workspace_size,
    PublishFunction publish_forward=NULL, PublishFunction publish_backward=NULL,
) except -1:
    global kernel_count
    assert kernel_count < MAX_KERNEL_COUNT
    kernel_names[kernel_count] = name
    kernel_table[kernel_count] = OpKernel(
        forward, backward, get_workspace_size, publish_forward, publish_backward
    )
    kernel_count += 1
    return 0


cdef const OpKernel* find_kernel(const char* name) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(kernel_count):
        if strcmp(kernel_names[index], name) == 0:
            return &kernel_table[index]
    return NULL


cdef PostOps get_step_post_ops(const ExecutionContext* context, const Step* step) noexcept nogil:
    cdef double drop_prob = step.drop_prob * context.dropout_factor
    cdef uint64_t seed = context.seed + step.stream_id
    if context.stream_seeds != NULL and drop_prob:
        seed = context.stream_seeds[step.stream_id]
    cdef PostOps post_ops = make_post_ops(
        step.activation, drop_prob, 1 / (1 - drop_prob) if drop_prob < 1 else 0, seed
    )
    post_ops.activation_parameter = step.activation_parameter
    if step.output.batched:
        post_ops.first_index = context.replicas.first_row * step.output.size
    post_ops.residual = <real*>context.buffers[step.residual]
    post_ops.derivative = <real*>context.buffers[step.derivative]
    return post_ops


cdef ActivationGradient get_step_activation_gradient(
    const ExecutionContext* context, const Step* step
) noexcept nogil:
    cdef PostOps post_ops = get_step_post_ops(context, step)
    return get_activation_gradient(&post_ops, get_output_data(context, step))
