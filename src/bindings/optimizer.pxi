# Python entry point of the optimizer. Validating ten arrays in Python takes longer than a small step,
# so this accepts C-contiguous arrays itself, and returns None for any others without writing.

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdlib cimport bsearch, qsort

from ops.optim.args cimport (
    OptimizerArgs, Parameter, has_auxiliary_moment, has_first_moment, has_second_moment, make_parameter,
)
from runtime.enums cimport RULE_NO_STEP, UpdateRule
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, get_range_size
from simd.vector cimport real
# requires: bindings/array_checks.pxi bindings/arrays.pxi ops/optim/driver.pxi


cdef OptimizerArgs parse_optimizer_args(tuple settings):
    rule, learning_rate, beta1, beta2, eps, l1, l2, weight_decay, max_norm = settings
    return OptimizerArgs(
        rule, learning_rate, beta1, beta2, eps, l1, l2, weight_decay, max_norm,
        gradient_scale=1, dampening=0, average_decay=0,
    )


cdef inline bint is_compatible_array(object array, object value, bint is_written) noexcept:
    return (
        is_real_array(array)
        and (cnp.PyArray_ISWRITEABLE(array) or not is_written)
        and cnp.PyArray_SAMESHAPE(array, value)
    )


cdef bint try_parse_parameter(
    Parameter* parameter, UpdateRule rule, value, grad, first_moment, second_moment, bint regularized
) noexcept:
    if not is_compatible_array(value, value, grad is not None):
        return False
    cdef int ndim = cnp.PyArray_NDIM(value)
    cdef Py_ssize_t cols = max(1, get_dimension(value, ndim - 1)) if ndim > 1 else 1
    parameter[0] = make_parameter(
        get_data_pointer(value), NULL, NULL, NULL, get_trailing_size(value, 0) // cols, cols, regularized
    )
    if grad is None:
        return rule == RULE_NO_STEP
    if has_auxiliary_moment(rule) or not is_compatible_array(grad, value, False):
        return False
    parameter.grad = get_data_pointer(grad)
    if has_first_moment(rule):
        if not is_compatible_array(first_moment, value, True):
            return False
        parameter.first_moment = get_data_pointer(first_moment)
    if has_second_moment(rule):
        if not is_compatible_array(second_moment, value, True):
            return False
        parameter.second_moment = get_data_pointer(second_moment)
    return True


cdef inline Range get_address_range(const real* start, const Parameter* parameter) noexcept nogil:
    cdef Py_ssize_t size = parameter.rows * parameter.cols
    return Range(<Py_ssize_t>start, <Py_ssize_t>(start + size)) if size else Range(0, 0)


cdef int compare_ranges(const void* a, const void* b) noexcept nogil:
    """Returns 0 if the ranges overlap."""
    return ((<Range*>a).start >= (<Range*>b).stop) - ((<Range*>b).start >= (<Range*>a).stop)


cdef bint has_overlapping_gradient(const Parameter* parameters, Py_ssize_t count, Range* ranges) noexcept:
    """Whether any gradient overlaps any parameter's value. `ranges` is scratch for `count` items."""
    cdef Py_ssize_t i
    cdef Range grad
    for i in range(count):
        ranges[i] = get_address_range(parameters[i].value, &parameters[i])
    qsort(ranges, count, sizeof(Range), compare_ranges)
    for i in range(count):
        grad = get_address_range(parameters[i].grad, &parameters[i])
        if get_range_size(grad) and bsearch(&grad, ranges, count, sizeof(Range), compare_ranges):
            return True
    return False


def optimizer_step(
    tuple settings, int64_t step, tuple values, tuple grads, tuple first_moments, tuple second_moments,
    tuple regularized,
):
    """Returns the penalty under RULE_NO_STEP and otherwise 0, or None if an array is not accepted."""
    cdef OptimizerArgs optimizer = parse_optimizer_args(settings)
    cdef Py_ssize_t i, count = len(values)
    cdef double penalty
    cdef Workspace* workspace
    if not count == len(grads) == len(first_moments) == len(second_moments) == len(regularized):
        return None
    cdef Parameter* parameters = <Parameter*>PyMem_Malloc(count * (sizeof(Parameter) + sizeof(Range)))
    if parameters == NULL:
        raise MemoryError
    cdef bint returns_penalty = optimizer.rule == RULE_NO_STEP
    try:
        for i in range(count):
            if not try_parse_parameter(
                &parameters[i], optimizer.rule, values[i], grads[i], first_moments[i], second_moments[i],
                regularized[i] is True,
            ):
                return None
        if not returns_penalty and has_overlapping_gradient(parameters, count, <Range*>(parameters + count)):
            return None
        workspace = acquire_workspace(0)
        with nogil:
            penalty = update_parameters(workspace, &optimizer, step, parameters, count, returns_penalty)
        release_workspace(workspace)
        return penalty
    finally:
        PyMem_Free(parameters)
