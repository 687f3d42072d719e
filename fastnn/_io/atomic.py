"""Atomic replacement of a file, with the permission checks of `open`."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

TEMPORARY_NAME = re.compile(r"\.fastnn-[0-9a-f]{16}\.tmp")
LARGE_DIRECTORY_SIZE = 1000  # entries; a process scans such a directory only once

_scanned_directories: set[tuple[int, str]] = set()


@contextmanager
def open_atomic(path: str) -> Iterator[BinaryIO]:
    """Open a file whose content replaces `path` if the block succeeds.

    Where a rename would change more than the content, the target is written in place, as `open`
    would: a FIFO, a device, a file whose owner cannot be kept, or one in a read-only directory.
    """
    try:
        with ExitStack() as stack:
            target = os.path.realpath(path)
            temporary = _create_replacement(path, target, stack)
            if temporary is None:
                yield stack.enter_context(open(path, "wb"))
                return
            yield temporary
            temporary.flush()
            os.fsync(temporary.fileno())
            if sys.platform == "win32":
                temporary.close()  # Windows cannot rename an open file
            _replace_target(temporary.name, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, path) from None


def _create_replacement(path: str, target: str, stack: ExitStack) -> BinaryIO | None:
    """Create a temporary file with the metadata of `target`, or return None if there is no way."""
    directory = os.path.dirname(target)
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return _create_temporary(directory, stack) if os.path.basename(path) else None
    if not (stat.S_ISREG(status.st_mode) and os.path.exists(target)):
        return None
    os.close(os.open(path, os.O_WRONLY))  # raises for a read-only file
    try:
        temporary = _create_temporary(directory, stack)
        created = os.fstat(temporary.fileno())
        if sys.platform != "win32" and created.st_uid != status.st_uid:
            os.fchown(temporary.fileno(), status.st_uid, -1)
        if sys.platform != "win32" and created.st_gid != status.st_gid:
            os.fchown(temporary.fileno(), -1, status.st_gid)
    except PermissionError:
        return None
    with suppress(OSError):  # some file systems have no permissions
        shutil.copystat(target, temporary.name)
    return temporary


def _replace_target(temporary_path: str, target: str) -> None:
    try:
        os.replace(temporary_path, target)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copyfile(temporary_path, target)  # `target` is a mount point, as in a container


def _create_temporary(directory: str, stack: ExitStack) -> BinaryIO:
    """Create and lock a file, which `stack` closes and removes."""
    _remove_abandoned_files(directory)
    while True:
        path = os.path.join(directory, f".fastnn-{os.urandom(8).hex()}.tmp")
        stack.callback(_remove_file, path)
        file = stack.enter_context(open(path, "xb"))  # noqa: SIM115
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # without lock support, no process removes it either
                fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.exists(path):  # else another save removed it before it was locked
            return file


def _remove_file(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _remove_abandoned_files(directory: str) -> None:
    """Remove the temporary files of killed processes, whose locks the system has released."""
    key = (os.getpid(), directory)
    if key in _scanned_directories:
        return
    try:
        names = os.listdir(directory)
    except OSError:
        return
    if len(names) > LARGE_DIRECTORY_SIZE:
        _scanned_directories.add(key)
    for name in filter(TEMPORARY_NAME.fullmatch, names):
        with suppress(OSError):
            _remove_if_unlocked(os.path.join(directory, name))


def _remove_if_unlocked(path: str) -> None:
    if sys.platform == "win32":
        os.unlink(path)  # fails while the writer has it open
    else:
        import fcntl

        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
        finally:
            os.close(descriptor)
