"""The periodic embedding of `fastnn.layers.PeriodicEmbedding`."""

from __future__ import annotations

import numpy as np

from fastnn._types import Array

Cache = tuple[Array, Array, Array, Array]


def periodic_embedding(
    x: Array, frequency: Array, phase: Array, weight: Array
) -> tuple[Array, Cache]:
    """Embed each column of `x` as sums of cosines.

    Parameters
    ----------
    x : ndarray of shape (rows, features)
    frequency, phase : ndarray of shape (features, frequencies)
    weight : ndarray of shape (features, frequencies, units)

    Returns
    -------
    y : ndarray of shape (rows, features * units)
    cache : tuple
        For `periodic_embedding_backward`.
    """
    angles = 2 * np.pi * frequency * x[:, :, None] + phase
    y = np.einsum("nfk,fkd->nfd", np.cos(angles), weight)
    return y.reshape(len(x), len(weight) * weight.shape[2]), (x, frequency, angles, weight)


def periodic_embedding_backward(dy: Array, cache: Cache) -> tuple[Array, Array, Array, Array]:
    """Return the gradients (dx, dfrequency, dphase, dweight) for `dy` of the output's shape."""
    x, frequency, angles, weight = cache
    dy = dy.reshape(*x.shape, weight.shape[2])
    dangles = -np.sin(angles) * np.einsum("nfd,fkd->nfk", dy, weight)
    return (
        2 * np.pi * np.einsum("nfk,fk->nf", dangles, frequency),
        2 * np.pi * np.einsum("nfk,nf->fk", dangles, x),
        dangles.sum(axis=0),
        np.einsum("nfk,nfd->fkd", np.cos(angles), dy),
    )
