# The linear operator: y = post_ops(x @ w + bias), and its gradients.

from math.activation_gradient cimport ActivationGradient
from math.channel_grid cimport ChannelGrid, get_channel_sums_bytes, make_channel_grid, should_prefetch
from runtime.interface cimport SHARED_BYTES, Workspace
from runtime.parallel cimport Range, TaskSet, choose_thread_count, partition_range, round_up, run_parallel
from simd.vector cimport CACHE_LINE_ELEMENTS, LANES, real
# requires: gemm/args.pxi gemm/cost_model.pxi gemm/driver.pxi gemm/output.pxi gemm/plan.pxi gemm/split_k.pxi
# requires: math/channel_sum_kernels.pxi math/channel_sums.pxi math/post_ops.pxi

cdef struct LinearArgs:
    Py_ssize_t rows
    Py_ssize_t in_features
    Py_ssize_t out_features
    GemmOperand x                   # (rows, in_features)
    GemmOperand w                   # (in_features, out_features)
    PackedWeights packed_weights    # optional; used by forward
    GemmDtype dtype
    Py_ssize_t y_stride             # leading dimension of y, dy and the activation gradient's array
    Py_ssize_t dx_stride
    Py_ssize_t dw_stride
    bint transposed_dw              # dw is stored as (out_features, in_features)
    bint accumulates_y              # these four add to the output array
    bint accumulates_dx
    bint accumulates_dw
    bint accumulates_db
    bint masks_dx                   # x is a ReLU's output, so dx is unspecified where x <= 0
    bint in_training                # w is updated between calls

# The task sets of a backward pass, divided into parts that each hold a range of every set. Giving
# dw to some threads and dx to others was 5-15% slower in a network, where rows of dx stay on a core.
cdef struct LinearBackwardJob:
    TaskSet task_sets[3]
    Py_ssize_t part_count


cdef LinearArgs make_linear_args(
    Py_ssize_t rows, Py_ssize_t in_features, Py_ssize_t out_features, const real* x, const real* w
) noexcept nogil:
    """Returns the arguments for contiguous row-major arrays."""
    cdef LinearArgs layer
    memset(&layer, 0, sizeof(LinearArgs))
    layer.rows, layer.in_features, layer.out_features = rows, in_features, out_features
    layer.x, layer.w = make_operand(x, in_features, 1), make_operand(w, out_features, 1)
    layer.y_stride = layer.dw_stride = out_features
    layer.dx_stride = in_features
    return layer


cdef inline void set_transposed_weights(LinearArgs* layer) noexcept nogil:
    """Declares that w and dw are stored as contiguous (out_features, in_features) arrays."""
    layer.w = make_operand(layer.w.data, 1, layer.in_features)
    layer.transposed_dw, layer.dw_stride = True, layer.in_features


cdef inline size_t get_linear_shared_bytes(Py_ssize_t rows, Py_ssize_t out_features) noexcept nogil:
    cdef ChannelGrid grid = make_channel_grid(rows, out_features, 1)
    return get_channel_sums_bytes(&grid)


cdef inline GemmArgs make_forward_args(
    const LinearArgs* layer, const real* bias, PostOps post_ops, real* y
) noexcept nogil:
    cdef GemmArgs args = make_gemm_args(
        layer.x, layer.w, layer.rows, layer.out_features, layer.in_features, y
    )
    args.ldc, args.beta, args.bias, args.post_ops = layer.y_stride, layer.accumulates_y, bias, post_ops
    args.dtype, args.packed_b = layer.dtype, layer.packed_weights
    return args


cdef void run_linear_forward(
    Workspace* workspace, const LinearArgs* layer, const real* bias, PostOps post_ops, real* y
) noexcept nogil:
    """Computes y (rows, out_features) = post_ops(x @ w + bias). `bias` may be NULL."""
    cdef GemmArgs args = make_forward_args(layer, bias, post_ops, y)
    gemm_choose_method(&args)
    if layer.in_training and should_split_k(&args):
        gemm_run_split_k(workspace, &args)
    else:
        gemm_run(workspace, &args)


cdef inline GemmArgs make_dw_args(const LinearArgs* layer, GemmOperand dz, real* dw) noexcept nogil:
    """Chooses the method for a dw in w's layout, so that dw's own layout does not change the rounding."""
    cdef GemmArgs args = make_gemm_args(
        transpose_operand(layer.x), dz, layer.in_features if dw != NULL else 0, layer.out_features,
        layer.rows, dw,
    )
    cdef bint transposed_w = layer.w.col_stride != 1
    args.ldc, args.beta, args.dtype = layer.dw_stride, layer.accumulates_dw, layer.dtype
    if transposed_w:
        gemm_transpose_args(&args)
    gemm_choose_method(&args)
    if transposed_w != layer.transposed_dw:
        if writes_in_place(&args):
            gemm_transpose_args(&args)
        else:
            args.transposes_result = not args.transposes_result
    return args


cdef inline GemmArgs make_dx_args(const LinearArgs* layer, GemmOperand dz, real* dx) noexcept nogil:
    cdef GemmArgs args = make_gemm_args(
        dz, transpose_operand(layer.w), layer.rows if dx != NULL else 0, layer.in_features,
        layer.out_features, dx,
    )
    args.ldc, args.beta, args.dtype = layer.dx_stride, layer.accumulates_dx, layer.dtype
    if layer.masks_dx and layer.x.col_stride == 1:
        args.output_mask, args.mask_stride = layer.x.data, layer.x.row_stride
    gemm_choose_method(&args)
    return args


