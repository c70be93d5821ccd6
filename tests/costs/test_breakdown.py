import pytest

from tests.support.gpu import LOADER, PAGEABLE, summary_of
from tests.support.trace_builder import TraceBuilder
from torchtidy.costs.timeline import breakdown, step_view
from torchtidy.model.run import Run


def loads(job):
    job.op(LOADER, 6000)
    job.op("aten::mm", kernel="mm", device_us=3000)
    job.item()


def prepares_by_hand(job):
    job.python(6000)
    job.to(PAGEABLE, 100)
    job.op("aten::mm", kernel="mm", device_us=3000)


def launches(job):
    for _ in range(50):
        job.op("aten::add", 20, kernel="add", device_us=2)


def syncs(job):
    for _ in range(5):
        job.op("aten::mm", 700, kernel="mm", device_us=1000)
        job.item()


def communicates(job):
    job.op("aten::mm", kernel="mm", device_us=2000)
    job.all_reduce(3000)


def computes(job):
    for _ in range(50):
        job.op("aten::add", 20, kernel="add", device_us=100)


def played(step, steps=4):
    job = TraceBuilder()
    for _ in job.steps(steps):
        step(job)
    return job


@pytest.mark.parametrize(
    ("step", "verdict"),
    [
        (loads, "input-bound"),
        (prepares_by_hand, "input-bound"),
        (launches, "launch-bound"),
        (syncs, "sync-bound"),
        (communicates, "communication-bound"),
        (computes, "compute-bound"),
    ],
)
def test_verdicts(step, verdict):
    run = played(step).run()
    result = breakdown(run)
    assert result.verdict == verdict
    assert sum(result.parts_s.values()) == pytest.approx(run.step_time_s)
    assert sum(result.idle_s.values()) == pytest.approx(result.parts_s["idle"])


def test_overlapping_work_counts_once_and_compute_hides_the_rest():
    job = TraceBuilder()
    with job.step():
        job.launch("ncclDevKernel_AllReduce", 5000, stream=20)
        job.launch("first", 3000)
        job.launch("second", 2000, stream=9)
        job.memcpy("HtoD (Pinned -> Device)", 4000, blocking=False, stream=11)
        job.synchronize()
        job.python(1000)
    expected = {"compute": 3e-3, "copies": 1e-3, "communication": 1e-3, "idle": 1e-3}
    assert breakdown(job.run()).parts_s == pytest.approx(expected, rel=0.03)


def test_idle_time_goes_to_the_cause_and_not_to_the_sync_before_it():
    idle = breakdown(played(loads).run()).idle_s
    assert idle["data loading"] == pytest.approx(6e-3, rel=0.01)
    assert idle["syncs"] < 1e-4


def test_a_step_lasts_until_its_device_work_is_done():
    run = played(computes).run()
    assert run.trace.steps[1].end - run.trace.steps[1].start < 1_500_000
    assert run.step_time_s == pytest.approx(5e-3, rel=0.01)


@pytest.mark.parametrize(
    "warm_up",
    [
        lambda job: job.call("Malloc", 40_000),
        lambda job: job.call("LaunchKernel", 40_000),
        lambda job: job.call("MemcpyAsync", 40_000),
        lambda job: job.op("_compile.compile_inner (dynamo_timed)", 40_000),
    ],
)
def test_a_warm_up_step_is_left_out(warm_up):
    job = TraceBuilder()
    for index in job.steps(2):
        if index == 0:
            warm_up(job)
        computes(job)
        job.item()
    run = job.run()
    result = breakdown(run)
    assert run.step_time_s == pytest.approx(5e-3, rel=0.02)
    assert result.verdict == "compute-bound"
    assert "first step as start-up" in result.reason


def test_compiling_in_every_step_is_no_start_up():
    def step(job):
        job.op("_compile.compile_inner (dynamo_timed)", 40_000)
        computes(job)
        job.item()

    assert "while the host compiles" in breakdown(played(step).run()).reason


def test_without_steps_all_before_a_long_stall_is_start_up():
    job = TraceBuilder()
    job.op("aten::uniform_", 30_000)
    with job.span("aten::conv2d"):
        job.call("Free", 900_000)
    computes(job)
    result = breakdown(job.run())
    assert result.verdict == "compute-bound"
    assert result.idle_s["start-up"] == pytest.approx(0.93, rel=0.01)


