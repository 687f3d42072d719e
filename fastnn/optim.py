"""Optimizers, which update a list of arrays in place: `Adam([w, b]).step([dw, db])`.

Arguments that PyTorch has keep its names and defaults. `l1`, `l2`, `weight_decay` and `max_norm`
apply to the arrays that `regularised` marks: by default, those of two or more dimensions.
`max_norm` limits the length of each column, which holds one unit's incoming weights.
"""

from __future__ import annotations

from typing import TypeAlias

from fastnn._dispatch import kernels
from fastnn._ops import optimizers
from fastnn._ops.arrays import as_contiguous
from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.native import RULE_CODES
from fastnn._ops.optimizer_validation import check_updatable
from fastnn._types import Array, DType

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSProp"]

# (value, gradient, first moment, second moment, is regularized)
KernelArguments: TypeAlias = "tuple[Array | bool | None, ...]"


@fill_docstring
class Optimizer(optimizers.Optimizer):
    """The base class of the optimizers, which update a list of arrays in place.

    Create `SGD`, `RMSProp`, `Adam` or `AdamW`, which pass their arguments to this constructor.

    Parameters
    ----------
    params : iterable of ndarray of any shape
        Writable float32 or float64 arrays that share no memory.
    rule : tuple of (str, float, float, float)
        The name of the update rule, the decay rates of its two moments, and its `eps`.
    lr : float
        The learning rate.
    weight_decay : float
        Added to `l2`, except in `AdamW`.
    $regularization

    Attributes
    ----------
    first, second : list of ndarray or None
        Each array's moments, of its shape, or None where the rule has none.
    """

    def _try_fast_step(self, grads: tuple[object, ...]) -> bool:
        module = kernels.get(self._params[0].dtype)
        if module is None or any(self._skipped_steps):
            return False
        settings, first, second = self.get_native_settings(), tuple(self.first), tuple(self.second)
        penalty = module.optimizer_step(
            settings, self._steps + 1, self._params, grads, first, second, self._regularised
        )
        return penalty is not None

    def _apply_updates(self, updates: list[optimizers.ParameterUpdate]) -> None:
        calls: dict[tuple[DType, int], list[KernelArguments]] = {}
        copies: list[tuple[Array, Array]] = []
        for update in updates:
            dtype, arrays = update.value.dtype, list(update[:4])
            if self._is_updated_transposed(update.value, update.is_regularized):
                arrays = [None if array is None else array.T for array in arrays]
            contiguous = [
                None if array is None else as_contiguous(array, dtype) for array in arrays
            ]
            calls.setdefault((dtype, update.step), []).append((*contiguous, update.is_regularized))
            del arrays[1], contiguous[1]
            copies += [
                (array, copy)
                for array, copy in zip(arrays, contiguous, strict=True)
                if array is not None and copy is not None and not array.flags.carray
            ]
        for (dtype, step), parameters in calls.items():
            _run_kernel(dtype, self.get_native_settings(), step, parameters)
        for array, copy in copies:
            array[...] = copy

    def penalty(self) -> float:
        """Compute `l1 * sum(abs(w)) + l2 / 2 * sum(w**2)` over the regularised arrays.

        Returns
        -------
        float
            The penalty of the current values.
        """
        calls: dict[DType, list[KernelArguments]] = {}
        for i, param in enumerate(self._params):
            if self._regularised[i]:
                if param.dtype not in kernels:
                    check_updatable(f"params[{i}]", param)
                value = as_contiguous(param.T if param.flags.fnc else param, param.dtype)
                calls.setdefault(param.dtype, []).append((value, None, None, None, True))
        settings = (RULE_CODES["no_step"], *self._settings[1:])
        return sum((_run_kernel(dtype, settings, 1, group) for dtype, group in calls.items()), 0.0)


def _run_kernel(
    dtype: DType, settings: tuple[float, ...], step: int, parameters: list[KernelArguments]
) -> float:
    penalty = kernels[dtype].optimizer_step(settings, step, *zip(*parameters, strict=True))
    if penalty is None:
        raise ValueError("params overlap, or were changed during the step")
    return penalty


@fill_docstring
class SGD(Optimizer, optimizers.SGD):
    """Stochastic gradient descent, with optional momentum.

    Parameters
    ----------
    params : iterable of ndarray of any shape
        Writable float32 or float64 arrays that share no memory.
    lr : float, default 1e-3
        The learning rate.
    momentum : float, default 0
        In [0, 1].
    nesterov : bool, default False
        Use Nesterov momentum.
    weight_decay : float, default 0
        Added to `l2`.
    $regularization
    """


@fill_docstring
class RMSProp(Optimizer, optimizers.RMSProp):
    """RMSProp, which divides each gradient by its running root mean square.

    Parameters
    ----------
    params : iterable of ndarray of any shape
        Writable float32 or float64 arrays that share no memory.
    lr : float, default 1e-2
        The learning rate.
    alpha : float, default 0.99
        The decay rate of the second moment, in [0, 1).
    eps : float, default 1e-8
        Added to the root of the second moment.
    weight_decay : float, default 0
        Added to `l2`.
    momentum : float, default 0
        In [0, 1].
    $regularization
    """


@fill_docstring
class Adam(Optimizer, optimizers.Adam):
    """Adam (Kingma and Ba, 2015).

    Parameters
    ----------
    params : iterable of ndarray of any shape
        Writable float32 or float64 arrays that share no memory.
    lr : float, default 1e-3
        The learning rate.
    betas : pair of float, default (0.9, 0.999)
        The decay rates of the two moments, in [0, 1).
    eps : float, default 1e-8
        Added to the root of the second moment.
    weight_decay : float, default 0
        Added to `l2`.
    $regularization
    """


@fill_docstring
class AdamW(Optimizer, optimizers.AdamW):
    """Adam with decoupled weight decay.

    Parameters
    ----------
    params : iterable of ndarray of any shape
        Writable float32 or float64 arrays that share no memory.
    lr : float, default 1e-3
        The learning rate.
    betas : pair of float, default (0.9, 0.999)
        The decay rates of the two moments, in [0, 1).
    eps : float, default 1e-8
        Added to the root of the second moment.
    weight_decay : float, default 0.01
        Each step first multiplies the weights by `1 - lr * weight_decay`.
    $regularization
    """
