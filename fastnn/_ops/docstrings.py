"""Docstring fragments that several public functions share."""

from __future__ import annotations

from inspect import cleandoc
from string import Template
from typing import TypeVar

Documented = TypeVar("Documented")

FRAGMENTS = {
    "activation": """\
activation : str, optional
    "relu", "gelu", "gelu_tanh", "silu", "leaky_relu", "elu", "selu", "softplus", "mish", "tanh",
    "logistic" or "identity". It is applied in the same pass.
activation_parameter : float, optional
    The negative slope of "leaky_relu" (default 0.01), or the alpha of "elu" (default 1).""",
    "dropout": """\
drop_prob : float
    The probability, in [0, 1], that dropout zeroes an element.
seed : int, optional
    In [0, 2**64). It determines the dropout mask, so give each step and layer its own.
    None draws one from the operating system.""",
    "residual": """\
residual : array_like, optional
    Has the output's shape, and is added after dropout. Its gradient is `dy` itself.""",
    "need_cache": """\
need_grad : bool, default True
    With False, nothing is saved for backward, and the cache is None.""",
    "out": """\
out : ndarray, optional
    Receives the result, and must have its shape and dtype.""",
    "cache": """\
cache : Cache or None
    For the backward function. It refers to the inputs or the output, without a copy.""",
    "backward": """\
dy : array_like
    The gradient with respect to the output, of the output's shape.
cache : Cache
    What the forward call returned.""",
    "outs": """\
out : tuple of ndarray or None, optional
    One entry per result, which receives it. None allocates that result.""",
    "raises": """\
Raises
------
TypeError
    If an array does not hold real numbers, or an option or `out` has the wrong type.
ValueError
    If a shape or a value is invalid, or `out` overlaps an input. Nothing is written then.""",
    "backward_raises": """\
Raises
------
TypeError
    If `cache` comes from another function, or `dy` or `out` has the wrong type.
ValueError
    If a shape is wrong, `out` overlaps an array that is still needed, or a cached array was
    modified after the forward call. Large arrays are checked by sampling.""",
    "regularization": """\
l1, l2 : float, default 0
    Add `l1 * sign(w) + l2 * w` to the gradient.
max_norm : float, optional
    After each step, rescale each column whose Euclidean norm is above this.
regularised : bool or iterable of bool, optional
    Which arrays `weight_decay`, `l1`, `l2` and `max_norm` apply to. By default, those of two or
    more dimensions.

Raises
------
TypeError, ValueError
    If an array cannot be updated in place, or an option is invalid.""",
    "weight_options": """\
seed : int or numpy.random.Generator, optional
    None takes entropy from the operating system.
dtype : {float32, float64}, default float32
    The result's dtype.

Returns
-------
ndarray of shape (n_in, n_out)
    Weights with mean 0.

Raises
------
TypeError, ValueError
    If a size, an option or `dtype` is invalid.""",
    "sample_weight": """\
sample_weight : array_like of shape (rows,), optional
    Finite and at least 0. A row of weight 0 has loss 0 and gradient 0.""",
    "class_options": """\
class_weight : array_like of shape (classes,) or mapping, optional
    A mapping or a pandas Series is matched by class index, and omitted classes have weight 1.
ignore_index : int, optional
    Rows with this label have weight 0.""",
    "reduction": """\
reduction : {"mean", "sum", "none"}, default "mean"
    "mean" divides by the sum of the rows' weights, and gives 0 if that is 0. "none" returns each
    row's weighted loss, with the gradient of their sum.
need_grad : bool, default True
    With False, no gradient is computed.""",
    "loss_results": """\
out : ndarray, optional
    Receives the gradient. It may be the first argument.

Returns
-------
loss : float, or ndarray of shape (rows,) with reduction="none"
    The loss.
grad : ndarray or None
    The gradient with respect to the first argument, of its shape.""",
}


def expand_docstring(template: str, **fragments: str) -> str:
    """Replace each `$name` with its fragment."""
    return Template(cleandoc(template)).substitute(FRAGMENTS, **fragments)


def fill_docstring(documented: Documented) -> Documented:
    """Decorator that expands the docstring, if the interpreter kept one."""
    documented.__doc__ = documented.__doc__ and expand_docstring(documented.__doc__)
    return documented
