"""Capture on a CUDA device: step time, graphs, the driver, and a profiler that cannot reach the device."""

import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import torchtidy
from tests.support.live import profiled

pytestmark = pytest.mark.cuda


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_steps_that_start_on_an_empty_queue_are_not_timed():
    x, events = torch.zeros(8, device="cuda"), []

    def step():
        time.sleep(0.1)  # which the kernels of the step before hide
        x.add_(1)
        torch.cuda._sleep(200_000 * 1900)
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    run = profiled(step).run()
    events[-1].synchronize()
    assert run.step_time_s == pytest.approx(events[-2].elapsed_time(events[-1]) / 1e3, rel=0.1)


@pytest.mark.parametrize("warm_up", [0, 1, 2, 3, 5])
def test_a_step_inside_a_graph_capture_does_not_break_it(warm_up):
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torchtidy.profile() as prof:
        for _ in range(warm_up):
            x.add_(1)
            prof.step()
        with torch.cuda.graph(graph):
            x.add_(1)
            prof.step()
        for _ in range(12):
            graph.replay()
            prof.step()
    assert prof.run().trace.kernel_count
    assert not [warning for warning in prof.run().warnings if "stopped" in warning]


def test_a_profile_inside_a_graph_capture_stands_back():
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torchtidy.profile() as prof:
        x.add_(1)
    assert any("CUDA graph" in warning for warning in prof.run().warnings)


@pytest.mark.parametrize("trains", [True, False])
def test_replays_mark_steps_after_an_eager_warm_up(trains):
    model, x = nn.Linear(8, 8, device="cuda"), torch.zeros(4, 8, device="cuda")
    optimizer, graph = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph()

    def step():
        with torch.set_grad_enabled(trains):
            loss = model(x).sum()
        if trains:
            loss.backward()
            optimizer.step()

    with torchtidy.profile() as prof:
        for _ in range(3):
            step()
        with torch.cuda.graph(graph):
            step()
        for _ in range(20):
            graph.replay()
    trace = prof.run().trace
    assert len(trace.steps) == len(trace.named("cudaGraphLaunch")) == 3
    assert not trace.named("aten::linear")


def test_nodes_made_by_a_backward_pass_belong_to_the_first_forward_op():
    def backward_by_op(device):
        layer, x = nn.Linear(8, 8, device=device), torch.zeros(4, 8, device=device, requires_grad=True)

        def step():
            (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
            slope.square().mean().backward()

        ops = profiled(step, steps=2).run().graph.ops
        return {op.name: [node.name for node in op.backward] for op in ops if op.backward}

    found = backward_by_op("cuda")
    assert "TanhBackwardBackward0" in found["tanh"]
    assert "MmBackward0" in found["linear"]
    assert found == backward_by_op("cpu")


@pytest.mark.parametrize(("setting", "last"), [(None, None), ("1", "1")])
def test_cupti_is_torn_down_only_after_the_last_session(setting, last, monkeypatch):
    seen, stop = [], torch.profiler.profile.stop

    def stopping(profiler):
        seen.append(os.environ.get("TEARDOWN_CUPTI"))
        with monkeypatch.context() as patch:
            patch.setenv("TEARDOWN_CUPTI", "0")  # this process has more to profile
            stop(profiler)

    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    if setting:
        monkeypatch.setenv("TEARDOWN_CUPTI", setting)
    monkeypatch.setattr(torch.profiler.profile, "stop", stopping)
    profiled(torch.zeros(8, device="cuda").sin)
    assert seen == ["0", "0", "0", last]
    assert os.environ.get("TEARDOWN_CUPTI") == setting


SHARDED = """
import torch, torchtidy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
for shard in fully_shard, FullyShardedDataParallel:
    model = shard(torch.nn.Linear(8, 8, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters())
    with torchtidy.profile() as prof:
        for _ in range(12):
            model(torch.zeros(4, 8, device="cuda")).sum().backward()
            optimizer.step()
    report = prof.report(benchmark=False).to_dict()
    assert report["kernels"] and report["breakdown"] and prof.run().warnings == [], report["warnings"]
"""


def test_fsdp_has_kernels_and_a_breakdown():
    python("-c", SHARDED)


LOOP = """
x = torch.zeros(4, device="cuda")
with torchtidy.profile() as prof:
    for _ in range(6):
        x.add_(1)
        prof.step()
report = prof.report(benchmark=False).to_dict()
"""


@pytest.mark.simulated_gpu
def test_a_pluggable_allocator_is_profiled():
    plug = 'memory.change_current_allocator(memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free"))'
    script = f"import torch, torchtidy\nfrom torch.cuda import memory\n{plug}{LOOP}print(report['kernels'])"
    assert python("-c", script) == "3\n"


@pytest.mark.simulated_gpu
def test_a_lost_device_gives_kinetos_error_and_no_verdict():
    script = f"import torch, torchtidy{LOOP}print(report['breakdown'], report['warnings'])"
    printed = python("-c", script, SIMULATED_GPU_DENY_CUPTI="1", KINETO_LOG_LEVEL="2")
    assert printed.startswith("None")
    assert "recorded no kernel" in printed
    assert "CUPTI_ERROR" in printed
