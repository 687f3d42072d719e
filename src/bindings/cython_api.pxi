# The C functions that fastnn.cython_api exports. fastnn/cython_api.pxd declares and documents them.

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer, PyCapsule_New
from libc.float cimport FLT_MIN

from math.activation_gradient cimport make_identity_gradient
from ops.batch_norm.args cimport BatchNormArgs, make_batch_norm_args
from ops.losses.args cimport LossArgs, make_loss_args
from runtime.enums cimport Activation, CROSS_ENTROPY, HINGE, IDENTITY, LOGISTIC, RELU
from runtime.interface cimport Workspace
from simd.vector cimport IS_FLOAT32, REAL_MAX, real
# requires: bindings/arrays.pxi gemm/blas.pxi math/activation_table.pxi math/post_ops.pxi
# requires: ops/batch_norm/apply.pxi ops/batch_norm/backward.pxi ops/batch_norm/forward.pxi ops/linear.pxi
# requires: ops/losses/driver.pxi

cdef enum ApiStatus:
    API_OK
    API_INVALID_ARGUMENT
    API_INVALID_DATA
    API_OUT_OF_MEMORY

cdef list capsule_signatures = []       # a capsule does not own its name


cdef inline bint is_probability(double value) noexcept nogil:
    return 0 <= value <= 1


cdef inline bint is_valid_array(const void* data, Py_ssize_t rows, Py_ssize_t cols) noexcept nogil:
    """An empty array may be NULL."""
    if rows < 0 or cols < 0 or <double>rows * cols > 1e18:
        return False
    return data != NULL or rows == 0 or cols == 0


cdef bint try_make_api_post_ops(
    int activation, double drop_prob, uint64_t seed, const real* derivative, PostOps* post_ops
) noexcept nogil:
    if not (0 <= activation < activation_count and is_probability(drop_prob)):
        return False
    post_ops[0] = make_post_ops(
        <Activation>activation, drop_prob, 1 / (1 - drop_prob) if drop_prob < 1 else 1, seed
    )
    post_ops.derivative = <real*>derivative
    return True


cdef api int api_linear_forward(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, const real* x, const real* w,
    const real* bias, int activation, double drop_prob, uint64_t seed, real* y, real* derivative,
) noexcept nogil:
    cdef PostOps post_ops
    if not (
        is_valid_array(x, rows, in_features) and is_valid_array(w, in_features, out_features)
        and is_valid_array(y, rows, out_features)
        and try_make_api_post_ops(activation, drop_prob, seed, derivative, &post_ops)
    ):
        return API_INVALID_ARGUMENT
    cdef LinearArgs layer = make_linear_args(rows, in_features, out_features, x, w)
    cdef Workspace* workspace = runtime_api.try_acquire_workspace(0)
    if workspace == NULL:
        return API_OUT_OF_MEMORY
    run_linear_forward(workspace, &layer, bias, post_ops, y)
    runtime_api.release_workspace(workspace)
    return API_OK


cdef api int api_linear_backward(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, const real* x, const real* w,
    int activation, double drop_prob, const real* y, const real* derivative, const real* dy, real* dx,
    real* dw, real* db,
) noexcept nogil:
    cdef PostOps post_ops
    if not (
        is_valid_array(x, rows, in_features) and is_valid_array(w, in_features, out_features)
        and is_valid_array(dy, rows, out_features)
        and try_make_api_post_ops(activation, drop_prob, 0, derivative, &post_ops)
    ):
        return API_INVALID_ARGUMENT
    if derivative == NULL and rows and out_features:
        if not (activation == RELU or activation <= LOGISTIC and drop_prob == 0):
            return API_INVALID_ARGUMENT     # y does not determine the derivative
        if activation != IDENTITY and y == NULL:
            return API_INVALID_ARGUMENT
    cdef LinearArgs layer = make_linear_args(rows, in_features, out_features, x, w)
    cdef Workspace* workspace = runtime_api.try_acquire_workspace(get_linear_shared_bytes(rows, out_features))
    if workspace == NULL:
        return API_OUT_OF_MEMORY
    run_linear_backward(workspace, &layer, dy, get_activation_gradient(&post_ops, y), dx, dw, db)
    runtime_api.release_workspace(workspace)
    return API_OK


cdef inline bint is_valid_norm_array(
    const real* data, Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size
) noexcept nogil:
    return (
        channels >= 0 and spatial_size >= 0 and <double>channels * spatial_size <= 1e18
        and is_valid_array(data, rows, channels * spatial_size)
    )


