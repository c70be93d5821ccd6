"""host-sync, pageable-copy, launch-bound and allocator-churn, and how they share out the idle time."""

import pytest

from tests.support.gpu import LOADER, PAGEABLE, found, of_pattern, summary_of, true_saving_s
from tests.support.trace_builder import A100, MI300, TraceBuilder
from torchtidy.costs.timeline import breakdown

MIB = 2**20


def masked(job):
    with job.spans("aten::index", "aten::nonzero"):
        job.memcpy("DtoH (Device -> Pinned)", 2)


def nonzero(job):
    with job.span("aten::nonzero"):
        job.memcpy("DtoH (Device -> Pinned)", 2)


def branch(job):
    with job.span("aten::is_nonzero"):
        job.item()


def scaler(job):
    job.op("aten::_amp_foreach_non_finite_check_and_unscale_", kernel="unscale")
    job.item()
    job.op("aten::_amp_update_scale_", kernel="update")


SYNCS = {
    "`.item()`": TraceBuilder.item,
    "`.cpu()`": lambda job: job.to("DtoH (Device -> Pageable)", 5),
    "copy to the device": lambda job: job.to(PAGEABLE, 2),
    "boolean mask": masked,
    "`nonzero`": nonzero,
    "`if`": branch,
    "`synchronize()`": TraceBuilder.synchronize,
    "GradScaler": scaler,
}


def syncing(fixed, steps, sync=TraceBuilder.item, gpu=A100, python_us=3000, device_us=10_000):
    job = TraceBuilder(gpu)
    for _ in job.steps(steps):
        job.python(python_us)
        job.op("aten::gelu", kernel="gelu", device_us=device_us)
        if not fixed:
            sync(job)
    return job


@pytest.mark.parametrize("gpu", [A100, MI300], ids=["cuda", "rocm"])
@pytest.mark.parametrize("kind", SYNCS)
def test_a_sync_saves_the_gap_after_it_and_not_its_wait(kind, gpu):
    (finding,) = found(syncing(False, 3, SYNCS[kind], gpu), "host-sync")
    assert kind in finding.message
    assert (finding.count, finding.estimate) == (1, "modelled")
    assert finding.saving_s == pytest.approx(3e-3, rel=0.05)


def test_a_sync_saves_no_more_than_the_host_could_get_ahead():
    options = {"python_us": 10_000, "device_us": 2000}
    (finding,) = found(syncing(False, 3, **options), "host-sync")
    assert finding.saving_s == pytest.approx(true_saving_s(syncing, **options), rel=0.05)
    assert finding.saving_s < 2.1e-3


def test_item_on_a_host_tensor_is_no_sync():
    def read(job):
        with job.spans("aten::item", "aten::_local_scalar_dense"):
            job.python(50)

    assert not found(syncing(False, 3, read, python_us=20_000), "host-sync")


def test_the_profilers_closing_sync_is_not_the_users():
    job = TraceBuilder()
    job.op("aten::gelu", kernel="gelu", device_us=5000)
    job.synchronize()
    assert not found(job, "host-sync")


def test_each_line_gets_its_own_gap():
    job = TraceBuilder()
    for _ in job.steps(3):
        for line, gap_us in ((10, 3000), (20, 1000)):
            job.op("aten::gelu", kernel="gelu", device_us=5000)
            with job.frame("train.py", line, "log"):
                job.item()
            job.python(gap_us)
    savings = {finding.line: finding.saving_s for finding in found(job, "host-sync")}
    assert savings == pytest.approx({10: 3e-3, 20: 1e-3}, rel=0.05)


def ordinary_loop(fixed, steps, *, reads):
    job = TraceBuilder()
    for _ in job.steps(steps):
        for _ in ("inputs", "labels"):
            job.to("HtoD (Pinned -> Device)", 5, blocking=not fixed)
        job.python(3000)
        job.op("aten::gelu", kernel="gelu", device_us=10_000)
        if reads and not fixed:
            job.item()
    return job


