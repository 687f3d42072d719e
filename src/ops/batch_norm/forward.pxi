# Batch norm's forward pass: per-channel sums, then coefficients, then one pass that applies them with
# the post-ops. That pass subtracts the rounded mean first; its rounding error is folded into the shift.

from math.channel_grid cimport ChannelGrid
from math.lanes cimport zero
from math.random cimport get_segment_length
from ops.batch_norm.args cimport BatchNormArgs
from runtime.enums cimport RELU
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport (
    LANES, REAL_MAX, count_trailing_zeros, less, likely, load_partial, mask_to_bits, not_less_equal, real,
    splat, store_partial, store_wide, vec, vec_abs, vec_sqrt, widen,
)
# requires: math/post_ops.pxi ops/batch_norm/apply.pxi ops/batch_norm/statistics.pxi
# requires: ops/batch_norm/stripes.pxi

cdef struct NormForwardJob:
    const real* beta
    real* running_mean
    real* running_var
    double decay
    double eps
    PostOps post_ops
    real* y
    bint defers_output          # y is not written until all channels are known to be valid
    Py_ssize_t invalid_channel  # any invalid channel, or -1


cdef Py_ssize_t derive_training_coefficients(const Stripe* stripe, const NormForwardJob* job) noexcept nogil:
    """Follows `measure_channels`. Updates the running statistics. Returns an invalid channel, or -1."""
    cdef Range channels = stripe.channels
    cdef double* inverse_std = stripe.norm.inverse_std      # holds the variance at first
    if job.running_mean != NULL:
        update_running_statistic(
            channels, job.running_mean, get_coefficients(stripe, PREVIOUS_MEAN), job.decay, stripe.norm.mean,
            stripe.weights.total > 0,
        )
        update_running_statistic(
            channels, job.running_var, get_coefficients(stripe, PREVIOUS_VARIANCE), job.decay, inverse_std,
            stripe.weights.bessel_correction,
        )
    cdef Py_ssize_t channel = find_invalid_variance(stripe, inverse_std, job.running_mean != NULL)
    if channel >= 0:
        return channel
    cdef const real* gamma = stripe.norm.gamma
    cdef const real* beta = job.beta
    cdef const real* residual = get_coefficients(stripe, MEAN_RESIDUAL)
    cdef real* scale = get_coefficients(stripe, SCALE)
    cdef real* shift = get_coefficients(stripe, SHIFT)
    cdef double factor, eps = job.eps
    for channel in range(channels.start, channels.stop):
        inverse_std[channel] = 1 / sqrt(inverse_std[channel] + eps)
    for channel in range(channels.start, channels.stop):
        factor = (1 if gamma == NULL else gamma[channel]) * inverse_std[channel]
        scale[channel] = <real>factor
        shift[channel] = <real>((0 if beta == NULL else beta[channel]) - residual[channel] * factor)
    return -1


cdef inline void store_widened(double* destination, vec values, Py_ssize_t lane_count) noexcept nogil:
    cdef double lanes[LANES]
    if likely(lane_count >= LANES):
        store_wide(destination, widen(values))
    else:
        store_wide(lanes, widen(values))
        memcpy(destination, lanes, lane_count * sizeof(double))


cdef Py_ssize_t prepare_inference_coefficients(
    const Stripe* stripe, const NormForwardJob* job
) noexcept nogil:
    """Fills SCALE. Returns the first channel whose running statistics are invalid, or -1."""
    cdef BatchNormArgs norm = stripe.norm
    cdef Range channels = stripe.channels
    cdef const real* running_mean = job.running_mean
    cdef const real* running_var = job.running_var
    cdef real* scale = get_coefficients(stripe, SCALE)
    cdef vec mean, variance, factor, eps = splat(job.eps), largest = splat(REAL_MAX)
    cdef Py_ssize_t channel, lane_count
    cdef unsigned invalid_lanes
    for channel from channels.start <= channel < channels.stop by LANES:
        lane_count = channels.stop - channel
        mean = load_partial(running_mean + channel, lane_count)
        variance = load_partial(running_var + channel, lane_count)
        invalid_lanes = (
            mask_to_bits(not_less_equal(vec_abs(mean), largest))
            | mask_to_bits(not_less_equal(variance, largest)) | mask_to_bits(less(variance, zero()))
        )
        if invalid_lanes:
            return channel + count_trailing_zeros(invalid_lanes)
        factor = splat(1) / vec_sqrt(variance + eps)
        store_widened(norm.mean + channel, mean, lane_count)
        store_widened(norm.inverse_std + channel, factor, lane_count)
        if norm.gamma != NULL:
            factor = factor * load_partial(norm.gamma + channel, lane_count)
        store_partial(scale + channel, factor, lane_count)
    if job.beta == NULL:
        memset(get_coefficients(stripe, SHIFT) + channels.start, 0, get_range_size(channels) * sizeof(real))
    return -1


