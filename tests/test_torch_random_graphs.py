"""Random programs of supported and unsupported operations, compiled and in eager PyTorch."""

import copy
import random

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch_helpers import (
    compile_model,
    count_fastnn_nodes,
    create_leaf,
    isolate_torch_state,  # noqa: F401
)

WIDTH = 6
# Each maps the model and two tensors of shape (rows, WIDTH) to another.
SUPPORTED_OPERATIONS = [
    lambda m, a, b: m.first(a),
    lambda m, a, b: m.second(a),
    lambda m, a, b: m.frozen(a),
    lambda m, a, b: a @ m.first.weight.T,
    lambda m, a, b: m.wide(torch.cat([a, b], dim=-1)),
    lambda m, a, b: m.batch_norm(a),
    lambda m, a, b: m.layer_norm(a),
    lambda m, a, b: functional.rms_norm(a, (WIDTH,), m.vector, 1e-3),
    lambda m, a, b: a + m.table(m.indices[: a.size(0)]),
    lambda m, a, b: functional.relu(a),
    lambda m, a, b: functional.gelu(a),
    lambda m, a, b: functional.leaky_relu(a + b, 0.2, inplace=True),
    lambda m, a, b: functional.elu(a).sigmoid(),
    lambda m, a, b: functional.dropout(a, 0.5, training=False),
    lambda m, a, b: torch.tanh(a) * b,
    lambda m, a, b: a.tanh() * a,
    lambda m, a, b: a + b,
    lambda m, a, b: a - m.vector * b,
    lambda m, a, b: a / (2 + b.sigmoid()),
    lambda m, a, b: (a * 0.5).add_(b),
    lambda m, a, b: 1 - a.softmax(-1),
    lambda m, a, b: a - b.mean(1, keepdim=True),
    lambda m, a, b: a - b.mean(0),
    lambda m, a, b: a + functional.mse_loss(b, torch.zeros_like(b)).tanh(),
    lambda m, a, b: (
        a * functional.cross_entropy(b, m.indices[: a.size(0)], reduction="none")[:, None]
    ),
    lambda m, a, b: (a.view(-1, 2, 3) * b.reshape(-1, 2, 3)[:, :1].tanh()).flatten(1),
    lambda m, a, b: torch.cat(a.split([2, 4], 1)[::-1], 1),
    lambda m, a, b: torch.stack([a, b], 2).sum(2),
    lambda m, a, b: (a.square() + 1).log().clamp(max=1.5) * (b.abs() + 1).rsqrt(),
    lambda m, a, b: functional.normalize(a.log_softmax(1) - 1).exp(),
    lambda m, a, b: a.reshape(-1, 2, 3).mT.flatten(1),
    lambda m, a, b: (a[:, :, None] @ b[:, None].tanh()).softmax(1).mean(2),
    lambda m, a, b: (a.reshape(-1, 3).softmax(1) * b.reshape(-1, 3)).view(-1, WIDTH),
    lambda m, a, b: m.first(torch.stack([a, b], 1).transpose(0, 1)).transpose(0, 1).mean(1),
    lambda m, a, b: a[:, :1].expand_as(b) + b,
    lambda m, a, b: torch.stack([a, b, a])[1:].tanh().sum(0),
]
UNSUPPORTED_OPERATIONS = [
    lambda m, a, b: a.sin(),
    lambda m, a, b: a.flip(0),
    lambda m, a, b: a.detach() + 0,
    lambda m, a, b: torch.maximum(a, b + 0.1),
    lambda m, a, b: a.T.contiguous().T.clone().tanh().contiguous(),
    lambda m, a, b: a.clone().clamp_(-1, 1),
    lambda m, a, b: a.softmax(0),
    lambda m, a, b: a.reshape(-1, 2).cumsum(0).view(-1, WIDTH).tanh(),
    lambda m, a, b: (a[None] * b[:, None]).tanh().mean(1),
    lambda m, a, b: (a @ b.T).tanh() @ a / 4,
    lambda m, a, b: a * m.vector.cos(),
]