@pytest.mark.parametrize("reads", [True, False])
def test_the_fix_names_the_syncs_that_the_wait_would_move_to(reads):
    (finding,) = found(ordinary_loop(False, 4, reads=reads), "host-sync")
    assert finding.saving_s == pytest.approx(true_saving_s(ordinary_loop, reads=reads), rel=0.05)
    assert "the wait only moves there" in finding.fix


def test_syncs_in_one_function_are_named_together():
    def both(job):
        with job.frame("train.py", 10, "select"):
            nonzero(job)
            job.item()

    (finding,) = found(syncing(False, 3, both), "host-sync")
    assert finding.count == 2
    assert all(name in finding.message for name in ("`nonzero`", "`.item()`"))


def test_without_stacks_the_annotation_says_where():
    def logs(job):
        with job.span("metrics"):
            job.item()

    assert found(syncing(False, 3, logs), "host-sync")[0].module == "metrics"


@pytest.mark.parametrize(
    ("gpu", "route", "kind"),
    [
        (A100, "DtoH (Device -> Pinned)", "copy to the host"),
        (A100, "DtoH (Device -> Pageable)", "copy to the host"),
        (A100, PAGEABLE, "copy to the device"),
        (MI300, "DtoD (Device -> Device)", "copy to the host"),
    ],
)
def test_without_ops_a_copys_sync_is_not_taken_for_an_explicit_one(gpu, route, kind):
    (finding,) = found(syncing(False, 3, lambda job: job.memcpy(route, 2), gpu), "host-sync")
    assert kind in finding.message
    assert (finding.count, finding.saving_s) == (1, pytest.approx(3e-3, rel=0.05))


def test_a_thread_that_launches_no_kernels_holds_nobody_back():
    def prefetch(job):
        before = job.now
        with job.thread(3):
            job.to("DtoH (Device -> Pageable)", 5)
        job.now = before

    assert not found(syncing(False, 3, prefetch, python_us=12_000), "host-sync")


def test_ddps_wait_for_its_own_timers_is_not_the_users():
    def forward(job):
        with job.span("DistributedDataParallel.forward"):
            job.synchronize("EventSynchronize")

    assert not found(syncing(False, 3, forward), "host-sync")


def test_a_gap_that_the_loader_explains_is_not_the_syncs_too():
    job = TraceBuilder()
    for _ in job.steps(4):
        job.op(LOADER, 8000)
        job.op("aten::gelu", kernel="gelu", device_us=10_000)
        job.item()
    assert [finding.pattern for finding in summary_of(job.run()).findings] == ["sync-dataloader"]


def copying(fixed, steps, nbytes=48 * MIB, route=PAGEABLE, gpu=A100):
    job = TraceBuilder(gpu)
    for _ in job.steps(steps):
        if fixed:
            job.to("HtoD (Pinned -> Device)", nbytes / 24e3, nbytes=nbytes, blocking=False)
        else:
            job.to(route, nbytes / 8e3, nbytes=nbytes)
            job.to(route, 1, nbytes=256)  # the labels
        job.op("aten::gelu", 500, kernel="gelu", device_us=10_000)
    return job


def test_a_pageable_copy_is_one_finding_with_what_pinning_saves():
    (finding,) = summary_of(copying(False, 4).run()).findings
    assert finding.pattern == "pageable-copy"
    assert "48.0 MiB" in finding.message
    assert finding.saving_s == pytest.approx(true_saving_s(copying), rel=0.05)


@pytest.mark.parametrize("job", [copying(True, 3), copying(False, 3, nbytes=512)], ids=["pinned", "small"])
def test_other_copies_are_left_alone(job):
    assert not found(job, "pageable-copy")


def test_moving_a_model_is_no_pageable_copy():
    job = TraceBuilder()
    for size in range(1, 9):
        job.to(PAGEABLE, 500, nbytes=size * MIB)
    job.op("aten::gelu", kernel="gelu", device_us=1000)
    assert not found(job, "pageable-copy")
    for _ in range(3):
        job.to(PAGEABLE, 500, nbytes=MIB)
        job.op("aten::gelu", kernel="gelu", device_us=1000)
    assert found(job, "pageable-copy")[0].count == 3


