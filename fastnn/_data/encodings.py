"""How one column of a table becomes network inputs, and how that is chosen from training data."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from fastnn._data.cells import (
    SECONDS_PER_DAY,
    AmbiguousDateError,
    NumberKind,
    detect_day_first,
    detect_kind,
    get_category_key,
    get_numeric_value,
    is_empty,
    normalize_text,
    parse_quantity,
)
from fastnn._data.raw_columns import (
    RawColumn,
    factorize_column,
    has_category_dtype,
    read_quantities,
)
from fastnn._ops.scalars import FLOAT_MAX, FLOAT_MIN
from fastnn._types import Array

CLIP_LIMIT = 3.0  # interquartile ranges; the asymptote of the smooth clipping
QUANTILE_COUNT = 48
# More knots, in interquartile ranges from the median. They extend beyond the fitted values.
TAIL_KNOTS = np.array([-64, -16, -8, -4, -3, -2, -1, 1, 2, 3, 4, 8, 16, 64])
MAX_KNOT = FLOAT_MAX / 2  # no difference of two knots overflows
DATE_PERIODS = (SECONDS_PER_DAY, 7 * SECONDS_PER_DAY, 365.2425 * SECONDS_PER_DAY)
MAX_ONE_HOT_LEVELS = 8
MIN_LEVEL_COUNT = 2  # rows; rarer categories share the encoding of unseen ones
MAX_LEVELS = 200_000
# Spellings that differ in letter case are separate categories, such as the genotypes AA and Aa, if
# each has this many rows, and this fraction of the rows of all those spellings.
MIN_SPELLING_COUNT, MIN_SPELLING_FRACTION = 10, 0.05
# What pandas reads as a missing value, and polars as text.
MISSING_VALUE_KEYS = frozenset(["na", "n/a", "#n/a", "<na>", "nan", "null", "none"])


class NumberFeature(NamedTuple):
    """`np.interp(value, knots, outputs)`, or 0 for a missing value. The knots strictly increase.

    With a `period`, the value is first reduced to `value - floor(value / period) * period`.
    """

    period: float
    knots: tuple[float, ...]
    outputs: tuple[float, ...]
    is_continuous: bool  # it has more than two distinct values

    def map_array(self, values: Array) -> Array:
        with np.errstate(invalid="ignore"):
            mapped = np.interp(_reduce_values(values, self.period), self.knots, self.outputs)
        return np.where(np.isnan(mapped), 0, mapped)

    def compute_segments(self) -> list[tuple[float, float, float]]:
        """Return (slope, knot, output) before the first knot, and from each knot on."""
        slopes = [*(np.diff(self.outputs) / np.diff(self.knots)).tolist(), 0.0]
        return [(0.0, 0.0, self.outputs[0]), *zip(slopes, self.knots, self.outputs, strict=True)]


@dataclass(frozen=True)
class NumberEncoding:
    """A number, a date as seconds since 1970 (UTC), or a duration in seconds."""

    kind: NumberKind
    features: tuple[NumberFeature, ...]
    has_missing_flag: bool
    day_first: bool | None = None  # for dates spelled like 01/02/2024

    def read_values(self, description: str, column: RawColumn) -> Array:
        """Return float64 values, with NaN for missing ones."""
        quantities = read_quantities(column)
        if quantities is not None and quantities[0] == self.kind:
            return quantities[1]
        values, codes = factorize_column(description, column)
        day_first = self.day_first
        if self.kind == "date" and day_first is None:
            day_first = _find_day_first(values)
        return _parse_values(description, values, self.kind, day_first)[codes]


@dataclass(frozen=True)
class CategoryEncoding:
    """The index of a cell's key (`get_category_key`) in `levels`, or `len(levels)` if unknown.

    The key of a missing value is "". Few levels are one-hot encoded, with zeros for an unknown one.
    A level that is not a key, because it has capitals, matches only that spelling.
    """

    kind: ClassVar[str] = "category"
    levels: tuple[str, ...]

    @property
    def is_one_hot(self) -> bool:
        return len(self.levels) <= MAX_ONE_HOT_LEVELS

    @cached_property
    def indices(self) -> dict[str | float | None, int]:
        """By key, and by numeric value: CSV readers differ on "007", 7 and 7.0, or "true" and 1."""
        indices: dict[str | float | None, int] = {}
        if "" in self.levels:
            indices = dict.fromkeys(MISSING_VALUE_KEYS, self.levels.index(""))
        for index, level in enumerate(self.levels):
            indices[level] = index
            if (number := get_numeric_value(level)) is not None:
                indices[number] = len(self.levels) if number in indices else index
        return indices

    def find_index(self, value: object) -> int:
        indices = self.indices
        if isinstance(value, str) and (index := indices.get(value.strip())) is not None:
            return index
        key = get_category_key(value)
        index = indices.get(key)
        if index is None:
            index = indices.get(normalize_text(key))
        return indices.get(get_numeric_value(key), len(self.levels)) if index is None else index

    def read_indices(self, description: str, column: RawColumn) -> Array:
        values, codes = factorize_column(description, column)
        indices: Array = np.fromiter(map(self.find_index, values), np.int64, len(values))[codes]
        return indices


Encoding: TypeAlias = NumberEncoding | CategoryEncoding


def _reduce_values(values: Array, period: float) -> Array:
    return values % period if period else values


def fit_encoding(
    description: str, column: RawColumn, weights: Array | None, is_categorical: bool
) -> Encoding | None:
    """Choose a column's encoding. Return None for a constant or a text identifier."""
    is_categorical = is_categorical or has_category_dtype(column)
    if not is_categorical and (quantities := read_quantities(column)):
        is_categorical = _are_long_codes(description, column, *quantities)
        if not is_categorical:
            return _fit_numbers(*quantities, weights, None)
    values, codes = factorize_column(description, column)
    counts = np.bincount(codes).tolist()
    kind = None if is_categorical else _infer_kind(values, counts)
    if kind is None:
        return _fit_categories(values, counts)
    day_first = _find_day_first(values) if kind == "date" else None
    advice = ", or list the column in categorical_features"
    numbers = _parse_values(description, values, kind, day_first, advice)
    if kind == "number" and any(map(_is_zero_padded, values)):  # codes, such as postal codes
        return _fit_categories(values, counts)
    return _fit_numbers(kind, numbers[codes], weights, day_first)


