# Post-ops, applied to an operator's result z while it is in L1: y = dropout(activation(z)) + residual.

from math.activation_gradient cimport ActivationGradient, make_identity_gradient
from math.activations cimport evaluate_relu
from math.cache_policy cimport (
    CACHE_DEFAULT, CACHE_PREFETCH, CACHE_STREAM, CachePolicy, prefetch_source, store_result,
)
from math.lanes cimport zero
from math.random cimport (
    RandomStream, generate_random_bits, get_segment_length, make_random_stream, splitmix64,
)
from runtime.enums cimport Activation, IDENTITY, RELU, SAVED_DERIVATIVE
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport (
    LANES, load_partial, mask, mask_first_lanes, real, splat, splat_word, store_partial, vec, words,
    words_less, zero_unless,
)
# requires: math/activation_table.pxi

cdef enum:
    POST_OPS_BLOCK_SIZE = 1024      # elements per pass, where post-ops take two passes

# `residual` and `derivative` are indexed by the output's flat index. Either may be NULL; neither is y.
cdef struct PostOps:
    Activation activation
    real activation_parameter
    uint64_t drop_threshold         # how many of the 2**32 random values drop an element
    uint64_t hashed_seed
    real scale                      # factor for the elements that are kept
    const real* residual
    real* derivative                # receives activation'(z) * mask * scale
    uint64_t first_index            # added to the flat index for the dropout mask


cdef inline PostOps make_post_ops(
    Activation activation, double drop_prob, double scale, uint64_t seed
) noexcept nogil:
    """With the activation's default parameter, no residual and no saved derivative."""
    return PostOps(
        activation, activation_table[<int>activation].default_parameter,
        <uint64_t>(drop_prob * 4294967296.0 + 0.5), splitmix64(seed), scale, NULL, NULL, 0,
    )


cdef inline PostOps make_identity_post_ops() noexcept nogil:
    return PostOps(IDENTITY, 0, 0, 0, 1, NULL, NULL, 0)


cdef inline PostOps offset_post_ops(PostOps post_ops, Py_ssize_t first_flat_index) noexcept nogil:
    """The post-ops of the slice of the output that starts at `first_flat_index`."""
    post_ops.first_index += first_flat_index
    if post_ops.residual != NULL:
        post_ops.residual += first_flat_index
    if post_ops.derivative != NULL:
        post_ops.derivative += first_flat_index
    return post_ops


cdef inline bint has_scale_or_residual(const PostOps* post_ops) noexcept nogil:
    return post_ops.drop_threshold != 0 or post_ops.scale != 1 or post_ops.residual != NULL


cdef inline bint has_post_ops(const PostOps* post_ops) noexcept nogil:
    return post_ops.activation != IDENTITY or has_scale_or_residual(post_ops) or post_ops.derivative != NULL


cdef inline ActivationGradient get_activation_gradient(const PostOps* post_ops, const real* y) noexcept nogil:
    """`post_ops.derivative` must be set wherever Python's `needs_saved_derivative` is true."""
    if post_ops.derivative != NULL:
        return ActivationGradient(SAVED_DERIVATIVE, post_ops.derivative, 1)
    if post_ops.activation == IDENTITY:
        return make_identity_gradient()
    return ActivationGradient(post_ops.activation, y, post_ops.scale)


cdef inline void apply_linear_post_ops(
    CachePolicy cache_policy, PostOps post_ops, bint has_dropout, bint applies_relu, const real* x, real* y,
    uint64_t index, Py_ssize_t count,
) noexcept nogil:
    """Dropout and the residual, after an optional ReLU. An activation's derivative is already stored."""
    cdef vec scale = splat(post_ops.scale), value
    cdef RandomStream stream = make_random_stream(post_ops.hashed_seed, post_ops.first_index + index)
    cdef words last_dropped = splat_word(<uint32_t>(post_ops.drop_threshold - 1) ^ 0x80000000U)
    cdef mask is_kept = mask_first_lanes(LANES)
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        prefetch_source(cache_policy, x + i)
        value = load_partial(x + i, count - i)
        value = (evaluate_relu(value, zero()).value if applies_relu else value) * scale
        if has_dropout:
            is_kept = words_less(last_dropped, generate_random_bits(&stream))
            value = zero_unless(is_kept, value)
        if post_ops.residual != NULL:
            value = value + load_partial(post_ops.residual + index + i, count - i)
        store_result(cache_policy, y + i, value, count - i)
        if post_ops.derivative != NULL:
            value = scale
            if post_ops.activation != IDENTITY:
                value = value * load_partial(post_ops.derivative + index + i, count - i)
            store_partial(post_ops.derivative + index + i, zero_unless(is_kept, value), count - i)


