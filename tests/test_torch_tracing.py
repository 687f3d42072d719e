"""Whole modules as graphs, for inference."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch_helpers import create_mlp, isolate_torch_state  # noqa: F401

from fastnn._graph import Predictor
from fastnn.torch import accelerate
from fastnn.torch._tracing import UnsupportedOperation, trace_module


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(5, 2, padding_idx=0), create_mlp(nn.Dropout())
        self.log_scale = nn.Parameter(torch.randn(4))
        self.double()

    def forward(self, numbers, categories):
        assert isinstance(numbers, torch.Tensor)
        features = torch.cat([numbers, self.table(categories).view(len(numbers), -1)], dim=1)
        scores = self.body(features)
        scores *= self.log_scale.exp()
        return scores.clamp(max=0.1).exp(), scores.softmax(1), functional.log_softmax(scores, dim=1)


def predict(graph, arrays, *tensors):
    return Predictor(graph, arrays, np.dtype("float64")).predict(*(t.numpy() for t in tensors))


def test_a_sequence_is_traced_in_evaluation_mode():
    model = accelerate(create_mlp(nn.BatchNorm1d(9), nn.ReLU(inplace=True), nn.Dropout()))
    x = torch.randn(8, 6, dtype=torch.float64)
    model(x)
    graph, arrays = trace_module(model)
    assert all(module.training for module in model.modules())
    expected = model.eval()(x).detach()
    nn.init.zeros_(model[0].weight)  # the arrays are copies
    np.testing.assert_allclose(predict(graph, arrays, x)[0], expected, rtol=1e-10)


def test_a_hand_written_forward_with_several_inputs_and_outputs():
    model = Recommender()
    inputs = torch.randn(7, 2, dtype=torch.float64), torch.randint(5, (7, 2))
    graph, arrays = trace_module(model, [(2,), (2,)], [torch.float64, torch.int64])
    for actual, expected in zip(
        predict(graph, arrays, *inputs), model.eval()(*inputs), strict=True
    ):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-10)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumsum(1), "cumsum: no such kernel"),
        (lambda x: x / len(x), "depends on the batch size"),
        (lambda x: x if x.sum() > 0 else -x, "no such kernel"),
        (lambda x: x.view(-1), "a reshape or transposition has moved the batch axis"),
    ],
)
def test_the_error_names_the_operation(function, message):
    model = create_mlp()
    model.register_forward_hook(lambda module, inputs, output: function(output))
    with pytest.raises(UnsupportedOperation, match=message):
        trace_module(model)
