"""The workloads in NumPy, tuned by hand: in place, with few temporaries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.cases import DECAY, EPS, KEEP_SCALE, Array
from bench.libraries import DROP_THRESHOLD, KernelVariant, expand_channels, get_reduction_axes


def linear(x: Array, w: Array, b: Array, dy: Array) -> list[KernelVariant]:
    generator = np.random.SFC64(0)
    scale = x.dtype.type(KEEP_SCALE)

    def manual() -> Sequence[Any]:
        y = x @ w
        y += b
        bits = generator.random_raw(-(-y.size // 4)).view(np.uint16)[: y.size]
        kept = bits.reshape(y.shape) >= DROP_THRESHOLD
        kept &= y > 0
        dz = kept * scale
        y *= dz
        dz *= dy
        return y, dz @ w.T, x.T @ dz, dz.sum(0)

    return [manual]


def batch_norm(
    x: Array, gamma: Array, beta: Array, mean: Array, var: Array, dy: Array
) -> list[KernelVariant]:
    ndim, axes, count = x.ndim, get_reduction_axes(x.ndim), x.size // len(gamma)
    letters = "ncdhw"[:ndim]
    channel_dot = f"{letters},{letters}->c"

    def manual() -> Sequence[Any]:
        batch_mean = x.sum(axes) / count
        centered = x - expand_channels(batch_mean, ndim)
        batch_var = np.einsum(channel_dot, centered, centered) / count
        mean[:] = DECAY * mean + (1 - DECAY) * batch_mean
        var[:] = DECAY * var + (1 - DECAY) * count / (count - 1) * batch_var
        inverse_std = 1 / np.sqrt(batch_var + EPS)
        channel_scale = expand_channels(gamma * inverse_std, ndim)
        y = centered * channel_scale
        y += expand_channels(beta, ndim)

        dbeta = dy.sum(axes)
        dgamma = np.einsum(channel_dot, dy, centered) * inverse_std
        dx = centered
        dx *= expand_channels(dgamma * inverse_std / -count, ndim)
        dx += dy
        dx -= expand_channels(dbeta / count, ndim)
        dx *= channel_scale
        return y, dx, dgamma, dbeta, mean, var

    return [manual]


def cross_entropy(scores: Array, labels: Array) -> list[KernelVariant]:
    count, rows = len(labels), np.arange(len(labels))

    def manual() -> Sequence[Any]:
        grad = scores - scores.max(1, keepdims=True)
        label_scores = grad[rows, labels]
        np.exp(grad, out=grad)
        row_sums = np.einsum("nc->n", grad)  # faster than sum on short rows
        grad *= (1 / count / row_sums)[:, None]
        grad[rows, labels] -= 1 / count
        return (np.log(row_sums) - label_scores).sum() / count, grad

    return [manual]


def hinge(scores: Array, labels: Array) -> list[KernelVariant]:
    count, rows = len(labels), np.arange(len(labels))
    row_scale = scores.dtype.type(1 / count)

    def manual() -> Sequence[Any]:
        margins = scores - (scores[rows, labels] - 1)[:, None]
        margins[rows, labels] = 0
        grad = (margins > 0) * row_scale
        loss = np.vdot(margins, grad)
        grad[rows, labels] = -np.einsum("nc->n", grad)
        return loss, grad

    return [manual]
