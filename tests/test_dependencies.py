"""tools/check_dependencies.py, on small source trees."""

import runpy
from types import SimpleNamespace

import pytest
from fresh_python import ROOT

SCRIPT = ROOT / "tools" / "check_dependencies.py"
VOID_FUNCTION = "cdef void {}() noexcept nogil:\n    {}\n"


@pytest.fixture(scope="module")
def checker():
    if not SCRIPT.exists():
        pytest.skip("needs the source tree")
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def write_tree(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def test_fix_writes_the_headers_that_the_check_requires(checker, tmp_path):
    files = {
        "simd/vector.pxd": "cdef enum:\n    LANES = 8\n",
        "gemm/pack.pxi": VOID_FUNCTION.format("pack_panel", "pass"),
        "ops/linear.pxi": VOID_FUNCTION.format("run_linear", "pack_panel(LANES)"),
    }
    write_tree(tmp_path, files)
    assert list(checker.check_native(tmp_path)) == [
        "ops/linear.pxi: the dependency header is out of date; run with --fix"
    ]
    assert list(checker.check_native(tmp_path, [])) == []
    header = "from simd.vector cimport LANES\n# requires: gemm/pack.pxi\n"
    assert (tmp_path / "ops/linear.pxi").read_text().startswith(header)
    assert list(checker.check_native(tmp_path)) == []


@pytest.mark.parametrize(
    ("second_path", "second_body", "expected"),
    [
        ("ops/b.pxi", "pass", "gemm/a.pxi depends on ops/b.pxi, which is in a higher layer"),
        ("gemm/b.pxi", "run_a()", "dependency cycle: gemm/a.pxi -> gemm/b.pxi -> gemm/a.pxi"),
    ],
)
def test_native_errors(checker, tmp_path, second_path, second_body, expected):
    files = {
        "gemm/a.pxi": VOID_FUNCTION.format("run_a", "run_b()"),
        second_path: VOID_FUNCTION.format("run_b", second_body),
    }
    assert list(checker.check_native(write_tree(tmp_path, files), [])) == [expected]


def test_only_target_specific_files_name_an_instruction_set(checker, tmp_path):
    write_tree(tmp_path, {"simd/a.h": "AVX2", "ops/a.pxi": "TARGET_AVX2", "ops/b.pxi": "classes"})
    errors = list(checker.check_instruction_sets(tmp_path))
    assert errors == ["ops/a.pxi names the instruction set AVX"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from fastnn._types import Array", None),
        ("from fastnn import __version__", None),
        ("if TYPE_CHECKING:\n    from fastnn._graph import Graph", None),
        ("def load():\n    from fastnn._ops import b", None),
        ("from fastnn._ops import b", "dependency cycle"),
        ("from fastnn._graph import Graph", "higher layer"),
        ("def load():\n    import fastnn._graph", "higher layer"),
        ("from fastnn import Network", "higher layer"),
    ],
)
def test_python_imports(checker, tmp_path, source, expected):
    files = dict.fromkeys(["__init__.py", "_types.py", "_graph/__init__.py"], "")
    files |= {"_ops/a.py": source, "_ops/b.py": "from fastnn._ops.a import load"}
    errors = list(checker.check_python(write_tree(tmp_path / "fastnn", files)))
    assert [expected in error for error in errors] == ([True] if expected else [])


def test_every_subpackage_needs_a_layer(checker, tmp_path):
    package = write_tree(tmp_path / "fastnn", {"_new/a.py": ""})
    assert list(checker.check_python(package)) == ["_new is missing from PYTHON_LAYERS"]
