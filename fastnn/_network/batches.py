"""The forms in which users pass data: arrays, or a re-iterable source of batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastnn._data.columns import Rows, RowStorage, convert_features
from fastnn._data.tables import ColumnSchema, convert_sample_weight, get_schema
from fastnn._types import Array, Shape

Result = TypeVar("Result")


class Batch(NamedTuple):
    """Validated features and weights. `rows` are those with weight, and `y` is as given."""

    x: RowStorage
    schema: ColumnSchema | None
    y: Any
    target_shape: Shape  # of a row
    sample_weight: Array | None
    rows: Rows


def convert_batch(x: Any, y: Any, sample_weight: ArrayLike | None = None) -> Batch:
    features = convert_features("x", x)
    row_count = int(features.shape[0])
    shape = tuple(y.shape) if hasattr(y, "shape") else np.shape(y)
    if shape[:1] != (row_count,):
        raise ValueError(f"x has {row_count} rows, but y has shape {shape}")
    rows: Rows = row_count
    weights = convert_sample_weight(sample_weight, row_count, allow_zero=True)
    if weights is not None and not weights.all():
        rows = np.flatnonzero(weights)
    return Batch(features, get_schema(x), y, shape[1:], weights, rows)


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of a TypeError or a ValueError."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"{prefix}{error}") from None


def is_batch_source(validation: object) -> bool:
    """Distinguish a source of batches from `(x, y)`, whose first element holds rows of numbers."""
    if not isinstance(validation, (tuple, list)):
        return isinstance(validation, Iterable)
    first = validation[0] if validation else None
    if not (isinstance(first, (tuple, list)) and len(first) in (2, 3)):
        return False
    return len(getattr(first[0], "shape", ())) >= 2


class BatchSource:
    """One batch of arrays, or a re-iterable that yields `(x, y)` or `(x, y, sample_weight)`."""

    def __init__(self, x: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> None:
        self.is_stream = y is None
        if not self.is_stream:
            self._batch = convert_batch(x, y, sample_weight)
            return
        if hasattr(x, "shape") or not (isinstance(x, Iterable) or hasattr(x, "__getitem__")):
            raise TypeError("y is required, unless x is a re-iterable source of (x, y) batches")
        if isinstance(x, Iterator):
            raise TypeError(
                "x is an iterator, which the first pass would exhaust; pass an object whose "
                "__iter__ starts again, or call partial_fit for each batch"
            )
        if sample_weight is not None:
            raise ValueError("a source of batches gives weights as (x, y, sample_weight) batches")
        self._source = x

    def map(self, function: Callable[[Batch], Result]) -> Iterator[Result]:
        """Make one pass. An error names its batch."""
        if not self.is_stream:
            yield function(self._batch)
            return
        for index, item in enumerate(self._source):
            with prefix_errors(f"in batch {index}: "):
                if not (isinstance(item, (tuple, list)) and len(item) in (2, 3)):
                    raise TypeError(
                        f"without y, x must yield (x, y) or (x, y, sample_weight), got {item!r:.80}"
                    )
                result = function(convert_batch(*item))
            yield result
