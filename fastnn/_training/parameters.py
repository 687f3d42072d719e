"""A model's arrays: the trained ones, their averages, and the public ones that users see."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from fastnn._graph.memory import copy_aligned
from fastnn._ops.arrays import as_numeric_array, make_shape_error
from fastnn._training.locks import StepLock
from fastnn._types import Array

AVERAGE_PREFIX = "average."
ALIGNMENT = 64  # bytes
MAX_PACKED_SIZE = 2**15  # elements

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Reparameterization(Protocol):
    """An invertible map from some trained arrays to the public arrays of the same names."""

    @property
    def names(self) -> Collection[str]: ...

    def write_public(self, trained: Mapping[str, Array], public: Mapping[str, Array]) -> None: ...

    def write_trained(self, trained: Mapping[str, Array], public: Mapping[str, Array]) -> None: ...


class ViewOwner:
    """The base of an array that a user holds, so it lives exactly as long as any view of that."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__


class ParameterStore:
    """Arrays by name, which training changes while other threads predict and users write.

    The optimizer updates `arrays`, and `averages` follow them. `effective` has the average where
    there is one. `public` is `effective` after the reparameterization: prediction reads it, and
    users get views of it. All access goes through `read` and `write`.

    `version` changes with each write, and is None until the next read. `layout` changes when an
    array is replaced by another object.
    """

    def __init__(
        self,
        arrays: Mapping[str, Array],
        averages: Mapping[str, Array] | None = None,
        reparameterization: Reparameterization | None = None,
        derived: Mapping[str, Array] | None = None,
    ) -> None:
        self.arrays, self.averages = copy_arrays(arrays), copy_arrays(averages or {})
        self.reparameterization = reparameterization
        names = reparameterization.names if reparameterization else ()
        self._derived = copy_arrays(derived or {name: arrays[name] for name in names})
        self._is_stale, self._is_writing = derived is None, False
        self._baselines: dict[str, Array] = {}  # copies that reveal users' writes
        self._view_owners: weakref.WeakSet[ViewOwner] = weakref.WeakSet()
        self.has_user_values = False  # in arrays that differ from the trained ones
        self.lock = StepLock()
        self.version: object = None
        self._update_layout()

    def __reduce__(self) -> tuple[object, tuple[Any, ...]]:
        # The constructor copies, because joblib may deliver read-only, memory-mapped arrays.
        self.synchronize()
        return ParameterStore, (self.arrays, self.averages, self.reparameterization, self._derived)

    def __copy__(self) -> ParameterStore:
        with self.lock.get_for_reading():
            return ParameterStore(*self.__reduce__()[1])

    @property
    def has_views(self) -> bool:
        return len(self._view_owners) > 0

    def read(
        self,
        function: Callable[Arguments, Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Call `function` on the weights of one whole step. It locks only if a write interferes."""
        if (version := self.version) is not None:
            try:
                result = function(*arguments, **keywords)
                if self.version is version:
                    return result
            except Exception:
                if self.version is version:
                    raise
        with self.lock.get_for_reading():
            self._publish()
            if self.version is None and not self._is_writing:
                self.version = object()
            return function(*arguments, **keywords)

    def write(
        self,
        function: Callable[Arguments, Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Call `function`, which changes `arrays` or `averages`."""
        with self.lock.get_for_writing():
            if self._baselines:
                self._absorb_user_writes()
            # Caches are invalidated first, so an exception from a signal handler leaves none stale.
            self._is_writing = self._is_stale = True
            self.version = None
            try:
                return function(*arguments, **keywords)
            finally:
                self._is_writing = False
                if self._baselines:
                    self._publish()
                    for name, baseline in self._baselines.items():
                        baseline[...] = self.public[name]

    def update(
        self,
        function: Callable[Arguments, object],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> None:
        """Call `function`, which changes no array, but something else that readers depend on."""
        with self.lock.get_for_writing():
            self.version = None
            function(*arguments, **keywords)

    def synchronize(self) -> None:
        """Bring the trained and the public arrays up to date with each other."""
        with self.lock.get_for_reading():
            self._absorb_user_writes()
            self._publish()

    def absorb_user_writes(self) -> None:
        """Bring the trained arrays up to date with writes to the public ones."""
        if self._baselines:
            with self.lock.get_for_reading():
                self._absorb_user_writes()

    def create_view(self, name: str) -> Array:
        """Return a public array for a user, who may write to it at any time."""
        with self.lock.get_for_reading():
            self._publish()
            self.version, array = None, self.public[name]
            if array is not self.arrays[name] and name not in self._baselines:
                self._baselines[name] = array.copy()
            owner = ViewOwner(array)
            self._view_owners.add(owner)
            return np.asarray(owner)

    def assign(self, values: Mapping[str, object]) -> None:
        """Set public arrays. As with assignment in Python, existing views keep the old values."""
        with self.lock.get_for_writing():
            self.synchronize()
            converted = {}
            for name, value in values.items():
                old, new = self.public[name], as_numeric_array(name, value)
                if new.shape != old.shape:
                    raise make_shape_error(name, new, old.shape)
                if new.__array_interface__ != old.__array_interface__:  # else `weights[0] *= 2`
                    converted[name] = copy_aligned(new, old.dtype)
            self.version = None
            viewed = {id(owner.array) for owner in self._view_owners}
            for name, new in converted.items():
                if self.public[name] is not self.arrays[name]:
                    self._baselines.setdefault(name, self.public[name].copy())
                if id(self.public[name]) in viewed:
                    groups = (self._derived, self.averages, self.arrays)
                    next(group for group in groups if name in group)[name] = new
                    self._update_layout()
                else:
                    self.public[name][...] = new

    def get_state(self) -> dict[str, Array]:
        """Return `arrays` and `averages` as one dict."""
        return self.arrays | {AVERAGE_PREFIX + name: a for name, a in self.averages.items()}

    def copy_state(self) -> dict[str, Array]:
        with self.lock.get_for_reading():
            self._absorb_user_writes()
            return {name: array.copy() for name, array in self.get_state().items()}

    def restore_state(self, state: Mapping[str, Array]) -> None:
        def overwrite() -> None:
            for name, array in self.get_state().items():
                array[...] = state[name]

        self.write(overwrite)

    def set_reparameterization(self, new: Reparameterization, keeps_public: bool = False) -> None:
        """Change the map, for the same names. Either the trained or the public arrays stay."""

        def change() -> None:
            self.reparameterization = new
            if keeps_public:
                self._propagate_to_trained(new.names)

        with self.lock.get_for_writing():
            self.synchronize()
            self.write(change)

    def _update_layout(self) -> None:
        self.effective = self.arrays | self.averages
        self.public = self.effective | self._derived
        self.layout = object()

    def _publish(self) -> None:
        if self._is_stale and self.reparameterization:
            with np.errstate(all="ignore"):  # prediction reports weights that are not finite
                self.reparameterization.write_public(self.effective, self.public)
        self._is_stale = self._is_writing

    def _absorb_user_writes(self) -> None:
        baselines = self._baselines
        changed = [n for n, old in baselines.items() if not np.array_equal(self.public[n], old)]
        if changed and not self._is_writing:
            self.has_user_values = True
            self._propagate_to_trained(changed)
            for name in changed:
                baselines[name][...] = self.public[name]
        if not self.has_views:
            baselines.clear()

    def _propagate_to_trained(self, names: Collection[str]) -> None:
        self.version = None
        if self.reparameterization and self._derived.keys() & names:
            self.reparameterization.write_trained(self.effective, self.public)
        for name in self.averages.keys() & names:
            self.arrays[name][...] = self.averages[name]


def copy_arrays(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return aligned copies. Small ones share a buffer, which a snapshot copies in one call."""
    small = {name: array for name, array in arrays.items() if array.size < MAX_PACKED_SIZE}
    copies = {}
    if len({array.dtype for array in small.values()}) == 1:
        dtype = next(iter(small.values())).dtype
        step = ALIGNMENT // dtype.itemsize
        buffer = np.zeros(sum(array.size + step for array in small.values()) + step, dtype)
        start = -buffer.ctypes.data % ALIGNMENT // dtype.itemsize
        for name, array in small.items():
            copies[name] = buffer[start : start + array.size].reshape(array.shape)
            copies[name][...] = array
            start += -(-array.size // step) * step
    return {n: copies[n] if n in copies else copy_aligned(a, a.dtype) for n, a in arrays.items()}


def merge_packed(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Replace the small arrays of a `copy_arrays` result by their buffer, if all are in it."""
    large = {name: array for name, array in arrays.items() if array.size >= MAX_PACKED_SIZE}
    small = [array for name, array in arrays.items() if name not in large]
    buffer = small[0].base if small else None
    if buffer is None or not all(a.base is buffer and a.dtype == buffer.dtype for a in small):
        return dict(arrays)
    return large | {f"buffer {id(buffer)}": buffer}


class ArrayList(list[Array]):
    """Views of a model's arrays. Assigning to an element changes the model too."""

    def __init__(self, store: ParameterStore, names: list[str]) -> None:
        super().__init__(map(store.create_view, names))
        self._store, self._names = store, names

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            assign_arrays(self._store, self._names[index], value)
        else:
            self._store.assign({self._names[index]: value})
        super().__setitem__(slice(None), map(self._store.create_view, self._names))

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


def assign_arrays(store: ParameterStore, names: list[str], arrays: Iterable[object]) -> None:
    if len(arrays := list(arrays)) != len(names):
        raise ValueError(f"expected {len(names)} arrays, for {names}, got {len(arrays)}")
    store.assign(dict(zip(names, arrays, strict=True)))
