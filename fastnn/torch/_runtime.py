"""Which tensors and contexts the kernels support, and how they run on PyTorch's threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, get_num_threads
from torch._C import (
    _are_functorch_transforms_active,
    _get_dispatch_mode,
    _get_tracing_state,
    _has_storage,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
    _TorchDispatchModeKey,
)
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fastnn._native.runtime import call_with_external_threads, set_external_openmp
from fastnn._types import FLOAT32, FLOAT64, DType

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., object])

FLOAT_DTYPES: dict[torch.dtype, DType] = {torch.float32: FLOAT32, torch.float64: FLOAT64}
PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

get_address = Tensor.data_ptr


def is_supported_tensor(tensor: object) -> bool:
    """Is it a dense CPU tensor, of no subclass, whose memory holds its values?"""
    return (
        type(tensor) in PLAIN_TENSOR_TYPES
        and isinstance(tensor, Tensor)
        and tensor.is_cpu
        and _has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and not torch._is_functional_tensor(tensor)
    )


def is_tracing() -> bool:
    """Is PyTorch recording or transforming operations, so that it would miss a native call?"""
    if _get_tracing_state() or _are_functorch_transforms_active():
        return True
    return bool(_len_torch_dispatch_stack() or _is_torch_function_mode_enabled()) and bool(
        torch._ops._len_torch_dispatch_stack_pre_dispatch()  # type: ignore[no-untyped-call]
        or any(map(_get_dispatch_mode, _TorchDispatchModeKey.__members__.values()))
    )


def is_dispatch_intercepted() -> bool:
    """Is a tracer, a dispatch mode or autocast active? Each of them also fails `TensorGuards`."""
    return bool(_len_torch_dispatch_stack() or torch.is_autocast_enabled("cpu") or is_tracing())


def requires_pytorch_layers() -> bool:
    """Must an eager call run PyTorch's operations, for a reason that `TensorGuards` misses?

    Activation checkpointing installs saved-tensor hooks, and its recomputation must save the same
    tensors as its forward pass, although other module hooks or modes can be active by then.
    """
    return (
        is_compiling()  # first, so that Dynamo traces no further
        or _is_torch_function_mode_enabled()
        or get_saved_tensor_hooks(False) is not None
        or forward_ad._current_level >= 0
    )


get_saved_tensor_hooks = _top_saved_tensors_default_hooks


def create_guards(
    tensors: Sequence[Tensor], dynamic_ranks: Sequence[int] | None = None
) -> TensorGuards:
    """Returns an object whose `check(*others)` tests, in one native call, that they are alike.

    It compares type, dtype, device, `requires_grad`, shape, strides and the dispatch keys, which
    include the thread's. A tensor with a dynamic rank of n > 0 may differ in the lengths of its
    first n axes and in all strides.
    """
    sizes: list[Any] = []  # PyTorch's stubs omit the nesting
    strides: list[Any] = []
    for tensor, rank in zip(tensors, dynamic_ranks or [0] * len(tensors), strict=True):
        sizes.append([*[None] * rank, *tensor.shape[rank:]])
        strides.append([None if rank else stride for stride in tensor.stride()])
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


def call_on_torch_threads(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls `function`, whose kernels then run on PyTorch's OpenMP threads."""
    return call_with_external_threads(get_num_threads(), function, *arguments)


def hide_from_dynamo(function: Function) -> Function:
    """Stops Dynamo from compiling `function` and its callees when eager code calls it.

    Unlike `torch.compiler.disable`, it adds no wrapper and does not import Dynamo.
    """
    strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, strategy)
    return function


def _register_openmp_runtime() -> None:
    # The symbol search covers this library's dependencies, so it finds PyTorch's own OpenMP.
    library = ctypes.CDLL(torch._C.__file__)
    if hasattr(library, "GOMP_parallel"):
        entries = (library.GOMP_parallel, library.omp_get_thread_num)
        set_external_openmp(*(ctypes.cast(entry, ctypes.c_void_p).value or 0 for entry in entries))


_register_openmp_runtime()
