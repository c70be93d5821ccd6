"""Whatever a trace lacks, the analysis runs through and its figures add up."""

import random

import pytest

from tests.support.gpu import HALF_GEMM, LOADER, PAGEABLE, SGEMM, summary_of
from tests.support.trace_builder import A100, MI300, V100, TraceBuilder

LOSSES = {
    "nothing": lambda event, chance: False,
    "ops": lambda event, chance: event["cat"] in ("cpu_op", "user_annotation"),
    "calls": lambda event, chance: event["cat"] == "cuda_runtime",
    "the host": lambda event, chance: event["cat"] not in ("kernel", "gpu_memcpy"),
    "kernels": lambda event, chance: event["cat"] == "kernel",
    "steps": lambda event, chance: event["name"].startswith("ProfilerStep"),
    "a third": lambda event, chance: chance.random() < 1 / 3,
}


def random_job(chance):
    job = TraceBuilder(chance.choice([A100, V100, MI300]))

    def us():
        return chance.choice([0, 3, 40, 900, 60_000])

    def ddp():
        job.op("DistributedDataParallel.forward", kernel=HALF_GEMM, device_us=us())
        with job.thread(2), job.backward("torch::autograd::AccumulateGrad"):
            job.all_reduce(us(), wait=chance.random() < 0.5)

    moves = [
        lambda: job.op("aten::mm", us(), kernel=SGEMM, device_us=us(), shapes=[[64, 0], [0, 61]]),
        lambda: job.op("aten::add", kernel="add", device_us=us(), stream=9, device=chance.randrange(2)),
        lambda: job.op("aten::conv2d", kernel="cudnn::nchwToNhwcKernel", device_us=us()),
        lambda: job.op(chance.choice([LOADER, "Optimizer.step#SGD.step", "DataParallel.forward"]), us()),
        lambda: job.to(PAGEABLE, us(), nbytes=chance.choice([4, 2**22])),
        lambda: job.call(chance.choice(["Malloc", "Free"]), us()),
        lambda: job.graph_launch([(SGEMM, us())] * 3),
        lambda: job.python(us()),
        job.item,
        job.synchronize,
        ddp,
    ]
    plan = chance.choices(moves, k=chance.randint(1, 12))
    for _ in job.steps(chance.randint(1, 4)):
        for move in plan:
            move()
    return job


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lost", LOSSES)
def test_the_figures_add_up(lost):
    for seed in range(20):
        chance = random.Random(f"{lost} {seed}")
        job = random_job(chance)
        job.events = [event for event in job.events if not LOSSES[lost](event, chance)]
        if not job.events:
            continue
        summary = summary_of(job.run())
        savings = [
            summary.total_saving_s,
            *(finding.saving_s for finding in summary.findings + summary.minor),
        ]
        assert all(0 <= saving <= summary.step_time_s for saving in savings), seed
        if summary.breakdown:
            assert min(summary.breakdown.parts_s.values()) >= 0, seed
            assert sum(summary.breakdown.parts_s.values()) == pytest.approx(summary.step_time_s), seed
