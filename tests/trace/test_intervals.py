import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtidy.trace.intervals import Intervals, share_out

pairs = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=8)


def build(spans):
    return Intervals.union([start for start, _ in spans], [end for _, end in spans])


def points(spans):
    return {time for start, end in spans for time in range(start, end)}


def points_of(intervals):
    assert (intervals.lengths > 0).all()
    assert (intervals.start[1:] > intervals.end[:-1]).all()
    return points(zip(intervals.start, intervals.end, strict=True))


@settings(derandomize=True, deadline=None)
@given(pairs, pairs)
def test_operators_agree_with_sets(left, right):
    a, b = build(left), build(right)
    assert points_of(a | b) == points(left) | points(right)
    assert points_of(a & b) == points(left) & points(right)
    assert points_of(a - b) == points(left) - points(right)


@settings(derandomize=True, deadline=None)
@given(pairs)
def test_measures_agree_with_counting(spans):
    intervals, times = build(spans), np.arange(-1, 43)
    assert intervals.total == len(points(spans))
    assert intervals.holds(times).tolist() == [time in points(spans) for time in times]
    assert intervals.before(times).tolist() == [sum(p < time for p in points(spans)) for time in times]
    if spans := sorted(points(spans)):
        assert intervals.time_of(np.arange(1, len(spans) + 1)).tolist() == [point + 1 for point in spans]


def test_the_earlier_claim_wins():
    parts = share_out(build([(0, 10)]), {"a": build([(2, 5)]), "b": build([(4, 20)])}, rest="c")
    assert {name: part.total for name, part in parts.items()} == {"a": 3, "b": 5, "c": 2}
