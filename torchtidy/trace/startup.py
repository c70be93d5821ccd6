"""Which part of a trace is steady state, and how long its steps really take."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

import numpy as np

from torchtidy.trace import vocabulary
from torchtidy.trace.columns import RUNTIME, Column, Mask
from torchtidy.trace.intervals import Intervals
from torchtidy.trace.kernels import mask_of
from torchtidy.trace.trace import Trace

# No warm call that only queues work holds the host this long while the device has nothing to do.
_STALL_NS = 1_000_000
# A stall this long means a context or a library was being loaded, so all that came before it is cold too.
_COLD_START_NS = 50_000_000
_WARM_UP_SHARE = 0.1
_GROWING_LAG_SHARE = 0.05
_MIN_CHURN_FREES = 8


class Bounds(NamedTuple):
    """Of each step."""

    start: Column
    end: Column

    @property
    def time(self) -> Intervals:
        return Intervals.union(self.start, self.end)


@dataclass(frozen=True)
class Period:
    """The typical steps of a trace, or all of a trace that has none."""

    steps: list[int]  # indexes into `trace.steps`
    on_host: Bounds
    on_device: Bounds  # later by as much as the host runs ahead
    startup: Intervals  # what is left of it within these
    churns: bool  # device memory is allocated and freed over and over, so allocation is not start-up
    leftovers: Mask  # the device events that were queued before the recording began
    unseen: Intervals  # the part of `startup` in which such work ran and was not recorded

    @classmethod
    def of(cls, trace: Trace, busy: Intervals) -> Period:
        churns = _churns(trace)
        stalls = _stalls(trace, busy, churns)
        compiling = Intervals.of(trace.host, trace.host.matching(vocabulary.COMPILATION))
        unseen = _unseen_backlog(trace)
        if not trace.steps:
            startup = _with_cold_prefix(stalls | compiling, trace.start) | unseen
            whole = Bounds(np.array([trace.start]), np.array([trace.end]))
            return cls([], whole, whole, startup, churns, np.zeros(len(trace.device), np.bool_), unseen)

        last = _last_whole_step(trace)
        start, end = np.array([(step.start, step.end) for step in trace.steps[: last + 1]], np.int64).T
        warming = (stalls | compiling).between(start, end) > _WARM_UP_SHARE * (end - start)
        # What happens in every step, such as compiling again, is steady state.
        first = 0 if warming.all() else int(np.argmin(warming))
        if last == 0:
            stalls = _with_cold_prefix(stalls | compiling, trace.start)
        on_host = Bounds(start[first:], end[first:])
        leftovers = _leftovers(trace)
        backlog_end = max(trace.device.end[leftovers].max(initial=0), unseen.end.max(initial=0))
        on_device = Bounds(*(_drained(trace, times, backlog_end) for times in on_host))
        steps = list(range(first, last + 1))
        return cls(steps, on_host, on_device, stalls | unseen, churns, leftovers, unseen)

    @property
    def count(self) -> int:
        return len(self.on_host.start)

    @cached_property
    def bounds(self) -> Bounds:
        """The device's where it falls further behind with each step, so that the host's understate a step.

        A lag that stays the same costs nothing, and by the device's the first step would be charged with it.
        """
        host, device = self.on_host, self.on_device
        if self.count == 1:
            return device
        growth = np.median(np.diff(device.end - host.end))
        return device if growth > _GROWING_LAG_SHARE * np.median(host.end - host.start) else host

    @property
    def step_ns(self) -> float:
        return float(median((self.bounds.end - self.bounds.start).tolist()))


def _drained(trace: Trace, times: Column, backlog_end: int) -> Column:
    """For each time, when the device was done with all that had been launched by then."""
    device = trace.device
    launched = np.where(device.launch >= 0, np.append(trace.host.start, 0)[device.launch], device.start)
    order = np.argsort(launched, kind="stable")
    done = np.append(trace.start, np.maximum.accumulate(device.end[order]))
    drained: Column = np.maximum(times, np.maximum(done, backlog_end)[launched[order].searchsorted(times)])
    return drained


def _last_whole_step(trace: Trace) -> int:
    """The profiler often stops just after a step has begun."""
    step = trace.host.step
    events = np.bincount(step[step >= 0], minlength=len(trace.steps))
    is_cut_off = len(events) > 1 and events[-1] < 0.25 * events[:-1].min()
    return len(events) - 1 - int(is_cut_off)


def _churns(trace: Trace) -> bool:
    host = trace.host
    frees = host.matching(vocabulary.FREE)
    if not frees.any():
        return False
    mallocs = host.matching(vocabulary.MALLOC)
    last = _last_whole_step(trace) if trace.steps else 0
    if last > 0:
        later = np.arange(1, last + 1)
        both = np.isin(later, host.step[frees]) & np.isin(later, host.step[mallocs])
        return bool(both.mean() >= 0.5 and both[-2:].any() and len(np.unique(host.step[frees])) > 1)
    # Tuning a convolution or a compiled kernel frees memory too, and without steps it cannot be seen to stop.
    frees &= ~host.within(host.matching(vocabulary.CONVOLUTION) | host.matching(vocabulary.COMPILATION))
    thirds = np.quantile(host.start, [1 / 3, 2 / 3])
    throughout = all(
        len(np.unique(thirds.searchsorted(host.start[calls]))) == 3 for calls in (frees, mallocs)
    )
    return throughout and int(frees.sum()) >= _MIN_CHURN_FREES


def _stalls(trace: Trace, busy: Intervals, churns: bool) -> Intervals:
    """Time in which the device waits for something that happens once."""
    host = trace.host
    calls = host.kind == RUNTIME
    if not calls.any():
        return Intervals.union()
    allocating = host.matching(vocabulary.MALLOC) | host.matching(vocabulary.FREE)
    long = host.duration > _STALL_NS
    long[long] = host.duration[long] - busy.between(host.start[long], host.end[long]) > _STALL_NS
    blocking = host.matching(vocabulary.SYNC_CALL) | host.matching(vocabulary.MEMCPY_CALL)
    stalled = _one_off(trace, long & calls & ~blocking & ~(allocating & churns))
    stalled |= _slow_first_calls(trace, long, calls) | _slow_first_copies(trace, busy)
    # The op around a stalled call is setting up as well.
    ops = host.outermost(vocabulary.aten_ops(host)) & host.containing(stalled)
    return Intervals.of(host, stalled | ops | (allocating & (not churns))) - busy


def _one_off(trace: Trace, calls: Mask) -> Mask:
    """Without the calls that stall in most steps."""
    host, calls = trace.host, calls.copy()
    for name in np.unique(host.name[calls]):
        same = calls & (host.name == name)
        if len(np.unique(host.step[same])) > max(len(trace.steps) / 2, 1):
            calls &= ~same
    return calls


def _slow_first_calls(trace: Trace, long: Mask, calls: Mask) -> Mask:
    """Device ops that are slow only at their first call: heuristics, or the profiler's own set-up."""
    host = trace.host
    on_device = vocabulary.aten_ops(host) & host.containing(calls) | host.matching(r"^aten::empty")
    nested = host.parent >= 0
    own = host.duration - np.bincount(host.parent[nested], host.duration[nested], len(host))
    slow = long & on_device & (own > _STALL_NS) & (host.step <= 0)
    for name in np.unique(host.name[slow]):
        same = host.name == name
        later = same & (host.start > host.start[same & slow].max())
        repeats = np.bincount(host.arguments[same & slow]).max() > 1
        if repeats or (later.any() and np.median(own[later]) > _STALL_NS / 4):
            slow &= ~same
    result: Mask = slow
    return result


