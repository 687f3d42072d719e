"""One optimizer step on a network's arrays: `python -m bench.optim`."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Variants, run_benchmark

RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "Adam": ("Adam", {}),
    "AdamW": ("AdamW", {"weight_decay": 0.01}),
    "SGD": ("SGD", {}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "RMSProp": ("RMSProp", {}),
}
SMALL, MEDIUM, LARGE = (64, 64, 32, 16, 16, 10), (784, 256, 128, 10), (3071, 2049, 1023, 101)
LEARNING_RATE = 1e-5


class Case(NamedTuple):
    rule: str
    widths: tuple[int, ...]
    max_norm: float | None = None

    def __str__(self) -> str:
        limit = " max-norm" if self.max_norm else ""
        return f"{self.rule}{limit} {'-'.join(map(str, self.widths))}"

    def create_arrays(self, dtype: str, seed: int) -> list[Any]:
        shapes = [shape for pair in pairwise(self.widths) for shape in (pair, pair[1:])]
        generator = np.random.default_rng(seed)
        return [generator.standard_normal(shape, np.dtype(dtype)) for shape in shapes]


def with_fastnn(case: Case, dtype: str) -> Variants:
    from fastnn import optim

    name, options = RULES[case.rule]
    optimizer = getattr(optim, name)(
        case.create_arrays(dtype, 0), LEARNING_RATE, max_norm=case.max_norm, **options
    )
    return [partial(optimizer.step, case.create_arrays(dtype, 1))]


def with_torch(case: Case, dtype: str) -> Variants:
    import torch

    name, options = RULES[case.rule]
    params = [torch.tensor(array) for array in case.create_arrays(dtype, 0)]
    for param, grad in zip(params, case.create_arrays(dtype, 1), strict=True):
        param.grad = torch.tensor(grad)
    if name == "RMSProp":  # which has no fused variant
        return [
            torch.optim.RMSprop(params, LEARNING_RATE, foreach=foreach).step
            for foreach in (False, True)
        ]
    create_optimizer = partial(getattr(torch.optim, name), params, LEARNING_RATE, **options)
    step = create_optimizer(fused=True).step
    if case.max_norm is None:
        return [step, create_optimizer().step] if name == "SGD" else [step]

    def step_with_max_norm() -> None:
        step()
        for w in params[::2]:
            w.mul_((case.max_norm / w.square().sum(0).sqrt_()).clamp_(max=1))

    return [step_with_max_norm]


def with_jax(case: Case, dtype: str) -> Variants:
    """Adam by hand, in one jit that reuses its buffers."""
    if case.rule != "Adam" or case.max_norm:
        return []
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_cpu_enable_async_dispatch", False)

    @partial(jax.jit, donate_argnums=0)
    def adam(state: Any, grads: Any) -> Any:
        t, updated = state[0] + 1, []
        for (w, m, v), g in zip(state[1], grads, strict=True):
            first, second = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            update = first / (1 - 0.9**t) / (jnp.sqrt(second / (1 - 0.999**t)) + 1e-8)
            updated.append((w - LEARNING_RATE * update, first, second))
        return t, updated

    arrays = [
        (jnp.array(w), jnp.zeros_like(w), jnp.zeros_like(w)) for w in case.create_arrays(dtype, 0)
    ]
    state, grads = (jnp.zeros((), dtype), arrays), jax.device_put(case.create_arrays(dtype, 1))

    def variant() -> None:
        nonlocal state
        state = adam(state, grads)
        state[0].block_until_ready()

    return [variant]


if __name__ == "__main__":
    sizes = (SMALL, MEDIUM, LARGE)
    cases = [Case(rule, widths) for rule in RULES for widths in sizes]
    cases += [Case("Adam", widths, max_norm=3.0) for widths in sizes]
    implementations = {"fastnn": with_fastnn, "torch": with_torch, "jax": with_jax}
    run_benchmark("Optimizer steps", cases, implementations, ["torch", "jax"])
