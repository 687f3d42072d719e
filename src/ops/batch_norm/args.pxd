# The arguments that batch norm's forward and backward passes share.

from math.channel_grid cimport ChannelGrid, make_channel_grid
from simd.vector cimport real

cdef struct BatchNormArgs:
    ChannelGrid grid
    bint training
    const real* x
    const real* gamma           # NULL means 1
    double* mean                # per channel; forward writes these two, and backward reads them
    double* inverse_std
    # NULL, or each row's repeat count, finite and at least 0; used in training. A row of weight 0 does
    # not affect any sum, and its dx is 0. dy must already include the weights.
    const double* row_weights
    bint is_input_distributed   # x is in several cores' caches, so that a smaller array is worth splitting


cdef inline BatchNormArgs make_batch_norm_args(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size, bint training, const real* x,
    const real* gamma, double* statistics,
) noexcept nogil:
    """`x` has shape (rows, channels, spatial_size), and `statistics` (2, channels)."""
    return BatchNormArgs(
        make_channel_grid(rows, channels, spatial_size), training, x, gamma, statistics,
        statistics + channels, NULL, False,
    )
