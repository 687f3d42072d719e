# C = post_ops(A @ B + bias + beta * C) for A in CSR format and a row-major B.
#
# A is too sparse for a packed block of B to be reused, so the rows of B are gathered unpacked.

from math.activation_gradient cimport ActivationGradient, load_gradient, make_identity_gradient
from math.lanes cimport zero
from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, get_next_range, get_range_size, partition_range,
    run_parallel,
)
from simd.vector cimport (
    LANES, load_partial, multiply_add, narrow, real, splat, store_partial, vec, wide, wide_add, wide_zero,
    widen,
)
# requires: gemm/args.pxi gemm/output.pxi gemm/plan.pxi

cdef enum:
    CSR_VECTORS = 8             # accumulators per pass over a row of A
    CSR_TASK_CYCLES = 50000

cdef struct CsrMatrix:
    const real* values
    const int64_t* indices
    const int64_t* indptr       # row_count + 1 offsets into `values` and `indices`; indptr[0] may be > 0

# Column indices that nothing has validated yet. The task of each row checks them as it copies them.
cdef struct UncheckedIndices:
    const void* data
    bint is_int32               # or int64
    bint has_invalid_index      # the result; C is then unspecified

ctypedef fused stored_index:
    int32_t
    int64_t

cdef struct CsrGemmJob:
    GemmArgs args               # `args.a` is unused
    CsrMatrix a
    UncheckedIndices* unchecked     # NULL, or the source of `a.indices`
    Py_ssize_t task_count


cdef inline Py_ssize_t count_stored_elements(const CsrMatrix* matrix, Py_ssize_t row_count) noexcept nogil:
    return matrix.indptr[row_count] - matrix.indptr[0]


cdef inline bint copy_bounded_indices(
    const stored_index* source, Range span, Py_ssize_t limit, int64_t* target
) noexcept nogil:
    cdef stored_index index, signs = 0, last = <stored_index>(limit - 1)
    cdef Py_ssize_t i
    for i in range(span.start, span.stop):
        index = source[i]
        signs |= index | (last - index)
        target[i] = index
    return signs >= 0 and last == limit - 1


cdef bint copy_checked_indices(
    const UncheckedIndices* source, Range span, Py_ssize_t limit, int64_t* target
) noexcept nogil:
    """Copies the indices in `span`, and returns whether all are in [0, limit)."""
    if source.is_int32:
        return copy_bounded_indices(<const int32_t*>source.data, span, limit, target)
    return copy_bounded_indices(<const int64_t*>source.data, span, limit, target)


cdef inline void accumulate_csr_terms(
    const CsrGemmJob* job, const ActivationGradient* gradient, Range terms, Py_ssize_t col,
    int vector_count, Py_ssize_t last_lanes, vec* sums,
) noexcept nogil:
    cdef Py_ssize_t i, offset
    cdef vec factor, term
    cdef int j
    for j in range(vector_count):
        sums[j] = zero()
    for i in range(terms.start, terms.stop):
        factor, offset = splat(job.a.values[i]), job.a.indices[i] * job.args.b.row_stride + col
        for j in range(vector_count):
            term = load_gradient(
                job.args.b.data, gradient, offset + j * LANES, LANES if j < vector_count - 1 else last_lanes
            )
            sums[j] = multiply_add(factor, term, sums[j])


cdef inline void compute_csr_columns(
    const CsrGemmJob* job, const ActivationGradient* gradient, Py_ssize_t row, Py_ssize_t col,
    int vector_count,
) noexcept nogil:
    """Computes `vector_count` vectors of one row of C. Only the last vector may be partial."""
    cdef const GemmArgs* args = &job.args
    cdef Range row_terms = Range(job.a.indptr[row], job.a.indptr[row + 1])
    cdef Range terms = Range(0, row_terms.start)
    cdef Py_ssize_t lanes, last_lanes = args.n - col - (vector_count - 1) * LANES
    cdef real* c = args.c + row * args.ldc + col
    cdef wide totals[CSR_VECTORS]
    cdef vec sums[CSR_VECTORS]
    cdef int j
    if get_range_size(row_terms) <= LONG_KC:
        accumulate_csr_terms(job, gradient, row_terms, col, vector_count, last_lanes, sums)
    else:
        for j in range(vector_count):
            totals[j] = wide_zero()
        while terms.stop < row_terms.stop:
            terms = get_next_range(terms, LONG_KC, row_terms)
            accumulate_csr_terms(job, gradient, terms, col, vector_count, last_lanes, sums)
            for j in range(vector_count):
                totals[j] = wide_add(totals[j], widen(sums[j]))
        for j in range(vector_count):
            sums[j] = narrow(totals[j])
    for j in range(vector_count):
        lanes = LANES if j < vector_count - 1 else last_lanes
        if args.bias != NULL:
            sums[j] = sums[j] + load_partial(args.bias + col + j * LANES, lanes)
        if args.beta != 0:
            sums[j] = sums[j] + splat(args.beta) * load_partial(c + j * LANES, lanes)
        store_partial(c + j * LANES, sums[j], lanes)


cdef inline void compute_csr_row(
    const CsrGemmJob* job, ActivationGradient gradient, Py_ssize_t row
) noexcept nogil:
    cdef Py_ssize_t col, vector_count = ceil_div(job.args.n, LANES)
    for col from 0 <= col < (vector_count & ~7) * LANES by CSR_VECTORS * LANES:
        compute_csr_columns(job, &gradient, row, col, CSR_VECTORS)
    if vector_count & 4:
        compute_csr_columns(job, &gradient, row, (vector_count & ~7) * LANES, 4)
    if vector_count & 2:
        compute_csr_columns(job, &gradient, row, (vector_count & ~3) * LANES, 2)
    if vector_count & 1:
        compute_csr_columns(job, &gradient, row, (vector_count & ~1) * LANES, 1)


