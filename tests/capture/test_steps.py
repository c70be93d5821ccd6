"""The schedule, and what counts as a step."""

import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.profiler import record_function
from torch.utils.data import DataLoader

import torchtidy
from tests.support.live import profiled
from torchtidy.capture import recorder, schedule

X = torch.ones(2, 4)


class Learner:
    def __init__(self):
        self.model = nn.Linear(4, 4)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def accumulate(self, batch=X):
        self.model(batch).sum().backward()

    def step(self, batch=X):
        self.optimizer.zero_grad()
        self.accumulate(batch)
        self.optimizer.step()


def batches(count):
    return DataLoader(torch.ones(2 * count, 4), batch_size=2)


def assert_each_step_has(run, name, count):
    assert run.warnings == []
    assert len(run.trace.steps) == 3
    assert len(run.trace.named(f"aten::{name}")) == 3 * count
    ops = run.graph.named(name)
    assert [len(op.events) for op in ops] == [3] * count


@pytest.mark.parametrize("skip", [0, 3])
def test_the_schedule_fits_in_twelve_steps_and_then_detaches(skip):
    enter = record_function.__enter__
    watched = []
    prof = profiled(lambda: watched.append(torch.autograd._profiler_enabled()), steps=skip + 15, skip=skip)
    assert [step - skip for step, is_on in enumerate(watched) if is_on] == [0, 1, 3, 4, 5, 8]
    assert [step.number - skip for step in prof.run().trace.steps] == [3, 4, 5]
    assert len(prof.run().unprofiled_steps_s) == 5

    with torchtidy.profile(skip=skip) as prof:
        for _ in range(skip + 11):
            prof.step()
        assert record_function.__enter__ is enter


def test_skipping_more_steps_than_run_is_explained():
    report = profiled(X.sin, steps=3, skip=10).report()
    assert report.warnings == ["Nothing was profiled: skip=10, but only 3 steps ran."]


@pytest.mark.parametrize("skip", [-1, 1.5, "2", True])
def test_a_bad_skip_is_refused(skip):
    with pytest.raises(torchtidy.TorchtidyError, match="skip must be"):
        torchtidy.profile(skip=skip)


def test_misuse_is_explained():
    prof = torchtidy.profile()
    with pytest.raises(torchtidy.TorchtidyError, match="has not started"):
        prof.report()
    with prof:
        pass
    with pytest.raises(torchtidy.TorchtidyError, match="used already"), prof:
        pass


def test_a_report_inside_the_block_ends_the_capture():
    with torchtidy.profile() as prof:
        for index in range(12):
            X.sin()
            prof.step()
            if index == 6:
                assert prof.report().to_dict()["steps"] == 3
            assert index < 6 or not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(("accumulation", "skip"), [(1, 0), (4, 0), (13, 0), (2, 3)])
def test_an_optimizer_marks_steps_that_hold_a_whole_accumulation(accumulation, skip):
    learner = Learner()
    with torchtidy.profile(skip=skip) as prof:
        for index, batch in enumerate(batches((12 + skip) * accumulation), 1):
            learner.accumulate(batch)
            if index % accumulation == 0:
                learner.optimizer.step()
    assert_each_step_has(prof.run(), "linear", accumulation)
    assert prof.run().trace.steps[0].number == 3 + skip


@pytest.mark.parametrize("critic_steps", [1, 5])
def test_two_optimizers_share_a_step(critic_steps):
    critic, generator = Learner(), Learner()
    with torchtidy.profile() as prof:
        for _ in range(12):
            for _ in range(critic_steps):
                critic.step()
            generator.step()
    assert_each_step_has(prof.run(), "linear", critic_steps + 1)


def test_an_optimizer_with_a_closure_marks_steps():
    learner = Learner()
    with torchtidy.profile() as prof:
        for _ in range(12):
            learner.optimizer.step(learner.accumulate)
    assert_each_step_has(prof.run(), "linear", 1)
    assert prof.run().graph.named("linear")[0].phase == "forward"


