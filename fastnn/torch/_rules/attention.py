"""Attention with additive masks, as products, a softmax and dropout.

The same functions run on symbols to lower it, and on tensors to repeat a region's dropout masks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, is_autocast_enabled
from torch._subclasses import FakeTensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from fastnn.torch._dropout import apply_dropout
from fastnn.torch._rules.registry import register_rule
from fastnn.torch._runtime import FLOAT_DTYPES, is_supported_tensor
from fastnn.torch._tracer import RULES, Operand, Symbol, Tracer, UnsupportedOperation, require

# Per head. For longer sequences PyTorch has a kernel that does not store the scores.
MAX_SCORE_COUNT = 128 * 128


@register_rule("_safe_softmax", namespaces=[torch])
def lower_masked_softmax(tracer: Tracer, input: Operand, dim: int) -> Operand:
    require(dim == -1, "not along the last axis")
    return tracer.add_node("masked_softmax", tracer.read_vectors(input), position=input.position)


def _compute_weights(
    query: Tensor,
    key: Tensor,
    masks: Sequence[Tensor],
    drop_prob: float,
    scale: float | None = None,
    zeroes_masked_rows: bool = True,
) -> Tensor:
    require(all(mask.dtype is query.dtype for mask in masks), "a mask of another dtype")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query @ key.transpose(-2, -1) * scale
    for mask in masks:
        scores = scores + mask
    softmax = torch._safe_softmax if masks and zeroes_masked_rows else torch.softmax
    return apply_dropout(softmax(scores, -1), drop_prob)


def _compute_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(not is_causal, "is_causal with a long or variable sequence")
    require(
        query.ndim > 2 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2],
        "broadcasts its matrices",
    )
    require(0 < query.shape[-2] * key.shape[-2] <= MAX_SCORE_COUNT, "a long sequence")
    masks = [] if attn_mask is None else [attn_mask]
    return _compute_weights(query, key, masks, dropout_p, scale) @ value


def _compute_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    *positional_options: object,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,  # only a hint about `attn_mask`
    **options: object,
) -> tuple[Tensor, Tensor | None]:
    """The inputs are (sequence, batch, features). `options` are the rarer variants."""
    require(not positional_options, "unsupported arguments")
    options |= {"bias_k": bias_k, "bias_v": bias_v, "add_zero_attn": add_zero_attn}
    for name, option in options.items():
        require(option is None or option is False, name)
    if in_proj_weight is None or query.ndim != 3:
        raise UnsupportedOperation("separate projection weights, or no batch axis")
    require(0 < len(query) * len(key) <= MAX_SCORE_COUNT, "a long sequence")
    require(not is_causal if attn_mask is None else attn_mask.ndim == 2, "a mask for each head")
    for parameter in (in_proj_weight, in_proj_bias):
        if isinstance(parameter, Symbol):
            parameter.tracer.read(parameter.operand, batched=False)
    biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    query, key, value = (
        functional.linear(x.transpose(0, 1), weight, bias)
        .reshape(-1, len(x), num_heads, x.shape[2] // num_heads)
        .transpose(1, 2)
        for x, weight, bias in zip(
            (query, key, value), in_proj_weight.chunk(3), biases, strict=True
        )
    )
    masks = [] if attn_mask is None else [attn_mask]
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, None, None])
    drop_prob = dropout_p if training else 0.0
    weights = _compute_weights(query, key, masks, drop_prob, zeroes_masked_rows=not need_weights)
    heads = (weights @ value).transpose(1, 2).flatten(2)
    output = functional.linear(heads, out_proj_weight, out_proj_bias).transpose(0, 1).contiguous()
    if not need_weights:
        return output, None
    return output, weights.mean(1) if average_attn_weights else weights


_DECOMPOSITIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _compute_dot_product_attention,
    functional.multi_head_attention_forward: _compute_multi_head_attention,
}


def _lower_attention(
    decomposition: Callable[..., Any], tracer: Tracer, *args: Any, **kwargs: Any
) -> Any:
    args, kwargs = tree_map_only(Operand, tracer.wrap, (args, kwargs))
    return tree_map_only(Symbol, lambda symbol: symbol.operand, decomposition(*args, **kwargs))


for _function, _decomposition in _DECOMPOSITIONS.items():
    RULES[_function] = partial(_lower_attention, _decomposition)


def _get_argument(node: fx.Node, index: int, name: str, default: object) -> object:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def convert_attention_mask(node: fx.Node) -> None:
    """If `node` is an attention with a causal or boolean mask, gives it the additive mask."""
    if node.target is not functional.scaled_dot_product_attention:
        return
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    arguments: dict[str, Any] = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    query, key = (arguments[name].meta.get("example_value") for name in names[:2])
    if not isinstance(query, FakeTensor):
        return
    shape, mask = (query.shape[-2], key.shape[-2]), arguments.get("attn_mask")
    is_static = all(str(length).isdigit() for length in shape) and query.is_cpu
    if not (is_static and query.dtype in FLOAT_DTYPES and math.prod(shape) <= MAX_SCORE_COUNT):
        return

    def add_call(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> fx.Node:
        with node.graph.inserting_before(node):
            result = node.graph.call_function(function, args, kwargs)
        examples = fx.map_arg(args, lambda source: source.meta["example_value"])
        with query.fake_mode:
            result.meta["example_value"] = function(*examples, **kwargs)
        return result

    options = {"dtype": query.dtype, "device": "cpu"}
    if arguments.get("is_causal") is True and mask is None:
        blocked = add_call(torch.full, tuple(map(int, shape)), -math.inf, **options)
        arguments |= {"attn_mask": add_call(torch.triu, blocked, 1), "is_causal": False}
    elif mask is not None and mask.meta["example_value"].dtype is torch.bool:
        zero = add_call(torch.zeros, (), **options)
        arguments["attn_mask"] = add_call(torch.where, mask, zero, -math.inf)
    else:
        return
    node.args, node.kwargs = tuple(map(arguments.pop, names[:3])), arguments


def redirect_attention_dropout(node: fx.Node) -> None:
    """If `node` is an attention with dropout, lets it draw fastnn's masks outside a region too."""
    function: Any = node.target
    if function is functional.scaled_dot_product_attention:
        has_dropout = _get_argument(node, 4, "dropout_p", 0)
    elif function is functional.multi_head_attention_forward:
        is_training = _get_argument(node, 13, "training", True)
        has_dropout = is_training and _get_argument(node, 10, "dropout_p", 0)
    else:
        return

    def apply_attention(*args: Any, **kwargs: Any) -> Any:
        query = args[0] if args else kwargs["query"]
        if (
            is_supported_tensor(query)
            and query.dtype in FLOAT_DTYPES
            and not is_autocast_enabled("cpu")
        ):
            with suppress(UnsupportedOperation):  # then no region runs these arguments either
                return _DECOMPOSITIONS[function](*args, **kwargs)
        return function(*args, **kwargs)

    if has_dropout:
        node.target = apply_attention
