"""PyTorch's optimizers and gradient clipping, with one native call for all parameters.

Each class derives from its namesake in `torch.optim`, and has its arguments and its `state_dict`.
PyTorch's implementation updates whatever the kernels do not support, such as sparse gradients or
other devices. It also performs each parameter's first step, which creates the state.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C import _increment_version
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo.guards import TensorGuards
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from fastnn._dispatch import kernels
from fastnn._native.runtime import UpdateRule
from fastnn.torch._runtime import (
    FLOAT_DTYPES,
    call_on_torch_threads,
    create_guards,
    get_address,
    hide_from_dynamo,
    is_dispatch_intercepted,
    is_supported_tensor,
)

__all__ = ["SGD", "Adam", "AdamW", "RMSprop", "clip_grad_norm_"]

ParameterGroup: TypeAlias = dict[str, Any]
Closure: TypeAlias = Callable[[], Any]

MAX_LAYOUT_COUNT = 16  # per optimizer, and for clipping
CLIP_EPS = 1e-6  # PyTorch adds it to the norm


class _Update(NamedTuple):
    """A parameter group's hyperparameters, as the kernel takes them."""

    rule: UpdateRule
    state_names: tuple[str, ...]  # "step" if present, then the moments in the kernel's order
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    dampening: float = 0.0
    is_decay_decoupled: bool = False


class _Layout(NamedTuple):
    """A list of tensors that was validated. `guards` accept the lists that are like it."""

    tensor_count: int
    guards: TensorGuards
    dtype: torch.dtype
    sizes: list[int]
    counter_size: int = 0


def _find_layout(layouts: list[_Layout], tensors: Sequence[object]) -> _Layout | None:
    for layout in layouts:
        if layout.tensor_count == len(tensors) and layout.guards.check(*tensors):
            return layout
    return None


def _add_layout(
    layouts: list[_Layout], tensors: Sequence[Tensor], size_count: int, counter_size: int = 0
) -> _Layout:
    sizes = [tensor.numel() for tensor in tensors[:size_count]]
    layout = _Layout(len(tensors), create_guards(tensors), tensors[0].dtype, sizes, counter_size)
    layouts[:] = layout, *layouts[: MAX_LAYOUT_COUNT - 1]
    return layout


