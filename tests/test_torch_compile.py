"""The `torch.compile` backend."""

import copy
import os
import tomllib
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from fresh_python import run_python
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_helpers import (
    assert_close,
    assert_models_agree,
    compile_model,
    count_fastnn_nodes,
    create_leaf,
    create_mlp,
    create_model_pair,
    isolate_torch_state,  # noqa: F401
    list_node_names,
    run_both_passes,
)

import fastnn
from fastnn.torch import _specialization, accelerate, describe


class Model(nn.Module):
    """Holds layers of width 6, and takes its `forward` as an argument."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm, self.table = nn.BatchNorm1d(6), nn.Embedding(5, 6)
        self.matrix, self.vector = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6))
        self.register_buffer("indices", torch.arange(16).view(8, 2) % 5)
        self.scale = 0.3
        self.double()

    def forward(self, x):
        return self.function(self, x)


def add_in_place(m, x):
    y = m.first(x)
    y += x
    y *= m.scale
    return m.second(y.relu_())


def apply_gate(m, x):
    value, gate = m.first(x).chunk(2, dim=-1)
    return value * functional.silu(gate)


def embed_columns(m, x):
    tokens = torch.stack([m.table(m.indices[:, 0] + 0), x], dim=1)
    return m.first(tokens).mean(1) + m.table(m.indices + 0).flatten(1)[:, 3:9]


def apply_functions_at_their_limits(m, x):
    y = x - x.detach().where(x > 0.5, 0)  # has zeros
    return y.clamp(0, 1) + 2 * functional.relu6(y) + 4 * y.abs() + functional.prelu(y, m.vector)


def compute_two_losses(m, x):
    y = m.second(m.first(x).tanh())
    return functional.cross_entropy(y, m.indices[:, 0]) + 0.5 * functional.mse_loss(y, x.detach())


def modify_input_between_layers(m, x):
    x = x.clone().sin()
    y = m.first(x * 2)
    x.mul_(3)
    return m.second(y) + x


def modify_a_view_of_a_result(m, x):
    y = m.first(x)
    y[:, :2].mul_(2)
    y[:, 4] = 1
    return m.second(y)


def disable_gradients_locally(m, x):
    y = m.first(x)
    with torch.no_grad():
        target = m.second(x).relu()
    return y * target


def share_batch_norm(m, x):
    first, second = m.norm(m.first(x)), m.norm(m.second(x))
    return second.tanh().sin() + first.tanh().sin() + m.norm.running_mean.clone()


def break_the_graph(m, x):
    y = m.first(x).relu()
    torch._dynamo.graph_break()
    return m.second(y)


# A forward function, and the expected number of fastnn nodes.
FORWARDS = {
    "residual": (lambda m, x: x + m.second(functional.gelu(m.first(m.norm(x)))), 1),
    "layer norm": (lambda m, x: functional.layer_norm(m.first(x), (6,), m.vector).sigmoid(), 1),
    "norm of two axes": (lambda m, x: functional.rms_norm(m.first(x).view(-1, 2, 3), (2, 3)), 1),
    "tied weights": (lambda m, x: m.first(m.first(x).tanh()) @ m.first.weight, 1),
    "transposed weight": (lambda m, x: x @ m.matrix.T @ m.matrix.t() - m.vector, 1),
    "scalars": (lambda m, x: (2 - m.first(x) / 3) ** 2 * m.scale + 1, 1),
    "broadcast": (lambda m, x: (x[..., None] * m.matrix + m.vector[None, None]).sum(-1), 1),
    "concatenate": (lambda m, x: torch.cat([m.first(x), x], 1).view(len(x), 2, -1).mean(1), 1),
    "column stack": (lambda m, x: torch.hstack([m.first(torch.column_stack([x]).relu_()), x]), 1),
    "vector weight": (lambda m, x: x * (m.first(x) @ m.vector)[:, None] + m.vector, 1),
    "log sigmoid": (
        lambda m, x: functional.logsigmoid(m.first(x)).clamp_min(-1).clamp_max(-0.5),
        1,
    ),
    "softmax": (lambda m, x: (m.first(x).softmax(-1) * x).sum(1, keepdim=True), 1),
    "batch mean": (lambda m, x: m.second(x - m.first(x).mean(0, keepdim=True)), 1),
    "squeezed": (lambda m, x: functional.linear(x, m.matrix[:1]).squeeze(-1), 1),
    "functions": (lambda m, x: (m.first(x).abs().sqrt() + 1).log().exp().log_softmax(1), 1),
    "powers": (lambda m, x: sum(m.first(x).exp() ** n for n in (-1, -0.5, 0.5, 3)) + 2 / x, 1),
    "variance": (
        lambda m, x: m.first(x) * (x.var(1, keepdim=True) + x.var(-1, False, True)).rsqrt(),
        1,
    ),
    "normalize": (lambda m, x: functional.normalize(m.first(x).relu() * (x[:, :1]).relu()), 1),
    "limits": (apply_functions_at_their_limits, 1),
    "in place": (add_in_place, 1),
    "gate": (apply_gate, 1),
    "embeddings": (embed_columns, 1),
    "losses": (compute_two_losses, 1),
    "unsupported between": (lambda m, x: m.second(m.first(x).cumsum(0)), 2),
    "computed weight": (lambda m, x: functional.linear(x, m.matrix.exp(), m.vector * 2), 1),
    "product of batches": (lambda m, x: m.first(x) @ m.second(x).T, 2),
    "batch as a weight": (lambda m, x: (x @ x.T).tanh() @ x, 1),
    "modified input": (modify_input_between_layers, 3),
    "modified view": (modify_a_view_of_a_result, 2),
    "no_grad": (disable_gradients_locally, 2),
    "shared batch norm": (share_batch_norm, 5),
    "graph break": (break_the_graph, 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_outputs_gradients_and_state_match(name, dynamic):
    function, node_count = FORWARDS[name]
    plain = Model(function)
    fast = compile_model(copy.deepcopy(plain), dynamic=dynamic)
    x = create_leaf(8, 6)
    actual = run_both_passes(fast, x)
    assert_close(actual, run_both_passes(plain, x))
    assert count_fastnn_nodes(actual[0]) == node_count or (dynamic and name in DYNAMIC_SPLITS)


# These have a symbolic factor or size, whose operation stays PyTorch's.
DYNAMIC_SPLITS = {"scalars", "in place"}


def test_a_supported_forward_is_one_autograd_node():
    y = compile_model(Model(add_in_place))(create_leaf(8, 6))
    assert list_node_names(y) == ["FastnnRegionBackward"]


def test_a_view_of_an_input_stays_a_view():
    x = torch.zeros(4, 6)
    view = compile_model(lambda x: x.view(4, 2, 3)[:, 0].contiguous().float()[:, :])(x[:, :])
    whole = compile_model(lambda x: functional.dropout(x.flatten(1), training=False))(x)
    whole += 1
    assert x.all()
    assert not view.any()


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_batch_sizes_reuse_the_plan(dynamic):
    plain = Model(lambda m, x: m.second(m.norm(m.first(x)).relu()).view(x.size(0), 2, -1))
    fast = compile_model(copy.deepcopy(plain), dynamic=dynamic)
    assert_models_agree(plain, fast, create_leaf(8, 6), 1)
    plan_count = _specialization._create_plan.cache_info().misses
    assert_models_agree(plain, fast, create_leaf(5, 6), 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        for row_count in (2, 6, 300):
            assert_models_agree(plain, fast, create_leaf(row_count, 6), 1)
    assert _specialization._create_plan.cache_info().misses == plan_count


def test_the_batch_size_as_a_number():
    plain = Model(lambda m, x: m.first(x)[: len(x) - 1].sum(0) / len(x))
    fast = compile_model(copy.deepcopy(plain))
    for row_count in (8, 5, 6, 2):
        x = create_leaf(row_count, 6)
        assert_close(run_both_passes(fast, x), run_both_passes(plain, x))


def test_variable_sequence_lengths():
    plain, fast = create_model_pair(create_mlp(nn.LayerNorm(9), nn.GELU()), compile_model)
    for shape in [(2, 3), (4, 5), (3, 7), (5, 2)]:
        assert_models_agree(plain, fast, create_leaf(*shape, 6), 1)


def test_an_accelerated_model_can_be_compiled():
    plain = create_mlp(nn.BatchNorm1d(9), nn.ReLU())
    fast = compile_model(accelerate(copy.deepcopy(plain)), fullgraph=True)
    assert_models_agree(plain, fast, create_leaf(8, 6), 1)


def test_hooks_and_gradient_accumulation():
    x, results = create_leaf(8, 6), []
    for convert in (lambda model: model, compile_model):
        torch.manual_seed(1)
        model, norms = create_mlp(nn.Tanh(), nn.Linear(9, 9)), []
        model[1].register_forward_hook(lambda module, inputs, output: output * 2)
        model[0].weight.register_hook(torch.neg)
        model[2].bias.register_post_accumulate_grad_hook(
            lambda parameter, norms=norms: norms.append(parameter.grad.norm())
        )
        converted = convert(model)
        for half in x.chunk(2):
            loss = converted(half).square().sum()
            loss.backward()
        results.append((norms, [parameter.grad for parameter in model.parameters()]))
    assert count_fastnn_nodes(loss) == 1
    assert_close(*results)


def test_double_backward_keeps_the_dropout_masks():
    model = compile_model(create_mlp(nn.Tanh(), nn.Dropout(), nn.BatchNorm1d(9), nn.Dropout(0.2)))
    x = create_leaf(8, 6)
    loss = model(x).square().sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    (actual,) = torch.autograd.grad(loss, x, create_graph=True)
    assert actual.requires_grad
    assert_close(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpointing(reentrant, is_inside):
    block, x = create_mlp(nn.ReLU(), nn.Dropout()), create_leaf(8, 6)
    inner = block if is_inside else compile_model(block)

    def call_with_checkpoint(x):
        return checkpoint(inner, x, use_reentrant=reentrant)

    results = []
    outer = compile_model(call_with_checkpoint) if is_inside else call_with_checkpoint
    for function in (accelerate(copy.deepcopy(block)), outer):
        torch.manual_seed(1)
        x.grad = None
        y = function(x)
        y.square().sum().backward()
        results.append((y, x.grad))
    assert reentrant or count_fastnn_nodes(y) == 1
    assert_close(*results)


def test_autocast_and_other_dtypes_stay_in_pytorch():
    plain, fast = create_model_pair(create_mlp(nn.ReLU(), dtype=torch.float32), compile_model)
    x = torch.randn(8, 6)
    with torch.autocast("cpu"):
        assert_close(fast(x), plain(x))
    assert_close(fast.bfloat16()(x.bfloat16()), plain.bfloat16()(x.bfloat16()))


def test_describe_names_each_operation_and_reason():
    def forward(m, x):
        return m.second(m.norm(m.first(x)).cumsum(0).relu()).softmax(0)

    model = Model(forward)
    compiled = compile_model(model)
    compiled(create_leaf(8, 6))
    assert describe(compiled) == describe(model)
    assert describe(compiled) == {
        **dict.fromkeys(["first", "norm", "relu", "second"], "fastnn"),
        "cumsum": "PyTorch: no such kernel",
        "softmax": "PyTorch: works along the batch axis",
    }


def test_describe_follows_a_reused_compilation():
    models = [create_mlp(nn.Softsign(), nn.Mish()) for _ in range(2)]
    first, second = (torch.compile(model, backend="fastnn") for model in models)
    assert set(describe(first).values()) == {"PyTorch: not compiled yet"}
    for compiled in (first, second):
        compiled(create_leaf(8, 6))
    assert describe(second)["0"] == describe(second)["2"] == "fastnn"
    assert describe(second)["1"].startswith("PyTorch: ")


def test_compilation_leaves_dynamos_configuration_unchanged():
    expected = torch._dynamo.config.get_config_copy()
    compile_model(Model(break_the_graph))(create_leaf(8, 6))
    assert torch._dynamo.config.get_config_copy() == expected


ENTRY_POINT_PROGRAM = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
assert "fastnn" not in sys.modules
y = torch.compile(model, backend="fastnn")(torch.ones(2, 8))
assert y.grad_fn.name().startswith("Fastnn")
"""


def test_the_entry_point_needs_no_import_and_no_compiler(tmp_path):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    metadata = tmp_path / "backend_stub-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: backend-stub\nVersion: 1\n")
    target = project["entry-points"]["torch_dynamo_backends"]["fastnn"]
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nfastnn = {target}\n")
    path = os.pathsep.join([str(tmp_path), str(Path(fastnn.__file__).parents[1])])
    result = run_python("-c", ENTRY_POINT_PROGRAM, timeout=180, PYTHONPATH=path, CXX="/nonexistent")
    assert result.returncode == 0, result.stderr


class TripleLinearMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 3 * result if func is functional.linear else result


def test_a_function_mode_applies_once():
    plain, fast = create_model_pair(create_mlp(nn.Tanh()), compile_model)
    x = create_leaf(8, 6)
    with TripleLinearMode():
        actual, expected = fast(x), plain(x)
    assert_close(actual, expected)
