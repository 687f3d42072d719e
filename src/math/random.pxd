# Dropout's random bits: a hash of the seed and the element's index, so a mask depends on neither
# the threads nor the instruction set, and need not be stored. fastnn.reference has the same hash.
#
# Each segment of 2**32 elements has a 64-bit key. One half offsets a Weyl sequence, and the other
# enters between two multiply-xorshift rounds, so that two keys do not give shifted copies.

from libc.stdint cimport uint32_t, uint64_t

from simd.vector cimport LANES, get_lane_indices, splat_word, words

cdef struct RandomStream:
    words counter
    words key


cdef inline uint64_t splitmix64(uint64_t state) noexcept nogil:
    state += 0x9E3779B97F4A7C15ULL
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL
    return state ^ (state >> 31)


cdef inline Py_ssize_t get_segment_length(uint64_t index, Py_ssize_t count) noexcept nogil:
    return <Py_ssize_t>min(<uint64_t>count, 0x100000000ULL - <uint32_t>index)


cdef inline RandomStream make_random_stream(uint64_t hashed_seed, uint64_t index) noexcept nogil:
    """Valid to the end of the segment that holds `index`."""
    cdef uint64_t key = hashed_seed
    if index >> 32:
        key = splitmix64(key + (index >> 32))
    cdef RandomStream stream
    stream.counter = (get_lane_indices() + splat_word(<uint32_t>index)) * splat_word(0x9E3779B9U)
    stream.counter = stream.counter + splat_word(<uint32_t>key)
    stream.key = splat_word(<uint32_t>(key >> 32))
    return stream


cdef inline words generate_strided_random_bits(RandomStream* stream, Py_ssize_t stride) noexcept nogil:
    """Advances by `stride` elements. The high bits are well mixed, which suits a threshold."""
    cdef words bits = stream.counter
    stream.counter = bits + splat_word(0x9E3779B9U * <uint32_t>stride)
    bits = (bits ^ (bits >> 16)) * splat_word(0x7FEB352DU)
    return (bits ^ (bits >> 15) ^ stream.key) * splat_word(0x846CA68BU)


cdef inline words generate_random_bits(RandomStream* stream) noexcept nogil:
    return generate_strided_random_bits(stream, LANES)
