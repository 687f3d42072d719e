import heapq
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_same, draw_normal, to_float64
from test_guard_pages import copy_to_guard_page

import fastnn
from fastnn import HierarchicalSoftmax, optim
from fastnn.reference.hierarchical import HierarchicalSoftmax as Reference

Tree = HierarchicalSoftmax.Tree
both = pytest.mark.parametrize(
    "kind", [HierarchicalSoftmax, Reference], ids=["kernels", "reference"]
)


def make_chain(classes):
    pairs = 0
    for label in range(1, classes):
        pairs = (pairs, label)
    return Tree.from_nested(pairs)


TREES = {
    "pair": Tree.balanced(2),
    "balanced": Tree.balanced(301),
    "huffman": Tree.huffman(1 / np.arange(1, 78) ** 2),
    "chain": make_chain(150),
}
each_tree = pytest.mark.parametrize("tree", TREES.values(), ids=TREES)


def make_layer(tree, features, dtype=np.float64, spread=1.0, kind=HierarchicalSoftmax):
    nodes = tree.n_classes - 1
    weights = draw_normal((nodes, features), dtype, 1) * (spread / features**0.5)
    return kind.from_arrays(tree, weights, draw_normal(nodes, dtype, 2) * spread)


def make_reference_layer(layer):
    return Reference.from_arrays(layer.tree, to_float64(layer.weights), to_float64(layer.bias))


def make_batch(layer, rows, seed=3):
    x = draw_normal((rows, layer.weights.shape[1]), layer.weights.dtype, seed)
    return x, np.random.default_rng(seed).integers(layer.tree.n_classes, size=rows)


def assert_relatively_close(actual, expected, dtype):
    assert_close(actual, expected, dtype, scale=np.abs(expected).max(initial=0))


@pytest.mark.parametrize("classes", [2, 3, 8, 1000])
def test_balanced_depths(classes):
    depths = Tree.balanced(classes).depths
    assert set(depths) == {np.floor(np.log2(classes)), np.ceil(np.log2(classes))}
    assert np.sum(0.5**depths) == 1


def test_huffman_codes_are_shortest():
    counts = np.random.default_rng(0).integers(0, 50, 200) ** 3
    heap, least = sorted(counts.tolist()), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, merged)
        least += merged
    assert Tree.huffman(counts).depths @ counts == least


def test_unseen_classes_form_no_chain():
    assert Tree.huffman([5] + [0] * 1024).depths.max() == 11


def test_nested_pairs():
    tree = Tree.from_nested(((0, 2), [1, (3, 4)]))
    assert tree.children.tolist() == [[0, 2], [3, 4], [1, 6], [5, 7]]
    assert tree.depths.tolist() == [2, 2, 2, 3, 3]


def test_a_very_deep_tree():
    classes = 50_000
    children = np.stack([np.arange(classes - 1) + classes - 1, np.arange(1, classes)], axis=1)
    children[0, 0] = 0
    layer = pickle.loads(pickle.dumps(HierarchicalSoftmax(2, tree=children)))
    x = np.ones((2, 2))
    losses, grads = layer.loss(x, [0, classes - 1], reduction="none")
    assert_close(losses, np.log(2) * np.array([classes - 1, 1]), np.float32)
    assert len(grads.nodes) == classes - 1
    assert_close(layer.probabilities(x, log=True)[0], -np.log(2) * layer.tree.depths, np.float32)


