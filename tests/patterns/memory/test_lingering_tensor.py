import pytest
import torch

import torchtidy
from tests.support.live import profiled

MIB = 2**20
WEIGHT = torch.ones(1, requires_grad=True)
KEPT = []


def floats(mib):
    return torch.ones(mib * MIB // 4)


def lingers():
    table = floats(24)
    scale = table.max()
    return floats(20).sum() * scale


def deleted():
    table = floats(24)
    scale = table.max()
    del table
    return floats(20).sum() * scale


def read_through_a_view():
    table = floats(24)
    head = table[:4]
    return floats(20).sum() * head


def needed_by_backward():
    table = floats(24)
    loss = table.dot(WEIGHT.expand(len(table)))
    (loss * floats(40).sum()).backward()


def stored():
    KEPT.clear()
    table = floats(24)
    KEPT.append(table)
    return floats(20).sum()


def returned():
    table = floats(24)
    total = floats(20).sum()
    return table, total


def small_beside_the_peak():
    table = floats(17)
    scale = table.max()
    return floats(60).sum() * scale


def report_on(step):
    return profiled(step, select="lingering-tensor").report(benchmark=False)


def test_the_saving_is_what_deleting_it_gives():
    before, after = report_on(lingers), report_on(deleted)
    (found,) = before.findings
    assert (found.function, found.fix) == ("lingers", f"del table  # after line {found.line + 1}")
    assert "     scale = table.max()\n+    del table\n" in found.patch
    saved = before.to_dict()["memory"]["peak_bytes"] - after.to_dict()["memory"]["peak_bytes"]
    assert found.saving_bytes == pytest.approx(20 * MIB, rel=0.01) == saved
    assert not after.findings + after.minor


def test_a_loops_variable_lingers_into_the_next_step():
    with torchtidy.profile(select="lingering-tensor") as prof:
        for _ in range(12):
            table = floats(24)
            table.max()
            prof.step()
    (found,) = prof.report(benchmark=False).findings
    assert found.saving_bytes == pytest.approx(24 * MIB, rel=0.01)


@pytest.mark.parametrize(
    "step", [read_through_a_view, needed_by_backward, stored, returned, small_beside_the_peak]
)
def test_a_tensor_that_is_needed_or_small_gets_no_finding(step):
    report = report_on(step)
    KEPT.clear()
    assert not report.findings + report.minor + report.skipped
