# Python entry points of the losses.

from ops.losses.args cimport (
    BOOL_TARGETS, INT32_TARGETS, INT64_TARGETS, INT8_TARGETS, LossArgs, REAL_TARGETS, TargetType,
    UINT8_TARGETS, UNSUPPORTED_TARGETS, is_pointwise, make_loss_args,
)
from runtime.enums cimport LossKind, MEAN, Reduction, SOFTMAX, SUM
from runtime.interface cimport Workspace
# requires: bindings/array_checks.pxi bindings/arrays.pxi bindings/reorder.pxi ops/losses/driver.pxi


cdef TargetType get_target_type(object array) noexcept:
    """For an aligned array of native byte order, whatever its strides."""
    if not (cnp.PyArray_CheckExact(array) and cnp.PyArray_ISBEHAVED_RO(array)):
        return UNSUPPORTED_TARGETS
    if has_real_dtype(array):
        return REAL_TARGETS
    # By size, because two of NumPy's type codes can name the same integer type.
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    if cnp.PyArray_ISSIGNED(array) and size != 2:
        return INT64_TARGETS if size == 8 else INT32_TARGETS if size == 4 else INT8_TARGETS
    if cnp.PyArray_TYPE(array) == cnp.NPY_BOOL:
        return BOOL_TARGETS
    return UINT8_TARGETS if cnp.PyArray_TYPE(array) == cnp.NPY_UINT8 else UNSUPPORTED_TARGETS


cdef inline LossArgs parse_loss_args(int kind, double parameter, scores, int reduction) noexcept:
    cdef LossArgs loss = make_loss_args(
        <LossKind>kind, parameter, get_dimension(scores, 0), get_trailing_size(scores, 1),
        get_data_pointer(scores),
    )
    loss.reduction = <Reduction>reduction
    return loss


cdef object compute_loss_value(LossArgs* loss):
    """Returns None if a label, target or weight is invalid."""
    cdef double value = 0
    cdef bint is_valid
    cdef Workspace* workspace = acquire_workspace(0)
    if loss.rows * (loss.cols + 1) < MIN_LOSS_TASK_SIZE:    # too short to pay for releasing the GIL
        is_valid = run_loss(workspace, loss, &value)
    else:
        with nogil:
            is_valid = run_loss(workspace, loss, &value)
    release_workspace(workspace)
    return value if is_valid else None


def evaluate_loss(
    int kind, double parameter, scores, labels, targets, sample_weight, class_weight, ignore_index,
    int reduction, grad, row_losses,
):
    """For validated C-contiguous arrays. Returns None if a label, target or weight is invalid."""
    cdef LossArgs loss = parse_loss_args(kind, parameter, scores, reduction)
    loss.labels = <int64_t*>get_array_address(labels)
    if targets is not None:
        loss.targets = get_data_pointer(targets)
        loss.target_type = get_target_type(targets)
    if is_real_array(sample_weight):
        loss.real_sample_weight = get_data_pointer(sample_weight)
    else:
        loss.sample_weight = <double*>get_array_address(sample_weight)
    loss.class_weight = get_data_pointer(class_weight)
    if ignore_index is not None:
        loss.has_ignore_index = True
        loss.ignore_index = ignore_index
    loss.grad = get_data_pointer(grad)
    loss.row_losses = get_data_pointer(row_losses)
    return compute_loss_value(&loss)


def try_softmax(given_scores):
    """Returns the probabilities, or None if the argument needs validation in Python."""
    scores = reordered(given_scores)
    if not (is_real_array(scores) and cnp.PyArray_NDIM(scores) == 2 and get_trailing_size(scores, 0)):
        return None
    probabilities = allocate_output_like(scores) if scores is given_scores else scores
    cdef LossArgs loss = parse_loss_args(SOFTMAX, 0, scores, SUM)
    loss.grad = get_data_pointer(probabilities)
    compute_loss_value(&loss)
    return probabilities


cdef inline bint are_fortran_matrices(object scores, object targets) noexcept:
    return (
        is_real_fortran_array(scores) and not cnp.PyArray_IS_C_CONTIGUOUS(scores)
        and cnp.PyArray_CheckExact(targets) and cnp.PyArray_IS_F_CONTIGUOUS(targets)
        and cnp.PyArray_SAMESHAPE(scores, targets)
    )


def try_loss(int kind, double parameter, given_scores, targets, reduction, bint need_grad, out):
    """A whole call without weights. A pointwise loss keeps its arguments' Fortran order.

    Returns (loss, grad), or None if an argument needs validation in Python.
    """
    scores = given_scores
    if out is not None and not (need_grad and is_plain_array(scores) and is_plain_array(targets)):
        return None
    cdef bint is_fortran = is_pointwise(<LossKind>kind) and are_fortran_matrices(scores, targets)
    if not is_fortran:
        if is_pointwise(<LossKind>kind):
            targets = reordered(targets)
        if not is_plain_array(targets):
            return None
        scores = reordered(scores)
        if not is_real_array(scores):
            return None
    cdef TargetType target_type = get_target_type(targets)
    cdef int ndim = cnp.PyArray_NDIM(scores), target_ndim = cnp.PyArray_NDIM(targets)
    if not (1 <= ndim <= 2 and 1 <= target_ndim <= 2 and type(reduction) is str):
        return None
    cdef LossArgs loss = parse_loss_args(kind, parameter, scores, MEAN)
    if <str>reduction != "mean":
        if <str>reduction != "sum":
            return None
        loss.reduction = SUM
    if get_dimension(targets, 0) != loss.rows or target_type == UNSUPPORTED_TARGETS:
        return None
    if is_pointwise(loss.kind) and get_trailing_size(targets, 1) == loss.cols:
        loss.targets = get_data_pointer(targets)
        loss.target_type = target_type
    elif is_pointwise(loss.kind) or target_type != INT64_TARGETS or target_ndim != 1:
        return None
    elif ndim == 2 and 0 < loss.cols <= 0x7fffffff:
        loss.labels = <int64_t*>get_array_address(targets)
    else:
        return None

    grad = None
    if out is not None:
        grad = select_output(out, ndim, cnp.PyArray_DIMS(scores), (scores, targets))
        if grad is None:
            return None
    elif need_grad and is_fortran:
        grad = allocate_output_like(scores.T).T
    elif need_grad:
        grad = allocate_output_like(scores) if scores is given_scores else scores
    loss.grad = get_data_pointer(grad)
    loss.may_overwrite_grad = out is None
    value = compute_loss_value(&loss)
    return None if value is None else (value, grad)
