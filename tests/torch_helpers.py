"""Helpers for the tests of fastnn.torch. Import this only after `importorskip("torch")`."""

import copy

import pytest
import torch
from torch import nn

import fastnn.torch
from fastnn.torch import _costs, _functions


@pytest.fixture(autouse=True)
def isolate_torch_state(monkeypatch):
    """Seeds PyTorch, and lets regions of any size run on fastnn.

    It uses one thread, as PyTorch's spinning threads slow small operations on a busy machine.
    """
    monkeypatch.setattr(_costs, "REGION_FORWARD_COST", 0)
    monkeypatch.setattr(_costs, "REGION_TRAINING_COST", 0)
    _functions._get_region.cache_clear()
    thread_count = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
    fastnn.set_num_threads(None)


def list_node_names(*tensors):
    """The autograd nodes that lead to the tensors, without the leaves'."""
    visited, pending = [], [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.append(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return [node.name() for node in visited if "AccumulateGrad" not in node.name()]


def count_fastnn_nodes(*tensors):
    return sum(name.startswith("Fastnn") for name in list_node_names(*tensors))


def create_leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def create_mlp(*middle_layers, dtype=torch.float64):
    return nn.Sequential(nn.Linear(6, 9), *middle_layers, nn.Linear(9, 4)).to(dtype)


def compile_model(model, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="fastnn", **options)


def create_model_pair(model, convert=fastnn.torch.accelerate):
    """The model, and a converted copy."""
    return model, convert(copy.deepcopy(model))


def run_both_passes(model, x):
    """Returns the output, all gradients and the state."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x)
    y.backward(torch.arange(y.numel()).cos().to(y.dtype).reshape(y.shape))
    gradients = [parameter.grad for parameter in model.parameters()]
    return y, x.grad, gradients, [*model.state_dict().values()]


def assert_close(actual, expected):
    """For float64, where any difference but rounding exceeds the tolerance."""
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-11, equal_nan=True)


def assert_models_agree(plain, fast, x, expected_node_count):
    actual = run_both_passes(fast, x)
    assert count_fastnn_nodes(actual[0]) == expected_node_count
    assert_close(actual, run_both_passes(plain, x))
