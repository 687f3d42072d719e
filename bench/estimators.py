"""The estimators against scikit-learn's MLP, with its default settings."""

import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse

from bench.epochs import Epoch
from bench.harness import Implementation, Variants, run_benchmark


@dataclass(frozen=True)
class Case:
    method: str
    sizes: tuple[int, ...]  # one output makes it a regression
    rows: int
    solver: str = "adam"
    max_iter: int = 200
    density: float = 1.0
    early_stopping: bool = False

    def __str__(self) -> str:
        words = [self.method, "-".join(map(str, self.sizes)), f"{self.rows} rows"]
        if self.method == "fit":
            words.append(f"{self.solver} x {self.max_iter}")
        if self.early_stopping:
            words.append("early stopping")
        if self.density < 1:
            words.append(f"sparse {self.density:.1%}")
        return ", ".join(words)

    def create_data(self, dtype: str) -> tuple[Any, Any]:
        rows, width, outputs = max(self.rows, 100), self.sizes[0], self.sizes[-1]
        if self.density < 1:
            rng = np.random.default_rng(0)
            x = sparse.random(rows, width, self.density, "csr", dtype, rng)
            return x, (x @ rng.standard_normal((width, outputs))).argmax(axis=1)
        x, labels = Epoch(self.sizes, 200, rows).create_data(dtype)
        return x, np.sin(x[:, :3]).sum(axis=1) if outputs == 1 else labels


CASES = [
    Case("partial_fit", (32, 100, 10), 60000),
    Case("partial_fit", (784, 100, 10), 20000),
    Case("partial_fit", (32, 64, 64, 10), 60000),
    Case("partial_fit", (784, 256, 128, 10), 20000),
    Case("partial_fit", (13, 100, 2), 20000),
    Case("partial_fit", (101, 300, 170, 1), 10000),
    Case("partial_fit", (20, 100, 3), 32),
    Case("partial_fit", (2000, 100, 10), 4000, density=0.05),
    Case("partial_fit", (30000, 100, 20), 1000, density=0.002),
    Case("fit", (4, 100, 3), 150),
    Case("fit", (64, 100, 10), 1797, max_iter=30),
    Case("fit", (8, 100, 1), 20000, max_iter=10, early_stopping=True),
    Case("fit", (4, 100, 3), 150, "lbfgs", 30),
    Case("fit", (64, 100, 10), 5000, "lbfgs", 20),
    Case("predict", (784, 256, 128, 10), 1),
    Case("predict_proba", (784, 256, 128, 10), 1),
    Case("predict_proba", (784, 256, 128, 10), 20000),
    Case("predict", (32, 100, 10), 100000),
    Case("predict", (30000, 100, 20), 1000, density=0.002),
]


def create_implementation(library: str) -> Implementation:
    def create_variants(case: Case, dtype: str) -> Variants:
        module = import_module(library)
        warnings.filterwarnings("ignore", ".*converge")
        x, y = case.create_data(dtype)
        is_regression = case.sizes[-1] == 1
        model = (module.MLPRegressor if is_regression else module.MLPClassifier)(
            hidden_layer_sizes=case.sizes[1:-1],
            solver=case.solver,
            max_iter=case.max_iter,
            early_stopping=case.early_stopping,
            random_state=0,
        )
        if case.method != "fit":
            classes = {} if is_regression else {"classes": np.arange(case.sizes[-1])}
            model.partial_fit(x[:100], y[:100], **classes)
        data = [part[: case.rows] for part in ((x, y) if "fit" in case.method else (x,))]
        return [lambda: getattr(model, case.method)(*data)]

    return create_variants


IMPLEMENTATIONS = {
    "fastnn": create_implementation("fastnn.sklearn"),
    "sklearn": create_implementation("sklearn.neural_network"),
}

if __name__ == "__main__":
    run_benchmark(__doc__, CASES, IMPLEMENTATIONS, ["scikit-learn"])
