# How a pass over whole arrays treats memory. No choice here changes a result.

from runtime.interface cimport CACHE_LINE
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, likely, prefetch, prefetch_for_write, real, store_fence, store_partial,
    store_streaming, vec,
)

cdef enum CachePolicy:
    CACHE_DEFAULT
    CACHE_PREFETCH          # hardware prefetchers alone leave 15% of L3's speed unused
    CACHE_STREAM            # non-temporal stores, which do not read the lines that they overwrite

cdef enum:
    PREFETCH_MIN_BYTES = 512 * 1024
    STREAM_MIN_BYTES = 32 * 1024 * 1024     # of all the arrays of a pass
    PREFETCH_DISTANCE = 32 * CACHE_LINE_ELEMENTS


cdef inline bint should_stream(
    const real* result, Py_ssize_t size, const real* source, int array_count
) noexcept nogil:
    """Whether `array_count` arrays of `size` elements exceed the caches, and `result` allows streaming."""
    return (
        array_count * size * sizeof(real) >= STREAM_MIN_BYTES and result != source
        and <size_t>result % CACHE_LINE == 0
    )


cdef inline CachePolicy choose_cache_policy(
    const real* result, Py_ssize_t size, const real* source
) noexcept nogil:
    """For a pass that stores whole vectors from the start of `result` on, and does not read them again."""
    if should_stream(result, size, source, 2):
        return CACHE_STREAM
    return CACHE_PREFETCH if size * sizeof(real) >= PREFETCH_MIN_BYTES else CACHE_DEFAULT


cdef inline void prefetch_source(CachePolicy cache_policy, const real* source) noexcept nogil:
    if cache_policy != CACHE_DEFAULT:
        prefetch(source + PREFETCH_DISTANCE)


cdef inline void store_result(CachePolicy cache_policy, real* result, vec value, Py_ssize_t n) noexcept nogil:
    if cache_policy == CACHE_STREAM and likely(n >= LANES):
        store_streaming(result, value)
        return
    if cache_policy == CACHE_PREFETCH:
        prefetch_for_write(result + PREFETCH_DISTANCE)
    store_partial(result, value, n)


cdef inline void flush_streaming_stores(CachePolicy cache_policy) noexcept nogil:
    """Before a task returns."""
    if cache_policy == CACHE_STREAM:
        store_fence()
