"""Registration of the rules, and checks that they share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fastnn.torch._tracer import RULES, Rule, UnsupportedOperation

RuleType = TypeVar("RuleType", bound=Rule)


def register_rule(
    *names: str,
    namespaces: Sequence[object] = (torch, functional, Tensor),
    has_in_place_variant: bool = True,
) -> Callable[[RuleType], RuleType]:
    """Registers the decorated rule for each function of these names, and its in-place variant."""

    def register(rule: RuleType) -> RuleType:
        for namespace in namespaces:
            for name in (*names, *(f"{name}_" for name in names if has_in_place_variant)):
                if (function := getattr(namespace, name, None)) is not None:
                    RULES[function] = rule
        return rule

    return register


def register_functional(name: str) -> Callable[[RuleType], RuleType]:
    """For a function of `torch.nn.functional` whose namesake in `torch` has other arguments."""
    return register_rule(name, namespaces=(functional,))


def validate_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> float:
    if not (isinstance(value, (int, float)) and math.isfinite(value) and low <= value <= high):
        raise UnsupportedOperation(f"{name} is not a finite number in [{low:g}, {high:g}]")
    return float(value)
