# A linear layer and its cross-entropy, with both gradients, on one chunk of rows at a time.
# Only that chunk's logits are stored, and their gradient overwrites them.

from libc.math cimport INFINITY

from math.activation_gradient cimport make_identity_gradient
from ops.losses.args cimport LossArgs
from runtime.enums cimport MEAN, SUM
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, ceil_div, get_range_size, partition_range
from simd.vector cimport real
# requires: gemm/microkernel.pxi math/post_ops.pxi ops/linear.pxi ops/losses/driver.pxi ops/losses/weights.pxi

cdef enum:
    # Each chunk reads w twice and updates dw, so it needs enough rows to amortize that traffic.
    LOGITS_PREFERRED_ROWS = 512
    LOGITS_MIN_ROWS = 12
    LOGITS_CACHED_BYTES = 2 * 1024 * 1024
    LOGITS_MAX_BYTES = 50 * 1024 * 1024


cdef inline Py_ssize_t get_max_logit_rows(Py_ssize_t rows, Py_ssize_t classes) noexcept nogil:
    """The row count of the logits buffer."""
    cdef Py_ssize_t row_bytes = max(classes, 1) * sizeof(real)
    cdef Py_ssize_t limit = max(LOGITS_CACHED_BYTES // row_bytes, <Py_ssize_t>LOGITS_PREFERRED_ROWS)
    limit = max(min(limit, LOGITS_MAX_BYTES // row_bytes), <Py_ssize_t>LOGITS_MIN_ROWS)
    return min(rows, limit - limit % MR)


cdef inline void convert_mean_to_sum(LossArgs* loss, double total_weight) noexcept nogil:
    """Makes the loss of some rows their term of the loss of all rows, which weigh `total_weight`."""
    if loss.reduction == MEAN:
        loss.reduction, loss.gain = SUM, loss.gain / total_weight if total_weight > 0 else 0


cdef inline LossArgs slice_loss_args(LossArgs loss, Range rows) noexcept nogil:
    loss.rows = get_range_size(rows)
    if loss.labels != NULL:
        loss.labels += rows.start
    if loss.targets != NULL:
        loss.targets += rows.start * loss.cols
    if loss.sample_weight != NULL:
        loss.sample_weight += rows.start
    if loss.row_losses != NULL:
        loss.row_losses += rows.start
    return loss


cdef bint run_linear_cross_entropy(
    Workspace* workspace, const LinearArgs* layer, const real* bias, LossArgs loss, real* logits, real* dx,
    real* dw, real* db, double* value,
) noexcept nogil:
    """Returns False, with no output written, if a label or weight is invalid.

    `loss` describes all rows, without `scores` and `grad`. A NULL gradient is skipped. `logits` has
    get_max_logit_rows rows, and the workspace has get_linear_shared_bytes for that many.
    """
    cdef double total_weight = compute_total_weight(&loss, Range(0, loss.rows)), chunk_value
    if not total_weight < INFINITY:
        return False
    convert_mean_to_sum(&loss, total_weight)
    loss.scores = logits
    if dx != NULL or dw != NULL or db != NULL:
        loss.grad = logits
    cdef Py_ssize_t max_rows = max(1, get_max_logit_rows(layer.rows, layer.out_features))
    cdef Py_ssize_t index, chunk_count = max(1, ceil_div(layer.rows, max_rows))
    cdef LinearArgs chunk = layer[0]
    cdef LossArgs chunk_loss
    cdef Range rows
    value[0] = 0
    for index in range(chunk_count):
        rows = partition_range(layer.rows, MR, chunk_count, index)
        chunk.rows, chunk.x.data = get_range_size(rows), layer.x.data + rows.start * layer.x.row_stride
        run_linear_forward(workspace, &chunk, bias, make_identity_post_ops(), logits)
        chunk_loss = slice_loss_args(loss, rows)
        if not run_loss(workspace, &chunk_loss, &chunk_value):
            return False
        value[0] += chunk_value
        if loss.grad != NULL:
            run_linear_backward(workspace, &chunk, logits, make_identity_gradient(), dx, dw, db)
            chunk.accumulates_dw = chunk.accumulates_db = True
        if dx != NULL:
            dx += chunk.rows * layer.dx_stride
    return True
