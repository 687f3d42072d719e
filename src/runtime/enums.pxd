# Codes shared by Python and the kernels. Python imports them from fastnn._native.runtime.

# The codes that kernels test for. Any other row index of math/activation_table.pxi is a code too.
cpdef enum Activation:
    LEAKY_RELU_OUTPUT = -2  # these two only in an ActivationGradient
    SAVED_DERIVATIVE = -1
    IDENTITY = 0
    RELU
    TANH
    LOGISTIC

cpdef enum LossKind:
    SOFTMAX
    CROSS_ENTROPY
    HINGE
    SQUARED_HINGE
    SIGMOID_CROSS_ENTROPY       # from here on they are pointwise, and use no strips
    BINARY_HINGE                # the parameter is the margin
    SQUARED_BINARY_HINGE
    SQUARED_ERROR
    ABSOLUTE_ERROR
    HUBER                       # the parameter is delta
    POISSON                     # any parameter but 0 makes it half the deviance
    QUANTILE                    # the parameter is the quantile

cpdef enum Reduction:
    MEAN
    SUM
    NONE

cpdef enum UpdateRule:
    RULE_SGD
    RULE_MOMENTUM
    RULE_NESTEROV
    RULE_RMSPROP
    RULE_RMSPROP_MOMENTUM
    RULE_ADAM
    RULE_NO_STEP            # only measures the penalty
    RULE_AMSGRAD
    RULE_CENTERED_RMSPROP
    RULE_CENTERED_RMSPROP_MOMENTUM

cpdef enum ElementType:
    ELEMENT_FLOAT
    ELEMENT_FLOAT64
    ELEMENT_INDEX           # int64
    ELEMENT_CSR             # the buffer holds a CsrMatrix

cpdef enum StepStatus:
    OK
    INVALID_INPUT           # a feature is not finite
    DIVERGED
    FAILED                  # a kernel reported a failure, which the binding raises

cpdef enum UnaryFunction:
    UNARY_ABS
    UNARY_CLIP
    UNARY_EXP
    UNARY_GREATER
    UNARY_HARDTANH
    UNARY_LOG
    UNARY_RECIPROCAL
    UNARY_SQRT
    UNARY_COS               # from here on, they call the C library
    UNARY_ERF
    UNARY_SIN
    UNARY_LOG_SOFTMAX