def test_a_batch_of_many_tensors_is_no_model():
    job = TraceBuilder()
    with job.step():
        for size in range(1, 9):
            job.to(PAGEABLE, 500, nbytes=size * MIB)
        job.op("aten::gelu", kernel="gelu", device_us=1000)
    assert found(job, "pageable-copy")[0].count == 8


def test_rocm_cannot_tell_pageable_from_pinned():
    summary = summary_of(copying(False, 3, route="HtoD (Host -> Device)", gpu=MI300).run())
    assert not of_pattern(summary, "pageable-copy")
    assert "ROCm" in next(skip.reason for skip in summary.skipped if skip.pattern == "pageable-copy")


def tiny_kernels(job, count=100, name="aten::add"):
    for _ in range(count):
        job.op(name, 20, kernel="elementwise", device_us=3)


def stepping(*parts):
    job = TraceBuilder()
    for _ in job.steps(3):
        for part in parts:
            part(job)
    return job


def test_tiny_kernels_on_an_idle_device():
    job = stepping(tiny_kernels)
    (finding,) = found(job, "launch-bound")
    assert (finding.count, finding.safety) == (100, "close")
    assert 0.5 * job.run().step_time_s < finding.saving_s <= breakdown(job.run()).parts_s["idle"]


def test_compiled_code_is_told_to_add_graphs():
    def compiled(job):
        with job.span("Torch-Compiled Region: 0/0"):
            tiny_kernels(job)

    assert "compiled already" in found(stepping(compiled), "launch-bound")[0].fix


def test_compiling_dropout_changes_training():
    (finding,) = found(stepping(lambda job: tiny_kernels(job, name="aten::native_dropout")), "launch-bound")
    assert finding.safety == "changes-training"


@pytest.mark.parametrize(
    "parts",
    [
        (lambda job: job.op("aten::gelu", kernel="gelu", device_us=5000), tiny_kernels),
        (lambda job: job.graph_launch([("elementwise", 3)] * 100), lambda job: job.python(800)),
        (lambda job: job.python(30_000), tiny_kernels),
    ],
    ids=["busy device", "graph already", "idle in Python"],
)
def test_tiny_kernels_that_are_not_the_trouble(parts):
    assert not found(stepping(*parts), "launch-bound")


def test_launches_that_the_optimizer_explains_are_not_reported_again():
    def optimizer(job):
        with job.span("Optimizer.step#SGD.step"):
            tiny_kernels(job, 200, "aten::add_")

    assert [f.pattern for f in summary_of(stepping(optimizer).run()).findings] == ["single-tensor-optimizer"]
    job = stepping(tiny_kernels, optimizer)
    summary = summary_of(job.run())
    assert of_pattern(summary, "launch-bound")[0].count == 100
    assert sum(finding.saving_s for finding in summary.findings) < summary.step_time_s


def allocating(fixed, steps):
    job = TraceBuilder()
    for _ in job.steps(steps):
        for _ in range(10):
            if not fixed:
                with job.span("aten::empty"):
                    job.call("Malloc", 200)
            job.op("aten::gelu", kernel="gelu", device_us=500)
            if not fixed:
                job.synchronize("Free")
    return job


def test_malloc_and_free_in_every_step():
    (finding,) = summary_of(allocating(False, 3).run()).findings
    assert (finding.pattern, finding.count) == ("allocator-churn", 20)
    assert "PYTORCH_NO_CUDA_MEMORY_CACHING" in finding.fix
    assert finding.saving_s == pytest.approx(true_saving_s(allocating), rel=0.05)


def test_frees_in_one_burst_mean_that_the_cache_is_emptied():
    def burst(name):
        return lambda job: [job.call(name, 200) for _ in range(12)]

    job = stepping(burst("Malloc"), tiny_kernels, burst("Free"))
    assert "empty_cache" in found(job, "allocator-churn")[0].fix


@pytest.mark.parametrize("frees_in", [(), (0,)], ids=["growth", "warm-up"])
def test_allocation_that_is_no_churn(frees_in):
    job = TraceBuilder()
    for index in job.steps(4):
        job.call("Malloc", 300)
        if index in frees_in:
            job.call("Free", 300)
        job.op("aten::gelu", kernel="gelu", device_us=500)
    assert not found(job, "allocator-churn")
