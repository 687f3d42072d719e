"""Results do not depend on threads, and the thread count follows the process's limits."""

import os
from concurrent.futures import ThreadPoolExecutor
from pkgutil import iter_modules

import pytest
import workloads
from fresh_python import get_python_output, linux_only, run_python
from threadpoolctl import threadpool_limits
from workloads import Arrays, find_mismatches, run_all_kernels, serialize_results

import fastnn
from fastnn._cgroup import get_cpu_quota

PRINT_THREADS = "import fastnn; print(fastnn.get_num_threads())"

# Wide, tall and deep, since each is divided among threads in its own way.
PARALLEL_CASES = [
    (workloads.run_linear, (131, 300, 277)),
    (workloads.run_linear, (131, 300, 277, "FF")),
    (workloads.run_linear, (3, 400, 1100)),
    (workloads.run_linear, (30, 4100, 20)),
    (workloads.run_linear, (17000, 9, 21)),
    (workloads.run_linear, (553, 3, 541)),
    (workloads.run_linear, (2300, 300, 3, "FC")),
    (workloads.run_linear, (2, 140000, 3)),
    (workloads.run_dropout, (500_003,)),
    (workloads.run_batch_norm, (301, 517)),
    (workloads.run_batch_norm, (40001, 3)),
    (workloads.run_batch_norm, (4, 30011)),
    (workloads.run_batch_norm, (9, 5, 61, 59)),
    (workloads.run_losses, (10007, 10)),
    (workloads.run_losses, (203, 1001)),
    (workloads.run_losses, (9, 20011)),
]


@pytest.fixture(autouse=True)
def restore_default_threads():
    yield
    fastnn.set_num_threads(None)


@pytest.mark.parametrize(
    ("workload", "shape"), PARALLEL_CASES, ids=lambda value: getattr(value, "__name__", str(value))
)
def test_results_are_bitwise_identical_on_any_thread_count(isa, dtype, workload, shape):
    fastnn.set_num_threads(1)
    expected = serialize_results(workload(Arrays(dtype), *shape))
    for threads in (2, 3, 5, 8):
        fastnn.set_num_threads(threads)
        assert fastnn.get_num_threads() == threads
        assert not find_mismatches(workload(Arrays(dtype), *shape), expected), f"{threads} threads"


@linux_only
@pytest.mark.no_sanitizer
def test_maximum_thread_count_on_an_external_openmp_runtime():
    pytest.importorskip("torch")
    code = """
        import torch, fastnn.torch
        torch.set_num_threads(256)
        square = torch.ones(1024, 1024)
        print(fastnn.torch.linear(square, square).min().item())
    """
    assert get_python_output(code, MALLOC_CHECK_="3", timeout=300) == "1024.0"


def test_concurrent_python_threads(dtype):
    # Sizes differ, so that one call's scratch or output would be wrong for another.
    sizes = [(200 + 7 * number, 150 - 5 * number) for number in range(6)]
    expected = {size: serialize_results(run_all_kernels(Arrays(dtype), *size)) for size in sizes}

    def check(size):
        fastnn.set_num_threads(2 + size[0] % 4)
        return find_mismatches(run_all_kernels(Arrays(dtype), *size), expected[size])

    with ThreadPoolExecutor(len(sizes)) as pool:
        assert not any(pool.map(check, sizes * 8))


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (10**6, ValueError), (1.5, TypeError)]
)
def test_bad_thread_count(count, error):
    before = fastnn.get_num_threads()
    with pytest.raises(error, match=f"n must be .* got {count}"):
        fastnn.set_num_threads(count)
    assert fastnn.get_num_threads() == before


@pytest.mark.parametrize(("value", "expected"), [("1", "1"), ("3", "3"), ("5,2", "5")])
def test_omp_num_threads(value, expected):
    assert get_python_output(PRINT_THREADS, OMP_NUM_THREADS=value) == expected


def test_invalid_omp_num_threads_is_ignored():
    assert get_python_output(PRINT_THREADS, OMP_NUM_THREADS="many") == get_python_output(
        PRINT_THREADS
    )


@linux_only
def test_affinity_of_one_core():
    core = min(os.sched_getaffinity(0))
    assert (
        get_python_output(f"import os; os.sched_setaffinity(0, [{core}]); {PRINT_THREADS}") == "1"
    )


@pytest.mark.parametrize("explicit_count", [None, 4])
def test_threadpoolctl_limits_the_count(explicit_count):
    fastnn.set_num_threads(explicit_count)
    before = fastnn.get_num_threads()
    with threadpool_limits(1):
        assert fastnn.get_num_threads() == 1
    assert fastnn.get_num_threads() == before


@pytest.mark.parametrize("user_api", [None, "openmp"])
def test_threadpoolctl_limit_equal_to_omp_num_threads(user_api):
    code = f"""
        import fastnn
        from threadpoolctl import threadpool_limits

        fastnn.set_num_threads(8)
        with threadpool_limits(1, {user_api!r}):
            print(fastnn.get_num_threads())
        print(fastnn.get_num_threads())
    """
    assert get_python_output(code, OMP_NUM_THREADS="1").split() == ["1", "8"]


def test_threadpoolctl_limit_applies_to_the_calling_thread_only():
    fastnn.set_num_threads(4)
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(fastnn.get_num_threads).result()
        with threadpool_limits(1, "openmp"):
            assert pool.submit(fastnn.get_num_threads).result() == expected


