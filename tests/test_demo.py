import gzip
import re
import runpy

import pytest
from fresh_python import ROOT, run_python

DEMO = ROOT / "examples/train.py"


def test_demo_learns_the_digits():
    result = run_python(DEMO)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Test accuracy: (\S+)", result.stdout)[1]) > 0.95
    assert "scikit-learn:" in result.stdout


def test_curves_are_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(DEMO.parent)
    monkeypatch.setattr("sys.argv", ["curves.py"])
    runpy.run_path(str(DEMO.with_name("curves.py")), run_name="__main__")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "content",
    [None, b"not gzip", gzip.compress(b"not idx")],
    ids=["missing", "not gzip", "not idx"],
)
def test_demo_names_a_missing_or_damaged_file(tmp_path, content):
    path = tmp_path / "train-images-idx3-ubyte.gz"
    if content:
        path.write_bytes(content)
    result = run_python(DEMO, tmp_path)
    assert result.returncode == 2
    assert str(path) in result.stderr
    assert "Traceback" not in result.stderr
