"""Stands in for `python -m ziglang` under Wine 8, which cannot run zig.exe.

It leaves the same command for Zig on Linux, where platforms.sh runs it, so that the rest of a
Windows build runs unchanged.
"""

import os
import shlex
import sys
import tempfile
import time
from pathlib import Path


def to_linux_path(text: str) -> str:
    return text.replace("Z:", "").replace("\\", "/")


with tempfile.TemporaryDirectory(prefix="zig") as job_directory:
    script, output, status = (Path(job_directory, name) for name in ("script", "output", "status"))
    zig = shlex.join(["python", "-m", "ziglang", *map(to_linux_path, sys.argv[1:])])
    script.write_text(f"cd {shlex.quote(to_linux_path(os.getcwd()))} && {zig}")
    script.rename(Path(job_directory, "waiting"))
    while not status.exists():
        time.sleep(0.1)
    print(output.read_text(), end="")
    sys.exit(int(status.read_text()))
