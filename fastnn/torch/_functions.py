"""Layers and losses as functions, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.nn import functional

from fastnn.torch._dropout import apply_dropout
from fastnn.torch._region import Region
from fastnn.torch._runtime import PLAIN_TENSOR_TYPES, requires_pytorch_layers

_SCALAR_TYPES = {bool, int, float, str}


def _expand_arguments(key: tuple[Any, ...], *tensors: Tensor) -> Tensor:
    function, is_present, options = key
    remaining = iter(tensors)
    arguments = [next(remaining) if present else None for present in is_present]
    return function(*arguments, *options)  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _get_region(function: object, input_width: object) -> Region:
    """`input_width` only keeps each region's list of specializations short."""
    return Region(_expand_arguments, is_adaptive=False)


def _call_region(
    function: Callable[..., Tensor], arguments: tuple[Any, ...], *options: object
) -> Tensor:
    """Returns `function(*arguments, *options)`, where each of `arguments` is a tensor or None."""
    x = arguments[0]
    if (
        requires_pytorch_layers()
        or type(x) not in PLAIN_TENSOR_TYPES
        or x.is_nested
        or not _SCALAR_TYPES.issuperset(map(type, options))
    ):
        return function(*arguments, *options)
    is_present = tuple([argument is not None for argument in arguments])
    tensors = [argument for argument in arguments if argument is not None]
    return _get_region(function, x.shape[-1:]).call((function, is_present, options), tensors)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `input @ weight.T + bias`.

    Parameters
    ----------
    input : Tensor of shape (..., in_features)
    weight : Tensor of shape (out_features, in_features)
    bias : Tensor of shape (out_features,), optional

    Returns
    -------
    Tensor of shape (..., out_features)

    Raises
    ------
    RuntimeError
        As in `torch.nn.functional.linear`.
    """
    return _call_region(functional.linear, (input, weight, bias))


def _apply_linear_relu_dropout(
    x: Tensor, weight: Tensor, bias: Tensor | None, p: float, training: bool
) -> Tensor:
    return apply_dropout(functional.linear(x, weight, bias).relu(), p, training)


def linear_relu_dropout(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, p: float = 0.5, training: bool = True
) -> Tensor:
    """Computes `dropout(relu(linear(input, weight, bias)), p, training)` in one pass.

    Parameters
    ----------
    input, weight, bias
        As in `linear`.
    p, training
        As in `dropout`.

    Returns
    -------
    Tensor of shape (..., out_features)

    Raises
    ------
    RuntimeError, ValueError
        As in `linear` and `dropout`.
    """
    return _call_region(_apply_linear_relu_dropout, (input, weight, bias), p, training)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Sets each element to 0 with probability `p`, and divides the others by `1 - p`.

    The mask follows `torch.manual_seed`, but is not PyTorch's mask.

    Parameters
    ----------
    input : Tensor of any shape
    p : float in [0, 1]
    training : bool
        If False, the result is `input`.
    inplace : bool

    Returns
    -------
    Tensor of the shape of `input`

    Raises
    ------
    RuntimeError, ValueError
        As in `torch.nn.functional.dropout`.
    """
    return _call_region(apply_dropout, (input,), p, training, inplace)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each channel.

    Parameters
    ----------
    input : Tensor of shape (batch, channels, ...)
    running_mean, running_var : Tensor of shape (channels,), or None in training
        Updated in place in training.
    weight, bias : Tensor of shape (channels,), optional
    training : bool
        Whether to normalize with the batch's statistics.
    momentum : float in [0, 1]
        The batch's weight in the running statistics.
    eps : float
        Added to the variance.

    Returns
    -------
    Tensor of the shape of `input`

    Raises
    ------
    RuntimeError, ValueError
        As in `torch.nn.functional.batch_norm`.
    """
    tensors = input, running_mean, running_var, weight, bias
    return _call_region(functional.batch_norm, tensors, training, momentum, eps)


def _apply_batch_norm_relu_dropout(*arguments: Any) -> Tensor:
    *tensors, training, momentum, eps, p = arguments
    normalized = functional.batch_norm(*tensors, training=training, momentum=momentum, eps=eps)  # type: ignore[misc]
    return apply_dropout(normalized.relu(), p, training)


def batch_norm_relu_dropout(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    p: float = 0.5,
) -> Tensor:
    """Computes `dropout(relu(batch_norm(...)), p, training)`, with no pass for the last two.

    Parameters
    ----------
    input, running_mean, running_var, weight, bias, training, momentum, eps
        As in `batch_norm`.
    p
        As in `dropout`.

    Returns
    -------
    Tensor of the shape of `input`

    Raises
    ------
    RuntimeError, ValueError
        As in `batch_norm` and `dropout`.
    """
    tensors = input, running_mean, running_var, weight, bias
    return _call_region(_apply_batch_norm_relu_dropout, tensors, training, momentum, eps, p)


def _apply_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore: int, reduction: str, smoothing: float
) -> Tensor:
    return functional.cross_entropy(x, target, weight, None, ignore, None, reduction, smoothing)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Computes the softmax cross-entropy. If every row is ignored, the mean is 0.

    Parameters
    ----------
    input : Tensor of shape (rows, classes)
    target : int64 Tensor of shape (rows,), or probabilities of shape (rows, classes)
    weight : Tensor of shape (classes,), optional
    ignore_index : int
    reduction : "mean", "sum" or "none"
    label_smoothing : float in [0, 1]

    Returns
    -------
    Tensor of shape (), or (rows,) with `reduction="none"`

    Raises
    ------
    RuntimeError, ValueError, IndexError
        As in `torch.nn.functional.cross_entropy`.
    """
    tensors = input, target, weight
    return _call_region(_apply_cross_entropy, tensors, ignore_index, reduction, label_smoothing)


def _apply_multi_margin_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, p: int, margin: float, reduction: str
) -> Tensor:
    return functional.multi_margin_loss(x, target, p, margin, weight, reduction=reduction)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Computes the multiclass hinge loss, divided by the number of classes.

    Parameters
    ----------
    input : Tensor of shape (rows, classes)
    target : int64 Tensor of shape (rows,)
    p : 1 or 2
        The exponent of each hinge.
    margin : float
    weight : Tensor of shape (classes,), optional
    reduction : "mean", "sum" or "none"

    Returns
    -------
    Tensor of shape (), or (rows,) with `reduction="none"`

    Raises
    ------
    RuntimeError, ValueError
        As in `torch.nn.functional.multi_margin_loss`.
    """
    return _call_region(_apply_multi_margin_loss, (input, target, weight), p, margin, reduction)
