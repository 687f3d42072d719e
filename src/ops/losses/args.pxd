# The arguments of every loss.

from libc.stdint cimport int64_t, uint64_t

from runtime.enums cimport (
    BINARY_HINGE, CROSS_ENTROPY, LossKind, MEAN, Reduction, SIGMOID_CROSS_ENTROPY, SQUARED_BINARY_HINGE,
)
from simd.vector cimport LANES, real

cdef enum TargetType:
    REAL_TARGETS
    BOOL_TARGETS
    INT8_TARGETS
    UINT8_TARGETS
    INT32_TARGETS
    INT64_TARGETS
    UNSUPPORTED_TARGETS

cdef enum:
    SUM_BLOCK_SIZE = 16 * LANES         # elements summed in `real` before they join a float64 total

cdef struct LossArgs:
    LossKind kind
    Reduction reduction
    Py_ssize_t rows
    Py_ssize_t cols
    const real* scores                  # (rows, cols)
    const int64_t* labels               # (rows,); NULL with `targets`
    const real* targets                 # (rows, cols)
    TargetType target_type              # the element type of `targets`; pointwise losses take any
    const double* sample_weight         # NULL, or one per row
    const real* real_sample_weight      # an alternative to `sample_weight` that needs no conversion
    const real* class_weight            # NULL, or one per column; not for pointwise losses
    # Pointwise losses only. None of the three changes the divisor of the mean.
    const real* output_weight           # NULL, or one per column
    const real* quantiles               # NULL, or one per column in place of QUANTILE's `parameter`
    bint masks_missing_targets          # a NaN target has no loss and no gradient
    int64_t ignore_index
    bint has_ignore_index
    double parameter
    real* grad                          # NULL, or (rows, cols); may be `scores`
    real* row_losses                    # NULL, or each row's weighted loss
    double gain                         # multiplies the loss and the gradient
    bint trusted                        # labels, targets and weights are known to be valid
    bint may_overwrite_grad             # even if a target is invalid, which saves the validation pass
    # Set by `run_loss`:
    real negative_target                # the binary hinge's: 0 or -1
    Py_ssize_t task_count
    double scale                        # `gain`, divided by the total weight for the mean
    double* task_sums


cdef inline LossArgs make_loss_args(
    LossKind kind, double parameter, Py_ssize_t rows, Py_ssize_t cols, const real* scores
) noexcept nogil:
    return LossArgs(
        kind=kind, reduction=MEAN, rows=rows, cols=cols, scores=scores, labels=NULL, targets=NULL,
        target_type=REAL_TARGETS, sample_weight=NULL, real_sample_weight=NULL, class_weight=NULL,
        output_weight=NULL, quantiles=NULL, masks_missing_targets=False, ignore_index=0,
        has_ignore_index=False, parameter=parameter, grad=NULL, row_losses=NULL, gain=1, trusted=False,
        may_overwrite_grad=False, negative_target=0, task_count=0, scale=0, task_sums=NULL,
    )


cdef inline bint is_pointwise(LossKind kind) noexcept nogil:
    return kind >= SIGMOID_CROSS_ENTROPY


cdef inline bint is_binary_hinge(LossKind kind) noexcept nogil:
    return kind == BINARY_HINGE or kind == SQUARED_BINARY_HINGE


cdef inline bint has_sample_weight(const LossArgs* loss) noexcept nogil:
    return loss.sample_weight != NULL or loss.real_sample_weight != NULL


cdef inline bint has_soft_targets(const LossArgs* loss) noexcept nogil:
    """If so, class weights apply to each class's term, and not to the row as a whole."""
    return loss.kind == CROSS_ENTROPY and (loss.labels == NULL or loss.parameter != 0)


cdef inline bint is_ignored_label(const LossArgs* loss, int64_t label) noexcept nogil:
    return loss.has_ignore_index & (label == loss.ignore_index)


cdef inline bint is_class_index(const LossArgs* loss, int64_t label) noexcept nogil:
    return <uint64_t>label < <uint64_t>loss.cols


cdef inline void read_sample_weights(
    const LossArgs* loss, Py_ssize_t first, Py_ssize_t count, double* weights
) noexcept nogil:
    cdef Py_ssize_t i
    cdef const double* doubles = loss.sample_weight
    cdef const real* reals = loss.real_sample_weight
    if doubles != NULL:
        for i in range(count):
            weights[i] = doubles[first + i]
    elif reals != NULL:
        for i in range(count):
            weights[i] = reals[first + i]
    else:
        for i in range(count):
            weights[i] = 1
