"""Describes PyTorch's modules as layers, which a region can run.

Each call describes its modules again, so no change to one goes unnoticed. The readers use the
module's `__dict__`, because attribute access to a parameter takes ten times as long. For small
inputs, that and bypassing the wrappers of `torch.nn.functional` pay for the inspection.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastnn._types import Shape
from fastnn.torch._dropout import apply_dropout

# `function(x, *tensors, *options)`, the number of its tensors, and its hashable options.
Layer: TypeAlias = tuple[Callable[..., Tensor], int, tuple[Any, ...]]
State: TypeAlias = dict[str, Any]
# Takes a module's `__dict__` and appends its tensors to the list. Returns None, with the list
# unchanged, if only the module's own `forward` can run it.
Reader: TypeAlias = Callable[[State, list[Tensor]], Layer | None]


def run_layers(layers: Sequence[Layer], x: Tensor, *tensors: Tensor) -> Tensor:
    start = 0
    for function, count, options in layers:
        x = function(x, *tensors[start : start + count], *options)
        start += count
    return x


def _append_parameters(state: State, tensors: list[Tensor]) -> int:
    """Appends the weight and the bias that are not None. Returns their count, or -1."""
    parameters = state["_parameters"]
    if "weight" not in parameters or "weight" in state or "bias" in state:
        return -1
    weight, bias = parameters["weight"], parameters.get("bias")
    if weight is None:
        return 0 if bias is None else -1
    if bias is None:
        if "bias" in state["_buffers"]:
            return -1
        tensors.append(weight)
        return 1
    tensors += weight, bias
    return 2


def _read_linear(state: State, tensors: list[Tensor]) -> Layer | None:
    count = _append_parameters(state, tensors)
    return (functional.linear, count, ()) if count > 0 else None


def _apply_embedding(indices: Tensor, weight: Tensor) -> Tensor:
    return torch.embedding(weight, indices)


_PLAIN_EMBEDDING: Layer = (_apply_embedding, 1, ())


def _read_embedding(state: State, tensors: list[Tensor]) -> Layer | None:
    if state["max_norm"] is not None or "bias" in state["_parameters"]:
        return None
    if _append_parameters(state, tensors) <= 0:
        return None
    padding_idx, is_scaled, is_sparse = (
        state["padding_idx"],
        state["scale_grad_by_freq"],
        state["sparse"],
    )
    if padding_idx is None and not (is_scaled or is_sparse):
        return _PLAIN_EMBEDDING
    return functional.embedding, 1, (padding_idx, None, 2.0, is_scaled, is_sparse)


def _apply_affine_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, shape: Shape, eps: float
) -> Tensor:
    return torch.layer_norm(x, shape, weight, bias, eps)


def _apply_norm(x: Tensor, *arguments: Any) -> Tensor:
    *parameters, function, shape, eps = arguments
    return function(x, shape, *parameters, eps=eps)  # type: ignore[no-any-return]


def _read_layer_norm(
    state: State, tensors: list[Tensor], function: object = torch.layer_norm
) -> Layer | None:
    count = _append_parameters(state, tensors)
    shape, eps = tuple(state["normalized_shape"]), state["eps"]
    if count == 2:
        return _apply_affine_layer_norm, 2, (shape, eps)
    return (_apply_norm, count, (function, shape, eps)) if count >= 0 else None


def _apply_batch_norm(x: Tensor, *arguments: Any) -> Tensor:
    *tensors, has_statistics, training, momentum, eps = arguments
    if x.dim() not in (2, 3):
        raise ValueError(f"expected 2D or 3D input (got {x.dim()}D input)")
    mean, variance = (tensors.pop(-2), tensors.pop()) if has_statistics else (None, None)
    weight, bias = (*tensors, None, None)[:2]
    return functional.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


def _read_batch_norm(state: State, tensors: list[Tensor]) -> Layer | None:
    """The caller increments the module's `get_batch_counter`."""
    buffers, training, momentum = state["_buffers"], state["training"], state["momentum"]
    mean, variance = buffers.get("running_mean"), buffers.get("running_var")
    has_statistics = mean is not None and variance is not None
    is_ordinary = has_statistics or (mean is variance and buffers.keys() >= _STATISTIC_NAMES)
    if training and not state["track_running_stats"]:
        has_statistics = False
    # A cumulative average has another momentum in each step, and would need a new plan.
    if not is_ordinary or (momentum is None and training and has_statistics):
        return None
    if (count := _append_parameters(state, tensors)) < 0:
        return None
    if has_statistics:
        tensors += mean, variance
    options = has_statistics, training or not has_statistics, momentum or 0.0, state["eps"]
    return _apply_batch_norm, count + 2 * has_statistics, options


_STATISTIC_NAMES = {"running_mean", "running_var"}


def get_batch_counter(state: State) -> Tensor | None:
    """For a batch-norm module: the buffer that this call increments."""
    is_counting = state["training"] and state["track_running_stats"]
    return state["_buffers"].get("num_batches_tracked") if is_counting else None


