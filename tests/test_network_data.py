"""Tables, labels, malformed sparse input, out-of-core arrays and sources of batches."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import zarr
from helpers import assert_same, draw_normal
from network_data import assert_same_networks, make_problem, reload
from scipy import sparse

from fastnn import Network, schedules
from fastnn._data import dataset
from fastnn.preprocessing import Standardize

X, Y = make_problem(rows=600, features=3)
every_library = pytest.mark.parametrize(
    "make_table", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "pyarrow"]
)


def name_columns(array, order="abc"):
    return {name: array[:, "abc".index(name)] for name in order}


@every_library
@pytest.mark.parametrize("fitted_on_table", ["network", "step"])
def test_reordered_columns_are_refused_in_every_library(make_table, fitted_on_table):
    table = make_table(name_columns(X))
    if fitted_on_table == "network":
        network = Network(4).fit(table, Y, epochs=1)
    else:
        network = Network(4, preprocessing=Standardize().fit(table)).fit(X, Y, epochs=1)
    assert_same(network.scores(table), network.scores(X))
    for each in (network, reload(network)):
        with pytest.raises(ValueError, match="another order"):
            each.predict(make_table(name_columns(X, "cab")))


@every_library
def test_target_columns_and_their_weights_are_matched_by_name(make_table):
    def fit(output_weight):
        network = Network(4, loss="huber", loss_options={"output_weight": output_weight}, seed=0)
        return reload(network.fit(X, make_table(name_columns(X, "ab")), epochs=1))

    network = fit({"b": 3})
    assert_same_networks(network, fit([1, 3]))
    assert network.evaluate(X, make_table(name_columns(X, "ba"))) == network.evaluate(X, X[:, :2])
    with pytest.raises(ValueError, match=r"missing.*'b'"):
        network.evaluate(X, make_table(name_columns(X, "ac")))


@every_library
@pytest.mark.parametrize(
    "values",
    [np.array(["Biscoe"] * 600), np.arange(600).astype("datetime64[us]"), np.where(Y, Y, np.nan)],
    ids=["text", "datetime", "nan"],
)
@pytest.mark.parametrize("preprocessing", [None, Standardize()])
def test_errors_name_the_column(make_table, values, preprocessing):
    with pytest.raises((TypeError, ValueError), match="column 'island'"):
        Network(preprocessing=preprocessing).fit(make_table({"a": X[:, 0], "island": values}), Y)


def test_an_integer_category_column_is_refused():
    with pytest.raises(TypeError, match="column 'code'"):
        Network().fit(pd.DataFrame({"code": pd.Categorical(Y)}), Y)


def test_an_object_array_of_floats_and_booleans_is_its_float_copy():
    values = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0}).values
    first, second = (Network(4, seed=0).fit(x, Y, epochs=1) for x in (values, values.astype(float)))
    assert_same_networks(first, second)


def test_a_series_of_class_weights_is_matched_by_label():
    y = pd.Series(["ok"] * 540 + ["fraud"] * 60)
    weights = 1 / y.value_counts(normalize=True)
    first, second = (
        Network(4, seed=0).fit(X, y, class_weight=given) for given in (weights, dict(weights))
    )
    assert_same_networks(first, second)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        ("binary_hinge", np.where(X > 0, 1, -1)),
        ("sigmoid_cross_entropy", X > 0),
        ("sigmoid_cross_entropy", (X > 0).astype(np.int64).reshape(-1, 3, 1)),
        ("cross_entropy", 2**53 + Y),
        ("cross_entropy", [2**63 + int(label) for label in Y]),
        ("cross_entropy", Y.astype("datetime64[D]")),
    ],
    ids=["signed", "bool", "3-D", "int64", "uint64", "dates"],
)
def test_labels_keep_their_type_and_values(loss, y):
    network = reload(Network(loss=loss, learning_rate=0.03, seed=0).fit(X, y))
    predicted = network.predict(X)
    assert (predicted.dtype, predicted.shape) == (np.asarray(y).dtype, np.shape(y))
    assert np.mean(predicted == np.asarray(y)) > 0.95


def test_prices_are_refused_as_labels():
    prices = np.round(3e5 + 5e4 * X[:, 0]).astype(int)
    with pytest.raises(ValueError, match="squared_error"):
        Network().fit(X, prices)


def test_malformed_sparse_input_is_refused():
    x = sparse.random(600, 300, 0.01, "csr", random_state=0)
    network = Network(4).fit(x, Y, epochs=1)
    x.indptr[5] = 2**30
    for call in (lambda: network.fit(x, Y), lambda: network.predict(x)):
        with pytest.raises(ValueError, match="indptr"):
            call()


@pytest.mark.parametrize("batch_norm", [False, True])
def test_wide_sparse_rows_are_never_dense_even_in_an_error(batch_norm):
    columns = np.arange(600) * 300
    x = sparse.csr_array((np.ones(600, np.float32), columns, np.arange(601)), (600, 200_000))
    tracemalloc.start()
    network = Network(1, batch_norm=batch_norm).fit(x, Y, epochs=1, validation=0.1)
    x.data[599] = np.nan
    with pytest.raises(ValueError, match="nan in row 599, column 179700"):
        network.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6  # dense, they take 480 MB


@pytest.fixture(params=["h5py", "zarr"])
def store_array(request, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "WINDOW_BYTES", 2**21)
    if request.param == "h5py":
        with pytest.importorskip("h5py").File(tmp_path / "data.h5", "w") as file:
            yield lambda array: file.create_dataset(str(len(file)), data=array)
    else:
        yield lambda array: zarr.array(array, chunks=(500, *array.shape[1:]))


def test_out_of_core_arrays_train_like_arrays_in_memory(store_array):
    x = draw_normal((6000, 100), np.float32)

    def fit(x):
        network = Network(8, loss="squared_error", batch_norm=True, seed=0)
        return network.fit(x, x, epochs=1, shuffle=False, validation=0.1)

    stored = store_array(x)
    network, expected = fit(stored), fit(x)
    assert_same_networks(network, expected)
    assert_same(network.predict(stored), expected.predict(x))


def test_a_sorted_out_of_core_array_is_shuffled_in_bounded_memory(store_array):
    x = draw_normal((40_000, 250), np.float32)
    x = x[x[:, 0].argsort()]
    y, stored = x[:, 0] > 0, store_array(x)
    network = Network(8, learning_rate=0.01, preprocessing=Standardize(), seed=0)
    tracemalloc.start()
    network.fit(stored, y, epochs=1, validation=0.05, schedule=schedules.cosine(1, per_step=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert network.history["validation_accuracy"][0] > 0.95


class Batches:
    def __init__(self, *arrays, size=50):
        self.arrays, self.size = arrays, size

    def __iter__(self):
        for start in range(0, len(self.arrays[0]), self.size):
            yield tuple(array[start : start + self.size] for array in self.arrays)


@pytest.mark.parametrize("loss", ["cross_entropy", "hierarchical_softmax", "squared_error"])
@pytest.mark.parametrize("wrap", [Batches, lambda *arrays: list(Batches(*arrays))])
def test_a_source_of_batches_trains_like_the_arrays(loss, wrap):
    x, y = make_problem(loss, rows=600, dtype=np.float64)
    order, weights = np.argsort(y.reshape(600, -1)[:, 0]), 1 + np.arange(600) % 3
    x, y = x[order], y[order]  # the first batch lacks classes

    def fit(*data, **options):
        network = Network(8, loss=loss, batch_norm=True, preprocessing=Standardize(), seed=0)
        options |= {} if loss == "squared_error" else {"class_weight": "balanced"}
        schedule = schedules.cosine(2, warmup=0.5, per_step=True)
        return network.fit(
            *data, epochs=2, batch_size=50, shuffle=False, schedule=schedule, **options
        )

    network = fit(wrap(x, y, weights), validation=wrap(x, y))
    expected = fit(x, y, sample_weight=weights, validation=(x, y))
    np.testing.assert_allclose(network.scores(x), expected.scores(x), atol=1e-7)
    for name, values in expected.history.items():
        assert network.history[name] == pytest.approx(values)
    assert network.evaluate(wrap(x, y)) == pytest.approx(expected.evaluate(x, y))


def test_a_fraction_of_a_reshuffled_source_is_the_same_rows():
    class ShuffledBatches:
        def __iter__(self):
            order = rng.permutation(600)
            return iter(Batches(X[order], order.astype(float)))

    rng, held = np.random.default_rng(0), []
    metric = lambda actual, _: held.append(set(actual)) or 0  # noqa: E731
    Network(4, loss="huber", seed=0).fit(ShuffledBatches(), epochs=2, validation=0.2, metric=metric)
    assert held[0] == held[1]
    assert 90 < len(held[0]) < 150


def test_a_last_batch_of_one_row_does_not_stop_batch_norm():
    network = Network(4, batch_norm=True).fit(Batches(X[:101], Y[:101]), epochs=2)
    assert network._model.counters[0] == 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter(Batches(X, Y)), "iterator"),
        (X, "y is required"),
        ([], "no rows"),
        ([X], "in batch 0.*must yield"),
        ([(X, Y), (X[:, :2], Y)], "in batch 1.*shape"),
        ([(X, Y), (X * np.nan, Y)], "in batch 1.*nan in row 0"),
        (Batches(X[:9], Y[:9], size=1), "two rows"),
    ],
)
def test_bad_sources_are_refused(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Network(4, batch_norm=True).fit(source)


def test_an_interrupt_does_not_start_another_pass_over_the_source():
    class InterruptedBatches(Batches):
        pass_count = 0

        def __iter__(self):
            self.pass_count += 1
            yield from super().__iter__()
            if self.pass_count == 2:  # the first pass counts the rows
                raise KeyboardInterrupt

    network, source = Network(4, batch_norm=True).fit(X, Y, epochs=1), InterruptedBatches(X, Y)
    with pytest.raises(KeyboardInterrupt):
        network.fit(source)
    assert source.pass_count == 2
