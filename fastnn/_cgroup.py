"""The CPU quota of a Linux control group, as containers set it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator


def get_cpu_quota(root: str = "/") -> int | None:
    """Returns the lowest quota of the process's cgroup and its ancestors, in cores, rounded up."""
    quotas = []
    for line in _read_text(root, "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for directory in _find_group_directories(root, controllers, group):
            if controllers:
                fields = [
                    _read_text(directory, f"cpu.cfs_{name}_us") for name in ("quota", "period")
                ]
            else:
                fields = _read_text(directory, "cpu.max").split()
            if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
                quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(quotas, default=None)


def _find_group_directories(root: str, controllers: str, group: str) -> Iterator[str]:
    """Yields the directories of `group` and of those ancestors that are mounted."""
    mounts = list(_find_mounts(root, is_version_1=bool(controllers)))
    levels = _split_path(group)
    for mounted_group, mount_point in mounts or [("/", f"/sys/fs/cgroup/{controllers}")]:
        # A container's mount shows only the subtree of the container's own group.
        prefix = _split_path(mounted_group)
        visible_levels = levels[len(prefix) :] if levels[: len(prefix)] == prefix else levels
        for depth in range(len(visible_levels) + 1):
            yield os.path.join(root, *_split_path(mount_point), *visible_levels[:depth])


def _find_mounts(root: str, is_version_1: bool) -> Iterator[tuple[str, str]]:
    """Yields (mounted group, mount point) for each mount that has the CPU controller."""
    for line in _read_text(root, "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if is_version_1:
            options = filesystem.rpartition(" ")[2].split(",")
            matches = filesystem.startswith("cgroup ") and "cpu" in options
        else:
            matches = filesystem.startswith("cgroup2 ")
        if matches:
            mounted_group, mount_point = mount.split(" ")[3:5]
            yield _unescape_path(mounted_group), _unescape_path(mount_point)


def _unescape_path(path: str) -> str:
    """Decodes mountinfo's octal escapes."""
    if "\\" not in path:
        return path
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _split_path(path: str) -> list[str]:
    return [level for level in path.split("/") if level]


def _read_text(directory: str, name: str) -> str:
    try:
        with open(os.path.join(directory, name), "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""