cdef TaskSet plan_or_run_gemm(Workspace* workspace, GemmArgs* args, int threads) noexcept nogil:
    """Returns the product's tasks. If it needs the shared scratch, runs it and returns no task."""
    if needs_float64_sums(args) or args.method == GEMM_BLAS:
        gemm_run(workspace, args)
        return TaskSet(NULL, NULL, 0)
    return gemm_plan_tasks(args, threads)


cdef inline bint can_share_totals(const GemmArgs* args, size_t used_bytes) noexcept nogil:
    """Returns whether the product has one window of float64 accumulators that fits after `used_bytes`."""
    if not needs_float64_sums(args) or args.method == GEMM_BLAS:
        return False
    if args.m > WINDOW_ROWS or args.n > WINDOW_COLS:
        return False
    cdef size_t total_count = gemm_count_k_slices(args) * args.m * round_up(args.n, LANES)
    return used_bytes + total_count * sizeof(double) <= SHARED_BYTES


cdef struct BiasGradientJob:
    ChannelSums sums
    Py_ssize_t row_stride


cdef void run_bias_gradient_task(void* shared_job, Py_ssize_t chunk, char* scratch) noexcept nogil:
    cdef BiasGradientJob job = (<BiasGradientJob*>shared_job)[0]
    cdef ChannelGrid* grid = &job.sums.grid
    cdef Range channels = Range(0, grid.channels)
    cdef double* sums = job.sums.sums + chunk * 2 * grid.stride
    if job.row_stride == grid.channels:
        sum_chunk(&job.sums, chunk, channels)
        return
    memset(sums, 0, grid.stride * sizeof(double))
    grid.channels, grid.prefetches = job.row_stride, False
    add_sums(&job.sums, partition_range(grid.rows, 1, grid.chunks, chunk), channels, sums)


cdef void run_linear_backward_task(void* shared_job, Py_ssize_t part, char* scratch) noexcept nogil:
    cdef const LinearBackwardJob* job = <LinearBackwardJob*>shared_job
    cdef const TaskSet* task_set
    cdef Py_ssize_t i, index
    cdef Range indices
    for i in range(3):
        task_set = &job.task_sets[i]
        indices = partition_range(task_set.count, 1, job.part_count, part)
        for index in range(indices.start, indices.stop):
            task_set.task(task_set.job, index, scratch)


cdef void run_linear_backward(
    Workspace* workspace, const LinearArgs* layer, const real* dy, ActivationGradient activation_gradient,
    real* dx, real* dw, real* db,
) noexcept nogil:
    """Computes dx = dz @ w.T, dw = x.T @ dz and db = sum(dz), where dz = activation_gradient(dy).

    Skips each gradient that is NULL.
    """
    cdef GemmOperand dz = GemmOperand(dy, layer.y_stride, 1, activation_gradient)
    cdef GemmArgs dw_args = make_dw_args(layer, dz, dw), dx_args = make_dx_args(layer, dz, dx)
    cdef BiasGradientJob db_job
    db_job.row_stride = layer.y_stride
    db_job.sums = ChannelSums(
        GRADIENT, make_channel_grid(layer.rows, layer.out_features, 1), NULL, dy, activation_gradient, NULL,
        <double*>workspace.shared,
    )
    db_job.sums.grid.prefetches = should_prefetch(&db_job.sums.grid)
    cdef size_t db_bytes = get_channel_sums_bytes(&db_job.sums.grid)

    # The adjacent layers keep rows of x and dx on several cores, even if this layer has few outputs.
    cdef double transfer_cycles = 12.0 * dx_args.m * dx_args.n / CACHE_LINE_ELEMENTS
    cdef int threads = choose_thread_count(
        workspace, max(transfer_cycles, gemm_estimate_cycles(&dw_args) + gemm_estimate_cycles(&dx_args))
    )
    # For many rows, dw's k slices are scheduled with the same rows of dx, so dy is read from memory once.
    cdef bint shares_totals = can_share_totals(&dw_args, db_bytes)
    cdef int dx_parts = threads
    if shares_totals and layer.rows > TASK_ROWS:
        dx_parts = max(threads, gemm_count_k_slices(&dw_args))
    cdef LinearBackwardJob job
    job.task_sets[2] = plan_or_run_gemm(workspace, &dx_args, dx_parts)
    job.task_sets[1] = TaskSet(run_bias_gradient_task, &db_job, db_job.sums.grid.chunks if db != NULL else 0)
    if shares_totals:
        dw_args.totals = <double*>(workspace.shared + db_bytes)
        job.task_sets[0] = gemm_plan_tasks(&dw_args, threads)
    else:
        job.task_sets[0] = plan_or_run_gemm(workspace, &dw_args, threads)
    job.part_count = max(job.task_sets[0].count, job.task_sets[2].count, <Py_ssize_t>threads)
    run_parallel(workspace, TaskSet(run_linear_backward_task, &job, job.part_count), threads)
    if shares_totals:
        round_totals(&dw_args, <real*>workspace.scratch)

    cdef Py_ssize_t col
    if db != NULL:
        merge_chunks_parallel(workspace, &db_job.sums)
        for col in range(layer.out_features):
            db[col] = <real>(db_job.sums.sums[col] + (db[col] if layer.accumulates_db else 0))
