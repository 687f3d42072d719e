# Block sizes and cycle costs per target.
#
# What determines the order of a sum (the costs, and the blocking along k) is fixed per target, so
# results do not depend on the CPU model. Blocking along m and n follows the detected cache sizes.

from simd.vector cimport (
    CACHE_LINE_ELEMENTS, TARGET, TARGET_AVX2, TARGET_AVX512, TARGET_PORTABLE, VECTOR_BYTES, VECTOR_REGISTERS,
)
# requires: gemm/microkernel.pxi

cdef enum:
    KR = 128                                # terms per partial sum in registers
    KC = 512                                # terms per update of C
    MC = 8 * MR                             # rows per packed block of A
    MAX_NC = 20 * CACHE_LINE_ELEMENTS       # the columns of packed B that fit the scratch
    SPARSE_KC = 64                          # sparse_a.pxi: terms per block, one for each bit of a mask
    MAX_SLICE_VECTORS = 12                  # sparse_a.pxi: accumulators per row
    MASKED_K_VECTORS = 8 + VECTOR_REGISTERS // 4    # masked.pxi: vectors of A in registers
    MAX_MASKED_K_VECTORS = 12 + VECTOR_REGISTERS // 8   # the same, if that covers all of k
    MAX_BAND_COLS = 64                      # masked.pxi: columns per band, one for each bit of a mask

# Costs are in cycles. "Vector" is LANES columns of B or C, and "term" is one step along k.
cdef struct GemmTarget:
    Py_ssize_t default_l1_bytes             # the caches of the CPU on which the costs were measured
    Py_ssize_t default_l2_bytes
    Py_ssize_t min_prefetch_bytes           # smaller operands are expected in a cache
    bint interleaves_a                      # a column-major A is packed per MR rows, not per MC rows
    double min_sampled_cycles               # shorter products do not repay sampling their density
    double tile_term                        # per row, vector and term
    double narrow_tile_term                 # the same, if C is one vector wide
    double tile_store                       # per row and vector
    double pack_b                           # per vector and term of a row-major B
    double transpose_b                      # the same, for a column-major B
    double pack_a_element                   # per element of a column-major A
    double dot_term                         # per dot product and vector along k
    double dot_reduce                       # per dot product
    double dot_row                          # per row
    double dot_a_vector                     # per row and vector along k
    double sparse_load                      # per load for a nonzero element of A
    double sparse_min_loads                 # the loads that take as long as one multiply-add's latency
    double sparse_element                   # per element of A
    double sparse_vector                    # per row, vector and block along k
    double sparse_slice                     # per row, slice and block along k
    double sparse_store                     # per row and vector
    double sparse_transposed_store
    double sparse_pack_factor               # on the cost of packing B
    double masked_load                      # per dot product and vector along k
    double masked_reduce                    # per dot product and block along k
    double masked_element                   # per element of C and vector along k
    double masked_store                     # per row and vector
    double masked_pack_factor

cdef struct GemmBlockSizes:
    Py_ssize_t nc                           # columns of B, at depth KC, that stay in L2
    Py_ssize_t slice_vectors                # vectors of B, at depth SPARSE_KC, that stay in L1
    Py_ssize_t band_cols                    # columns of B, at depth MASKED_K_VECTORS, that stay in L1


cdef GemmTarget get_gemm_target() noexcept nogil:
    # Measured on Zen 5 with AVX-512. NEON has not been measured.
    cdef GemmTarget target = GemmTarget(
        default_l1_bytes=48 << 10, default_l2_bytes=1024 << 10, min_prefetch_bytes=3 << 20,
        interleaves_a=TARGET != TARGET_AVX512, min_sampled_cycles=16000,
        tile_term=0.54, narrow_tile_term=0.72, tile_store=1.5,
        pack_b=2.5, transpose_b=4, pack_a_element=0,
        dot_term=0.6, dot_reduce=2.2, dot_row=6, dot_a_vector=0,
        sparse_load=0.53, sparse_min_loads=5.4, sparse_element=0, sparse_vector=1.6, sparse_slice=22,
        sparse_store=4, sparse_transposed_store=11, sparse_pack_factor=1.3,
        masked_load=0.53, masked_reduce=1.2, masked_element=0.05, masked_store=11, masked_pack_factor=1.3,
    )
    if TARGET == TARGET_AVX2:       # measured on Zen 3
        target = GemmTarget(
            default_l1_bytes=32 << 10, default_l2_bytes=512 << 10, min_prefetch_bytes=12 << 20,
            interleaves_a=True, min_sampled_cycles=4000,
            tile_term=0.565, narrow_tile_term=0.72, tile_store=0.8,
            pack_b=1.7, transpose_b=3.7, pack_a_element=0.45,
            dot_term=0.86, dot_reduce=2.9, dot_row=10, dot_a_vector=0.9,
            sparse_load=0.56, sparse_min_loads=7.5, sparse_element=0.38, sparse_vector=3, sparse_slice=1,
            sparse_store=0, sparse_transposed_store=4, sparse_pack_factor=1.2,
            masked_load=0.56, masked_reduce=1.7, masked_element=0.05, masked_store=11, masked_pack_factor=0.8,
        )
    elif TARGET == TARGET_PORTABLE:
        target.tile_term = 0.72     # baseline x86 has neither FMA nor a broadcasting load
    return target


cdef GemmBlockSizes compute_block_sizes(Py_ssize_t l1_bytes, Py_ssize_t l2_bytes) noexcept nogil:
    """Gives B 3/4 of L1 or 5/8 of L2. A size of 0 selects the target's default."""
    cdef Py_ssize_t l1_vectors = (l1_bytes or gemm_target.default_l1_bytes) * 3 // 4 // VECTOR_BYTES
    cdef Py_ssize_t l2_vectors = (l2_bytes or gemm_target.default_l2_bytes) * 5 // 8 // VECTOR_BYTES
    return GemmBlockSizes(
        min(max(l2_vectors // (KC * NR_VECTORS), 1) * NR, <Py_ssize_t>MAX_NC),
        min(max(l1_vectors // SPARSE_KC, 4), <Py_ssize_t>MAX_SLICE_VECTORS),
        min(max(l1_vectors // MASKED_K_VECTORS // 16 * 16, 16), <Py_ssize_t>MAX_BAND_COLS),
    )


cdef GemmTarget gemm_target = get_gemm_target()
cdef GemmBlockSizes default_block_sizes = compute_block_sizes(0, 0)     # for the cost model
cdef GemmBlockSizes block_sizes = default_block_sizes
