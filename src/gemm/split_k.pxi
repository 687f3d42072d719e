# Splits k in two, for weights that are updated between calls.
#
# The weight gradient and the update assign each core a range of the weights' rows. Splitting the
# forward product likewise keeps them in that core's cache, and only the smaller result is transferred.
# Training steps gain 7-20% on cores that share no L3, and 1-4% on those that do.

from math.cache_policy cimport CACHE_PREFETCH, prefetch_source, store_result
from runtime.interface cimport SHARED_BYTES, Workspace
from runtime.parallel cimport (
    Range, TaskSet, choose_thread_count, get_range_size, partition_range, run_parallel,
)
from simd.vector cimport LANES, load_partial, real, vec
# requires: gemm/args.pxi gemm/driver.pxi gemm/output.pxi gemm/target_table.pxi math/post_ops.pxi

cdef enum:
    MIN_SPLIT_K_BYTES = 192 * 1024

cdef struct SplitKJob:
    const GemmArgs* args
    GemmArgs parts[2]
    TaskSet task_sets[2]
    Py_ssize_t reduce_task_count


cdef inline bint should_split_k(const GemmArgs* args) noexcept nogil:
    if args.method in (GEMM_BLAS, GEMM_MASKED) or args.transposes_result or needs_float64_sums(args):
        return False
    return (
        args.b.col_stride == 1 and args.packed_b.panels == NULL and args.ldc == args.n
        and args.k >= max(3 * args.m, <Py_ssize_t>KR)
        and args.k * args.n * sizeof(real) >= MIN_SPLIT_K_BYTES
        and args.m * args.n * sizeof(real) <= SHARED_BYTES
    )


cdef void run_split_k_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const TaskSet* task_sets = (<SplitKJob*>job).task_sets
    cdef int half = index >= task_sets[0].count
    task_sets[half].task(task_sets[half].job, index - half * task_sets[0].count, scratch)


cdef void run_split_k_reduce_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const SplitKJob* halves = <SplitKJob*>job
    cdef const GemmArgs* args = halves.args
    cdef Range rows = partition_range(args.m, 1, halves.reduce_task_count, index)
    cdef Py_ssize_t i, stop = rows.stop * args.n
    cdef const real* partial_sums = halves.parts[1].c
    cdef real* result = args.c
    cdef vec total
    for i from rows.start * args.n <= i < stop by LANES:
        prefetch_source(CACHE_PREFETCH, partial_sums + i)
        total = load_partial(result + i, stop - i) + load_partial(partial_sums + i, stop - i)
        store_result(CACHE_PREFETCH, result + i, total, stop - i)
    gemm_apply_post_ops(args, rows, Range(0, args.n))


cdef void gemm_run_split_k(Workspace* workspace, const GemmArgs* args) noexcept nogil:
    cdef int i, threads = choose_thread_count(workspace, gemm_estimate_cycles(args))
    cdef SplitKJob halves
    cdef GemmArgs* part
    cdef Range depth
    halves.args, halves.reduce_task_count = args, min(threads, args.m)
    for i in range(2):
        part, depth = &halves.parts[i], partition_range(args.k, LANES, 2, i)
        part[0] = args[0]
        part.k, part.post_ops = get_range_size(depth), make_identity_post_ops()
        part.a.data += depth.start * part.a.col_stride
        part.b.data += depth.start * part.b.row_stride
        if i:
            part.bias, part.beta, part.c = NULL, 0, <real*>workspace.shared
        halves.task_sets[i] = gemm_plan_tasks(part, (threads + 1) // 2)
    cdef Py_ssize_t task_count = halves.task_sets[0].count + halves.task_sets[1].count
    run_parallel(workspace, TaskSet(run_split_k_task, &halves, task_count), threads)
    run_parallel(workspace, TaskSet(run_split_k_reduce_task, &halves, halves.reduce_task_count), threads)