cdef inline Py_ssize_t prepare_coefficients(const Stripe* stripe, const NormForwardJob* job) noexcept nogil:
    if stripe.norm.training:
        measure_channels(stripe, job.eps, stripe.norm.inverse_std)
        return derive_training_coefficients(stripe, job)
    return prepare_inference_coefficients(stripe, job)


cdef void restore_running_statistics(const Stripe* all_channels, const NormForwardJob* job) noexcept nogil:
    cdef size_t size_bytes = all_channels.channels.stop * sizeof(real)
    if all_channels.norm.training and job.running_mean != NULL:
        memcpy(job.running_mean, get_coefficients(all_channels, PREVIOUS_MEAN), size_bytes)
        memcpy(job.running_var, get_coefficients(all_channels, PREVIOUS_VARIANCE), size_bytes)


cdef inline bint can_fuse_post_ops(const PostOps* post_ops, const ChannelGrid* grid) noexcept nogil:
    """Whether they are ReLU and dropout alone, within one segment of the random stream."""
    cdef Py_ssize_t size = grid.rows * grid.channels * grid.spatial_size
    return (
        post_ops.activation == RELU and post_ops.residual == NULL and post_ops.derivative == NULL
        and get_segment_length(post_ops.first_index, size) == size
    )


cdef void normalize_stripe(const Stripe* stripe, void* shared_job) noexcept nogil:
    cdef const NormForwardJob* job = <NormForwardJob*>shared_job
    cdef bint is_fused = can_fuse_post_ops(&job.post_ops, &stripe.norm.grid)
    cdef NormPass norm_pass = make_norm_pass(stripe, NORMALIZE_RELU_DROPOUT if is_fused else NORMALIZE, job.y)
    norm_pass.post_ops = job.post_ops
    if not stripe.norm.training:
        norm_pass.coefficients[<int>CENTER] = job.running_mean
        if job.beta != NULL:
            norm_pass.coefficients[<int>SHIFT] = job.beta
    apply_to_stripe(stripe, &norm_pass)


cdef void forward_stripe(const Stripe* stripe, void* shared_job) noexcept nogil:
    cdef NormForwardJob* job = <NormForwardJob*>shared_job
    cdef Py_ssize_t channel = prepare_coefficients(stripe, job)
    if channel >= 0:
        job.invalid_channel = channel
    elif not job.defers_output:
        normalize_stripe(stripe, job)


cdef Py_ssize_t run_norm_forward_job(
    Workspace* workspace, const BatchNormArgs* norm, NormForwardJob* job
) noexcept nogil:
    """Writes y = post_ops(gamma * (x - mean) / sqrt(variance + eps) + beta), of the shape of x.

    `beta` may be NULL, and so may the running statistics in training. Returns -1, or the first invalid
    channel; then the running statistics are unchanged, and `y` is unspecified.
    """
    cdef Py_ssize_t channel
    if norm.grid.rows == 0 or norm.grid.channels == 0 or norm.grid.spatial_size == 0:
        for channel in range(norm.grid.channels):
            norm.mean[channel] = norm.inverse_std[channel] = 0
        return -1
    cdef Stripe all_channels = make_full_stripe(workspace, norm)
    run_stripes(&all_channels, forward_stripe, job)
    if job.invalid_channel >= 0:
        # Tasks report their channels in any order, so search again for the first.
        restore_running_statistics(&all_channels, job)
        channel = prepare_coefficients(&all_channels, job)
        restore_running_statistics(&all_channels, job)
        return channel if channel >= 0 else job.invalid_channel
    if job.defers_output:
        run_stripes(&all_channels, normalize_stripe, job)
    return -1