def _are_long_codes(description: str, column: RawColumn, kind: NumberKind, values: Array) -> bool:
    """Whether the column holds integers of which float64 would merge at least half."""
    if kind != "number" or not (abs(values) >= 2**53).any(where=np.isfinite(values)):
        return False
    return len(factorize_column(description, column)[0]) >= 2 * len(np.unique(values))


def _is_zero_padded(value: object) -> bool:
    return isinstance(value, str) and len(value) > 2 and value[0] == "0" and value.isdigit()


def _infer_kind(values: Sequence[object], counts: Sequence[int]) -> NumberKind | None:
    """Return the kind of most non-empty rows, or of nearly all distinct values."""
    row_counts: Counter[NumberKind | None] = Counter()
    value_counts: Counter[NumberKind | None] = Counter()
    for value, count in zip(values, counts, strict=True):
        if not is_empty(value):
            kind = detect_kind(value)
            row_counts[kind] += count
            value_counts[kind] += 1
    for kind, row_count in row_counts.items():
        is_majority = 2 * row_count > row_counts.total()
        if kind and (is_majority or value_counts[kind] >= 0.9 * value_counts.total()):
            return kind
    return None


def _find_day_first(values: Sequence[object]) -> bool | None:
    return next((order for order in map(detect_day_first, values) if order is not None), None)


def _parse_values(
    description: str,
    values: Sequence[object],
    kind: NumberKind,
    day_first: bool | None,
    advice: str = "",
) -> Array:
    numbers = np.empty(len(values))
    for index, value in enumerate(values):
        try:
            numbers[index] = parse_quantity(value, kind, day_first)
        except ValueError as error:
            raise make_cell_error(description, value, kind, error, advice) from None
    return numbers


def make_cell_error(
    description: str, value: object, kind: NumberKind, cause: ValueError, advice: str = ""
) -> ValueError:
    remedy = "Replace it by an empty cell or a plain value (such as 1234.5 or 2024-02-01)"
    if isinstance(cause, AmbiguousDateError):
        remedy = "Parse the column as dates first, or spell them like 2024-02-01"
    return ValueError(f"{description} holds {kind}s, but {value!r:.80} {cause}. {remedy}{advice}")


