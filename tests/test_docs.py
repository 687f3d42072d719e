import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# These have no wheel on some platforms.
OPTIONAL_PACKAGES = ("h5py", "numba", "onnx", "onnxruntime", "skl2onnx", "torch")
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_passes_its_own_checks(code):
    assert "assert" in code or "check_gradient" in code
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"^(import|from) (fastnn\.)?{package}\b|export_{package}\b", code, re.M):
            pytest.importorskip(package)
    exec(code, {})
