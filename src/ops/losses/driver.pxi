# Runs any loss: validates and weights the rows, partitions them into tasks, and sums in a fixed order.

from math.compensated_sum cimport CompensatedSum, get_compensated_sum, make_compensated_sum
from math.reduction cimport TASK_SUM_STRIDE, choose_task_count, reduce_task_sums
from ops.losses.args cimport LossArgs, has_sample_weight, has_soft_targets, is_binary_hinge, is_pointwise
from ops.losses.batch cimport BATCH_ROWS, LossBatch, accumulate_batch, clear_zero_weight_rows, prepare_batch
from runtime.enums cimport CROSS_ENTROPY, HINGE, MEAN, POISSON, SIGMOID_CROSS_ENTROPY, SOFTMAX, SQUARED_HINGE
from runtime.interface cimport TaskFunction, Workspace
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport CACHE_LINE_ELEMENTS, LANES, real, store_fence, wide_reduce_sum
# requires: ops/losses/cross_entropy.pxi ops/losses/hinge.pxi ops/losses/pointwise.pxi ops/losses/targets.pxi
# requires: ops/losses/unshifted_softmax.pxi ops/losses/weights.pxi

cdef enum:
    MAX_LOSS_TASKS = 256
    MIN_LOSS_TASK_SIZE = 8192
    MIN_FLAT_TASK_SIZE = 32768      # long streams suit the hardware prefetchers
    MIN_ROW_TASK_SIZE = 65536       # with many tasks: a task's first and last rows are not pipelined


