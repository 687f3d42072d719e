# Bindings of the preprocessing kernels. `x` is C-ordered (real or uint8), or a column-major real matrix.

from runtime.interface cimport Workspace
from runtime.parallel cimport TaskSet, ceil_div, choose_thread_count, round_up, run_parallel
from simd.vector cimport LANES, real
# requires: bindings/arrays.pxi gemm/microkernel.pxi ops/preprocessing/components.pxi
# requires: ops/preprocessing/moments.pxi ops/preprocessing/samples.pxi ops/preprocessing/transform.pxi
# requires: ops/preprocessing/tridiagonal.pxi

cdef extern from "numpy/ndarraytypes.h":
    Py_ssize_t get_axis_byte_stride "PyArray_STRIDE" (PyArrayObject* array, int axis)


cdef SampleMatrix parse_sample_matrix(object x):
    cdef PyArrayObject* array = <PyArrayObject*>x
    cdef Py_ssize_t itemsize = x.itemsize
    return SampleMatrix(
        get_array_address(x), get_dimension(x, 0), get_trailing_size(x, 1), itemsize == 1,
        1 if PyArray_IS_C_CONTIGUOUS(array) else get_axis_byte_stride(array, 1) // itemsize,
    )


def add_moments(x, weights, double total_weight, double previous_weight, table):
    """Merge the rows of `x` into `table`. NaN or inf gives a mean of NaN or a peak of inf."""
    cdef FeatureSums job = make_feature_sums(parse_sample_matrix(x), get_data_pointer(weights), total_weight)
    cdef double* statistics = <double*>get_array_address(table)
    cdef Workspace* workspace = acquire_workspace(get_moments_shared_bytes(&job))
    with nogil:
        run_moments(workspace, &job, previous_weight, statistics)
    release_workspace(workspace)


def rescale(x, terms, y, bint inverse=False):
    """y = (x - mean) / scale, or its inverse. Return whether `y` is finite."""
    cdef RescaleJob job = RescaleJob(
        parse_sample_matrix(x), get_data_pointer(terms), get_dimension(terms, 1), inverse,
        get_data_pointer(y), 0, False,
    )
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        rescale_samples(workspace, &job)
    release_workspace(workspace)
    return not job.has_non_finite


def add_scatter(x, terms, totals, packed):
    """Add the scatter matrix to the lower triangles of `totals`, whose side is a multiple of SLAB_COLS."""
    cdef ScatterJob job
    job.x, job.terms = parse_sample_matrix(x), get_data_pointer(terms)
    job.totals, job.packed = <double*>get_array_address(totals), get_data_pointer(packed)
    job.slice_count, job.side = get_dimension(totals, 0), get_dimension(totals, 1)
    job.slab_count = ceil_div(job.x.cols, SLAB_COLS)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        scatter_samples(workspace, &job)
    release_workspace(workspace)


def project(x, terms, axes, y):
    """y = (x - mean) @ axes, with `axes` packed in slabs."""
    cdef ProjectionJob job = ProjectionJob(
        parse_sample_matrix(x), get_data_pointer(terms), get_data_pointer(axes), get_data_pointer(y),
        get_dimension(y, 1), 0
    )
    cdef Workspace* workspace = acquire_workspace(0)
    cdef int threads = choose_thread_count(
        workspace, 0.2 * job.x.rows * (job.x.cols + 8) * (1 + ceil_div(job.outputs, LANES))
    )
    job.task_count = min(round_up(ceil_div(job.x.rows, PROJECTED_ROWS), threads), ceil_div(job.x.rows, MR))
    with nogil:
        run_parallel(workspace, TaskSet(project_task, &job, job.task_count), threads)
    release_workspace(workspace)


def tridiagonalize(matrix, diagonal, off_diagonal):
    """Reduce the lower triangle of `matrix`, which has at least one row and column of padding."""
    cdef Py_ssize_t stride = get_dimension(matrix, 1)
    cdef real* diagonal_data = get_data_pointer(diagonal)
    cdef real* off_diagonal_data = get_data_pointer(off_diagonal)
    cdef Workspace* workspace = acquire_workspace((2 + MAX_STRIP_PARTS) * stride * sizeof(real))
    cdef real* shared = <real*>workspace.shared
    cdef ReflectionJob job = ReflectionJob(
        get_data_pointer(matrix), stride, get_dimension(diagonal, 0), 1, shared, shared + stride,
        shared + 2 * stride
    )
    try:
        with nogil:
            reduce_to_tridiagonal(workspace, &job, diagonal_data, off_diagonal_data)
    finally:
        release_workspace(workspace)


def back_transform_eigenvectors(matrix, Py_ssize_t size, vectors):
    """Apply the reflections in `matrix` to the rows of `vectors`, which are zero-padded to strips."""
    cdef BackTransformJob job = BackTransformJob(
        get_data_pointer(matrix), get_dimension(matrix, 1), get_data_pointer(vectors), size
    )
    cdef Py_ssize_t task_count = get_dimension(vectors, 0) // BACK_TRANSFORM_VECTORS
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_parallel(
            workspace, TaskSet(back_transform_task, &job, task_count),
            choose_thread_count(workspace, 0.5 * task_count * size * size)
        )
    release_workspace(workspace)


def bisect_eigenvalues(diagonal, squares, values):
    """Find the largest eigenvalues, in descending order. They must be in [0, 1]."""
    cdef BisectionJob job = BisectionJob(
        get_data_pointer(diagonal), get_data_pointer(squares), get_dimension(diagonal, 0),
        get_data_pointer(values), get_dimension(values, 0)
    )
    cdef Py_ssize_t task_count = ceil_div(job.count, BISECTION_VECTORS * LANES)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        run_parallel(
            workspace, TaskSet(bisect_task, &job, task_count),
            choose_thread_count(workspace, 1000.0 * task_count * job.size)
        )
    release_workspace(workspace)
