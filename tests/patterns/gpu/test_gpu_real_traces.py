"""Each signature and each trap of the device patterns, on traces from real GPUs."""

import json
from pathlib import Path

import pytest

from tests.support.gpu import of_pattern, real_run, real_summary, summary_of
from torchtidy.trace.intervals import Intervals

# For each trace: its verdict and the patterns of its findings. Change it only on purpose.
EXPECTED = json.loads(Path(__file__).with_name("gpu_real_traces.json").read_text())
HOST_OVERHEAD = {"launch-bound", "host-sync", "single-tensor-optimizer", "zero-grad-fill", "sync-dataloader"}


def found(name, slug):
    return of_pattern(real_summary(name), slug)


def calls(name, slug):
    """Over the whole trace, where a finding counts per step."""
    return round(sum(finding.count for finding in found(name, slug)) * real_run(name).timeline.period.count)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_verdict_and_the_findings(name):
    summary = real_summary(name)
    verdict = summary.breakdown.verdict if summary.breakdown else "no verdict"
    slugs = sorted({finding.pattern for finding in summary.findings})
    assert f"{verdict}: {', '.join(slugs) or 'nothing'}" == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_figures_add_up(name):
    summary = real_summary(name)
    savings = [finding.saving_s for finding in summary.findings + summary.minor]
    # Reports cap a saving just below the step, and none may need that.
    assert all(0 <= saving < 0.95 * summary.step_time_s for saving in [*savings, summary.total_saving_s])
    if summary.breakdown is None:
        return
    parts, idle = summary.breakdown.parts_s, summary.breakdown.idle_s
    assert sum(parts.values()) == pytest.approx(summary.step_time_s)
    assert sum(idle.values()) == pytest.approx(parts["idle"])
    assert summary.total_saving_s <= summary.step_time_s - idle.get("start-up", 0)
    if parts["compute"] + parts["communication"] > 0.9 * (summary.step_time_s - idle.get("start-up", 0)):
        assert HOST_OVERHEAD.isdisjoint(finding.pattern for finding in summary.findings)


@pytest.mark.parametrize(
    ("name", "slug", "count", "words"),
    [
        ("a100-switch-moe", "host-sync", 20, "`if`"),
        ("mi300-resnet18-malloc-churn", "host-sync", 5, "`.item()`"),
        ("mi300-sd35-compile", "host-sync", 3, "`nonzero`"),
        ("a100-pageable-streams", "host-sync", 100, "`.cpu()`"),
        ("a100-pageable-streams", "pageable-copy", 100, "400.0 MiB"),
        # Six more copies are the labels, of a few hundred bytes.
        ("v100-resnet50-workers0", "pageable-copy", 6, "18.4 MiB"),
        ("a100-switch-moe", "fp32-matmul", 131, "TF32"),
        ("rtx3060-compile-train", "fp32-matmul", 255, "RTX 3060"),
        ("rtx3060-cudagraph-train", "fp32-matmul", 255, "RTX 3060"),
        ("a100-pageable-streams", "fp32-matmul", 1000, "TF32"),
        ("v100-resnet50-workers4", "no-mixed-precision", 1555, "convolutions"),
        # Five more odd-sized matmuls are start-up, or did not run on a fallback kernel.
        ("a100-particle-amp", "misaligned-matmul", 17, "61 to 64"),
        ("a100-ddp-resnet50", "layout-conversion", 633, "NHWC"),
        # The file's other 238 were queued before its first step.
        ("mi300-resnet-checkpoint", "layout-conversion", 705, "NHWC"),
        ("mi210-gpu-only", "layout-conversion", 168, "NHWC"),
        ("mi300-resnet18-malloc-churn", "allocator-churn", 2820, "1,460 allocations and 1,360 frees"),
        ("a100-ddp-resnet50", "exposed-communication", 21, "84%"),
        ("mi300-resnet-checkpoint", "exposed-communication", 12, "no compute"),
        # All but one of these are the job's own kernels, and not NCCL's.
        ("b200-llm-eager", "exposed-communication", 74, "no compute"),
        ("h100-tiny-transformer", "launch-bound", 48, "median"),
    ],
)
def test_positives(name, slug, count, words):
    assert calls(name, slug) == count
    assert any(words in finding.message for finding in found(name, slug))


