# Batch norm's parallelization.
#
# With few wide rows, each task takes a stripe of the channels. It sums them, computes their
# coefficients and applies those while the stripe is in its cache, with no barrier. Otherwise all
# channels form one stripe, and each pass is partitioned by rows. Stripes of large planes are 5-15%
# slower than that, because their contiguous runs are short.

from libc.float cimport DBL_MIN

from math.activation_gradient cimport ActivationGradient, make_identity_gradient
from math.cache_policy cimport CACHE_DEFAULT, CACHE_PREFETCH, CACHE_STREAM, choose_cache_policy, should_stream
from math.channel_grid cimport (
    ChannelGrid, MIN_SPLIT_ROWS, get_channel_alignment, get_channel_sums_bytes, make_grid_tasks,
    partition_grid,
)
from ops.batch_norm.args cimport BatchNormArgs
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, TaskSet, ceil_div, get_range_size, partition_range, run_parallel
from simd.vector cimport LANES, real
# requires: math/channel_sum_kernels.pxi math/channel_sums.pxi math/post_ops.pxi ops/batch_norm/apply.pxi

cdef enum:
    MIN_STRIPE_BYTES = 4096     # of a row: within a page, one core prefetches another's lines
    MAX_STRIPE_ROWS = 256
    MAX_NARROW_STRIPE_ROWS = 96     # up to here, serial per-channel work costs more than that prefetching
    MIN_NARROW_STRIPE_BYTES = 1408
    NARROW_STRIPE_COUNT = 4
    MIN_STRIPE_CHANNELS = 512   # with so few rows that the per-channel work dominates

cdef struct RowWeightSummary:
    double scale                # the reciprocal of the largest weight, against overflow
    double total                # of the scaled weights of one channel's elements
    double bessel_correction    # makes the variance unbiased; 0 if there is only one effective sample
    Py_ssize_t heaviest_row

cdef struct Stripe:
    BatchNormArgs norm
    RowWeightSummary weights
    Range channels
    char* shared
    Workspace* workspace        # NULL inside a task

ctypedef void (*StripeFunction)(const Stripe* stripe, void* job) noexcept nogil

cdef struct StripeJob:
    const Stripe* all_channels
    Py_ssize_t stripe_count
    StripeFunction function
    void* job


