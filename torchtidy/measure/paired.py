"""Timing alternatives against each other on a machine that may be noisy."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

Timer = Callable[[Callable[[], object], int], float]  # seconds per call, over that many calls of a function

_SHORTEST_SAMPLE_S = 1e-3
_FEWEST_ROUNDS, _STABLE_ROUNDS, _MOST_ROUNDS = 3, 9, 200
_SMALLEST_GAIN = 0.02  # two runs of the same code can differ by this much
_CLEAR_RATIO = 1.5


@dataclass(frozen=True)
class Spread:
    """A median, and an interval that holds the true one about 95 times in 100."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        ordered = sorted(samples)
        # The sign test's interval, which assumes nothing about how the noise is distributed.
        outside = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2))
        return cls(median(ordered), ordered[outside], ordered[-1 - outside])

    def scaled(self, factor: float) -> "Spread":
        return Spread(self.median * factor, self.low * factor, self.high * factor)


def is_faster(saving: Spread, before_s: float) -> bool:
    """The one rule by which a fix or a rewrite is said to gain."""
    return saving.median > _SMALLEST_GAIN * before_s


@dataclass(frozen=True)
class PairedTimes:
    samples: list[list[float]]  # seconds per call: a list for each alternative, an entry for each round

    def time(self, alternative: int) -> Spread:
        return Spread.of(self.samples[alternative])

    def saving(self, alternative: int = 1) -> Spread:
        """Over the first alternative, paired by round so that drift cancels."""
        rounds = zip(self.samples[0], self.samples[alternative], strict=True)
        return Spread.of([before - after for before, after in rounds])

    def speedup(self, alternative: int = 1) -> Spread:
        rounds = zip(self.samples[0], self.samples[alternative], strict=True)
        return Spread.of([before / max(after, 1e-12) for before, after in rounds])

    def is_faster(self, alternative: int = 1) -> bool:
        return is_faster(self.saving(alternative), self.time(0).median)

    def is_decided(self) -> bool:
        """Whether it is known which of two is faster, if not by how much."""
        speedup = self.speedup()
        is_clear = speedup.low > _CLEAR_RATIO or speedup.high < 1 / _CLEAR_RATIO
        return is_clear or len(self.samples[0]) >= _STABLE_ROUNDS

    def is_stable(self) -> bool:
        negligible = _SMALLEST_GAIN * self.time(0).median
        savings = map(self.saving, range(1, len(self.samples)))
        return len(self.samples[0]) >= _STABLE_ROUNDS and all(
            saving.high - saving.low <= max(0.1 * abs(saving.median), negligible) for saving in savings
        )


def compare(
    alternatives: Sequence[Callable[[], object]],
    timer: Timer,
    budget_s: float,
    until: Callable[[PairedTimes], bool] = PairedTimes.is_stable,
) -> PairedTimes:
    """Warm up, then time the alternatives in turn until their differences settle or the budget is spent."""
    deadline = time.perf_counter() + budget_s
    comparison = PairedTimes([[] for _ in alternatives])
    with _collector_paused():
        calls = [_calls_per_sample(function, timer) for function in alternatives]
        order = list(range(len(alternatives)))
        for rounds in range(1, _MOST_ROUNDS + 1):
            for which in order:
                comparison.samples[which].append(timer(alternatives[which], calls[which]))
            if rounds >= _FEWEST_ROUNDS and (time.perf_counter() > deadline or until(comparison)):
                break
    return comparison


def _calls_per_sample(function: Callable[[], object], timer: Timer) -> int:
    once = timer(function, 1)
    if once < 50 * _SHORTEST_SAMPLE_S:
        once = timer(function, 1)  # the first call paid for set-up
    return max(1, min(1000, round(_SHORTEST_SAMPLE_S / max(once, 1e-7))))


@contextmanager
def _collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
