"""Layers for `fastnn.Network`.

A layer is an immutable description that holds no weights, so each use of one object gets weights of
its own. Input widths are inferred, and every layer maps a vector per row to a vector per row.

Examples
--------
>>> from fastnn import Network, layers
>>> block = layers.Residual(
...     [layers.LayerNorm(), layers.Linear(512), layers.Activation("gelu"), layers.Linear(128)]
... )
>>> network = Network([layers.Linear(128), block, block])
"""

from fastnn.layers._base import Layer
from fastnn.layers._containers import Columns, Concatenate, Residual, Sequential
from fastnn.layers._elementwise import Activation, Dropout, Scale
from fastnn.layers._embedding import Embedding
from fastnn.layers._linear import Linear
from fastnn.layers._normalization import BatchNorm, LayerNorm, RMSNorm
from fastnn.layers._periodic import PeriodicEmbedding

__all__ = [
    "Activation",
    "BatchNorm",
    "Columns",
    "Concatenate",
    "Dropout",
    "Embedding",
    "Layer",
    "LayerNorm",
    "Linear",
    "PeriodicEmbedding",
    "RMSNorm",
    "Residual",
    "Scale",
    "Sequential",
]
