"""State that must not outlive its call or its fit, and use from several threads and processes."""

import copy
import pickle
import sys
import threading
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from fresh_python import get_python_output, posix_only
from helpers import assert_same, draw_normal
from network_data import assert_same_networks, make_problem, reload, serialize

from fastnn import Network, layers, schedules
from fastnn._training.history import History
from fastnn.preprocessing import Standardize
from fastnn.sklearn import MLPRegressor

X, Y = make_problem(rows=1000)


def interrupt_mid_epoch(network, x, y):
    """Raise KeyboardInterrupt between two native calls of the next epoch."""
    call_count = 0

    def compute_factors(epochs):
        nonlocal call_count
        call_count += 1
        if call_count == 3:  # the first call is for the history
            raise KeyboardInterrupt
        return 1

    with pytest.raises(KeyboardInterrupt):
        network.fit(x, y, batch_size=1, schedule=schedules.StepSchedule(compute_factors))
    assert 0 < network._model.counters[1] < len(x)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("loss", ["cross_entropy", "squared_error"])
@pytest.mark.parametrize("cause", ["nan", "divergence"])
def test_a_failed_call_changes_no_byte_of_the_saved_model(method, loss, cause):
    x, y = make_problem(loss, rows=300)
    network = Network(8, loss=loss, batch_norm=True, ema_decay=0.9, preprocessing=Standardize())
    network.partial_fit(x[:200], y[:200], sample_weight=np.arange(200))
    x, y = x[200:].copy(), y[200:] * (1000 if loss == "squared_error" else 1)
    if cause == "nan":
        x[50, 2] = np.nan
    else:
        network.configure(learning_rate=1e30)
    options = {"validation": 0.2, "patience": 3, "schedule": schedules.plateau()}
    options = options if method == "fit" else {}
    before = serialize(network)
    with pytest.raises((ValueError, FloatingPointError)):
        getattr(network, method)(x, y, batch_size=8, sample_weight=np.full(100, 3), **options)
    assert serialize(network) == before
    assert_same_networks(reload(network), network)


@pytest.mark.parametrize("is_same_data", [True, False])
def test_only_the_same_data_finishes_an_interrupted_epoch(is_same_data):
    network = Network((128, 128), seed=0).fit(X, Y, epochs=0)
    interrupt_mid_epoch(network, X, Y)
    network = reload(network)
    steps = network._model.counters[0]
    x, y = (X, Y) if is_same_data else make_problem(rows=1000, seed=1)
    network.fit(x, y, epochs=1, batch_size=1)
    assert network._model.counters[0] == (1000 if is_same_data else steps + 1000)


@pytest.mark.parametrize("first_validation", [None, 0.2])
def test_plateau_follows_the_loss_of_this_fit(first_validation):
    x, schedule = draw_normal((2000, 4), np.float32), schedules.plateau(2, 0.1)
    network = Network(32, loss="squared_error", learning_rate=0.01, seed=0)
    network.fit(x, x[:, 0], epochs=30, schedule=schedule, validation=first_validation)
    network.fit(x, 3 * x[:, 1], epochs=60, schedule=schedule)
    assert network.history["learning_rate"][30:33] == [0.01] * 3
    assert network.evaluate(x, 3 * x[:, 1])["r2"] > 0.995


def test_plateau_continues_across_fits_and_files_on_the_same_data():
    options = {"schedule": schedules.plateau(1), "validation": 0.2}
    whole = Network(32, learning_rate=0.2, seed=0).fit(X, Y, epochs=12, **options)
    pieces = Network(32, learning_rate=0.2, seed=0)
    for _ in range(12):
        pieces = reload(pieces.fit(X, Y, epochs=1, **options))
    assert whole.history["learning_rate"][-1] < 0.1
    assert_same_networks(pieces, whole)


def test_early_stopping_ends_on_the_lowest_loss_whatever_min_delta():
    validation = X[800:], Y[800:]
    network = Network(8, seed=0).fit(
        X[:800], Y[:800], epochs=99, validation=validation, patience=3, min_delta=0.2
    )
    assert len(network.history["loss"]) < 99
    assert network.evaluate(*validation)["loss"] == min(network.history["validation_loss"])


def test_a_second_fit_with_early_stopping_keeps_better_starting_weights():
    y = np.where(np.arange(200) % 3, Y[:200], 0)
    options = {"epochs": 500, "validation": (X[100:200], y[100:]), "patience": 10}
    network = Network(64, learning_rate=0.02, seed=0).fit(X[:100], y[:100], **options)
    first_loss = network.evaluate(*options["validation"])["loss"]
    network.configure(learning_rate=0.5).fit(X[:100], y[:100], **options)
    assert min(network.history["validation_loss"][-10:]) > first_loss
    assert network.evaluate(*options["validation"])["loss"] == first_loss


def test_a_long_history_is_saved_as_a_tensor():
    network = Network(4).fit(X, Y, epochs=1)
    network._model.history = History({"loss": np.arange(1.8e6).tobytes()})
    assert int.from_bytes(serialize(network)[:8], "little") < 10_000
    assert reload(network).history["loss"][-1] == 1.8e6 - 1


def test_history_is_a_snapshot_that_the_caller_may_modify():
    network = Network(4).fit(X, Y, epochs=2)
    kept = network.history
    network.history["loss"].reverse()
    network.fit(X, Y, epochs=1, validation=0.1)
    assert len(kept["loss"]) == 2
    assert network.history["loss"][:2] == kept["loss"]
    assert np.isnan(network.history["validation_loss"]).tolist() == [True, True, False]
    assert type(pickle.loads(pickle.dumps(kept))["loss"]) is list