@pytest.mark.parametrize("wrap", [partial, torch.enable_grad(), lambda function: function])
def test_a_closure_is_forward_whatever_the_optimizer_calls_it(wrap):
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, objective):
            with torch.enable_grad():
                objective()
            learner.model.weight.sub_(learner.model.weight.grad)

    learner = Learner()
    optimizer = Descent(learner.model.parameters(), {})
    graph = profiled(lambda: optimizer.step(objective=wrap(learner.accumulate)), steps=2).run().graph
    assert [op.phase for op in graph.named("linear", "sub_")] == ["forward", "optimizer"]


@pytest.mark.parametrize("inner", [2, 13])
def test_explicit_steps_outrank_the_optimizer(inner):
    learner = Learner()

    def step():
        for _ in range(inner):
            learner.step()

    assert_each_step_has(profiled(step).run(), "linear", inner)


@pytest.mark.parametrize("per_epoch", [14, 2])
def test_a_loader_marks_steps(per_epoch):
    model, loader = nn.Linear(4, 4), batches(per_epoch)
    with torchtidy.profile() as prof, torch.no_grad():
        for _ in range(14 // per_epoch):
            for batch in loader:
                model(model(batch))
    assert_each_step_has(prof.run(), "linear", 2)


@pytest.mark.parametrize("skip", [0, 2])
def test_outermost_module_calls_mark_steps(skip):
    model, head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 1)
    before = dict(vars(model))
    with torchtidy.profile(skip=skip) as prof, torch.no_grad():
        for _ in range(15):
            head(model(X))
    assert_each_step_has(prof.run(), "linear", 3)
    assert vars(model) == before


def test_a_helpers_loop_with_updates_by_hand_has_steps():
    model = nn.Linear(4, 4)

    def train():
        for _ in range(12):
            model(X).sum().backward()
            model.weight.data -= model.weight.grad

    with torchtidy.profile() as prof:
        train()
    assert_each_step_has(prof.run(), "linear", 1)


def test_a_block_of_one_accumulation_is_kept_whole():
    learner = Learner()

    def step():
        for _ in range(4):
            learner.accumulate()
        learner.optimizer.step()

    with torchtidy.profile() as prof:
        step()
    assert len(prof.run().graph.named("linear")) == 4


def test_training_supersedes_an_evaluation_before_it():
    learner = Learner()
    with torchtidy.profile() as prof:
        for _ in range(20):
            learner.model(X)
        for batch in batches(20):
            batch.cos()
        for batch in batches(12):
            learner.step(batch)
    assert_each_step_has(prof.run(), "linear", 1)
    assert prof.run().graph.named("cos") == []


@pytest.mark.parametrize("validated", [1, 4, 8])
def test_a_step_with_validation_is_not_the_recorded_one(validated):
    learner = Learner()
    with torchtidy.profile() as prof:
        for index in range(12):
            if index == validated:
                for batch in batches(10):
                    batch.cos()
            learner.step()
    assert_each_step_has(prof.run(), "linear", 1)
    assert prof.run().graph.named("cos") == []


def test_a_long_evaluation_is_not_left_under_the_profiler(monkeypatch):
    monkeypatch.setattr(schedule, "OVERDUE_S", 0)
    monkeypatch.setattr(schedule, "OVERDUE_FACTOR", 0)
    learner = Learner()
    with torchtidy.profile() as prof:
        for _ in range(5):
            learner.step()
        watched = [torch.autograd._profiler_enabled() for _ in batches(3)]
    assert watched == [False] * 3
    assert len(prof.run().trace.steps) == 2


def test_shapes_may_vary():
    learner, lengths = Learner(), iter(range(1, 13))
    assert_each_step_has(profiled(lambda: learner.step(torch.ones(next(lengths), 4))).run(), "linear", 1)


