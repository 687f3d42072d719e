import os
import random
import signal
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Otherwise Apple's chips would test Accelerate in place of our kernels. It has its own tests.
os.environ.setdefault("FASTNN_GEMM", "own")

import fastnn
from fastnn import _dispatch

pytest.register_assert_rewrite("helpers")

# A shell starts background jobs with SIGINT ignored, and some tests need Ctrl-C to arrive.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    # The fixtures only choose an instruction set and a dtype, so examples may share them.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("brief", settings.get_profile("repeatable"), max_examples=5)
settings.load_profile("repeatable")

# The test modules that need only the extra `test-core`, which has wheels for every platform.
CORE_MODULES = {
    *("activations", "arguments", "batch_norm", "batch_norm_weights", "bf16", "caches"),
    *(
        "cython_api",
        "dropout",
        "embedding",
        "gemm",
        "graph_execution",
        "graph_replicas",
        "graph_training",
        "guard_pages",
    ),
    *("numerical_stability", "hierarchical", "large_passes", "layer_norm", "linear"),
    *("linear_cross_entropy", "linear_sparse", "loss_column_options", "losses", "memory"),
    *("network_sparse", "network_steps", "optim", "pointwise_losses", "post_ops", "process"),
    *("reordering", "self_check", "skipping", "threads"),
}


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run at most N cases of each test")
    parser.addoption("--core", action="store_true", help="run only the modules in CORE_MODULES")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("core") and collection_path.match("test_*.py"):
        return collection_path.stem.removeprefix("test_") not in CORE_MODULES or None
    return None


@pytest.hookimpl(trylast=True)  # after -k and -m have chosen
def pytest_collection_modifyitems(config, items):
    if limit := config.getoption("sample"):
        cases = defaultdict(list)
        for item in items:
            cases[item.nodeid.partition("[")[0]].append(item)
        items[:] = [
            item
            for name, group in cases.items()
            for item in random.Random(name).sample(group, min(limit, len(group)))
        ]


def _switched_to(isa):
    before = _dispatch.active
    _dispatch.use(isa)
    yield isa
    _dispatch.use(before)


@pytest.fixture(params=_dispatch.available)
def isa(request):
    """Runs the test on each instruction set that this machine has."""
    yield from _switched_to(request.param)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=[*_dispatch.available, "reference"])
def library(request):
    """`fastnn` on each instruction set, and then `fastnn.reference`."""
    if request.param == "reference":
        yield fastnn.reference
    else:
        for _ in _switched_to(request.param):
            yield fastnn
