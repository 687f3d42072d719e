# A program is a list of steps over a table of buffers. This file lays the buffers out and runs the steps.
#
# The table holds NULL, the caller's buffers, the slots that backward will read, and the temporary slots.

from ops.nodes.step cimport ExecutionContext, PublishFunction, Step, StepFunction, WorkspaceSizeFunction
from ops.replica_group cimport make_single_replica_group
from runtime.interface cimport CACHE_LINE
from runtime.parallel cimport round_up

cdef enum:
    SLOT_PADDING = 3 * CACHE_LINE       # keeps slots of equal size off the same cache sets

cdef struct SlotSize:
    size_t per_row
    size_t fixed

cdef struct Instruction:
    StepFunction function
    PublishFunction publish
    WorkspaceSizeFunction get_workspace_size
    Step step

cdef struct StepProgram:
    const Instruction* instructions
    Py_ssize_t instruction_count
    Py_ssize_t external_count
    const SlotSize* slots
    Py_ssize_t saved_count
    Py_ssize_t temporary_count

# The memory that a program needs for one batch size, in bytes.
cdef struct ProgramSizes:
    Py_ssize_t batch_size
    size_t saved
    size_t scratch                      # the buffer table, then the temporary slots
    size_t shared


cdef inline char* align_to_cache_line(void* address) noexcept nogil:
    return <char*>address + -<size_t>address % CACHE_LINE


cdef size_t place_slots(
    const SlotSize* slots, Py_ssize_t count, Py_ssize_t batch_size, char* memory, void** buffers
) noexcept nogil:
    """Returns their total size, with room for alignment. A NULL `buffers` only measures."""
    cdef size_t offset = 0
    cdef Py_ssize_t index
    for index in range(count):
        if buffers != NULL:
            buffers[index] = align_to_cache_line(memory) + offset
        offset += round_up(slots[index].per_row * batch_size + slots[index].fixed, CACHE_LINE) + SLOT_PADDING
    return offset


cdef inline size_t get_buffer_table_bytes(const StepProgram* program) noexcept nogil:
    return (1 + program.external_count + program.saved_count + program.temporary_count) * sizeof(void*)


cdef ProgramSizes measure_program(const StepProgram* program, Py_ssize_t batch_size) noexcept nogil:
    cdef ProgramSizes sizes = ProgramSizes(batch_size, 0, get_buffer_table_bytes(program), 0)
    cdef const Instruction* instruction
    cdef Py_ssize_t index
    sizes.saved = place_slots(program.slots, program.saved_count, batch_size, NULL, NULL)
    sizes.scratch += place_slots(
        program.slots + program.saved_count, program.temporary_count, batch_size, NULL, NULL
    )
    for index in range(program.instruction_count):
        instruction = &program.instructions[index]
        if instruction.get_workspace_size != NULL:
            sizes.shared = max(sizes.shared, instruction.get_workspace_size(&instruction.step, batch_size))
    return sizes


cdef ExecutionContext make_execution_context(
    const StepProgram* program, Py_ssize_t batch_size, char* saved, char* scratch
) noexcept nogil:
    """The caller sets the workspace, and the external buffers from `buffers[1]` on."""
    cdef void** buffers = <void**>scratch
    cdef void** slots = buffers + 1 + program.external_count
    buffers[0] = NULL
    place_slots(program.slots, program.saved_count, batch_size, saved, slots)
    place_slots(
        program.slots + program.saved_count, program.temporary_count, batch_size,
        scratch + get_buffer_table_bytes(program), slots + program.saved_count,
    )
    return ExecutionContext(
        workspace=NULL, buffers=buffers, batch_size=batch_size, replicas=make_single_replica_group(), seed=0,
        stream_seeds=NULL, dropout_factor=1, in_training_loop=False, loss=0, failure_detail=0,
        class_tree=NULL, run_custom_loss=NULL, custom_loss=NULL,
    )


cdef Py_ssize_t run_program(const StepProgram* program, ExecutionContext* context) noexcept nogil:
    """Returns -1, or the index of the step that failed."""
    cdef Py_ssize_t index
    for index in range(program.instruction_count):
        if not program.instructions[index].function(context, &program.instructions[index].step):
            return index
    return -1
