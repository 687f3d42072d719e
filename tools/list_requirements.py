"""Prints the project's requirements with the given extras, one per line.

`pip install ".[extra]"` would compile the kernels again; this list lets pip install only the rest.

Usage: list_requirements.py EXTRA...
"""

import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def list_requirements(extras: Iterable[str]) -> list[str]:
    """Expands references to the project's own extras."""
    requirements = list(PROJECT["dependencies"])
    for extra in extras:
        for requirement in PROJECT["optional-dependencies"][extra]:
            name, _, nested_extras = requirement.removesuffix("]").partition("[")
            is_nested = name == PROJECT["name"]
            requirements += (
                list_requirements(nested_extras.split(",")) if is_nested else [requirement]
            )
    return list(dict.fromkeys(requirements))


if __name__ == "__main__":
    print(*list_requirements(sys.argv[1:]), sep="\n")
