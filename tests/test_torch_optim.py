import copy
import pickle

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch_helpers import (
    assert_close,
    create_leaf,
    create_mlp,
    isolate_torch_state,  # noqa: F401
)

from fastnn.torch import optim

CONFIGURATIONS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    (
        "Adam",
        {"lr": torch.tensor(0.25).double(), "betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.2},
    ),
    ("Adam", {"lr": 0.1, "amsgrad": True, "maximize": True, "weight_decay": 0.2}),
    ("Adam", {"lr": 0.1, "fused": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "amsgrad": True, "betas": (0.9, 0.5)}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.7, "weight_decay": 0.1, "alpha": 0.8}),
    ("RMSprop", {"centered": True, "maximize": True}),
    ("RMSprop", {"centered": True, "momentum": 0.7, "eps": 0.01}),
]
with_each_configuration = pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)


def create_parameters(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(), (0,), (7,), (33, 5), (150, 200)]
    tensors = [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]
    filters = torch.randn(4, 3, 2, 2, dtype=dtype, generator=generator)
    return [*map(nn.Parameter, [*tensors, filters.to(memory_format=torch.channels_last)])]


def run_steps(optimizer, steps, is_skipped=lambda step, index: False):
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for step in steps:
        optimizer.zero_grad()
        for index, parameter in enumerate(parameters):
            if not is_skipped(step, index):
                (parameter * (step + 1)).sin().sum().abs().backward()
        optimizer.step()
    return parameters, optimizer.state_dict()["state"]


def forbid_pytorch_updates(optimizer):
    def fail(group, parameters):
        pytest.fail(f"{len(parameters)} parameters were left to PyTorch")

    optimizer._update_in_pytorch = fail


@with_each_configuration
def test_steps_match_pytorch(isa, name, options):
    expected = run_steps(getattr(torch.optim, name)(create_parameters(), **options), range(6))
    optimizer = getattr(optim, name)(create_parameters(), **options)
    run_steps(optimizer, [0])
    forbid_pytorch_updates(optimizer)
    actual = run_steps(optimizer, range(1, 6))
    assert_close(actual, expected)


@with_each_configuration
def test_parameters_without_a_gradient_keep_their_own_step_count(name, options):
    results = [
        run_steps(
            getattr(library, name)(create_parameters(), **options),
            range(6),
            lambda step, index: (step + index) % 3 == 0,
        )
        for library in (optim, torch.optim)
    ]
    assert_close(*results)


@with_each_configuration
@pytest.mark.parametrize("libraries", [(optim, torch.optim), (torch.optim, optim)])
def test_state_dict_loads_in_both_directions(name, options, libraries):
    expected = run_steps(getattr(torch.optim, name)(create_parameters(), **options), range(5))
    parameters = create_parameters()
    source = getattr(libraries[0], name)(parameters, **options)
    run_steps(source, range(3))
    destination = getattr(libraries[1], name)(parameters, lr=9.0)
    destination.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_close(run_steps(destination, range(3, 5)), expected)


def test_groups_schedulers_and_mixed_dtypes():
    results = []
    for library in (optim, torch.optim):
        others = [nn.Parameter(torch.ones(5, dtype=t)) for t in (torch.bfloat16, torch.cdouble)]
        strided = nn.Parameter(torch.ones(10, dtype=torch.float64)[::2])
        first, second = create_parameters(), create_parameters(torch.float32)
        groups = [{"params": [*first[:3], *second, *others, strided], "weight_decay": 0.0}]
        optimizer = library.AdamW(groups, lr=0.01)
        optimizer.add_param_group({"params": first[3:], "betas": (0.5, 0.9)})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-3, 1e-2], total_steps=6)
        for step in range(5):
            result = run_steps(optimizer, [step])
            scheduler.step()
        results.append(result[0])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_independently(clone):
    optimizer = optim.Adam(create_parameters())
    run_steps(optimizer, range(3))
    duplicate = clone(optimizer)
    assert_close(run_steps(duplicate, range(3, 5)), run_steps(optimizer, range(3, 5)))


