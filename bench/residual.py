"""One epoch of pre-norm residual GELU blocks, with Adam."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench.cases import EPS, Array
from bench.epochs import Epoch
from bench.harness import ShapeSampler, Variant, Variants, run_benchmark

INPUT_WIDTH, CLASS_COUNT = 64, 10
MULTIPLY_ADDS_PER_EPOCH = 2e9  # of the forward passes, which sets the row count


@dataclass(frozen=True)
class Case:
    """A linear layer to `width`, the blocks, and the output layer.

    A block is layer norm, a linear layer to twice the width, GELU, dropout and a linear layer back.
    """

    width: int
    block_count: int
    batch_size: int
    dropout: float = 0.1

    def __str__(self) -> str:
        blocks = f"{self.block_count} x {self.width}-{2 * self.width}-{self.width}"
        return f"{blocks}, batch {self.batch_size}, {self.row_count} rows"

    @property
    def row_count(self) -> int:
        rows = min(20_000, MULTIPLY_ADDS_PER_EPOCH / (4 * self.block_count * self.width**2))
        return self.batch_size * max(4, round(rows / self.batch_size))

    def create_data(self, dtype: str) -> tuple[Array, Array]:
        return Epoch((INPUT_WIDTH, CLASS_COUNT), self.batch_size, self.row_count).create_data(dtype)


def draw_cases(sampler: ShapeSampler) -> list[Case]:
    shapes = sampler.draw_shapes((50, 2, 32), (500, 4, 256), count=min(sampler.shape_count, 6))
    return [Case(*shape) for shape in sorted(shapes)]


def with_fastnn(case: Case, dtype: str) -> Variants:
    from fastnn import Network, layers

    x, labels = case.create_data(dtype)
    expansion = [layers.Linear(2 * case.width), layers.Activation("gelu")]
    block = layers.Residual(
        [layers.LayerNorm(), *expansion, layers.Dropout(case.dropout), layers.Linear(case.width)]
    )
    network = Network([layers.Linear(case.width), *[block] * case.block_count])
    network.fit(x, labels, epochs=0, classes=range(CLASS_COUNT))
    return [lambda: network.fit(x, labels, epochs=1, batch_size=case.batch_size)]


def with_torch(case: Case, dtype: str, compiled: bool) -> Variants:
    import torch
    from torch import nn

    x, labels = map(torch.from_numpy, case.create_data(dtype))
    width = case.width
    first, last = nn.Linear(INPUT_WIDTH, width), nn.Linear(width, CLASS_COUNT)
    blocks = [
        nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU()),
            *(nn.Dropout(case.dropout), nn.Linear(2 * width, width)),
        )
        for _ in range(case.block_count)
    ]
    modules = nn.ModuleList([first, *blocks, last]).to(x.dtype)
    optimizer = torch.optim.Adam(modules.parameters(), fused=True)

    def compute_eager_loss(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = first(x)
        for block in blocks:
            x = x + block(x)
        return nn.functional.cross_entropy(last(x), labels)

    torch.compiler.reset()
    compute_loss = (
        torch.compile(compute_eager_loss, dynamic=False) if compiled else compute_eager_loss
    )

    def run_epoch() -> None:
        for batch in torch.randperm(case.row_count).split(case.batch_size):
            optimizer.zero_grad()
            compute_loss(x.index_select(0, batch), labels.index_select(0, batch)).backward()
            optimizer.step()

    return [run_epoch]


def with_jax(case: Case, dtype: str) -> Variants:
    """The whole epoch is one jitted scan, with its state donated."""
    import jax
    import jax.numpy as jnp

    rng, width = np.random.default_rng(0), case.width
    x, labels = jax.device_put(case.create_data(dtype))

    def create_linear(inputs: int, units: int) -> tuple[Array, Array]:
        return rng.normal(0, inputs**-0.5, (inputs, units)), np.zeros(units)

    def compute_loss(parameters: Any, x: jax.Array, labels: jax.Array, key: Any) -> jax.Array:
        # One draw for all blocks, of 16 bits an element.
        words = jax.random.bits(key, (case.block_count, len(x), width), jnp.uint32)
        bits = jax.lax.bitcast_convert_type(words, jnp.uint16).reshape(-1, len(x), 2 * width)
        first, blocks, last = parameters
        x = x @ first[0] + first[1]
        for index, (gamma, beta, up, down) in enumerate(blocks):
            h = x - x.mean(1, keepdims=True)
            h = h * jax.lax.rsqrt((h * h).mean(1, keepdims=True) + EPS) * gamma + beta
            h = jax.nn.gelu(h @ up[0] + up[1], approximate=False)
            h = jnp.where(bits[index] >= round(case.dropout * 2**16), h / (1 - case.dropout), 0)
            x = x + h @ down[0] + down[1]
        log_probabilities = jax.nn.log_softmax(x @ last[0] + last[1])
        return -jnp.take_along_axis(log_probabilities, labels[:, None], 1).mean()

    @partial(jax.jit, donate_argnums=0)
    def scan(state: Any, x: jax.Array, labels: jax.Array, batches: jax.Array, key: Any) -> Any:
        def run_step(state: Any, batch: Any) -> Any:
            (parameters, first, second, count), (rows, key) = state, batch
            loss, grads = jax.value_and_grad(compute_loss)(parameters, x[rows], labels[rows], key)
            rate = 1e-3 * jnp.sqrt(1 - 0.999 ** (count + 1)) / (1 - 0.9 ** (count + 1))
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
            parameters = jax.tree.map(
                lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), parameters, first, second
            )
            return (parameters, first, second, count + 1), loss

        return jax.lax.scan(run_step, state, (batches, jax.random.split(key, len(batches))))

    def create_variant(generator: str) -> Variant:
        norm = np.ones(width), np.zeros(width)
        blocks = [
            (*norm, create_linear(width, 2 * width), create_linear(2 * width, width))
            for _ in range(case.block_count)
        ]
        parameters = create_linear(INPUT_WIDTH, width), blocks, create_linear(width, CLASS_COUNT)
        zeros = jax.tree.map(np.zeros_like, parameters)
        state = jax.tree.map(lambda array: jnp.array(array, x.dtype), (parameters, zeros, zeros, 0))

        def run_epoch() -> float:
            nonlocal state
            batches = rng.permutation(case.row_count).reshape(-1, case.batch_size)
            key = jax.random.key(rng.integers(2**31), impl=generator)
            state, losses = scan(state, x, labels, batches, key)
            return float(np.mean(np.asarray(losses)))

        return run_epoch

    return [create_variant(generator) for generator in ("threefry2x32", "unsafe_rbg")]


IMPLEMENTATIONS = {
    "fastnn": with_fastnn,
    "torch": partial(with_torch, compiled=False),
    "torch-compiled": partial(with_torch, compiled=True),
    "jax": with_jax,
}

if __name__ == "__main__":
    run_benchmark(__doc__, draw_cases, IMPLEMENTATIONS, ["torch", "jax"])
