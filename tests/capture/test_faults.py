"""Exceptions, signals, faults of our own and steps that are too large."""

import gc
import signal
import sys

import pytest
import torch
from tabulate import tabulate
from torch.autograd.profiler import record_function

import torchtidy
from tests.support.capturing import assert_captured, training
from tests.support.live import profiled
from torchtidy.capture import kineto, recorder, session


def hooks():
    return sys.gettrace(), sys._getframe(1).f_trace, dict(vars(record_function)), list(gc.callbacks)


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("at", [0, 2, 4, 8])
def test_an_exception_comes_through_and_the_hooks_go(kind, at):
    step, error, before = training(lambda model, x: model(x)), kind("the user's"), hooks()
    with pytest.raises(kind) as raised, torchtidy.profile() as prof:
        for index in range(12):
            step()
            if index == at:
                raise error
    assert raised.value is error
    assert hooks() == before
    assert not torch.autograd._profiler_enabled()
    assert prof.run().graph.named("linear")


@pytest.mark.parametrize("kind", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize(
    ("owner", "name"), [(recorder.Recorder, "on_module"), (kineto.KinetoSession, "end_step")]
)
def test_a_signal_that_lands_in_our_code_comes_through(kind, owner, name, monkeypatch):
    def handler(number, frame):
        raise kind

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        signal.raise_signal(signal.SIGUSR1)

    original, step, before = getattr(owner, name), training(lambda model, x: model(x)), hooks()
    monkeypatch.setattr(owner, name, interrupted)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind), torchtidy.profile() as prof:
            for _ in range(3):
                step()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert hooks() == before
    assert not torch.autograd._profiler_enabled()
    assert not any("debugger" in warning for warning in prof.run().warnings)


def test_an_op_that_raises_does_not_spoil_the_recording(capfd):
    def step():
        with pytest.raises(RuntimeError):
            torch.ones(2) @ torch.ones(3)
        torch.ones(2).sin()

    assert len(profiled(step, steps=2).run().graph.named("sin")) == 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (kineto.KinetoSession, "start"),
        (kineto.KinetoSession, "read"),
        (recorder.Recorder, "on_line"),
        (recorder.Recorder, "on_module"),
        (recorder.TensorNotes, "gradients"),
        (session.StepDetector, "_optimizer_stepped"),
    ],
)
def test_a_fault_of_ours_becomes_a_warning(owner, name, monkeypatch):
    def broken(*args, **kwargs):
        raise OSError("no space left")

    monkeypatch.setattr(owner, name, broken)
    step, before = training(lambda model, x: model(x)), hooks()
    with torchtidy.profile() as prof:
        losses = [step() for _ in range(4)]
    assert len(losses) == 4
    assert hooks() == before
    assert any("no space left" in warning for warning in prof.report(benchmark=False).warnings)


def test_a_huge_step_is_cut_off_with_a_note(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 1 << 20)
    x = torch.ones(2000)
    totals = []
    run = profiled(lambda: totals.append(sum([x[index] for index in range(2000)]))).run()
    assert totals == [2000] * 12
    assert 0 < len(run.graph.named("select")) < 1000
    assert len(run.trace.named("aten::select")) < 1000
    assert any("cut off" in warning for warning in run.warnings)


def test_python_without_ops_does_not_use_up_the_recording(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 8 << 20)

    def step():
        total = 0
        for number in range(20_000):
            total += number % 7
        return torch.ones(2).sin()

    run = profiled(step).run()
    assert_captured(run)
    assert run.graph.named("sin")[0].site.statement.line == step.__code__.co_firstlineno + 4


def test_a_library_that_runs_long_is_not_followed_to_its_end(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_LINES", 500)
    tracer, seen = sys.gettrace(), []

    def step():
        tabulate([[1.5]] * 200)
        seen.append(sys.gettrace() is tracer)
        torch.ones(2).sin()

    run = profiled(step, steps=6).run()
    assert all(seen[1:])
    assert len(run.trace.named("aten::sin")) == 3
    assert any("more Python" in warning for warning in run.warnings)


def test_nothing_is_left_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    profiled(lambda: torch.ones(2), steps=2).run()
    assert list(tmp_path.glob("torchtidy*")) == []


def test_each_session_is_exported_before_the_next_profiler_starts(monkeypatch):
    started, exported = [], []
    start, export = torch.profiler.profile.start, torch.profiler.profile.export_chrome_trace

    def starting(profiler):
        start(profiler)
        started.append(profiler)

    def exporting(profiler, path):
        exported.append(profiler is started[-1])
        export(profiler, path)

    monkeypatch.setattr(torch.profiler.profile, "start", starting)
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", exporting)
    with torchtidy.profile() as prof:
        for _ in range(12):
            torch.ones(3).sum()
            prof.step()
    assert len(exported) >= 3 and all(exported)
