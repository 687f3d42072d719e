# Batch norm in training, on a batch whose rows are divided among replicas. It takes no row weights.
#
# Each replica publishes its own rows' statistics: their element count, then two values per channel.
# After a barrier, each merges those of all replicas in the same order, and writes its own rows.

from ops.batch_norm.args cimport BatchNormArgs
from ops.replica_group cimport ReplicaGroup, get_replica_partials, sum_replica_partials
from runtime.interface cimport Workspace
from simd.vector cimport real
# requires: math/channel_sum_kernels.pxi ops/batch_norm/apply.pxi ops/batch_norm/backward.pxi
# requires: ops/batch_norm/forward.pxi ops/batch_norm/statistics.pxi ops/batch_norm/stripes.pxi


cdef void publish_norm_moments(
    Workspace* workspace, const BatchNormArgs* norm, double eps, double* partials
) noexcept nogil:
    cdef Stripe stripe = make_full_stripe(workspace, norm)
    partials[0], stripe.norm.mean = stripe.weights.total, partials + 1
    measure_channels(&stripe, eps, partials + 1 + norm.grid.channels)


cdef Stripe make_merged_stripe(
    Workspace* workspace, const BatchNormArgs* norm, const ReplicaGroup* group
) noexcept nogil:
    """A stripe of the replica's rows, with the element count of all replicas."""
    cdef Stripe stripe = make_full_stripe(workspace, norm)
    stripe.weights.total = sum_replica_partials(group, 0)
    stripe.weights.bessel_correction = stripe.weights.total / (stripe.weights.total - 1)
    return stripe


cdef inline void split_merged_mean(const Stripe* stripe) noexcept nogil:
    cdef real* center = get_coefficients(stripe, CENTER)
    cdef real* residual = get_coefficients(stripe, MEAN_RESIDUAL)
    cdef const double* mean = stripe.norm.mean
    cdef Py_ssize_t channel
    for channel in range(stripe.channels.stop):
        center[channel] = <real>mean[channel]
        residual[channel] = <real>(mean[channel] - <real>mean[channel])


cdef void merge_norm_moments(const Stripe* stripe, const ReplicaGroup* group) noexcept nogil:
    """Chan's pairwise update. Like `measure_channels`, it leaves the variance in `inverse_std`."""
    cdef Py_ssize_t index, channel, channel_count = stripe.channels.stop
    cdef double* mean = stripe.norm.mean
    cdef double* variance = stripe.norm.inverse_std
    cdef const double* partials = get_replica_partials(group, 0)
    cdef double delta, fraction, count = partials[0]
    memcpy(mean, partials + 1, channel_count * sizeof(double))
    memcpy(variance, partials + 1 + channel_count, channel_count * sizeof(double))
    for index in range(1, group.count):
        partials = get_replica_partials(group, index)
        count += partials[0]
        fraction = partials[0] / count
        for channel in range(channel_count):
            delta = partials[1 + channel] - mean[channel]
            mean[channel] += fraction * delta
            variance[channel] = (
                (1 - fraction) * (variance[channel] + fraction * delta * delta)
                + fraction * partials[1 + channel_count + channel]
            )
    split_merged_mean(stripe)


cdef Py_ssize_t run_replica_norm_forward(
    Workspace* workspace, const BatchNormArgs* norm, const ReplicaGroup* group, NormForwardJob* job
) noexcept nogil:
    """`run_norm_forward_job` after `publish_norm_moments`. Replica 0 updates the running statistics."""
    if group.index:
        job.running_mean = job.running_var = NULL
    cdef Stripe stripe = make_merged_stripe(workspace, norm, group)
    merge_norm_moments(&stripe, group)
    cdef Py_ssize_t invalid_channel = derive_training_coefficients(&stripe, job)
    if invalid_channel >= 0:
        restore_running_statistics(&stripe, job)
    else:
        normalize_stripe(&stripe, job)
    return invalid_channel


cdef void publish_norm_gradients(
    Workspace* workspace, const BatchNormArgs* norm, const NormBackwardJob* job, double* partials
) noexcept nogil:
    """Also writes dgamma and dbeta, for the replica's own rows."""
    cdef Stripe stripe = make_full_stripe(workspace, norm)
    cdef Py_ssize_t channel, channel_count = norm.grid.channels
    cdef const double* inverse_std = norm.inverse_std
    cdef const real* residual = get_coefficients(&stripe, MEAN_RESIDUAL)
    cdef real* rounded_inverse_std = get_coefficients(&stripe, SLOPE)
    split_merged_mean(&stripe)
    for channel in range(channel_count):
        rounded_inverse_std[channel] = <real>inverse_std[channel]
    memset(get_coefficients(&stripe, DY_CENTER), 0, channel_count * sizeof(real))
    cdef const double* sums = sum_stripe(&stripe, COVARIANCE, job.dy, job.activation_gradient)
    cdef const double* products = sums + norm.grid.stride
    cdef double* dbeta = partials + 1
    cdef double* dgamma = dbeta + channel_count
    partials[0] = stripe.weights.total
    for channel in range(channel_count):
        dbeta[channel] = sums[channel]
        dgamma[channel] = products[channel] - residual[channel] * inverse_std[channel] * sums[channel]
    copy_channel_sums(stripe.channels, dgamma, job.dgamma)
    copy_channel_sums(stripe.channels, dbeta, job.dbeta)


cdef void run_replica_norm_backward(
    Workspace* workspace, const BatchNormArgs* norm, const ReplicaGroup* group, const NormBackwardJob* job
) noexcept nogil:
    """Writes dx, after `publish_norm_gradients`."""
    cdef Stripe stripe = make_merged_stripe(workspace, norm, group)
    cdef Py_ssize_t index, i, channel_count = norm.grid.channels
    cdef double* sums = <double*>stripe.shared
    cdef const double* partials
    memcpy(sums, get_replica_partials(group, 0) + 1, 2 * channel_count * sizeof(double))
    for index in range(1, group.count):
        partials = get_replica_partials(group, index)
        for i in range(2 * channel_count):
            sums[i] += partials[1 + i]
    split_merged_mean(&stripe)
    apply_norm_gradient(&stripe, job, sums, sums + channel_count)
