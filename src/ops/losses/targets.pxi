# A pointwise loss's targets. Integers and bools are converted one chunk at a time, in L1.

from libc.stdint cimport uint8_t

from math.lanes cimport pad_lanes
from ops.losses.args cimport BOOL_TARGETS, INT32_TARGETS, INT8_TARGETS, LossArgs, REAL_TARGETS, UINT8_TARGETS
from ops.losses.terms cimport compute_target_errors, has_target_errors
from runtime.parallel cimport Range
from simd.vector cimport (
    LANES, count_trailing_zeros, equal, load_partial, mask_to_bits, not_equal, prefetch, real, splat,
    splat_bits, vec, vec_bits, vec_select,
)

cdef enum:
    TARGET_CHUNK_SIZE = 1024

ctypedef fused integer_target:
    signed char
    uint8_t
    int32_t
    int64_t


cdef inline void convert_targets(const integer_target* source, Py_ssize_t count, real* result) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        result[i] = <real>source[i]


cdef const real* read_targets(
    const LossArgs* loss, Py_ssize_t offset, Py_ssize_t count, real* buffer
) noexcept nogil:
    """Returns `count` targets from the flat index `offset`, converted in `buffer` if necessary."""
    cdef const uint8_t* flags = <uint8_t*>loss.targets + offset
    cdef Py_ssize_t i
    if loss.target_type == REAL_TARGETS:
        return loss.targets + offset
    if loss.target_type == BOOL_TARGETS:
        for i in range(count):
            buffer[i] = <real><int32_t>min(flags[i], <uint8_t>1)
    elif loss.target_type == INT8_TARGETS:
        convert_targets(<signed char*>flags, count, buffer)
    elif loss.target_type == UINT8_TARGETS:
        convert_targets(<uint8_t*>flags, count, buffer)
    elif loss.target_type == INT32_TARGETS:
        convert_targets(<int32_t*>loss.targets + offset, count, buffer)
    else:
        convert_targets(<int64_t*>loss.targets + offset, count, buffer)
    return buffer


cdef inline vec load_checked_targets(
    const LossArgs* loss, const real* targets, Py_ssize_t lane_count
) noexcept nogil:
    """Replaces padding and masked targets with 1, which is valid for every loss."""
    cdef vec values = pad_lanes(load_partial(targets, lane_count), lane_count, splat(1))
    return vec_select(equal(values, values), values, splat(1)) if loss.masks_missing_targets else values


cdef real find_negative_target(const LossArgs* loss) noexcept nogil:
    """The first target other than 1 decides whether the negative class is 0 or -1."""
    cdef real buffer[LANES]
    cdef Py_ssize_t offset, lane_count, size = loss.rows * loss.cols
    cdef const real* targets
    cdef unsigned negative_lanes
    for offset from 0 <= offset < size by LANES:
        lane_count = min(<Py_ssize_t>LANES, size - offset)
        targets = read_targets(loss, offset, lane_count, buffer)
        negative_lanes = mask_to_bits(not_equal(load_checked_targets(loss, targets, lane_count), splat(1)))
        if negative_lanes:
            return -1 if targets[count_trailing_zeros(negative_lanes)] == -1 else 0
    return 0


cdef bint are_valid_targets(const LossArgs* shared_loss, Range elements, real* buffer) noexcept nogil:
    cdef LossArgs loss = shared_loss[0]
    cdef Py_ssize_t offset, count, i
    cdef const real* targets
    cdef vec_bits errors = splat_bits(0)
    cdef vec values
    if loss.trusted or loss.target_type == BOOL_TARGETS:
        return True
    for offset from elements.start <= offset < elements.stop by TARGET_CHUNK_SIZE:
        count = min(<Py_ssize_t>TARGET_CHUNK_SIZE, elements.stop - offset)
        targets = read_targets(&loss, offset, count, buffer)
        for i from 0 <= i < count by LANES:
            prefetch(targets + i + TARGET_CHUNK_SIZE)       # a single stream reaches half the bandwidth
            values = load_checked_targets(&loss, targets + i, count - i)
            errors |= compute_target_errors(loss.kind, loss.negative_target, values, LANES)
    return not has_target_errors(errors)
