# A planned list of steps, as Python builds and runs it.

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from ops.nodes.step cimport ExecutionContext, MAX_ARGUMENT_COUNT, OpKernel, Step, StepOperand
from runtime.enums cimport Activation, ELEMENT_FLOAT64, ELEMENT_INDEX, ElementType
from simd.vector cimport IS_FLOAT32
# requires: bindings/arrays.pxi executor/program.pxi ops/nodes/table.pxi

cdef enum:
    STACK_SCRATCH_BYTES = 16 * 1024     # a smaller call allocates nothing


cdef object allocate_bytes(size_t size):
    """An array of at least `size` bytes, from the output pool."""
    return empty((size // 8 + 1,), cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64))


cdef inline int get_numpy_type(ElementType element_type) noexcept:
    if element_type == ELEMENT_INDEX:
        return cnp.NPY_INT64
    return cnp.NPY_FLOAT32 if IS_FLOAT32 and element_type != ELEMENT_FLOAT64 else cnp.NPY_FLOAT64


cdef inline bint has_element_type(object array, ElementType element_type) noexcept:
    """Is it a C-contiguous, aligned array of that type?"""
    return (
        cnp.PyArray_Check(array) and cnp.PyArray_ISCARRAY_RO(array)
        and (
            cnp.PyArray_TYPE(array) == get_numpy_type(element_type)
            or cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), get_numpy_type(element_type))
        )
    )


cdef void* parse_address(object buffer, size_t alignment) except? NULL:
    """`buffer` is an array, an integer address, or None."""
    if type(buffer) is not int:
        if not (buffer is None or cnp.PyArray_Check(buffer)):
            raise TypeError(f"a buffer must be an array or an address, got {type(buffer).__name__}")
        return get_array_address(buffer)
    cdef size_t address = buffer
    if address == 0 or address & (alignment - 1):
        raise ValueError(f"a buffer's address must be a non-zero multiple of {alignment}, got {address}")
    return <void*>address


cdef StepOperand parse_step_operand(tuple fields) except *:
    data, gradient, size, width, element_type, batched, has_sparse_gradient = fields
    return StepOperand(
        data, gradient, size, width, <ElementType><int>element_type, batched, has_sparse_gradient
    )


cdef int parse_instruction(Instruction* instruction, StepOperand* operands, object description) except -1:
    cdef const OpKernel* kernel = find_kernel(description.kernel.encode())
    cdef Step* step = &instruction.step
    cdef Py_ssize_t index
    if kernel != NULL:
        instruction.function = kernel.backward if description.is_backward else kernel.forward
    if kernel == NULL or instruction.function == NULL:
        direction = "backward" if description.is_backward else "forward"
        raise ValueError(f"the operator {description.kernel!r} has no {direction} kernel")
    assert len(description.arguments) <= MAX_ARGUMENT_COUNT
    instruction.publish = kernel.publish_backward if description.is_backward else kernel.publish_forward
    instruction.get_workspace_size = kernel.get_workspace_size
    step.inputs, step.input_count = operands, len(description.inputs)
    for index, fields in enumerate(description.inputs):
        operands[index] = parse_step_operand(fields)
    for index, argument in enumerate(description.arguments):
        step.arguments[index] = argument
    step.output = parse_step_operand(description.output)
    step.state, step.derivative, step.residual = description.auxiliary_buffers
    step.activation = <Activation><int>description.activation
    step.activation_parameter, step.drop_prob = description.activation_parameter, description.drop_prob
    step.stream_id, step.has_relu_input = description.stream_id, description.has_relu_input
    return 0


@cython.final
@cython.auto_pickle(False)
cdef class Program:
    """Built from a fastnn._graph.program.ProgramDescription. Threads may run one at the same time."""

    cdef StepProgram program
    cdef ProgramSizes last_sizes
    cdef Py_ssize_t max_batch_size
    cdef Py_ssize_t stream_count
    cdef bytes alignments
    cdef list modified_buffers
    cdef object make_error
    cdef tuple memory

    def __init__(self, description):
        steps, slots = description.steps, description.slots
        cdef Py_ssize_t index, operand_count = 0
        for step in steps:
            operand_count += len(step.inputs)
        self.memory = (
            bytearray(len(steps) * sizeof(Instruction)), bytearray(operand_count * sizeof(StepOperand)),
            bytearray(len(slots) * sizeof(SlotSize)),
        )
        cdef Instruction* instructions = <Instruction*><char*>self.memory[0]
        cdef StepOperand* operands = <StepOperand*><char*>self.memory[1]
        cdef SlotSize* slot_sizes = <SlotSize*><char*>self.memory[2]
        for index, step in enumerate(steps):
            parse_instruction(&instructions[index], operands, step)
            operands += instructions[index].step.input_count
        for index, (per_row, fixed) in enumerate(slots):
            slot_sizes[index] = SlotSize(per_row, fixed)
        self.alignments, self.modified_buffers = description.alignments, description.modified_buffers
        self.stream_count, self.make_error = description.stream_count, description.make_error
        self.max_batch_size = description.max_batch_size
        self.program = StepProgram(
            instructions, len(steps), len(self.alignments), slot_sizes, description.saved_count,
            len(slots) - description.saved_count,
        )
        self.last_sizes.batch_size = -1

    cdef ProgramSizes get_sizes(self, Py_ssize_t batch_size) except *:
        if not 0 <= batch_size <= self.max_batch_size:
            raise MemoryError(f"cannot allocate the buffers for a batch of {batch_size} rows")
        if batch_size != self.last_sizes.batch_size:
            self.last_sizes = measure_program(&self.program, batch_size)
        return self.last_sizes

    def get_arena_size(self, Py_ssize_t batch_size):
        return self.get_sizes(batch_size).saved

    def run(self, Py_ssize_t batch_size, buffers, arena, seed):
        cdef ProgramSizes sizes = self.get_sizes(batch_size)
        cdef double stack_scratch[STACK_SCRATCH_BYTES >> 3]
        cdef char* scratch = <char*>stack_scratch
        cdef const char* alignments = self.alignments
        cdef uint64_t* seeds
        cdef Py_ssize_t index, failed_step
        if len(buffers) != self.program.external_count:
            raise ValueError(f"expected {self.program.external_count} buffers, got {len(buffers)}")
        cdef size_t scratch_size = sizes.scratch + (sizes.saved if arena is None else 0)
        if scratch_size > STACK_SCRATCH_BYTES:
            scratch_array = allocate_bytes(scratch_size)
            scratch = <char*>get_array_address(scratch_array)
        cdef ExecutionContext context = make_execution_context(
            &self.program, batch_size,
            scratch + sizes.scratch if arena is None else <char*>parse_address(arena, 1), scratch,
        )
        for index in range(self.program.external_count):
            context.buffers[1 + index] = parse_address(buffers[index], alignments[index])
        if type(seed) is int:
            context.seed = seed
        elif self.stream_count:
            seed_memory = bytearray(self.stream_count * sizeof(uint64_t))
            context.stream_seeds = seeds = <uint64_t*><char*>seed_memory
            for index in range(self.stream_count):
                seeds[index] = seed[index]
        backups = []
        for index, size in self.modified_buffers:
            backups.append((<char*>context.buffers[index])[:size])
        context.workspace = acquire_workspace(sizes.shared)
        with nogil:
            failed_step = run_program(&self.program, &context)
        release_workspace(context.workspace)
        if failed_step >= 0:
            for (index, size), backup in zip(self.modified_buffers, backups):
                memcpy(context.buffers[index], <const char*>backup, size)
            raise self.make_error(failed_step, context.failure_detail)
