# The gradient of the post-ops, applied while dy is loaded.

from math.cache_policy cimport CachePolicy, prefetch_source
from math.lanes cimport zero
from runtime.enums cimport Activation, IDENTITY, LEAKY_RELU_OUTPUT, RELU, SAVED_DERIVATIVE, TANH
from simd.vector cimport (
    likely, load_partial, not_equal, not_less_equal, real, splat, vec, vec_select, zero_unless,
)

# The activation and dropout derivative, computed from `output`.
cdef struct ActivationGradient:
    Activation activation           # a member of the enum, not any row of the table
    const real* output              # y, or the saved derivative
    real scale                      # RELU's dropout scale, or LEAKY_RELU_OUTPUT's slope


cdef inline ActivationGradient make_identity_gradient() noexcept nogil:
    return ActivationGradient(IDENTITY, NULL, 1)


cdef inline vec multiply_by_derivative(Activation activation, vec dy, vec y, vec scale) noexcept nogil:
    if likely(activation == RELU):
        return zero_unless(not_less_equal(y, zero()), dy * scale)
    if activation == SAVED_DERIVATIVE:
        return zero_unless(not_equal(y, zero()), dy * y)
    if activation == LEAKY_RELU_OUTPUT:
        return vec_select(not_less_equal(y, zero()), dy, dy * scale)
    return dy * ((splat(1) - y) * (splat(1) + y if activation == TANH else y))


cdef inline vec load_gradient(
    const real* dy, const ActivationGradient* activation_gradient, Py_ssize_t index, Py_ssize_t count
) noexcept nogil:
    if activation_gradient.activation == IDENTITY:
        return load_partial(dy + index, count)
    return multiply_by_derivative(
        activation_gradient.activation, load_partial(dy + index, count),
        load_partial(activation_gradient.output + index, count), splat(activation_gradient.scale)
    )


cdef inline void prefetch_gradient(
    CachePolicy cache_policy, const real* dy, const ActivationGradient* activation_gradient, Py_ssize_t index
) noexcept nogil:
    prefetch_source(cache_policy, dy + index)
    if activation_gradient.activation != IDENTITY:
        prefetch_source(cache_policy, activation_gradient.output + index)
