# The activation table. An activation is a formula in activations.pxd, and a kernel and a row here.

from libc.math cimport NAN

from math.activations cimport (
    ActivationResult, evaluate_elu, evaluate_gelu, evaluate_gelu_tanh, evaluate_identity, evaluate_leaky_relu,
    evaluate_logistic, evaluate_mish, evaluate_relu, evaluate_selu, evaluate_silu, evaluate_softplus,
    evaluate_tanh, exponentiate_gelu, exponentiate_gelu_tanh, exponentiate_mish, exponentiate_silu,
    exponentiate_softplus,
)
from math.cache_policy cimport CachePolicy, prefetch_source, store_result
from simd.vector cimport (
    CACHE_LINE_ELEMENTS, LANES, load, load_partial, real, splat, store, store_partial, vec,
)

cdef enum:
    ACTIVATION_BLOCK_SIZE = 32 * LANES
    LINE_VECTORS = CACHE_LINE_ELEMENTS // LANES

# `count` contiguous elements. `y` may be `x`, and `derivative` may be NULL.
cdef struct ActivationRun:
    const real* x
    real* y
    real* derivative
    Py_ssize_t count
    real parameter
    CachePolicy cache_policy

ctypedef vec (*ActivationStage)(vec x) noexcept nogil
ctypedef ActivationResult (*ActivationFormula)(vec x, vec parameter) noexcept nogil
ctypedef void (*ActivationKernel)(const ActivationRun* run) noexcept nogil

cdef struct ActivationEntry:
    const char* name
    ActivationKernel kernel
    double cycles               # per vector, for choosing the thread count
    double default_parameter    # NaN if the activation has no parameter


cdef inline ActivationResult evaluate_formula(
    ActivationFormula formula, const ActivationRun* run, const real* operands, Py_ssize_t i,
    Py_ssize_t lane_count,
) noexcept nogil:
    cdef vec operand = splat(run.parameter) if operands == NULL else load(operands + i)
    return formula(load_partial(run.x + i, lane_count), operand)


cdef inline void map_vectors(
    ActivationFormula formula, bint saves_derivative, const ActivationRun* run, const real* operands
) noexcept nogil:
    """Stores whole cache lines to each output in turn: interleaved streaming stores can be 10x slower."""
    cdef ActivationResult results[LINE_VECTORS]
    cdef Py_ssize_t i = 0
    cdef int j
    while i + CACHE_LINE_ELEMENTS <= run.count:
        prefetch_source(run.cache_policy, run.x + i)
        for j in range(LINE_VECTORS):
            results[j] = evaluate_formula(formula, run, operands, i + j * LANES, LANES)
        for j in range(LINE_VECTORS):
            store_result(run.cache_policy, run.y + i + j * LANES, results[j].value, LANES)
        if saves_derivative:
            for j in range(LINE_VECTORS):
                store_result(run.cache_policy, run.derivative + i + j * LANES, results[j].derivative, LANES)
        i += CACHE_LINE_ELEMENTS
    while i < run.count:
        results[0] = evaluate_formula(formula, run, operands, i, run.count - i)
        store_partial(run.y + i, results[0].value, run.count - i)
        if saves_derivative:
            store_partial(run.derivative + i, results[0].derivative, run.count - i)
        i += LANES


cdef inline void map_formula(
    ActivationFormula formula, ActivationRun run, const real* operands=NULL
) noexcept nogil:
    if run.derivative == NULL:
        map_vectors(formula, False, &run, operands)
    else:
        map_vectors(formula, True, &run, operands)


cdef inline void map_staged_formula(
    ActivationStage first_stage, ActivationFormula formula, ActivationRun run
) noexcept nogil:
    """A loop per stage, because one long dependency chain fills the scheduler and idles the FMA units."""
    cdef real operands[ACTIVATION_BLOCK_SIZE]
    cdef Py_ssize_t i, remaining_count = run.count
    while remaining_count > 0:
        run.count = min(remaining_count, <Py_ssize_t>ACTIVATION_BLOCK_SIZE)
        for i from 0 <= i < run.count by LANES:
            store(operands + i, first_stage(load_partial(run.x + i, run.count - i)))
        map_formula(formula, run, operands)
        remaining_count -= run.count
        run.x += run.count
        run.y += run.count
        if run.derivative != NULL:
            run.derivative += run.count


cdef void map_identity(const ActivationRun* run) noexcept nogil:
    map_formula(evaluate_identity, run[0])


cdef void map_relu(const ActivationRun* run) noexcept nogil:
    map_formula(evaluate_relu, run[0])


cdef void map_tanh(const ActivationRun* run) noexcept nogil:
    map_formula(evaluate_tanh, run[0])


cdef void map_logistic(const ActivationRun* run) noexcept nogil:
    map_formula(evaluate_logistic, run[0])


cdef void map_gelu(const ActivationRun* run) noexcept nogil:
    map_staged_formula(exponentiate_gelu, evaluate_gelu, run[0])


cdef void map_gelu_tanh(const ActivationRun* run) noexcept nogil:
    map_staged_formula(exponentiate_gelu_tanh, evaluate_gelu_tanh, run[0])


cdef void map_silu(const ActivationRun* run) noexcept nogil:
    map_staged_formula(exponentiate_silu, evaluate_silu, run[0])


cdef void map_leaky_relu(const ActivationRun* run) noexcept nogil:
    map_formula(evaluate_leaky_relu, run[0])


cdef void map_elu(const ActivationRun* run) noexcept nogil:
    map_formula(evaluate_elu, run[0])


cdef void map_selu(const ActivationRun* run) noexcept nogil:
    map_formula(evaluate_selu, run[0])


cdef void map_softplus(const ActivationRun* run) noexcept nogil:
    map_staged_formula(exponentiate_softplus, evaluate_softplus, run[0])


cdef void map_mish(const ActivationRun* run) noexcept nogil:
    map_staged_formula(exponentiate_mish, evaluate_mish, run[0])


cdef enum:
    ACTIVATION_TABLE_CAPACITY = 32

# A row's index is its code, so the first rows follow the `Activation` enum.
cdef ActivationEntry activation_table[ACTIVATION_TABLE_CAPACITY]
cdef int activation_count = 0


cdef int register_activation(
    const char* name, ActivationKernel kernel, double cycles, double default_parameter=NAN
) except -1:
    global activation_count
    if activation_count == ACTIVATION_TABLE_CAPACITY:
        raise ImportError("the activation table exceeds ACTIVATION_TABLE_CAPACITY")
    activation_table[activation_count] = ActivationEntry(name, kernel, cycles, default_parameter)
    activation_count += 1
    return 0


register_activation("identity", map_identity, 6)
register_activation("relu", map_relu, 6)
register_activation("tanh", map_tanh, 8)
register_activation("logistic", map_logistic, 8)
register_activation("gelu", map_gelu, 16)
register_activation("gelu_tanh", map_gelu_tanh, 16)
register_activation("silu", map_silu, 12)
register_activation("leaky_relu", map_leaky_relu, 6, 0.01)
register_activation("elu", map_elu, 10, 1.0)
register_activation("selu", map_selu, 10)
register_activation("softplus", map_softplus, 20)
register_activation("mish", map_mish, 16)
