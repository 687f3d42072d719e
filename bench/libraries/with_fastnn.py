"""The workloads through fastnn's public API."""

from collections.abc import Sequence
from typing import Any

import fastnn
from bench.cases import DECAY, DROP_PROB, EPS, Array
from bench.libraries import KernelVariant


def linear(x: Array, w: Array, b: Array, dy: Array) -> list[KernelVariant]:
    def run_step() -> Sequence[Any]:
        y, cache = fastnn.linear_relu_dropout(x, w, b, drop_prob=DROP_PROB, seed=1)
        return y, *fastnn.linear_relu_dropout_backward(dy, cache)

    return [run_step]


def batch_norm(
    x: Array, gamma: Array, beta: Array, mean: Array, var: Array, dy: Array
) -> list[KernelVariant]:
    def run_step() -> Sequence[Any]:
        y, cache = fastnn.batch_norm(
            x, gamma, beta, running_mean=mean, running_var=var, decay=DECAY, eps=EPS
        )
        return y, *fastnn.batch_norm_backward(dy, cache), mean, var

    return [run_step]


def cross_entropy(scores: Array, labels: Array) -> list[KernelVariant]:
    def run_step() -> Sequence[Any]:
        return fastnn.softmax_cross_entropy(scores, labels)

    return [run_step]


def hinge(scores: Array, labels: Array) -> list[KernelVariant]:
    def run_step() -> Sequence[Any]:
        return fastnn.hinge_loss(scores, labels)

    return [run_step]
