import copy
import gc
import io
import pickle
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune
from torch_helpers import (
    assert_close,
    assert_models_agree,
    count_fastnn_nodes,
    create_leaf,
    create_mlp,
    create_model_pair,
    isolate_torch_state,  # noqa: F401
    list_node_names,
    run_both_passes,
)

import fastnn.torch
from fastnn.torch import accelerate, describe, restore


def create_shared_layers():
    linear, norm = nn.Linear(9, 9), nn.BatchNorm1d(9)
    return [linear, norm, nn.ReLU(), linear, norm]


# The modules between two linear layers, and the expected number of fastnn nodes.
MIDDLE_LAYERS = {
    "nothing": (list, 1),
    "relu": (lambda: [nn.ReLU()], 1),
    "relu in place": (lambda: [nn.ReLU(inplace=True)], 1),
    "tanh": (lambda: [nn.Tanh(), nn.Linear(9, 9, bias=False), nn.Sigmoid()], 1),
    "two activations": (lambda: [nn.Tanh(), nn.ReLU(inplace=False)], 1),
    "gelu": (lambda: [nn.GELU(), nn.Linear(9, 9), nn.GELU("tanh")], 1),
    "silu and mish": (lambda: [nn.SiLU(inplace=True), nn.Mish(), nn.Identity()], 1),
    "parametric activations": (lambda: [nn.LeakyReLU(0.3), nn.ELU(0.7), nn.SELU()], 1),
    "clipping": (lambda: [nn.Hardtanh(-0.3, 0.5), nn.ReLU6(inplace=True)], 1),
    "prelu": (lambda: [nn.PReLU(), nn.PReLU(9, init=0.6)], 1),
    "softmax": (lambda: [nn.Softmax(-1), nn.LogSoftmax(1)], 1),
    "softmax over the batch": (lambda: [nn.Softmax(0)], 2),
    "softplus": (lambda: [nn.Softplus(), nn.Softplus(beta=2)], 1),
    "glu": (lambda: [nn.Linear(9, 18), nn.GLU(), nn.Flatten()], 1),
    "layer norm": (lambda: [nn.LayerNorm(9), nn.GELU(), nn.LayerNorm(9, bias=False)], 1),
    "rms norm": (lambda: [nn.RMSNorm(9), nn.LayerNorm(9, elementwise_affine=False)], 1),
    "norm": (lambda: [nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(0)], 1),
    "norm and tanh": (lambda: [nn.BatchNorm1d(9), nn.Tanh()], 1),
    "norm after relu": (lambda: [nn.ReLU(), nn.BatchNorm1d(9, eps=0.1, momentum=0.4)], 1),
    "not affine": (lambda: [nn.BatchNorm1d(9, affine=False)], 1),
    "no statistics": (lambda: [nn.BatchNorm1d(9, track_running_stats=False)], 1),
    "nested": (lambda: [nn.Sequential(nn.Sequential(nn.BatchNorm1d(9)), nn.ReLU())], 1),
    "shared": (create_shared_layers, 1),
    "interrupted": (lambda: [nn.ReLU(), nn.Softsign(), nn.BatchNorm1d(9)], 2),
    "changed in place": (lambda: [nn.BatchNorm1d(9), nn.CELU(inplace=True), nn.BatchNorm1d(9)], 2),
}


@pytest.mark.parametrize(("middle", "nodes"), MIDDLE_LAYERS.values(), ids=MIDDLE_LAYERS)
def test_outputs_gradients_and_state_match(middle, nodes):
    plain, fast = create_model_pair(create_mlp(*middle()))
    for training in (True, True, False):
        assert_models_agree(plain.train(training), fast.train(training), create_leaf(8, 6), nodes)
    x = create_leaf(8, 6)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(fast.train()(x), plain.train()(x))
    assert_close(fast.state_dict(), plain.state_dict())


@pytest.mark.parametrize("shape", [(6,), (2, 3, 6), (2, 1, 3, 6), (0, 6), (2, 0, 6)])
def test_leading_axes(shape):
    assert_models_agree(
        *create_model_pair(create_mlp(nn.ReLU())), create_leaf(*shape), int(0 not in shape)
    )


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_batch_norm_over_channels_between_linear_layers(rows):
    assert_models_agree(
        *create_model_pair(create_mlp(nn.BatchNorm1d(5), nn.ReLU())),
        create_leaf(rows, 5, 6),
        int(rows > 0),
    )


def test_layers_outside_a_sequence():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(5, 6), nn.BatchNorm1d(9)
            self.first, self.second = nn.Linear(6, 9), nn.Linear(9, 2)

        def forward(self, x):
            x = x + self.table(torch.arange(len(x)) % 5)
            return self.second(self.norm(self.first(x)).relu_())

    assert_models_agree(*create_model_pair(Model().double()), create_leaf(8, 6), 4)


def test_small_layers_stay_in_pytorch(monkeypatch):
    monkeypatch.undo()  # restores the cost of a region
    model = accelerate(nn.Sequential(nn.ReLU(), nn.Flatten()))
    assert count_fastnn_nodes(model(create_leaf(2, 3))) == 0
    for layer in (nn.Dropout(), nn.Linear(100, 100).double()):
        outputs = [accelerate(layer)(create_leaf(n, 100)) for n in (1, 5000, 1)]
        assert [*map(count_fastnn_nodes, outputs)] == [0, 1, 0]


