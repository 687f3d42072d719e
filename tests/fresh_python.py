"""Runs code in a new interpreter, for what is settled at import or could harm the process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fastnn

ROOT = Path(__file__).parents[1]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")
posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX's process interfaces")
needs_openmp = pytest.mark.skipif(not fastnn.info()["openmp"], reason="built without OpenMP")


def run_python(
    *arguments, package_directory=Path(fastnn.__file__).parents[1], timeout=60, **variables
):
    """The child sees the fastnn under test and the tests' modules, but no thread settings."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    env["PYTHONPATH"] = os.pathsep.join([str(package_directory), str(ROOT / "tests")])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=package_directory,
        env=env | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def get_python_output(code, **options):
    """What `code` prints. It must exit cleanly."""
    result = run_python("-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