class RandomProgram(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.first, self.second, self.frozen = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.wide, self.table = nn.Linear(2 * WIDTH, WIDTH), nn.Embedding(WIDTH, WIDTH)
        self.batch_norm, self.layer_norm = nn.BatchNorm1d(WIDTH, 1e-2), nn.LayerNorm(WIDTH, 1e-2)
        self.vector = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("indices", torch.arange(20) % WIDTH)
        generator = random.Random(seed)
        self.steps = [(SUPPORTED_OPERATIONS[0], 0, 0)]
        for count in range(3, generator.randint(8, 20)):
            operations = (
                SUPPORTED_OPERATIONS if generator.random() < 0.8 else UNSUPPORTED_OPERATIONS
            )
            first = count - 1 if generator.random() < 0.7 else generator.randrange(count)
            self.steps.append((generator.choice(operations), first, generator.randrange(count)))
        self.extra_output = generator.randrange(2, len(self.steps) + 2)
        self.double()

    def forward(self, x, y):
        values = [x, y]
        for operation, first, second in self.steps:
            values.append(operation(self, values[first], values[second]))
        return self.second(values[-1]), values[self.extra_output]


def run_program(model, inputs, output_count):
    model.zero_grad()
    x, y = inputs[0].clone().requires_grad_(), inputs[1].clone()
    outputs = model(x, y)
    sum(output.sin().sum() for output in outputs[:output_count]).backward()
    gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
    return outputs, gradients, [*model.buffers()]


def check_program(seed):
    torch.manual_seed(seed)
    plain = RandomProgram(seed).train(seed % 4 > 0)
    is_dynamic = seed % 3 == 0
    fast = compile_model(copy.deepcopy(plain), fullgraph=True, dynamic=is_dynamic)
    # A batch of WIDTH rows makes the batch axis and the feature axis look alike.
    first_size = WIDTH if seed % 2 else 9
    for row_count, output_count in [(first_size, 2), (4 if is_dynamic else first_size, 1)]:
        inputs = torch.randn(2, row_count, WIDTH, dtype=torch.float64)
        actual, expected = (run_program(model, inputs, output_count) for model in (fast, plain))
        assert count_fastnn_nodes(*actual[0]) > 0
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("seed", range(24))
def test_outputs_gradients_and_buffers_match_eager_pytorch(seed):
    check_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 300))
def test_many_more_programs(seed):
    check_program(seed)


def choose_shape_operation(generator, rank):
    """Returns a function of a tensor with `rank` axes, any of which can be the batch."""
    first, second = generator.randrange(rank), generator.randrange(rank)
    order = generator.sample(range(rank), rank)
    operations = [
        lambda x: x.permute(order),
        lambda x: x.transpose(first, second).tanh(),
        lambda x: x.softmax(first),
        lambda x: x - x.mean(first, keepdim=True),
        lambda x: x * x.unbind(first)[-1].unsqueeze(first) if x.shape[first] == 3 else x.clone(),
        lambda x: torch.cat([x, x.sigmoid()], first).chunk(2, first)[1],
        lambda x: functional.layer_norm(x, (3,), eps=0.1) if x.shape[-1] == 3 else x * 2,
    ]
    if rank > 1:
        start = min(first, rank - 2)
        operations += [
            lambda x: x.flatten(start, start + 1),
            lambda x: x.flatten(start, start + 1).softmax(-1).view(x.shape),
            lambda x: x.sum(first),
            lambda x: (x @ x.mT).softmax(-1) @ x,
        ]
    if rank < 5:
        operations += [
            lambda x: torch.stack([x, x.tanh()], first),
            lambda x: x.unsqueeze(first).expand(*x.shape[:first], 3, *x.shape[first:]),
        ]
    return generator.choice(operations)


def check_shape_program(seed):
    generator, steps, example = random.Random(seed), [], torch.zeros(7, 2, 3)
    for _ in range(generator.randint(2, 7)):
        steps.append(choose_shape_operation(generator, example.ndim))
        example = steps[-1](example)
    # Moving the batch back to the front lets one region cover the whole program.
    order = sorted(range(example.ndim), key=lambda axis: example.shape[axis] != 7)

    def run_steps(x):
        for step in steps:
            x = step(x)
        return x.permute(order).exp()

    compiled = compile_model(run_steps)
    for row_count in (2, 4, 6, 5):
        x = create_leaf(row_count, 2, 3)
        results = [
            (y := f(x), torch.autograd.grad(y.sin().sum(), x)) for f in (compiled, run_steps)
        ]
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("seed", range(16))
def test_shape_operations_match_eager_pytorch(seed):
    check_shape_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16, 300))
def test_many_more_shape_operations(seed):
    check_shape_program(seed)
