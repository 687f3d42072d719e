"""Prediction, input layouts and label types, and writes to the weights."""

import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_same
from network_data import assert_same_networks, make_problem
from reference_network import ReferenceNetwork

from fastnn import Network, set_num_threads
from fastnn.preprocessing import PCA, Center, Standardize

X, Y = make_problem()


def fit_network(x=X, y=Y, hidden=(9, 8), **settings):
    return Network(hidden, **{"batch_norm": True, "seed": 0, **settings}).fit(x, y, batch_size=16)


def assert_current(network, x=X):
    expected, _ = ReferenceNetwork(network).forward(x.astype(np.float64))
    np.testing.assert_allclose(network.scores(x), expected, atol=1e-4)


def write_through_a_kept_slice(network):
    kept = network.weights[0][:2].T
    predict_until_cached(network, X)
    kept += 1


def write_through_a_buffer(network):
    kept = memoryview(network.biases[1])
    network.predict(X)
    kept[0] = 9.0


def multiply_an_item(network):
    network.weights[1] *= 2


def assign_an_item(network):
    network.weights[-1] = np.ones((8, 3))


def assign_all(network):
    network.biases = [bias + 1 for bias in network.biases]


def write_a_statistic(network):
    network.parameters["norm0.running_mean"][:] = 3


@pytest.mark.parametrize(
    "change",
    [
        write_through_a_kept_slice,
        write_through_a_buffer,
        multiply_an_item,
        assign_an_item,
        assign_all,
        write_a_statistic,
        lambda network: network.partial_fit(X, Y),
        lambda network: network.configure(norm_eps=1.0),
    ],
)
@pytest.mark.parametrize("batch_norm", [False, "before", "after"])
def test_predictions_follow_the_weights(change, batch_norm):
    if not batch_norm and change is write_a_statistic:
        return pytest.skip("no statistics")
    network = fit_network(batch_norm=batch_norm)
    predict_until_cached(network, X)
    change(network)
    scores = network.scores(X)
    assert_current(network)
    assert_same(network.scores(X), scores)


def predict_until_cached(network, x):
    """Predict until the predictor no longer changes. Return the scores and the predictor."""
    for _ in range(25):
        scores = network.scores(x)
    return scores, network._model.current_predictor[1]


def test_held_weights_need_no_new_predictor_and_writes_are_followed():
    network = fit_network()
    held = network.weights
    _, predictor = predict_until_cached(network, X)
    held[1][:] = 0.5
    scores = network.scores(X)
    assert network._model.current_predictor[1] is predictor
    assert_current(network)
    assert_same(network.scores(X), scores)


@pytest.mark.parametrize("hidden", [(171,), (600, 1100), (64,)])
@pytest.mark.parametrize("rows", [5, 61, 700])
def test_packed_weights_give_bitwise_identical_scores(isa, dtype, hidden, rows):
    x, y = make_problem(rows=rows, features=1030, dtype=dtype)
    network = Network(hidden, activation="tanh", seed=0).fit(x, y, epochs=0, classes=range(3))
    predict_until_cached(network, x[:1])
    set_num_threads(3)
    try:
        packed_scores, packed = network.scores(x), network._model.current_predictor[1]
    finally:
        set_num_threads(None)
    held = network.weights
    assert predict_until_cached(network, x[:1])[1] is not packed
    assert held
    assert_same(network.scores(x), packed_scores)


def test_assignment_leaves_earlier_arrays_unchanged():
    network = fit_network()
    scores, saved = network.scores(X), network.weights
    network.weights = [np.zeros_like(weight) for weight in saved]
    network.weights = saved
    assert_same(network.scores(X), scores)
    with pytest.raises(ValueError, match=r"dense1.weight must have shape \(9, 8\)"):
        network.weights = [saved[0] * 0, saved[0], saved[2]]
    network.weights[0].resize(63, refcheck=False)
    assert_same(network.scores(X), scores)


