"""The accelerator path. What needs no device is tested on a stand-in for `torch.cuda`."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchtidy
from benchmarks.overhead import differences
from tests import simulated_gpu
from tests.support.live import profiled
from torchtidy.capture.clock import Moment, active_device


@pytest.fixture
def cuda(monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            self.is_done = False

        def record(self, stream):
            self.stream, self.ms = stream, module.now_ms
            module.events.append(self)

        def synchronize(self):
            self.is_done = True

        def elapsed_time(self, later):
            assert self.is_done and later.is_done and self.stream == later.stream
            return later.ms - self.ms

    module = SimpleNamespace(Event=Event, events=[], now_ms=0, reserved=[0, 0], current=0, initialized=True)
    module.is_initialized = lambda: module.initialized
    module.current_device = lambda: module.current
    module.current_stream = lambda device: f"stream of {device}"
    module.device_count = lambda: 2
    module.memory_reserved = lambda index: module.reserved[index]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    return module


@pytest.mark.parametrize(
    ("initialized", "current", "reserved", "expected"),
    [(False, 0, None, None), (True, 0, [0, 0], None), (True, 0, [0, 9], 1), (True, 1, [9, 9], 1)],
)
def test_the_device_is_the_one_that_holds_tensors(cuda, initialized, current, reserved, expected):
    cuda.initialized, cuda.current, cuda.reserved = initialized, current, reserved
    assert active_device() == (expected and torch.device("cuda", expected))


def test_a_step_is_timed_on_its_devices_queue_without_waiting(cuda):
    before_use = Moment()
    cuda.reserved = [0, 9]
    start = Moment()
    cuda.now_ms = 3_600_000
    end = Moment()
    assert [(event.stream, event.is_done) for event in cuda.events] == [("stream of cuda:1", False)] * 2
    assert end.seconds_since(start) == 3600
    assert end.seconds_since(before_use) < 3600


def training(forward, device="cuda"):
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.2)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cuda")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            hidden = forward(model, torch.randn(8, 64, device=device, requires_grad=True))
            loss = torch.cat(hidden.chunk(4, dim=1), dim=1).float().square().mean() / 1e3
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


@pytest.mark.cuda
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_on_cuda_is_bit_equal_and_backward_finds_its_forward(reentrant):
    def forward(model, x):
        return model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)

    different, run = differences(lambda: training(forward), explicit=False, budget_s=2)
    assert (different, run.warnings) == ([], [])
    (cat,) = run.graph.named("cat")
    assert (cat.output.device, cat.autocast) == ("cuda:0", "float16")
    assert [node.name for node in cat.backward] == ["CatBackward0"]
    (mean,) = run.graph.named("mean")  # the backward of `cat` only makes views
    assert all(run.trace.event(row).device_work for row in (*cat.events, *mean.backward[0].events))


@pytest.mark.cuda
def test_a_step_lasts_until_its_kernels_are_done():
    x = torch.ones(8192, 8192, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    x @ x
    start.record()
    x @ x
    end.record()
    report = profiled(lambda: x @ x).report(benchmark=False).to_dict()
    assert report["kernels"] >= 3
    assert report["step_time_s"] > start.elapsed_time(end) / 1e3 / 3


@pytest.mark.cuda
def test_a_device_that_is_not_the_current_one_is_profiled():
    if torch.cuda.device_count() < 2 or torch.cuda.memory_reserved(0):
        pytest.skip("needs two devices, the first of them unused")
    assert profiled(training(lambda model, x: model(x), "cuda:1")).report().to_dict()["kernels"]
    assert torch.cuda.current_device() == 0


@pytest.mark.cuda
def test_a_cuda_graph_can_be_captured_and_replayed_meanwhile():
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torchtidy.profile() as prof:
        with torch.cuda.graph(graph):
            x.add_(1)
        for _ in range(12):
            graph.replay()
            prof.step()
    assert simulated_gpu.is_active() or x.tolist() == [12] * 8
    assert prof.report(benchmark=False).kernels > 0
    assert prof.run().warnings == []
