"""The losses with their gradients, and the activations forward and backward, beside the peers'.

A loss is the mean over rows of each row's sum. Every implementation returns its value and gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench.harness import Variants, run_benchmark

QUANTILE = 0.9
SHAPES = ((32, 1), (128, 10), (256, 1000), (1_000_000, 1), (4096, 2000))
LOSSES = (
    "sigmoid_cross_entropy",
    "binary_hinge_loss",
    "squared_error",
    "absolute_error",
    "huber_loss",
    "poisson_loss",
    "quantile_loss",
)
ACTIVATIONS = ("relu", "tanh", "logistic")


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    cols: int
    order: Any = "C"

    def __str__(self) -> str:
        return f"{self.name} {self.rows}x{self.cols}"

    def create_arrays(self, dtype: str) -> tuple[Any, Any]:
        """Returns the scores and targets, or an activation's x and dy."""
        rng = np.random.default_rng(0)
        first, second = rng.standard_normal((2, self.rows, self.cols), dtype)
        if self.name == "binary_hinge_loss":
            second = np.where(second > 0, 1, -1)
        elif self.name in ("sigmoid_cross_entropy", "poisson_loss"):
            second = second > 0
        return first.copy(self.order), second.astype(dtype, self.order)


def with_fastnn(case: Case, dtype: str) -> Variants:
    import fastnn

    x, t = case.create_arrays(dtype)
    function = getattr(fastnn, case.name)
    if case.name in ACTIVATIONS:
        backward = getattr(fastnn, f"{case.name}_backward")
        return [lambda: backward(t, function(x)[1])]
    if case.name == "quantile_loss":
        return [lambda: function(x, t, quantile=QUANTILE)]
    return [lambda: function(x, t)]


def with_numpy(case: Case, dtype: str) -> Variants:
    """In place, with dot products for the sums."""
    from scipy.special import expit

    x, t = case.create_arrays(dtype)
    row_scale = 1 / case.rows

    def scale_results(total: Any, grad: Any, factor: float = row_scale) -> object:
        grad *= factor
        return total * row_scale, grad

    def sigmoid_cross_entropy() -> object:
        buffer = np.abs(x)
        np.exp(np.negative(buffer, out=buffer), out=buffer)
        total = (
            np.log1p(buffer, out=buffer).sum() + np.maximum(x, 0, out=buffer).sum() - np.vdot(x, t)
        )
        grad = expit(x, out=buffer)
        grad -= t
        return scale_results(total, grad)

    def binary_hinge_loss() -> object:
        margin = x * t
        np.maximum(np.subtract(1, margin, out=margin), 0, out=margin)
        return scale_results(margin.sum(), np.multiply(margin > 0, t, out=margin), -row_scale)

    def squared_error() -> object:
        error = x - t
        return scale_results(np.vdot(error, error), error, 2 * row_scale)

    def absolute_error() -> object:
        error = x - t
        slope = np.sign(error)
        return scale_results(np.vdot(slope, error), slope)

    def huber_loss() -> object:
        error = x - t
        slope = error.clip(-1, 1)
        return scale_results(np.vdot(slope, error) - np.vdot(slope, slope) / 2, slope)

    def poisson_loss() -> object:
        rate = np.exp(x)
        return scale_results(rate.sum() - np.vdot(x, t), np.subtract(rate, t, out=rate))

    def quantile_loss() -> object:
        error = x - t
        slope = np.subtract(error > 0, QUANTILE, dtype=dtype)
        return scale_results(np.vdot(slope, error), slope)

    def relu() -> object:
        y = np.maximum(x, 0)
        return y, t * (y > 0)

    def tanh() -> object:
        y = np.tanh(x)
        dx = y * y
        return y, np.multiply(np.subtract(1, dx, out=dx), t, out=dx)

    def logistic() -> object:
        y = np.negative(x)
        np.reciprocal(np.add(np.exp(y, out=y), 1, out=y), out=y)
        dx = 1 - y
        return y, np.multiply(np.multiply(dx, y, out=dx), t, out=dx)

    return [locals()[case.name]]