@pytest.mark.parametrize(
    ("name", "slug", "why"),
    [
        ("a100-recsys-items", "host-sync", "its items read host tensors"),
        ("gp100-step-loop", "pageable-copy", "a few bytes each"),
        ("a100-alexnet-coldstart", "pageable-copy", "a model is moved once"),
        ("mi250-toy-train", "pageable-copy", "ROCm does not say"),
        ("h100-tiny-transformer", "fp32-matmul", "TF32 is on, though not every name says so"),
        ("v100-resnet50-workers0", "fp32-matmul", "Volta has no TF32"),
        ("a100-particle-amp", "fp32-matmul", "fp16_sgemm is half precision"),
        ("sampled-recsys-rank0", "fp32-matmul", "TF32 is on, and some sgemm remains"),
        ("mi300-resnet18-malloc-churn", "fp32-matmul", "AMD reports a major version of 9"),
        ("a100-particle-amp", "no-mixed-precision", "autocast is on"),
        ("gp100-step-loop", "no-mixed-precision", "Pascal has no tensor cores"),
        ("mi300-resnet-checkpoint", "misaligned-matmul", "an odd batch on AMD"),
        ("cudagraph-small-matmuls", "misaligned-matmul", "float32"),
        ("mi300-resnet-checkpoint", "launch-bound", "tiny kernels on a busy device"),
        ("rtx3060-cudagraph-train", "launch-bound", "graphs keep the device busy"),
        ("v100-resnet50-workers0", "layout-conversion", "only 3 of its convolutions convert"),
        ("a100-particle-amp", "layout-conversion", "1-d convolutions have no channels-last"),
        ("a100-alexnet-coldstart", "allocator-churn", "warm-up"),
        ("a100-switch-moe", "allocator-churn", "growth"),
        ("a100-ddp-resnet50", "redundant-allreduce", "one backward pass for each update"),
        ("mi300-resnet-checkpoint", "redundant-allreduce", "one backward pass for each update"),
        ("a100-ddp-resnet50", "data-parallel", "it is DDP"),
    ],
)
def test_traps(name, slug, why):
    assert not found(name, slug), why


def test_a_sync_is_not_charged_with_its_wait():
    timeline = real_run("a100-switch-moe").timeline
    assert (timeline.waits.end - timeline.waits.start).sum() > 380e6
    assert found("a100-switch-moe", "host-sync")[0].saving_s < 5e-3


def test_a_loop_explains_its_tiny_kernels_and_its_syncs():
    """The signatures of both are there, 4,096 times over, but one edit of the loop removes them."""
    summary = real_summary("gp100-loop-indexing")
    assert not of_pattern(summary, "launch-bound")
    assert sum(finding.count for finding in of_pattern(summary, "host-sync")) <= 3
    ignoring_loops = summary_of(real_run("gp100-loop-indexing"), ignore=["for-loop-indexing"])
    assert sum(finding.count for finding in of_pattern(ignoring_loops, "host-sync")) == 4097
    assert of_pattern(ignoring_loops, "launch-bound")


def test_only_eager_launches_count_where_a_trace_has_graphs_too():
    run = real_run("cudagraph-small-matmuls")
    replayed = run.timeline.kernels.launched_by(run.trace.host.matching("GraphLaunch"))
    eager = run.timeline.kernels.compute & ~replayed
    assert 0 < calls("cudagraph-small-matmuls", "launch-bound") <= eager.sum() < replayed.sum()


def test_exposed_communication_is_bounded_by_what_nothing_overlaps():
    (finding,) = found("a100-ddp-resnet50", "exposed-communication")
    assert finding.saving_s == pytest.approx(39.6e-3 / 3, rel=0.02)
    assert "host is too slow" in finding.message


def test_a_cold_start_is_not_steady_state():
    summary = real_summary("a100-alexnet-coldstart")
    assert summary.breakdown.idle_s["start-up"] > 0.99 * summary.step_time_s
    assert "start-up" in summary.breakdown.reason


def test_kernels_that_overlap_count_once():
    run = real_run("b200-llm-eager")
    device, kernels = run.trace.device, run.timeline.kernels.kernels
    assert device.duration[kernels].sum() > Intervals.of(device, kernels).total == 10_793_638


def test_the_loaders_estimate_is_near_what_workers_really_saved():
    slow, fixed = real_summary("v100-resnet50-workers0"), real_summary("v100-resnet50-workers4")
    assert slow.findings[0].pattern == "sync-dataloader"
    assert not of_pattern(fixed, "sync-dataloader")
    assert slow.findings[0].saving_s == pytest.approx(slow.step_time_s - fixed.step_time_s, rel=0.2)
