"""Fast, accurate CPU kernels for dense neural networks. NumPy arrays in, NumPy arrays out.

A layer returns `(y, cache)`, and its backward takes `(dy, cache)`. A loss returns `(loss, grad)`.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "CompiledModel",
    "HierarchicalSoftmax",
    "Network",
    "RowGradient",
    "absolute_error",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_relu_dropout",
    "batch_norm_relu_dropout_backward",
    "binary_hinge_loss",
    "check_gradient",
    "compile_model",
    "dropout",
    "dropout_backward",
    "elu",
    "elu_backward",
    "embedding",
    "embedding_backward",
    "export_onnx",
    "gelu",
    "gelu_backward",
    "gelu_tanh",
    "gelu_tanh_backward",
    "get_num_threads",
    "hinge_loss",
    "huber_loss",
    "info",
    "init",
    "layer_norm",
    "layer_norm_backward",
    "layers",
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
    "numerical_gradient",
    "optim",
    "poisson_loss",
    "preprocessing",
    "quantile_loss",
    "reference",
    "release_memory",
    "relu",
    "relu_backward",
    "rms_norm",
    "rms_norm_backward",
    "schedules",
    "selu",
    "selu_backward",
    "set_num_threads",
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

_BUILT = _find_spec("fastnn._native.runtime") is not None
_LAZY_MODULES = (
    "cython_api",
    "init",
    "layers",
    "optim",
    "preprocessing",
    "reference",
    "schedules",
    "sklearn",
    "torch",
)
_LAZY_NAMES = {
    "CompiledModel": "_inference.compiled_model",
    "HierarchicalSoftmax": "_ops.hierarchical.softmax",
    "Network": "_network",
    "check_gradient": "_gradient_check",
    "compile_model": "_inference.compiled_model",
    "export_onnx": "_inference.export",
    "numerical_gradient": "_gradient_check",
}

if _BUILT:
    from fastnn._info import info, release_memory
    from fastnn._ops.activations import (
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
    from fastnn._ops.batch_norm import (
        batch_norm,
        batch_norm_backward,
        batch_norm_relu_dropout,
        batch_norm_relu_dropout_backward,
    )
    from fastnn._ops.dropout import dropout, dropout_backward
    from fastnn._ops.embedding import embedding, embedding_backward
    from fastnn._ops.embedding_validation import RowGradient
    from fastnn._ops.layer_norm import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
    from fastnn._ops.linear import (
        linear,
        linear_backward,
        linear_relu_dropout,
        linear_relu_dropout_backward,
    )
    from fastnn._ops.linear_cross_entropy import linear_cross_entropy
    from fastnn._ops.losses import hinge_loss, softmax, softmax_cross_entropy
    from fastnn._ops.pointwise_losses import (
        absolute_error,
        binary_hinge_loss,
        huber_loss,
        poisson_loss,
        quantile_loss,
        sigmoid_cross_entropy,
        squared_error,
    )
    from fastnn._threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from fastnn import init, layers, optim, preprocessing, reference, schedules
    from fastnn._gradient_check import check_gradient, numerical_gradient
    from fastnn._inference.compiled_model import CompiledModel, compile_model
    from fastnn._inference.export import export_onnx
    from fastnn._network import Network
    from fastnn._ops.hierarchical.softmax import HierarchicalSoftmax
else:

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _import_module(f"fastnn.{name}")
        if name in _LAZY_NAMES:
            return getattr(_import_module(f"fastnn.{_LAZY_NAMES[name]}"), name)
        if name in __all__:
            raise ImportError(
                f"fastnn.{name} needs the compiled kernels, which {__path__[0]} lacks. In a source "
                "checkout, run `make build`, or start Python elsewhere to use an installed copy. "
                "fastnn.reference works without them."
            )
        raise AttributeError(f"module 'fastnn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