def with_torch(case: Case, dtype: str) -> Variants:
    """Through autograd, and with the native backward or a formula by hand."""
    import torch
    from torch.nn import functional

    aten = torch.ops.aten
    x, t = map(torch.from_numpy, case.create_arrays(dtype))
    leaf, row_scale, sum_reduction = (
        x.clone().requires_grad_(),
        torch.tensor(1 / case.rows, dtype=x.dtype),
        2,
    )

    if case.name in ACTIVATIONS:
        forward, backward = {
            "relu": (torch.relu, lambda dy, y: aten.threshold_backward.default(dy, y, 0)),
            "tanh": (torch.tanh, aten.tanh_backward.default),
            "logistic": (torch.sigmoid, aten.sigmoid_backward.default),
        }[case.name]
        return [lambda: backward(t, forward(x))]

    def dot(a: Any, b: Any) -> Any:
        return torch.dot(a.view(-1), b.view(-1))

    def piecewise_linear_loss(compute_slope: Callable[[Any], Any]) -> object:
        error = x - t
        slope = compute_slope(error).mul_(row_scale)
        return dot(slope, error), slope

    def squared_error() -> object:
        error = x - t
        return dot(error, error) * row_scale, error.mul_(2 / case.rows)

    def binary_hinge_loss() -> object:
        margin = torch.addcmul(row_scale.new_ones(()), x, t, value=-1).relu_()
        return margin.sum() * row_scale, margin.sign_().mul_(t).mul_(-1 / case.rows)

    def poisson_loss() -> object:
        rate = x.exp()
        return (rate.sum() - dot(x, t)) * row_scale, rate.sub_(t).mul_(row_scale)

    total, manual = {
        "sigmoid_cross_entropy": (
            partial(functional.binary_cross_entropy_with_logits, reduction="sum"),
            lambda: (total(x, t) * row_scale, x.sigmoid().sub_(t).mul_(row_scale)),
        ),
        "binary_hinge_loss": (lambda x, t: (1 - x * t).relu().sum(), binary_hinge_loss),
        "squared_error": (partial(functional.mse_loss, reduction="sum"), squared_error),
        "absolute_error": (
            partial(functional.l1_loss, reduction="sum"),
            partial(piecewise_linear_loss, torch.sign),
        ),
        "huber_loss": (
            partial(functional.huber_loss, reduction="sum"),
            lambda: (
                total(x, t) * row_scale,
                aten.huber_loss_backward.default(row_scale, x, t, sum_reduction, 1),
            ),
        ),
        "poisson_loss": (partial(functional.poisson_nll_loss, reduction="sum"), poisson_loss),
        "quantile_loss": (
            lambda x, t: functional.leaky_relu(t - x, 1 - 1 / QUANTILE).sum() * QUANTILE,
            partial(piecewise_linear_loss, lambda error: error.sign().relu_().sub_(QUANTILE)),
        ),
    }[case.name]

    def autograd() -> object:
        loss = total(leaf, t) * row_scale
        return loss, torch.autograd.grad(loss, leaf)[0]

    return [manual, autograd]


def with_jax(case: Case, dtype: str) -> Variants:
    """One jit, on arrays already on the device."""
    import jax
    from jax import numpy as jnp

    def huber(error: Any) -> Any:
        return jnp.where(abs(error) <= 1, error**2 / 2, abs(error) - 0.5)

    formulas: dict[str, Any] = {
        "sigmoid_cross_entropy": lambda x, t: jax.nn.softplus(x) - x * t,
        "binary_hinge_loss": lambda x, t: jax.nn.relu(1 - x * t),
        "squared_error": lambda x, t: (x - t) ** 2,
        "absolute_error": lambda x, t: abs(x - t),
        "huber_loss": lambda x, t: huber(x - t),
        "poisson_loss": lambda x, t: jnp.exp(x) - x * t,
        "quantile_loss": lambda x, t: (x - t) * jnp.where(x > t, 1 - QUANTILE, -QUANTILE),
        "relu": jax.nn.relu,
        "tanh": jnp.tanh,
        "logistic": jax.nn.sigmoid,
    }
    formula = formulas[case.name]

    def layer(x: Any, dy: Any) -> Any:
        y, backward = jax.vjp(formula, x)
        return y, *backward(dy)

    loss = jax.value_and_grad(lambda x, t: formula(x, t).sum() / case.rows)
    step = jax.jit(layer if case.name in ACTIVATIONS else loss)
    x, t = map(jax.device_put, case.create_arrays(dtype))
    return [lambda: step(x, t)[1].block_until_ready()]


if __name__ == "__main__":
    run_benchmark(
        "Pointwise losses and activations",
        [Case(name, *shape) for name in (*LOSSES, *ACTIVATIONS) for shape in SHAPES],
        {"fastnn": with_fastnn, "numpy": with_numpy, "torch": with_torch, "jax": with_jax},
        ["numpy", "torch", "jax"],
    )
