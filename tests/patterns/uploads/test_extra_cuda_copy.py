import pytest
import torch

import torchtidy
from tests.support import gpu
from tests.support.live import findings, matches
from tests.support.trace_builder import TraceBuilder

SLUG = "extra-cuda-copy"
DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
def test_each_spelling_is_found_at_its_line(device):
    x = torch.ones(4, 8, device=device)

    def step():
        a = torch.zeros(4, 8).to(device)
        b = torch.empty(4, 8).fill_(2).to(x)
        c = torch.arange(8).unsqueeze(0).type_as(x)
        d = torch.randn(4, 8)
        e = (torch.ones(4, 8).triu(1) * 3).to(device, torch.float16)
        return x + a + b + c + d.to(device) + e

    found = [match for _, match in matches(step, SLUG)]
    lines = [match.site.statement.line - step.__code__.co_firstlineno for match in found]
    assert sorted(lines) == [1, 2, 3, 4, 5]
    assert [line for line, match in zip(lines, found, strict=True) if match.safety != "exact"] == [4]


@pytest.mark.parametrize("device", DEVICES)
def test_needed_copies_are_not_findings(device):
    x, data = torch.ones(4, device=device), torch.arange(4.0)
    kept = []

    def step():
        padded = torch.zeros(4)
        padded[:2] = data[:2]
        through_numpy = torch.zeros(4)
        through_numpy.numpy()[0] = len(kept)
        counted = torch.ones(4)
        kept.append(counted.sum().item())
        unrelated = torch.zeros(4)
        kept.append(unrelated)
        moved = [
            each.to(device) for each in (data, padded, through_numpy, counted, torch.tensor([1.0, 2, 3, 4]))
        ]
        made = torch.tensor([1.0, 2, 3, 4], device=device) + torch.zeros(4, device=device).to(device)
        return x + sum(moved) + made, data + torch.zeros(4).to("cpu", torch.float64)

    assert matches(step, SLUG) == []


def test_weight_initialisation_is_not_a_finding():
    with torchtidy.profile() as prof:
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to("meta")
        weight = torch.randn(4, 4).to("meta").requires_grad_()
        model(torch.ones(2, 4, device="meta") @ weight)
    assert not gpu.of_pattern(prof.report(benchmark=False), SLUG)


def test_on_meta_it_is_rewritten_and_no_timing_is_claimed():
    x = torch.ones(512, 512, device="meta")
    (found,) = (
        it for it in findings(lambda: x + torch.ones(512, 512).to("meta"), True) if it.pattern == SLUG
    )
    assert (found.evidence, found.fix_pass, found.count) == ("proven", "create-on-device", 1)
    assert found.estimate != "measured" and found.benchmark is None and found.pass_saving_s is None
    assert len(found.graph_after.splitlines()) < len(found.graph_before.splitlines())
    assert "meta" in found.pass_note


@pytest.mark.cuda
def test_on_a_gpu_the_fix_is_measured():
    x = torch.ones(2048, 2048, device="cuda")
    (found,) = (it for it in findings(lambda: x + torch.ones(2048, 2048).cuda(), True) if it.pattern == SLUG)
    assert found.estimate == "measured" and found.benchmark.on_cuda and found.pass_saving_s > 0


def made_on_host(job, shape, name="zeros", **launch):
    with job.span(f"aten::{name}", shapes=[[]], concrete=[str(shape)]):
        job.op("aten::empty", shapes=[[]], concrete=[str(shape)])
        job.op("aten::zero_", 300, shapes=[shape], **launch)


def upload(job, shape):
    job.to(gpu.PAGEABLE, 200, shape=shape, nbytes=2**20)


def program(fixed, steps):
    job = TraceBuilder()
    for _ in job.steps(steps):
        if fixed:
            job.op("aten::zeros", kernel="fill", device_us=3)
        else:
            made_on_host(job, [512, 512])
            upload(job, [512, 512])
        job.op("aten::mm", kernel=gpu.TF32_GEMM, device_us=400)
        job.item()
    return job


def test_in_a_trace_it_is_likely_and_its_saving_comes_true():
    summary = gpu.summary_of(program(False, 4).run())
    (found,) = gpu.of_pattern(summary, SLUG)
    assert (found.evidence, found.estimate, found.count) == ("likely", "modelled", 1)
    assert found.saving_s == pytest.approx(gpu.true_saving_s(program), rel=0.1)
    assert not gpu.of_pattern(summary, "pageable-copy")
    assert not gpu.found(program(True, 4), SLUG)


def made_together(job, step):
    for shape in ([8, 4], [16]):
        made_on_host(job, shape)
    job.op("aten::unsqueeze", shapes=[[16], []])
    for shape in ([8, 4], [1, 16]):
        upload(job, shape)


def another_shape(job, step):
    made_on_host(job, [8, 4])
    upload(job, [8, 5])


def made_on_device(job, step):
    made_on_host(job, [8, 4], kernel="fill")
    upload(job, [8, 4])


def filled_with_data(job, step):
    made_on_host(job, [8, 4])
    job.op("aten::select", shapes=[[8, 4], [], []])
    job.op("aten::copy_", shapes=[[4], [4], []])
    upload(job, [8, 4])


def only_cast(job, step):
    made_on_host(job, [8, 4])
    job.op("aten::to", shapes=[[8, 4]])


def only_once(job, step):
    if step == 2:
        made_on_host(job, [8, 4])
        upload(job, [8, 4])


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (made_together, 2),
        *((body, 0) for body in (another_shape, made_on_device, filled_with_data, only_cast, only_once)),
    ],
)
def test_in_a_trace_shapes_and_launches_tell_which_tensor_moves(body, count):
    job = TraceBuilder()
    for step in job.steps(4):
        body(job, step)
        job.op("aten::mm", kernel=gpu.TF32_GEMM, device_us=400)
    assert sum(finding.count for finding in gpu.found(job, SLUG)) == count


@pytest.mark.parametrize(
    ("name", "count"), [("mi250-toy-train", 2), ("a100-alexnet-coldstart", 0), ("legacy-tiny-train", 0)]
)
def test_real_traces(name, count):
    assert sum(finding.count for finding in gpu.of_pattern(gpu.real_summary(name), SLUG)) == count
