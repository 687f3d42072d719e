"""Process-wide effects: fork, global state, imports and exit."""

import multiprocessing
import os
import sys
import threading

import numpy as np
import pytest
from fresh_python import get_python_output, linux_only, posix_only
from workloads import Arrays, find_mismatches, run_all_kernels, serialize_results

import fastnn

# Python warns about fork in a multithreaded process, which is what these tests cover.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def use_three_threads():
    fastnn.set_num_threads(3)
    yield
    fastnn.set_num_threads(None)


def run_in_forked_child(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function).get(timeout=60)


def compute_all_results():
    return serialize_results(run_all_kernels(Arrays()))


def draw_unseeded_mask():
    return fastnn.dropout(np.ones(10_000), drop_prob=0.5)[0] > 0


def count_threads_after_parallel_calls():
    compute_all_results()
    return len(os.listdir("/proc/self/task"))


@posix_only
@pytest.mark.no_sanitizer
class TestFork:
    def test_after_parallel_calls(self):
        expected = compute_all_results()
        assert not find_mismatches(run_in_forked_child(compute_all_results), expected)
        assert not find_mismatches(compute_all_results(), expected)

    def test_during_parallel_calls(self):
        expected = compute_all_results()
        square = Arrays().random(512, 512)
        done = threading.Event()

        def run_until_done():
            while not done.is_set():
                fastnn.linear(square, square)

        thread = threading.Thread(target=run_until_done)
        thread.start()
        try:
            for _ in range(5):
                assert not find_mismatches(run_in_forked_child(compute_all_results), expected)
        finally:
            done.set()
            thread.join()

    @linux_only
    def test_child_starts_its_own_workers(self):
        compute_all_results()
        assert run_in_forked_child(count_threads_after_parallel_calls) > 1

    def test_unseeded_masks_are_independent(self):
        draw_unseeded_mask()
        masks = [
            run_in_forked_child(draw_unseeded_mask),
            run_in_forked_child(draw_unseeded_mask),
            draw_unseeded_mask(),
        ]
        assert abs(np.corrcoef(masks) - np.eye(3)).max() < 0.06  # six standard deviations


def test_kernels_leave_the_floating_point_mode(isa, dtype):
    smallest, one = sys.float_info.min, 1.0
    for _ in run_all_kernels(Arrays(dtype)):
        assert smallest / 2 * 2 == smallest  # denormals are neither flushed nor read as zero
        assert one + smallest == one == one - smallest  # rounding is to nearest


def test_import_and_kernels_leave_the_process_as_found():
    # A child's view also shows what native code changed without updating os.environ.
    code = """
        import os, subprocess, sys, numpy

        def get_state():
            listed = subprocess.check_output("set" if os.name == "nt" else "env", shell=True)
            return dict(os.environ), listed, (sys.float_info.min / 2).hex()

        before = get_state()
        from workloads import Arrays, run_all_kernels, serialize_results
        after_import = get_state()
        serialize_results(run_all_kernels(Arrays()))
        print(before == after_import, before == get_state())
    """
    assert get_python_output(code) == "True True"


@pytest.mark.no_sanitizer
def test_kernels_fit_the_small_thread_stacks_of_musl():
    code = """
        import threading
        from workloads import Arrays, run_all_kernels, serialize_results
        import fastnn

        fastnn.set_num_threads(3)
        threading.stack_size(128 * 1024)

        def print_result_count():
            print(len(serialize_results(run_all_kernels(Arrays()))))

        threading.Thread(target=print_result_count).start()
    """
    assert get_python_output(code, OMP_STACKSIZE="128K") == str(len(compute_all_results()))


def test_import_loads_nothing_heavy():
    code = """
        import sys, fastnn
        heavy = {"scipy", "sklearn", "pandas", "torch", "fastnn.reference"}
        print(sorted(heavy & set(sys.modules)))
    """
    assert get_python_output(code) == "[]"


@pytest.mark.parametrize(
    "ending",
    ["", "threading.Thread(target=run_forever, daemon=True).start(); time.sleep(0.05)"],
    ids=["idle workers", "busy workers"],
)
def test_clean_exit_with_live_workers(ending):
    code = f"""
        import threading, time, numpy, fastnn
        fastnn.set_num_threads(4)
        square = numpy.ones((512, 512), "float32")

        def run_forever():
            while True:
                fastnn.linear(square, square)

        print(fastnn.linear(square, square)[0].min())
        {ending}
    """
    assert get_python_output(code) == "512.0"
