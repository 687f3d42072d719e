# Permutes the axes of each batch row, or repeats elements along them.

from math.lanes cimport transpose_block
from ops.nodes.step cimport (
    ExecutionContext, Step, get_input_data, get_input_gradient, get_output_data, get_output_gradient,
)
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport LANES, load_partial, real, store_partial
# requires: ops/nodes/binary.pxi ops/nodes/table.pxi

# Each batch row is extents[0] by extents[1] planes of extents[2] by extents[3] elements. The target has
# stride 1 along axis 3, and the source along axis 3 or, for a transposition, axis 2.
cdef struct PermutationJob:
    const real* source
    real* target
    Py_ssize_t extents[4]
    Py_ssize_t source_strides[4]
    Py_ssize_t target_strides[4]
    Py_ssize_t row_size
    Py_ssize_t plane_count
    Py_ssize_t task_count


cdef inline void copy_plane(const PermutationJob* job, const real* source, real* target) noexcept nogil:
    cdef Py_ssize_t _, i, width = job.extents[3]
    for _ in range(job.extents[2]):
        for i from 0 <= i < width by LANES:
            store_partial(target + i, load_partial(source + i, width - i), width - i)
        source += job.source_strides[2]
        target += job.target_strides[2]


cdef inline void transpose_plane(const PermutationJob* job, const real* source, real* target) noexcept nogil:
    cdef Py_ssize_t row, col, width, source_stride = job.source_strides[3]
    cdef Py_ssize_t target_stride = job.target_strides[2]
    for row from 0 <= row < job.extents[2] by LANES:
        for col from 0 <= col < job.extents[3] by LANES:
            width = job.extents[3] - col
            transpose_block(
                source + col * source_stride + row, source_stride, width, job.extents[2] - row,
                target + row * target_stride + col, target_stride, width,
            )


cdef void permutation_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef PermutationJob job = (<PermutationJob*>shared_job)[0]
    cdef Range planes = partition_range(job.plane_count, 1, job.task_count, index)
    cdef Py_ssize_t plane, outer, middle, start
    cdef const real* source
    cdef real* target
    for plane in range(planes.start, planes.stop):
        outer, middle = plane // job.extents[1], plane % job.extents[1]
        start, outer = outer // job.extents[0] * job.row_size, outer % job.extents[0]
        source = job.source + start + outer * job.source_strides[0] + middle * job.source_strides[1]
        target = job.target + start + outer * job.target_strides[0] + middle * job.target_strides[1]
        if job.source_strides[3] == 1:
            copy_plane(&job, source, target)
        else:
            transpose_plane(&job, source, target)


cdef bint run_permutation(
    ExecutionContext* context, const Step* step, const real* source, real* target, bint is_inverse
) noexcept nogil:
    cdef PermutationJob job
    cdef int axis, index
    cdef bint swaps_plane_axes = is_inverse and step.arguments[7] != 1
    for axis in range(4):
        index = axis ^ 1 if swaps_plane_axes and axis >= 2 else axis
        job.extents[axis] = <Py_ssize_t>step.arguments[index]
        job.source_strides[axis] = <Py_ssize_t>step.arguments[(8 if is_inverse else 4) + index]
        job.target_strides[axis] = <Py_ssize_t>step.arguments[(4 if is_inverse else 8) + index]
    cdef Py_ssize_t rows = context.batch_size if step.output.batched else 1
    cdef int threads = choose_thread_count(context.workspace, 4.0 * rows * step.output.size / LANES)
    job.source, job.target, job.row_size = source, target, step.output.size
    job.plane_count, job.task_count = rows * job.extents[0] * job.extents[1], threads
    run_parallel(context.workspace, TaskSet(permutation_task, &job, threads), threads)
    return True


cdef bint permute_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef const real* x = get_input_data(context, step, 0)
    return run_permutation(context, step, x, get_output_data(context, step), False)


cdef bint permute_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef const real* dy = get_output_gradient(context, step)
    return run_permutation(context, step, dy, get_input_gradient(context, step, 0), True)


cdef bint expand_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    cdef BinaryJob job
    job.formula = FORMULA_FIRST
    job.a = job.b = job.c = make_broadcast_operand(step, 0, get_input_data(context, step, 0))
    job.result = make_broadcast_operand(step, -1, get_output_data(context, step))
    run_binary(context, step, &job, &step.output)
    return True


register_kernel("permute", permute_node_forward, permute_node_backward, NULL)
register_kernel("expand", expand_node_forward, add_node_backward, get_binary_workspace_size)
