"""The values recorded per epoch. Appending and reading take constant amortized time."""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, float]


class Series(list[float]):
    """A list that knows whether a user has modified it."""

    is_modified = False

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


def _track_modification(method: Callable[..., object]) -> Callable[..., object]:
    def tracked(self: Series, *arguments: object, **keywords: object) -> object:
        self.is_modified = True
        return method(self, *arguments, **keywords)

    return tracked


for _name in (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__"),
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
):
    setattr(Series, _name, _track_modification(getattr(list, _name)))


def _count_references(pool: list[Series], index: int) -> int:
    return sys.getrefcount(pool[index])


_UNSHARED_REFERENCE_COUNT = _count_references([Series()], 0)


class ScheduleHistory(dict[str, list[float]]):
    """The history as a schedule gets it.

    The losses in `loss_name` are comparable from `first_epoch` on: earlier ones were measured on
    other data. `cache` persists between calls, for results that can be recomputed.
    """

    first_epoch: int
    loss_name: str
    cache: dict[object, Any]


class History:
    """A float64 column per quantity, with NaN for the epochs that lack it."""

    def __init__(self, columns: Mapping[str, Iterable[float] | bytes] | None = None) -> None:
        self.columns = {name: array("d", values) for name, values in (columns or {}).items()}
        self.epoch_count = len(self.columns.setdefault("loss", array("d")))
        self._pools: dict[str, list[Series]] = {}
        self._schedule_cache: dict[object, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return History, ({name: v[: self.epoch_count] for name, v in self.columns.items()},)

    def append(self, record: Record) -> None:
        count, columns = self.epoch_count, self.columns
        for name in record:
            if name not in columns:  # a new dict, because other threads may be reading the old one
                self.columns = columns = columns | {name: array("d", [math.nan]) * count}
        for name, values in columns.items():
            if len(values) > count:  # the remains of an interrupted append
                del values[count:]
            values.append(record.get(name, math.nan))
        self.epoch_count = count + 1

    def get_table(self) -> dict[str, list[float]]:
        """Return a list per quantity, which the caller may keep or modify."""
        count = self.epoch_count
        return {name: self._get_series(name, count) for name in self.columns}

    def get_schedule_history(self, first_epoch: int, loss_name: str) -> ScheduleHistory:
        table = ScheduleHistory(self.get_table())
        table.first_epoch, table.loss_name = first_epoch, loss_name
        table.cache = self._schedule_cache
        return table

    def _get_series(self, name: str, count: int) -> Series:
        """Extend an earlier result that its caller has dropped unmodified, if there is one."""
        pool = self._pools.pop(name, [])  # other threads then use a pool of their own
        for index in range(len(pool)):
            is_unshared = _count_references(pool, index) == _UNSHARED_REFERENCE_COUNT
            if is_unshared and not pool[index].is_modified and len(pool[index]) <= count:
                series = pool[index]
                break
        else:
            series = Series()
            pool = [*pool[-1:], series]
        list.extend(series, self.columns[name][len(series) : count])
        self._pools[name] = pool
        return series
