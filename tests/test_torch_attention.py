"""Transpositions, products of batches and attention in the `torch.compile` backend."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_helpers import (
    assert_close,
    compile_model,
    count_fastnn_nodes,
    create_leaf,
    isolate_torch_state,  # noqa: F401
    list_node_names,
    run_both_passes,
)

import fastnn
from fastnn.torch import _specialization, describe

TOKENS, WIDTH, HEADS = 4, 6, 2


class Model(nn.Module):
    """Maps (batch, TOKENS, WIDTH), and takes its `forward` as an argument."""

    def __init__(self, function, drop_prob=0.0):
        super().__init__()
        self.function = function
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mixer, self.norm = nn.Linear(TOKENS, TOKENS), nn.LayerNorm(WIDTH)
        self.members = nn.Parameter(torch.randn(TOKENS, WIDTH, WIDTH))
        self.offsets = nn.Parameter(torch.randn(TOKENS, 1, WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, drop_prob, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 8, drop_prob, batch_first=True)
        self.drop_prob = drop_prob
        self.double()

    def forward(self, x):
        return self.function(self, x)


def split_heads(x):
    return x.view(x.size(0), -1, HEADS, WIDTH // HEADS).transpose(1, 2)


def attend_by_hand(m, x):
    query, key = split_heads(m.first(x)), split_heads(m.second(x))
    return m.first(((query @ key.mT / 2).softmax(-1) @ key).transpose(1, 2).flatten(2))


def attend_with_merged_heads(m, x):
    query, key = (split_heads(y).reshape(len(x) * HEADS, -1, 3) for y in (m.first(x[:, :1]), x))
    weights = functional.dropout(torch.bmm(query, key.transpose(1, 2)).softmax(-1), m.drop_prob)
    return x + (weights @ key).reshape(len(x), HEADS, 1, 3).permute(0, 2, 1, 3).flatten(2)


def attend_with_function(m, x):
    heads = map(split_heads, (m.first(x), m.second(x), x))
    y = functional.scaled_dot_product_attention(*heads, dropout_p=m.drop_prob, scale=0.3)
    return m.norm(y.transpose(1, 2).flatten(2))


def use_attention_weights(m, x):
    y, weights = m.attention(m.first(x[:, 1:]), x, m.second(x))
    return weights @ x + y


def run_ensemble(m, x):
    members = m.first(x[:, :1].expand(-1, TOKENS, -1)).transpose(0, 1)
    hidden = torch.baddbmm(m.offsets, members, m.members).tanh()
    return (hidden @ m.members - m.offsets).transpose(0, 1) + m.first.bias


def attend_with_packed_projections(m, x):
    packed = m.first(x).view(len(x), TOKENS, 3, HEADS, 1).permute(2, 0, 3, 1, 4)
    query, key, _ = packed.unbind(0)
    return ((query @ key.mT).softmax(-1) @ packed[2]).sum(-1)


def stack_members(m, x):
    members = torch.stack([m.first(x), m.second(x), x])
    return (members - members.mean(0, keepdim=True)).square().sum(2).mean(0)


def repeat_for_members(m, x):
    row = m.first(x[:, 0])
    members = row.expand(TOKENS, len(x), WIDTH) + row[None].repeat(TOKENS, 1, 1).tanh()
    return torch.bmm(members, m.members).sum(0)


def attend_with_mask(m, x, **options):
    y = m.first(x)
    return m.second(
        functional.scaled_dot_product_attention(y, y, x, dropout_p=m.drop_prob, **options)
    )


def create_padding_mask(x):
    """The first token is padding, so under a causal mask its query has no key."""
    return (x[..., 0].detach() > 0.5) | (torch.arange(TOKENS) == 0)


def encode_with_masks(m, x):
    causal_mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return m.encoder(x, causal_mask, create_padding_mask(x), is_causal=True)


def use_masked_weights(m, x):
    mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(0)  # PyTorch gives the first row NaN
    y, weights = m.attention(x, x, x, attn_mask=mask, average_attn_weights=False)
    return weights[:, 0] @ x + y


def modify_a_transposed_view(m, x):
    y = m.first(x)
    y.transpose(1, 2).mul_(2)
    return m.second(y)


# A forward function, and the expected number of fastnn nodes.
FORWARDS = {
    "by hand": (attend_by_hand, 1),
    "merged heads": (attend_with_merged_heads, 1),
    "function": (attend_with_function, 1),
    "module": (lambda m, x: x + m.attention(x, x, x)[0], 1),
    "module's weights": (use_attention_weights, 1),
    "encoder": (lambda m, x: m.encoder(x), 1),
    "packed projections": (attend_with_packed_projections, 1),
    "stacked members": (stack_members, 1),
    "repeated members": (repeat_for_members, 1),
    "pairwise": (lambda m, x: (m.first(x)[None] - x[:, None]).square().sum(0), None),
    "repeated batch": (lambda m, x: m.second(m.first(x).repeat(2, 1, 1)), 2),
    "repeated row": (lambda m, x: m.first(m.first(x).repeat(1, 2, 1)), 2),
    "ensemble": (run_ensemble, 1),
    "token mixing": (lambda m, x: x + m.mixer(m.norm(x).transpose(1, 2)).transpose(1, 2), 1),
    "matrix first": (lambda m, x: m.second(m.mixer.weight @ m.first(x)), 1),
    "pooling": (lambda m, x: (m.first(x).softmax(1) * x).sum(1), 1),
    "merged tokens": (lambda m, x: m.norm(m.first(x.view(-1, WIDTH))).view_as(x), 1),
    "einsum of batches": (lambda m, x: torch.einsum("bid,bjd->bij", m.first(x), x), 1),
    "einsum of members": (lambda m, x: torch.einsum("koi,bki->bko", m.members, m.first(x)), 1),
    "einsum of a matrix": (lambda m, x: torch.einsum("btd,st->bsd", x, m.mixer.weight), 1),
    "causal": (lambda m, x: attend_with_mask(m, x, is_causal=True), 1),
    "boolean mask": (lambda m, x: attend_with_mask(m, x, attn_mask=x[..., :TOKENS] > 0.3), 1),
    "learned mask": (lambda m, x: attend_with_mask(m, x, attn_mask=m.mixer.weight), 1),
    "encoder with masks": (encode_with_masks, 1),
    "masked weights": (use_masked_weights, 1),
    "batch last": (lambda m, x: m.second(m.first(x).transpose(0, 2).softmax(2).transpose(0, 2)), 2),
    "merged output": (lambda m, x: m.second(m.first(x).flatten(0, 1)), 2),
    "transposed output": (lambda m, x: m.mixer(m.first(x).mT).permute(1, 0, 2), 1),
    "split batch": (lambda m, x: m.second(m.first(x).view(8, -1).softmax(1).view_as(x)), None),
    "modified view": (modify_a_transposed_view, None),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_outputs_strides_and_gradients_match(name):
    function, node_count = FORWARDS[name]
    plain = Model(function)
    fast = compile_model(copy.deepcopy(plain), fullgraph=True)
    # The second size makes the batch dynamic. Some sizes equal the length of another axis.
    for batch_size in (TOKENS, HEADS, WIDTH, 1):
        x = create_leaf(batch_size, TOKENS, WIDTH)
        actual, expected = run_both_passes(fast, x), run_both_passes(plain, x)
        assert_close(actual, expected)
        if batch_size > 1:
            assert actual[0].stride() == expected[0].stride()
            assert node_count in (None, count_fastnn_nodes(actual[0]))


def test_an_encoder_layer_is_one_node_with_one_plan():
    model = compile_model(Model(FORWARDS["encoder"][0], drop_prob=0.1))
    model(create_leaf(3, TOKENS, WIDTH))
    plan_count = _specialization._create_plan.cache_info().misses
    for batch_size in (5, 9):
        y = model(create_leaf(batch_size, TOKENS, WIDTH))
        assert list_node_names(y) == ["FastnnRegionBackward"]
    assert _specialization._create_plan.cache_info().misses == plan_count


def test_a_variable_sequence_length_leaves_attention_to_pytorch():
    plain = Model(attend_by_hand)
    fast = compile_model(copy.deepcopy(plain))
    for token_count in (3, 5, 7):
        x = create_leaf(2, token_count, WIDTH)
        assert_close(run_both_passes(fast, x), run_both_passes(plain, x))
    assert describe(fast)["matmul"] == "PyTorch: a variable sequence length"
    assert describe(fast)["second"] == "fastnn"


@pytest.mark.parametrize(
    "name", ["merged heads", "causal", "module's weights", "encoder with masks"]
)
def test_every_repetition_keeps_the_dropout_masks(name):
    model = compile_model(Model(FORWARDS[name][0], drop_prob=0.4))
    x, gradients = create_leaf(3, TOKENS, WIDTH), []
    for call, creates_graph in [
        (model, False),
        (lambda x: checkpoint(model, x, use_reentrant=True), False),
        (lambda x: checkpoint(model, x, use_reentrant=False), False),
        (model, True),
        (model, False),  # in PyTorch, after the double backward
    ]:
        torch.manual_seed(1)
        loss = call(x).sin().sum()
        if creates_graph:
            (x.grad,) = torch.autograd.grad(loss, x, create_graph=True)
        else:
            loss.backward()
        gradients.append(x.grad)
        x.grad = None
    assert count_fastnn_nodes(loss) == 0
    assert_close(gradients, gradients[:1] * len(gradients))
    assert not torch.allclose(model(x), model.eval()(x))


@pytest.mark.parametrize("name", ["by hand", "function", "encoder", "ensemble", "token mixing"])
def test_compile_model_serves_it(name):
    model, x = Model(FORWARDS[name][0]).float().eval(), torch.randn(5, TOKENS, WIDTH)
    compiled = fastnn.compile_model(model, example_input=x.numpy())
    torch.testing.assert_close(torch.from_numpy(compiled(x.numpy())), model(x))
