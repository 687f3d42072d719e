# cython: language_level=3, boundscheck=False
"""A user's extension module, which calls every function of fastnn.cython_api without the GIL."""

from libc.stdint cimport int64_t

from fastnn cimport cython_api as api

ctypedef fused floating:
    float
    double

STATUS_CODES = api.STATUS_OK, api.STATUS_INVALID_ARGUMENT, api.STATUS_INVALID_DATA, api.STATUS_OUT_OF_MEMORY


def run_linear(
    floating[:, ::1] x, floating[:, ::1] w, floating[::1] b, floating[:, ::1] dy, floating[:, ::1] y,
    floating[:, ::1] dx, floating[:, ::1] dw, floating[::1] db,
):
    """With ReLU, dropout 0.25 and seed 7."""
    cdef Py_ssize_t m = x.shape[0], k = w.shape[0], n = w.shape[1]
    cdef int status, relu = api.ACTIVATION_RELU
    if floating is float:
        forward, backward = api.linear_forward_float32, api.linear_backward_float32
    else:
        forward, backward = api.linear_forward_float64, api.linear_backward_float64
    with nogil:
        status = forward(m, k, n, &x[0, 0], &w[0, 0], &b[0], relu, 0.25, 7, &y[0, 0], NULL) or backward(
            m, k, n, &x[0, 0], &w[0, 0], relu, 0.25, &y[0, 0], NULL, &dy[0, 0], &dx[0, 0], &dw[0, 0], &db[0]
        )
    return status


def run_batch_norm(
    floating[:, ::1] x, floating[::1] gamma, floating[::1] beta, floating[:, ::1] dy, floating[:, ::1] y,
    floating[:, ::1] dx, floating[::1] dgamma, floating[::1] dbeta, double[:, ::1] statistics,
):
    cdef Py_ssize_t m = x.shape[0], n = x.shape[1]
    cdef int status
    if floating is float:
        forward, backward = api.batch_norm_forward_float32, api.batch_norm_backward_float32
    else:
        forward, backward = api.batch_norm_forward_float64, api.batch_norm_backward_float64
    with nogil:
        status = forward(
            m, n, 1, &x[0, 0], &gamma[0], &beta[0], NULL, NULL, 1, 0.9, 1e-5, &y[0, 0], &statistics[0, 0]
        ) or backward(
            m, n, 1, &x[0, 0], &gamma[0], &statistics[0, 0], 1, &dy[0, 0], &dx[0, 0], &dgamma[0], &dbeta[0]
        )
    return status


def run_loss(bint is_hinge, floating[:, ::1] scores, int64_t[::1] labels, floating[:, ::1] grad):
    """Returns the status and the loss."""
    cdef double loss = -1
    cdef int status
    if floating is float:
        function = api.hinge_loss_float32 if is_hinge else api.softmax_cross_entropy_float32
    else:
        function = api.hinge_loss_float64 if is_hinge else api.softmax_cross_entropy_float64
    with nogil:
        status = function(
            scores.shape[0], scores.shape[1], &scores[0, 0], &labels[0], NULL, is_hinge, &loss, &grad[0, 0]
        )
    return status, loss
