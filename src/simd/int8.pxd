# Integer operations on the bits of a `vec`. `x` holds bytes in [0, 127], which are the same whether an
# instruction takes them as signed or as unsigned, and `w` holds signed bytes.

from libc.stdint cimport uint8_t

from simd.vector cimport vec

cdef extern from "simd/int8.h" nogil:
    enum:
        HAS_INT8_DOT                                # was it compiled? `detect_int8_dot` asks the CPU

    bint detect_int8_dot()
    vec add_byte_dots(vec totals, vec x, vec w)     # adds four products to each int32 lane

    vec multiply_byte_pairs(vec x, vec w)           # each int16 lane is the sum of two products
    vec widen_pair_sums(vec sums)                   # each int32 lane is the sum of its int16 halves
    vec add_int16_lanes(vec a, vec b)
    vec add_int32_lanes(vec a, vec b)
    vec keep_in_register(vec v)

    vec splat_four_bytes(const uint8_t* p)
    vec convert_int32_lanes(vec v)
    void store_as_bytes(uint8_t* p, vec v)          # LANES values in [0, 128), truncated
