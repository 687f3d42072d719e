"""Running out of memory, leaks, the pool of outputs, and what caches hold."""

import gc
import mmap
import sys
import tracemalloc
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from fresh_python import get_python_output, linux_only
from workloads import DROP, Arrays, find_mismatches, run_all_kernels, serialize_results

import fastnn
from fastnn._native import runtime

MIB = 2**20


def get_memory_usage():
    """Bytes of address space, and bytes resident."""
    pages = Path("/proc/self/statm").read_text().split()
    return int(pages[0]) * mmap.PAGESIZE, int(pages[1]) * mmap.PAGESIZE


@contextmanager
def limit_address_space(spare_bytes):
    import resource  # Windows has none

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (get_memory_usage()[0] + spare_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_under_cap(spare_bytes, warms_up):
    """Runs in a new interpreter. Prints the results of a small and a huge call under the limit."""
    fastnn.set_num_threads(4)
    square, column = np.ones((256, 256), np.float32), np.ones((2**15, 1), np.float32)
    if warms_up:
        fastnn.linear(square, square)
    with limit_address_space(spare_bytes):
        for x, w in ((square, square), (column, column.T)):
            try:
                print(fastnn.linear(x, w)[0].min())
            except MemoryError:
                print("MemoryError")
    print(fastnn.linear(square, square)[0].min())


@linux_only
@pytest.mark.no_sanitizer
@pytest.mark.parametrize(
    ("spare_mib", "warms_up", "expected_small_result"),
    [
        (2, True, "256.0"),
        (2, False, "MemoryError"),  # too little for the workspace
        (12, False, "256.0"),  # too little for a worker
        (30, False, "256.0"),
        (80, False, "256.0"),
        (150, False, "256.0"),
    ],
)
def test_memory_cap_raises_and_later_calls_work(spare_mib, warms_up, expected_small_result):
    code = f"import test_memory; test_memory.run_under_cap({spare_mib * MIB}, {warms_up})"
    assert get_python_output(code).split() == [expected_small_result, "MemoryError", "256.0"]


def measure_growth(action, repeats):
    """Resident bytes and Python objects gained over `repeats`, after a warms_up-up."""
    readings = []
    for count in (repeats // 10, repeats):
        for _ in range(count):
            action()
        gc.collect()
        readings.append((get_memory_usage()[1], sys.getallocatedblocks()))
    return np.subtract(readings[1], readings[0])


@linux_only
@pytest.mark.no_sanitizer
@pytest.mark.parametrize(
    ("size", "rounds"),
    [((4, 5), 1000), ((200, 150), 150), pytest.param((4, 5), 50_000, marks=pytest.mark.slow)],
    ids=["small", "parallel", "a million calls"],
)
def test_calls_leak_nothing(size, rounds):
    def run_round():  # 23 calls
        list(run_all_kernels(Arrays(), *size))
        with suppress(ValueError):
            fastnn.softmax_cross_entropy([[0.0, 1.0]], [2])

    resident, objects = measure_growth(run_round, rounds)
    assert resident < 4 * MIB
    assert objects < 100


def test_calls_keep_no_reference_to_their_arrays():
    arrays = []

    def record_array(array):
        arrays.append(array)
        return array

    serialize_results(run_all_kernels(Arrays(relocate=record_array)))
    arrays.append(np.empty(1))  # never passed to fastnn
    assert len({sys.getrefcount(array) for array in arrays}) == 1


@pytest.mark.parametrize(
    "hold",
    [lambda y: y, lambda y: y[3:5].T, memoryview, lambda y: np.frombuffer(y.data, y.dtype)],
    ids=["array", "view", "memoryview", "buffer"],
)
def test_new_outputs_never_overwrite_live_ones(hold):
    x = np.ones((100, 100), np.float32)
    # More blocks than the pool holds, with short-lived outputs in between for it to reuse.
    held = []
    for number in range(80):
        held.append(hold(fastnn.dropout(x * number, drop_prob=0.0)[0]))
        fastnn.dropout(-x, drop_prob=0.0)
    fastnn.release_memory()
    fastnn.dropout(-x, drop_prob=0.0)
    for number, kept in enumerate(held):
        assert (np.asarray(kept) == number).all()


@pytest.mark.parametrize("size_mib", [100, 200, 700])
def test_pool_retains_a_bounded_number_of_bytes(size_mib):
    fastnn.release_memory()
    tracemalloc.start()
    try:
        outputs = [runtime.empty((size_mib * MIB // 4,), np.dtype("f4")) for _ in range(4)]
        outputs.clear()
        retained, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        fastnn.release_memory()
    assert retained < 513 * MIB


def test_large_outputs_start_at_different_page_offsets():
    outputs = [runtime.empty((MIB,), np.dtype("f4")) for _ in range(16)]
    offsets = {output.ctypes.data % 4096 for output in outputs}
    assert len(offsets) > 1
    assert all(offset % 64 == 0 for offset in offsets)
    for output in outputs:
        assert output.ctypes.data + output.nbytes <= output.base.ctypes.data + output.base.nbytes


class ListAllocator:
    """Allocates lists, which are reusable while they are empty."""

    def allocate(self, size):
        return []

    def is_reusable(self, block):
        return not block


def test_pool_reuses_only_free_blocks_of_the_same_allocator_and_size():
    allocator = ListAllocator()
    first = runtime.acquire_block(MIB, allocator)
    assert runtime.acquire_block(MIB, allocator) is not first
    fastnn.release_memory()
    address = id(runtime.acquire_block(MIB, allocator))
    assert id(runtime.acquire_block(MIB - 1, allocator)) != address
    assert id(runtime.acquire_block(MIB, ListAllocator())) != address
    assert id(runtime.acquire_block(MIB, allocator)) == address
    runtime.acquire_block(MIB, allocator).append("in use")
    assert runtime.acquire_block(MIB, allocator) == []


def test_arrays_and_foreign_blocks_share_one_byte_limit():
    block = weakref.ref(runtime.empty((100 * MIB,), np.dtype("u1")).base)
    assert block() is not None
    runtime.acquire_block(200 * MIB, ListAllocator())
    assert block() is None


def test_results_do_not_depend_on_what_a_reused_block_held(isa, dtype):
    results = list(run_all_kernels(Arrays(dtype)))
    expected = serialize_results(results)
    while results:
        np.asarray(results.pop()).fill(np.nan)
    assert not find_mismatches(run_all_kernels(Arrays(dtype)), expected)


@pytest.mark.parametrize("convert", [np.asarray, np.float16, np.flipud])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, v: fastnn.linear(x, x, v),
        lambda x, v: fastnn.linear_relu_dropout(x, x, v, **DROP),
        lambda x, v: fastnn.dropout(x, **DROP),
        lambda x, v: fastnn.batch_norm(x, v, v),
        lambda x, v: fastnn.batch_norm_relu_dropout(x, v, v, **DROP),
    ],
)
def test_caches_hold_no_copies(layer, convert):
    x, vector = convert(Arrays().random(512, 512)), Arrays().random(512)
    fastnn.release_memory()
    tracemalloc.start()
    try:
        y, _cache = layer(x, vector)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Even a mask of one bit per element would not fit.
    assert y.nbytes <= held < y.nbytes + y.size // 8
