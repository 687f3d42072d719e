"""The locks of models, which a forked child does not inherit."""

from __future__ import annotations

import os
import threading
import time
import weakref

FORK_TIMEOUT = 5.0  # seconds that a fork waits for a step to end
READER_DELAY = 2e-4  # seconds that a writer pauses for a waiting reader

_fit_locks: weakref.WeakKeyDictionary[object, threading.Lock] = weakref.WeakKeyDictionary()
_step_locks: set[weakref.ref[StepLock]] = set()
_fork_state = threading.local()


def get_fit_lock(owner: object) -> threading.Lock:
    """Return the lock to hold while fitting `owner`. Raise RuntimeError if a fit holds it."""
    lock = _fit_locks.get(owner) or _fit_locks.setdefault(owner, threading.Lock())
    if lock.locked():
        raise RuntimeError(
            f"this {type(owner).__name__} is already being fitted, by another thread or by the "
            "call that runs this callback; fit a copy instead"
        )
    return lock


class StepLock:
    """Separates training steps from reads. Use its methods' results in `with` statements.

    They return the interpreter's own lock, whose release no signal handler can interrupt.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._has_waiting_reader = False
        self._writer_id = threading.get_ident()
        _step_locks.add(weakref.ref(self, _step_locks.discard))

    def get_for_reading(self) -> threading.RLock:
        if self._writer_id != threading.get_ident():
            self._has_waiting_reader = True
        return self.lock

    def get_for_writing(self) -> threading.RLock:
        if self._has_waiting_reader:  # locks are not fair, so a training loop would starve it
            self._has_waiting_reader = False
            time.sleep(READER_DELAY)
        self._writer_id = threading.get_ident()
        return self.lock


def _acquire_before_fork() -> None:
    """Wait for running steps, so that the child gets the weights of a whole step."""
    locks = (step_lock.get_for_reading() for ref in list(_step_locks) if (step_lock := ref()))
    _fork_state.held = [lock for lock in locks if lock.acquire(timeout=FORK_TIMEOUT)]


def _release_after_fork() -> None:
    for lock in vars(_fork_state).pop("held", ()):
        lock.release()


def _reset_in_child() -> None:
    vars(_fork_state).clear()
    _fit_locks.clear()
    for ref in list(_step_locks):
        if step_lock := ref():
            step_lock.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_reset_in_child,
    )
