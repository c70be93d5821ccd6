"""`profile()` beside threads, workers, debuggers and other profilers."""

import io
import os
import pdb
import sys
import threading
import time

import coverage
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchtidy
from tests.support.capturing import assert_captured
from tests.support.live import profiled
from torchtidy.capture.session import Session


def test_another_threads_op_may_span_two_recordings():
    go, entered, release = threading.Event(), threading.Event(), threading.Event()

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            entered.set()
            release.wait()
            return x

    thread = threading.Thread(target=lambda: go.wait() and Slow.apply(torch.ones(2)).cos())
    thread.start()
    with torchtidy.profile() as prof:
        go.set()
        while not entered.is_set():
            time.sleep(0.01)
        prof.step()
        release.set()
        while thread.is_alive():
            time.sleep(0.01)
        torch.ones(2).sin()
        prof.step()
    assert [op.name for op in prof.run().graph.ops] == ["ones", "sin"]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_new_thread_may_use_sparse_csr_and_later_a_profiler():
    used, left, names = threading.Event(), threading.Event(), []

    def work():
        torch.eye(3).to_sparse_csr() @ torch.ones(3, 3)
        used.set()
        left.wait()
        with torch.profiler.profile() as theirs:
            torch.ones(2).sin()
        names.extend(event.name for event in theirs.events())

    thread = threading.Thread(target=work)
    with torchtidy.profile():
        thread.start()
        while not used.is_set():
            time.sleep(0.01)
    left.set()
    thread.join()
    assert "aten::sin" in names


def test_a_variable_that_another_thread_writes_loses_no_update():
    count = 0

    def counting():
        nonlocal count
        for _ in range(200_000):
            count += 1

    def step():
        thread.start()
        while thread.is_alive():
            torch.ones(2) * count

    thread, interval = threading.Thread(target=counting), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        profiled(step, steps=1)
    finally:
        sys.setswitchinterval(interval)
    assert count == 200_000


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_run_untouched(persistent, capfd):
    class Probing(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] * 2, sys.gettrace() is tracer

    tracer = sys.gettrace()
    loader = DataLoader(Probing(torch.arange(8.0)), 2, num_workers=1, persistent_workers=persistent)
    with torchtidy.profile() as prof:
        batches = [batch for _ in range(3) for batch in loader]
    assert torch.equal(torch.cat([values for values, _ in batches]), torch.arange(8.0).repeat(3) * 2)
    assert all(untraced.all() for _, untraced in batches)
    assert prof.run().graph.named("mul") == []
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_what_a_fork_runs_before_it_drops_our_hooks_is_not_recorded(monkeypatch):
    def after_other_handlers(self, abandon=Session.abandon_in_child):
        for _ in range(100):
            torch.ones(2).sin()
        abandon(self)

    monkeypatch.setattr(Session, "abandon_in_child", after_other_handlers)

    def step():
        for _ in range(20):
            torch.ones(2).sin()
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        torch.ones(2).cos()

    run = profiled(step, steps=9).run()
    assert_captured(run)
    assert [op.name for op in run.graph.named("sin", "cos")] == ["sin"] * 20 + ["cos"]


def test_the_users_stderr_is_untouched(capfd):
    profiled(lambda: os.write(2, b"mine\n")).run()
    assert capfd.readouterr().err == "mine\n" * 12


def test_another_trace_function_sees_every_line():
    def step():
        x = torch.ones(2)
        return x * 3

    def lines_seen(loop):
        seen = []

        def tracer(frame, event, arg):
            if frame.f_code is step.__code__:
                seen.append((event, frame.f_lineno))
                return tracer

        before = sys.gettrace()
        sys.settrace(tracer)
        try:
            result = loop()
            assert sys.gettrace() is tracer
        finally:
            sys.settrace(before)
        return seen, result

    expected, _ = lines_seen(lambda: [step() for _ in range(12)])
    seen, prof = lines_seen(lambda: profiled(step))
    assert seen == expected
    assert prof.run().graph.named("mul")[0].site.statement.line == step.__code__.co_firstlineno + 2


def test_coverage_sees_lines_that_only_recorded_steps_run():
    def step(index):
        if index == 8:
            torch.ones(2).cos()
        return torch.ones(2).sin()

    def loop():
        with torchtidy.profile() as prof:
            for index in range(12):
                step(index)
                prof.step()
        return prof, sys._getframe().f_lineno

    measured = coverage.Coverage(data_file=None, include=__file__, config_file=False)
    measured.start()
    prof, last = loop()
    measured.stop()
    first = step.__code__.co_firstlineno
    assert {first + 2, last} <= set(measured.get_data().lines(__file__))
    assert prof.run().graph.named("sin")[0].site.statement.line == first + 3


def test_a_debugger_that_starts_in_a_recorded_step_is_left_in_place():
    def debugger(frame, event, arg):
        return None

    before = sys.gettrace()
    try:
        with torchtidy.profile() as prof:
            torch.ones(2)
            sys.settrace(debugger)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert any("debugger" in warning for warning in prof.run().warnings)


@pytest.mark.parametrize("order", ["around", "inside", "warming up"])
def test_another_profiler_is_named_and_keeps_its_data(order):
    schedule = (
        torch.profiler.schedule(wait=0, warmup=2, active=4, repeat=1) if order == "warming up" else None
    )
    theirs, ours = torch.profiler.profile(schedule=schedule), torchtidy.profile()
    outer, inner = (ours, theirs) if order == "inside" else (theirs, ours)
    with outer, inner:
        for _ in range(6):
            torch.ones(2).sin()
            theirs.step()
            ours.step()
    assert sum(event.name == "aten::sin" for event in theirs.events()) == (4 if schedule else 6)
    assert any("Another profiler" in warning for warning in ours.report().warnings)


@pytest.mark.parametrize("at", [0, 2, 4])
def test_the_outer_of_two_profiles_keeps_its_data(at):
    with torchtidy.profile() as outer:
        for index in range(12):
            if index == at:
                with torchtidy.profile() as inner:
                    pass
            torch.ones(2).sin()
            outer.step()
    assert_captured(outer.run())
    assert inner.run().warnings[0].startswith("Another profiler of torchtidy's")


def test_another_observer_is_named_and_keeps_its_data(tmp_path):
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "theirs.json"))
    observer.start()
    prof = profiled(lambda: torch.ones(2).sin())
    observer.unregister_callback()
    assert (tmp_path / "theirs.json").read_text().count('"name": "aten::sin"') == 12
    assert any("ExecutionTraceObserver" in warning for warning in prof.run().warnings)


def test_pdb_steps_through_a_recorded_step_and_its_edits_hold():
    def step():
        scale = 2
        x = torch.ones(2) * scale
        return x.sum().item()

    def loop():
        with torchtidy.profile() as prof:
            totals = [step()]
        return prof, totals

    line = step.__code__.co_firstlineno + 2
    commands = f"break {__file__}:{line}\ncontinue\n!scale = 5\nnext\np x\ncontinue\n"
    shown, before = io.StringIO(), sys.gettrace()
    debugger = pdb.Pdb(stdin=io.StringIO(commands), stdout=shown, nosigint=True, readrc=False)
    try:
        prof, totals = debugger.runcall(loop)
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)
    assert totals == [10]
    assert "tensor([5., 5.])" in shown.getvalue()
    assert prof.run().graph.named("mul")[0].site.statement.line == line
