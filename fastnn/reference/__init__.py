"""The same functions as `fastnn`, as plain NumPy formulas. They need nothing compiled.

Matrix products run in the inputs' dtype. All else is computed in float64 and rounded once.
"""

from fastnn.reference._activations import (
    elu,
    elu_backward,
    gelu,
    gelu_backward,
    gelu_tanh,
    gelu_tanh_backward,
    leaky_relu,
    leaky_relu_backward,
    logistic,
    logistic_backward,
    mish,
    mish_backward,
    relu,
    relu_backward,
    selu,
    selu_backward,
    silu,
    silu_backward,
    softplus,
    softplus_backward,
    tanh,
    tanh_backward,
)
from fastnn.reference._batch_norm import (
    batch_norm,
    batch_norm_backward,
    batch_norm_relu_dropout,
    batch_norm_relu_dropout_backward,
)
from fastnn.reference._dropout import dropout, dropout_backward
from fastnn.reference._embedding import embedding, embedding_backward
from fastnn.reference._layer_norm import (
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from fastnn.reference._linear import (
    linear,
    linear_backward,
    linear_relu_dropout,
    linear_relu_dropout_backward,
)
from fastnn.reference._linear_cross_entropy import linear_cross_entropy
from fastnn.reference._losses import hinge_loss, softmax, softmax_cross_entropy
from fastnn.reference._pointwise_losses import (
    absolute_error,
    binary_hinge_loss,
    huber_loss,
    poisson_loss,
    quantile_loss,
    sigmoid_cross_entropy,
    squared_error,
)

__all__ = [
    "absolute_error",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_relu_dropout",
    "batch_norm_relu_dropout_backward",
    "binary_hinge_loss",
    "dropout",
    "dropout_backward",
    "elu",
    "elu_backward",
    "embedding",
    "embedding_backward",
    "gelu",
    "gelu_backward",
    "gelu_tanh",
    "gelu_tanh_backward",
    "hinge_loss",
    "huber_loss",
    "layer_norm",
    "layer_norm_backward",
    "leaky_relu",
    "leaky_relu_backward",
    "linear",
    "linear_backward",
    "linear_cross_entropy",
    "linear_relu_dropout",
    "linear_relu_dropout_backward",
    "logistic",
    "logistic_backward",
    "mish",
    "mish_backward",
    "poisson_loss",
    "quantile_loss",
    "relu",
    "relu_backward",
    "rms_norm",
    "rms_norm_backward",
    "selu",
    "selu_backward",
    "sigmoid_cross_entropy",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "softplus_backward",
    "squared_error",
    "tanh",
    "tanh_backward",
]