def make_cyclic_pairs():
    pair = [0, 1]
    pair[1] = pair
    return pair


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tree([0, 1]), "children must have shape"),
        (lambda: Tree([[0, 1], [1, 3]]), "appears twice"),
        (lambda: Tree([[0, 4], [1, 2]]), "neither a class nor an earlier node"),
        (lambda: Tree([[0, -1]]), "neither a class"),
        (lambda: Tree([[0, 2**32 + 1]]), "neither a class"),
        (lambda: Tree([[0, 0.5]]), r"children\[0, 1\] = 0.5 is not a 64-bit integer"),
        (lambda: Tree.balanced(1), "n_classes must be"),
        (lambda: Tree.huffman([1, np.nan]), r"counts\[1\]"),
        (lambda: Tree.from_nested((0, 1, 2)), "two items"),
        (lambda: Tree.from_nested((0, (1, 3))), "lacks 2"),
        (lambda: Tree.from_nested(make_cyclic_pairs()), "same pair twice"),
        (lambda: HierarchicalSoftmax(4), "give n_classes"),
        (lambda: HierarchicalSoftmax(4, 3, counts=[1, 2]), "the tree has 2"),
        (lambda: HierarchicalSoftmax(4, 3, dtype=int), "dtype must be"),
    ],
)
def test_bad_trees_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@both
def test_matches_hand_computed_values(kind):
    layer = kind.from_arrays(Tree.from_nested((2, (0, 1))), [[1.0], [0.0]], np.log([1, 3]))
    x = [[np.log(2)]]
    assert_close(layer.probabilities(x), [[1 / 4, 1 / 2, 1 / 4]], np.float64)
    loss, (dx, nodes, dw, db) = layer.loss(x, [1])
    assert_close(loss, np.log(2), np.float64)
    assert nodes.tolist() == [0, 1]
    assert_close(db, [-1 / 3, -1 / 4], np.float64)
    assert_close(dw, np.outer(db, x), np.float64)
    assert_close(dx, [[-1 / 3]], np.float64)


@each_tree
@pytest.mark.parametrize(
    ("rows", "features", "reduction"),
    [(0, 3, "mean"), (1, 1, "sum"), (70, 179, "mean"), (19, 16, "none"), (3, 2100, "sum")],
)
def test_loss_matches_the_reference(isa, dtype, tree, rows, features, reduction):
    layer = make_layer(tree, features, dtype)
    x, labels = make_batch(layer, rows)
    for sample_weight in (None, np.arange(rows) % 3):
        options = {"sample_weight": sample_weight, "reduction": reduction}
        loss, grads = layer.loss(x, labels, **options)
        expected_loss, expected = make_reference_layer(layer).loss(x, labels, **options)
        assert_relatively_close(loss, expected_loss, dtype)
        assert_same(grads.nodes, expected.nodes)
        # Slopes of both signs cancel, so the scale is that of the terms.
        term_scale = 1 if reduction == "mean" else 2 * rows
        assert_relatively_close(grads.dx, expected.dx, dtype)
        assert_close(grads.dw, expected.dw, dtype, scale=term_scale)
        assert_close(grads.db, expected.db, dtype, scale=term_scale)
        assert_same(layer.loss(x, labels, need_grad=False, **options), (loss, None))


@both
def test_gradients(kind):
    layer = make_layer(Tree.balanced(13), 5, kind=kind)
    x, labels = make_batch(layer, 4)
    _, grads = layer.loss(x, labels)
    dw, db = np.zeros_like(layer.weights), np.zeros_like(layer.bias)
    dw[grads.nodes], db[grads.nodes] = grads.dw, grads.db

    def loss(x=x, weights=layer.weights, bias=layer.bias):
        return kind.from_arrays(layer.tree, weights, bias).loss(x, labels)[0]

    fastnn.check_gradient(loss, x, grads.dx)
    fastnn.check_gradient(lambda w: loss(weights=w), layer.weights, dw)
    fastnn.check_gradient(lambda b: loss(bias=b), layer.bias, db)


def test_node_numbers_of_three_bytes_are_grouped():
    layer = make_layer(Tree.balanced(70_000), 2)
    x, labels = make_batch(layer, 40)
    grads, expected = layer.loss(x, labels)[1], make_reference_layer(layer).loss(x, labels)[1]
    assert_same(grads.nodes, expected.nodes)
    assert_relatively_close(grads.dw, expected.dw, np.float64)


def test_long_sums_do_not_drift(isa):
    rows = 1_000_000
    x = np.full((rows, 1), 0.1, np.float32)
    loss, grads = HierarchicalSoftmax(1, 2).loss(x, np.zeros(rows, int))
    assert_close([loss, grads.dw[0, 0], grads.db[0]], [np.log(2), 0.05, 0.5], np.float32)


@both
def test_extreme_scores(kind):
    layer = kind.from_arrays([[0, 1]], np.ones((1, 1), np.float32), np.zeros(1, np.float32))
    x = [[20], [1e30], [np.inf], [np.nan]]
    losses, grads = layer.loss(x, [1, 0, 1, 0], reduction="none")
    assert_close(losses, [np.log1p(np.exp(-20)), 1e30, 0, np.nan], np.float32)
    assert_close(grads.dx[:, 0], [-1 / (1 + np.exp(20)), 1, 0, np.nan], np.float32)
    assert_close(layer.probabilities(x)[1:], [[0, 1], [0, 1], [np.nan] * 2], np.float32)
    assert_close(layer.top_k(x)[1][1:, 0], [1, 1, np.nan], np.float32)


