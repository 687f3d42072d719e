# Prediction as Python calls it: the checks, the allocation and the run in one call.

cimport cython
cimport numpy as cnp

from runtime.enums cimport ELEMENT_CSR, ElementType
from runtime.interface cimport CACHE_LINE, Workspace
from runtime.parallel cimport round_up
from simd.int8 cimport HAS_INT8_DOT, detect_int8_dot
from simd.vector cimport LANES
# requires: bindings/arrays.pxi bindings/linear.pxi bindings/program.pxi executor/prediction.pxi
# requires: executor/program.pxi gemm/args.pxi gemm/csr.pxi gemm/fixed_order.pxi gemm/int8.pxi
# requires: gemm/packed_weights.pxi

cdef enum:
    MAX_WORK_WITH_GIL = 100000      # multiply-adds; it takes longer to hand the GIL to another thread


def count_panel_elements(Py_ssize_t k, Py_ssize_t n, bint bf16):
    return get_packed_size(k, n, GEMM_BF16) if bf16 else k * round_up(n, LANES)


def pack_panels(weight, bint bf16, panels):
    """`weight` is a C- or Fortran-contiguous (k, n) matrix."""
    cdef Py_ssize_t k = get_dimension(weight, 0), n = get_dimension(weight, 1)
    cdef GemmOperand source = make_operand(get_data_pointer(weight), 1, k)
    if cnp.PyArray_IS_C_CONTIGUOUS(weight):
        source = make_operand(source.data, n, 1)
    if bf16:
        pack_weights_into(&source, k, n, GEMM_BF16, get_data_pointer(panels))
    else:
        pack_fixed_order_panels(&source, k, n, get_data_pointer(panels))


def get_int8_strip_width():
    return INT8_STRIP_COLS


def use_int8_dot(bint enabled):
    """Returns whether int8 products now use dot-product instructions. Tests run both variants."""
    global has_int8_dot
    has_int8_dot = enabled and HAS_INT8_DOT and detect_int8_dot()
    return has_int8_dot


