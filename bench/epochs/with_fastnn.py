"""The epoch through `Network` and through the estimator."""

from typing import Any

import numpy as np

import fastnn
from bench.epochs import Epoch
from bench.harness import Variants


def with_network(case: Epoch, dtype: str, **options: Any) -> Variants:
    x, labels = case.create_data(dtype)
    net = fastnn.Network(case.sizes[1:-1], batch_norm=True, dropout=case.dropout, **options)
    classes = np.arange(case.sizes[-1])
    net.fit(x, labels, epochs=0, classes=classes)
    return [lambda: net.fit(x, labels, epochs=1, batch_size=case.batch)]


def with_estimator(case: Epoch, dtype: str, **options: Any) -> Variants:
    x, labels = case.create_data(dtype)
    model = fastnn.sklearn.MLPClassifier(
        case.sizes[1:-1], batch_norm=True, dropout=case.dropout, batch_size=case.batch, **options
    )
    classes = np.arange(case.sizes[-1])
    return [lambda: model.partial_fit(x, labels, classes=classes)]