@each_tree
def test_probabilities(isa, dtype, tree):
    layer = make_layer(tree, 21, dtype)
    x, labels = make_batch(layer, 9)
    logs, probabilities = layer.probabilities(x, log=True), layer.probabilities(x)
    expected = make_reference_layer(layer).probabilities(x, log=True)
    assert_close(logs, expected, dtype, scale=1 - expected)
    assert_close(probabilities, np.exp(expected), dtype, scale=np.exp(expected) * (1 - expected))
    assert_close(
        probabilities.sum(axis=1, dtype=np.float64).tolist(), np.ones(9), dtype, roundings=2
    )
    assert_relatively_close(
        -logs[np.arange(9), labels], layer.loss(x, labels, reduction="none")[0], dtype
    )


@each_tree
@pytest.mark.parametrize("spread", [0.05, 1.0, 6.0])  # from searches given up to short ones
def test_top_k_is_exact(isa, dtype, tree, spread):
    layer = make_layer(tree, 21, dtype, spread)
    x, _ = make_batch(layer, 11)
    logs = make_reference_layer(layer).probabilities(x, log=True)
    for k in {1, min(7, tree.n_classes), tree.n_classes}:
        classes, values = layer.top_k(x, k, log=True)
        best = make_reference_layer(layer).top_k(x, k, log=True)[1]
        assert all(len(set(row)) == k for row in classes)
        assert_close(values, best, dtype, scale=1 + spread - best)
        assert_close(
            np.take_along_axis(logs, classes, 1).tolist(), best, dtype, scale=1 + spread - best
        )
        assert_relatively_close(layer.top_k(x, k)[1], np.exp(to_float64(values)), dtype)


@both
@pytest.mark.parametrize("classes", [16, 1024])
def test_ties_go_to_the_lower_class(kind, classes):
    assert kind(3, classes).top_k(np.ones((1, 3)), 4)[0].tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    "make",
    [
        lambda params: optim.SGD(params, 0.5),
        lambda params: optim.SGD(params, 0.5, 0.9, nesterov=True, l1=0.01, regularised=True),
        lambda params: optim.RMSProp(params, eps=0.1, max_norm=1.0, regularised=True),
        lambda params: optim.AdamW(params, 0.05, eps=0.1, l2=0.1, max_norm=0.9),
    ],
)
@pytest.mark.parametrize("features", [19, 2100])
def test_steps_touch_only_the_visited_nodes(isa, dtype, make, features):
    fused, split, start = (make_layer(TREES["balanced"], features, dtype) for _ in range(3))
    reference_layer = make_reference_layer(start)
    optimizers = [make(layer.params) for layer in (fused, split, reference_layer)]
    untouched = np.ones(len(start.bias), bool)
    for seed in range(3):
        x, labels = make_batch(fused, 10, seed)
        x /= features**0.5
        loss, grads = split.loss(x, labels)
        split.update(optimizers[1], grads)
        assert_same(fused.step(x, labels, optimizers[0]), (loss, grads.dx))
        reference_layer.step(x, labels, optimizers[2])
        untouched[grads.nodes] = False
    assert [optimizer.steps for optimizer in optimizers] == [3, 3, 3]
    assert_same(fused.params, split.params)
    for actual, expected, before in zip(
        fused.params, reference_layer.params, start.params, strict=True
    ):
        assert_relatively_close(actual, expected, dtype)
        assert_same(actual[untouched], before[untouched])
        assert (actual[~untouched] != before[~untouched]).mean() > 0.9


def test_training_fits_the_labels():
    centers = draw_normal((200, 160), np.float32)  # enough features for any split to be linear
    layer = HierarchicalSoftmax(160, 200)
    optimizer = optim.Adam(layer.params, 0.1)
    for _ in range(200):
        layer.step(centers, np.arange(200), optimizer)
    assert np.mean(layer.top_k(centers)[0][:, 0] == np.arange(200)) > 0.9


