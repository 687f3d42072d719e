# Chooses a product's method by estimated cycles, from its shape, its layout and its sampled density.
#
# The methods round differently, so the choice depends on neither timing nor the thread count. A wrong
# estimate costs little: on an operand without zeros, the sparse method takes about 1.2 times as long.

from math.activation_gradient cimport load_gradient
from math.lanes cimport zero
from math.random cimport splitmix64
from runtime.parallel cimport ceil_div, round_up
from simd.vector cimport LANES, mask_to_bits, not_equal, not_less_equal, popcount, vec
# requires: gemm/args.pxi gemm/bf16.pxi gemm/blas.pxi gemm/gemv.pxi gemm/masked.pxi gemm/microkernel.pxi
# requires: gemm/pack.pxi gemm/plan.pxi gemm/skinny.pxi gemm/target_table.pxi math/post_ops.pxi

cdef enum:
    INITIAL_SAMPLE_COUNT = 6        # sampling stops if these hold no zero
    MAX_SAMPLE_COUNT = 32
    SAMPLE_SIZE = 16                # contiguous elements


cdef double sample_density(
    GemmOperand operand, Py_ssize_t rows, Py_ssize_t cols, bint is_mask, double cycles
) noexcept nogil:
    """Estimates the fraction of elements that are not 0, or not <= 0 if `is_mask`."""
    cdef Py_ssize_t sample, i, offset, count = 0
    cdef Py_ssize_t sample_count = MAX_SAMPLE_COUNT if cycles > 50000 else INITIAL_SAMPLE_COUNT
    cdef uint64_t bits
    cdef vec value
    if operand.col_stride != 1:
        operand, rows, cols = transpose_operand(operand), cols, rows
    if operand.row_stride == cols:
        rows, cols = 1, rows * cols
    if cols < SAMPLE_SIZE:
        return 1
    for sample in range(sample_count):
        if sample == INITIAL_SAMPLE_COUNT and count == INITIAL_SAMPLE_COUNT * SAMPLE_SIZE:
            return 1
        bits = splitmix64(sample)
        offset = <Py_ssize_t>(<double>(bits >> 32) / 4294967296.0 * (cols - SAMPLE_SIZE))
        offset += <Py_ssize_t>(<double><uint32_t>bits / 4294967296.0 * rows) * operand.row_stride
        for i from offset <= i < offset + SAMPLE_SIZE by LANES:
            value = load_gradient(operand.data, &operand.activation_gradient, i, LANES)
            count += popcount(
                mask_to_bits(not_less_equal(value, zero()) if is_mask else not_equal(value, zero()))
            )
    return <double>count / (sample_count * SAMPLE_SIZE)


cdef inline double estimate_tile_cycles(double m, Py_ssize_t n, double k) noexcept nogil:
    cdef double per_term = gemm_target.narrow_tile_term if n <= LANES else gemm_target.tile_term
    return m * ceil_div(n, LANES) * (per_term * k + gemm_target.tile_store)


cdef inline double estimate_packing_cycles(const GemmArgs* args, bint transposes) noexcept nogil:
    cdef double per_vector = gemm_target.transpose_b if transposes else gemm_target.pack_b
    return per_vector * ceil_div(args.n, LANES) * args.k


cdef inline double estimate_bf16_cycles(const GemmArgs* args) noexcept nogil:
    """Half the arithmetic, but A is always packed, once per block of columns."""
    cdef double a_vectors = <double>args.m * ceil_div(args.k, LANES)
    return (
        estimate_tile_cycles(args.m, args.n, count_pairs(args.k))
        + estimate_packing_cycles(args, args.b.col_stride != 1)
        + (2 * a_vectors + 4 * args.m) * ceil_div(args.n, default_block_sizes.nc)
    )


cdef inline double estimate_small_m_cycles(const GemmArgs* args) noexcept nogil:
    if args.m > SMALL_M or args.b.col_stride != 1 or has_activation_gradient(&args.b):
        return INFINITY
    cdef double per_vector = (1 + 0.02 * args.m) * args.k + 3 * args.m
    if args.transposes_result:
        per_vector += 2.5 * LANES
    return estimate_tile_cycles(round_up(args.m, 2), args.n, args.k) + per_vector * ceil_div(args.n, LANES)


cdef inline double estimate_dot_cycles(const GemmArgs* args) noexcept nogil:
    cdef bint reads_b_in_place = args.b.row_stride == 1 and not has_activation_gradient(&args.b)
    if args.a.col_stride != 1:
        return INFINITY
    if args.n > SKINNY_SIZE and not (reads_b_in_place and args.m <= SMALL_M):
        return INFINITY
    cdef double k_vectors = ceil_div(args.k, LANES)
    return (
        <double>args.m * args.n * (gemm_target.dot_term * k_vectors + gemm_target.dot_reduce)
        + args.m * (gemm_target.dot_a_vector * k_vectors + gemm_target.dot_row)
        + (args.n * k_vectors if reads_b_in_place else 4.0 * args.k * ceil_div(args.n, LANES))
    )


