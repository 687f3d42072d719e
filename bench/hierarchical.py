"""Hierarchical softmax against a full one: `python -m bench.hierarchical`.

The two are different models. Labels are uniform and the tree is balanced, which shares the fewest
nodes between rows. A step is the loss, dx and an update; "gradients" leaves out the update.
"""

from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from bench.harness import Variants, run_benchmark

BATCH_COUNT = 32  # of labels, so that the nodes visited are not left in cache from the last call
LEARNING_RATE = 1e-4
K = 5


class Case(NamedTuple):
    task: str
    rows: int
    features: int
    classes: int
    score_std: float = 1.0  # larger values give more confident predictions

    def __str__(self) -> str:
        suffix = " confident" if self.score_std > 1 else ""
        return f"{self.task}{suffix} {self.rows}x{self.features}x{self.classes}"

    def create_inputs(self, dtype: str) -> tuple[Any, Any, Any]:
        generator = np.random.default_rng(0)
        x = generator.standard_normal((self.rows, self.features), np.dtype(dtype))
        w = generator.standard_normal((self.classes, self.features), np.dtype(dtype))
        labels = generator.integers(self.classes, size=(BATCH_COUNT, self.rows))
        return x, w * (self.score_std / self.features**0.5), labels


def with_fastnn(case: Case, dtype: str) -> Variants:
    from fastnn import HierarchicalSoftmax, optim

    x, w, batches = case.create_inputs(dtype)
    layer = HierarchicalSoftmax(case.features, case.classes, dtype=dtype)
    layer.weights[...] = w[1:]
    labels = cycle(batches)
    if case.task == "top-k":
        return [partial(layer.top_k, x, K)]
    if case.task == "probabilities":
        return [partial(layer.probabilities, x)]
    if case.task == "gradients":
        return [lambda: layer.loss(x, next(labels))]
    optimizer = getattr(optim, case.task.split()[0])(layer.params, LEARNING_RATE)
    return [lambda: layer.step(x, next(labels), optimizer)]


def with_torch(case: Case, dtype: str) -> Variants:
    import torch
    from torch.nn.functional import cross_entropy, linear

    x, w, batches = map(torch.tensor, case.create_inputs(dtype))
    b, labels = torch.zeros_like(w[:, 0]), cycle(batches)
    if case.task == "top-k":
        return [lambda: linear(x, w, b).softmax(1).topk(K)]
    if case.task == "probabilities":
        return [lambda: linear(x, w, b).softmax(1)]
    leaves = [tensor.requires_grad_() for tensor in (x, w, b)]

    def compute_gradients() -> None:
        loss = cross_entropy(linear(x, w, b), next(labels))
        x.grad, w.grad, b.grad = torch.autograd.grad(loss, leaves)

    if case.task == "gradients":
        return [compute_gradients]
    optimizer = getattr(torch.optim, case.task.split()[0])([w, b], LEARNING_RATE, fused=True)
    return [lambda: (compute_gradients(), optimizer.step())]


if __name__ == "__main__":
    tasks = ("gradients", "SGD step", "Adam step", "probabilities", "top-k")
    shapes = ((256, 256, 22000), (37, 101, 1003))
    cases = [Case(task, *shape) for shape in shapes for task in tasks]
    cases += [Case("top-k", *shape, score_std=4.0) for shape in shapes]
    implementations = {"fastnn": with_fastnn, "torch": with_torch}
    run_benchmark("Hierarchical softmax against a full one", cases, implementations, ["torch"])
