"""Checks a wheel's contents, and that its installed copy is complete and correct on this CPU.

Usage: python tools/check_install.py WHEEL [EXPECTED_ISA]
"""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from zipfile import ZipFile

import fastnn
from fastnn import _native, _self_check

SIZE_LIMIT = 5_000_000


def find_importable_isas() -> set[str]:
    """Imports each kernel module. One for another CPU must raise ImportError, and not SIGILL."""
    isas = set()
    for module in iter_modules(_native.__path__):
        if "_float" in module.name:
            with suppress(ImportError):
                import_module(f"{_native.__name__}.{module.name}")
                isas.add(module.name.partition("_")[0])
    return isas


def find_errors(wheel: Path, isa: str | None = None) -> list[str]:
    with ZipFile(wheel) as archive:
        paths = [Path(name) for name in archive.namelist() if not name.endswith("/")]
    names = {path.name for path in paths}
    bundled = {path.name.split("-")[0] for path in paths if path.parent.suffix == ".libs"}
    required = {"LICENSE", "py.typed", "runtime.pyi", "cython_api.pxd"}
    required |= {f"{library}.txt" for library in bundled}
    build_info = fastnn.info()

    errors = [f"{name} is missing" for name in sorted(required - names)]
    errors += [f"{target} was left out" for target in build_info["isas_left_out"]]
    if wheel.stat().st_size >= SIZE_LIMIT:
        errors.append(f"the wheel has {wheel.stat().st_size} bytes; the limit is {SIZE_LIMIT}")
    if "site-packages" not in Path(fastnn.__file__).parts:
        errors.append(f"fastnn was imported from {fastnn.__file__}")
    if isa not in (None, build_info["isa"]):
        errors.append(f"{build_info['isa']} was selected, expected {isa}")
    if (importable := find_importable_isas()) != set(build_info["available_isas"]):
        errors.append(f"{sorted(importable)} imported, expected {build_info['available_isas']}")
    if _self_check.main():
        errors.append("the self-check failed")
    return errors


if __name__ == "__main__":
    wheel = Path(sys.argv[1])
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.2f} MB, on Python {sys.version.split()[0]}")
    sys.exit("\n".join(find_errors(wheel, *sys.argv[2:])) or None)
