"""Starts the timed processes, each restricted to one configuration."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from bench.harness.output import OUTPUT_DIRECTORY, ROOT


def get_default_environment() -> dict[str, str]:
    # These override OpenBLAS's CPU detection, which can slow NumPy down.
    overrides = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    return {name: value for name, value in os.environ.items() if name not in overrides}


def start_python(*arguments: str) -> "subprocess.Popen[str]":
    """Starts Python in the root of the checkout, with piped stdin and stdout."""
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=get_default_environment(),
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def wait_for_output(process: "subprocess.Popen[str]") -> str:
    """Waits for `process` and returns its stdout. Exits if it failed."""
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{output}\nExit status {process.returncode} from {process.args!r}")
    return output


def get_avx2_environment() -> dict[str, str]:
    """Restricts the peers to AVX2. The libraries that XLA calls may still use wider vectors."""
    features = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    wider = [name for name in features if name.startswith(("AVX512", "X86_V4"))]
    return {
        "NPY_DISABLE_CPU_FEATURES": " ".join(wider),
        "OPENBLAS_CORETYPE": "Haswell",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
    }


@dataclass(frozen=True)
class Configuration:
    dtype: str
    thread_count: int
    isa: str

    @classmethod
    def from_options(cls, dtype: str, thread_count: int | None, isa: str | None) -> Self:
        import fastnn

        info = fastnn.info()
        return cls(dtype, thread_count or info["threads"], isa or info["isa"])

    def __str__(self) -> str:
        return f"{self.dtype}-{self.isa}-{self.thread_count}-thread{'s' * (self.thread_count > 1)}"

    @property
    def output_directory(self) -> Path:
        return OUTPUT_DIRECTORY / str(self)

    def get_environment(self) -> dict[str, str]:
        thread_variables = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
        return {
            **get_default_environment(),
            **dict.fromkeys(thread_variables, str(self.thread_count)),
            **(get_avx2_environment() if self.isa == "avx2" else {}),
            "FASTNN_ISA": self.isa,
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_X64": str(int(self.dtype == "float64")),
        }

    def set_affinity(self) -> None:
        """Confines this process and its children to `thread_count` cores, JAX's only limit."""
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: self.thread_count])
        elif self.thread_count != os.cpu_count():
            print("This system has no CPU affinity, so JAX may use more threads than the others.")

    def run_python(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=self.get_environment(),
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