def _is_permuted_contiguous(tensor: Tensor) -> bool:
    """True for a transposed matrix or a channels-last filter, for example."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(axes).is_contiguous()


def _are_elementwise_compatible(first: Tensor, *others: Tensor) -> bool:
    """Are they float tensors without gaps, whose elements lie in the same order?"""
    return (
        all(map(is_supported_tensor, (first, *others)))
        and first.dtype in FLOAT_DTYPES
        and (first.is_contiguous() or _is_permuted_contiguous(first))
        and all(
            other.dtype == first.dtype
            and other.shape == first.shape
            and (
                other.is_contiguous() if first.is_contiguous() else other.stride() == first.stride()
            )
            for other in others
        )
    )


class _NativeOptimizer(Optimizer):
    _pytorch_class: ClassVar[type[Optimizer]]

    def _describe_update(self, group: ParameterGroup) -> _Update:
        raise NotImplementedError

    @cached_property
    def _layouts(self) -> dict[tuple[str, ...], list[_Layout]]:
        """By `state_names`."""
        return defaultdict(list)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients, as `torch.optim.Optimizer.zero_grad` does.

        Parameters
        ----------
        set_to_none : bool, default True
            Set each `grad` to None. With False, fill it with zeros.
        """
        if is_compiling() or not set_to_none or _profiler_enabled():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @hide_from_dynamo
    def step(self, *args: Closure | None, **kwargs: Closure | None) -> Any:
        """Updates each parameter that has a gradient.

        Parameters
        ----------
        closure : callable, optional
            Evaluates the model again, and returns the loss.

        Returns
        -------
        The result of `closure`, or None.
        """
        if is_compiling():
            return _step_outside_compiler(self, *args, **kwargs)
        has_observers = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or _profiler_enabled()
        )
        # PyTorch wraps a subclass's own `step`, which has then run the hooks.
        if has_observers and type(self).step is _NativeOptimizer.step:
            return _step_with_hooks(self, *args, **kwargs)
        return self._step(*args, **kwargs)

    # PyTorch wraps each `step` without this mark. Its wrapper takes longer than a small update.
    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Closure | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            # GradScaler sets `found_inf` on an optimizer that was created with fused=True.
            if group["differentiable"] or "found_inf" in self.__dict__:
                self._update_in_pytorch(group, parameters)
                continue
            update = self._describe_update(group)
            tensors = self._gather_tensors(parameters, update.state_names)
            if layout := _find_layout(self._layouts[update.state_names], tensors):
                self._update_natively(group, update, parameters, tensors, layout)
            else:
                self._validate_and_update(group, update, parameters)
        return loss

    def _gather_tensors(self, parameters: list[Tensor], state_names: Sequence[str]) -> list[Any]:
        """The parameters, their gradients, and each one's state. A missing entry is None."""
        tensors = [*parameters, *[parameter.grad for parameter in parameters]]
        if state_names:
            states = map(self.state.__getitem__, parameters)
            tensors += [state.get(name) for state in states for name in state_names]
        return tensors

    def _validate_and_update(
        self, group: ParameterGroup, update: _Update, parameters: list[Tensor]
    ) -> None:
        # By dtype and counter size. The key None collects the unsupported parameters.
        subsets: dict[tuple[torch.dtype, int] | None, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            tensors = self._gather_tensors([parameter], update.state_names)
            counters = [tensors.pop(2)] if "step" in update.state_names else []
            is_supported = _are_elementwise_compatible(*tensors) and all(
                _are_elementwise_compatible(counter) and counter.numel() == 1
                for counter in counters
            )
            key = (parameter.dtype, sum(c.itemsize for c in counters)) if is_supported else None
            subsets[key].append(parameter)
        if unsupported := subsets.pop(None, None):
            self._update_in_pytorch(group, unsupported)
        for key, subset in subsets.items():
            if key is None or is_dispatch_intercepted() or _has_overlap(subset):
                self._update_in_pytorch(group, subset)
                continue
            tensors = self._gather_tensors(subset, update.state_names)
            layouts = self._layouts[update.state_names]
            layout = _find_layout(layouts, tensors) or _add_layout(
                layouts, tensors, len(subset), key[1]
            )
            self._update_natively(group, update, subset, tensors, layout)

    def _update_natively(
        self,
        group: ParameterGroup,
        update: _Update,
        parameters: list[Tensor],
        tensors: list[Tensor],
        layout: _Layout,
    ) -> None:
        rule, _, beta1, beta2, eps, dampening, is_decay_decoupled = update
        decay = group["weight_decay"]
        l2, decay = (0.0, decay) if is_decay_decoupled else (decay, 0.0)
        if call_on_torch_threads(
            kernels[FLOAT_DTYPES[layout.dtype]].update_parameters_at,
            (rule, group["lr"], beta1, beta2, eps, 0.0, l2, decay, math.inf),
            -1.0 if group["maximize"] else 1.0,
            dampening,
            layout.counter_size,
            layout.sizes,
            map(get_address, tensors),
        ):
            _increment_version(parameters)
        else:
            self._update_in_pytorch(group, parameters)

    def _update_in_pytorch(self, group: ParameterGroup, parameters: list[Tensor]) -> None:
        """Runs PyTorch's `step`, without its hooks, on an optimizer with the same state."""
        optimizer = object.__new__(self._pytorch_class)
        optimizer.__dict__.update(self.__dict__, param_groups=[{**group, "params": parameters}])
        step = self._pytorch_class.step
        (step.__wrapped__ if hasattr(step, "hooked") else step)(optimizer)  # type: ignore[attr-defined]


_step_with_hooks = Optimizer.profile_hook_step(_NativeOptimizer._step)
_step_outside_compiler = _disable_dynamo(_NativeOptimizer.step)


def _has_overlap(tensors: Sequence[Tensor]) -> bool:
    """The tensors must have no gaps."""
    end = 0
    for address, byte_count in sorted((get_address(tensor), tensor.nbytes) for tensor in tensors):
        if address < end:
            return True
        end = address + byte_count
    return False


class Adam(_NativeOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with one native call per parameter group.

    Parameters
    ----------
    params, lr, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay
        As in `torch.optim.Adam`.
    foreach, capturable, differentiable, fused
        As in `torch.optim.Adam`, for the steps that PyTorch performs.

    Raises
    ------
    TypeError, ValueError
        If `params` or an option is invalid.
    """

    _pytorch_class: ClassVar[type[Optimizer]] = torch.optim.Adam

    def _describe_update(self, group: ParameterGroup) -> _Update:
        rule, names = UpdateRule.RULE_ADAM, ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        beta1, beta2 = group["betas"]
        return _Update(
            UpdateRule.RULE_AMSGRAD if group["amsgrad"] else rule,
            names if group["amsgrad"] else names[:3],
            *(beta1, beta2, group["eps"], 0.0, group["decoupled_weight_decay"]),
        )


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with one native call per parameter group.

    Parameters
    ----------
    params, lr, betas, eps, weight_decay, amsgrad, maximize
        As in `torch.optim.AdamW`.
    foreach, capturable, differentiable, fused
        As in `torch.optim.AdamW`, for the steps that PyTorch performs.

    Raises
    ------
    TypeError, ValueError
        If `params` or an option is invalid.
    """

    _pytorch_class = torch.optim.AdamW


class SGD(_NativeOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with one native call per parameter group.

    Parameters
    ----------
    params, lr, momentum, dampening, weight_decay, nesterov, maximize
        As in `torch.optim.SGD`.
    foreach, differentiable, fused
        As in `torch.optim.SGD`, for the steps that PyTorch performs.

    Raises
    ------
    TypeError, ValueError
        If `params` or an option is invalid.
    """

    _pytorch_class = torch.optim.SGD

    def _describe_update(self, group: ParameterGroup) -> _Update:
        if group["momentum"] == 0:
            return _Update(UpdateRule.RULE_SGD, ())
        rule = UpdateRule.RULE_NESTEROV if group["nesterov"] else UpdateRule.RULE_MOMENTUM
        return _Update(rule, ("momentum_buffer",), group["momentum"], dampening=group["dampening"])


_RMSPROP_RULES = {  # by whether the group has momentum, and whether it is centered
    (False, False): (UpdateRule.RULE_RMSPROP, ("step", "square_avg")),
    (False, True): (UpdateRule.RULE_CENTERED_RMSPROP, ("step", "square_avg", "grad_avg")),
    (True, False): (UpdateRule.RULE_RMSPROP_MOMENTUM, ("step", "momentum_buffer", "square_avg")),
    (True, True): (
        UpdateRule.RULE_CENTERED_RMSPROP_MOMENTUM,
        ("step", "momentum_buffer", "square_avg", "grad_avg"),
    ),
}


class RMSprop(_NativeOptimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with one native call per parameter group.

    Parameters
    ----------
    params, lr, alpha, eps, weight_decay, momentum, centered, maximize
        As in `torch.optim.RMSprop`.
    foreach, capturable, differentiable
        As in `torch.optim.RMSprop`, for the steps that PyTorch performs.

    Raises
    ------
    TypeError, ValueError
        If `params` or an option is invalid.
    """

    _pytorch_class = torch.optim.RMSprop

    def _describe_update(self, group: ParameterGroup) -> _Update:
        rule, names = _RMSPROP_RULES[bool(group["momentum"] > 0), bool(group["centered"])]
        return _Update(rule, names, group["momentum"], group["alpha"], group["eps"])


_clipping_layouts: list[_Layout] = []


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place, so that their joint norm is at most `max_norm`.

    Parameters
    ----------
    parameters, max_norm, norm_type, error_if_nonfinite, foreach
        As in `torch.nn.utils.clip_grad_norm_`, which handles norms other than 2.

    Returns
    -------
    Tensor of shape ()
        The norm before clipping.

    Raises
    ------
    RuntimeError
        If `error_if_nonfinite` is set and the norm is NaN or infinite.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if not is_compiling() and gradients and norm_type == 2 and max_norm >= 0:
        layout = _find_layout(_clipping_layouts, gradients)
        if (
            layout is None
            and all(
                _are_elementwise_compatible(g) and g.dtype == gradients[0].dtype for g in gradients
            )
            and not is_dispatch_intercepted()
        ):
            layout = _add_layout(_clipping_layouts, gradients, len(gradients))
        # PyTorch scales a gradient once for each time that it is listed.
        if layout and len(addresses := [*map(get_address, gradients)]) == len(set(addresses)):
            clip = kernels[FLOAT_DTYPES[layout.dtype]].clip_gradients_at
            norm = call_on_torch_threads(clip, max_norm, CLIP_EPS, layout.sizes, iter(addresses))
            if norm is not None:
                _increment_version(gradients)
                return torch.scalar_tensor(norm, dtype=layout.dtype, device="cpu")
    return torch.nn.utils.clip_grad_norm_(
        parameters, max_norm, norm_type, error_if_nonfinite, foreach
    )