def test_cumulative_average_of_batch_statistics():
    plain, fast = create_model_pair(create_mlp(nn.BatchNorm1d(9, momentum=None)))
    for _ in range(3):
        assert_models_agree(plain, fast, create_leaf(8, 6), 2)


def test_one_plan_serves_all_batch_sizes_and_sequence_lengths():
    plain, fast = create_model_pair(create_mlp(nn.LayerNorm(9), nn.ReLU()))
    for length in range(1, 50):
        assert_models_agree(plain, fast, create_leaf(1 + length % 3, length, 6), 1)
    assert fast._fastnn_accelerator.region._miss_count == 1


def test_a_scheduled_option_stops_causing_lowerings():
    model, x = accelerate(create_mlp(nn.Dropout())), create_leaf(8, 6)
    node_counts = []
    for step in range(100):
        model[1].p = 0.1 + step / 200
        node_counts.append(count_fastnn_nodes(model(x)))
    assert node_counts[0] == 1
    assert sum(node_counts) < 40


LOSS_MODULES = {
    "mse": nn.MSELoss(),
    "l1, sum": nn.L1Loss(reduction="sum"),
    "huber": nn.HuberLoss(delta=0.4),
    "smooth l1": nn.SmoothL1Loss(beta=0.6),
    "binary": nn.BCEWithLogitsLoss(),
}


@pytest.mark.parametrize("shape", [(7,), (7, 1), (7, 3), (2, 3, 4)])
@pytest.mark.parametrize("loss", LOSS_MODULES.values(), ids=LOSS_MODULES)
def test_pointwise_losses(loss, shape):
    x, target = create_leaf(*shape), torch.rand(shape, dtype=torch.float64)
    expected, actual = (criterion(x, target) for criterion in create_model_pair(loss))
    assert count_fastnn_nodes(actual) == 1
    assert_close(*((value, torch.autograd.grad(3 * value, x)) for value in (actual, expected)))


def test_directly_constructed_modules_are_accelerated():
    layers = fastnn.torch.Linear(6, 9), fastnn.torch.BatchNorm1d(9), fastnn.torch.Dropout()
    scores = fastnn.torch.Sequential(*layers, nn.ReLU())(torch.randn(8, 6))
    for loss in (fastnn.torch.CrossEntropyLoss(), fastnn.torch.MultiMarginLoss()):
        assert list_node_names(loss(scores, torch.arange(8))) == ["FastnnRegionBackward"] * 2


def test_shallow_copies_and_replicas_do_not_call_the_original():
    layer, x = accelerate(nn.Linear(2, 2, bias=False)), torch.ones(1, 2)
    clone = object.__new__(nn.Linear)
    clone.__dict__ = layer.__dict__.copy()
    for duplicate in (clone, copy.copy(layer), layer._replicate_for_data_parallel()):
        duplicate._parameters = {"weight": torch.zeros(2, 2), "bias": None}
        assert not duplicate(x).any()


def test_a_model_is_freed_without_the_cycle_collector():
    model = accelerate(create_mlp(nn.ReLU()))
    model(create_leaf(2, 6))
    reference = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("frozen", range(1, 64, 3))
def test_frozen_parameters(frozen):
    results = []
    x = torch.randn(8, 6, dtype=torch.float64)
    for model in create_model_pair(create_mlp(nn.BatchNorm1d(9), nn.ReLU())):
        for bit, parameter in enumerate(model.parameters()):
            parameter.requires_grad_(not frozen >> bit & 1)
        model(x).square().sum().backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_close(*results)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Linear(9, 9), nn.ReLU(), nn.Dropout(0.3), nn.Dropout(0.2, inplace=True)],
        lambda: [nn.BatchNorm1d(9), nn.Dropout(0.3), nn.ReLU(), nn.Dropout(0.2)],
        lambda: [nn.Tanh(), nn.Dropout(0.3), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(0.5)],
    ],
)
def test_fusing_leaves_the_masks_as_they_are(layers):
    fast = accelerate(nn.Sequential(nn.Dropout(0.1), *create_mlp(*layers())).double())
    x = create_leaf(8, 6)

    def layer_by_layer(x):
        for layer in fast:
            is_dropout = isinstance(layer, nn.Dropout)
            x = fastnn.torch.dropout(x, layer.p) if is_dropout else layer(x)
        return x

    results = []
    for model in (fast, layer_by_layer):
        torch.manual_seed(3)
        y = model(x)
        results.append((y, torch.autograd.grad(y.square().sum(), [x, *fast.parameters()])))
    assert_close(*results)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_layers_large_and_sparse_enough_to_skip_zeros(isa, norm):
    layers = [nn.Dropout(0.1)]
    for _ in range(3):
        layers += [nn.Linear(200, 200), norm(200), nn.ReLU(), nn.Dropout(0.8)]
    layers = [layer for layer in layers if type(layer) is not nn.Identity]
    model = accelerate(nn.Sequential(*layers, nn.Linear(200, 10)).double())
    total = model(torch.randn(130, 200, dtype=torch.float64)).square().mean()
    parameters = [*model.parameters()]
    by_kernels = torch.autograd.grad(total, parameters, retain_graph=True)
    by_formulas = torch.autograd.grad(total, parameters, create_graph=True)
    assert_close(by_kernels, by_formulas)


