"""Builds from the source distribution, with compilers that lack something."""

import shutil
import sysconfig
import tarfile

import pytest
from fresh_python import ROOT, get_python_output, linux_only, run_python

import fastnn

pytestmark = [pytest.mark.slow, linux_only]


def run_setup_py(directory, *arguments, **variables):
    return run_python("setup.py", *arguments, package_directory=directory, timeout=900, **variables)


@pytest.fixture
def source(tmp_path):
    """The unpacked source distribution."""
    checkout = tmp_path / "checkout"
    built = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so")
    shutil.copytree(ROOT, checkout, ignore=built)
    result = run_setup_py(checkout, "sdist", "--dist-dir", tmp_path)
    assert result.returncode == 0, result.stderr
    (archive,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path / archive.name.removesuffix(".tar.gz")


def create_failing_compiler(flags, directory):
    script = directory / "cc"
    compiler = sysconfig.get_config_var("CC")
    script.write_text(f'#!/bin/sh\ncase "$*" in {flags}) exit 1;; esac\nexec {compiler} "$@"\n')
    script.chmod(0o755)
    return str(script)


def test_unsupported_compiler_is_reported(source):
    result = run_setup_py(source, "build_ext", CC=create_failing_compiler("*", source))
    assert result.returncode == 1
    assert "fastnn needs GCC 9+ or Clang" in result.stderr


def test_minimal_build_works_and_reports_omitted_targets(source):
    compiler = create_failing_compiler("*-fopenmp*|*-mavx*", source)
    targets = "avx512,avx2,portable"
    result = run_setup_py(source, "build_ext", "--inplace", CC=compiler, FASTNN_TARGETS=targets)
    assert result.returncode == 0, result.stderr
    left_out = fastnn.info()["available_isas"][:-1]
    for feature in {"OpenMP", *left_out} - {"neon"}:
        assert f"leaving out {feature}" in result.stderr

    digest = """
        import hashlib
        from workloads import Arrays, run_all_kernels, serialize_results
        print(hashlib.sha256(b"".join(serialize_results(run_all_kernels(Arrays())))).hexdigest())
    """
    describe = """
        import fastnn
        fastnn.set_num_threads(4)
        print(*map(fastnn.info().get, ["openmp", "threads", "available_isas", "isas_left_out"]))
    """
    plain = {"package_directory": source, "FASTNN_ISA": "portable"}
    assert get_python_output(describe, **plain) == f"False 4 ('portable',) {left_out}"
    assert get_python_output(digest, **plain) == get_python_output(digest, FASTNN_ISA="portable")
