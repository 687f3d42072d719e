"""Moves a model onto fastnn and back."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from fastnn.torch._accelerators import (
    CALL_ATTRIBUTE,
    SEQUENCE_TYPES,
    Accelerator,
    LayerAccelerator,
    LoneDropoutAccelerator,
    SequentialAccelerator,
    find_chains,
    get_accelerator,
    is_layer_or_loss,
    uninstall_accelerator,
)

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Runs the model's dense layers and losses on fastnn, wherever that is faster.

    The modules keep their classes, parameters and `state_dict` keys, and can be changed or hooked
    afterwards. Each chain of supported layers in a `Sequential` becomes one autograd node.

    Parameters
    ----------
    model : torch.nn.Module
        Modified in place.

    Returns
    -------
    torch.nn.Module
        `model` itself.

    Raises
    ------
    TypeError
        If `model` is not a module.
    """
    modules = [*validate_module(model).modules()]
    chained_ids: set[int] = set()
    for module in modules:
        # Without a chain, inspecting the children would only slow a sequence down.
        if type(module) in SEQUENCE_TYPES and (chains := [*find_chains(module)]):
            chained_ids.update(id(member) for chain in chains for member in chain)
            _install_accelerator(module, SequentialAccelerator)
    for module in filter(is_layer_or_loss, modules):
        is_lone_dropout = type(module) is nn.Dropout and id(module) not in chained_ids
        _install_accelerator(
            module, LoneDropoutAccelerator if is_lone_dropout else LayerAccelerator
        )
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`.

    Parameters
    ----------
    model : torch.nn.Module
        Modified in place.

    Returns
    -------
    torch.nn.Module
        `model` itself.

    Raises
    ------
    TypeError
        If `model` is not a module.
    """
    for module in validate_module(model).modules():
        uninstall_accelerator(module)
    return model


def _install_accelerator(module: nn.Module, accelerator_type: type[Accelerator]) -> None:
    """Leaves a compiled module alone, and a dropout that is in the chain of an outer module."""
    is_lone_dropout = isinstance(get_accelerator(module), LoneDropoutAccelerator)
    if vars(module).get(CALL_ATTRIBUTE) is None or is_lone_dropout:
        accelerator_type(module)


def validate_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model
