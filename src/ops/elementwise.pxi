# Post-ops and their gradient as passes of their own.

from math.activation_gradient cimport ActivationGradient, load_gradient, prefetch_gradient
from math.cache_policy cimport (
    CACHE_DEFAULT, CACHE_PREFETCH, CACHE_STREAM, CachePolicy, PREFETCH_DISTANCE, choose_cache_policy,
    flush_streaming_stores,
)
from runtime.enums cimport Activation, IDENTITY, LEAKY_RELU_OUTPUT, LOGISTIC, RELU, SAVED_DERIVATIVE, TANH
from runtime.interface cimport CACHE_LINE, Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_range_size, partition_range, run_parallel,
)
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, prefetch_for_write, real, store, store_partial, store_streaming, vec,
)
# requires: math/activation_table.pxi math/post_ops.pxi

cdef enum:
    ELEMENTS_PER_TASK = 65536

cdef struct ActivationBackwardJob:
    ActivationGradient activation_gradient
    const real* dy
    real* dx
    Py_ssize_t size
    Py_ssize_t task_count

cdef struct PostOpsJob:
    PostOps post_ops
    const real* x
    real* y
    Py_ssize_t size
    Py_ssize_t task_count


cdef inline Py_ssize_t count_tasks(Py_ssize_t size, int threads) noexcept nogil:
    return threads * max(1, size // (threads * ELEMENTS_PER_TASK))


cdef inline int choose_elementwise_threads(
    Workspace* workspace, Activation activation, Py_ssize_t size
) noexcept nogil:
    """Alike in both directions, so that backward finds the output in each core's own cache."""
    cdef double cycles = 8 if activation < IDENTITY else activation_table[<int>activation].cycles
    return choose_thread_count(workspace, cycles * size / LANES)


cdef void post_ops_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const PostOpsJob* job = <PostOpsJob*>shared_job
    cdef Range span = partition_range(job.size, 16, job.task_count, index)
    cdef const real* x = job.x + span.start
    cdef real* y = job.y + span.start
    cdef CachePolicy cache_policy = choose_cache_policy(job.y, job.size, job.x)
    cdef size_t derivative = <size_t>job.post_ops.derivative
    if cache_policy == CACHE_STREAM and derivative:
        # Streaming to two arrays at the same page offset can be several times slower.
        if derivative % CACHE_LINE or (derivative - <size_t>job.y) % 4096 == 0:
            cache_policy = CACHE_PREFETCH
    if cache_policy == CACHE_DEFAULT:
        apply_post_ops(&job.post_ops, x, y, span.start, get_range_size(span))
    else:
        apply_post_ops_with_policy(cache_policy, &job.post_ops, x, y, span.start, get_range_size(span))
        flush_streaming_stores(cache_policy)


cdef void run_post_ops(
    Workspace* workspace, PostOps post_ops, const real* x, real* y, Py_ssize_t size
) noexcept nogil:
    cdef int threads = choose_elementwise_threads(workspace, post_ops.activation, size)
    cdef PostOpsJob job = PostOpsJob(post_ops, x, y, size, count_tasks(size, threads))
    run_parallel(workspace, TaskSet(post_ops_task, &job, job.task_count), threads)


cdef inline void compute_gradient_range(
    Activation activation, CachePolicy cache_policy, ActivationBackwardJob job, Range span
) noexcept nogil:
    cdef Py_ssize_t i, count
    cdef vec value
    job.activation_gradient.activation = activation
    while span.start + CACHE_LINE_ELEMENTS <= span.stop:
        prefetch_gradient(cache_policy, job.dy, &job.activation_gradient, span.start)
        if cache_policy == CACHE_PREFETCH:
            prefetch_for_write(job.dx + span.start + PREFETCH_DISTANCE)
        for i from 0 <= i < CACHE_LINE_ELEMENTS by LANES:
            value = load_gradient(job.dy, &job.activation_gradient, span.start + i, LANES)
            if cache_policy == CACHE_STREAM:
                store_streaming(job.dx + span.start + i, value)
            else:
                store(job.dx + span.start + i, value)
        span.start += CACHE_LINE_ELEMENTS
    for i from span.start <= i < span.stop by LANES:
        count = span.stop - i
        store_partial(job.dx + i, load_gradient(job.dy, &job.activation_gradient, i, count), count)
    flush_streaming_stores(cache_policy)


cdef void activation_backward_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const ActivationBackwardJob* job = <ActivationBackwardJob*>shared_job
    cdef Range span = partition_range(job.size, 16, job.task_count, index)
    cdef CachePolicy cache_policy = choose_cache_policy(job.dx, job.size, job.dy)
    if job.activation_gradient.activation == RELU:
        compute_gradient_range(RELU, cache_policy, job[0], span)
    elif job.activation_gradient.activation == SAVED_DERIVATIVE:
        compute_gradient_range(SAVED_DERIVATIVE, cache_policy, job[0], span)
    elif job.activation_gradient.activation == LEAKY_RELU_OUTPUT:
        compute_gradient_range(LEAKY_RELU_OUTPUT, cache_policy, job[0], span)
    elif job.activation_gradient.activation == TANH:
        compute_gradient_range(TANH, cache_policy, job[0], span)
    elif job.activation_gradient.activation == LOGISTIC:
        compute_gradient_range(LOGISTIC, cache_policy, job[0], span)
    else:
        compute_gradient_range(IDENTITY, cache_policy, job[0], span)


cdef void run_activation_backward(
    Workspace* workspace, ActivationGradient activation_gradient, const real* dy, real* dx, Py_ssize_t size
) noexcept nogil:
    """dx may be dy."""
    cdef int threads = choose_elementwise_threads(workspace, activation_gradient.activation, size)
    cdef ActivationBackwardJob job = ActivationBackwardJob(
        activation_gradient, dy, dx, size, count_tasks(size, threads)
    )
    run_parallel(workspace, TaskSet(activation_backward_task, &job, job.task_count), threads)