cdef api int api_batch_norm_forward(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size, const real* x, const real* gamma,
    const real* beta, real* running_mean, real* running_var, int training, double decay, double eps,
    real* y, double* statistics,
) noexcept nogil:
    if not (
        is_valid_norm_array(x, rows, channels, spatial_size)
        and is_valid_norm_array(y, rows, channels, spatial_size) and is_valid_array(statistics, 2, channels)
        and (running_mean == NULL) == (running_var == NULL) and is_probability(decay)
        and FLT_MIN <= eps < INFINITY
        and (rows != 1 or spatial_size != 1 if training else is_valid_array(running_mean, 1, channels))
    ):
        return API_INVALID_ARGUMENT
    cdef BatchNormArgs norm = make_batch_norm_args(
        rows, channels, spatial_size, training != 0, x, gamma, statistics
    )
    cdef NormForwardJob job = NormForwardJob(
        beta, running_mean, running_var, decay, eps, make_identity_post_ops(), y, True, -1
    )
    cdef Workspace* workspace = runtime_api.try_acquire_workspace(
        get_batch_norm_shared_bytes(rows, channels, spatial_size)
    )
    if workspace == NULL:
        return API_OUT_OF_MEMORY
    cdef Py_ssize_t invalid_channel = run_norm_forward_job(workspace, &norm, &job)
    runtime_api.release_workspace(workspace)
    return API_OK if invalid_channel < 0 else API_INVALID_DATA


cdef api int api_batch_norm_backward(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size, const real* x, const real* gamma,
    const double* statistics, int training, const real* dy, real* dx, real* dgamma, real* dbeta,
) noexcept nogil:
    if not (
        is_valid_norm_array(x, rows, channels, spatial_size)
        and is_valid_norm_array(dy, rows, channels, spatial_size) and is_valid_array(statistics, 2, channels)
    ):
        return API_INVALID_ARGUMENT
    cdef BatchNormArgs norm = make_batch_norm_args(
        rows, channels, spatial_size, training != 0, x, gamma, <double*>statistics
    )
    cdef Workspace* workspace = runtime_api.try_acquire_workspace(
        get_batch_norm_shared_bytes(rows, channels, spatial_size)
    )
    if workspace == NULL:
        return API_OUT_OF_MEMORY
    run_batch_norm_backward(workspace, &norm, dy, make_identity_gradient(), dx, dgamma, dbeta)
    runtime_api.release_workspace(workspace)
    return API_OK


cdef int run_api_loss(
    LossArgs loss, const int64_t* labels, const double* sample_weight, double* value, real* grad
) noexcept nogil:
    if not (
        0 < loss.cols <= 0x7fffffff and is_valid_array(loss.scores, loss.rows, loss.cols)
        and is_valid_array(labels, loss.rows, 1) and value != NULL
    ):
        return API_INVALID_ARGUMENT
    loss.labels, loss.sample_weight, loss.grad = labels, sample_weight, grad
    cdef double result = 0
    cdef Workspace* workspace = runtime_api.try_acquire_workspace(0)
    if workspace == NULL:
        return API_OUT_OF_MEMORY
    cdef bint is_valid = run_loss(workspace, &loss, &result)
    runtime_api.release_workspace(workspace)
    if not is_valid:
        return API_INVALID_DATA
    value[0] = result
    return API_OK


cdef api int api_softmax_cross_entropy(
    Py_ssize_t rows, Py_ssize_t classes, const real* scores, const int64_t* labels,
    const double* sample_weight, double label_smoothing, double* loss, real* grad,
) noexcept nogil:
    if not is_probability(label_smoothing):
        return API_INVALID_ARGUMENT
    cdef LossArgs args = make_loss_args(CROSS_ENTROPY, label_smoothing, rows, classes, scores)
    return run_api_loss(args, labels, sample_weight, loss, grad)


cdef api int api_hinge_loss(
    Py_ssize_t rows, Py_ssize_t classes, const real* scores, const int64_t* labels,
    const double* sample_weight, double margin, double* loss, real* grad,
) noexcept nogil:
    if not 0 <= margin <= REAL_MAX:
        return API_INVALID_ARGUMENT
    return run_api_loss(
        make_loss_args(HINGE, margin, rows, classes, scores), labels, sample_weight, loss, grad
    )


def export_capsules(dict capsules):
    """From this module's `__pyx_capi__`, returns capsules whose names and signatures state the dtype."""
    suffix, c_type = ("float32", b"float") if IS_FLOAT32 else ("float64", b"double")
    exported = {}
    for name, capsule in capsules.items():
        signature = (<bytes>PyCapsule_GetName(capsule)).replace(b"real", c_type)
        capsule_signatures.append(signature)
        exported[f"{name.removeprefix('api_')}_{suffix}"] = PyCapsule_New(
            PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)), <bytes>signature, NULL
        )
    return exported