def _slow_first_copies(trace: Trace, busy: Intervals) -> Mask:
    """Staging a copy takes time in every step, but the first may set up buffers as well."""
    host = trace.host
    rows = np.flatnonzero(host.matching(vocabulary.MEMCPY_CALL) & (host.step >= 0))
    idle = host.duration[rows] - busy.between(host.start[rows], host.end[rows])
    later = idle[host.step[rows] > 0]
    return mask_of(host, rows[idle > max(_STALL_NS, 4 * later.max())] if len(later) else rows[:0])


def _with_cold_prefix(stalls: Intervals, start: int) -> Intervals:
    cold = stalls.end[stalls.lengths > _COLD_START_NS]
    if not len(cold):
        return stalls
    return stalls | Intervals.union([start], [cold[-1]])


def _leftovers(trace: Trace) -> Mask:
    """Events with no launch at the head of a stream. Where more turn up later, the links are just missing."""
    device = trace.device
    unlinked = device.launch < 0
    if not unlinked.any() or unlinked.all():
        return np.zeros(len(device), np.bool_)
    streams, stream = np.unique((device.device.astype(np.int64) << 32) + device.stream, return_inverse=True)
    first_linked = np.full(len(streams), trace.start)
    seen, first = np.unique(stream[~unlinked], return_index=True)
    first_linked[seen] = device.start[~unlinked][first]
    leftovers: Mask = unlinked & (device.start < first_linked[stream])
    return leftovers & ~np.isin(stream, stream[unlinked & ~leftovers])


def _unseen_backlog(trace: Trace) -> Intervals:
    """A first kernel that starts long after its launch waited for work from before the recording."""
    device = trace.device
    if (
        not len(device)
        or device.launch[0] < 0
        or device.start[0] - trace.host.end[device.launch[0]] < _STALL_NS
    ):
        return Intervals.union()
    return Intervals.union([trace.start], [device.start[0]])