cdef inline double estimate_sparse_cycles(const GemmArgs* args, double density) noexcept nogil:
    cdef const GemmTarget* costs = &gemm_target
    cdef double vectors = ceil_div(args.n, LANES)
    cdef double slices = ceil_div(args.n, default_block_sizes.slice_vectors * LANES)
    # A nonzero element takes one load per vector and one for itself, or else a multiply-add's latency.
    cdef double per_nonzero = costs.sparse_load * max(vectors + slices, costs.sparse_min_loads * slices)
    cdef double per_row = (
        args.k * (density * per_nonzero + costs.sparse_element)
        + ceil_div(args.k, SPARSE_KC) * (costs.sparse_vector * vectors + costs.sparse_slice * slices)
        + vectors * (costs.sparse_transposed_store if args.transposes_result else costs.sparse_store)
    )
    return (
        args.m * per_row
        + (costs.sparse_pack_factor + args.m / 512.0) * estimate_packing_cycles(args, args.b.col_stride != 1)
    )


cdef inline double estimate_masked_cycles(const GemmArgs* args, double density) noexcept nogil:
    cdef const GemmTarget* costs = &gemm_target
    cdef double k_vectors = round_up(args.k, 2 * LANES) // LANES
    cdef double per_dot = costs.masked_load * k_vectors + costs.masked_reduce * count_masked_blocks(args.k)
    cdef double per_element = density * per_dot + costs.masked_element * k_vectors
    per_element += costs.masked_store / LANES
    return (
        args.m * (args.n * per_element + 2 * k_vectors)
        + (costs.masked_pack_factor + args.m / 512.0) * estimate_packing_cycles(args, args.b.row_stride != 1)
    )


cdef inline void consider_method(
    GemmArgs* best, const GemmArgs* candidate, GemmMethod method, double cycles
) noexcept nogil:
    if cycles < best.cycles:
        best[0] = candidate[0]
        best.method, best.cycles = method, cycles


cdef inline GemmArgs make_transposed_args(const GemmArgs* original) noexcept nogil:
    """Returns the arguments that compute the same C as the transpose of B.T @ A.T."""
    cdef GemmArgs args = original[0]
    gemm_transpose_args(&args)
    args.transposes_result = True
    return args


cdef inline void consider_small_m(GemmArgs* best, const GemmArgs* args) noexcept nogil:
    cdef bint uses_gemv = args.m <= (GEMV_MAX_ROWS if exceeds_cache(args.k * args.n) else 2) and args.n > NR
    consider_method(best, args, GEMM_GEMV if uses_gemv else GEMM_SMALL_M, estimate_small_m_cycles(args))


cdef void consider_sparse_a(GemmArgs* best, const GemmArgs* args) noexcept nogil:
    cdef double density
    if estimate_sparse_cycles(args, 0) < 0.8 * best.cycles:
        density = sample_density(args.a, args.m, args.k, False, best.cycles)
        if density < 0.9:
            consider_method(best, args, GEMM_SPARSE_A, estimate_sparse_cycles(args, density))


cdef inline void consider_masked(GemmArgs* best, const GemmArgs* args) noexcept nogil:
    cdef double density = 1
    if args.beta != 0 or args.k > FLOAT64_SUM_MIN_K:
        return
    if args.output_mask == NULL:
        if can_skip_dropped(args):
            density = 1 - args.post_ops.drop_threshold / 4294967296.0
    elif estimate_masked_cycles(args, 0) < 0.8 * best.cycles:
        density = sample_density(
            make_operand(args.output_mask, args.mask_stride, 1), args.m, args.n, True, best.cycles
        )
    if density < 0.9:
        consider_method(best, args, GEMM_MASKED, estimate_masked_cycles(args, density))


cdef void compare_methods(GemmArgs* best) noexcept nogil:
    cdef GemmArgs args = best[0], transposed = make_transposed_args(best)
    if not fits_l1_cache(args.k * args.n):
        consider_small_m(best, &args)
    consider_method(best, &args, GEMM_DOT, estimate_dot_cycles(&args))
    if args.n <= SKINNY_SIZE:
        consider_small_m(best, &transposed)
    if best.cycles < gemm_target.min_sampled_cycles:
        return
    if args.dtype == GEMM_BF16 and has_fast_bf16 and min(args.m, args.n) > SKINNY_SIZE:
        consider_method(best, &args, GEMM_TILED_BF16, estimate_bf16_cycles(&args))
    consider_sparse_a(best, &args)
    if args.bias == NULL and not has_post_ops(&args.post_ops):      # as in a gradient
        consider_sparse_a(best, &transposed)
    consider_masked(best, &args)


cdef inline void gemm_choose_method(GemmArgs* args) noexcept nogil:
    """Sets `method` and `cycles`. Without this call a product is GEMM_TILED."""
    if args.m == 0 or args.n == 0 or args.k == 0:
        return
    args.cycles = estimate_tile_cycles(args.m, args.n, args.k)
    args.cycles += estimate_packing_cycles(args, args.b.col_stride != 1)
    if args.a.col_stride != 1 and should_pack_a(&args.a, args.k):
        args.cycles += gemm_target.pack_a_element * args.m * args.k
    if args.packed_b.panels != NULL and (args.packed_b.dtype == GEMM_BF16 or args.b.data == NULL):
        args.method = GEMM_TILED_BF16 if args.packed_b.dtype == GEMM_BF16 else GEMM_TILED
    elif not (args.dtype == GEMM_BF16 and has_fast_bf16) and should_use_blas(args):
        args.method = GEMM_BLAS
    elif (
        args.cycles >= gemm_target.min_sampled_cycles or min(args.m, args.n) <= SKINNY_SIZE
        or not fits_l1_cache(args.k * args.n)
    ):
        compare_methods(args)
