"""PyTorch models of different styles, each with a batch and a loss."""

from collections.abc import Callable
from typing import NamedTuple

import rtdl_revisiting_models as rtdl
import tabm
import torch
from torch import Tensor, nn
from torch.nn import functional


class Workload(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]
    compute_loss: Callable[..., Tensor]  # from the model's output


class Critic(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(input_width, width), nn.Linear(width, width)
        self.head = nn.Linear(width, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        x = functional.relu(self.first(torch.cat([observation, action], dim=1)))
        return self.head(functional.relu(self.second(x))).squeeze(-1)


class Policy(nn.Module):
    def __init__(self, input_width: int, width: int, action_count: int) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                *(nn.Linear(input_width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()),
                nn.Linear(width, output_width),
            )
            for output_width in (action_count, 1)
        )

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(observation), self.critic(observation).flatten()


class PreNormBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.dropout(functional.gelu(self.up(self.norm(x)))))


class GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        return x + self.down(functional.silu(self.gate(normalized)) * self.up(normalized))


class Recommender(nn.Module):
    """Matrix factorization beside an MLP, on user and item embeddings."""

    def __init__(self, user_count: int, item_count: int, width: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(user_count, width), nn.Embedding(item_count, width)
        self.mlp = nn.Sequential(
            nn.Linear(2 * width, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()
        )
        self.head = nn.Linear(width + 64, 1)

    def forward(self, user_ids: Tensor, item_ids: Tensor) -> Tensor:
        users, items = self.users(user_ids), self.items(item_ids)
        features = torch.cat([users * items, self.mlp(torch.cat([users, items], 1))], 1)
        return self.head(features).squeeze(1)


def create_classifier(model: nn.Module, batch_size: int, input_width: int) -> Workload:
    labels = torch.randint(10, (batch_size,))
    x = torch.randn(batch_size, input_width)
    return Workload(model, (x,), lambda scores: functional.cross_entropy(scores, labels))


def create_small_mlp() -> Workload:
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)
    return create_classifier(nn.Sequential(*layers), 32, 16)


def create_wide_mlp() -> Workload:
    layers: list[nn.Module] = []
    for input_width in (784, 1024):
        layers += nn.Linear(input_width, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Dropout(0.3)
    return create_classifier(nn.Sequential(*layers, nn.Linear(1024, 10)), 128, 784)


def create_critic() -> Workload:
    inputs, returns = (torch.randn(256, 17), torch.randn(256, 6)), torch.randn(256)
    return Workload(Critic(23, 256), inputs, lambda values: functional.mse_loss(values, returns))


def create_policy() -> Workload:
    actions, returns = torch.randint(4, (64,)), torch.randn(64)

    def compute_loss(outputs: tuple[Tensor, Tensor]) -> Tensor:
        scores, values = outputs
        return functional.cross_entropy(scores, actions) + functional.mse_loss(values, returns)

    return Workload(Policy(8, 64, 4), (torch.randn(64, 8),), compute_loss)


def create_residual(block_type: type[nn.Module], width: int, count: int, rows: int) -> Workload:
    blocks = [block_type(width) for _ in range(count)]
    model = nn.Sequential(nn.Linear(50, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 10))
    return create_classifier(model, rows, 50)


def create_recommender() -> Workload:
    inputs = torch.randint(6000, (512,)), torch.randint(3700, (512,))
    clicks = torch.randint(2, (512,)).to(torch.get_default_dtype())
    return Workload(
        Recommender(6000, 3700, 32),
        inputs,
        lambda scores: functional.binary_cross_entropy_with_logits(scores, clicks),
    )


def create_rtdl_mlp() -> Workload:
    return create_classifier(
        rtdl.MLP(d_in=54, d_out=10, n_blocks=3, d_block=384, dropout=0.1), 256, 54
    )


def create_rtdl_resnet() -> Workload:
    model = rtdl.ResNet(
        d_in=54, d_out=10, n_blocks=2, d_block=192, d_hidden_multiplier=2, dropout1=0.15, dropout2=0
    )
    return create_classifier(model, 256, 54)


def create_ft_transformer() -> Workload:
    options = rtdl.FTTransformer.get_default_kwargs(n_blocks=1)
    model = rtdl.FTTransformer(n_cont_features=12, cat_cardinalities=[], d_out=10, **options)
    workload = create_classifier(model, 128, 12)
    return workload._replace(inputs=(*workload.inputs, None))


def create_tabm() -> Workload:
    member_count, labels = 16, torch.randint(10, (64,))
    model = tabm.TabM.make(n_num_features=54, d_out=10, k=member_count, n_blocks=2, d_block=128)
    labels = labels.repeat_interleave(member_count)
    return Workload(
        model,
        (torch.randn(64, 54),),
        lambda scores: functional.cross_entropy(scores.flatten(0, 1), labels),
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "ReLU MLP 32, batch 32": create_small_mlp,
    "tanh policy 64, batch 64": create_policy,
    "critic 256, batch 256": create_critic,
    "recommender 128, batch 512": create_recommender,
    "pre-norm GELU 128, batch 128": lambda: create_residual(PreNormBlock, 128, 3, 128),
    "SwiGLU 256, batch 64": lambda: create_residual(GatedBlock, 256, 2, 64),
    "batch-norm MLP 1024, batch 128": create_wide_mlp,
    "rtdl MLP 384, batch 256": create_rtdl_mlp,
    "rtdl ResNet 192, batch 256": create_rtdl_resnet,
    "rtdl FT-Transformer 96, batch 128": create_ft_transformer,
    "TabM 128, batch 64": create_tabm,
}
