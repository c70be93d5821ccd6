"""The double itself: common models run on it, and it keeps the rules of CUDA that other tests rely on."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import simulated_gpu

pytestmark = pytest.mark.simulated_gpu


def kernel_names(work):
    with torch.profiler.profile() as profiler:
        before = simulated_gpu.kernels_launched()
        work()
        launched = simulated_gpu.kernels_launched() - before
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    names = [event.name for event in events if not event.name.startswith(("Memcpy", "Memset"))]
    assert len(names) == launched
    return " ".join(names)


def trained(layer, *shape, dtype=torch.float32):
    output = layer.to("cuda", dtype)(torch.ones(shape, device="cuda", dtype=dtype, requires_grad=True))
    (output[0] if isinstance(output, tuple) else output).sum().backward()


def attention():
    x = torch.ones(2, 4, 128, 64, device="cuda", dtype=torch.half, requires_grad=True)
    F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()


LAYERS = {
    "convolution": (lambda: trained(nn.Conv2d(3, 8, 3), 2, 3, 16, 16), "fprop dgrad wgrad"),
    "transposed": (lambda: trained(nn.ConvTranspose1d(4, 8, 3), 2, 4, 16, dtype=torch.half), "dgrad"),
    "batch norm": (lambda: trained(nn.BatchNorm2d(3), 2, 3, 16, 16), "bn_fw_tr bn_bw"),
    "lstm": (lambda: trained(nn.LSTM(4, 8, 2, bidirectional=True, proj_size=3), 5, 2, 4), "rnn_backward"),
    "gru": (lambda: trained(nn.GRU(4, 8, 2, dropout=0.1), 5, 2, 4), "rnn_forward"),
    "linear": (lambda: trained(nn.Linear(8, 8), 4, 8), "f32f32_f32f32"),
    "attention": (attention, "sdpa"),
    "fft": (lambda: torch.fft.rfft(torch.ones(64, device="cuda")), "regular_fft"),
    "jiterator": (lambda: torch.ones(4, device="cuda").erfinv(), "erfinv"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_library_launches_kernels_that_the_profiler_sees(name):
    work, expected = LAYERS[name]
    names = kernel_names(work)
    assert [part for part in expected.split() if part not in names] == []


def test_memory_runs_out_at_the_limit(monkeypatch):
    torch.ones(1, device="cuda")
    torch.cuda.empty_cache()
    monkeypatch.setenv("SIMULATED_GPU_MEMORY_MIB", str(torch.cuda.memory_reserved() // 2**20 + 3000))
    held = torch.empty(2**31, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held)


def test_sleep_queues_work_of_the_length_asked_for():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(95_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 49.9


def test_a_graph_runs_its_kernels_only_when_replayed():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = simulated_gpu.kernels_launched()
        x.sin_().cos_()
        assert simulated_gpu.kernels_launched() == before
    names = kernel_names(graph.replay)
    assert "sin_kernel" in names and "cos_kernel" in names


def test_a_small_upload_reads_back_and_what_is_computed_is_zero():
    x = torch.full((3,), 7).cuda()
    assert x.tolist() == [7, 7, 7]
    address = x.data_ptr()
    del x
    computed = torch.ones(3, dtype=torch.int64, device="cuda")
    assert (computed.data_ptr(), computed.tolist()) == (address, [0, 0, 0])


@pytest.mark.parametrize("shape", [(), (4, 4)])
def test_checks_of_values_pass(shape):
    x = torch.randn(shape, device="cuda")
    torch.testing.assert_close(x + 1, x + 2)
    assert not x.isnan().any()