@linux_only
@pytest.mark.parametrize("first_import", ["sklearn.ensemble", "fastnn"])
def test_workers_use_all_cpus_when_openmp_binds_the_caller(first_import):
    pytest.importorskip("sklearn")
    code = f"""
        import os, time
        allowed = os.sched_getaffinity(0)
        import {first_import}
        import fastnn, numpy

        print(fastnn.get_num_threads())
        existing = set(os.listdir("/proc/self/task"))
        fastnn.set_num_threads(2)
        fastnn.linear(numpy.ones((256, 256)), numpy.ones((256, 256)))
        (worker,) = set(os.listdir("/proc/self/task")) - existing
        deadline = time.monotonic() + 1.5
        while os.sched_getaffinity(int(worker)) != allowed and time.monotonic() < deadline:
            time.sleep(0.001)
        print(os.sched_getaffinity(int(worker)) == allowed)
    """
    assert get_python_output(code, OMP_PROC_BIND="true").split() == [
        get_python_output(PRINT_THREADS),
        "True",
    ]


@linux_only
def test_openmp_binding_does_not_widen_the_initial_affinity_mask():
    code = f"import os; os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}]); {PRINT_THREADS}"
    assert get_python_output(code, OMP_PROC_BIND="true") == "1"


@linux_only
@pytest.mark.no_sanitizer
@pytest.mark.parametrize(
    "limit", ["RLIMIT_AS, (4 << 30, 4 << 30)", "RLIMIT_NPROC, (1, 1)"], ids=["memory", "processes"]
)
def test_kernels_run_when_workers_cannot_start(limit):
    code = f"""
        import fastnn, numpy, resource
        fastnn.set_num_threads(8)
        square = numpy.ones((512, 512), "float32")
        resource.setrlimit(resource.{limit})
        print(*(fastnn.linear(square, square)[0].min() for _ in range(2)))
    """
    assert get_python_output(code, OMP_STACKSIZE="2G", OPENBLAS_NUM_THREADS="1") == "512.0 512.0"


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def make_version_1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100000}


@linux_only
@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/hidden/by/the/container", {"cpu.max": "200000 100000"}, 2),
        ("4:cpu,cpuacct:/a", make_version_1_files("cpu,cpuacct/a", 150000), 2),
        ("4:cpu:/", make_version_1_files("cpu", -1), None),
        (
            "5:cpuset:/a\n4:cpu:/a\n0::/",
            make_version_1_files("cpuset/a", 1) | make_version_1_files("cpu", 300000),
            3,
        ),
    ],
)
def test_cgroup_quota(tmp_path, groups, files, expected):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    write_files(tmp_path, {"proc/self/cgroup": groups, **tree})
    assert get_cpu_quota(str(tmp_path)) == expected


@linux_only
@pytest.mark.parametrize(
    ("group", "mount", "files"),
    [
        (
            "4:cpuacct,cpu:/a",
            "/ /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct",
            make_version_1_files("sys/fs/cgroup/cpu,cpuacct/a", 300000),
        ),
        (
            "4:cpu:/docker/abc/job",
            "/docker/abc /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu",
            make_version_1_files("sys/fs/cgroup/cpu", 800000)
            | make_version_1_files("sys/fs/cgroup/cpu/job", 300000),
        ),
        (
            "0::/pod/job",
            r"/pod /control\040groups rw - cgroup2 none rw",
            {"control groups/job/cpu.max": "300000 100000"},
        ),
    ],
    ids=["reordered controllers", "subgroup in a container", "custom mount point"],
)
def test_cgroup_quota_follows_mountinfo(tmp_path, group, mount, files):
    mounts = f"1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n2 0 0:2 {mount}"
    write_files(tmp_path, {"proc/self/cgroup": group, "proc/self/mountinfo": mounts, **files})
    assert get_cpu_quota(str(tmp_path)) == 3


def test_no_cgroups_means_no_quota(tmp_path):
    assert get_cpu_quota(str(tmp_path)) is None


def test_default_count_follows_the_quota(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("fastnn._threads.get_cpu_quota", lambda: 1)
    fastnn.set_num_threads(None)
    assert fastnn.get_num_threads() == 1
    monkeypatch.undo()  # before the fixture recomputes the default


@pytest.mark.parametrize("name", fastnn.info()["available_isas"])
def test_fastnn_isa_forces_an_instruction_set(name):
    assert get_python_output("import fastnn; print(fastnn.info()['isa'])", FASTNN_ISA=name) == name


def test_unknown_fastnn_isa_lists_the_choices():
    result = run_python("-c", "import fastnn", FASTNN_ISA="mmx")
    assert result.returncode == 1
    assert "FASTNN_ISA is 'mmx'" in result.stderr
    assert ", ".join(fastnn.info()["available_isas"]) in result.stderr


def test_kernel_module_for_another_cpu_raises_import_error():
    """Narrows `cpu_targets`, so that a CPU with every instruction set has unsupported ones too."""
    active = fastnn.info()["isa"]
    modules = [module.name for module in iter_modules(fastnn._native.__path__)]
    unsupported = [name for name in modules if "_float" in name and not name.startswith(active)]
    if not unsupported:
        pytest.skip("built for one instruction set")
    code = f"""
        from importlib import import_module
        from fastnn._native import runtime
        runtime.cpu_targets = ({active!r},)
        for name in {unsupported}:
            try:
                import_module("fastnn._native." + name)
            except ImportError as error:
                print(error)
    """
    assert get_python_output(code, FASTNN_ISA=active).splitlines() == [
        f"the {name.partition('_')[0]} kernels cannot run on this CPU, which supports: {active}"
        for name in unsupported
    ]
