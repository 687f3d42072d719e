"""A progress bar that leaves no lock, thread or multiprocessing state behind."""

from __future__ import annotations

import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar
from weakref import WeakSet


def open_progress_bar(
    show: bool | None, total: int, unit: str = "row"
) -> AbstractContextManager[Any]:
    """Return a tqdm bar, or a context that yields None. With None, terminals and notebooks show."""
    stream = sys.stderr
    if show is None:
        is_open = hasattr(stream, "isatty") and not getattr(stream, "closed", False)
        show = "ipykernel" in sys.modules or (is_open and stream.isatty())
    if not show or stream is None:
        return nullcontext()
    from tqdm.auto import tqdm

    class ProgressBar(tqdm):  # type: ignore[misc]
        # tqdm's defaults are a monitor thread, and a lock shared with all forked processes, whose
        # creation also fixes multiprocessing's start method.
        monitor_interval = 0
        _instances: ClassVar[WeakSet[object]] = WeakSet()

    ProgressBar.set_lock(threading.RLock())
    bar: AbstractContextManager[Any] = ProgressBar(total=total, unit=unit, unit_scale=True)
    return bar
