"""No vector tail strays outside its array.

Every array touches a page that may be neither read nor written, so a stray access is a crash.
"""

import ctypes
import itertools
import mmap
import os
import sys

import numpy as np
import pytest
import workloads
from workloads import Arrays, find_mismatches, serialize_results

PROT_NONE, PAGE_NOACCESS = 0, 1
PAGE = mmap.PAGESIZE
# Around the vector widths of 2, 4, 8 and 16, and the tiles' and panels' edges.
RAGGED = (1, 2, 3, 5, 7, 9, 15, 16, 17, 31, 33, 63, 65, 97)


def protect_page(address):
    if os.environ.get("SKIP_GUARD_PAGES"):
        pytest.skip("this emulator faults on the unused lanes of a masked load")
    page = ctypes.c_void_p(address), ctypes.c_size_t(PAGE)
    if sys.platform == "win32":
        before = ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(*page, PAGE_NOACCESS, before)
    else:
        assert ctypes.CDLL(None).mprotect(*page, PROT_NONE) == 0


def copy_to_guard_page(array, side):
    """A copy of `array` whose start or end touches a protected page."""
    padded_size = -(-array.nbytes // PAGE) * PAGE
    block = np.frombuffer(mmap.mmap(-1, padded_size + 2 * PAGE), np.uint8)
    for guard in (0, PAGE + padded_size):
        protect_page(block.ctypes.data + guard)
    offset = PAGE if side == "start" else PAGE + padded_size - array.nbytes
    order = "F" if array.flags.fnc else "C"
    copy = np.ndarray(array.shape, array.dtype, block, offset, order=order)
    copy[...] = array
    return copy


@pytest.fixture(params=["start", "end"])
def check(request, monkeypatch, isa, dtype):
    def relocate(array):
        return copy_to_guard_page(array, request.param)

    # Statistics, saved derivatives and per-row losses have no `out=`.
    for module in ("batch_norm", "layer_norm_validation", "losses", "post_ops"):
        monkeypatch.setattr(f"fastnn._ops.{module}.empty", lambda *spec: relocate(np.empty(*spec)))

    def check(workload, shapes):
        for shape in shapes:
            expected = serialize_results(workload(Arrays(dtype), *shape))
            assert not find_mismatches(workload(Arrays(dtype, relocate), *shape), expected), shape

    return check


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_linear(check, orders):
    # Each size appears in each role, beside different others.
    shapes = [(RAGGED[i], RAGGED[i - 3], RAGGED[i - 8]) for i in range(len(RAGGED))]
    shapes += [(1, 1, 1), (67, 259, 131), (5, 1031, 3), (1031, 3, 5), (3, 16411, 2), (7, 5, 531)]
    shapes += [(102, 9, 1), (108, 5, 10), (96, 3, 37), (12, 3, 200), (203, 301, 3)]
    shapes += [(97, 125, 99), (131, 281, 65)]  # wide enough for backward to skip zeros
    check(workloads.run_linear, [(*shape, orders) for shape in shapes])


def test_dropout(check):
    check(workloads.run_dropout, [(size,) for size in (*range(1, 70), 100_003)])


def test_batch_norm(check):
    check(workloads.run_batch_norm, itertools.product((2, 19), RAGGED))
    check(workloads.run_batch_norm, [(2, 3, size) for size in RAGGED])
    check(workloads.run_batch_norm, [(1031, 3), (131, 517), (3, 5, 47, 49)])


def test_losses(check):
    check(workloads.run_losses, itertools.product((1, 19), RAGGED))
    check(workloads.run_losses, [(rows, 10) for rows in RAGGED])
    check(workloads.run_losses, [(4099, 3), (37, 1001), (2, 20011)])


@pytest.mark.parametrize(
    "workload",
    [workloads.run_layer_norms, workloads.run_embedding, workloads.run_linear_cross_entropy],
)
def test_other_layers(check, workload):
    check(workload, [*itertools.product((1, 19), RAGGED), (1031, 3), (131, 517), (3, 4099)])
