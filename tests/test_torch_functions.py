from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch_helpers import (
    assert_close,
    count_fastnn_nodes,
    create_leaf,
    isolate_torch_state,  # noqa: F401
)

import fastnn.torch


def with_fixed_seed(function):
    def call(*arguments):
        torch.manual_seed(1)
        return function(*arguments)

    return call


def bind_batch_norm(function, training, **options):
    def call(x, weight, bias):
        running = torch.linspace(0.5, 2, 2 * x.shape[1], dtype=x.dtype).reshape(2, -1)
        return function(x, *running, weight, bias, training, **options)

    return call


def bind_labels(function, **options):
    return lambda scores: function(scores, torch.tensor([2, 0, 1, 2]), **options)


GRADIENT_CASES = {
    "linear": (fastnn.torch.linear, [(4, 3), (5, 3), (5,)]),
    "linear, leading axes": (fastnn.torch.linear, [(2, 2, 3), (5, 3)]),
    "linear, a vector": (fastnn.torch.linear, [(3,), (5, 3), (5,)]),
    "linear_relu_dropout": (
        partial(fastnn.torch.linear_relu_dropout, p=0.3),
        [(4, 3), (5, 3), (5,)],
    ),
    "dropout": (partial(fastnn.torch.dropout, p=0.3), [(4, 3)]),
    "batch_norm": (bind_batch_norm(fastnn.torch.batch_norm, True), [(4, 3), (3,), (3,)]),
    "batch_norm, eval": (bind_batch_norm(fastnn.torch.batch_norm, False), [(4, 3), (3,), (3,)]),
    "batch_norm, fused": (
        bind_batch_norm(fastnn.torch.batch_norm_relu_dropout, True, p=0.3),
        [(3, 2, 3), (2,), (2,)],
    ),
    "cross_entropy": (bind_labels(fastnn.torch.cross_entropy, label_smoothing=0.1), [(4, 3)]),
    "cross_entropy, per row": (bind_labels(fastnn.torch.cross_entropy, reduction="none"), [(4, 3)]),
    "multi_margin_loss": (bind_labels(fastnn.torch.multi_margin_loss, p=2), [(4, 3)]),
}


@pytest.mark.parametrize("name", GRADIENT_CASES)
def test_first_and_second_derivatives(name):
    function, shapes = GRADIENT_CASES[name]
    function, inputs = with_fixed_seed(function), [create_leaf(*shape) for shape in shapes]
    assert count_fastnn_nodes(function(*inputs)) == 1
    assert gradcheck(function, inputs, check_batched_grad=True)
    if name == "multi_margin_loss":  # as in PyTorch
        with pytest.raises(RuntimeError, match="not implemented"):
            gradgradcheck(function, inputs)
    else:
        assert gradgradcheck(function, inputs)
    # gradgradcheck never compares the differentiable gradient with the usual one.
    y = function(*inputs)
    gradients = partial(torch.autograd.grad, y, inputs, torch.randn_like(y), retain_graph=True)
    assert_close(gradients(), gradients(create_graph=True))


def compute_with_gradients(function, inputs):
    y = function(*inputs)
    return y, torch.autograd.grad(y, inputs, torch.arange(2, y.numel() + 2).cos().view_as(y).to(y))


def assert_agree(function, peer, *inputs, expected_node_count=1):
    result = compute_with_gradients(function, inputs)
    assert count_fastnn_nodes(result[0]) == expected_node_count
    assert_close(result, compute_with_gradients(peer, inputs))


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 1, 5), (7, 5, 1), (33, 70, 19), (130, 257, 300)])
def test_linear_in_float32(isa, shape):
    rows, n_in, n_out = shape
    inputs = [
        create_leaf(*size, dtype=torch.float32) for size in [(rows, n_in), (n_out, n_in), (n_out,)]
    ]
    exact = [tensor.double() for tensor in inputs]
    torch.testing.assert_close(
        compute_with_gradients(fastnn.torch.linear, inputs),
        compute_with_gradients(functional.linear, exact),
        rtol=1e-5,
        atol=5e-5,
        check_dtype=False,
    )