cdef inline Range get_loss_task_rows(const LossArgs* loss, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t alignment = LANES if loss.cols <= MAX_TRANSPOSED_COLS else 1
    return partition_range(loss.rows, alignment, loss.task_count, index)


cdef inline Range get_flat_task_elements(const LossArgs* loss, Py_ssize_t index) noexcept nogil:
    return partition_range(loss.rows * loss.cols, CACHE_LINE_ELEMENTS, loss.task_count, index)


cdef void total_weight_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const LossArgs* loss = <LossArgs*>job
    cdef Range rows = get_loss_task_rows(loss, index)
    cdef Range elements = Range(rows.start * loss.cols, rows.stop * loss.cols)
    cdef bint is_valid = not is_pointwise(loss.kind) or are_valid_targets(loss, elements, <real*>scratch)
    loss.task_sums[index * TASK_SUM_STRIDE] = compute_total_weight(loss, rows) if is_valid else NAN


cdef void flat_validation_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const LossArgs* loss = <LossArgs*>job
    cdef bint is_valid = are_valid_targets(loss, get_flat_task_elements(loss, index), <real*>scratch)
    loss.task_sums[index * TASK_SUM_STRIDE] = not is_valid


cdef void flat_loss_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const LossArgs* loss = <LossArgs*>job
    loss.task_sums[index * TASK_SUM_STRIDE] = sum_pointwise_loss(
        loss, <LossBatch*>scratch, get_flat_task_elements(loss, index), <real>loss.scale
    )


cdef void row_loss_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef LossArgs loss = (<LossArgs*>job)[0]        # a local copy, which the stores cannot alias
    cdef LossBatch* batch = <LossBatch*>scratch
    cdef Range rows = get_loss_task_rows(&loss, index)
    cdef Py_ssize_t first, count
    cdef CompensatedSum total = make_compensated_sum()
    cdef bint has_zero_weight
    for first from rows.start <= first < rows.stop by BATCH_ROWS:
        count = min(<Py_ssize_t>BATCH_ROWS, rows.stop - first)
        has_zero_weight = prepare_batch(&loss, batch, first, count)
        if has_short_pointwise_rows(&loss):
            evaluate_short_pointwise_rows(&loss, batch, first, count)
        elif is_pointwise(loss.kind):
            evaluate_long_pointwise_rows(&loss, batch, first, count)
        elif has_soft_targets(&loss):
            evaluate_soft_target_rows(&loss, batch, first, count)
        elif loss.kind in (HINGE, SQUARED_HINGE):
            evaluate_hinge_rows(&loss, batch, first, count)
        else:
            evaluate_softmax_rows(&loss, batch, first, count)
        if has_zero_weight:
            clear_zero_weight_rows(&loss, batch, first, count, not has_short_pointwise_rows(&loss))
        if loss.kind != SOFTMAX:
            accumulate_batch(&loss, batch, first, count, &total)
    if streams_gradient(&loss):
        store_fence()
    loss.task_sums[index * TASK_SUM_STRIDE] = wide_reduce_sum(get_compensated_sum(&total))


cdef inline double sum_loss_tasks(
    Workspace* workspace, LossArgs* loss, TaskFunction task, double cycles
) noexcept nogil:
    if loss.task_count == 1:
        task(loss, 0, workspace.scratch)
    else:
        run_parallel(workspace, TaskSet(task, loss, loss.task_count), choose_thread_count(workspace, cycles))
    return reduce_task_sums(loss.task_sums, loss.task_count)


cdef inline Py_ssize_t count_loss_tasks(Py_ssize_t size, Py_ssize_t max_count) noexcept nogil:
    return choose_task_count(min(size // MIN_LOSS_TASK_SIZE, max_count), MAX_LOSS_TASKS)


cdef inline double estimate_loss_cycles(const LossArgs* loss, Py_ssize_t size) noexcept nogil:
    cdef bint uses_exp = loss.kind in (SOFTMAX, CROSS_ENTROPY, SIGMOID_CROSS_ENTROPY, POISSON)
    return (12.0 if uses_exp else 6.0) * size / LANES


cdef inline void set_loss_scale(LossArgs* loss, double total_weight) noexcept nogil:
    loss.scale = loss.gain
    if loss.reduction == MEAN:
        loss.scale = loss.gain / total_weight if total_weight > 0 else 0


cdef inline bint run_flat_loss(Workspace* workspace, LossArgs* loss, double* total) noexcept nogil:
    cdef Py_ssize_t size = loss.rows * loss.cols
    cdef double cycles = estimate_loss_cycles(loss, size)   # for both passes: a core keeps its targets
    loss.task_count = count_loss_tasks(size, max(size // MIN_FLAT_TASK_SIZE, 4))
    if not (loss.trusted or loss.may_overwrite_grad):
        if sum_loss_tasks(workspace, loss, flat_validation_task, cycles):
            return False
    set_loss_scale(loss, loss.rows)
    total[0] = sum_loss_tasks(workspace, loss, flat_loss_task, cycles)
    if loss.may_overwrite_grad and not fabs(total[0]) < INFINITY:
        return not sum_loss_tasks(workspace, loss, flat_validation_task, cycles)
    return True


cdef inline bint run_row_loss(Workspace* workspace, LossArgs* loss, double* total) noexcept nogil:
    cdef Py_ssize_t size = loss.rows * (loss.cols + 8)
    cdef double total_weight = loss.rows
    cdef bint is_weighted = has_sample_weight(loss) or loss.class_weight != NULL or loss.has_ignore_index
    loss.task_count = count_loss_tasks(size, min(loss.rows, max(size // MIN_ROW_TASK_SIZE, 32)))
    if loss.kind != SOFTMAX and (is_weighted or not loss.trusted):
        total_weight = sum_loss_tasks(
            workspace, loss, total_weight_task,
            0.5 * loss.rows if loss.labels != NULL else 3.0 * size / LANES + 10.0 * loss.rows,
        )
        if not (
            total_weight < INFINITY and are_valid_weights(loss.class_weight, loss.cols)
            and are_valid_weights(loss.output_weight, loss.cols)
        ):
            return False
    set_loss_scale(loss, total_weight)
    total[0] = sum_loss_tasks(
        workspace, loss, row_loss_task, estimate_loss_cycles(loss, size) + 12.0 * loss.rows
    )
    return True


cdef bint run_loss(Workspace* workspace, LossArgs* loss, double* value) noexcept nogil:
    """Writes the loss to `value`, and `loss.grad` and `loss.row_losses` unless they are NULL.

    Returns False if a label, target or weight is invalid. Then no array was written, except
    `loss.grad` under `loss.may_overwrite_grad`.
    """
    cdef double total = 0
    cdef bint is_valid
    loss.task_sums = <double*>workspace.shared
    if is_binary_hinge(loss.kind) and not loss.trusted:
        loss.negative_target = find_negative_target(loss)
    if is_flat_loss(loss):
        is_valid = run_flat_loss(workspace, loss, &total)
    else:
        is_valid = run_row_loss(workspace, loss, &total)
    value[0] = total * loss.scale if loss.scale else 0
    return is_valid