@cython.final
@cython.auto_pickle(False)
cdef class PredictionRunner:
    """Built from a fastnn._graph.prediction.PredictionDescription. Threads may share it."""

    cdef Program program
    cdef list parameters
    cdef list output_shapes
    cdef object dtype
    cdef bytearray argument_memory
    cdef Py_ssize_t input_count
    cdef Py_ssize_t argument_count
    cdef tuple row_shape            # of the only input, or None if `try_predict` does not apply
    cdef Py_ssize_t max_call_rows
    cdef BlockingRule blocking
    cdef bint checks_finite

    def __init__(self, Program program, description):
        cdef Py_ssize_t index
        self.program, self.parameters, self.dtype = program, description.parameters, description.dtype
        self.output_shapes, self.checks_finite = description.output_shapes, description.checks_finite
        self.blocking = BlockingRule(
            description.max_block_rows, description.min_worker_rows, description.row_work,
            description.is_batch_invariant
        )
        self.max_call_rows, self.argument_count = description.max_call_rows, len(description.arguments)
        self.input_count = self.argument_count - len(self.output_shapes)
        self.argument_memory = bytearray(self.argument_count * sizeof(PredictionArgument))
        cdef PredictionArgument* argument = <PredictionArgument*><char*>self.argument_memory
        for index, (element_type, batched, size) in enumerate(description.arguments):
            argument.buffer = 1 + index + (0 if index < self.input_count else len(self.parameters))
            argument.element_type = <ElementType><int>element_type
            argument.batched, argument.size = batched, size
            argument += 1
        argument -= self.argument_count
        if self.input_count == 1 and self.argument_count == 2 and argument.batched:
            self.row_shape = None if argument.element_type == ELEMENT_CSR else description.input_shapes[0]

    cdef Py_ssize_t count_rows(self, tuple inputs) except -1:
        """Also validates the inputs."""
        cdef const PredictionArgument* arguments = <PredictionArgument*><char*>self.argument_memory
        cdef Py_ssize_t index, rows, row_count = -1
        if len(inputs) != self.input_count:
            raise ValueError(f"expected {self.input_count} inputs, got {len(inputs)}")
        for index in range(self.input_count):
            array = inputs[index]
            if arguments[index].element_type == ELEMENT_CSR:
                rows = len(array[2]) - 1
            elif not (
                has_element_type(array, arguments[index].element_type)
                and cnp.PyArray_NDIM(array) >= arguments[index].batched
                and get_trailing_size(array, arguments[index].batched) == arguments[index].size
            ):
                raise ValueError(
                    f"input {index} must be a C-contiguous array of the model's dtype with "
                    f"{arguments[index].size} elements per row"
                )
            elif arguments[index].batched:
                rows = get_dimension(array, 0)
            else:
                continue
            if row_count not in (-1, rows):
                raise ValueError(f"input {index} has {rows} rows, but an earlier input has {row_count}")
            row_count = rows
        return max(row_count, 0)

    cdef void prepare_worker(
        self, PredictionWorker* worker, Py_ssize_t block_rows, char* memory
    ) except *:
        cdef Py_ssize_t index
        worker.csr_blocks, worker.failed_step, worker.is_finite = <CsrMatrix*>memory, -1, True
        worker.context = make_execution_context(
            &self.program.program, block_rows, NULL, memory + self.argument_count * sizeof(CsrMatrix)
        )
        for index in range(len(self.parameters)):
            worker.context.buffers[1 + self.input_count + index] = get_array_address(self.parameters[index])

    def try_predict(self, x):
        """Returns the output, or None if `x` needs conversion or a value is not finite."""
        cdef const PredictionArgument* argument = <PredictionArgument*><char*>self.argument_memory
        cdef int axis
        if self.row_shape is None or not (
            cnp.PyArray_CheckExact(x) and has_element_type(x, argument.element_type)
            and cnp.PyArray_NDIM(x) == 1 + len(self.row_shape)
            and get_dimension(x, 0) <= self.max_call_rows
        ):
            return None
        for axis in range(len(self.row_shape)):
            if get_dimension(x, 1 + axis) != <Py_ssize_t>self.row_shape[axis]:
                return None
        try:
            outputs = self.run((x,), get_dimension(x, 0))
        except FloatingPointError:
            return None
        return None if outputs is None else outputs[0]

    def predict(self, tuple inputs):
        """Returns the list of outputs, or None if an input or output is not finite."""
        return self.run(inputs, self.count_rows(inputs))

    cdef list run(self, tuple inputs, Py_ssize_t row_count):
        cdef double stack_scratch[STACK_SCRATCH_BYTES >> 3]
        cdef char* memory = <char*>stack_scratch
        cdef PredictionJob job
        cdef Py_ssize_t index
        cdef list outputs = []
        for batched, shape in self.output_shapes:
            outputs.append(empty((row_count,) + <tuple>shape if batched else shape, self.dtype))
        cdef Workspace* workspace = acquire_workspace(0)
        plan_blocks(&job, &self.blocking, workspace, row_count)
        release_workspace(workspace)
        job.program, job.checks_finite = &self.program.program, self.checks_finite
        cdef ProgramSizes sizes = self.program.get_sizes(job.block_rows)
        workspace = acquire_workspace(sizes.shared)
        cdef Py_ssize_t acquired_count = 0
        cdef size_t header_bytes = (
            self.argument_count * sizeof(PredictionArgument) + job.worker_count * sizeof(PredictionWorker)
        )
        cdef size_t worker_bytes = self.argument_count * sizeof(CsrMatrix) + sizes.scratch + CACHE_LINE
        cdef PredictionArgument* arguments
        try:
            if header_bytes + job.worker_count * worker_bytes > STACK_SCRATCH_BYTES:
                scratch_array = allocate_bytes(header_bytes + job.worker_count * worker_bytes)
                memory = <char*>get_array_address(scratch_array)
            job.arguments = arguments = <PredictionArgument*>memory
            job.argument_count = self.argument_count
            job.workers = <PredictionWorker*>(arguments + self.argument_count)
            for index in range(self.argument_count):
                arguments[index] = (<PredictionArgument*><char*>self.argument_memory)[index]
                array = inputs[index] if index < self.input_count else outputs[index - self.input_count]
                if arguments[index].element_type == ELEMENT_CSR:
                    arguments[index].csr = parse_csr_matrix(array)
                else:
                    arguments[index].data = <char*>get_array_address(array)
            for index in range(job.worker_count):
                self.prepare_worker(
                    &job.workers[index], job.block_rows, memory + header_bytes + index * worker_bytes
                )
                job.workers[index].context.workspace = workspace
                if job.worker_count > 1:
                    job.workers[index].context.workspace = acquire_workspace(sizes.shared)
                    job.workers[index].context.workspace.threads = 1
                    acquired_count += 1
            if row_count * self.blocking.row_work <= MAX_WORK_WITH_GIL:
                run_prediction(workspace, &job)
            else:
                with nogil:
                    run_prediction(workspace, &job)
        finally:
            for index in range(acquired_count - 1, -1, -1):     # so that each worker gets the same one again
                release_workspace(job.workers[index].context.workspace)
            release_workspace(workspace)
        for index in range(job.worker_count):
            if job.workers[index].failed_step >= 0:
                raise self.program.make_error(
                    job.workers[index].failed_step, job.workers[index].context.failure_detail
                )
            if not job.workers[index].is_finite:
                return None
        return outputs
