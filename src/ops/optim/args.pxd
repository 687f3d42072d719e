# The optimizer's arguments: one struct per trainable array, and one for the hyperparameters.

from runtime.enums cimport (
    RULE_AMSGRAD, RULE_CENTERED_RMSPROP, RULE_CENTERED_RMSPROP_MOMENTUM, RULE_MOMENTUM, RULE_NESTEROV,
    RULE_NO_STEP, RULE_RMSPROP, RULE_SGD, UpdateRule,
)
from simd.vector cimport LANES, real

cdef struct Parameter:
    real* value                 # (rows, cols); a unit's incoming weights are a column
    const real* grad            # NULL skips the update
    real* first_moment          # each moment is read only if the rule has it
    real* second_moment
    Py_ssize_t rows
    Py_ssize_t cols
    bint regularized            # whether l1, l2, weight_decay and max_norm apply
    double learning_rate_factor
    double decay_factor         # multiplies l1, l2 and weight_decay
    real* auxiliary_moment      # AMSGrad's maximum second moment, or centered RMSprop's mean gradient
    real* average               # NULL, or the exponential moving average of `value`

cdef struct OptimizerArgs:
    UpdateRule rule
    double learning_rate
    double beta1                # or the momentum
    double beta2                # or RMSprop's alpha
    double eps
    double l1
    double l2
    double weight_decay         # decoupled from the moments, as in AdamW
    double max_norm             # INFINITY disables the constraint
    double gradient_scale       # multiplies the gradient before the penalties are added
    double dampening            # of SGD's momentum, from step 2 on
    double average_decay


cdef inline Parameter make_parameter(
    real* value, const real* grad, real* first_moment, real* second_moment, Py_ssize_t rows, Py_ssize_t cols,
    bint regularized,
) noexcept nogil:
    return Parameter(
        value=value, grad=grad, first_moment=first_moment, second_moment=second_moment, rows=rows, cols=cols,
        regularized=regularized, learning_rate_factor=1, decay_factor=1, auxiliary_moment=NULL, average=NULL,
    )


cdef inline bint has_first_moment(UpdateRule rule) noexcept nogil:
    return rule not in (RULE_SGD, RULE_RMSPROP, RULE_CENTERED_RMSPROP, RULE_NO_STEP)


cdef inline bint has_second_moment(UpdateRule rule) noexcept nogil:
    return rule not in (RULE_SGD, RULE_MOMENTUM, RULE_NESTEROV, RULE_NO_STEP)


cdef inline bint has_auxiliary_moment(UpdateRule rule) noexcept nogil:
    return rule in (RULE_AMSGRAD, RULE_CENTERED_RMSPROP, RULE_CENTERED_RMSPROP_MOMENTUM)


cdef inline double estimate_update_cycles(UpdateRule rule, Py_ssize_t size) noexcept nogil:
    return (4.0 + 2 * has_first_moment(rule) + 6 * has_second_moment(rule)) * size / LANES
