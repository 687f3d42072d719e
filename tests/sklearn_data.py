"""Small data sets and helpers for the estimators' tests."""

from contextlib import contextmanager

import joblib
import numpy as np
import pytest

import fastnn.sklearn

ignore_convergence = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

_rng = np.random.default_rng(0)
X = _rng.standard_normal((130, 7))
_signal = X[:, :3] + 0.3 * _rng.standard_normal((130, 3))
WEIGHTS = _rng.uniform(0.1, 3, 130)
TARGETS = {
    "binary": np.where(_signal[:, 0] > 0.5, "yes", "no"),
    "multiclass": 3 * _signal.argmax(axis=1) - 1,
    "multilabel": (_signal > 0).astype(int),
    "regression": _signal[:, 0],
    "multioutput": _signal,
    "poisson": _rng.poisson(np.exp(_signal[:, :2] / 2)),
}
CLASSIFICATION = ("binary", "multiclass", "multilabel")


def make_estimator(task, library=fastnn.sklearn, **changes):
    options = {"hidden_layer_sizes": (9, 5), "random_state": 3, "max_iter": 6, "batch_size": 32}
    options |= {"learning_rate_init": 0.01} | ({"loss": "poisson"} if task == "poisson" else {})
    kind = library.MLPClassifier if task in CLASSIFICATION else library.MLPRegressor
    return kind(**options | changes)


def get_first_call_options(task):
    """What the first `partial_fit` needs."""
    if task not in CLASSIFICATION:
        return {}
    return {"classes": [0, 1, 2] if task == "multilabel" else np.unique(TARGETS[task])}


def flatten_weights(estimator):
    return np.concatenate(estimator.coefs_ + estimator.intercepts_, axis=None)


@contextmanager
def use_dask_backend(directory):
    """Run joblib's tasks on a cluster on loopback, and check that it received some."""
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(directory)}
    with (
        distributed.LocalCluster(n_workers=2, processes=False, protocol="tcp", **local) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        yield
        assert cluster.scheduler.n_tasks > 0
