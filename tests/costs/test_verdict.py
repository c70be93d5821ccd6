"""The verdict agrees with the findings and the profile, and is withheld where the trace cannot tell."""

import json

import numpy as np
import pytest

import torchtidy
from tests.support.trace_builder import A100, TraceBuilder
from torchtidy.costs.breakdown import Waste, breakdown
from torchtidy.costs.tables import step_profile
from torchtidy.model.run import Run
from torchtidy.model.samples import Samples
from torchtidy.source.places import Frame
from torchtidy.trace.intervals import Intervals


def looping(*, python_us, op_us, gpu=None, name="aten::mm"):
    job = TraceBuilder(gpu=gpu)
    for _ in job.steps(3):
        job.python(python_us)
        job.op(name, op_us, kernel="gemm" if gpu else None)
    return job


@pytest.mark.parametrize("gpu", [None, A100])
def test_a_step_of_numpy_is_not_launch_bound(gpu):
    result = breakdown(looping(python_us=9900, op_us=100, gpu=gpu).run())
    assert result.verdict == "python-bound"
    assert "99%" in result.reason


def test_many_tiny_ops_are_launch_bound():
    job = TraceBuilder(gpu=None)
    for _ in job.steps(3):
        for _ in range(100):
            job.python(10)
            job.op("aten::add", 3)
    assert breakdown(job.run()).verdict == "launch-bound"


@pytest.mark.parametrize("name", ["Torch-Compiled Region: 0/0", "torchvision::nms"])
def test_compiled_code_and_custom_ops_are_real_work(name):
    job = TraceBuilder(gpu=None)
    for _ in job.steps(3):
        job.op(name, 5000, category="cpu_op")
    assert breakdown(job.run()).verdict == "compute-bound"


@pytest.mark.parametrize(
    ("waste", "verdict", "reason"),
    [
        (Waste(0.005), "waste-bound", "The findings account for 50% of the time."),
        (Waste(0.005, is_bound=True), "waste-bound", "The findings account for up to 50% of the time."),
        (
            Waste(0.002),
            "compute-bound",
            "Ops that do real work take 80% of the time, and the findings account for 20%.",
        ),
    ],
)
def test_what_the_findings_remove_is_no_real_work(waste, verdict, reason):
    result = breakdown(looping(python_us=0, op_us=10_000).run(), waste)
    assert (result.verdict, result.reason) == (verdict, reason)


def test_with_no_finding_it_says_what_was_checked_and_where_the_time_goes(tmp_path):
    job = TraceBuilder(gpu=None)
    for _ in job.steps(3):
        with job.frame("train.py", 7, "sample"):
            job.python(9000)
        job.op("aten::mm", 100)
    text = str(
        torchtidy.analyze(
            job.save(tmp_path / "trace.json"), select=["split-cat", "host-sync", "launch-bound"]
        )
    )
    assert "nothing worth fixing" not in text
    assert "No fix was found by the 2 patterns checked" in text
    assert "train.py:7" in text


def ascend(job):
    job.op("aten::mm", 500)
    job.events.append({"ph": "X", "name": "aclnnMm_MatMul", "pid": 2, "tid": 2, "ts": 1_000_100, "dur": 50})


SIGNS_OF_A_DEVICE = {
    "Ascend": ascend,
    "cudnn_convolution": lambda job: job.op("aten::cudnn_convolution", 900),
    "waits": lambda job: job.call("DeviceSynchronize", 200_000),
    "waits for a device": lambda job: (job.op("aten::mm", 500), job.op("aten::_local_scalar_dense", 9000)),
}


@pytest.mark.parametrize("sign", SIGNS_OF_A_DEVICE)
def test_a_trace_that_does_not_show_its_device_gets_a_warning_and_no_verdict(sign, tmp_path):
    job = TraceBuilder(gpu=None)
    SIGNS_OF_A_DEVICE[sign](job)
    report = torchtidy.analyze(job.save(tmp_path / "trace.json"))
    assert report.to_dict()["breakdown"] is None
    assert any(sign in warning and "no verdict" in warning for warning in report.warnings)


def test_the_profilers_own_last_sync_does_not_make_a_cpu_run_a_gpu_run():
    job = looping(python_us=0, op_us=5000)
    job.call("DeviceSynchronize", 20)
    assert breakdown(job.run()).verdict == "compute-bound"


def test_a_rank_is_taken_from_any_folder_that_tells_the_files_apart(tmp_path):
    for rank in (2, 10):
        folder = tmp_path / "lora_rank8" / f"rank{rank}_ascend_pt" / "OUTPUT"
        folder.mkdir(parents=True)
        (folder / "trace_view.json").write_text(json.dumps(looping(python_us=rank * 100, op_us=1000).events))
    report = torchtidy.analyze(tmp_path).to_dict()
    assert {row["rank"]: round(row["step_time_s"], 4) for row in report["ranks"]} == {2: 0.0012, 10: 0.002}
    assert sum(row["time_s"] for row in report["profile"]["ops"]) == pytest.approx(report["step_time_s"])
    assert report["profile"]["ops"][0]["name"] == "aten::mm"


def test_time_in_torchtidy_itself_is_no_part_of_the_verdict_or_the_profile():
    trace = looping(python_us=9000, op_us=1000).trace()
    samples = Samples(
        stacks=[(Frame(torchtidy.__file__, 1, "on_line"), Frame("train.py", 3, "step"))],
        time=np.array([step.start + 1000 for step in trace.steps]),
        stack=np.zeros(3, np.int64),
        pauses=Intervals.union(),
        collections=Intervals.union(),
    )
    run = Run(trace, samples=samples)
    assert breakdown(run).reason == "Ops that do real work take 100% of the time."
    assert [row.time_s for row in step_profile(run).ops] == pytest.approx([1e-3, 9e-3], rel=0.01)
