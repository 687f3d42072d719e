# Batch norm's backward pass: per-channel sums of dy and dy * normalized x, then one pass for dx.

from math.activation_gradient cimport ActivationGradient
from ops.batch_norm.args cimport BatchNormArgs
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport real
# requires: math/channel_sum_kernels.pxi ops/batch_norm/apply.pxi ops/batch_norm/statistics.pxi
# requires: ops/batch_norm/stripes.pxi

cdef struct NormBackwardJob:
    const real* dy
    ActivationGradient activation_gradient
    real* dx
    real* dgamma
    real* dbeta


cdef double* sum_norm_gradients(const Stripe* stripe, const NormBackwardJob* job) noexcept nogil:
    """Returns the gradients of beta and gamma, of shape (2, grid.stride)."""
    cdef Range channels = stripe.channels
    cdef const double* inverse_std = stripe.norm.inverse_std
    cdef const real* residual = get_coefficients(stripe, MEAN_RESIDUAL)
    cdef real* dy_center = get_coefficients(stripe, DY_CENTER)
    cdef real* rounded_inverse_std = get_coefficients(stripe, SLOPE)
    cdef bint is_weighted = stripe.norm.row_weights != NULL
    cdef Py_ssize_t channel
    split_saved_mean(stripe)
    for channel in range(channels.start, channels.stop):
        rounded_inverse_std[channel] = <real>inverse_std[channel]
    # Where the normalized values sum to 0, a constant can be subtracted from dy without changing dgamma.
    if stripe.norm.training and not is_weighted:
        estimate_centers(stripe, job.dy, job.activation_gradient, dy_center)
    else:
        memset(dy_center + channels.start, 0, get_range_size(channels) * sizeof(real))
    cdef double* dbeta = sum_stripe(
        stripe, MASKED_COVARIANCE if is_weighted else COVARIANCE, job.dy, job.activation_gradient
    )
    cdef double* dgamma = dbeta + stripe.norm.grid.stride
    cdef double count = stripe.weights.total
    for channel in range(channels.start, channels.stop):
        dgamma[channel] -= residual[channel] * inverse_std[channel] * dbeta[channel]
        dbeta[channel] += count * dy_center[channel]
    return dbeta


cdef inline void copy_channel_sums(Range channels, const double* sums, real* result) noexcept nogil:
    cdef Py_ssize_t channel
    if result != NULL:
        for channel in range(channels.start, channels.stop):
            result[channel] = <real>sums[channel]


cdef void apply_norm_gradient(
    const Stripe* stripe, const NormBackwardJob* job, const double* dbeta, const double* dgamma
) noexcept nogil:
    """Writes dx. CENTER and MEAN_RESIDUAL hold the mean."""
    cdef Range channels = stripe.channels
    cdef const real* gamma = stripe.norm.gamma
    cdef const double* inverse_std = stripe.norm.inverse_std
    cdef const real* residual = get_coefficients(stripe, MEAN_RESIDUAL)
    cdef real* scale = get_coefficients(stripe, SCALE)
    cdef real* shift = get_coefficients(stripe, SHIFT)
    cdef real* dy_center = get_coefficients(stripe, DY_CENTER)
    cdef real* slope = get_coefficients(stripe, SLOPE)
    cdef double dy_mean, inverse_total = get_inverse_total_weight(stripe)
    cdef Py_ssize_t channel
    for channel in range(channels.start, channels.stop):
        scale[channel] = <real>((1 if gamma == NULL else gamma[channel]) * inverse_std[channel])
    for channel in range(channels.start, channels.stop):
        slope[channel] = <real>(-dgamma[channel] * inverse_total * inverse_std[channel])
    for channel in range(channels.start, channels.stop):
        dy_mean = dbeta[channel] * inverse_total
        shift[channel] = <real>((<real>dy_mean - dy_mean) - <double>residual[channel] * slope[channel])
        dy_center[channel] = <real>dy_mean
    cdef NormPass norm_pass = make_norm_pass(stripe, TRAINING_GRADIENT, job.dx)
    if not stripe.norm.training:
        norm_pass.formula = INFERENCE_GRADIENT
    elif stripe.norm.row_weights != NULL:
        norm_pass.formula = WEIGHTED_GRADIENT
    norm_pass.dy, norm_pass.activation_gradient = job.dy, job.activation_gradient
    apply_to_stripe(stripe, &norm_pass)


cdef void backward_stripe(const Stripe* stripe, void* shared_job) noexcept nogil:
    cdef const NormBackwardJob* job = <NormBackwardJob*>shared_job
    cdef double* dbeta = sum_norm_gradients(stripe, job)
    cdef double* dgamma = dbeta + stripe.norm.grid.stride
    copy_channel_sums(stripe.channels, dgamma, job.dgamma)
    copy_channel_sums(stripe.channels, dbeta, job.dbeta)
    if job.dx != NULL:
        apply_norm_gradient(stripe, job, dbeta, dgamma)


cdef void run_batch_norm_backward(
    Workspace* workspace, const BatchNormArgs* norm, const real* dy, ActivationGradient activation_gradient,
    real* dx, real* dgamma, real* dbeta,
) noexcept nogil:
    """Writes each gradient that is not NULL. `dx` has the shape of x, and may be `dy`."""
    cdef Py_ssize_t channel
    if norm.grid.rows == 0 or norm.grid.channels == 0 or norm.grid.spatial_size == 0:
        for channel in range(norm.grid.channels):
            if dgamma != NULL:
                dgamma[channel] = 0
            if dbeta != NULL:
                dbeta[channel] = 0
        return
    cdef Stripe all_channels = make_full_stripe(workspace, norm)
    cdef NormBackwardJob job = NormBackwardJob(dy, activation_gradient, dx, dgamma, dbeta)
    run_stripes(&all_channels, backward_stripe, &job)
