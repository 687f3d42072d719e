"""The native loop against the reference."""

import numpy as np
import pytest
from network_data import assert_same_networks, make_problem
from reference_network import LOSSES, ReferenceNetwork, compute_order

import fastnn
from fastnn import Network

# Adam's first steps are the gradient's sign, which rounding decides where the gradient is 0.
SGD = {"optimizer": "sgd", "learning_rate": 0.05, "optimizer_options": {"momentum": 0.9}}


def check_steps(
    dtype, hidden=(19, 33), rows=70, features=7, batch=16, weighted=False, outputs=3, **settings
):
    x, y = make_problem(settings.get("loss", "cross_entropy"), rows, features, outputs, dtype)
    weights = np.random.default_rng(1).random(rows) if weighted else np.ones(rows)
    given_weights = weights if weighted else None
    classes = np.arange(outputs) if y.ndim == 1 else None
    network = Network(hidden, seed=3, bias_init=0.1, **{**SGD, **settings})
    network.fit(x, y, epochs=0, classes=classes, sample_weight=given_weights)
    expected_network = ReferenceNetwork(network)
    network.fit(x, y, epochs=2, batch_size=batch, sample_weight=given_weights)

    cuts = range(
        batch, rows - (max(2, batch // 4) - 1 if network._model.has_batch_norm else 0), batch
    )
    losses = [
        expected_network.run_epoch(x, y, weights, np.split(compute_order(rows, 3, i), cuts))
        for i in range(2)
    ]
    close = {"rtol": 0, "atol": 200 * np.finfo(dtype).eps}
    for name, array in network.parameters.items():
        assert array.dtype == dtype
        np.testing.assert_allclose(
            array, expected_network.get_public_arrays()[name], err_msg=name, **close
        )
    np.testing.assert_allclose(network.history["loss"], losses, **close)
    scores, _ = expected_network.forward(x.astype(np.float64))
    np.testing.assert_allclose(network.scores(x), scores, **close)
    expected = expected_network.compute_loss(scores, y, weights)[0]
    np.testing.assert_allclose(network.evaluate(x, y, weights)["loss"], expected, **close)


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
@pytest.mark.parametrize("batch_norm", [False, "before", "after"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_layers(isa, dtype, activation, batch_norm, dropout):
    options = {"dropout": dropout, "input_dropout": dropout / 2, "learning_rate": 0.01}
    check_steps(dtype, activation=activation, batch_norm=batch_norm, **options)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("weighted", [False, True])
def test_losses(dtype, loss, weighted):
    check_steps(dtype, loss=loss, weighted=weighted, learning_rate=0.005)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("cross_entropy", {"label_smoothing": 0.2}),
        ("hinge", {"margin": 0.3}),
        ("huber", {"delta": 0.2}),
        ("quantile", {"quantile": 0.9}),
    ],
)
def test_loss_options(loss, options):
    check_steps(np.float64, loss=loss, loss_options=options)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": ()},
        {"hidden": (), "input_dropout": 0.2},
        {"batch_norm": "after", "dropout": 0.2, "tree": "balanced"},
        {"batch_norm": "before", "l2": 0.01, "max_norm": 1.0},
        {"weighted": True},
    ],
    ids=str,
)
def test_hierarchical_softmax(isa, dtype, settings):
    check_steps(dtype, loss="hierarchical_softmax", outputs=40, learning_rate=0.01, **settings)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.8, "nesterov": True}),
        ("rmsprop", {"eps": 1e-2}),
        ("adam", {"eps": 1e-2, "betas": (0.8, 0.9)}),
        ("adamw", {"eps": 1e-2, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("limits", [{}, {"l1": 1e-3, "l2": 1e-2}, {"max_norm": 0.9}])
def test_optimizers(dtype, optimizer, options, limits):
    settings = {"optimizer": optimizer, "optimizer_options": options, "learning_rate": 0.003}
    check_steps(dtype, batch_norm=True, **settings, **limits)


@pytest.mark.parametrize(
    "shape",
    [
        {"hidden": ()},
        {"hidden": (1,), "features": 1},
        {"batch": 1, "rows": 9, "learning_rate": 0.001},
        {"batch": 500},
        {"rows": 67, "batch_norm": True},  # the last rows join the batch before
        {"hidden": (5, 6, 7), "activation": ["tanh", "relu", "logistic"], "dropout": [0, 0.2, 0.4]},
    ],
    ids=str,
)
def test_shapes(isa, dtype, shape):
    check_steps(dtype, **shape)


@pytest.mark.parametrize("batch", [1, 4, 30, 70])
def test_weights_large_enough_for_split_k(isa, dtype, batch):
    options = {"dropout": 0.5, "learning_rate": 0.0005}
    check_steps(dtype, hidden=(261, 203), features=301, batch=batch, **options)


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("optimizer", [{}, {"max_norm": 1.2, "l2": 0.01}])
def test_layers_wide_enough_to_skip_zeros(isa, batch_norm, optimizer):
    wide = {"hidden": (300, 270), "features": 150, "rows": 520, "batch": 260}
    check_steps(
        np.float64, dropout=0.6, batch_norm=batch_norm, learning_rate=0.01, **wide, **optimizer
    )


@pytest.mark.parametrize("batch", [64, 300])
def test_results_are_bitwise_identical_on_any_thread_count(isa, batch):
    x, y = make_problem(rows=700, features=300)
    networks = []
    try:
        for threads in (1, 2, 5):
            fastnn.set_num_threads(threads)
            network = Network((256, 200), batch_norm=True, dropout=0.5, l2=1e-3, seed=0)
            networks.append(network.fit(x, y, epochs=1, batch_size=batch, validation=0.1))
    finally:
        fastnn.set_num_threads(None)
    for network in networks[1:]:
        assert_same_networks(network, networks[0])


def test_shuffling_is_uniform():
    from fastnn._dispatch import kernels

    counts = np.zeros((4, 4))
    for seed in range(8000):
        order = np.arange(4)
        kernels[np.dtype(np.float32)].shuffle(order, 0, 4, seed)
        counts[np.arange(4), order] += 1
    assert abs(counts - 2000).max() < 160  # four standard deviations


def test_bf16_stays_near_float32_and_differs_only_where_it_runs(isa):
    x, y = make_problem(rows=1024, features=256, dtype=np.float64)
    options = {"hidden": (256, 256), "activation": "tanh", "seed": 0, **SGD}
    exact = Network(dtype="float32", **options).fit(x, y, epochs=2, batch_size=256)
    rounded = Network(precision="bf16", **options).fit(x, y, epochs=2, batch_size=256)
    assert rounded.weights[0].dtype == np.float32
    np.testing.assert_allclose(rounded.history["loss"], exact.history["loss"], rtol=0.01)
    runs = fastnn.info()["bf16"]
    assert (rounded.history != exact.history) == runs
    with pytest.raises(ValueError, match="float64"):
        Network(3).fit(x, y, epochs=0).configure(precision="bf16")
