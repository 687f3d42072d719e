# Each channel's mean and variance.
#
# One pass sums the deviations from an estimate of the mean, so a large mean cancels exactly and a
# constant channel has variance 0. Where the estimate was poor or the squares overflowed, a second pass
# in float64 replaces that channel's result.

from math.activation_gradient cimport ActivationGradient, load_gradient, make_identity_gradient
from math.channel_grid cimport ChannelGrid
from math.lanes cimport zero
from runtime.parallel cimport Range
from simd.vector cimport (
    IS_FLOAT32, LANES, REAL_MAX, less, real, splat, store_partial, vec, vec_abs, vec_max, vec_min,
    zero_unless,
)
# requires: math/channel_sum_kernels.pxi ops/batch_norm/apply.pxi ops/batch_norm/stripes.pxi

cdef enum:
    SAMPLE_COUNT = 4


cdef inline void get_sample_offsets(const Stripe* stripe, Py_ssize_t* offsets) noexcept nogil:
    """The flat indices of SAMPLE_COUNT evenly spaced elements of channel 0."""
    cdef const ChannelGrid* grid = &stripe.norm.grid
    cdef Py_ssize_t i, row
    for i in range(SAMPLE_COUNT):
        row = (grid.rows - 1) * i // (SAMPLE_COUNT - 1)
        if stripe.norm.row_weights != NULL:
            row = stripe.weights.heaviest_row
        offsets[i] = row * grid.channels * grid.spatial_size
        offsets[i] += (grid.spatial_size - 1) * i // (SAMPLE_COUNT - 1)


cdef inline void load_samples(
    const Stripe* stripe, const real* values, const ActivationGradient* activation_gradient,
    const Py_ssize_t* offsets, Py_ssize_t channel, Py_ssize_t lane_count, vec* samples,
) noexcept nogil:
    cdef int i
    for i in range(SAMPLE_COUNT):
        samples[i] = load_gradient(
            values, activation_gradient, offsets[i] + channel * stripe.norm.grid.spatial_size, lane_count
        )


cdef void estimate_centers(
    const Stripe* stripe, const real* dy, ActivationGradient activation_gradient, real* centers
) noexcept nogil:
    """Writes each channel's sample mean of x, or with `dy` its sample nearest to 0.

    The latter is 0 unless the samples are tightly clustered: an inexact subtraction biases the sum.
    """
    cdef Py_ssize_t offsets[SAMPLE_COUNT]
    cdef vec samples[SAMPLE_COUNT]
    cdef vec center, low, high, quarter = splat(0.25)
    cdef Py_ssize_t channel, lane_count, step = LANES if stripe.norm.grid.spatial_size == 1 else 1
    get_sample_offsets(stripe, offsets)
    for channel from stripe.channels.start <= channel < stripe.channels.stop by step:
        lane_count = min(step, stripe.channels.stop - channel)
        if dy == NULL:
            load_samples(stripe, stripe.norm.x, &activation_gradient, offsets, channel, lane_count, samples)
            center = samples[0] * quarter + samples[1] * quarter
            center = center + (samples[2] * quarter + samples[3] * quarter)
        else:
            load_samples(stripe, dy, &activation_gradient, offsets, channel, lane_count, samples)
            low = vec_min(vec_min(samples[0], samples[1]), vec_min(samples[2], samples[3]))
            high = vec_max(vec_max(samples[0], samples[1]), vec_max(samples[2], samples[3]))
            center = vec_max(low, vec_min(high, zero()))
            center = zero_unless(less(high - low, vec_abs(center) * splat(0.125)), center)
        store_partial(centers + channel, center, lane_count)


cdef inline bint is_inaccurate(double offset, double variance, double max_ratio) noexcept nogil:
    """Whether the variance overflowed, or lost digits to a center that is `offset` from the mean."""
    return not ((offset * offset <= max_ratio * variance) & (variance < INFINITY))


