"""Checks that each wheel job of the workflow can install its test dependencies from wheels.

cibuildwheel gives each job's extras, and uv resolves them for that job's platform and Python.
Nothing is installed.

Usage: check_job_dependencies.py [PATTERN], where PATTERN selects jobs, such as "cp311-musl*".
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from fnmatch import fnmatch

from cibuildwheel.options import CommandLineArguments, Options
from list_requirements import ROOT, list_requirements

# cibuildwheel's platform tag: (its operating system, uv's name for the job's test machine).
PLATFORMS = {
    "manylinux_x86_64": ("linux", "x86_64-manylinux_2_28"),
    "manylinux_aarch64": ("linux", "aarch64-manylinux_2_28"),
    "musllinux_x86_64": ("linux", "x86_64-unknown-linux-musl"),
    "musllinux_aarch64": ("linux", "aarch64-unknown-linux-musl"),
    "macosx_arm64": ("macos", "aarch64-apple-darwin"),
    "macosx_x86_64": ("macos", "x86_64-apple-darwin"),
    "win_amd64": ("windows", "x86_64-pc-windows-msvc"),
}
RUNNER_MACOS_VERSION = "15.0"


def list_jobs() -> Iterator[tuple[str, list[str]]]:
    """Yields each build identifier of the workflow's matrix, with its test extras."""
    workflow = (ROOT / ".github/workflows/wheels.yml").read_text("utf-8")
    for tag in re.findall(r"\{ platform: (\w+),", workflow):
        system, _ = PLATFORMS[tag]
        identifiers = subprocess.check_output(
            [
                sys.executable,
                "-m",
                "cibuildwheel",
                "--print-build-identifiers",
                "--platform",
                system,
            ],
            cwd=ROOT,
            env=os.environ | {"CIBW_BUILD": f"cp3??-{tag}", "CIBW_ARCHS": "all"},
            text=True,
        )
        arguments = CommandLineArguments.defaults()
        arguments.package_dir = ROOT
        options = Options(system, arguments, env={})
        for identifier in identifiers.split():
            yield identifier, options.build_options(identifier).test_extras.strip("[]").split(",")


def find_resolution_error(identifier: str, extras: list[str]) -> str | None:
    python_tag, _, platform_tag = identifier.partition("-")
    result = subprocess.run(
        [
            *(
                sys.executable,
                "-m",
                "uv",
                "pip",
                "compile",
                "-",
                "--quiet",
                "--only-binary",
                ":all:",
            ),
            *("--python-version", python_tag.replace("cp3", "3.")),
            *("--python-platform", PLATFORMS[platform_tag][1]),
        ],
        input="\n".join(list_requirements(extras)),
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": RUNNER_MACOS_VERSION},
        capture_output=True,
        text=True,
    )
    return result.stderr if result.returncode else None


def main(pattern: str = "*") -> int:
    failure_count = 0
    for identifier, extras in list_jobs():
        if fnmatch(identifier, pattern):
            error = find_resolution_error(identifier, extras)
            print(f"{identifier} [{','.join(extras)}]:", error or "resolved", flush=True)
            failure_count += error is not None
    return failure_count


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
