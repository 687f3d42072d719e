"""Valid PyTorch programs that must give PyTorch's result through either front end."""

import contextlib
import copy
import itertools
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import (
    assert_close,
    compile_model,
    count_fastnn_nodes,
    create_leaf,
    create_mlp,
    create_model_pair,
    isolate_torch_state,  # noqa: F401
    run_both_passes,
)

import fastnn.torch
from fastnn.torch import _costs, accelerate, restore

through_both_front_ends = pytest.mark.parametrize("convert", [accelerate, compile_model])


def ignore_call(*arguments):
    return None


def hook_last_layer(model):
    return [*model.modules()][-1].register_forward_hook(ignore_call)


CONTEXTS = {
    "nothing": lambda model: contextlib.nullcontext(),
    "default device": lambda model: torch.device("cpu"),
    "function mode": lambda model: BaseTorchFunctionMode(),
    "dispatch mode": lambda model: FlopCounterMode(display=False),
    "hook": hook_last_layer,
    "hook on the root": lambda model: model.register_forward_pre_hook(ignore_call),
    "global hook": lambda model: register_module_forward_hook(ignore_call),
}
DROPOUT_MODELS = {
    "lone and small": (nn.Dropout, 20),
    "lone and large": (nn.Dropout, 200),
    "fused": (lambda: nn.Sequential(nn.Linear(50, 50), nn.ReLU(), nn.Dropout(), nn.Dropout()), 20),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("create_context", CONTEXTS.values(), ids=CONTEXTS)
@pytest.mark.parametrize("name", DROPOUT_MODELS)
def test_recomputation_draws_the_same_mask(name, create_context, phase, reentrant):
    check_recomputation(accelerate, name, create_context, phase, reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("context_name", ["default device", "function mode", "hook"])
def test_compiled_recomputation_draws_the_same_mask(context_name, reentrant):
    check_recomputation(compile_model, "fused", CONTEXTS[context_name], "forward", reentrant)


@pytest.mark.filterwarnings("ignore:.*global hooks")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    "create_context",
    [lambda: FlopCounterMode(display=False), lambda: torch.compiler.set_stance("force_eager")],
    ids=["dispatch mode", "eager stance"],
)
def test_a_checkpoint_with_one_uncompiled_pass_is_correct_or_raises(
    create_context, phase, reentrant
):
    model, x = compile_model(nn.Dropout()), torch.ones(1000, requires_grad=True)
    model(x)
    with create_context() if phase == "forward" else contextlib.nullcontext():
        y = checkpoint(model, x, use_reentrant=reentrant)
    with contextlib.suppress(CheckpointError):
        with create_context() if phase == "backward" else contextlib.nullcontext():
            y.sum().backward()
        assert torch.equal(x.grad, y)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrants", [*itertools.product([False, True], repeat=2)])
@pytest.mark.parametrize("inner_drop_prob", [0, 0.5])
def test_nested_checkpoints_repeat_their_masks(reentrants, inner_drop_prob):
    outer, inner = accelerate(nn.ModuleList([nn.Dropout(0.5), nn.Dropout(inner_drop_prob)]))
    x = torch.ones(10_000, requires_grad=True)

    def apply_both(x):
        return checkpoint(inner, outer(x), use_reentrant=reentrants[1]) * 1

    y = checkpoint(apply_both, x, use_reentrant=reentrants[0])
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_the_order_of_masks_does_not_depend_on_the_gradient_mode(monkeypatch):
    monkeypatch.setattr(_costs, "REGION_TRAINING_COST", 1000)
    model = compile_model(
        lambda x: functional.dropout(x) + 3 * functional.dropout(x).flip(0).flip(0)
    )
    x = torch.ones(100, requires_grad=True)
    y = checkpoint(model, x, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_rejected_input_keeps_the_dropout_masks():
    model = accelerate(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4)))
    x, outputs = torch.randn(50, 4), []
    x[:, 0] = torch.nan
    for _ in range(2):  # the second call goes straight to PyTorch
        torch.manual_seed(1)
        outputs.append(model(x))
    assert_close(*outputs)


def check_recomputation(convert, name, create_context, phase, reentrant):
    create_model, row_count = DROPOUT_MODELS[name]
    model, x = convert(create_model().double()), create_leaf(row_count, 50)
    torch.manual_seed(1)
    expected = run_both_passes(model, x)[:2]
    torch.manual_seed(1)
    with create_context(model) if phase == "forward" else contextlib.nullcontext():
        y = checkpoint(model, x, use_reentrant=reentrant)
    with create_context(model) if phase == "backward" else contextlib.nullcontext():
        y.backward(torch.arange(y.numel()).cos().double().reshape(y.shape))
    assert_close((y, x.grad), expected)


