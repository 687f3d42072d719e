from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch
from fresh_python import get_python_output, linux_only, run_python
from torch import nn
from torch_helpers import (
    isolate_torch_state,  # noqa: F401
    run_both_passes,
)

import fastnn
from fastnn._native import runtime
from fastnn.torch import accelerate
from fastnn.torch._runtime import call_on_torch_threads


@pytest.fixture
def model_and_input():
    """Large enough for every thread."""
    layers = [nn.Linear(300, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 99)]
    model, x = accelerate(nn.Sequential(*layers)), torch.randn(256, 300)
    return model, x


def test_results_are_bitwise_identical_on_any_number_of_threads(model_and_input):
    results = []
    for threads in (1, 2, 5, 3):
        torch.set_num_threads(threads)
        results.append(run_both_passes(*model_and_input)[:3])
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)


def test_python_threads_may_call_at_once(model_and_input):
    model, x = model_and_input
    expected = model.eval()(x)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: torch.equal(model(x), expected), range(40)))


def test_thread_count_is_pytorchs_only_inside_the_adapter():
    torch.set_num_threads(7)
    outside = fastnn.get_num_threads()
    assert call_on_torch_threads(runtime.get_thread_count) == 7
    with pytest.raises(ZeroDivisionError):
        call_on_torch_threads(divmod, 1, 0)
    assert fastnn.get_num_threads() == outside
    fastnn.set_num_threads(3)
    assert call_on_torch_threads(runtime.get_thread_count) == 3


@linux_only
@pytest.mark.no_sanitizer
def test_starts_no_threads_of_its_own_except_in_a_forked_child():
    code = """
        import os, signal, torch, fastnn.torch

        def count_started_threads():
            before = len(os.listdir("/proc/self/task"))
            assert (fastnn.torch.linear(x, x).numpy() == 400).all()
            return len(os.listdir("/proc/self/task")) - before

        torch.set_num_threads(2)
        x = torch.ones(400, 400)
        print(count_started_threads(), flush=True)
        if os.fork() == 0:
            signal.alarm(50)
            print(count_started_threads(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert get_python_output(code).split() == ["0", "1"]


def test_more_threads_than_the_pool_has_workers():
    code = """
        import torch, fastnn.torch
        layer, x = fastnn.torch.accelerate(torch.nn.Linear(256, 256)), torch.randn(2048, 256)
        expected = layer(x)
        torch.set_num_threads(256)
        actual = layer(x)
        print(actual.grad_fn.name(), torch.equal(actual, expected))
    """
    assert get_python_output(code, OMP_WAIT_POLICY="passive") == "FastnnRegionBackward True"


TWO_RANKS = """
import copy, os, sys
import torch, fastnn.torch
from torch import distributed, nn
from torch_helpers import count_fastnn_nodes

class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.used, self.unused = (
            nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6), nn.Tanh()) for _ in range(3)
        )

    def forward(self, x):
        features = self.trunk(x)
        return self.used(features), self.unused(features)

def train(model, optimizer_type, rows):
    optimizer = optimizer_type(model.parameters(), lr=0.1, weight_decay=0.1)
    for step in range(5):
        optimizer.zero_grad()
        scores = model(x[step, rows])[0]
        nn.functional.cross_entropy(scores, labels[step, rows]).backward()
        optimizer.step()
    return count_fastnn_nodes(scores)

def distribute(model):
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

torch.manual_seed(0)
torch.set_num_threads(1)
torch.set_default_dtype(torch.float64)
x, labels = torch.randn(5, 16, 6), torch.randint(4, (5, 16))
initial = TwoHeads()
expected = copy.deepcopy(initial)
train(expected, torch.optim.Adam, slice(None))

rank = int(os.fork() == 0)
distributed.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
for convert in (
    lambda model: distribute(fastnn.torch.accelerate(model)),
    lambda model: distribute(torch.compile(model, backend="fastnn")),
    lambda model: torch.compile(distribute(model), backend="fastnn"),
):
    torch.compiler.reset()
    model = copy.deepcopy(initial)
    assert train(convert(model), fastnn.torch.optim.Adam, slice(rank, None, 2)) >= 2
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)
    torch.testing.assert_close(model.unused.state_dict(), initial.unused.state_dict())
distributed.barrier()
distributed.destroy_process_group()
sys.exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""


@linux_only
@pytest.mark.no_sanitizer
def test_two_processes_match_one_on_the_joined_batch(tmp_path):
    store_uri = (tmp_path / "rendezvous").as_uri()
    result = run_python("-c", TWO_RANKS, store_uri, timeout=180, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
