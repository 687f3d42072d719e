"""Builds the runtime once, and the kernels once per instruction set and dtype.

docs/platforms.md lists the environment variables.
"""

import os
import platform
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError, PlatformError

# python.org's Python would compile for Intel and Apple CPUs at once, but each has its own flags.
if (tag := sysconfig.get_platform()).endswith("universal2"):
    os.environ["ARCHFLAGS"] = f"-arch {platform.machine()}"
    os.environ["_PYTHON_HOST_PLATFORM"] = tag.replace("universal2", platform.machine())
PLATFORM = sysconfig.get_platform()

# Target: (the machines that it is built for, its flags). src/simd has a header of each name.
TARGETS: dict[str, tuple[tuple[str, ...], list[str]]] = {
    "avx512": (
        ("x86_64", "amd64"),
        ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mbmi"],
    ),
    "avx2": (("x86_64", "amd64"), ["-mavx2", "-mfma", "-mbmi"]),
    "neon": (("aarch64", "arm64"), []),
    "portable": (("",), []),
}
DTYPE_BYTES = {"float32": 4, "float64": 8}

# Only an explicit multiply_add fuses, so every inlined copy of a formula rounds alike.
FLOAT_FLAGS = ["-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]
FLAGS = ["-O3", "-g0", "-fvisibility=hidden", *FLOAT_FLAGS]
MACROS: list[tuple[str, str | None]] = [("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")]
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "binding": False,
}
SOURCES = sorted(str(path) for path in Path("src").rglob("*.*"))

VECTOR_PROBE = """
typedef float floats __attribute__((vector_size(16)));
typedef int ints __attribute__((vector_size(16)));
int main(void) { return __builtin_convertvector((floats){0}, ints)[0]; }
"""
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n"


def run_cython(module: str, source: str) -> str:
    """Runs Cython, and returns the C file."""
    (extension,) = cythonize(
        [Extension(f"fastnn._native.{module}", [source])],
        build_dir="build/cython",
        include_path=["src"],
        compiler_directives=DIRECTIVES,
    )
    return str(extension.sources[0])


def create_extension(
    name: str, c_files: list[str], flags: list[str], **macros: object
) -> Extension:
    # A wrapper per module gives each its own object file, so that they can compile side by side.
    wrapper = Path("build/modules", f"{name}.c")
    text = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    text += "".join(f'#include "{Path(c_file).as_posix()}"\n' for c_file in c_files)
    if not wrapper.exists() or wrapper.read_text() != text:
        wrapper.parent.mkdir(parents=True, exist_ok=True)
        wrapper.write_text(text)
    return Extension(
        f"fastnn._native.{name}",
        [wrapper.as_posix()],
        include_dirs=[".", "src", numpy.get_include()],
        define_macros=MACROS,
        extra_compile_args=FLAGS + flags + os.environ.get("FASTNN_CFLAGS", "").split(),
        depends=[source for source in SOURCES if name != "runtime" or "runtime" in source],
    )


def create_extensions() -> list[Extension]:
    modules = [create_extension("runtime", [run_cython("runtime", "src/runtime/runtime.pyx")], [])]
    kernels = [run_cython("kernels", "src/kernels.pyx"), "runtime/kernel_entry_point.h"]
    requested_targets = os.environ.get("FASTNN_TARGETS", ",".join(TARGETS)).split(",")
    for target, (machines, flags) in TARGETS.items():
        if target in requested_targets and PLATFORM.endswith(machines):
            modules += [
                create_extension(
                    f"{target}_{dtype}",
                    kernels,
                    flags,
                    CYTHON_NO_PYINIT_EXPORT=1,
                    FASTNN_ENTRY_POINT=f"PyInit_{target}_{dtype}",
                    FASTNN_TARGET_NAME=f'"{target}"',
                    FASTNN_TARGET_HEADER=f'"simd/{target}.h"',
                    FASTNN_REAL_BYTES=size,
                )
                for dtype, size in DTYPE_BYTES.items()
            ]
    return modules


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self) -> None:
        if sys.platform == "win32":
            self.use_zig()
        if not self.can_build(VECTOR_PROBE, []):
            raise PlatformError("fastnn needs GCC 9+ or Clang, for their vector extensions")
        self.remove_unsupported_targets()
        self.configure_openmp()
        super().build_extensions()

    def use_zig(self) -> None:
        """MSVC has no vector extensions, and MinGW's GCC misaligns AVX vectors on the stack."""
        from distutils.unixccompiler import UnixCCompiler  # the copy that setuptools provides

        if not find_spec("ziglang"):
            raise PlatformError(
                "MSVC cannot compile fastnn: run `pip install ziglang` for its Clang, "
                "or let pip isolate the build"
            )
        clang = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
        self.compiler = UnixCCompiler()
        self.compiler.set_executables(
            compiler_so=[*clang, "-DMS_WIN64", "-DNDEBUG", "-fwrapv"],
            linker_so=[*clang, "-O3", "-s", "-shared"],
            linker_exe=[*clang, "-O3", "-s"],
        )
        self.compiler.set_include_dirs(self.include_dirs)
        self.compiler.set_library_dirs([*filter(os.path.isdir, self.library_dirs)])

    def remove_unsupported_targets(self) -> None:
        for target, (_, flags) in TARGETS.items():
            modules = [module for module in self.extensions if f".{target}_float" in module.name]
            if modules and flags and not self.can_build(VECTOR_PROBE, flags):
                self.warn(f"leaving out {target}: the compiler does not take {' '.join(flags)}")
                for module in modules:
                    self.extensions.remove(module)

    def configure_openmp(self) -> None:
        # Elsewhere, a second OpenMP runtime beside PyTorch's can end the process.
        if not PLATFORM.startswith("linux") or os.environ.get("FASTNN_OPENMP") == "0":
            return
        if self.can_build(OPENMP_PROBE, ["-fopenmp"]):
            runtime = self.extensions[0]
            runtime.extra_compile_args.append("-fopenmp")
            runtime.extra_link_args.append("-fopenmp")
        else:
            self.warn("leaving out OpenMP: fastnn will not follow omp_set_num_threads")

    def can_build(self, program: str, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as directory:
            probe = Path(directory, "probe.c")
            probe.write_text(program)
            try:
                objects = self.compiler.compile(
                    [str(probe)], directory, extra_postargs=FLAGS + flags
                )
                self.compiler.link_executable(objects, "probe", directory, extra_postargs=flags)
            except (CompileError, LinkError):
                return False
        return True


setup(ext_modules=create_extensions(), cmdclass={"build_ext": BuildKernels})