cdef inline void apply_activation(
    CachePolicy cache_policy, const PostOps* post_ops, const real* x, real* y, uint64_t index,
    Py_ssize_t count,
) noexcept nogil:
    cdef ActivationRun run = ActivationRun(x, y, NULL, count, post_ops.activation_parameter, cache_policy)
    if post_ops.derivative != NULL:
        run.derivative = <real*>post_ops.derivative + index
    activation_table[<int>post_ops.activation].kernel(&run)


cdef void apply_general_post_ops(
    CachePolicy cache_policy, PostOps post_ops, const real* x, real* y, uint64_t index, Py_ssize_t count
) noexcept nogil:
    """The activation, then the other post-ops, in blocks that stay in L1."""
    cdef Py_ssize_t start, size
    cdef const real* source
    if cache_policy == CACHE_STREAM:
        cache_policy = CACHE_PREFETCH
    for start from 0 <= start < count by POST_OPS_BLOCK_SIZE:
        size, source = min(count - start, <Py_ssize_t>POST_OPS_BLOCK_SIZE), x + start
        if post_ops.activation != IDENTITY:
            apply_activation(cache_policy, &post_ops, source, y + start, index + start, size)
            source = y + start
        apply_linear_post_ops(
            CACHE_DEFAULT, post_ops, post_ops.drop_threshold != 0, False, source, y + start, index + start,
            size,
        )


cdef inline void apply_post_ops_with_policy(
    CachePolicy cache_policy, const PostOps* post_ops, const real* x, real* y, uint64_t index,
    Py_ssize_t count
) noexcept nogil:
    cdef bint is_linear = post_ops.activation <= RELU and post_ops.residual == NULL
    is_linear &= post_ops.derivative == NULL
    cdef bint is_relu = post_ops.activation == RELU
    # Constants in `simple` specialize the inlined loops.
    cdef PostOps simple = make_identity_post_ops()
    cdef Py_ssize_t size
    if not has_scale_or_residual(post_ops):
        if is_linear and is_relu:
            apply_linear_post_ops(cache_policy, simple, False, True, x, y, index, count)
        else:
            apply_activation(cache_policy, post_ops, x, y, index, count)
        return
    simple.drop_threshold, simple.hashed_seed = post_ops.drop_threshold, post_ops.hashed_seed
    simple.scale, simple.first_index = post_ops.scale, post_ops.first_index
    while count > 0:
        size = get_segment_length(post_ops.first_index + index, count)
        if not is_linear or post_ops.drop_threshold == 0:
            apply_general_post_ops(cache_policy, post_ops[0], x, y, index, size)
        elif is_relu:
            apply_linear_post_ops(cache_policy, simple, True, True, x, y, index, size)
        else:
            apply_linear_post_ops(cache_policy, simple, True, False, x, y, index, size)
        x += size
        y += size
        index += size
        count -= size


cdef void apply_post_ops(
    const PostOps* post_ops, const real* x, real* y, uint64_t index, Py_ssize_t count
) noexcept nogil:
    """y = post_ops(x), for `count` elements from the flat index `index` on. x may be y."""
    apply_post_ops_with_policy(CACHE_DEFAULT, post_ops, x, y, index, count)


cdef inline void apply_post_ops_to_block(
    const PostOps* post_ops, real* matrix, Py_ssize_t width, Range rows, Range cols
) noexcept nogil:
    """Applies `post_ops` in place to a block of a C-ordered matrix."""
    cdef Py_ssize_t row, at, count = get_range_size(cols)
    if not has_post_ops(post_ops):
        return
    if count == width:
        at = rows.start * width
        apply_post_ops(post_ops, matrix + at, matrix + at, at, get_range_size(rows) * width)
        return
    for row in range(rows.start, rows.stop):
        at = row * width + cols.start
        apply_post_ops(post_ops, matrix + at, matrix + at, at, count)
