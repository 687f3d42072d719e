import os
import subprocess
import sys

import numpy as np
import pytest

import fastnn
from fastnn import _self_check, reference


def test_command_reports_and_passes(isa):
    run = subprocess.run(
        [sys.executable, "-m", "fastnn"],
        env=os.environ | {"FASTNN_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    for text in (f"fastnn {fastnn.__version__}", f"instruction set: {isa}", "threads: "):
        assert text in run.stdout


@pytest.mark.parametrize("factor", [1.001, np.nan])
@pytest.mark.parametrize("name", reference.__all__)
def test_any_wrong_kernel_fails_the_check(monkeypatch, capsys, name, factor):
    kernel = getattr(fastnn, name)

    def return_wrong_result(*arguments, **options):
        result = kernel(*arguments, **options)
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    monkeypatch.setattr(fastnn, name, return_wrong_result)
    monkeypatch.setattr(_self_check, "SHAPES", _self_check.SHAPES[:1])
    assert _self_check.main() == 1
    assert capsys.readouterr().out.endswith(f"Mismatch in: {name.removesuffix('_backward')}\n")