def test_the_memory_of_an_epoch_does_not_grow_with_the_history():
    """Time is not measured, but a scan or a copy of the history would allocate."""
    network = Network(4).fit(X[:8], Y[:8], epochs=1)
    losses = np.linspace(9, 8, 100_000).tobytes()
    network._model.history = History({"loss": losses, "learning_rate": losses})
    options = {"epochs": 1, "schedule": schedules.plateau(), "callback": lambda n, _: n.history}
    for _ in range(3):
        network.fit(X[:8], Y[:8], **options)
    tracemalloc.start()
    network.fit(X[:8], Y[:8], **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize("kind", ["tree", "embedding"])
def test_a_small_piece_saves_and_restores_only_the_rows_in_use(kind):
    x, y = np.abs(np.round(20 * X[:16, :2])), np.arange(16)
    if kind == "tree":
        network = Network(16, loss="hierarchical_softmax", tree="balanced", seed=0)
        network.partial_fit(x, y, classes=np.arange(50_000))
    else:
        network = Network([layers.Embedding(50_000, 16), layers.Linear(16)]).partial_fit(x, y)
    tracemalloc.start()
    network.partial_fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000
    before, x[-1] = serialize(network), np.nan
    with pytest.raises(ValueError, match="row 15"):
        network.partial_fit(x, y, batch_size=2, shuffle=False)
    assert serialize(network) == before


def test_prediction_with_many_classes_needs_bounded_memory():
    network = Network(4).fit(X[:256], np.arange(256), epochs=0, classes=np.arange(300_000))
    tracemalloc.start()
    network.predict(X[:256])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # all scores take 307 MB


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_second_fit_at_the_same_time_is_refused(method):
    errors = []

    def fit_again():
        try:
            getattr(network, method)(X, Y)
        except RuntimeError as error:
            errors.append(error)

    def run_in_thread(network, record):
        thread = threading.Thread(target=fit_again)
        thread.start()
        thread.join()

    network = Network(4, seed=0)
    network.fit(X, Y, epochs=2, callback=run_in_thread)
    assert len(errors) == 2
    assert_same_networks(network, Network(4, seed=0).fit(X, Y, epochs=2))


@pytest.mark.parametrize("kind", ["network", "estimator"])
def test_reads_during_training_see_whole_steps(kind):
    x, y = make_problem("squared_error", rows=32, features=200)
    if kind == "network":
        model = Network((200, 200), loss="squared_error", seed=0).partial_fit(x, y)
        readers = [lambda m: m, reload, copy.deepcopy]
    else:
        model = MLPRegressor(hidden_layer_sizes=(200, 200), random_state=0).partial_fit(x, y)
        readers = [lambda m: m, MLPRegressor.to_network, copy.deepcopy]
    model_copy = copy.deepcopy(model)
    expected = {model_copy.predict(x).tobytes()}
    expected |= {model_copy.partial_fit(x, y).predict(x).tobytes() for _ in range(150)}
    thread = threading.Thread(target=lambda: [model.partial_fit(x, y) for _ in range(150)])
    thread.start()
    results = []
    while thread.is_alive():
        results += [read(model).predict(x).tobytes() for read in [*readers[:1] * 9, *readers]]
    assert len(set(results)) > 1
    assert set(results) <= expected


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, TimeoutError])
def test_an_exception_at_any_call_leaves_a_consistent_network(error_type):
    """A signal handler can raise wherever a Python function starts."""
    x, y = make_problem("squared_error", rows=16)
    network = Network(4, loss="squared_error", batch_norm=True, seed=0).fit(x, y, epochs=1)
    for call_index in range(1000):
        remaining = iter(range(call_index))

        def raise_at_call(frame, event, argument, remaining=remaining):
            is_in_fastnn = "fastnn" in frame.f_globals["__name__"]
            if event == "call" and is_in_fastnn and next(remaining, None) is None:
                raise error_type

        network.scores(x)
        sys.setprofile(raise_at_call)
        try:
            with suppress(error_type):
                network.fit(x, y, epochs=1, batch_size=8)
        finally:
            sys.setprofile(None)
        if next(remaining, None) is not None:
            break
        assert_same(network.scores(x), reload(network).scores(x))
    assert 50 < call_index < 999


@posix_only
def test_a_fit_has_no_side_effects_on_the_process():
    code = """
        import multiprocessing, sys, threading
        from network_data import make_problem
        from fastnn import Network
        for progress in (None, True):
            Network(4).fit(*make_problem(), progress=progress)
        multiprocessing.set_start_method("spawn")
        sys.stderr = None
        for progress in (None, True):
            Network(4).fit(*make_problem(), progress=progress)
        print(threading.active_count())
    """
    assert get_python_output(code) == "1"


@posix_only
@pytest.mark.no_sanitizer
def test_a_child_forked_beside_a_fit_can_use_the_network():
    code = """
        import os, signal, threading
        from network_data import make_problem
        from fastnn import Network
        x, y = make_problem(rows=500)
        network, is_done = Network(64).fit(x, y, epochs=1), threading.Event()
        options = {"epochs": 10**6, "progress": True, "callback": lambda *_: is_done.is_set()}
        thread = threading.Thread(target=network.fit, args=(x, y), kwargs=options)
        thread.start()
        while len(network.history["loss"]) < 3:
            is_done.wait(0.01)
        statuses = []
        for _ in range(10):
            if (pid := os.fork()) == 0:
                signal.alarm(30)
                network.fit(x, y, epochs=1).predict(x)
                os._exit(0)
            statuses.append(os.waitpid(pid, 0)[1])
        is_done.set()
        print(set(statuses))
    """
    assert get_python_output(code) == "{0}"