def behind_earlier_steps(steps, *, recorded):
    """Recording begins while the device is still two steps behind."""
    job = TraceBuilder()
    computes(job)
    computes(job)
    job.events = [event for event in job.events if recorded and event["cat"] == "kernel"]
    for _ in job.steps(steps):
        computes(job)
    return job


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("steps", [1, 3])
def test_work_from_before_the_recording_is_not_the_first_steps(steps, recorded):
    run = behind_earlier_steps(steps, recorded=recorded).run()
    assert run.step_time_s == pytest.approx(5e-3, rel=0.01)
    assert run.timeline.steady_device.sum() == 50 * steps
    assert breakdown(run).parts_s["compute"] == pytest.approx(5e-3, rel=0.01)


def test_kernels_whose_launches_are_missing_throughout_are_the_steps_own():
    job = played(lambda job: (computes(job), job.item()), steps=2)
    job.events = [event for event in job.events if event["name"] != "cudaLaunchKernel"]
    assert job.run().timeline.steady_device.all()


def test_the_device_is_busy_while_any_of_several_is():
    job = TraceBuilder()
    for _ in job.steps(3):
        job.launch("first", 3000, device=0)
        job.launch("second", 4000, device=1)
        job.synchronize()
    assert breakdown(job.run()).parts_s["compute"] == pytest.approx(4e-3, rel=0.01)


def test_a_last_step_that_was_cut_off_is_left_out():
    job = played(launches, steps=1)
    with job.step():
        job.python(10)
    assert job.run().step_time_s == pytest.approx(1.275e-3, rel=0.01)


def test_what_the_profiler_added_comes_off_the_idle_time():
    trace = played(launches).trace()
    profiled, plain = breakdown(Run(trace)), breakdown(Run(trace, unprofiled_steps_s=(5e-4,)))
    assert plain.parts_s["compute"] == pytest.approx(profiled.parts_s["compute"], rel=0.01)
    assert sum(plain.parts_s.values()) == pytest.approx(5e-4)


def cpu_job(data_us, op_us, ops=1):
    job = TraceBuilder(gpu=None)
    for _ in job.steps(3):
        job.op(LOADER, data_us)
        for _ in range(ops):
            job.op("aten::mm", op_us)
        with job.backward("MmBackward0"):
            job.op("aten::mm", 2 * op_us)
        job.op("Optimizer.step#SGD.step", 500)
        job.python(500)
    return job


def test_on_the_cpu_what_the_profiler_added_comes_off_the_dispatch():
    result = breakdown(Run(cpu_job(2000, 2000).trace(), unprofiled_steps_s=(8.5e-3,)))
    parts = {"forward": 2, "backward": 4, "optimizer": 0.25, "data": 2, "communication": 0, "python": 0.25}
    assert result.parts_s == pytest.approx({name: ms / 1e3 for name, ms in parts.items()}, rel=0.01)
    assert f"real work take {6 / 8.5:.0%}" in result.reason


def test_no_slowdown_explains_the_dispatch_away():
    result = breakdown(Run(cpu_job(10, 2000).trace(), unprofiled_steps_s=(1e-3,)))
    assert result.parts_s["python"] > 0.01e-3
    assert "100%" not in result.reason


@pytest.mark.parametrize(
    ("job", "verdict"),
    [((6000, 1000), "input-bound"), ((10, 3000), "compute-bound"), ((10, 5, 400), "launch-bound")],
)
def test_cpu_verdicts(job, verdict):
    assert breakdown(cpu_job(*job).run()).verdict == verdict


def test_launches_without_kernels_give_no_verdict_and_say_how_to_record():
    job = TraceBuilder()
    with job.span("aten::mm"):
        job.call("LaunchKernel")
    summary = summary_of(job.run(), select=["host-sync"])
    assert summary.breakdown is None
    assert "ProfilerActivity.CUDA" in summary.skipped[0].reason


def test_the_step_view_is_thin_and_keeps_proportions():
    job = TraceBuilder()
    for _ in job.steps(2):
        for _ in range(1500):
            job.op("aten::add", 14.5, kernel="add", device_us=5)
    view = step_view(job.run())
    assert [lane.name for lane in view.lanes] == ["host", "device"]
    spans = view.lanes[1].spans
    assert len(spans) <= 400
    assert sum(length for _, length, _ in spans) == pytest.approx(view.length_s)
    busy = sum(length for _, length, label in spans if label == "compute")
    assert busy == pytest.approx(view.length_s / 4, rel=0.05)
