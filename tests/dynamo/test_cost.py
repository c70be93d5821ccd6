"""The budget for tracing, and the race against the original. The clocks are made up, so load is no matter."""

import itertools
import types

import pytest
import torch

import torchtidy
from tests.support.optimized import agree, names, slow
from torchtidy.dynamo import gate, turn
from torchtidy.fx import deadline

X = torch.linspace(-2, 2, 20).view(5, 4)


class Clock:
    """A function to optimize, which takes the seconds that each version is given."""

    def __init__(self, monkeypatch, *, forward, backward=(0, 0)):
        self.now, self.versions, self._forward, self._backward = 0.0, [], forward, backward
        monkeypatch.setattr(turn, "time", types.SimpleNamespace(perf_counter=lambda: self.now))

    @torch.compiler.disable
    def _spend(self, result, is_rewritten):
        self.versions.append("rewritten" if is_rewritten else "original")
        self.now += self._forward[is_rewritten]
        if result.requires_grad:
            result.register_hook(lambda _: setattr(self, "now", self.now + self._backward[is_rewritten]))
        return result + 0

    def function(self, x):
        return {"result": self._spend(slow(x), torch.compiler.is_compiling())}


def test_a_rewrite_that_wins_is_kept_and_its_gain_shown(monkeypatch):
    clock = Clock(monkeypatch, forward=(3, 2))
    fast = torchtidy.optimize(clock.function)
    for _ in range(12):
        torch.testing.assert_close(fast(X)["result"], slow(X))
    assert clock.versions == ["rewritten"] * 3 + ["original"] * 2 + ["rewritten"] * 7
    assert fast.rewrites.speedup == pytest.approx(1.5) and "1.50x" in repr(fast.rewrites)
    assert fast.rewrites.timings[0].original_s == pytest.approx(3)


@pytest.mark.parametrize(("rewritten_s", "calls"), [(1.25, 8), (1.01, 24)])
def test_a_rewrite_that_loses_is_dropped(monkeypatch, rewritten_s, calls):
    clock = Clock(monkeypatch, forward=(1, rewritten_s))
    fast = torchtidy.optimize(clock.function)
    for _ in range(calls + 5):
        fast(X)
    assert len(clock.versions) == calls + 5 and set(clock.versions[calls:]) == {"original"}
    assert fast.rewrites.speedup == pytest.approx(1 / rewritten_s) and "dropped" in repr(fast.rewrites)
    fast(X.repeat(100, 1))
    assert clock.versions[-1] == "rewritten"


@pytest.mark.parametrize(("backward", "speedup"), [((9, 3), 2), ((1, 6), 0.25)])
def test_backward_counts_and_what_comes_before_the_call_does_not(monkeypatch, backward, speedup):
    clock = Clock(monkeypatch, forward=(1, 2), backward=backward)
    fast = torchtidy.optimize(clock.function)
    for _ in range(12):
        leaf = X.clone().requires_grad_()
        leaf.register_hook(lambda _: setattr(clock, "now", clock.now + 100))
        hidden = leaf + 1
        for _ in range(3):
            hidden = fast(hidden)["result"]
        hidden.sum().backward()
    assert fast.rewrites.speedup == pytest.approx(speedup)


def test_results_that_get_no_backward_are_timed_too(monkeypatch):
    clock = Clock(monkeypatch, forward=(1, 2))
    fast = torchtidy.optimize(clock.function)
    for _ in range(20):
        result = fast(X.clone().requires_grad_())
    assert result and fast.rewrites.speedup == pytest.approx(0.5)


def test_calls_under_a_profiler_are_rewritten_and_not_timed(monkeypatch):
    clock = Clock(monkeypatch, forward=(1, 2))
    fast = torchtidy.optimize(clock.function)
    fast(X)
    with torch.autograd.profiler.profile():
        for _ in range(10):
            fast(X)
    assert set(clock.versions) == {"rewritten"} and fast.rewrites.speedup is None


@pytest.fixture
def ticking(monkeypatch):
    """Each look at the processor's clock takes a second."""
    clock = types.SimpleNamespace(thread_time=itertools.count().__next__)
    monkeypatch.setattr(deadline, "time", clock)
    monkeypatch.setattr(gate, "time", clock)


def long_loop(x):
    total = 0
    for count in range(5000):  # no ops, so only the clock can stop it
        total += count % 2
    return slow(x) + total


def test_a_function_that_takes_too_long_leaves_time_for_those_that_it_calls(ticking):
    fast = torchtidy.optimize(long_loop, budget=200)
    agree(fast, long_loop, X)
    (stopped,) = fast.rewrites.graph_breaks
    assert stopped.line == long_loop.__code__.co_firstlineno and "budget" in stopped.reason
    assert names(fast) == {"fuse-native"}


def test_with_its_budget_spent_it_traces_no_more(ticking):
    fast = torchtidy.optimize(long_loop, budget=1)
    for size in range(1, 6):
        agree(fast, long_loop, X[:size])
    assert fast.rewrites.graphs == 0 and "budget" in repr(fast.rewrites)


def test_the_passes_stop_at_the_deadline():
    with deadline.time_limit(-1):
        assert not torchtidy.rewrite(torch.fx.symbolic_trace(slow), [X]).modified
    assert torchtidy.rewrite(torch.fx.symbolic_trace(slow), [X]).modified


@pytest.mark.parametrize("budget", [0, -1, float("nan"), "20", None])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(torchtidy.TorchtidyError, match="budget must be"):
        torchtidy.optimize(slow, budget=budget)
