# fastnn's kernels as C functions that need no GIL.
#
# Arrays are C-contiguous and aligned to their element size. An output must not overlap another array,
# except where stated. Every function is thread-safe, and returns a status code.

from libc.stdint cimport int64_t, uint64_t

cdef enum:
    STATUS_OK = 0
    STATUS_INVALID_ARGUMENT = 1     # a size, a scalar or a NULL pointer; nothing was written
    STATUS_INVALID_DATA = 2         # an array's value; nothing but `statistics` was written
    STATUS_OUT_OF_MEMORY = 3        # nothing was written

cdef enum:
    ACTIVATION_IDENTITY = 0
    ACTIVATION_RELU = 1
    ACTIVATION_TANH = 2
    ACTIVATION_LOGISTIC = 3
    ACTIVATION_GELU = 4
    ACTIVATION_GELU_TANH = 5
    ACTIVATION_SILU = 6
    ACTIVATION_LEAKY_RELU = 7
    ACTIVATION_ELU = 8
    ACTIVATION_SELU = 9
    ACTIVATION_SOFTPLUS = 10
    ACTIVATION_MISH = 11

# y = dropout(activation(x @ w + bias)), with the mask that `fastnn.dropout` draws for `seed`.
#   x (rows, in_features); w (in_features, out_features); bias (out_features,) or NULL
#   y (rows, out_features); derivative: NULL, or an output of y's shape for `linear_backward`
cdef int linear_forward_float32(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, const float* x, const float* w,
    const float* bias, int activation, double drop_prob, uint64_t seed, float* y, float* derivative,
) noexcept nogil
cdef int linear_forward_float64(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, const double* x, const double* w,
    const double* bias, int activation, double drop_prob, uint64_t seed, double* y, double* derivative,
) noexcept nogil

# The gradients of `linear_forward`, given its arguments and outputs, and dy (rows, out_features).
# `derivative` may be NULL for ReLU, and for identity, tanh and logistic without dropout. `y` is read only
# then, and never for identity. Each of dx, dw and db has its input's shape, or is NULL.
cdef int linear_backward_float32(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, const float* x, const float* w,
    int activation, double drop_prob, const float* y, const float* derivative, const float* dy, float* dx,
    float* dw, float* db,
) noexcept nogil
cdef int linear_backward_float64(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, const double* x, const double* w,
    int activation, double drop_prob, const double* y, const double* derivative, const double* dy, double* dx,
    double* dw, double* db,
) noexcept nogil

# y = gamma * (x - mean) / sqrt(variance + eps) + beta, per channel.
#   x, y (rows, channels, spatial_size); gamma, beta (channels,), or NULL for 1 and 0
#   running_mean, running_var (channels,): read if `training` is 0; otherwise both NULL, or updated to
#       decay * old + (1 - decay) * batch, with the unbiased variance
#   statistics (2, channels): an output for `batch_norm_backward`
# Training needs two values per channel. STATUS_INVALID_DATA means that a running statistic is, or would
# become, non-finite or out of range.
cdef int batch_norm_forward_float32(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size, const float* x, const float* gamma,
    const float* beta, float* running_mean, float* running_var, int training, double decay, double eps,
    float* y, double* statistics,
) noexcept nogil
cdef int batch_norm_forward_float64(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size, const double* x, const double* gamma,
    const double* beta, double* running_mean, double* running_var, int training, double decay, double eps,
    double* y, double* statistics,
) noexcept nogil

# The gradients of `batch_norm_forward`, given its arguments and `statistics`, and dy of x's shape.
# Each of dx, dgamma and dbeta has its input's shape, or is NULL. dx may be dy.
cdef int batch_norm_backward_float32(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size, const float* x, const float* gamma,
    const double* statistics, int training, const float* dy, float* dx, float* dgamma, float* dbeta,
) noexcept nogil
cdef int batch_norm_backward_float64(
    Py_ssize_t rows, Py_ssize_t channels, Py_ssize_t spatial_size, const double* x, const double* gamma,
    const double* statistics, int training, const double* dy, double* dx, double* dgamma, double* dbeta,
) noexcept nogil

# The weighted mean of the rows' cross-entropy, and its gradient.
#   scores (rows, classes); labels (rows,); sample_weight (rows,) or NULL
#   loss: one value; grad: NULL, or of the scores' shape, and it may be `scores`
# STATUS_INVALID_DATA means a label out of range, or a weight that is negative or not finite.
cdef int softmax_cross_entropy_float32(
    Py_ssize_t rows, Py_ssize_t classes, const float* scores, const int64_t* labels,
    const double* sample_weight, double label_smoothing, double* loss, float* grad,
) noexcept nogil
cdef int softmax_cross_entropy_float64(
    Py_ssize_t rows, Py_ssize_t classes, const double* scores, const int64_t* labels,
    const double* sample_weight, double label_smoothing, double* loss, double* grad,
) noexcept nogil

# As `softmax_cross_entropy`, for the sum over wrong classes of max(0, score - label's score + margin).
cdef int hinge_loss_float32(
    Py_ssize_t rows, Py_ssize_t classes, const float* scores, const int64_t* labels,
    const double* sample_weight, double margin, double* loss, float* grad,
) noexcept nogil
cdef int hinge_loss_float64(
    Py_ssize_t rows, Py_ssize_t classes, const double* scores, const int64_t* labels,
    const double* sample_weight, double margin, double* loss, double* grad,
) noexcept nogil
