# Runs blocks of rows through a whole program, so that a block's activations stay in cache.
#
# With enough rows, each thread takes whole blocks and never waits for another. With few, the threads
# share each kernel. The results are bitwise identical.

from ops.nodes.step cimport ExecutionContext
from runtime.enums cimport ELEMENT_CSR, ELEMENT_FLOAT, ElementType
from runtime.interface cimport Workspace
from runtime.parallel cimport (
    Range, TaskSet, ceil_div, choose_thread_count, fetch_and_add, get_range_size, round_up, run_parallel,
)
from simd.vector cimport LANES, real
# requires: executor/gather.pxi executor/program.pxi gemm/csr.pxi gemm/microkernel.pxi

cdef struct BlockingRule:
    Py_ssize_t max_block_rows
    Py_ssize_t min_worker_rows  # with fewer, the threads divide each layer's weights instead
    double row_work             # in multiply-adds
    bint is_batch_invariant     # no row's result depends on its block, so blocks may follow the threads

# An input or output of the program.
cdef struct PredictionArgument:
    Py_ssize_t buffer
    ElementType element_type
    bint batched
    Py_ssize_t size             # in elements, per row if `batched`
    char* data
    CsrMatrix csr               # in place of `data`

cdef struct PredictionWorker:
    ExecutionContext context
    CsrMatrix* csr_blocks       # one per argument
    Py_ssize_t failed_step
    bint is_finite

cdef struct PredictionJob:
    const StepProgram* program
    const PredictionArgument* arguments
    Py_ssize_t argument_count
    bint checks_finite
    Py_ssize_t row_count
    Py_ssize_t block_rows
    Py_ssize_t next_block       # workers take the blocks after their first in the order of arrival
    PredictionWorker* workers
    Py_ssize_t worker_count


cdef void plan_blocks(
    PredictionJob* job, const BlockingRule* rule, Workspace* workspace, Py_ssize_t row_count
) noexcept nogil:
    cdef Py_ssize_t block_count = max(1, ceil_div(row_count, rule.max_block_rows))
    cdef int threads = choose_thread_count(workspace, row_count * rule.row_work / (2 * LANES))
    job.row_count, job.worker_count = row_count, 1
    if rule.is_batch_invariant:
        if row_count >= threads * rule.min_worker_rows:
            job.worker_count, block_count = threads, round_up(block_count, threads)
    elif block_count > 1:
        block_count = round_up(block_count, 2)
        job.worker_count = threads if block_count >= threads else 1
    job.block_rows = max(1, ceil_div(row_count, block_count))
    job.next_block = job.worker_count
    if rule.is_batch_invariant and block_count > job.worker_count and job.block_rows > MR:
        job.block_rows = round_up(job.block_rows, MR)


cdef bint is_block_finite(const PredictionJob* job, const ExecutionContext* context) noexcept nogil:
    cdef const PredictionArgument* argument
    cdef Py_ssize_t index, rows = context.batch_size
    cdef void* data
    for index in range(job.argument_count):
        argument = &job.arguments[index]
        data = context.buffers[argument.buffer]
        if argument.element_type == ELEMENT_CSR and not is_csr_finite(
            context.workspace, <CsrMatrix*>data, rows
        ):
            return False
        if argument.element_type == ELEMENT_FLOAT and not are_values_finite(
            context.workspace, <real*>data, argument.size * (rows if argument.batched else 1)
        ):
            return False
    return True


cdef void predict_block(const PredictionJob* job, PredictionWorker* worker, Range rows) noexcept nogil:
    cdef ExecutionContext* context = &worker.context
    cdef const PredictionArgument* argument
    cdef Py_ssize_t index, offset, start = rows.start
    context.batch_size = get_range_size(rows)
    for index in range(job.argument_count):
        argument = &job.arguments[index]
        if argument.element_type == ELEMENT_CSR:
            worker.csr_blocks[index] = argument.csr
            worker.csr_blocks[index].indptr += start
            context.buffers[argument.buffer] = &worker.csr_blocks[index]
        else:
            offset = start * argument.size * (sizeof(real) if argument.element_type == ELEMENT_FLOAT else 8)
            context.buffers[argument.buffer] = argument.data + (offset if argument.batched else 0)
    worker.failed_step = run_program(job.program, context)
    # Afterwards, because the first product hides the wait for memory and this pass would not.
    if job.checks_finite and worker.failed_step < 0:
        worker.is_finite = is_block_finite(job, context)


cdef void prediction_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef PredictionJob* job = <PredictionJob*>shared_job
    cdef PredictionWorker* worker = &job.workers[index]
    cdef Py_ssize_t start = index * job.block_rows
    while (start < job.row_count or start == 0) and worker.failed_step < 0 and worker.is_finite:
        predict_block(job, worker, Range(start, min(start + job.block_rows, job.row_count)))
        if job.worker_count * job.block_rows >= job.row_count:
            return
        start = fetch_and_add(&job.next_block, 1) * job.block_rows


cdef void run_prediction(Workspace* workspace, PredictionJob* job) noexcept nogil:
    """Each worker has a workspace of its own: `workspace` if it is the only one."""
    if job.worker_count == 1:
        prediction_task(job, 0, NULL)
    else:
        run_parallel(workspace, TaskSet(prediction_task, job, job.worker_count), job.worker_count)
