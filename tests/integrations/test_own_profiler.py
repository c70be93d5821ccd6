"""A `torch.profiler.profile` that is the user's."""

import os

import pytest
import torch
from torch.profiler import profile, schedule

import torchtidy
from tests.support.scripts import slugs_in
from torchtidy.capture.foreign import trace_of
from torchtidy.model.run import Run

ROWS = torch.ones(64, 8)


def step():
    return torch.stack([ROWS[index] * 2 for index in range(64)])


def test_the_handler_reports_each_cycle(tmp_path, capsys):
    handler = torchtidy.trace_handler(tmp_path / "report.json")
    cycles = schedule(wait=1, warmup=1, active=2, repeat=2)
    with profile(schedule=cycles, on_trace_ready=handler, record_shapes=True, with_stack=True) as prof:
        for _ in range(9):
            step()
            prof.step()
    assert sorted(os.listdir(tmp_path)) == ["report.json", "report.step8.json"]
    assert handler.report.to_dict()["steps"] == 2
    assert "for-loop-indexing" in slugs_in(handler.report.to_dict())
    assert "for-loop-indexing" in capsys.readouterr().out


def test_a_handler_that_cannot_save_only_warns(tmp_path):
    (tmp_path / "gone").mkdir()
    handler = torchtidy.trace_handler(tmp_path / "gone/report.json", show=False)
    (tmp_path / "gone").rmdir()
    with pytest.warns(UserWarning, match="training goes on"), profile(on_trace_ready=handler):
        step()


@pytest.mark.parametrize("export_first", [False, True])
def test_analysis_and_the_users_export_both_work(export_first, tmp_path):
    path = str(tmp_path / "trace.json")
    with profile(record_shapes=True, with_stack=True) as prof:
        step()
    if export_first:
        prof.export_chrome_trace(path)
    live = torchtidy.analyze(prof).to_dict()
    if not export_first:
        prof.export_chrome_trace(path)
    assert slugs_in(live) == slugs_in(torchtidy.analyze(path).to_dict()) == ["for-loop-indexing"]
    assert slugs_in(torchtidy.analyze(prof).to_dict()) == ["for-loop-indexing"]
    assert sum(event.name == "aten::select" for event in prof.events()) == 64


def test_a_profiler_with_nothing_to_give_is_explained():
    prof = profile()
    with pytest.raises(torchtidy.TorchtidyError, match="recorded nothing"):
        torchtidy.analyze(prof)
    with prof, pytest.raises(torchtidy.TorchtidyError, match="still recording"):
        torchtidy.analyze(prof)


def test_a_closure_is_not_the_optimizers_work():
    weight = torch.ones(8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with profile(record_shapes=True) as prof:
        optimizer.step(lambda: (step() * weight).sum().backward())
    assert slugs_in(torchtidy.analyze(prof).to_dict()) == ["for-loop-indexing"]
    trace = trace_of(prof)
    (update,) = trace.named("aten::add_")
    phases = Run(trace).timeline.host_phases
    assert phases["forward"].total > 0 < phases["backward"].total
    assert phases["optimizer"].start[0] > trace.named("aten::stack")[0].end
    assert phases["optimizer"].end[-1] >= update.end