def create_unaligned_copy(x):
    memory = torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1)
    return memory.view(x.shape).copy_(x)


LAYOUTS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "negated view": lambda x: x._neg_view(),
    "unaligned": create_unaligned_copy,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_of_inputs_and_gradients(layout):
    inputs = [layout(torch.randn(shape, dtype=torch.float64)) for shape in [(7, 5), (4, 5), (4,)]]
    dy = layout(torch.randn(7, 4, dtype=torch.float64))

    def results(x, weight, bias, dy):
        leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
        y = fastnn.torch.linear_relu_dropout(*leaves, p=0)
        return y, torch.autograd.grad(y, leaves, dy)

    clean = [torch.tensor(tensor.tolist(), dtype=torch.float64) for tensor in (*inputs, dy)]
    assert_close(results(*inputs, dy), results(*clean))


def test_relu_passes_nan_on():
    def peer(x, weight):
        return functional.linear(x, weight).relu()

    x = torch.tensor([[torch.nan], [-1], [1]], dtype=torch.float64, requires_grad=True)
    assert_agree(partial(fastnn.torch.linear_relu_dropout, p=0), peer, x, create_leaf(2, 1))


def test_dropout_follows_the_seed_and_the_rate():
    x = torch.ones(400, 500)
    first = with_fixed_seed(fastnn.torch.dropout)(x, 0.2)
    assert not torch.equal(fastnn.torch.dropout(x, 0.2), first)
    assert torch.equal(with_fixed_seed(fastnn.torch.dropout)(x, 0.2), first)
    assert first.unique().tolist() == [0, 1.25]
    assert (first == 0).float().mean() == pytest.approx(0.2, abs=0.004)
    assert fastnn.torch.dropout(x, 0.2, training=False) is x
    assert fastnn.torch.dropout(x, 0.2, inplace=True) is x
    assert not fastnn.torch.dropout(x, 1).any()
    images = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert fastnn.torch.dropout(images).stride() == images.stride()


def test_fused_layers_equal_their_parts():
    x, weight, gamma, beta = create_leaf(8, 5), create_leaf(6, 5), create_leaf(5), create_leaf(5)
    assert_close(
        with_fixed_seed(fastnn.torch.linear_relu_dropout)(x, weight, None, 0.4),
        with_fixed_seed(fastnn.torch.dropout)(functional.linear(x, weight).relu(), 0.4),
    )
    assert_close(
        with_fixed_seed(bind_batch_norm(fastnn.torch.batch_norm_relu_dropout, True, p=0.4))(
            x, gamma, beta
        ),
        with_fixed_seed(fastnn.torch.dropout)(
            bind_batch_norm(functional.batch_norm, True)(x, gamma, beta).relu(), 0.4
        ),
    )


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("shape", [(6, 3), (1, 3, 4), (2, 3, 4, 5)])
def test_batch_norm_updates_running_statistics(shape, step):
    x = create_leaf(*shape)
    running, expected = torch.ones(2, 2, 3 * step, dtype=torch.float64)[..., ::step]
    assert_agree(
        lambda x: fastnn.torch.batch_norm(x, *running, training=True, momentum=0.3),
        lambda x: functional.batch_norm(x, *expected, training=True, momentum=0.3),
        x,
        expected_node_count=int(step == 1),
    )
    assert_close(running, expected)


def test_batch_norm_is_exact_far_from_zero():
    y = fastnn.torch.batch_norm(
        torch.tensor([[1e7], [1e7 + 1], [1e7 + 2]]), None, None, training=True
    )
    assert y.flatten().tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classes", [5, 300])
