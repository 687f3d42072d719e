"""The epoch in PyTorch, with fused Adam and batches picked by one index operation."""

from itertools import pairwise

import torch
from torch import nn

from bench.epochs import Epoch
from bench.harness import Variants


def create_variants(case: Epoch, dtype: str, compiled: bool, autocast: bool = False) -> Variants:
    x, labels = map(torch.from_numpy, case.create_data(dtype))
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(case.sizes[:-1]):
        linear = nn.Linear(in_features, out_features, bias=False)
        layers += [
            linear,
            nn.BatchNorm1d(out_features),
            nn.ReLU(inplace=True),
            nn.Dropout(case.dropout),
        ]
    model = nn.Sequential(*layers, nn.Linear(*case.sizes[-2:])).to(x.dtype)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def eager_loss(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return nn.functional.cross_entropy(model(x), labels)

    torch.compiler.reset()
    loss = torch.compile(eager_loss, dynamic=False) if compiled else eager_loss

    def run_epoch() -> None:
        # One size of batch means one compilation, so the last few rows are left out.
        order = torch.randperm(case.rows)[: case.rows - case.rows % case.batch]
        for batch in order.split(case.batch):
            optimizer.zero_grad()
            loss(x.index_select(0, batch), labels.index_select(0, batch)).backward()
            optimizer.step()

    return [run_epoch]