@through_both_front_ends
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_under_a_default_device(convert, reentrant):
    model, x = convert(nn.Dropout(0.5)), torch.ones(1000, requires_grad=True)
    torch.set_default_device("cpu")
    try:
        y = checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
    finally:
        torch.set_default_device(None)
    assert torch.equal(x.grad, y)


@through_both_front_ends
def test_an_ignored_row_has_no_gradient_from_a_non_finite_one(convert):
    scores, gradients = create_leaf(2, 3), []
    for criterion in create_model_pair(nn.CrossEntropyLoss(reduction="none"), convert):
        losses = criterion(scores, torch.tensor([0, -100]))
        gradients += torch.autograd.grad(((1 - torch.exp(-losses)) ** 0.5 * losses).sum(), scores)
    assert count_fastnn_nodes(losses) == 1
    assert_close(*gradients)
    assert not gradients[1][1].any()


def test_an_ignored_row_has_no_gradient_from_an_infinite_factor():
    scores = create_leaf(2, 3)
    (fastnn.torch.cross_entropy(scores, torch.tensor([0, -100])) * torch.inf).backward()
    assert scores.grad[0].isinf().all()
    assert not scores.grad[1].any()


class DiscardGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return None


@through_both_front_ends
def test_an_undefined_gradient_stays_undefined(convert):
    model = convert(create_mlp(nn.ReLU()))
    y = model(create_leaf(8, 6))
    assert count_fastnn_nodes(y) == 1
    DiscardGradient.apply(y).sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = create_mlp(nn.Tanh()), create_mlp(nn.ReLU())

    def forward(self, x):
        return self.actor(x), self.critic(x)


@through_both_front_ends
def test_independent_outputs_have_independent_backward_passes(convert):
    x, results = torch.randn(8, 6, dtype=torch.float64), []
    for model in create_model_pair(TwoHeads(), convert):
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        for output in model(x):
            optimizer.zero_grad()
            output.square().sum().backward()
            optimizer.step()
        results.append([*model.parameters()])
    assert_close(*results)


def test_exact_type_tests_hold():
    def zero_linear_weights(module):
        if type(module) == nn.Linear:  # noqa: E721
            nn.init.zeros_(module.weight)

    model = accelerate(create_mlp(nn.BatchNorm1d(9), nn.Dropout())).apply(zero_linear_weights)
    assert not model[0].weight.any()
    expected = [nn.Sequential, nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Linear]
    assert [*map(type, model.modules())] == expected


@through_both_front_ends
def test_checkpointing_retains_no_tensor_of_a_loss(convert):
    criterion, labels = convert(nn.CrossEntropyLoss()), torch.arange(256)
    x, weight, references = torch.randn(256, 4), torch.randn(4, 400, requires_grad=True), []

    def compute_loss(x):
        scores = x @ weight
        references.append(weakref.ref(scores.untyped_storage()))
        return criterion(scores, labels)

    criterion(x @ weight, labels)  # compiles
    fastnn.torch.release_memory()
    with torch.profiler.profile(profile_memory=True) as profile:
        losses = [checkpoint(compute_loss, x, use_reentrant=False) for _ in range(8)]
        fastnn.torch.release_memory()
    assert sum(event.self_cpu_memory_usage for event in profile.events()) < 256 * 400 * 4
    assert not any(reference() for reference in references)
    expected = torch.autograd.grad(8 * functional.cross_entropy(x @ weight, labels), weight)
    torch.testing.assert_close(torch.autograd.grad(sum(losses), weight), expected)


@through_both_front_ends
def test_backward_frees_the_inputs_while_the_output_lives(convert):
    criterion, leaf = convert(nn.CrossEntropyLoss()), create_leaf(8, 5)
    criterion(leaf * 2, torch.arange(8) % 5)  # compiles
    scores = leaf * 2
    reference = weakref.ref(scores.untyped_storage())
    loss = criterion(scores, torch.arange(8) % 5)
    del scores
    loss.backward()
    assert count_fastnn_nodes(loss) == 1
    assert reference() is None


@through_both_front_ends
def test_an_inference_tensor_that_backward_does_not_read(convert):
    with torch.inference_mode():
        features = torch.ones(8, 6)
    model = convert(nn.Sequential(nn.Dropout(), nn.Linear(6, 2)))
    y = model(features)
    y.sum().backward()
    assert count_fastnn_nodes(y) == 1
    assert set(next(model.parameters()).grad.flatten().tolist()) <= set(range(0, 17, 2))


