"""PyTorch modules as sources: directly, and through both of PyTorch's ONNX exporters."""

import io
import warnings

import numpy as np
import pytest
from helpers import draw_normal
from inference_helpers import assert_relatively_close, export_to_bytes, run_onnx_runtime

import fastnn

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from torch import nn  # noqa: E402

X = draw_normal((9, 12), np.float32)


class ResidualNetwork(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.stem, self.head = nn.Linear(12, 16), nn.Linear(24, 1)
        self.block = nn.Sequential(
            norm(16), nn.Linear(16, 32), nn.GLU(), nn.Dropout(), nn.Linear(16, 16, bias=False)
        )
        self.scale = nn.Parameter(torch.rand(16))

    def forward(self, x):
        hidden = self.stem(x.view(x.size(0), -1))
        hidden = hidden + self.scale * self.block(hidden) / 2
        return self.head(torch.cat([hidden, x[:, 4:]], dim=1)).squeeze(-1)


class EmbeddingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 3), nn.Linear(18, 4)

    def forward(self, x, indices):
        return self.head(torch.cat([x, self.table(indices).flatten(1)], 1))


class AttentionNetwork(nn.Module):
    """Attention over tokens, and then an ensemble of linear layers, one per token."""

    def __init__(self):
        super().__init__()
        self.stem, self.weight = nn.Linear(12, 72), nn.Parameter(torch.randn(3, 8, 5))

    def forward(self, x):
        query, key, value = self.stem(x).view(-1, 3, 24).chunk(3, dim=-1)
        tokens = (query @ key.transpose(1, 2)).softmax(-1) @ value
        tokens = tokens + (2 + x[:, None, :8].exp()).reciprocal().expand(-1, 3, -1).contiguous()
        scores = torch.einsum("bgi,gio->bgo", tokens, self.weight)
        return scores.transpose(1, 2).flatten(1)


def create_chain():
    activations = [
        nn.ReLU(),
        nn.GELU(),
        nn.SiLU(),
        nn.Tanh(),
        nn.LeakyReLU(0.2),
        nn.ELU(),
        nn.SELU(),
    ]
    activations += [nn.Softplus(), nn.Mish(), nn.GELU("tanh"), nn.Sigmoid()]
    hidden = [
        module
        for activation in activations
        for module in (nn.Linear(12, 12), nn.BatchNorm1d(12), activation)
    ]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(12, 5), nn.LogSoftmax(1))


MODULES = {
    "chain": (create_chain, (X,)),
    "layer norm": (lambda: ResidualNetwork(nn.LayerNorm), (X,)),
    "rms norm": (lambda: ResidualNetwork(nn.RMSNorm), (X,)),
    "embedding": (EmbeddingNetwork, (X, np.arange(18).reshape(9, 2) % 7)),
}


def create_module(name):
    """Returns the module in evaluation mode, its inputs and its output."""
    torch.manual_seed(0)
    module, inputs = MODULES[name][0](), MODULES[name][1]
    tensors = list(map(torch.from_numpy, inputs))
    with torch.no_grad():
        for _ in range(30):
            module(*tensors)  # moves the running statistics
        return module.eval(), inputs, module(*tensors).numpy()


@pytest.mark.parametrize("name", MODULES)
def test_module_is_compiled_and_exported(name):
    module, inputs, expected = create_module(name)
    options = {"example_input": inputs} if name == "embedding" else {}
    assert_relatively_close(fastnn.compile_model(module, **options)(*inputs), expected, 1e-4)
    assert_relatively_close(
        run_onnx_runtime(export_to_bytes(module, **options), *inputs)["output"], expected, 1e-4
    )


def test_attention_is_exported_and_imported():
    torch.manual_seed(0)
    module = AttentionNetwork().eval()
    content, expected = export_to_bytes(module), module(torch.from_numpy(X)).detach().numpy()
    assert_relatively_close(run_onnx_runtime(content, X)["output"], expected)
    imported = fastnn.compile_model(io.BytesIO(content))
    assert_relatively_close(imported(X), expected)
    operators = {node.operator for node in imported.get_model_definition().graph.nodes}
    assert operators >= {"expand", "grouped_linear", "matmul", "permute"}


@pytest.mark.parametrize(
    ("name", "dynamo", "opset"),
    [
        *((name, False, 17) for name in ("chain", "layer norm", "embedding")),
        *((name, True, None) for name in MODULES),
        ("layer norm", False, 11),
    ],
)
def test_file_that_pytorch_writes(tmp_path, name, dynamo, opset):
    module, inputs, expected = create_module(name)
    names = [f"input{index}" for index in range(len(inputs))]
    options = {} if dynamo else {"dynamic_axes": {name: {0: "batch"} for name in names}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        examples = tuple(torch.from_numpy(array[:2]) for array in inputs)
        torch.onnx.export(
            module,
            examples,
            tmp_path / "m.onnx",
            input_names=names,
            dynamo=dynamo,
            opset_version=opset,
            verbose=False,
            **options,
        )
    model = fastnn.compile_model(tmp_path / "m.onnx")
    assert_relatively_close(model(*inputs), expected, 1e-4)
    if name == "chain":
        functions = {
            node.attributes.get("function") for node in model.get_model_definition().graph.nodes
        }
        assert functions >= {"gelu", "silu", "mish", "softplus"}


def test_calibration_data_gives_the_input_shape():
    module, x = (
        nn.Sequential(nn.Flatten(), nn.Linear(24, 30), nn.ReLU(), nn.Linear(30, 2)),
        draw_normal((50, 4, 6)),
    )
    model = fastnn.compile_model(module.eval(), precision="int8", calibration_data=x)
    assert_relatively_close(model(x), module(torch.tensor(x).float()).detach().numpy(), 0.05)


def test_unsupported_operation_is_refused_by_name():
    module = nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 1, 2))
    with pytest.raises(ValueError, match="conv1d"):
        fastnn.compile_model(module.eval())