def test_steps_that_are_all_different_are_named():
    counts = iter(range(1, 13))
    run = profiled(lambda: [X.sin() for _ in range(2 ** min(next(counts), 8))]).run()
    assert [warning[:10] for warning in run.warnings] == ["Steps vary"]


@pytest.mark.parametrize("explicit", [True, False])
@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
def test_a_short_loop_gives_what_it_can(steps, explicit):
    learner = Learner()
    with torchtidy.profile() as prof:
        for _ in range(steps):
            learner.step()
            if explicit:
                prof.step()
    report = prof.report(benchmark=False).to_dict()
    assert len(prof.run().graph.named("linear")) == 1
    assert report["steps"] == max(min(steps - 3, 3), 1)
    assert report["step_time_s"] > 0
    assert any("The loop was short" in warning for warning in report["warnings"]) == (steps < 4)


def test_a_block_without_steps_counts_as_one():
    learner, cell = Learner(), nn.RNNCell(4, 4)

    def unrolled():
        state = X
        for _ in range(15):
            state = cell(X, state)

    with torchtidy.profile() as prof:
        unrolled()
        learner.step()
        X.cos()
    names = [op.name for op in prof.run().graph.named("rnn_tanh_cell", "cos")]
    assert names == ["rnn_tanh_cell"] * 15 + ["cos"]
    assert prof.report().warnings[0].startswith("No steps were found")


def test_an_empty_block_gives_a_report():
    with torchtidy.profile() as prof:
        pass
    assert prof.report().findings == []


def test_steps_may_be_marked_at_their_start():
    with torchtidy.profile() as prof:
        for _ in range(12):
            prof.step()
            X.sin()
    assert_each_step_has(prof.run(), "sin", 1)


def test_a_thread_can_profile_itself():
    learner, done = Learner(), []
    thread = threading.Thread(target=lambda: done.append(profiled(learner.step)))
    thread.start()
    thread.join()
    assert_each_step_has(done[0].run(), "linear", 1)


def test_training_on_another_thread_is_named_and_not_recorded():
    learner, go = Learner(), threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and [learner.step() for _ in range(3)])
    thread.start()
    with torchtidy.profile() as prof:
        go.set()
        thread.join()
    assert any("another thread" in warning for warning in prof.run().warnings)
    assert prof.run().graph.ops == []


def test_a_step_may_end_inside_a_range_or_a_compiled_call():
    torch.compiler.reset()

    def step(prof):
        with record_function("outer"):
            X.cos()
            prof.step()

    with torchtidy.profile() as prof:
        for _ in range(12):
            step(prof)
    assert_each_step_has(prof.run(), "cos", 1)

    watched = []

    @torch.compiler.disable
    def end_step():
        prof.step()
        watched.append(torch.autograd._profiler_enabled())

    compiled = torch.compile(lambda: (X.sin(), end_step()), backend="eager")
    with torchtidy.profile() as prof:
        for _ in range(12):
            compiled()
    assert [step for step, is_on in enumerate(watched, 1) if is_on] == [3, 4, 5, 8]
    assert len(prof.run().trace.steps) == 3


def test_the_calls_of_a_closure_are_one_step():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=3, history_size=1, tolerance_grad=-1, tolerance_change=-1
    )

    def closure():
        optimizer.zero_grad()
        loss = model(torch.randn(2, 4)).cos().sum()
        loss.backward()
        return loss

    run = profiled(lambda: optimizer.step(closure)).run()
    assert [warning for warning in run.warnings if not warning.startswith("Steps vary")] == []
    assert len(run.trace.steps) == 3


def test_a_capture_that_is_cut_off_within_an_optimizers_step_does_not_end_that_step(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_LINES", 200)
    learner = Learner()

    def closure():
        for _ in range(400):
            X.sin()
        learner.accumulate()

    with torchtidy.profile() as prof:
        for _ in range(12):
            learner.optimizer.step(closure)
    run = prof.run()
    assert not [warning for warning in run.warnings if "Another profiler" in warning]
    assert len(run.trace.named("aten::sin")) == 3 * 400
