"""fastnn's kernels under PyTorch's autograd, with PyTorch's argument names and conventions.

Use `torch.compile(model, backend="fastnn")` or `accelerate(model)`, and an optimizer from `optim`.
PyTorch runs whatever the kernels do not support, such as another device or dtype.
"""

from fastnn.torch import _rules, optim  # noqa: F401
from fastnn.torch._accelerate import accelerate, restore
from fastnn.torch._allocation import release_memory
from fastnn.torch._backend import register_backend as _register_backend
from fastnn.torch._describe import describe
from fastnn.torch._functions import (
    batch_norm,
    batch_norm_relu_dropout,
    cross_entropy,
    dropout,
    linear,
    linear_relu_dropout,
    multi_margin_loss,
)
from fastnn.torch._modules import (
    BatchNorm1d,
    CrossEntropyLoss,
    Dropout,
    Linear,
    MultiMarginLoss,
    Sequential,
)
from fastnn.torch.optim import clip_grad_norm_

__all__ = [
    "BatchNorm1d",
    "CrossEntropyLoss",
    "Dropout",
    "Linear",
    "MultiMarginLoss",
    "Sequential",
    "accelerate",
    "batch_norm",
    "batch_norm_relu_dropout",
    "clip_grad_norm_",
    "cross_entropy",
    "describe",
    "dropout",
    "linear",
    "linear_relu_dropout",
    "multi_margin_loss",
    "optim",
    "release_memory",
    "restore",
]

_register_backend()
