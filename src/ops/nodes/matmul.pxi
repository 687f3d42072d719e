# Sets of independent matrix products: of two batches of matrices, and of a batch with one weight per group.

from ops.nodes.step cimport (
    ExecutionContext, Step, get_input_data, get_input_gradient, get_output_data, get_output_gradient,
)
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, run_parallel
from simd.vector cimport LANES, real
# requires: gemm/args.pxi gemm/cost_model.pxi gemm/driver.pxi gemm/microkernel.pxi gemm/pack.pxi gemm/plan.pxi
# requires: gemm/target_table.pxi ops/nodes/table.pxi

cdef enum:
    MAX_TINY_PRODUCT_SIZE = 1 << 17         # in multiply-adds; these do not repay choosing a method
    MAX_SERIAL_PRODUCT_SIZE = 1 << 22       # the threads share each larger product

# One matrix for each batch row and group. Either `row_stride` or `col_stride` is 1.
cdef struct MatrixSet:
    const real* data
    Py_ssize_t rows
    Py_ssize_t cols
    Py_ssize_t batch_stride
    Py_ssize_t group_stride
    Py_ssize_t row_stride
    Py_ssize_t col_stride

# c = a @ b for each of `product_count` matrices.
cdef struct ProductSetJob:
    MatrixSet a
    MatrixSet b
    MatrixSet c
    Py_ssize_t group_count
    Py_ssize_t product_count
    Py_ssize_t task_count


cdef inline MatrixSet transpose_matrix_set(MatrixSet matrices) noexcept nogil:
    matrices.rows, matrices.cols = matrices.cols, matrices.rows
    matrices.row_stride, matrices.col_stride = matrices.col_stride, matrices.row_stride
    return matrices


cdef inline MatrixSet replace_matrix_data(MatrixSet matrices, const real* data) noexcept nogil:
    matrices.data = data
    return matrices


cdef inline GemmArgs make_product_args(const ProductSetJob* job) noexcept nogil:
    cdef GemmArgs args = make_gemm_args(
        make_operand(NULL, job.a.row_stride, job.a.col_stride),
        make_operand(NULL, job.b.row_stride, job.b.col_stride), job.c.rows, job.c.cols, job.a.cols, NULL,
    )
    args.ldc = job.c.row_stride
    return args


cdef inline void select_product(const ProductSetJob* job, Py_ssize_t index, GemmArgs* args) noexcept nogil:
    cdef Py_ssize_t row = index // job.group_count, group = index % job.group_count
    args.a.data = job.a.data + row * job.a.batch_stride + group * job.a.group_stride
    args.b.data = job.b.data + row * job.b.batch_stride + group * job.b.group_stride
    args.c = <real*>job.c.data + row * job.c.batch_stride + group * job.c.group_stride


cdef void serial_products_task(void* shared_job, Py_ssize_t task, char* scratch) noexcept nogil:
    cdef const ProductSetJob* job = <ProductSetJob*>shared_job
    cdef Range products = partition_range(job.product_count, 1, job.task_count, task)
    cdef Py_ssize_t index
    cdef GemmArgs args
    for index in range(products.start, products.stop):
        args = make_product_args(job)
        select_product(job, index, &args)
        gemm_choose_method(&args)
        gemm_run_serial(&args, scratch)


cdef void tiny_products_task(void* shared_job, Py_ssize_t task, char* scratch) noexcept nogil:
    """Calls the microkernel directly, as dividing such a product into blocks takes longer than it."""
    cdef const ProductSetJob* job = <ProductSetJob*>shared_job
    cdef Range products = partition_range(job.product_count, 1, job.task_count, task)
    cdef GemmArgs args = make_product_args(job)
    cdef Py_ssize_t index, row, col
    cdef GemmTile tile
    memset(&tile, 0, sizeof(GemmTile))
    tile.depth = tile.run_depth = args.k
    tile.a_row_stride, tile.a_k_stride = args.a.row_stride, args.a.col_stride
    tile.b, tile.b_stride, tile.c_stride = <real*>scratch, NR, args.ldc
    for index in range(products.start, products.stop):
        select_product(job, index, &args)
        for col from 0 <= col < args.n by NR:
            tile.cols = min(<Py_ssize_t>NR, args.n - col)
            pack_b_panels(&args.b, Range(0, args.k), Range(col, col + tile.cols), <real*>scratch, NR)
            for row from 0 <= row < args.m by MR:
                tile.rows = min(<Py_ssize_t>MR, args.m - row)
                tile.a, tile.c = args.a.data + row * tile.a_row_stride, args.c + row * args.ldc + col
                run_microkernel(&tile)