cdef void measure_channels(const Stripe* stripe, double eps, double* variance) noexcept nogil:
    """Writes the mean and the biased variance, and splits the mean into CENTER and MEAN_RESIDUAL."""
    cdef real* center = get_coefficients(stripe, CENTER)
    cdef real* residual = get_coefficients(stripe, MEAN_RESIDUAL)
    cdef double* mean = stripe.norm.mean        # holds mean - center until the last loop
    cdef Range channels = stripe.channels
    cdef Py_ssize_t channel, inaccurate_count = 0
    # Squares that underflow in float32 matter only beside a tiny eps.
    cdef bint sums_in_float64 = (
        stripe.norm.row_weights != NULL or stripe.norm.grid.spatial_size != 1 or eps < 1e-25
    )
    cdef double offset, exact_mean, max_ratio = 65536 if IS_FLOAT32 and sums_in_float64 else 8
    cdef double inverse_total = get_inverse_total_weight(stripe)
    estimate_centers(stripe, NULL, make_identity_gradient(), center)
    cdef const double* sums = sum_stripe(
        stripe, WEIGHTED_MOMENTS if sums_in_float64 else MOMENTS, NULL, make_identity_gradient()
    )
    cdef const double* squares = sums + stripe.norm.grid.stride
    for channel in range(channels.start, channels.stop):
        offset = mean[channel] = sums[channel] * inverse_total
        variance[channel] = squares[channel] * inverse_total - offset * offset
        inaccurate_count += is_inaccurate(offset, variance[channel], max_ratio)
    if inaccurate_count:
        # Only those channels change, so that no result depends on the stripe's other channels.
        for channel in range(channels.start, channels.stop):
            if is_inaccurate(mean[channel], variance[channel], max_ratio) and fabs(mean[channel]) < INFINITY:
                center[channel] = <real>(center[channel] + mean[channel])
        sum_stripe(stripe, WEIGHTED_MOMENTS, NULL, make_identity_gradient())
        for channel in range(channels.start, channels.stop):
            if is_inaccurate(mean[channel], variance[channel], max_ratio):
                offset = mean[channel] = sums[channel] * inverse_total
                variance[channel] = squares[channel] * inverse_total - offset * offset
                if variance[channel] < 0:
                    variance[channel] = 0
    for channel in range(channels.start, channels.stop):
        offset = mean[channel]
        exact_mean = center[channel] + offset
        residual[channel] = <real>((center[channel] - <double><real>exact_mean) + offset)
        center[channel] = <real>exact_mean
        mean[channel] = exact_mean


cdef inline bint is_mean_dominant(double mean, double inverse_std) noexcept nogil:
    return fabs(mean) * inverse_std > 16


cdef void split_saved_mean(const Stripe* stripe) noexcept nogil:
    """Fills CENTER and MEAN_RESIDUAL from the mean that the forward pass saved."""
    cdef real* center = get_coefficients(stripe, CENTER)
    cdef real* residual = get_coefficients(stripe, MEAN_RESIDUAL)
    cdef const double* mean = stripe.norm.mean
    cdef const double* inverse_std = stripe.norm.inverse_std
    cdef Range channels = stripe.channels
    cdef Py_ssize_t channel, dominant_count = 0
    for channel in range(channels.start, channels.stop):
        center[channel] = <real>mean[channel]
        residual[channel] = <real>(mean[channel] - center[channel])
        dominant_count += is_mean_dominant(mean[channel], inverse_std[channel])
    if IS_FLOAT32 or not (dominant_count and stripe.norm.training):
        return
    # A float64 mean is saved without its rounding error, which matters if it far exceeds the std.
    cdef const double* sums = sum_stripe(stripe, WEIGHTED_MOMENTS, NULL, make_identity_gradient())
    for channel in range(channels.start, channels.stop):
        if is_mean_dominant(mean[channel], inverse_std[channel]):
            residual[channel] = sums[channel] * get_inverse_total_weight(stripe)


cdef Py_ssize_t find_invalid_variance(
    const Stripe* stripe, const double* variance, bint has_running_statistics
) noexcept nogil:
    """Returns the first channel whose variance is out of range, or -1.

    A variance must fit in the running variance. Without one, NaN and inf inputs give NaN outputs, and
    it suffices that x - mean cannot overflow.
    """
    cdef double limit = REAL_MAX / 2
    if IS_FLOAT32 and not has_running_statistics:
        limit = limit * limit / max(stripe.weights.total, 1.0)
    cdef Py_ssize_t channel, invalid_count = 0
    for channel in range(stripe.channels.start, stripe.channels.stop):
        invalid_count += not variance[channel] <= limit
    if invalid_count:
        for channel in range(stripe.channels.start, stripe.channels.stop):
            if not variance[channel] <= limit:
                if has_running_statistics or fabs(stripe.norm.mean[channel]) <= REAL_MAX:
                    return channel
    return -1


cdef inline void update_running_statistic(
    Range channels, real* running, real* previous, double decay, const double* batch, double correction
) noexcept nogil:
    """Saves `running` in `previous`. A `correction` of 0 leaves `running` unchanged."""
    cdef Py_ssize_t channel
    cdef real before
    if correction == 0:
        decay = 1
    for channel in range(channels.start, channels.stop):
        before = previous[channel] = running[channel]
        running[channel] = <real>(decay * before + (1 - decay) * correction * batch[channel])
