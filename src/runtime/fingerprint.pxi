# Sampled fingerprints of arrays, with which backward detects that a cached array changed.

from libc.string cimport memcpy

from runtime.interface cimport CACHE_LINE

cdef extern from * nogil:
    void prefetch_line "__builtin_prefetch"(const void* address)

cdef enum:
    PREFETCHED_SAMPLES = 24
    FINGERPRINT_WORDS = CACHE_LINE // 8
    FULLY_HASHED_LINES = 64
    MIN_SAMPLED_LINES = 16
    MAX_SAMPLED_LINES = 512
    LINES_PER_SAMPLE = 128
    STRIDED_SAMPLES = 128

# Fletcher's checksum per word of a cache line, which the compiler vectorizes.
cdef struct Checksum:
    uint64_t sums[FINGERPRINT_WORDS]
    uint64_t weighted_sums[FINGERPRINT_WORDS]


cdef inline uint64_t mix_hash(uint64_t state, uint64_t value) noexcept:
    state = (state ^ value) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 32)


cdef inline void add_to_checksum(Checksum* checksum, const char* line) noexcept:
    cdef uint64_t word
    cdef int i
    for i in range(FINGERPRINT_WORDS):
        memcpy(&word, line + 8 * i, 8)
        checksum.sums[i] += word ^ (word >> 29)     # or flipped sign bits would cancel in pairs
        checksum.weighted_sums[i] += checksum.sums[i]


cdef inline size_t get_sample_index(size_t sample, size_t interval) noexcept:
    """One index per interval, at a varying offset, so that the samples do not fall in one column."""
    return sample * interval + (sample * 40503 % 65536 * <uint64_t>interval >> 16)


cdef uint64_t hash_strided_elements(uint64_t state, cnp.ndarray array) noexcept:
    cdef size_t i, index, size = cnp.PyArray_SIZE(array), item_size = cnp.PyArray_ITEMSIZE(array)
    cdef size_t interval = max(size // STRIDED_SAMPLES, <size_t>1)
    cdef const char* element
    cdef uint64_t value = 0
    cdef int axis
    for i in range(min(size // interval, <size_t>2 * STRIDED_SAMPLES)):
        index, element = get_sample_index(i, interval), cnp.PyArray_BYTES(array)
        for axis in range(cnp.PyArray_NDIM(array) - 1, 0, -1):
            element += <Py_ssize_t>(index % cnp.PyArray_DIM(array, axis)) * cnp.PyArray_STRIDE(array, axis)
            index //= cnp.PyArray_DIM(array, axis)
        element += <Py_ssize_t>index * cnp.PyArray_STRIDE(array, 0)
        if item_size == 4:      # a constant size is inlined
            memcpy(&value, element, 4)
        else:
            memcpy(&value, element, min(item_size, sizeof(value)))
        state = mix_hash(state, value)
    return state


cdef inline uint64_t hash_layout(uint64_t state, cnp.ndarray array) noexcept:
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        state = mix_hash(mix_hash(state, cnp.PyArray_DIM(array, axis)), cnp.PyArray_STRIDE(array, axis))
    return mix_hash(state, cnp.PyArray_TYPE(array))


cdef uint64_t hash_array(uint64_t state, cnp.ndarray array) noexcept:
    """Hashes the layout, and the elements: all of a small array, or else a sample."""
    cdef size_t i, size = cnp.PyArray_NBYTES(array)
    cdef int word
    state = hash_layout(state, array)
    if not cnp.PyArray_ISONESEGMENT(array):
        return hash_strided_elements(state, array)
    cdef const char* data = cnp.PyArray_BYTES(array)
    cdef size_t line_count = size // CACHE_LINE, sample_count = line_count, interval = 1
    if line_count > FULLY_HASHED_LINES:
        sample_count = min(MIN_SAMPLED_LINES + line_count // LINES_PER_SAMPLE, <size_t>MAX_SAMPLED_LINES)
        interval = line_count // sample_count
    cdef Checksum checksum
    cdef char last_line[CACHE_LINE]
    memset(&checksum, 0, sizeof(checksum))
    for i in range(sample_count):
        prefetch_line(data + get_sample_index(i + PREFETCHED_SAMPLES, interval) * CACHE_LINE)
        add_to_checksum(&checksum, data + get_sample_index(i, interval) * CACHE_LINE)
    if line_count:
        add_to_checksum(&checksum, data + size - CACHE_LINE)
    else:
        memset(last_line, 0, CACHE_LINE)
        memcpy(last_line, data, size)
        add_to_checksum(&checksum, last_line)
    cdef uint64_t total = 0
    for word in range(FINGERPRINT_WORDS):
        total += mix_hash(mix_hash(word, checksum.sums[word]), checksum.weighted_sums[word])
    return mix_hash(state, total)


cdef inline bint is_float_array(cnp.ndarray array) noexcept:
    return cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)


cdef uint64_t sample_signs(cnp.ndarray array, bint marks_negative) noexcept:
    """A bit for each of 64 sampled elements of a contiguous float array: is it positive (or nonzero)?"""
    cdef size_t i, j, first, size = cnp.PyArray_SIZE(array), run = size if size < 64 else 8
    cdef const void* data = cnp.PyArray_DATA(array)
    cdef bint is_float32 = cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32
    cdef uint64_t bits = 0
    cdef double value
    for i in range(<size_t>(1 if size < 64 else 8)):
        first = 8 * get_sample_index(i, size // 64)
        for j in range(first, first + run):
            value = (<const float*>data)[j] if is_float32 else (<const double*>data)[j]
            bits = 2 * bits + ((value > 0) | (marks_negative & (value != 0)))
    return bits