cdef void run_product_set(
    Workspace* workspace, MatrixSet a, MatrixSet b, MatrixSet c, Py_ssize_t batch_size, Py_ssize_t group_count
) noexcept nogil:
    """Computes c = a @ b, unless c's data is NULL."""
    if c.data == NULL:
        return
    if c.col_stride != 1:
        a, b, c = transpose_matrix_set(b), transpose_matrix_set(a), transpose_matrix_set(c)
    cdef ProductSetJob job = ProductSetJob(a, b, c, group_count, batch_size * group_count, 1)
    cdef double size = <double>c.rows * c.cols * a.cols
    cdef Py_ssize_t index
    cdef GemmArgs args
    if size > MAX_SERIAL_PRODUCT_SIZE or a.cols > FLOAT64_SUM_MIN_K:
        for index in range(job.product_count):
            args = make_product_args(&job)
            select_product(&job, index, &args)
            gemm_choose_method(&args)
            gemm_run(workspace, &args)
        return
    cdef int threads = choose_thread_count(workspace, job.product_count * (100 + 0.5 * size / LANES))
    cdef TaskSet tasks = TaskSet(serial_products_task, &job, threads)
    if size <= MAX_TINY_PRODUCT_SIZE and 0 < a.cols <= KR:
        tasks.task = tiny_products_task
    job.task_count = threads
    run_parallel(workspace, tasks, threads)


cdef bint run_product_node(
    ExecutionContext* context, const Step* step, MatrixSet a, MatrixSet b, MatrixSet c, Py_ssize_t batch_size,
    bint is_forward,
) noexcept nogil:
    cdef Py_ssize_t group_count = <Py_ssize_t>step.arguments[0]
    if is_forward:
        run_product_set(context.workspace, a, b, c, batch_size, group_count)
        return True
    cdef MatrixSet dc = replace_matrix_data(c, get_output_gradient(context, step))
    cdef MatrixSet da = replace_matrix_data(a, get_input_gradient(context, step, 0))
    cdef MatrixSet db = replace_matrix_data(b, get_input_gradient(context, step, 1))
    run_product_set(context.workspace, dc, transpose_matrix_set(b), da, batch_size, group_count)
    run_product_set(context.workspace, transpose_matrix_set(a), dc, db, batch_size, group_count)
    return True


cdef inline MatrixSet read_matmul_input(
    const ExecutionContext* context, const Step* step, int index
) noexcept nogil:
    cdef const double* extents = &step.arguments[1 + index]
    cdef const double* strides = &step.arguments[4 + 3 * index]
    return MatrixSet(
        get_input_data(context, step, index), <Py_ssize_t>extents[0], <Py_ssize_t>extents[1],
        step.inputs[index].size, <Py_ssize_t>strides[0], <Py_ssize_t>strides[1], <Py_ssize_t>strides[2],
    )


cdef bint run_matmul_node(ExecutionContext* context, const Step* step, bint is_forward) noexcept nogil:
    cdef MatrixSet a = read_matmul_input(context, step, 0), b = read_matmul_input(context, step, 1)
    cdef MatrixSet c = MatrixSet(
        get_output_data(context, step), a.rows, b.cols, step.output.size, a.rows * b.cols, b.cols, 1
    )
    return run_product_node(context, step, a, b, c, context.batch_size, is_forward)


cdef bint matmul_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_matmul_node(context, step, True)


cdef bint matmul_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_matmul_node(context, step, False)


cdef bint run_grouped_linear_node(
    ExecutionContext* context, const Step* step, bint is_forward
) noexcept nogil:
    """The batch is the rows of each group's product."""
    cdef Py_ssize_t m = context.batch_size, k = step.inputs[0].width, n = step.output.width
    cdef MatrixSet x = MatrixSet(get_input_data(context, step, 0), m, k, 0, k, step.inputs[0].size, 1)
    cdef MatrixSet weight = MatrixSet(get_input_data(context, step, 1), k, n, 0, k * n, n, 1)
    cdef MatrixSet y = MatrixSet(get_output_data(context, step), m, n, 0, n, step.output.size, 1)
    if step.arguments[1]:
        weight.row_stride, weight.col_stride = 1, k
    return run_product_node(context, step, x, weight, y, 1, is_forward)


cdef bint grouped_linear_node_forward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_grouped_linear_node(context, step, True)


cdef bint grouped_linear_node_backward(ExecutionContext* context, const Step* step) noexcept nogil:
    return run_grouped_linear_node(context, step, False)


register_kernel("matmul", matmul_node_forward, matmul_node_backward, NULL)
register_kernel("grouped_linear", grouped_linear_node_forward, grouped_linear_node_backward, NULL)
