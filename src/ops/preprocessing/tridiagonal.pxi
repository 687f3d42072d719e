# Householder tridiagonalization of a scatter matrix of trace 1, eigenvalues by bisection, and
# back-transformation of the eigenvectors.
#
# LAPACK's routines for this were rejected: they wake the BLAS's threads, which spin on afterwards
# and halve the speed of the projection that follows. Only the float64 build is used.
#
# Reflections I - u u' clear the rows from the last one up, and each u is left in its row. One pass
# over the lower triangle both applies a reflection and multiplies by the next u. The matrix is
# padded with zeros to whole strips, and the strips' diagonal blocks are kept in full.

from cpython.exc cimport PyErr_CheckSignals

from math.lanes cimport reduce_sum, zero
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, TaskSet, ceil_div, round_up, run_parallel
from simd.vector cimport (
    LANES, get_first_lane, less, load, load_partial, multiply_add, not_less, real, splat, store,
    store_partial, vec, vec_select, zero_unless,
)
# requires: math/channel_sums.pxi

cdef enum:
    STRIP_ROWS = 8
    REFLECTION_ROWS = 4          # of a strip, that share their loads
    MAX_STRIP_PARTS = 8
    BACK_TRANSFORM_VECTORS = 8
    BISECTION_VECTORS = 4           # enough to hide a division's latency
    BISECTION_STEPS = 60

cdef struct ReflectionJob:
    real* matrix
    Py_ssize_t stride
    Py_ssize_t size             # of the leading submatrix that is not yet reduced
    Py_ssize_t parts            # strips are assigned round-robin, for cache affinity
    real* v                     # the pending update: matrix -= v w' + w v'
    real* w
    real* products              # (parts, step): the updated matrix times u

cdef struct BackTransformJob:
    const real* matrix
    Py_ssize_t stride
    real* vectors
    Py_ssize_t size

cdef struct BisectionJob:
    const real* diagonal
    const real* squares         # of the entry before each diagonal one; above 0
    Py_ssize_t size
    real* values
    Py_ssize_t count


cdef inline void reflect_columns(
    const ReflectionJob* job, const real* u, Py_ssize_t first, Range cols, vec* dots,
    real* upper_products
) noexcept nogil:
    """`upper_products` accumulates the products of the upper triangle; it is NULL in a diagonal block."""
    cdef vec entry, v, w, u_values, total = zero()
    cdef vec factors[REFLECTION_ROWS][3]
    cdef real* rows = job.matrix + first * job.stride
    cdef Py_ssize_t i, col
    for i in range(REFLECTION_ROWS):
        factors[i][:] = [splat(-job.v[first + i]), splat(-job.w[first + i]), splat(u[first + i])]
    for col from cols.start <= col < cols.stop by LANES:
        v, w, u_values = load(job.v + col), load(job.w + col), load(u + col)
        if upper_products != NULL:
            total = load(upper_products + col)
        for i in range(REFLECTION_ROWS):
            entry = multiply_add(factors[i][0], w, load(rows + i * job.stride + col))
            entry = multiply_add(factors[i][1], v, entry)
            store(rows + i * job.stride + col, entry)
            dots[i] = multiply_add(entry, u_values, dots[i])
            total = multiply_add(entry, factors[i][2], total)
        if upper_products != NULL:
            store(upper_products + col, total)