def test_a_copy_is_independent():
    network = fit_network()
    scores = network.scores(X)
    for make in (copy.copy, copy.deepcopy):
        make(network).partial_fit(X, Y).weights[0][:] = 0
    assert_same(network.scores(X), scores)


@pytest.mark.parametrize("rows", [0, 1, 2, 7, 256, 257, 30000])
@pytest.mark.parametrize("hidden", [(), (70,), (130, 65)])
def test_any_number_of_rows(isa, dtype, rows, hidden):
    network = fit_network(X.astype(dtype), hidden=hidden)
    x, _ = make_problem(rows=rows, dtype=dtype)
    assert_current(network, x)
    probabilities = network.predict_proba(x)
    assert (probabilities.shape, probabilities.dtype) == ((rows, 3), dtype)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    assert_same(network.predict(x), network.scores(x).argmax(axis=1))


def test_prediction_memory_is_bounded():
    network = fit_network(y=np.arange(96), hidden=(512,))
    x, _ = make_problem(rows=100_000, dtype=np.float64)
    tracemalloc.start()
    network.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 2**20  # all the scores would take 38 MB, and the hidden layer 200


def test_threads_predict_concurrently():
    network = fit_network(hidden=(200, 100), preprocessing=Standardize())
    inputs = [make_problem(rows=rows, seed=rows)[0] for rows in (1, 3, 50, 900)] * 30
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(network.predict_proba, inputs))
    assert_same(results, [network.predict_proba(x) for x in inputs])


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "int8": lambda x: x.astype(np.int8),
    "list": lambda x: x.tolist(),
    "frame": lambda x: pd.DataFrame(x, columns=list("abcdef")),
    "nullable": lambda x: pd.DataFrame(x).astype("Int64"),
    "csr": scipy.sparse.csr_matrix,
    "coo": scipy.sparse.coo_array,
    "images": lambda x: x.reshape(-1, 2, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_match_a_contiguous_copy(layout):
    x = np.round(X[:, :6])
    given = LAYOUTS[layout](x)
    network, clean = fit_network(given, dtype="float32"), fit_network(x)
    assert_same_networks(network, clean)
    np.testing.assert_allclose(network.scores(given), clean.scores(x), atol=1e-6)


@pytest.mark.parametrize("hidden", [(), (9,), (9, 8)])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_very_sparse_rows(hidden, activation):
    x = scipy.sparse.random(96, 2000, 0.005, "csr", np.float32, random_state=0)
    network = fit_network(x, hidden=hidden, activation=activation)
    np.testing.assert_allclose(network.scores(x), network.scores(x.toarray()), atol=1e-5)
    x.data[0] = np.inf
    with pytest.raises(ValueError, match="inf in row 0"):
        network.predict(x)


def test_a_refitted_step_is_detected():
    network = fit_network(preprocessing=PCA(5))
    network.preprocessing[0].set_params(n_components=2).fit(X)
    with pytest.raises(ValueError, match="fitted again"):
        network.predict(X)


@pytest.mark.parametrize(
    "names",
    [
        np.array([-5, 3, 2**40]),
        np.array([1, 2, 3], np.uint8),
        np.array([0.0, 1.0, 2.0]),
        np.array(["ant", "bée", "cow"]),
        np.array(["ant", "bee", "cow"], object),
        np.array([b"a", b"b", b"\xff"]),
    ],
    ids=lambda names: str(names.dtype),
)
@pytest.mark.parametrize("wrap", [np.asarray, lambda y: y[:, None]])
def test_labels_round_trip(names, wrap, tmp_path):
    network = fit_network(y=wrap(names[Y]))
    assert_same(network.predict(X), names[fit_network().predict(X)])
    network.save(tmp_path / "model")
    assert_same(Network.load(tmp_path / "model").predict(X), network.predict(X))


@pytest.mark.parametrize("kind", ["category", "string", object])
def test_pandas_labels(kind):
    network = fit_network(y=pd.Series(np.array(["a", "b", "c"])[Y], dtype=kind))
    assert network.classes.tolist() == ["a", "b", "c"]
    assert_same_networks(network, fit_network())


def test_one_hot_targets_train_as_labels_do():
    network = fit_network(y=np.eye(3, dtype=bool)[Y], optimizer="sgd")
    np.testing.assert_allclose(network.scores(X), fit_network(optimizer="sgd").scores(X), atol=1e-5)
    assert network.evaluate(X, np.eye(3)[Y]) == pytest.approx(network.evaluate(X, Y))


def test_two_classes_on_one_output():
    y = np.where(Y > 0, "yes", "no")
    network = fit_network(y=y, loss="sigmoid_cross_entropy")
    network.biases[-1][:] = 40
    assert network.weights[-1].shape == (8, 1)
    assert set(network.predict(X)) == {"yes"}
    probabilities = network.predict_proba(X)
    np.testing.assert_allclose(probabilities[:, 0], np.exp(-network.scores(X)[:, 0]), rtol=1e-5)


def test_signed_targets_train_as_0_and_1_do():
    x, y = make_problem("binary_hinge")
    signed = fit_network(x, 2 * y - 1, loss="binary_hinge")
    assert_same_networks(signed, fit_network(x, y, loss="binary_hinge"))
    assert signed.evaluate(x, 2 * y - 1) == signed.evaluate(x, y)


@pytest.mark.parametrize("shape", [(96,), (96, 1), (96, 2)])
def test_numbers_keep_their_shape(shape):
    assert fit_network(y=np.ones(shape), loss="squared_error").predict(X).shape == shape


def test_r2_is_accurate_for_a_large_mean():
    x = X.astype(np.float64)
    network = Network((), loss="squared_error").fit(x, x[:, 0], epochs=0)
    network.weights[0], network.biases[0] = np.eye(7, 1) / 2, [1e9]
    expected = 1 - np.mean((x[:, 0] / 2) ** 2) / x[:, 0].var()
    assert network.evaluate(x, x[:, 0] + 1e9)["r2"] == pytest.approx(expected, abs=1e-6)


def test_preprocessing_is_fitted_once_and_applied_everywhere():
    images = np.random.default_rng(0).integers(256, size=(96, 4, 4), dtype=np.uint8)
    steps = [Center(), Standardize()]
    network = fit_network(images, preprocessing=steps)
    assert not hasattr(steps[0], "n_features_out_")
    center, standardize = network.preprocessing
    prepared = standardize.transform(center.transform(images))
    assert abs(prepared.std(axis=0) - 1).max() < 1e-5
    by_hand = fit_network(prepared)
    assert_same(network.scores(images), by_hand.scores(prepared))
    assert_same_networks(
        network.partial_fit(images[:9], Y[:9]), by_hand.partial_fit(prepared[:9], Y[:9])
    )


def test_reordered_columns_are_refused():
    frame = pd.DataFrame(X)
    with pytest.raises(ValueError, match="columns"):
        fit_network(frame).predict(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="columns"):
        fit_network(frame.iloc[:, ::-1], preprocessing=Standardize().fit(frame))


def test_images_may_be_flattened_later():
    network = fit_network(X[:, :6].reshape(-1, 2, 3), preprocessing=Center())
    assert_same(network.scores(X[:, :6]), network.scores(X[:, :6].reshape(-1, 2, 3)))


def test_prediction_errors():
    frame = pd.DataFrame(X, columns=list("abcdefg"))
    network = fit_network(frame, loss="hinge")
    for x, message in [
        (frame.iloc[:, ::-1], "another order"),
        (X[0], r"x\[None\]"),
        (X[:, :3], r"rows of shape \(7,\)"),
        (X.astype(complex), "real numbers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            network.predict(x)
    with pytest.raises(ValueError, match="no probabilities"):
        network.predict_proba(X)
    with pytest.raises(ValueError, match="hidden cannot change"):
        network.configure(hidden=3)
    with pytest.raises(ValueError, match="no weights yet"):
        Network().predict(X)
    network.weights[0][0, 0] = np.nan
    with pytest.raises(FloatingPointError, match="a weight is not finite"):
        network.predict(X)