def test_losses_follow_pytorchs_conventions(reduction, weighted, classes):
    scores, labels = create_leaf(9, classes), torch.tensor([0, 1, 2, 3, 4, 4, 2, 2, 1])
    weight = torch.rand(classes, dtype=torch.float64) if weighted else None
    soft = torch.rand(9, classes, dtype=torch.float64).softmax(1)
    for name, options in [
        ("cross_entropy", {"target": labels}),
        ("cross_entropy", {"target": labels, "ignore_index": 2, "label_smoothing": 0.2}),
        ("cross_entropy", {"target": soft}),
        ("cross_entropy", {"target": soft * 1.005, "label_smoothing": 0.2}),
        ("multi_margin_loss", {"target": labels}),
        ("multi_margin_loss", {"target": labels, "p": 2, "margin": 0.5}),
    ]:
        function, peer = (
            partial(getattr(library, name), weight=weight, reduction=reduction, **options)
            for library in (fastnn.torch, functional)
        )
        assert_agree(function, peer, scores)
        with torch.no_grad():
            assert_close(function(scores), peer(scores))


def test_losses_leave_the_rest_to_pytorch():
    scores, labels = create_leaf(4, 3), torch.tensor([0, 1, 2, 0])
    agree = partial(assert_agree, expected_node_count=0)
    agree(fastnn.torch.cross_entropy, functional.cross_entropy, scores, create_leaf(4, 3))
    for x, options in [
        (scores, {"target": torch.rand(4, 3, dtype=torch.float64) * 5}),
        (scores, {"target": labels, "weight": -torch.ones(3, dtype=torch.float64)}),
        (create_leaf(2, 3, 2), {"target": labels.view(2, 2)}),
        (create_leaf(3), {"target": labels[1]}),
        (create_leaf(0, 3), {"target": labels[:0]}),
    ]:
        agree(
            partial(fastnn.torch.cross_entropy, **options),
            partial(functional.cross_entropy, **options),
            x,
        )


def test_every_row_ignored_gives_zero():
    scores = create_leaf(2, 3)
    value = fastnn.torch.cross_entropy(scores, torch.tensor([-100, -100]))
    value.backward()
    assert value == 0
    assert not scores.grad.any()


def test_a_loss_can_go_backward_twice_only_if_retained():
    scores, labels = create_leaf(4, 3), torch.tensor([0, 1, 2, 0])
    (once,) = torch.autograd.grad(functional.cross_entropy(scores, labels), scores)
    value = fastnn.torch.cross_entropy(scores, labels)
    (value / 4).backward(retain_graph=True)
    value.backward()
    assert_close(scores.grad, 1.25 * once)
    with pytest.raises(RuntimeError, match="second time"):
        value.backward()


BAD_CALLS = {
    "inner sizes": lambda f, x: f.linear(x, torch.ones(2, 5)),
    "bias size": lambda f, x: f.linear(x, torch.ones(2, 3), torch.ones(5)),
    "mixed dtypes": lambda f, x: f.linear(x, torch.ones(2, 3).double()),
    "not a tensor": lambda f, x: f.linear(x.numpy(), x),
    "rate": lambda f, x: f.dropout(x, 1.5),
    "one row": lambda f, x: f.batch_norm(x[:1], None, None, training=True),
    "no statistics": lambda f, x: f.batch_norm(x, None, None),
    "half the statistics": lambda f, x: f.batch_norm(x, torch.ones(3), None),
    "statistics' size": lambda f, x: f.batch_norm(x, torch.ones(2), torch.ones(2)),
    "label": lambda f, x: f.cross_entropy(x, torch.tensor([0, 1, 2, 3])),
    "hinge's label": lambda f, x: f.multi_margin_loss(x, torch.tensor([0, 1, 2, -1])),
    "label count": lambda f, x: f.cross_entropy(x, torch.tensor([0, 1])),
    "reduction": lambda f, x: f.cross_entropy(x, torch.tensor([0] * 4), reduction="all"),
    "power": lambda f, x: f.multi_margin_loss(x, torch.tensor([0] * 4), p=3),
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_arguments_get_pytorchs_errors(call):
    errors = []
    for library in (fastnn.torch, functional):
        with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)) as caught:
            call(library, torch.ones(4, 3))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]
