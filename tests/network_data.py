"""Small problems for `Network`, and comparisons of networks."""

import io

import numpy as np
from helpers import assert_same, draw_normal

from fastnn import Network
from fastnn._training.losses import LOSSES


def make_problem(loss="cross_entropy", rows=96, features=7, outputs=3, dtype=np.float32, seed=0):
    """Inputs, and targets that suit the loss and can be learned."""
    x = draw_normal((rows, features), dtype, seed)
    signal = x @ draw_normal((features, outputs), seed=99) / features**0.5
    family = LOSSES[loss].family
    if family == "classes":
        return x, signal.argmax(axis=1)
    if family == "binary":
        return x, (signal > 0).astype(int)
    return x, (np.round(np.exp(signal)) if loss == "poisson" else signal).astype(dtype)


def serialize(network):
    file = io.BytesIO()
    network.save(file)
    return file.getvalue()


def reload(network):
    return Network.load(io.BytesIO(serialize(network)))


def copy_arrays(network):
    return {name: array.copy() for name, array in network.parameters.items()}


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    assert_same([actual[name] for name in expected], list(expected.values()))


def assert_same_networks(actual, expected):
    assert_same_arrays(actual.parameters, expected.parameters)
    np.testing.assert_equal(actual.history, expected.history)