cdef void compute_csr_vector_product(const CsrGemmJob* job, Range rows) noexcept nogil:
    """For one column of B, without an activation gradient: scalar loads are faster than masked ones."""
    cdef const GemmArgs* args = &job.args
    cdef const real* values = job.a.values
    cdef const int64_t* indices = job.a.indices
    cdef const real* b = args.b.data
    cdef Py_ssize_t row, stop, i = job.a.indptr[rows.start], stride = args.b.row_stride
    cdef real even, odd
    cdef double total
    for row in range(rows.start, rows.stop):
        total = 0 if args.bias == NULL else args.bias[0]
        while i < job.a.indptr[row + 1]:
            even, odd, stop = 0, 0, min(i + LONG_KC, job.a.indptr[row + 1])
            while i + 2 <= stop:
                even += values[i] * b[indices[i] * stride]
                odd += values[i + 1] * b[indices[i + 1] * stride]
                i += 2
            if i < stop:
                even += values[i] * b[indices[i] * stride]
                i += 1
            total += even + odd
        if args.beta != 0:
            total += args.beta * args.c[row * args.ldc]
        args.c[row * args.ldc] = <real>total


cdef void run_csr_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef CsrGemmJob job = (<CsrGemmJob*>shared_job)[0]      # a local copy, which stores cannot alias
    cdef const GemmArgs* args = &job.args
    cdef Range rows = partition_range(args.m, 1, job.task_count, index)
    cdef bint zeroes_empty_rows = args.bias == NULL and args.beta == 0 and args.ldc == args.n
    cdef Py_ssize_t stop, row = rows.start
    if job.unchecked != NULL and not copy_checked_indices(
        job.unchecked, Range(job.a.indptr[rows.start], job.a.indptr[rows.stop]), args.k,
        <int64_t*>job.a.indices,
    ):
        job.unchecked.has_invalid_index = True
        return
    if args.n == 1 and not has_activation_gradient(&args.b):
        compute_csr_vector_product(&job, rows)
        gemm_apply_post_ops(args, rows, Range(0, 1))
        return
    while row < rows.stop:
        # Most rows of a weight gradient are empty.
        stop = row
        while zeroes_empty_rows and stop < rows.stop and job.a.indptr[stop + 1] == job.a.indptr[row]:
            stop += 1
        if stop > row:
            memset(args.c + row * args.n, 0, (stop - row) * args.n * sizeof(real))
        elif has_activation_gradient(&args.b):
            compute_csr_row(&job, args.b.activation_gradient, row)
        else:
            compute_csr_row(&job, make_identity_gradient(), row)
        stop = max(stop, row + 1)
        gemm_apply_post_ops(args, Range(row, stop), Range(0, args.n))
        row = stop


cdef void gemm_run_csr(
    Workspace* workspace, const GemmArgs* args, const CsrMatrix* a, UncheckedIndices* unchecked
) noexcept nogil:
    """With `unchecked`, this also fills `a.indices`."""
    cdef double cycles = 2.0 * (count_stored_elements(a, args.m) + args.m) * (ceil_div(args.n, LANES) + 1)
    cdef int threads = choose_thread_count(workspace, cycles)
    # Rows differ in length, so there are spare tasks to steal.
    cdef Py_ssize_t task_count = threads * <Py_ssize_t>min(1 + cycles / (threads * CSR_TASK_CYCLES), 16.0)
    cdef CsrGemmJob job = CsrGemmJob(args[0], a[0], unchecked, min(args.m, task_count))
    run_parallel(workspace, TaskSet(run_csr_task, &job, job.task_count), threads)


cdef inline size_t get_csr_bytes(Py_ssize_t row_count, Py_ssize_t stored_count) noexcept nogil:
    """Returns the size of the buffer in which `transpose_csr` builds a matrix of `row_count` rows."""
    return (row_count + 2) * sizeof(int64_t) + stored_count * (sizeof(int64_t) + sizeof(real))


cdef CsrMatrix transpose_csr(
    const CsrMatrix* matrix, Range rows, Range terms, Py_ssize_t col_count, char* buffer
) noexcept nogil:
    """Transposes the stored elements `terms`, which lie in `rows`, by a stable counting sort."""
    cdef int64_t* indptr = <int64_t*>buffer
    cdef int64_t* indices = indptr + col_count + 2
    cdef real* values = <real*>(indices + get_range_size(terms))
    cdef Py_ssize_t row, i, target
    memset(indptr, 0, (col_count + 2) * sizeof(int64_t))
    for i in range(terms.start, terms.stop):
        indptr[matrix.indices[i] + 2] += 1
    for i in range(col_count):
        indptr[i + 2] += indptr[i + 1]
    # indptr[col + 1] advances from the start of column `col` to its end.
    for row in range(rows.start, rows.stop):
        for i in range(max(matrix.indptr[row], terms.start), min(matrix.indptr[row + 1], terms.stop)):
            target = indptr[matrix.indices[i] + 1]
            indptr[matrix.indices[i] + 1] = target + 1
            indices[target], values[target] = row, matrix.values[i]
    return CsrMatrix(values, indices, indptr)
