"""The callables that replace an accelerated module's `_call_impl`.

`nn.Module.__call__` prefers the instance attribute `_compiled_call_impl`, which is meant for
compilers. A module therefore keeps its class and its `forward`, and TorchScript, torch.fx and
Dynamo see the original.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from sys import _getframe
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _get_tracing_state, _is_torch_function_mode_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear
from torch.nn.modules import module as module_globals

from fastnn.torch._dropout import DropoutMode, apply_dropout
from fastnn.torch._layers import (
    FUSED_READERS,
    LAYER_READERS,
    LOSS_READERS,
    Layer,
    Reader,
    State,
    get_batch_counter,
    run_layers,
)
from fastnn.torch._region import Region
from fastnn.torch._runtime import PLAIN_TENSOR_TYPES, requires_pytorch_layers

CALL_ATTRIBUTE = "_compiled_call_impl"
# Copies and pickles omit CALL_ATTRIBUTE. They keep this one, whose value restores both.
ACCELERATOR_ATTRIBUTE = "_fastnn_accelerator"
MIN_LONE_DROPOUT_SIZE = 8192  # elements

_ONE = torch.ones((), dtype=torch.int64, device="cpu")


def is_hooked(state: State) -> bool:
    """Would a call of the module with this `__dict__` do more than its class's `forward`?"""
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


class Accelerator:
    """Installs itself in the module.

    nn.DataParallel and meta-learning libraries clone a module by copying its `__dict__`, so several
    modules can share an accelerator. `nn.Module.__call__` does not pass the module, so each call
    reads it from that method's frame.
    """

    def __init__(self, module: nn.Module | None) -> None:
        if module is not None:  # a shallow copy can outlive the module
            self.get_module: Callable[[], Any] = weakref.ref(module)
            self.region = Region(run_layers)
            vars(module).update({CALL_ATTRIBUTE: self.call, ACCELERATOR_ATTRIBUTE: self})

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.get_module() if vars(self) else None,)


def get_accelerator(module: nn.Module) -> Accelerator | None:
    accelerator = getattr(vars(module).get(CALL_ATTRIBUTE), "__self__", None)
    return accelerator if isinstance(accelerator, Accelerator) else None


def uninstall_accelerator(module: nn.Module) -> None:
    if get_accelerator(module):
        del vars(module)[CALL_ATTRIBUTE]
    vars(module).pop(ACCELERATOR_ATTRIBUTE, None)


class LayerAccelerator(Accelerator):
    """Runs one layer or loss."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.get_module()._call_impl(*args, **kwargs)
        module = _getframe(1).f_locals["self"]
        state = module.__dict__
        read, input_count, forward = _SINGLE_READERS.get(type(module), _NO_READER)
        is_plain_call = (
            not kwargs
            and len(args) == input_count
            and type(args[0]) in PLAIN_TENSOR_TYPES
            and type(module).forward is forward
            and not (is_hooked(state) or _get_tracing_state() or _is_torch_function_mode_enabled())
        )
        region = self.region
        is_small = is_plain_call and args[0].numel() <= region.declined_sizes[is_grad_enabled()]
        # For a small linear layer, its reader would take longer than PyTorch's call of the module.
        if is_small and read is _read_linear and "weight" not in state and "bias" not in state:
            parameters = state["_parameters"]
            if "weight" in parameters and "bias" in parameters:
                return linear(args[0], parameters["weight"], parameters["bias"])
        tensors = [*args]
        if not (is_plain_call and (layer := read(state, tensors))):
            with DropoutMode() if read is _read_dropout else nullcontext():
                return module._call_impl(*args, **kwargs)
        if is_small or requires_pytorch_layers():
            output = layer[0](*tensors, *layer[2])
        else:
            output = region.call((layer,), tensors)
        if read is _read_batch_norm and (counter := get_batch_counter(state)) is not None:
            counter.add_(_ONE)
        return output


class LoneDropoutAccelerator(Accelerator):
    """Joins no chain, so its input's size alone decides whose mask it draws."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.get_module()._call_impl(*args, **kwargs)
        module = _getframe(1).f_locals["self"]
        state = module.__dict__
        x: Any = args[0] if args else kwargs.get("input")
        if type(x) not in PLAIN_TENSOR_TYPES:
            return module._call_impl(*args, **kwargs)
        is_small = x.numel() < MIN_LONE_DROPOUT_SIZE
        if (
            len(args) != 1
            or kwargs
            or state["inplace"]
            or type(module).forward is not _DROPOUT_FORWARD
            or is_hooked(state)
            or _get_tracing_state()
            or _is_torch_function_mode_enabled()
        ):
            with nullcontext() if is_small else DropoutMode():
                return module._call_impl(*args, **kwargs)
        if is_small or not state["training"]:
            return torch.dropout(x, state["p"], state["training"])
        layers = ((apply_dropout, 0, (state["p"],)),)
        return (
            run_layers(layers, x) if requires_pytorch_layers() else self.region.call(layers, args)
        )