def _apply_identity(x: Tensor) -> Tensor:
    return x


_IDENTITY: Layer = (_apply_identity, 0, ())


def _read_dropout(state: State, tensors: list[Tensor]) -> Layer:
    return (
        (apply_dropout, 0, (state["p"], True, state["inplace"])) if state["training"] else _IDENTITY
    )


def _apply_gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


def _read_relu(state: State, tensors: list[Tensor]) -> Layer:
    return torch.relu_ if state["inplace"] else torch.relu, 0, ()


def _read_prelu(state: State, tensors: list[Tensor]) -> Layer | None:
    if "bias" in state["_parameters"] or _append_parameters(state, tensors) <= 0:
        return None
    return torch.prelu, 1, ()


def _read_softmax(
    state: State, tensors: list[Tensor], function: Callable[..., Tensor]
) -> Layer | None:
    """A `dim` of 0 is the batch, and None is deprecated."""
    return (function, 0, (state["dim"],)) if state["dim"] else None


def _create_reader(function: Callable[..., Tensor], *option_names: str) -> Reader:
    """For a module without tensors."""
    if not option_names:
        return lambda state, tensors: (function, 0, ())
    return lambda state, tensors: (function, 0, tuple(map(state.__getitem__, option_names)))


def _apply_loss(input: Tensor, target: Tensor, *arguments: Any) -> Tensor:
    *weights, function, names, values = arguments
    options = dict(zip(names, values, strict=True))
    if weights:
        options["weight"] = weights[0]
    return function(input, target, **options)  # type: ignore[no-any-return]


def _create_loss_reader(function: Callable[..., Tensor], *option_names: str) -> Reader:
    """The target counts as the layer's first tensor, and the caller has appended it."""
    names = ("reduction", *option_names)

    def read_loss(state: State, tensors: list[Tensor]) -> Layer | None:
        buffers = state["_buffers"]
        if state["_parameters"] or "weight" in state or buffers.get("pos_weight") is not None:
            return None
        if (weight := buffers.get("weight")) is not None:
            tensors.append(weight)
        values = tuple(map(state.__getitem__, names))
        return _apply_loss, 1 + (weight is not None), (function, names, values)

    return read_loss


# These run on fastnn also on their own.
LAYER_READERS: dict[type[nn.Module], Reader] = {
    nn.BatchNorm1d: _read_batch_norm,
    nn.Dropout: _read_dropout,
    nn.Embedding: _read_embedding,
    nn.LayerNorm: _read_layer_norm,
    nn.Linear: _read_linear,
    nn.RMSNorm: partial(_read_layer_norm, function=torch.rms_norm),
}
LOSS_READERS: dict[type[nn.Module], Reader] = {
    nn.BCEWithLogitsLoss: _create_loss_reader(functional.binary_cross_entropy_with_logits),
    nn.CrossEntropyLoss: _create_loss_reader(
        functional.cross_entropy, "ignore_index", "label_smoothing"
    ),
    nn.HuberLoss: _create_loss_reader(functional.huber_loss, "delta"),
    nn.L1Loss: _create_loss_reader(functional.l1_loss),
    nn.MSELoss: _create_loss_reader(functional.mse_loss),
    nn.MultiMarginLoss: _create_loss_reader(functional.multi_margin_loss, "p", "margin"),
    nn.SmoothL1Loss: _create_loss_reader(functional.smooth_l1_loss, "beta"),
}
# These only join their neighbors in a `Sequential`.
FUSED_READERS: dict[type[nn.Module], Reader] = {
    nn.ELU: _create_reader(functional.elu, "alpha", "inplace"),
    nn.Flatten: _create_reader(torch.flatten, "start_dim", "end_dim"),
    nn.GELU: _create_reader(_apply_gelu, "approximate"),
    nn.GLU: _create_reader(functional.glu, "dim"),
    nn.Hardtanh: _create_reader(functional.hardtanh, "min_val", "max_val", "inplace"),
    nn.Identity: _create_reader(_apply_identity),
    nn.LeakyReLU: _create_reader(functional.leaky_relu, "negative_slope", "inplace"),
    nn.LogSoftmax: partial(_read_softmax, function=torch.log_softmax),
    nn.Mish: _create_reader(functional.mish, "inplace"),
    nn.PReLU: _read_prelu,
    nn.ReLU: _read_relu,
    nn.ReLU6: _create_reader(functional.hardtanh, "min_val", "max_val", "inplace"),
    nn.SELU: _create_reader(functional.selu, "inplace"),
    nn.SiLU: _create_reader(functional.silu, "inplace"),
    nn.Sigmoid: _create_reader(torch.sigmoid),
    nn.Softmax: partial(_read_softmax, function=torch.softmax),
    nn.Softplus: _create_reader(functional.softplus, "beta", "threshold"),
    nn.Tanh: _create_reader(torch.tanh),
}