cdef void reflect_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef ReflectionJob job = (<ReflectionJob*>shared_job)[0]  # a copy, which stores cannot alias
    cdef Py_ssize_t round_index, start, first, i, side = round_up(job.size, STRIP_ROWS)
    cdef Py_ssize_t round_count = ceil_div(side // STRIP_ROWS - index, job.parts)
    cdef const real* u = job.matrix + job.size * job.stride
    cdef real* products = job.products + index * job.stride
    cdef vec dots[REFLECTION_ROWS]
    if job.parts > 1:
        prefetch_all(u, side * sizeof(real))
        prefetch_all(job.v, side * sizeof(real))
        prefetch_all(job.w, side * sizeof(real))
    memset(products, 0, side * sizeof(real))
    for round_index in range(round_count):
        # Alternate the direction, so that a pass starts on cached rows.
        start = round_index if job.size % 2 else round_count - 1 - round_index
        start = (index + job.parts * start) * STRIP_ROWS
        for first from start <= first < min(start + STRIP_ROWS, job.size) by REFLECTION_ROWS:
            for i in range(REFLECTION_ROWS):
                dots[i] = zero()
            reflect_columns(&job, u, first, Range(0, start), dots, products)
            reflect_columns(&job, u, first, Range(start, start + STRIP_ROWS), dots, NULL)
            for i in range(REFLECTION_ROWS):
                products[first + i] += get_first_lane(reduce_sum(dots[i]))


cdef real compute_dot_product(const real* a, const real* b, Py_ssize_t count) noexcept nogil:
    cdef vec total = zero()
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        total = multiply_add(load_partial(a + i, count - i), load_partial(b + i, count - i), total)
    return get_first_lane(reduce_sum(total))


cdef real make_reflector(real* row, Py_ssize_t count) noexcept nogil:
    """Overwrite `row` with the Householder vector, and return the reflected last entry."""
    cdef real last = row[count - 1], tail_squares = compute_dot_product(row, row, count - 1), norm, factor = 0
    cdef Py_ssize_t col
    if tail_squares > 1e-60:          # smaller values are negligible, and would produce denormals
        norm = sqrt(tail_squares + last * last)
        factor = 1 / sqrt(norm * (norm + fabs(last)))
        last = norm if last < 0 else -norm
        row[count - 1] -= last
    for col in range(count):
        row[col] *= factor
    return last


cdef void finish_reflection(ReflectionJob* job) noexcept nogil:
    cdef const real* u = job.matrix + job.size * job.stride
    cdef real* products = job.products
    cdef Py_ssize_t part, col
    for part in range(1, job.parts):
        for col in range(job.size):
            products[col] += products[part * job.stride + col]
    cdef real half = compute_dot_product(products, u, job.size) / 2
    memcpy(job.v, u, job.size * sizeof(real))
    for col in range(job.size):
        job.w[col] = products[col] - half * u[col]


cdef int reduce_to_tridiagonal(
    Workspace* workspace, ReflectionJob* job, real* diagonal, real* off_diagonal
) except -1 nogil:
    cdef Py_ssize_t size, col
    cdef real* row
    cdef real v, w
    for size in range(job.size):
        for col in range(size - size % STRIP_ROWS, size):
            job.matrix[col * job.stride + size] = job.matrix[size * job.stride + col]
    memset(job.v, 0, 2 * job.stride * sizeof(real))
    for size in range(job.size - 1, -1, -1):
        row, v, w = job.matrix + size * job.stride, job.v[size], job.w[size]
        for col in range(size + 1):
            row[col] -= v * job.w[col] + w * job.v[col]
        diagonal[size] = row[size]
        memset(row + size, 0, (round_up(size + 1, STRIP_ROWS) - size) * sizeof(real))
        if size == 0:
            return 0
        if size >= 1024 and size % 32 == 0:     # this takes seconds on thousands of features
            with gil:
                PyErr_CheckSignals()
        job.v[size] = job.w[size] = 0
        off_diagonal[size - 1] = make_reflector(row, size)
        job.size = size
        job.parts = 1 if size < 320 else 2 if size < 1024 else MAX_STRIP_PARTS
        run_parallel(workspace, TaskSet(reflect_task, job, job.parts), min(workspace.threads, job.parts))
        finish_reflection(job)


cdef void back_transform_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    """As above, one pass applies a reflection and multiplies by the next u."""
    cdef BackTransformJob job = (<BackTransformJob*>shared_job)[0]        # a copy, which stores cannot alias
    cdef real* vectors = job.vectors + index * BACK_TRANSFORM_VECTORS * job.stride
    cdef const real* u
    cdef vec dots[BACK_TRANSFORM_VECTORS]
    cdef vec pending_factors[BACK_TRANSFORM_VECTORS]
    cdef vec entry, u_values, next_u_values
    cdef Py_ssize_t size, col, j
    for j in range(BACK_TRANSFORM_VECTORS):
        dots[j] = zero()
    for size in range(job.size):
        u = job.matrix + size * job.stride
        for j in range(BACK_TRANSFORM_VECTORS):
            pending_factors[j], dots[j] = -reduce_sum(dots[j]), zero()
        for col from 0 <= col <= size by LANES:
            u_values, next_u_values = load(u + col), load(u + job.stride + col)
            for j in range(BACK_TRANSFORM_VECTORS):
                entry = multiply_add(u_values, pending_factors[j], load(vectors + j * job.stride + col))
                store(vectors + j * job.stride + col, entry)
                dots[j] = multiply_add(next_u_values, entry, dots[j])


cdef void bisect_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    """One eigenvalue per lane. The count of non-negative pivots is that of eigenvalues above a point."""
    cdef const BisectionJob* job = <BisectionJob*>shared_job
    cdef Py_ssize_t _, row, j, first = index * BISECTION_VECTORS * LANES
    cdef real ranks[BISECTION_VECTORS * LANES]
    cdef vec points[BISECTION_VECTORS]
    cdef vec pivots[BISECTION_VECTORS]
    cdef vec above[BISECTION_VECTORS]
    cdef real half_width = 0.25
    for j in range(BISECTION_VECTORS * LANES):
        ranks[j] = first + j
    for j in range(BISECTION_VECTORS):
        points[j] = splat(0.5)
    for _ in range(BISECTION_STEPS):
        for j in range(BISECTION_VECTORS):
            pivots[j], above[j] = splat(INFINITY), zero()
        for row in range(job.size):
            for j in range(BISECTION_VECTORS):
                pivots[j] = (splat(job.diagonal[row]) - points[j]) - splat(job.squares[row]) / pivots[j]
                above[j] = above[j] + zero_unless(not_less(pivots[j], zero()), splat(1))
        for j in range(BISECTION_VECTORS):
            points[j] = points[j] + vec_select(
                less(load(ranks + j * LANES), above[j]), splat(half_width), splat(-half_width)
            )
        half_width /= 2
    for j in range(min(<Py_ssize_t>BISECTION_VECTORS, ceil_div(job.count - first, LANES))):
        store_partial(job.values + first + j * LANES, points[j], job.count - first - j * LANES)