def _sum_counts(keys: Sequence[str], counts: Sequence[int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for key, count in zip(keys, counts, strict=True):
        totals[key] += count
    return totals


def _separate_spellings(
    values: Sequence[object], counts: Sequence[int], keys: Sequence[str], key_counts: Counter[str]
) -> list[str]:
    """Return each value's key, or its spelling if the key has several frequent spellings."""
    spellings = [v.strip() if isinstance(v, str) else k for v, k in zip(values, keys, strict=True)]
    spelling_counts, frequent = _sum_counts(spellings, counts), defaultdict(set)
    for key, spelling in zip(keys, spellings, strict=True):
        min_count = max(MIN_SPELLING_COUNT, MIN_SPELLING_FRACTION * key_counts[key])
        is_word = key not in MISSING_VALUE_KEYS and get_numeric_value(key) is None
        if is_word and spelling_counts[spelling] >= min_count:
            frequent[key].add(spelling)
    separate = {spelling for group in frequent.values() if len(group) > 1 for spelling in group}
    return [s if s in separate else key for s, key in zip(spellings, keys, strict=True)]


def _fit_categories(values: Sequence[object], counts: Sequence[int]) -> CategoryEncoding | None:
    keys = list(map(get_category_key, values))
    key_counts = _sum_counts(keys, counts)
    if len(key_counts) < len(keys):
        key_counts = _sum_counts(_separate_spellings(values, counts, keys, key_counts), counts)
    frequent = sorted(
        (-count, key) for key, count in key_counts.items() if count >= MIN_LEVEL_COUNT
    )
    if len(key_counts) < 2 or not frequent:
        return None
    return CategoryEncoding(tuple(sorted(key for _, key in frequent[:MAX_LEVELS])))


def _fit_numbers(
    kind: NumberKind, values: Array, weights: Array | None, day_first: bool | None
) -> NumberEncoding | None:
    has_missing_flag = 0 < np.isnan(values).sum() < len(values)
    is_used = np.isfinite(values)
    # So few values have no tails, so an infinity would be encoded like the nearest of them.
    if kind == "number" and np.isinf(values).any() and len(np.unique(values[is_used])) <= 2:
        is_used = ~np.isnan(values)
    values, weights = values[is_used], None if weights is None else weights[is_used]
    periods = [0.0] if len(values) else []
    if kind == "date" and periods:
        periods += [period for period in DATE_PERIODS if np.ptp(values) > period]
    features = (_fit_feature(_reduce_values(values, period), weights, period) for period in periods)
    varying = tuple(feature for feature in features if feature)
    if not (varying or has_missing_flag):
        return None
    return NumberEncoding(kind, varying, bool(has_missing_flag), day_first)


def _fit_feature(values: Array, weights: Array | None, period: float) -> NumberFeature | None:
    """Return the sum of a value's rank and its robustly scaled, smoothly clipped magnitude.

    The rank resolves dense regions, and the magnitude keeps distances and extrapolates. The median
    maps to 0.
    """
    values = np.clip(values, -MAX_KNOT, MAX_KNOT)
    if weights is None:
        distinct, counts = np.unique(values, return_counts=True)
    else:
        distinct, inverse = np.unique(values, return_inverse=True)
        counts = np.bincount(inverse, weights)
    if len(distinct) < 2:
        return None
    first, center, third = _find_quantiles(distinct, counts, np.array([0.25, 0.5, 0.75]))
    if len(distinct) == 2:
        levels = (0.0, 1.0) if center == distinct[0] else (-1.0, 0.0)
        return NumberFeature(period, tuple(distinct.tolist()), levels, False)
    scale = third - first
    if scale == 0:  # most values are equal, so the others set the scale
        distances = abs(distinct - center)
        order = distances.argsort()[1:]
        scale = _find_quantiles(distances[order], counts[order], np.array(0.5))
    quantiles = _find_quantiles(distinct, counts, np.linspace(0, 1, QUANTILE_COUNT + 1))
    neighbors = distinct[
        np.clip(distinct.searchsorted(center) + np.array([-1, 1]), 0, len(distinct) - 1)
    ]
    with np.errstate(over="ignore"):
        tails = np.clip(center + scale * TAIL_KNOTS, -MAX_KNOT, MAX_KNOT)
        knots = np.unique(np.concatenate([quantiles, neighbors, tails]))
        knots = knots[np.append(True, np.diff(knots) >= FLOAT_MIN)]  # keeps the slopes finite
        scaled = np.clip((knots - center) / scale, -1e6, 1e6)
    ranks = (counts.cumsum() - counts / 2) / counts.sum()
    ranks = np.interp(knots, distinct, ranks) - ranks[distinct.searchsorted(center)]
    outputs = ranks + scaled / np.sqrt(1 + (scaled / CLIP_LIMIT) ** 2) / 2
    return NumberFeature(
        period, tuple(knots.tolist()), tuple(np.nan_to_num(outputs).tolist()), True
    )


def _find_quantiles(ordered: Array, counts: Array, fractions: Array) -> Array:
    totals = counts.cumsum()
    return np.asarray(ordered[totals[:-1].searchsorted(totals[-1] * fractions, "right")])