@through_both_front_ends
@pytest.mark.parametrize(
    "create_model",
    [nn.Dropout, lambda: nn.BatchNorm1d(3), lambda: nn.Sequential(nn.GELU(), nn.Dropout())],
)
def test_outputs_have_pytorchs_strides(convert, create_model):
    x = torch.randn(64, 50, 3, requires_grad=True).transpose(1, 2)
    plain, fast = create_model_pair(create_model(), convert)
    assert fast(x).stride() == plain(x).stride()


def test_restore_reaches_a_parametrized_layer():
    model = accelerate(create_mlp())
    parametrizations.spectral_norm(model[0])
    duplicate = copy.deepcopy(model)
    assert count_fastnn_nodes(duplicate(create_leaf(2, 6))) == 1
    parametrize.remove_parametrizations(restore(model)[0], "weight")
    assert type(model[0]) is nn.Linear
    assert count_fastnn_nodes(model(create_leaf(2, 6))) == 0


@through_both_front_ends
def test_the_output_may_change_in_place(convert):
    model = convert(nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Dropout()).double())
    x, gradients = create_leaf(8, 6), []
    for add in (torch.Tensor.add, torch.Tensor.add_):
        torch.manual_seed(1)
        y = add(model(x), x)
        gradients.append(torch.autograd.grad(y.square().sum(), [x, *model.parameters()]))
    assert count_fastnn_nodes(y) == 1
    assert_close(*gradients)


def freeze_first_weight(model):
    model[0].weight.requires_grad_(False)
    return model


# A model, whether its input requires a gradient, and the index of the modified parameter or None.
UNREAD_TENSORS = {
    "bias": (lambda: create_mlp(nn.ReLU()), True, 1),
    "first weight": (lambda: create_mlp(nn.ReLU()), False, 0),
    "input of an activation": (lambda: nn.Sequential(nn.Tanh(), create_mlp()), True, None),
    "input of a frozen weight": (lambda: freeze_first_weight(create_mlp()), True, None),
}


@through_both_front_ends
@pytest.mark.parametrize("name", UNREAD_TENSORS)
def test_a_tensor_that_backward_does_not_read_may_change_in_place(convert, name):
    create_model, requires_grad, index = UNREAD_TENSORS[name]
    leaf, results = create_leaf(8, 6).requires_grad_(requires_grad), []
    for model in create_model_pair(create_model(), convert):
        x, parameters = leaf.clone(), [*model.parameters()]
        y = model(x)
        with torch.no_grad():
            (x if index is None else parameters[index]).add_(1)
        sources = [tensor for tensor in (leaf, *parameters) if tensor.requires_grad]
        results.append(torch.autograd.grad(y.square().sum(), sources))
    assert count_fastnn_nodes(y) == 1
    assert_close(*results)


@through_both_front_ends
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_batch_norm_propagates_non_finite_values(convert, value):
    x = torch.randn(8, 6, dtype=torch.float64)
    plain, fast = create_model_pair(
        nn.Sequential(nn.BatchNorm1d(6), nn.BatchNorm1d(6)).double(), convert
    )
    x[1, 2] = value
    for training in (True, False):
        actual, expected = (run_both_passes(m.train(training), x) for m in (fast, plain))
        assert_close(actual, expected)


@through_both_front_ends
def test_an_invalid_index_raises_pytorchs_error(convert):
    model = convert(nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 2)))
    assert count_fastnn_nodes(model(torch.tensor([0, 4]))) == 1
    for index in (5, -1):
        with pytest.raises(IndexError, match="index out of range in self"):
            model(torch.tensor([0, index]))


NONSMOOTH_FUNCTIONS = {
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "elu": lambda x: functional.elu(x, 0.5),
    "selu": functional.selu,
    "l1": lambda x: functional.l1_loss(x, torch.zeros_like(x)),
    "huber": lambda x: functional.huber_loss(x, torch.ones_like(x)),
    "hinge": lambda x: functional.multi_margin_loss(x, torch.tensor([0, 2, 1])),
}


@pytest.mark.parametrize("function", NONSMOOTH_FUNCTIONS.values(), ids=NONSMOOTH_FUNCTIONS)
def test_subgradients_are_pytorchs(function):
    x = torch.tensor([[0.0, -1, 1], [-0.0, 2, 1], [0, 0, 0]], dtype=torch.float64).requires_grad_()
    actual, expected = compile_model(lambda x: function(x))(x), function(x)
    assert count_fastnn_nodes(actual) == 1
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (actual, expected)))
