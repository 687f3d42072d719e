import copy
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal, to_float64

import fastnn
from fastnn import optim
from fastnn.reference import optim as reference

RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("RMSProp", {}),
    ("RMSProp", {"alpha": 0.9, "momentum": 0.5, "eps": 1e-3}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-2}),
    ("AdamW", {"lr": 0.05}),
]
SHAPES = [(37, 19), (19,), (1, 1), (), (0, 3), (3, 0), (2, 3, 17), (70, 1), (3, 64)]
each_rule = pytest.mark.parametrize(("name", "options"), RULES)
both = pytest.mark.parametrize("module", [optim, reference], ids=["kernels", "reference"])


def make_arrays(dtype, seed=0, shapes=SHAPES):
    return [np.array(draw_normal(shape, dtype, (seed, i))) for i, shape in enumerate(shapes)]


def get_state(optimizer):
    return [a for a in (*optimizer.params, *optimizer.first, *optimizer.second) if a is not None]


def assert_steps_match_the_reference(name, options, dtype, shapes):
    params = make_arrays(dtype, shapes=shapes)
    native = getattr(optim, name)(params, **options)
    reference_optimizer = getattr(reference, name)(list(map(to_float64, params)), **options)
    for step in range(1, 4):
        # Away from 0, where the adaptive rules magnify a rounding without limit.
        grads = [np.array(g + np.sign(g), dtype) for g in make_arrays(dtype, step, shapes)]
        native.step(grads)
        reference_optimizer.step(grads)
        for actual, expected in zip(get_state(native), get_state(reference_optimizer), strict=True):
            assert_close(actual, expected, dtype, scale=abs(expected).max(initial=1))
        assert_close(native.penalty(), reference_optimizer.penalty(), dtype)


@each_rule
@pytest.mark.parametrize(
    "extra",
    [{}, {"l1": 0.03}, {"l2": 0.1, "regularised": True}, {"l1": 0.01, "l2": 0.1, "max_norm": 2}],
)
def test_steps_match_the_reference(isa, dtype, name, options, extra):
    assert_steps_match_the_reference(name, options | extra, dtype, SHAPES)


@pytest.mark.parametrize("max_norm", [None, 3.0])
def test_arrays_that_span_tasks_and_panels(isa, dtype, max_norm):
    shapes = [(301, 233), (5,), (9, 8200), (40000, 2)]
    assert_steps_match_the_reference("Adam", {"l2": 0.1, "max_norm": max_norm}, dtype, shapes)


@each_rule
@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.1}])
def test_steps_match_pytorch(dtype, name, options, decay):
    torch = pytest.importorskip("torch")
    params = make_arrays(dtype)
    tensors = [torch.tensor(param) for param in params]
    native = getattr(optim, name)(params, **options, **decay, regularised=True)
    torch_optimizer = getattr(torch.optim, name.replace("Prop", "prop"))(
        tensors, **options, **decay
    )
    for step in range(1, 12):
        grads = make_arrays(dtype, step)
        if step in (4, 5):
            grads[0] = None
        if step == 7:
            native.lr = torch_optimizer.param_groups[0]["lr"] = 0.02
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad)
        native.step(grads)
        torch_optimizer.step()
    for param, tensor in zip(params, tensors, strict=True):
        assert_close(param, tensor.numpy(), dtype, scale=4)


@both
def test_penalties_match_hand_computed_values(module):
    w, b = np.array([[3.0, 0.0], [-4.0, 1.0]]), np.ones(2)
    optimizer = module.SGD([w, b], lr=0.5, l1=0.25, l2=0.5)
    assert optimizer.penalty() == 0.25 * 8 + 0.25 * 26
    optimizer.step([np.zeros((2, 2)), np.zeros(2)])
    assert w.tolist() == [[2.125, 0.0], [-2.875, 0.625]]
    assert b.tolist() == [1, 1]


@both
def test_max_norm_rescales_only_columns_above_the_limit(module):
    w, b = np.array([[3.0, 0.3, 3e30], [-4.0, 0.4, 4e30]], np.float32), np.full(3, 9.0)
    module.SGD([w, b], max_norm=2.5).step([np.zeros((2, 3)), np.zeros(3)])
    assert_close(w, [[1.5, 0.3, 1.5], [-2, 0.4, 2]], np.float32, roundings=1)
    assert b.tolist() == [9, 9, 9]


def test_the_penalty_does_not_drift(isa):
    w = np.full((2000, 2000), 0.1, np.float32)
    expected = w.size * (float(w[0, 0]) + float(w[0, 0]) ** 2)
    assert_close(optim.SGD([w], l1=1, l2=2).penalty(), expected, np.float32, roundings=4)


@each_rule
def test_denormals_do_not_accumulate(isa, name, options):
    w = draw_normal((3, 7), np.float32)
    options = options | {"lr": 0.01, "weight_decay": 10.0}
    optimizer = getattr(optim, name)([w, np.ones(5, np.float32)], **options)
    optimizer.step([np.full_like(param, 1e-17) for param in optimizer.params])
    zeros = [np.zeros_like(param) for param in optimizer.params]
    for _ in range(30):
        for _ in range(100):
            optimizer.step(zeros)
        for array in get_state(optimizer):
            assert not np.any((array != 0) & (abs(array) < np.finfo(np.float32).tiny))
    if name in ("SGD", "AdamW"):
        assert not w.any()


@both
def test_tiny_gradients_give_small_steps_without_eps(module):
    w = np.zeros(3, np.float32)
    module.Adam([w], eps=0).step([[0, 1e-25, 1]])
    assert_close(w, [0, 0, -1e-3], np.float32, scale=1e-3)