cdef Py_ssize_t count_stripes(const ChannelGrid* grid) noexcept nogil:
    """Whether this exceeds 1 decides the summation order, so it does not depend on the thread count."""
    cdef Py_ssize_t count = 1
    if grid.spatial_size == 1 and grid.rows <= MAX_STRIPE_ROWS:
        count = grid.channels * sizeof(real) // MIN_STRIPE_BYTES
    if grid.spatial_size == 1 and grid.rows <= MAX_NARROW_STRIPE_ROWS:
        if grid.channels * sizeof(real) >= NARROW_STRIPE_COUNT * MIN_NARROW_STRIPE_BYTES:
            count = max(count, <Py_ssize_t>NARROW_STRIPE_COUNT)
    if grid.rows < MIN_SPLIT_ROWS and grid.chunks == 1:
        count = max(count, grid.channels // MIN_STRIPE_CHANNELS)
    return max(1, count)


cdef inline real* get_coefficients(const Stripe* stripe, Coefficient index) noexcept nogil:
    cdef const ChannelGrid* grid = &stripe.norm.grid
    return <real*>(stripe.shared + get_channel_sums_bytes(grid)) + index * get_coefficient_stride(grid)


cdef RowWeightSummary summarize_row_weights(const BatchNormArgs* norm) noexcept nogil:
    """The correction uses Kish's effective sample size, which does not depend on the weights' scale."""
    cdef RowWeightSummary summary = RowWeightSummary(1, norm.grid.rows, 0, 0)
    cdef const double* weights = norm.row_weights
    cdef double weight, squares = norm.grid.rows
    cdef Py_ssize_t row
    if weights != NULL and norm.grid.rows:
        for row in range(norm.grid.rows):
            if weights[row] > weights[summary.heaviest_row]:
                summary.heaviest_row = row
        summary.scale = 1 / max(weights[summary.heaviest_row], DBL_MIN)
        summary.total = squares = 0
        for row in range(norm.grid.rows):
            weight = weights[row] * summary.scale
            summary.total += weight
            squares += weight * weight
    summary.total *= norm.grid.spatial_size
    cdef double sample_size = summary.total * summary.total / (squares * norm.grid.spatial_size)
    if sample_size > 1 + 1e-9:
        summary.bessel_correction = sample_size / (sample_size - 1)
    return summary


cdef inline double get_inverse_total_weight(const Stripe* stripe) noexcept nogil:
    return 1 / stripe.weights.total if stripe.weights.total > 0 else 0


cdef Stripe make_full_stripe(Workspace* workspace, const BatchNormArgs* norm) noexcept nogil:
    cdef Stripe stripe
    stripe.norm = norm[0]
    if not norm.training:
        stripe.norm.row_weights = NULL
    stripe.weights = summarize_row_weights(&stripe.norm)
    stripe.channels = Range(0, norm.grid.channels)
    stripe.shared, stripe.workspace = workspace.shared, workspace
    cdef ChannelGrid* grid = &stripe.norm.grid
    cdef double row_vectors = ceil_div(grid.channels, LANES), cycles = 0
    if grid.spatial_size != 1:
        row_vectors = <double>grid.channels * ceil_div(grid.spatial_size, LANES)
    if count_stripes(grid) > 1:
        cycles = grid.channels * (50.0 if grid.spatial_size != 1 else 8.0 if norm.training else 2.0)
    cycles += (12 if norm.is_input_distributed else 5) * row_vectors * grid.rows
    partition_grid(workspace, grid, cycles)
    return stripe


cdef void stripe_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const StripeJob* job = <StripeJob*>shared_job
    cdef Stripe stripe = job.all_channels[0]
    stripe.channels = partition_range(
        stripe.channels.stop, get_channel_alignment(&stripe.norm.grid), job.stripe_count, index
    )
    stripe.workspace = NULL
    stripe.norm.grid.prefetches = False
    if get_range_size(stripe.channels) > 0:
        job.function(&stripe, job.job)


cdef void run_stripes(const Stripe* all_channels, StripeFunction function, void* job) noexcept nogil:
    cdef Py_ssize_t count = count_stripes(&all_channels.norm.grid)
    cdef int threads = all_channels.norm.grid.threads
    if count == 1:
        function(all_channels, job)
        return
    cdef StripeJob stripes = StripeJob(all_channels, max(count - count % threads, threads), function, job)
    run_parallel(all_channels.workspace, TaskSet(stripe_task, &stripes, stripes.stripe_count), threads)


cdef double* sum_stripe(
    const Stripe* stripe, ChannelSumKind kind, const real* dy, ActivationGradient activation_gradient
) noexcept nogil:
    """Returns (2, grid.stride) sums around CENTER. Covariances use DY_CENTER, and SLOPE as 1 / std."""
    cdef ChannelTerms terms = ChannelTerms(
        get_coefficients(stripe, CENTER), get_coefficients(stripe, DY_CENTER),
        get_coefficients(stripe, SLOPE), stripe.norm.row_weights, stripe.weights.scale,
    )
    cdef ChannelSums job = ChannelSums(
        kind, stripe.norm.grid, stripe.norm.x, dy, activation_gradient, &terms, <double*>stripe.shared
    )
    if stripe.workspace != NULL:
        sum_channels(stripe.workspace, &job)
    else:
        job.grid.chunks = 1
        sum_chunk(&job, 0, stripe.channels)
    return job.sums


cdef NormPass make_norm_pass(const Stripe* stripe, NormFormula formula, real* result) noexcept nogil:
    cdef NormPass job
    cdef int index
    job.formula, job.grid, job.x, job.result = formula, stripe.norm.grid, stripe.norm.x, result
    job.fold_rows = 1
    job.dy, job.activation_gradient, job.post_ops = NULL, make_identity_gradient(), make_identity_post_ops()
    for index in range(<int>MEAN_RESIDUAL):
        job.coefficients[index] = get_coefficients(stripe, <Coefficient>index)
    job.row_weights = stripe.norm.row_weights
    job.weight_scale = stripe.weights.scale
    job.cache_policy = CACHE_DEFAULT
    return job


cdef void apply_to_stripe(const Stripe* stripe, NormPass* job) noexcept nogil:
    cdef ChannelGrid* grid = &job.grid
    cdef bint claims_lines
    cdef Py_ssize_t size = grid.rows * grid.channels * grid.spatial_size
    job.cache_policy = choose_cache_policy(job.result, size, job.dy)
    if stripe.norm.training and should_stream(job.result, size, job.dy, 3):
        job.cache_policy = CACHE_STREAM
    if job.cache_policy == CACHE_STREAM and job.formula == NORMALIZE and has_post_ops(&job.post_ops):
        job.cache_policy = CACHE_PREFETCH       # the post-ops read the result
    elif grid.spatial_size == 1 and not grid.prefetches:
        # With several threads, another core may hold the lines of a result that fits in L2.
        claims_lines = grid.threads > 1 and stripe.workspace != NULL and job.cache_policy == CACHE_DEFAULT
        job.cache_policy = CACHE_PREFETCH if claims_lines else CACHE_DEFAULT
    if stripe.workspace == NULL:
        apply_to_block(job, Range(0, grid.rows), stripe.channels)
        return
    fold_coefficients(job, get_coefficients(stripe, CENTER))
    run_parallel(stripe.workspace, make_grid_tasks(grid, norm_pass_task, job), grid.threads)
