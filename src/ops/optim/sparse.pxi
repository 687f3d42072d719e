# The update of selected rows of a parameter, at a cost proportional to their number.

from ops.optim.args cimport (
    OptimizerArgs, Parameter, estimate_update_cycles, has_first_moment, has_second_moment,
)
from ops.optim.rules cimport UpdateConstants, make_update_constants
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport prefetch_for_write, real
# requires: ops/optim/spans.pxi

cdef enum:
    ROW_UPDATE_OVERHEAD_CYCLES = 60
    ROW_PREFETCH_DISTANCE = 4       # rows

cdef struct RowUpdateJob:
    UpdateConstants constants
    const Parameter* parameter
    double max_norm
    Py_ssize_t row_count
    const int64_t* row_indices
    const real* row_gradients
    Py_ssize_t task_count


cdef void update_rows_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const RowUpdateJob* job = <RowUpdateJob*>shared_job
    cdef const Parameter* parameter = job.parameter
    cdef Range positions = partition_range(job.row_count, 1, job.task_count, index)
    cdef Py_ssize_t i, offset, cols = parameter.cols
    for i in range(positions.start, positions.stop):
        if i + ROW_PREFETCH_DISTANCE < positions.stop:
            offset = job.row_indices[i + ROW_PREFETCH_DISTANCE] * cols
            prefetch_for_write(parameter.value + offset)
            if has_first_moment(job.constants.rule):
                prefetch_for_write(parameter.first_moment + offset)
            if has_second_moment(job.constants.rule):
                prefetch_for_write(parameter.second_moment + offset)
        update_span(&job.constants, parameter, job.row_gradients + i * cols, job.row_indices[i] * cols, cols)
        constrain_row_norm(parameter, job.row_indices[i], job.max_norm)


cdef void update_rows(
    Workspace* workspace, const OptimizerArgs* optimizer, int64_t step, const Parameter* parameter,
    Py_ssize_t row_count, const int64_t* row_indices, const real* row_gradients,
) noexcept nogil:
    """Updates the distinct rows `row_indices` by `row_gradients`, of shape (row_count, parameter.cols).

    `max_norm` constrains each updated row. `parameter.grad` and `parameter.average` are not used.
    """
    cdef double cycles = ROW_UPDATE_OVERHEAD_CYCLES + estimate_update_cycles(optimizer.rule, parameter.cols)
    cdef int threads = choose_thread_count(workspace, row_count * cycles)
    cdef RowUpdateJob job = RowUpdateJob(
        make_update_constants(optimizer, step), parameter, optimizer.max_norm, row_count, row_indices,
        row_gradients, 1 if threads == 1 else 4 * threads,
    )
    run_parallel(workspace, TaskSet(update_rows_task, &job, job.task_count), threads)