@each_rule
def test_nan_propagates_only_to_its_own_weight(isa, name, options):
    w, grad = np.ones((3, 5), np.float32), np.ones((3, 5), np.float32)
    grad[1, 2] = np.nan
    optimizer = getattr(optim, name)([w], **options, l1=0.1, l2=0.1, max_norm=1.0)
    optimizer.step([grad])
    assert_same(np.isnan(w), np.isnan(grad))
    assert np.isnan(optimizer.penalty())


@pytest.mark.parametrize("max_norm", [None, 5.0])
def test_results_are_bitwise_identical_on_any_thread_count(dtype, max_norm):
    shapes, results = [(700, 301), (301,), (301, 100)], []
    before = fastnn.get_num_threads()
    try:
        for threads in (1, 2, 5):
            fastnn.set_num_threads(threads)
            optimizer = optim.Adam(make_arrays(dtype, 0, shapes), l1=0.1, l2=0.1, max_norm=max_norm)
            optimizer.step(make_arrays(dtype, 1, shapes))
            results.append([*get_state(optimizer), optimizer.penalty()])
    finally:
        fastnn.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


def make_unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = [
    np.asfortranarray,
    make_unaligned,
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: a[::-1].copy()[::-1],
    lambda a: a.copy().view(np.recarray),
]


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_mixed_dtypes_give_identical_results(layout, max_norm):
    def mixed(seed):
        return [draw_normal((9, 21), np.float32, seed), draw_normal((21, 4), np.float64, seed)]

    odd = optim.Adam([layout(param) for param in mixed(0)], l2=0.1, max_norm=max_norm)
    alone = [optim.Adam([param], l2=0.1, max_norm=max_norm) for param in mixed(0)]
    for seed, form in enumerate([layout, np.ndarray.tolist, lambda a: a.astype(">f8")], 1):
        odd.step(form(grad) for grad in mixed(seed))
        for optimizer, grad in zip(alone, mixed(seed), strict=True):
            optimizer.step([grad])
    assert_same([np.asarray(param) for param in odd.params], [o.params[0] for o in alone])
    assert odd.penalty() == pytest.approx(sum(o.penalty() for o in alone), rel=1e-6)


@both
def test_gradients_may_be_the_parameters(module):
    a, b = np.full(40, 1.0), np.full(40, 2.0)
    module.SGD([a, b], lr=1).step([b, a])
    assert_same([a, b], [np.full(40, -1.0), np.full(40, 1.0)])


def test_interleaved_parameters_do_not_overlap():
    whole = np.zeros(6)
    optim.SGD([whole[::2], whole[1::2]], lr=1).step([np.ones(3), np.full(3, 2)])
    assert whole.tolist() == [-1, -2] * 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_resumes_identically(clone):
    optimizer = optim.AdamW(make_arrays(np.float32), max_norm=2)
    optimizer.step(make_arrays(np.float32, 1))
    cloned = clone(optimizer)
    for each in (optimizer, cloned):
        each.step(make_arrays(np.float32, 2))
    assert_same(get_state(cloned), get_state(optimizer))
    assert cloned.steps == 2


WHOLE = np.zeros((4, 4))


@both
@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (WHOLE, {}, "params must be a list"),
        ({"w": WHOLE}, {}, "params must be a list"),
        ([], {}, "params is empty"),
        ([[1.0]], {}, r"params\[0\] must be a NumPy array"),
        ([np.zeros(2, int)], {}, "float32 or float64"),
        ([np.ma.zeros(2)], {}, r"params\[0\] must be a NumPy array"),
        ([np.broadcast_to(0.0, 3)], {}, "read-only"),
        ([WHOLE, WHOLE], {}, r"params\[1\] overlaps params\[0\]"),
        ([WHOLE[2], np.zeros(1), WHOLE[:, 1]], {}, r"params\[2\] overlaps params\[0\]"),
        ([WHOLE], {"lr": -1}, "lr must be"),
        ([WHOLE], {"l1": np.nan}, "l1 must be"),
        ([WHOLE], {"betas": 0.9}, "betas must be a pair"),
        ([WHOLE], {"betas": (0.9, 1)}, r"betas\[1\] must be below 1"),
        ([WHOLE], {"max_norm": 0}, "max_norm must be"),
        ([WHOLE], {"regularised": [0]}, "regularised must be a bool"),
        ([WHOLE], {"regularised": [True, False]}, "regularised must have 1 items"),
    ],
)
def test_bad_arguments_are_refused(module, params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        module.Adam(params, **options)


@both
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda o, grads: grads.pop(), "grads must have 2 items"),
        (lambda o, grads: grads.__setitem__(1, np.ones((3, 2))), r"grads\[1\] must have shape"),
        (lambda o, grads: grads.__setitem__(1, grads[1] * 1j), r"grads\[1\] must hold real"),
        (lambda o, grads: o.params[1].setflags(write=False), r"params\[1\] is read-only"),
        (lambda o, grads: o.first.__setitem__(1, np.zeros(2)), r"first\[1\] must have shape"),
        (lambda o, grads: o.second.__setitem__(1, None), r"second\[1\] must be a NumPy array"),
        (lambda o, grads: o.second.pop(), "second must have 2 items"),
    ],
)
def test_a_refused_step_writes_nothing(module, corrupt, message):
    optimizer = module.Adam([np.zeros(4), np.zeros((2, 3))])
    grads = [np.ones(4), np.ones((2, 3))]
    corrupt(optimizer, grads)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(grads)
    assert optimizer.steps == 0
    assert not any(array.any() for array in get_state(optimizer))
