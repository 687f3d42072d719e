# The optimizer and gradient clipping on memory that the caller identifies by address.
# The caller guarantees each buffer's size and dtype, and keeps it alive during the call.

from cpython.mem cimport PyMem_Free, PyMem_Malloc

from ops.optim.args cimport (
    OptimizerArgs, Parameter, has_auxiliary_moment, has_first_moment, has_second_moment, make_parameter,
)
from runtime.interface cimport Workspace
from runtime.parallel cimport Range
from simd.vector cimport real
# requires: bindings/arrays.pxi bindings/optimizer.pxi ops/optim/driver.pxi

cdef struct CountedParameters:
    Parameter* parameters
    Range* ranges           # scratch for the overlap check
    void** step_counters


cdef CountedParameters allocate_counted_parameters(Py_ssize_t count) except *:
    cdef size_t entry_size = sizeof(Parameter) + sizeof(Range) + sizeof(void*)
    cdef Parameter* block = <Parameter*>PyMem_Malloc(count * entry_size)
    if block == NULL:
        raise MemoryError
    cdef Range* ranges = <Range*>(block + count)
    return CountedParameters(block, ranges, <void**>(ranges + count))


cdef inline real* read_address(object addresses, Py_ssize_t size, bint* is_valid) except? NULL:
    """Consumes one address from the iterator. Clears `is_valid` if `size` elements cannot be there."""
    cdef size_t address = next(addresses)
    if size and (address == 0 or address % sizeof(real)):
        is_valid[0] = False
    return <real*>address


cdef inline int64_t increment_step_counter(void* counter, int counter_size) noexcept nogil:
    if counter_size == 4:
        (<float*>counter)[0] += 1
        return <int64_t>(<float*>counter)[0]
    (<double*>counter)[0] += 1
    return <int64_t>(<double*>counter)[0]


def update_parameters_at(
    tuple settings, double gradient_scale, double dampening, int counter_size, list sizes, addresses
):
    """Performs one step. Returns False, without writing, if it cannot use the addresses.

    The iterator `addresses` yields all values, all gradients, and then for each parameter its step
    counter and those of its first, second and auxiliary moments that the rule has. A counter is a
    floating-point number of `counter_size` bytes. With a `counter_size` of 0 there are no counters,
    and the step is not the first.
    """
    cdef OptimizerArgs optimizer = parse_optimizer_args(settings)
    optimizer.gradient_scale, optimizer.dampening = gradient_scale, dampening
    cdef Py_ssize_t i, count = len(sizes)
    cdef bint is_valid = True
    cdef Parameter* parameter
    cdef Workspace* workspace
    cdef CountedParameters table = allocate_counted_parameters(count)
    try:
        for i in range(count):
            parameter = &table.parameters[i]
            parameter[0] = make_parameter(NULL, NULL, NULL, NULL, sizes[i], 1, True)
            parameter.value = read_address(addresses, parameter.rows, &is_valid)
        for i in range(count):
            table.parameters[i].grad = read_address(addresses, table.parameters[i].rows, &is_valid)
        for i in range(count):
            parameter = &table.parameters[i]
            if counter_size:
                table.step_counters[i] = <void*><size_t>next(addresses)
                is_valid &= table.step_counters[i] != NULL
            if has_first_moment(optimizer.rule):
                parameter.first_moment = read_address(addresses, parameter.rows, &is_valid)
            if has_second_moment(optimizer.rule):
                parameter.second_moment = read_address(addresses, parameter.rows, &is_valid)
            if has_auxiliary_moment(optimizer.rule):
                parameter.auxiliary_moment = read_address(addresses, parameter.rows, &is_valid)
        if not is_valid or has_overlapping_gradient(table.parameters, count, table.ranges):
            return False
        workspace = acquire_workspace(0)
        with nogil:
            update_counted_parameters(workspace, &optimizer, table, count, counter_size)
        release_workspace(workspace)
        return True
    finally:
        PyMem_Free(table.parameters)


cdef void update_counted_parameters(
    Workspace* workspace, const OptimizerArgs* optimizer, CountedParameters table, Py_ssize_t count,
    int counter_size,
) noexcept nogil:
    """Updates each run of consecutive parameters that have the same step number in one pass."""
    cdef Py_ssize_t i, start = 0
    cdef int64_t step, run_step = 2
    for i in range(count if counter_size else 0):
        step = increment_step_counter(table.step_counters[i], counter_size)
        if i > 0 and step != run_step:
            update_parameters(workspace, optimizer, run_step, table.parameters + start, i - start, False)
            start = i
        run_step = step
    update_parameters(workspace, optimizer, run_step, table.parameters + start, count - start, False)


def clip_gradients_at(double max_norm, double eps, list sizes, addresses):
    """Multiplies the gradients by min(1, max_norm / (norm + eps)), and returns their L2 norm.

    Returns None, without writing, if it cannot use the addresses or the norm is not finite.
    """
    cdef Py_ssize_t i, count = len(sizes)
    cdef bint is_valid = True
    cdef double norm, factor
    cdef Workspace* workspace
    cdef Parameter* parameters = allocate_counted_parameters(count).parameters
    try:
        for i in range(count):
            parameters[i] = make_parameter(NULL, NULL, NULL, NULL, sizes[i], 1, False)
            parameters[i].grad = read_address(addresses, parameters[i].rows, &is_valid)
        if not is_valid:
            return None
        workspace = acquire_workspace(0)
        with nogil:
            norm = sqrt(compute_squared_gradient_norm(workspace, parameters, count))
            factor = max_norm / (norm + eps)
            is_valid = norm < INFINITY
            if is_valid and factor < 1:
                scale_gradients(workspace, parameters, count, factor)
        release_workspace(workspace)
        return norm if is_valid else None
    finally:
        PyMem_Free(parameters)
