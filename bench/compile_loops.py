"""Compiles loops.pyx on demand, with the flags that the kernels get."""

import ast
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

import numpy as np
from Cython.Build import cythonize
from setuptools import Distribution, Extension

from bench.harness.output import OUTPUT_DIRECTORY, ROOT


def read_build_setting(name: str) -> Any:
    # Importing setup.py would start a build, so its constants are read from the source.
    for node in ast.parse((ROOT / "setup.py").read_text()).body:
        match node:
            case ast.Assign(targets=[ast.Name(id=target_name)]) | ast.AnnAssign(
                ast.Name(id=target_name)
            ):
                if target_name == name:
                    return ast.literal_eval(node.value)
    raise LookupError(f"setup.py does not define {name}")


@cache
def load_loops(isa: str, dtype: str) -> ModuleType:
    output_directory = OUTPUT_DIRECTORY / "loops" / f"{isa}_{dtype}"
    extension = Extension(
        "loops",
        ["bench/loops.pyx"],
        include_dirs=["src"],
        define_macros=[
            ("FASTNN_TARGET_HEADER", f'"{isa}.h"'),
            ("FASTNN_REAL_BYTES", str(np.dtype(dtype).itemsize)),
        ],
        extra_compile_args=[
            "-O3",
            *read_build_setting("FLOAT_FLAGS"),
            *read_build_setting("TARGETS")[isa][1],
        ],
    )
    modules = cythonize(
        [extension],
        build_dir=str(output_directory),
        include_path=["src"],
        compiler_directives=read_build_setting("DIRECTIVES"),
        quiet=True,
    )
    command = Distribution({"ext_modules": modules}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(output_directory)
    command.ensure_finalized()
    command.run()

    spec = spec_from_file_location("loops", command.get_ext_fullpath("loops"))
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