def test_results_are_bitwise_identical_on_any_thread_count(dtype):
    results, before = [], fastnn.get_num_threads()
    try:
        for threads in (1, 2, 5):
            fastnn.set_num_threads(threads)
            layer = make_layer(Tree.balanced(3000), 70, dtype, 2.0)
            x, labels = make_batch(layer, 300)
            stepped = layer.step(x, labels, optim.Adam(layer.params))
            predicted = (layer.probabilities(x), *layer.top_k(x, 5))
            results.append([*stepped, *layer.params, *layer.loss(x, labels)[1], *predicted])
    finally:
        fastnn.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


def test_layouts_and_outputs():
    layer = make_layer(TREES["huffman"], 6, np.float32)
    x, labels = make_batch(layer, 5)
    expected, out = layer.loss(x, labels), np.empty((6, 5), np.float32).T
    for odd in (np.asfortranarray(x), x.astype(">f8"), x.tolist()):
        assert_same(layer.loss(odd, labels.astype(np.float32), out=out), expected)
    assert_same(out, expected[1].dx)


def test_x_may_be_the_weights():
    tied, apart = (make_layer(TREES["balanced"], 6) for _ in range(2))
    for layer, x in ((tied, tied.weights), (apart, apart.weights.copy())):
        layer.step(x, np.arange(300), optim.SGD(layer.params, 1.0))
    assert_same(tied.params, apart.params)


X = np.ones((2, 3), np.float32)
DW, DB = np.ones((2, 3)), np.ones(2)


@both
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h, o: h.step(X, [0, 5], o), r"labels\[1\] = 5"),
        (lambda h, o: h.step(X, [-1, 0], o), r"labels\[0\] = -1"),
        (lambda h, o: h.step(X, [0], o), "labels must have shape"),
        (lambda h, o: h.step(X.T, [0, 1, 2], o), "x must have shape"),
        (lambda h, o: h.step(X, [0, 1], o, sample_weight=[1, -1]), "sample_weight"),
        (lambda h, o: h.step(X, [0, 1], o, out=X), "out overlaps x"),
        (lambda h, o: h.step(X, [0, 1], None), "optimizer must be from"),
        (lambda h, o: h.step(X, [0, 1], optim.SGD([h.weights])), "this layer's `params`"),
        (lambda h, o: (o.first.reverse(), h.step(X, [0, 1], o)), r"first\[0\] must have shape"),
        (lambda h, o: (h.bias.setflags(write=False), h.step(X, [0, 1], o)), "read-only"),
        (lambda h, o: (setattr(h, "tree", TREES["chain"]), h.top_k(X)), "weights must have"),
        (lambda h, o: h.update(o, (None, [0, 4], DW, DB)), "not in the tree"),
        (lambda h, o: h.update(o, (None, [1, 1], DW, DB)), "must exceed"),
        (lambda h, o: h.update(o, (None, [0, 1], DW, DW)), "db must have shape"),
        (lambda h, o: h.top_k(X, 6), "k must be"),
    ],
)
def test_a_refused_call_writes_nothing(kind, call, message):
    layer = kind(3, 5)
    optimizer = optim.Adam(layer.params)
    with pytest.raises((TypeError, ValueError), match=message):
        call(layer, optimizer)
    assert optimizer.steps == 0
    assert not any(array.any() for array in layer.params)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("features", [1, 7, 33, 131])
def test_no_out_of_bounds_access(isa, dtype, side, features):
    results = []
    for relocate in (np.copy, lambda array: copy_to_guard_page(array, side)):
        start = make_layer(TREES["huffman"], features, dtype)
        layer = HierarchicalSoftmax.from_arrays(start.tree, *map(relocate, start.params))
        x, labels = map(relocate, make_batch(layer, 5))
        optimizer = optim.Adam(layer.params, l2=0.1, max_norm=0.5)
        optimizer.first[:] = map(relocate, optimizer.first)
        optimizer.second[:] = map(relocate, optimizer.second)
        stepped = layer.step(x, labels, optimizer, out=relocate(x))
        optimizer.step(map(relocate, start.params))
        probabilities = layer.probabilities(x, out=relocate(np.zeros((5, 77), dtype)))
        results.append([*stepped, *layer.params, probabilities, *layer.top_k(x, 2)])
    assert_same(*results)
