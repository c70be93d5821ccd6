"""Kineto is set up once for each process, so these tests need one of their own."""

import subprocess
import sys

import pytest

SCRIPT = """\
import torch, torchtidy

with torchtidy.profile():
    torch.ones(4).sin()
assert not torch.cuda.is_initialized()

x = torch.ones(4, device="cuda")
with torchtidy.profile() as prof:
    for _ in range(12):
        x.sin()
        prof.step()
assert prof.report(benchmark=False).kernels == 3
with torch.profiler.profile() as own:
    x.sin()
assert any("sin_kernel" in event.name for event in own.events())
"""


@pytest.mark.cuda
def test_a_profile_of_the_cpu_leaves_later_ones_their_kernels():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