def test_replaced_state_and_data_take_effect():
    results = []
    for library in (optim, torch.optim):
        parameters = create_parameters()
        optimizer = library.Adam(parameters)
        run_steps(optimizer, range(3))
        parameters[2].data = parameters[2].data + 1
        optimizer.state[parameters[3]]["exp_avg"] = torch.ones(5, 33, dtype=torch.float64).T
        optimizer.state[parameters[4]]["step"].fill_(40)
        del optimizer.state[parameters[0]]
        results.append(run_steps(optimizer, range(3, 6)))
    assert_close(*results)


class SubclassedAdam(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("optimizer_type", [optim.Adam, optim.SGD, SubclassedAdam])
def test_each_hook_runs_once_per_step(optimizer_type):
    torch.optim.Adam([create_leaf(1)])  # wraps PyTorch's own `step`
    optimizer, calls = optimizer_type(create_parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        run_steps(optimizer, range(2))
    assert calls == ["pre", "post", "global"] * 2


def test_a_closure_runs_once_with_gradients_enabled():
    x = nn.Parameter(torch.tensor(3.0))
    optimizer = optim.SGD([x], lr=0.25)

    def compute_loss():
        loss = x.square()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure=compute_loss) == 9
    assert x == 1.5


def test_a_step_invalidates_a_retained_graph():
    x = nn.Parameter(torch.ones(3))
    loss = x.square().sum()
    loss.backward(retain_graph=True)
    optim.SGD([x], lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_sparse_gradients_get_pytorchs_behavior():
    table = nn.Embedding(5, 2, sparse=True)
    expected = table.weight.detach().clone()
    expected[1] -= 1
    table(torch.tensor([1])).sum().backward()
    optim.SGD(table.parameters(), lr=1.0).step()
    assert torch.equal(table.weight, expected)
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optim.Adam(table.parameters()).step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_aliased_tensors_are_updated_in_sequence():
    x, y = nn.Parameter(torch.ones(100_000)), nn.Parameter(torch.ones(100_000))
    x.grad = torch.ones_like(x)
    optim.SGD([x, x], lr=0.25).step()
    y.grad = x.detach()
    optim.SGD([x, y], lr=0.25).step()
    assert x.unique().tolist() == [0.25]
    assert y.unique().tolist() == [0.9375]


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler(fused):
    results = []
    for library in (optim, torch.optim):
        x = nn.Parameter(torch.ones(3))
        optimizer, scaler = library.Adam([x], lr=0.1, fused=fused), torch.amp.GradScaler("cpu")
        for factor in (1, 2, torch.inf, 3):
            optimizer.zero_grad()
            scaler.scale(factor * x.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(x)
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_training_step():
    plain, x = create_mlp(nn.Tanh()), create_leaf(8, 6)
    models = [copy.deepcopy(plain), plain]

    def train_step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optim.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    steps = torch.compile(train_step, backend="fastnn"), train_step
    for model, library, step in zip(models, (optim, torch.optim), steps, strict=True):
        optimizer = library.Adam(model.parameters(), lr=0.1)
        for _ in range(3):
            step(model, optimizer)
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("max_norm", [0, 0.5, 1e9, torch.inf])
@pytest.mark.parametrize("norm_type", [2.0, 1, torch.inf])
@pytest.mark.parametrize("special_value", [1.0, torch.inf, torch.nan])
def test_clipping_matches_pytorch(dtype, max_norm, norm_type, special_value):
    results = []
    for clip in (optim.clip_grad_norm_, nn.utils.clip_grad_norm_):
        parameters = [create_leaf(1), *create_parameters(dtype)[2:]]
        for parameter in parameters[1:]:
            parameter.grad = parameter.detach().clone()
        parameters[1].grad[0] = special_value
        results.append((clip(iter(parameters), max_norm, norm_type), [p.grad for p in parameters]))
    torch.testing.assert_close(*results, equal_nan=True)


def test_clipping_edge_cases():
    x = nn.Parameter(torch.zeros(4))
    assert optim.clip_grad_norm_(x, 1.0) == 0
    x.grad = torch.full((4,), 3.0)
    assert optim.clip_grad_norm_(x, 3.0) == 6
    torch.testing.assert_close(x.grad, torch.full((4,), 1.5))
    x.grad[0] = torch.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_([x], 1.0, error_if_nonfinite=True)
