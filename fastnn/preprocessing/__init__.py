"""Steps that are fitted on training data and then applied to any data.

Each has `fit`, `partial_fit`, `transform`, `fit_transform` and `inverse_transform`, and works in a
scikit-learn `Pipeline`.
"""

from fastnn.preprocessing._pca import PCA
from fastnn.preprocessing._scalers import Center, MaxAbs, Standardize
from fastnn.preprocessing._state import dump_step, restore_step
from fastnn.preprocessing._step import NotFittedError, Step

__all__ = [
    "PCA",
    "Center",
    "MaxAbs",
    "NotFittedError",
    "Standardize",
    "Step",
    "dump_step",
    "restore_step",
]
