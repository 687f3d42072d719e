"""Reports which parts of a model run on fastnn, and why the others do not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx, nn

from fastnn.torch._accelerate import validate_module
from fastnn.torch._accelerators import (
    CALL_ATTRIBUTE,
    SEQUENCE_TYPES,
    find_chains,
    get_accelerator,
    is_hooked,
    is_layer_or_loss,
    is_plain_sequence,
)
from fastnn.torch._layers import FUSED_READERS, LAYER_READERS, LOSS_READERS
from fastnn.torch._runtime import FLOAT_DTYPES, is_supported_tensor

MAX_REPORT_COUNT = 256
_READERS = {**LAYER_READERS, **LOSS_READERS, **FUSED_READERS}

# Dynamo reuses a compilation for all modules of one structure, so the reports are by structure,
# and then by the compiled code, of which each graph break starts another.
_reports: dict[int, dict[CodeType, dict[str, str]]] = {}
_compiled_modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id


def describe(model: nn.Module) -> dict[str, str]:
    """Says which layers run on fastnn, and why the others run in PyTorch.

    Parameters
    ----------
    model : torch.nn.Module
        An accelerated model, or one that has been called through `torch.compile` with the backend
        "fastnn". The report of the latter covers functional calls too.

    Returns
    -------
    dict
        Maps the name of each layer or operation to "fastnn", or to "PyTorch: " and the reason.

    Raises
    ------
    TypeError
        If `model` is not a module.
    """
    validate_module(model)
    root = getattr(model, "_orig_mod", model)
    is_compiled = root is not model or (
        vars(model).get(CALL_ATTRIBUTE) is not None and not get_accelerator(model)
    )
    is_accelerated = any(map(get_accelerator, root.modules()))
    report: dict[str, str] = {}
    for prefix, module in root.named_modules():
        if is_compiled or (id(module) in _compiled_modules and not is_accelerated):
            for statuses in _reports.get(_hash_structure(module), {}).values():
                report |= {_join_names(prefix, name): status for name, status in statuses.items()}
    if report:
        return report
    fused_modules = set(_find_fused_modules(root))
    for name, module in root.named_modules():
        if (
            isinstance(module, nn.Sequential)
            or next(module.children(), None) is None
            or isinstance(module, tuple(_READERS))
        ):
            reason = (
                "not compiled yet" if is_compiled else _get_fallback_reason(module, fused_modules)
            )
            report[name] = _format_status(reason)
    return report


def _format_status(reason: str | None) -> str:
    return f"PyTorch: {reason}" if reason else "fastnn"


def _join_names(*names: str) -> str:
    return ".".join(filter(None, names))


def _hash_structure(module: nn.Module) -> int:
    return hash((type(module), repr(module)))


def _find_fused_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The accelerated sequences, with the sequences and the chains inside them."""
    for sequence in model.modules():
        if get_accelerator(sequence) and is_plain_sequence(sequence):
            yield from (module for module in sequence.modules() if type(module) in SEQUENCE_TYPES)
            for chain in find_chains(sequence):
                for is_fused, group in groupby(chain, lambda m: not _get_fallback_reason(m, {m})):
                    members = [*group]
                    yield from members if is_fused and any(map(is_layer_or_loss, members)) else ()


def _get_fallback_reason(module: nn.Module, fused_modules: set[nn.Module]) -> str | None:
    is_fused_type = type(module) in FUSED_READERS or type(module) in SEQUENCE_TYPES
    if not (is_fused_type or is_layer_or_loss(module)):
        return "subclass" if isinstance(module, (nn.Sequential, *_READERS)) else "no such kernel"
    if is_hooked(vars(module)):
        return "hooked"
    if is_fused_type:
        return None if module in fused_modules else "no layer to fuse with"
    if not get_accelerator(module):
        return "not accelerated"
    for tensor in module.parameters(recurse=False):
        if not (is_supported_tensor(tensor) and tensor.dtype in FLOAT_DTYPES):
            return f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
    for base, read in _READERS.items():
        if isinstance(module, base) and read(vars(module), []) is None:
            return "unsupported options"
    return None


def record_compilation(frame: Any, reasons: Mapping[fx.Node, str | None]) -> None:
    """Attributes each operation to a module of the frame that Dynamo is compiling."""
    variables = (*frame.f_locals.values(), *frame.f_globals.values())
    roots = [getattr(v, "_orig_mod", v) for v in variables if issubclass(type(v), nn.Module)]
    owners = {
        str(id(module)): (root, name, module)
        for root in reversed(roots)
        for name, module in root.named_modules()
    }
    default_owner = owners.get(str(id(frame.f_locals.get("self", frame.f_locals.get("fn")))))
    reports: dict[int, dict[str, str]] = {}
    for node, reason in reasons.items():
        stack = [key.partition("@")[0] for key in node.meta.get("nn_module_stack", ())]
        owner = owners.get(stack[-1]) if stack else default_owner
        if owner is None or (reason and node.target == "add_" and not node.users):
            continue  # batch norm's counter is not worth a report
        root, name, module = owner
        is_builtin = type(module).__module__.startswith(torch.nn.__name__)
        if not (is_builtin and next(module.children(), None) is None):
            name = _join_names(name, node.name)
        _compiled_modules[id(root)] = root
        report = reports.setdefault(id(root), {})
        if reason or name not in report:
            report[name] = _format_status(reason)
    for root_id, report in reports.items():
        key = _hash_structure(_compiled_modules[root_id])
        _reports[key] = _reports.pop(key, {}) | {frame.f_code: report}
    while len(_reports) > MAX_REPORT_COUNT:
        del _reports[next(iter(_reports))]


def clear_reports() -> None:
    _reports.clear()
    _compiled_modules.clear()