class SequentialAccelerator(Accelerator):
    """Runs each chain of consecutive supported layers as one region, across nested sequences."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.get_module()._call_impl(*args, **kwargs)
        module = _getframe(1).f_locals["self"]
        if (
            requires_pytorch_layers()
            or len(args) != 1
            or kwargs
            or not is_plain_sequence(module)
            or _get_tracing_state()
        ):
            return module._call_impl(*args, **kwargs)
        x = args[0]
        layers: list[Layer] = []
        tensors, counters = [x], []
        iterators = [iter(module.__dict__["_modules"].values())]
        while iterators:
            for child in iterators[-1]:
                child_type = type(child)
                read, is_fused, forward = _CHAIN_READERS.get(child_type, _NO_READER)
                if forward is not None and child_type.forward is forward:
                    state = child.__dict__
                    call = state.get(CALL_ATTRIBUTE)
                    if (
                        (
                            call is None
                            if is_fused
                            else getattr(call, "__func__", None) is _call_layer
                        )
                        and (layers or type(x) in PLAIN_TENSOR_TYPES)
                        and not is_hooked(state)
                        and (layer := read(state, tensors))
                    ):
                        layers.append(layer)
                        if read is _read_batch_norm:
                            counters.append(get_batch_counter(state))
                        continue
                elif child_type in SEQUENCE_TYPES and is_plain_sequence(child):
                    iterators.append(iter(child.__dict__["_modules"].values()))
                    break
                if layers:
                    x = self._run_chain(layers, tensors, counters)
                x = child(x)
                layers, tensors, counters = [], [x], []
            else:
                iterators.pop()
        return self._run_chain(layers, tensors, counters) if layers else x

    def _run_chain(
        self, layers: list[Layer], tensors: list[Tensor], counters: list[Tensor | None]
    ) -> Tensor:
        output = self.region.call(tuple(layers), tensors)
        for counter in counters:
            if counter is not None:
                counter.add_(_ONE)
        return output


def is_plain_sequence(module: nn.Module) -> bool:
    """Is it a `Sequential` that only calls its children in order?"""
    state = module.__dict__
    call = state.get(CALL_ATTRIBUTE)
    return (
        type(module) in SEQUENCE_TYPES
        and (call is None or getattr(call, "__func__", None) is SequentialAccelerator.call)
        and type(module).forward is _SEQUENTIAL_FORWARD
        and not is_hooked(state)
    )


def flatten_sequence(sequence: nn.Module) -> Iterator[nn.Module]:
    """Its children, with nested sequences expanded."""
    for child in sequence._modules.values():
        if child is not None:
            yield from flatten_sequence(child) if type(child) in SEQUENCE_TYPES else [child]


def find_chains(sequence: nn.Module) -> Iterator[list[nn.Module]]:
    """The runs of several modules, at least one of them a layer, whose types can form a region."""
    for is_supported, group in groupby(
        flatten_sequence(sequence), lambda m: type(m) in _CHAIN_READERS
    ):
        chain = [*group]
        if is_supported and len(chain) > 1 and any(map(is_layer_or_loss, chain)):
            yield chain


def is_layer_or_loss(module: nn.Module) -> bool:
    return type(module) in _SINGLE_READERS


def register_module_type(module_type: type[nn.Module], base: type[nn.Module]) -> None:
    """Treats `module_type` as PyTorch's class `base`, whose `forward` it has."""
    if base is nn.Sequential:
        SEQUENCE_TYPES.add(module_type)
    elif base in FUSED_READERS:
        _CHAIN_READERS[module_type] = FUSED_READERS[base], True, base.forward
    elif base in LOSS_READERS:
        _SINGLE_READERS[module_type] = LOSS_READERS[base], 2, base.forward
    else:
        _SINGLE_READERS[module_type] = LAYER_READERS[base], 1, base.forward
        _CHAIN_READERS[module_type] = LAYER_READERS[base], False, base.forward


SEQUENCE_TYPES: set[type] = set()
_SEQUENTIAL_FORWARD, _DROPOUT_FORWARD = nn.Sequential.forward, nn.Dropout.forward
_call_layer = LayerAccelerator.call
_read_batch_norm, _read_dropout = LAYER_READERS[nn.BatchNorm1d], LAYER_READERS[nn.Dropout]
_read_linear = LAYER_READERS[nn.Linear]
_NO_READER: tuple[Any, ...] = (None, -1, None)
_SINGLE_READERS: dict[type, tuple[Reader, int, object]] = {}  # with the number of inputs
_CHAIN_READERS: dict[type, tuple[Reader, bool, object]] = {}  # with whether it is only fused
for _module_type in (nn.Sequential, *LAYER_READERS, *LOSS_READERS, *FUSED_READERS):
    register_module_type(_module_type, _module_type)
