# Packs all of B once, for weights that do not change between products.

from runtime.parallel cimport Range, round_up
from simd.vector cimport HAS_BF16, LANES, real
# requires: gemm/args.pxi gemm/bf16.pxi gemm/microkernel.pxi gemm/pack.pxi gemm/target_table.pxi


cdef inline Py_ssize_t get_packed_size(Py_ssize_t k, Py_ssize_t n, GemmDtype dtype) noexcept nogil:
    """Returns the number of `real` elements that `pack_weights_into` needs."""
    return round_up(n, NR) * (count_pairs(k) if dtype == GEMM_BF16 else k)


cdef PackedWeights pack_weights_into(
    const GemmOperand* b, Py_ssize_t k, Py_ssize_t n, GemmDtype dtype, real* buffer
) noexcept nogil:
    """Packs B (k, n) into a cache-line-aligned `buffer`. GEMM_BF16 requires `has_fast_bf16`."""
    cdef real scratch[LANES * PACKED_A_STRIDE]
    cdef Py_ssize_t col, start
    if not (HAS_BF16 and dtype == GEMM_BF16):
        pack_b_panels(b, Range(0, k), Range(0, n), buffer, NR)
        return PackedWeights(buffer, GEMM_REAL)
    for col from 0 <= col < n by NR:
        for start from 0 <= start < k by 2 * KC:
            pack_b_panels_bf16(
                b, Range(start, min(start + 2 * KC, k)), Range(col, min(col + NR, n)),
                buffer + col * count_pairs(k) + count_pairs(start) * NR, scratch,
            )
    return PackedWeights(buffer, GEMM_BF16)
