"""Training on very sparse rows, which are never made dense."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import fastnn


def make_rows(count=150, width=900, dtype=np.float64):
    """Some are empty, and some name a column twice."""
    rng = np.random.default_rng(0)
    starts = np.r_[0, rng.integers(0, 9, count).cumsum()]
    columns = rng.integers(0, 40, starts[-1]) * (width - 1) // 39
    values = rng.standard_normal(starts[-1]).astype(dtype)
    return sparse.csr_array((values, columns, starts), (count, width)), rng.integers(0, 3, count)


def train_network(x, y, hidden=(37, 5), **settings):
    net = fastnn.Network(hidden, optimizer="sgd", learning_rate=0.1, seed=0, **settings)
    net.fit(x, y, epochs=2, batch_size=32, sample_weight=np.arange(len(y)) % 3)
    return np.concatenate(list(net.parameters.values()), axis=None)


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.3},
        {"activation": "tanh", "dropout": 0.3},
        {"activation": "identity", "dropout": 0.3},
        {"activation": "logistic", "batch_norm": True},
        {"input_dropout": 0.2},
        {"hidden": ()},
        {"loss": "hierarchical_softmax"},
        {"loss": "hierarchical_softmax", "hidden": ()},
    ],
    ids=str,
)
def test_steps_are_those_of_the_dense_rows(isa, dtype, settings):
    x, y = make_rows(dtype=dtype)
    close = 1000 * np.finfo(dtype).eps
    expected = train_network(x.toarray(), y, **settings)
    np.testing.assert_allclose(train_network(x, y, **settings), expected, rtol=close, atol=close)


def test_results_are_bitwise_identical_on_any_thread_count():
    x, y = make_rows(width=20_000)
    before, results = fastnn.get_num_threads(), []
    try:
        for threads in (1, 3):
            fastnn.set_num_threads(threads)
            results.append(train_network(x, y))
    finally:
        fastnn.set_num_threads(before)
    np.testing.assert_array_equal(*results)


def test_no_batch_is_made_dense():
    x, y = make_rows(width=100_000)
    net = fastnn.Network(1).fit(x, y, epochs=0)
    tracemalloc.start()
    try:
        net.fit(x, y, epochs=1, batch_size=150)
        assert tracemalloc.get_traced_memory()[1] < 50 * 100_000 * 8
    finally:
        tracemalloc.stop()


def test_bad_entries_are_refused():
    x, y = make_rows()
    x.data[x.indptr[70]] = np.nan
    with pytest.raises(ValueError, match="nan in row 7"):
        train_network(x, y)
    x, y = make_rows()
    net = fastnn.Network(4).fit(x, y, epochs=0)
    x.indices[5] = 900
    with pytest.raises(ValueError, match="indices\\[5\\] = 900 is outside"):
        net.fit(x, y)
