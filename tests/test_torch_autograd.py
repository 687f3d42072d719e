"""An accelerated model under the other features of PyTorch."""

import io

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import (
    assert_close,
    count_fastnn_nodes,
    create_leaf,
    create_mlp,
    create_model_pair,
    isolate_torch_state,  # noqa: F401
)

import fastnn.torch
from fastnn.torch import _specialization, accelerate


@pytest.mark.parametrize("modified", ["input", "weight", "gamma"])
def test_changing_a_saved_tensor_in_place_is_caught(modified):
    model = accelerate(create_mlp(nn.BatchNorm1d(9)).append(nn.ReLU()).append(nn.Dropout()))
    x = torch.randn(8, 6, dtype=torch.float64)
    y = model(x)
    with torch.no_grad():
        {"input": x, "weight": model[2].weight, "gamma": model[1].weight}[modified] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("data", [torch.ones(1, 1).double(), torch.ones(4, 9), torch.ones(9, 4)])
def test_swapping_a_weights_data_before_backward_is_caught(data):
    model = accelerate(create_mlp())
    y = model(create_leaf(8, 6))
    model[1].weight.data = data
    with pytest.raises(RuntimeError, match=r"shape|dtype"):
        y.sum().backward()


def compute_gradient_penalty(model, x):
    y = model(x)
    (slope,) = torch.autograd.grad(model(torch.cat([y, y[:, :2]], 1)).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [*model.parameters()], allow_unused=True)


def run_backward_twice(model, x):
    y = model(x).square().sum()
    y.backward(retain_graph=True)
    y.backward()
    return [parameter.grad for parameter in model.parameters()]


def run_forward_mode(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))))


def call_with_other_parameters(model, x):
    doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
    y = torch.func.functional_call(model, doubled, x)
    return y, torch.autograd.grad(y.sum(), [*model.parameters()])


def call_under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model.float()(x.float())


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def export_and_call(model, x):
    shapes = [{0: torch.export.Dim("rows")}]
    return torch.export.export(model, (x,), dynamic_shapes=shapes).module()(x[:5] + 1)


def run_with_saved_tensor_hooks(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
        return run_backward_twice(model, x)


USES = {
    "gradient penalty": compute_gradient_penalty,
    "zeros without memory": lambda model, x: torch.autograd.grad(model(x).sgn().sum(), x),
    "empty slice": lambda model, x: model(x[3:3]),
    "retain_graph": run_backward_twice,
    "batched jacobian": lambda m, x: torch.autograd.functional.jacobian(m, x, vectorize=True),
    "forward mode": run_forward_mode,
    "vmap": lambda model, x: torch.vmap(model)(x.view(2, 4, 6)),
    "func.grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "functional_call": call_with_other_parameters,
    "saved tensor hooks": run_with_saved_tensor_hooks,
    "autocast": call_under_autocast,
    "bfloat16": lambda model, x: model.bfloat16()(x.bfloat16()),
    "meta device": lambda model, x: model.to("meta")(x.to("meta")).shape,
    "sparse input": lambda model, x: model(x.detach().to_sparse()),
    "dispatch mode": count_flops,
    "trace": lambda model, x: torch.jit.trace(model, x)(x + 1),
    "script": lambda model, x: torch.jit.script(model)(x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "make_fx": lambda model, x: make_fx(model)(x)(x + 1),
    "keyword argument": lambda model, x: model(input=x),
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x),
    "export": export_and_call,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_gives_what_the_plain_model_gives(use):
    model = create_mlp(nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 9), nn.Tanh())
    x = create_leaf(8, 6)
    model(x)
    plain, fast = create_model_pair(model.eval())
    assert_close(use(fast, x), use(plain, x))


def test_double_backward_returns_the_region_to_pytorch():
    model, x = accelerate(create_mlp(nn.Tanh())), create_leaf(8, 6)
    torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert count_fastnn_nodes(model(x)) == 0
    assert count_fastnn_nodes(model(x.detach())) == 1


def test_double_backward_updates_running_statistics_once():
    results = []
    x = create_leaf(8, 6)
    for model in create_model_pair(create_mlp(nn.BatchNorm1d(9), nn.Tanh())):
        results.append((compute_gradient_penalty(model, x), model.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_with_fixed_seed(reentrant):
    model = accelerate(create_mlp(nn.ReLU(), nn.Dropout(), nn.BatchNorm1d(9), nn.Dropout()))
    x, results = create_leaf(8, 6), []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        call(x).square().sum().backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_close(*results)


def compute_large_gradient(fill):
    """Large enough for its storage to be used again."""
    weight = torch.zeros(200, 200, requires_grad=True)
    y = fastnn.torch.linear(torch.full((1, 200), float(fill)), weight)
    assert count_fastnn_nodes(y) == 1
    y.sum().backward()
    return weight.grad


# How to hold on to a gradient's memory, and how to get a tensor back.
REFERENCE_KINDS = {
    "tensor": (lambda grad: grad, lambda held: held),
    "view": (lambda grad: grad[3:], lambda held: held),
    "array": (torch.Tensor.numpy, torch.from_numpy),
    "storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
    "capsule": (torch.to_dlpack, torch.from_dlpack),
}


@pytest.mark.parametrize(("hold", "recover"), REFERENCE_KINDS.values(), ids=REFERENCE_KINDS)
def test_memory_is_used_again_only_when_free(hold, recover):
    fastnn.torch.release_memory()
    held = hold(compute_large_gradient(1))
    address = compute_large_gradient(2).data_ptr()
    assert compute_large_gradient(3).data_ptr() == address
    assert (recover(held) == 1).all()


def test_gradients_are_ordinary_tensors():
    fastnn.torch.release_memory()
    assert compute_large_gradient(1).share_memory_().is_shared()
    compute_large_gradient(1).numpy()  # this forbids resizing its storage
    grad = compute_large_gradient(2)
    assert not grad.is_shared()
    file = io.BytesIO()
    torch.save(grad, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), grad)
    assert (grad.resize_(300, 200)[:200] == 2).all()


def test_inputs_stay_resizable():
    x, weight = torch.ones(4, 3), torch.ones(2, 3)
    fastnn.torch.linear(x, weight)
    assert x.untyped_storage().resizable()
    assert weight.untyped_storage().resizable()


@pytest.mark.parametrize("uses_backward", [False, True])
@pytest.mark.parametrize("indices", [[0], [0, 1], [0, 3], [5], [2, 4, 6], [0, 1, 3, 5]])
def test_a_subset_of_the_gradients(monkeypatch, indices, uses_backward):
    monkeypatch.setattr(_specialization, "MIN_OMITTED_WORK", 1)
    shared = nn.Linear(9, 9)
    results = []
    for model in create_model_pair(create_mlp(nn.ReLU(), shared, nn.Tanh(), shared)):
        torch.manual_seed(1)
        tensors = [create_leaf(8, 6), *model.parameters()]
        loss, inputs = model(tensors[0]).square().sum(), [tensors[index] for index in indices]
        if uses_backward:
            loss.backward(inputs=inputs)
            results.append([tensor.grad for tensor in tensors])
        else:
            results.append(torch.autograd.grad(loss, inputs))
    assert count_fastnn_nodes(loss) == 1
    assert_close(*results)
