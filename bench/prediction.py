"""Class probabilities from a trained network with batch norm."""

from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from bench.cases import Array
from bench.epochs import Epoch
from bench.harness import Implementation, Variants, run_benchmark


@dataclass(frozen=True)
class Case:
    sizes: tuple[int, ...]
    rows: int

    def __str__(self) -> str:
        return f"{'-'.join(map(str, self.sizes))}, {self.rows} rows"

    def create_input(self, dtype: str) -> Array:
        return Epoch(self.sizes, 1, self.rows).create_data(dtype)[0]

    def create_training_data(self, dtype: str) -> tuple[Array, Array]:
        rows = max(64, self.sizes[-1])
        return Epoch(self.sizes, 1, rows).create_data(dtype)[0], np.arange(rows) % self.sizes[-1]

    def create_folded_layers(self, dtype: str) -> list[tuple[Array, Array]]:
        """Peers get batch norm folded in already."""
        rng = np.random.default_rng(0)
        return [
            (rng.normal(0, (2 / n) ** 0.5, (n, m)).astype(dtype), np.zeros(m, dtype))
            for n, m in pairwise(self.sizes)
        ]


CASES = [
    *(Case((784, 256, 128, 10), rows) for rows in (1, 8, 64, 256, 10000)),
    *(Case((32, 64, 64, 10), rows) for rows in (1, 100000)),
    *(Case((784, 1024, 1024, 1024, 10), rows) for rows in (1, 64, 4096)),
    Case((101, 300, 170, 37), 777),
]


def with_network(case: Case, dtype: str) -> Variants:
    import fastnn

    model = fastnn.Network(case.sizes[1:-1], batch_norm=True).fit(*case.create_training_data(dtype))
    x = case.create_input(dtype)
    return [lambda: model.predict_proba(x)]


def create_estimator_implementation(module: str, **options: Any) -> Implementation:
    def create_variants(case: Case, dtype: str) -> Variants:
        model = import_module(module).MLPClassifier(case.sizes[1:-1], **options)
        model.partial_fit(*case.create_training_data(dtype), classes=np.arange(case.sizes[-1]))
        x = case.create_input(dtype)
        return [lambda: model.predict_proba(x)]

    return create_variants


def with_numpy(case: Case, dtype: str) -> Variants:
    x, layers = case.create_input(dtype), case.create_folded_layers(dtype)

    def variant() -> Array:
        h = x
        for index, (w, b) in enumerate(layers):
            h = (np.maximum(h, 0, out=h) if index else h) @ w
            h += b
        h -= h.max(axis=1, keepdims=True)
        np.exp(h, out=h)
        h /= h.sum(axis=1, keepdims=True)
        return h

    return [variant]


def with_torch(case: Case, dtype: str) -> Variants:
    import torch

    x = torch.from_numpy(case.create_input(dtype))
    layers = [tuple(map(torch.from_numpy, layer)) for layer in case.create_folded_layers(dtype)]

    def variant() -> Any:
        h = x
        for index, (w, b) in enumerate(layers):
            h = torch.addmm(b, h.relu_() if index else h, w)
        return h.softmax(1)

    return [variant]


def with_jax(case: Case, dtype: str) -> Variants:
    import jax

    from bench.libraries.with_jax import jit_variant

    def forward(h: Any, layers: Any) -> Any:
        for index, (w, b) in enumerate(layers):
            h = (jax.nn.relu(h) if index else h) @ w + b
        return [jax.nn.softmax(h)]

    return [jit_variant(forward, case.create_input(dtype), case.create_folded_layers(dtype))]


IMPLEMENTATIONS = {
    "fastnn-network": with_network,
    "fastnn-estimator": create_estimator_implementation("fastnn.sklearn", batch_norm=True),
    "scikit-learn": create_estimator_implementation("sklearn.neural_network"),
    "numpy": with_numpy,
    "torch": with_torch,
    "jax": with_jax,
}

if __name__ == "__main__":
    run_benchmark(__doc__, CASES, IMPLEMENTATIONS, ["scikit-learn", "numpy", "torch", "jax"])