def test_leading_dropout_in_place_changes_its_input():
    x = torch.ones(20, 6)
    accelerate(nn.Sequential(nn.Dropout(inplace=True), nn.Linear(6, 2)))(x)
    assert x.unique().tolist() == [0, 2]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, nn.MultiMarginLoss])
def test_a_hundred_steps_track_pytorch(dtype, tolerance, loss):
    x = torch.randn(10, 32, 6, dtype=dtype)
    labels = x[..., :4].argmax(-1)
    histories = []
    models = create_model_pair(
        create_mlp(nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU(), dtype=dtype)
    )
    for model, criterion in zip(models, create_model_pair(loss()), strict=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        losses = []
        for step in range(100):
            optimizer.zero_grad()
            value = criterion(model(x[step % 10]), labels[step % 10])
            value.backward()
            optimizer.step()
            losses.append(value.item())
        histories.append((losses, model.state_dict()))
    assert count_fastnn_nodes(value) == 2
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(*histories, rtol=tolerance, atol=tolerance)


def test_accelerate_keeps_objects_and_keys_and_can_be_undone():
    model = create_mlp(nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout())
    objects, keys, text = [*model.parameters(), *model.buffers()], [*model.state_dict()], str(model)
    assert accelerate(accelerate(model)) is model
    assert list(map(id, objects)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert [*model.state_dict()] == keys
    assert str(model) == text
    assert count_fastnn_nodes(model(create_leaf(8, 6))) == 1
    assert count_fastnn_nodes(restore(model)(create_leaf(8, 6))) == 0
    assert b"fastnn" not in pickle.dumps(model)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        accelerate(functional.relu)


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), save_and_load]
)
def test_copies_stay_accelerated_and_apart(clone):
    plain, fast = create_model_pair(create_mlp(nn.BatchNorm1d(9), nn.ReLU()))
    assert_models_agree(plain, fast, create_leaf(8, 6), 1)
    second = clone(fast)
    nn.init.zeros_(fast[0].weight)
    assert_models_agree(plain, second, create_leaf(8, 6), 1)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_describe_gives_the_reasons():
    model = nn.Sequential(
        *(nn.Linear(2, 2), nn.ReLU(), Doubled(2, 2), nn.ReLU(), nn.Softsign()),
        *(nn.Linear(2, 2), nn.Linear(2, 2).half()),
    )
    model[5].register_forward_hook(lambda *_: None)
    assert describe(model)["0"] == "PyTorch: not accelerated"
    assert describe(accelerate(model)) == {
        "": "fastnn",
        "0": "fastnn",
        "1": "fastnn",
        "2": "PyTorch: subclass",
        "3": "PyTorch: no layer to fuse with",
        "4": "PyTorch: no such kernel",
        "5": "PyTorch: hooked",
        "6": "PyTorch: Parameter of torch.float16 on cpu",
    }


def double_first(module, values, *_):
    return (2 * values[0],)


# Each is made to Sequential(Linear, BatchNorm1d, Sequential(ReLU), Linear).
CHANGES = {
    "forward hook": lambda m: m[0].register_forward_hook(lambda module, x, y: y + 1),
    "hook on a relu": lambda m: m[2][0].register_forward_pre_hook(double_first),
    "hook on a sequence": lambda m: m[2].register_forward_pre_hook(double_first),
    "backward hook": lambda m: m[1].register_full_backward_hook(double_first),
    "backward pre-hook": lambda m: m[3].register_full_backward_pre_hook(double_first),
    "patched forward": lambda m: setattr(m[2][0], "forward", torch.sin),
    "restored": lambda m: restore(m[1]),
    "replaced": lambda m: m.__setitem__(0, Doubled(6, 9).double()),
    "appended": lambda m: m.append(nn.Tanh()),
    "new weight": lambda m: setattr(m[3], "weight", nn.Parameter(create_leaf(9, 4).t())),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "frozen statistics": lambda m: m[1].eval(),
    "tracking stopped": lambda m: setattr(m[1], "track_running_stats", False),
    "pruned": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "parametrized": lambda m: parametrizations.weight_norm(m[0]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_later_changes_take_effect(change):
    x, results = create_leaf(8, 6), []
    for model in create_model_pair(create_mlp(nn.BatchNorm1d(9), nn.Sequential(nn.ReLU()))):
        model(x)
        torch.manual_seed(1)
        change(model)
        results.append(run_both_passes(model, x))
    assert_close(*results)


def test_global_hooks_see_every_layer():
    plain, fast = create_model_pair(create_mlp(nn.ReLU()))
    with register_module_forward_hook(lambda module, x, y: y + 1):
        assert_models_agree(plain, fast, create_leaf(8, 6), 0)
