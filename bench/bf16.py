"""bf16 products: the linear layer forward and backward, and an epoch."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module

from bench.cases import Case
from bench.epochs import Epoch
from bench.harness import Variants, run_benchmark


@dataclass(frozen=True)
class Layer:
    """float32 arrays in, and float32 gradients out."""

    shape: tuple[int, int, int]  # rows, in_features, out_features

    def __str__(self) -> str:
        return f"linear and backward {'x'.join(map(str, self.shape))}"


CASES = [
    *map(Layer, [(128, 784, 256), (333, 517, 259), (512, 1024, 1024), (2048, 2048, 2048)]),
    Epoch((784, 1024, 1024, 10), 512, 20480),
    Epoch((101, 300, 170, 37), 77, 20000, 0.3),
]


def with_fastnn(case: Layer | Epoch, dtype: str, precision: str | None) -> Variants:
    import fastnn
    from bench.epochs.with_fastnn import with_network

    if isinstance(case, Epoch):
        return with_network(case, dtype, precision=precision)
    x, w, b, dy = Case("linear", case.shape).create_inputs(dtype)
    return [lambda: fastnn.linear_backward(dy, fastnn.linear(x, w, b, precision=precision)[1])]


def with_torch(case: Layer | Epoch, dtype: str, compiled: bool) -> Variants:
    import torch

    if isinstance(case, Epoch):
        variants: Variants = import_module("bench.epochs.with_torch").create_variants(
            case, dtype, compiled, True
        )
        return variants
    x, w, b, dy = map(torch.from_numpy, Case("linear", case.shape).create_inputs(dtype))

    def step() -> object:
        x_bf16, w_bf16, dy_bf16 = x.bfloat16(), w.bfloat16(), dy.bfloat16()
        y = torch.addmm(b.bfloat16(), x_bf16, w_bf16)
        return y, (dy_bf16 @ w_bf16.T).float(), (x_bf16.T @ dy_bf16).float(), dy.sum(0)

    return [] if compiled else [step]


IMPLEMENTATIONS = {
    "fastnn-bf16": partial(with_fastnn, precision="bf16"),
    "fastnn-float32": partial(with_fastnn, precision=None),
    "torch-bf16": partial(with_torch, compiled=False),
    "torch-bf16-compiled": partial(with_torch, compiled=True),
}

if __name__ == "__main__":
    run_benchmark(__doc__, CASES, IMPLEMENTATIONS, ["torch"])
