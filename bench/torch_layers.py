"""`accelerate` and the loss functions: `python -m bench.torch_layers`.

The speedup is over the faster of eager PyTorch and Inductor.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from bench.harness import Variants, run_benchmark

CLASSES = 10
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {"momentum": 0.9}),
    "Adam": ("Adam", {}),
    "fused Adam": ("Adam", {"fused": True}),
}


@dataclass(frozen=True)
class Mlp:
    """Forward, cross-entropy and backward through two hidden layers; then any optimizer's step."""

    units: int
    batch: int
    extras: tuple[str, ...] = ()
    optimizer: str = ""

    def __str__(self) -> str:
        words = [f"MLP {self.units}", f"batch {self.batch}", *self.extras, self.optimizer]
        return ", ".join(filter(None, words))


@dataclass(frozen=True)
class Loss:
    """The loss and its backward."""

    name: str
    rows: int
    classes: int

    def __str__(self) -> str:
        return f"{self.name} {self.rows}x{self.classes}"


EXTRAS = [(), ("dropout",), ("batch norm", "dropout")]
SIZES = [(64, 32), (256, 128), (256, 512), (512, 256), (1024, 128), (1024, 512)]
CASES = [
    *(Mlp(*size, extras) for extras in EXTRAS for size in SIZES),
    *(Mlp(*size, ("dropout",), name) for name in OPTIMIZERS for size in [(256, 128), (1024, 512)]),
    *(
        Loss(name, *shape)
        for name in ("cross_entropy", "multi_margin_loss")
        for shape in [(32, 1000), (128, 1000), (512, 1000), (256, 10000), (512, 22000)]
    ),
]


def create_variants(mode: str, case: Mlp | Loss, dtype: str) -> Variants:
    import torch

    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype))
    losses: Any = torch.nn.functional
    if mode == "fastnn":
        import fastnn.torch as losses

    optimizer = None
    if isinstance(case, Loss):
        x = torch.randn(case.rows, case.classes, requires_grad=True)
        labels = torch.randint(case.classes, (case.rows,))
        leaves, objective = [x], getattr(losses, case.name)
    else:
        x, labels = torch.randn(case.batch, case.units), torch.randint(CLASSES, (case.batch,))
        model = losses.accelerate(create_model(case)) if mode == "fastnn" else create_model(case)
        leaves = list(model.parameters())
        if case.optimizer:
            name, options = OPTIMIZERS[case.optimizer]
            # Slow enough not to fit the one batch, whose gradients would then turn denormal.
            optimizer = getattr(torch.optim, name)(leaves, lr=1e-6, **options)

        def objective(x: Any, labels: Any) -> Any:
            return losses.cross_entropy(model(x), labels)

    if mode == "compile":
        torch.compiler.reset()  # or the cases together pass the limit on recompiling
        objective = torch.compile(objective, dynamic=False)

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        objective(x, labels).backward()
        if optimizer:
            optimizer.step()

    return [step]


def create_model(case: Mlp) -> Any:
    from torch import nn

    layers: list[nn.Module] = []
    for _ in range(2):
        layers.append(nn.Linear(case.units, case.units))
        if "batch norm" in case.extras:
            layers.append(nn.BatchNorm1d(case.units))
        layers.append(nn.ReLU())
        if "dropout" in case.extras:
            layers.append(nn.Dropout(0.5))
    return nn.Sequential(*layers, nn.Linear(case.units, CLASSES))


if __name__ == "__main__":
    implementations = {
        "fastnn": partial(create_variants, "fastnn"),
        "torch": partial(create_variants, "eager"),
        "torch.compile": partial(create_variants, "compile"),
    }
    run_benchmark("fastnn under PyTorch", CASES, implementations, ["torch"])
