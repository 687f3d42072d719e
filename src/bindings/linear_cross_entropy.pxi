# Python entry point of linear_cross_entropy.

from libc.stdint cimport int64_t

from ops.losses.args cimport LossArgs, make_loss_args
from runtime.enums cimport CROSS_ENTROPY, Reduction
from runtime.interface cimport Workspace
from simd.vector cimport real
# requires: bindings/arrays.pxi bindings/linear.pxi ops/linear.pxi ops/linear_cross_entropy.pxi


def linear_cross_entropy(
    x, w, b, labels, targets, sample_weight, class_weight, ignore_index, double smoothing, int reduction,
    bint bf16, row_losses, dx, dw, db,
):
    """Return the loss, or None if a label or weight is invalid. `sample_weight` is float64."""
    cdef LinearArgs layer = parse_linear_args(x, w, bf16)
    if dw is not None and not PyArray_IS_C_CONTIGUOUS(<PyArrayObject*>dw):
        layer.transposed_dw, layer.dw_stride = True, layer.in_features
    cdef LossArgs loss = make_loss_args(CROSS_ENTROPY, smoothing, layer.rows, layer.out_features, NULL)
    loss.reduction, loss.row_losses = <Reduction>reduction, get_data_pointer(row_losses)
    loss.labels, loss.targets = <int64_t*>get_array_address(labels), get_data_pointer(targets)
    loss.sample_weight = <double*>get_array_address(sample_weight)
    loss.class_weight = get_data_pointer(class_weight)
    if ignore_index is not None:
        loss.has_ignore_index, loss.ignore_index = True, ignore_index
    cdef Py_ssize_t logit_rows = get_max_logit_rows(layer.rows, layer.out_features)
    logits = empty((logit_rows, layer.out_features), w.dtype)
    cdef real* arrays[5]
    arrays[:] = [
        get_data_pointer(b), get_data_pointer(logits), get_data_pointer(dx), get_data_pointer(dw),
        get_data_pointer(db),
    ]
    cdef double value = 0
    cdef bint is_valid
    cdef Workspace* workspace = acquire_workspace(get_linear_shared_bytes(logit_rows, layer.out_features))
    with nogil:
        is_valid = run_linear_cross_entropy(
            workspace, &layer, arrays[0], loss, arrays[1], arrays[2], arrays[3], arrays[4], &value
        )
    release_workspace(workspace)
    return value if is_valid else None
