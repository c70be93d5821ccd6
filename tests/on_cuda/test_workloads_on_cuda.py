"""Each sample program on the device, through to its report."""

import pytest

from benchmarks.gpu.soundness import problems
from benchmarks.programs import workloads
from tests import simulated_gpu
from tests.support.live import profiled

pytestmark = pytest.mark.simulated_gpu
# Between them: cuDNN, attention, loader workers and a pass. `make test-cuda` runs the workloads on a card.
QUICK = ("conv_bias_bn", "clean_stock_transformer", "sync_dataloader", "manual_attention")
WORKLOADS = [
    pytest.param(workload, id=name, marks=[] if name in QUICK else pytest.mark.slow)
    for name, workload in workloads().items()
]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_no_kernel_is_lost_and_nothing_fails(workload, monkeypatch):
    monkeypatch.setenv("TORCHTIDY_CAPTURE_MIB", "1024")  # one has 36,000 kernels in a step
    step = workload.build(False, "cuda")
    prof = profiled(step)
    report = prof.report(budget_s=0.5)
    assert problems(report, prof.run().trace) == []
    before = simulated_gpu.kernels_launched()
    step()
    assert report.kernels == (simulated_gpu.kernels_launched() - before) * report.steps
