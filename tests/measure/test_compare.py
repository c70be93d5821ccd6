import gc
import itertools

import pytest
import torch

from torchtidy.measure.paired import Spread, compare
from torchtidy.measure.timers import ColdCacheTimer, timer_for


def scripted(function, calls):
    """A timer for functions that return how long they pretend to take."""
    return function()


def test_drift_cancels_because_rounds_are_paired():
    drift = itertools.count()
    comparison = compare([lambda: 3 + next(drift) // 2, lambda: 1 + next(drift) // 2], scripted, 60)
    assert comparison.saving() == Spread(2, 2, 2)
    assert len(comparison.samples[0]) == 9


def test_noise_gets_more_rounds_but_the_budget_ends_them():
    def noisy():
        times = itertools.cycle([1.0, 2.0, 9.0, 5.0])
        return [lambda: next(times), lambda: 1.0]

    assert len(compare(noisy(), scripted, 60).samples[0]) == 200
    assert len(compare(noisy(), scripted, 0).samples[0]) == 3
    assert gc.isenabled()


def test_the_interval_sheds_outliers_as_samples_grow():
    assert Spread.of([1, 2, 100]) == Spread(2, 1, 100)
    assert Spread.of([*range(24), 1000]) == Spread(12, 7, 17)


def test_a_cold_cache_timer_times_calls_one_by_one():
    batches = []

    def timer(function, calls):
        batches.append(calls)
        return 2.0

    assert ColdCacheTimer(timer, torch.device("cpu"), 64)(print, 3) == 2.0
    assert batches == [1, 1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize("cold_cache", [False, True])
def test_the_device_timer_waits_for_the_kernels(cold_cache):
    matrix = torch.randn(4096, 4096, device="cuda")
    assert timer_for("cuda", cold_cache=cold_cache)(lambda: matrix @ matrix, 3) > 1e-4  # no card is that fast
    assert torch.cuda.current_stream().query()
