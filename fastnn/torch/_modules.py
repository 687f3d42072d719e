"""PyTorch's modules, accelerated from their construction on."""

from __future__ import annotations

from typing import Any

from torch import nn

from fastnn.torch._accelerators import LayerAccelerator, SequentialAccelerator, register_module_type


class _Accelerated(nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        (SequentialAccelerator if isinstance(self, nn.Sequential) else LayerAccelerator)(self)


class BatchNorm1d(_Accelerated, nn.BatchNorm1d):
    """An accelerated `torch.nn.BatchNorm1d`.

    It maps (N, num_features) or (N, num_features, L) to the same shape.

    Parameters
    ----------
    num_features, eps, momentum, affine, track_running_stats, device, dtype
        As in `torch.nn.BatchNorm1d`.

    Raises
    ------
    TypeError, ValueError, RuntimeError
        As in `torch.nn.BatchNorm1d`.
    """


class CrossEntropyLoss(_Accelerated, nn.CrossEntropyLoss):
    """An accelerated `torch.nn.CrossEntropyLoss`.

    It maps scores of shape (N, C, ...) and their targets to the loss.

    Parameters
    ----------
    weight, ignore_index, reduction, label_smoothing
        As in `torch.nn.CrossEntropyLoss`.

    Raises
    ------
    TypeError, ValueError, RuntimeError
        As in `torch.nn.CrossEntropyLoss`.
    """


class Dropout(_Accelerated, nn.Dropout):
    """An accelerated `torch.nn.Dropout`.

    The output has the input's shape.

    Parameters
    ----------
    p, inplace
        As in `torch.nn.Dropout`.

    Raises
    ------
    TypeError, ValueError, RuntimeError
        As in `torch.nn.Dropout`.
    """


class Linear(_Accelerated, nn.Linear):
    """An accelerated `torch.nn.Linear`.

    It maps (..., in_features) to (..., out_features).

    Parameters
    ----------
    in_features, out_features, bias, device, dtype
        As in `torch.nn.Linear`.

    Raises
    ------
    TypeError, ValueError, RuntimeError
        As in `torch.nn.Linear`.
    """


class MultiMarginLoss(_Accelerated, nn.MultiMarginLoss):
    """An accelerated `torch.nn.MultiMarginLoss`.

    It maps scores of shape (N, C) and labels of shape (N,) to the loss.

    Parameters
    ----------
    p, margin, weight, reduction
        As in `torch.nn.MultiMarginLoss`.

    Raises
    ------
    TypeError, ValueError, RuntimeError
        As in `torch.nn.MultiMarginLoss`.
    """


class Sequential(_Accelerated, nn.Sequential):
    """A `torch.nn.Sequential` that fuses its accelerated layers and its activations.

    Parameters
    ----------
    *args : torch.nn.Module, or one OrderedDict of them
        The layers, in order.

    Raises
    ------
    TypeError
        If a layer is not a module.
    """


for _module_type in _Accelerated.__subclasses__():
    register_module_type(_module_type, _module_type.__bases__[1])
