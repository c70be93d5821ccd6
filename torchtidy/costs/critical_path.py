"""How much sooner a step would end if some of its host or device work went away.

The host and the device are two chains. A launch ties the device to the host, and a wait ties the host to the
device. Between two waits, every path runs along the host, crosses at one launch and runs on along the device.
A path gains what is taken from it, and whatever slack it had. The stretch gains what its worst path gains.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from torchtidy.trace.columns import Column
from torchtidy.trace.intervals import Intervals

if TYPE_CHECKING:
    from torchtidy.model.run import Run

Shares = NDArray[np.float64]
_BISECTIONS = 8


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a fix takes away. `a + b` is both fixes, with shared work taken away once."""

    host: tuple[tuple[Intervals, float], ...] = ()  # host time, with the share of it that goes
    device: Shares | None = None  # for each device event, the share that goes
    waits: Column = field(default_factory=lambda: np.zeros(0, np.int64))  # host rows that stop waiting

    def __add__(self, other: Change) -> Change:
        shares = [change.device for change in (self, other) if change.device is not None]
        return Change(
            host=self.host + other.host,
            device=np.maximum.reduce(shares) if shares else None,
            waits=np.append(self.waits, other.waits),
        )

    def disjoint_host(self) -> Iterator[tuple[Intervals, float]]:
        """Time that is named more than once keeps the largest of its shares."""
        taken = Intervals.union()
        for time, share in sorted(self.host, key=lambda part: -part[1]):
            yield time - taken, share
            taken |= time


class CriticalPath:
    """Of a run with device work. Get it with `run.shared(CriticalPath)`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._timeline = timeline = run.timeline
        trace, waits, period = run.trace, timeline.waits, timeline.period
        host_start, host_end = int(period.on_host.start[0]), int(period.on_host.end[-1])
        first, last = int(period.on_device.start[0]), int(period.on_device.end[-1])
        if not period.steps:
            host_end = int(trace.host.end.max(initial=first))

        # While the device has nothing queued, the host is not waiting but working, as in staging a copy.
        waiting = Intervals.union(waits.start, waits.end) - timeline.starved
        host_time = period.on_host.time - period.startup
        # The host's chain is measured against the device's, which begins and ends later.
        self._head_start = first - host_start
        self._waiting = (waiting & host_time) | Intervals.union([host_end], [last])
        self._working = host_time - self._waiting
        self._length = period.on_device.time.total
        self._device_time = period.on_device.time - period.startup
        self._starved = timeline.starved & self._device_time
        self._inside = (waits.end >= host_start) & (waits.start < host_end)
        self._end = np.array([last])

        device = trace.device
        # Work that was queued before the recording does not depend on this host.
        rows = np.flatnonzero(
            (timeline.ready > trace.start) & (device.start >= first) & (device.start < last)
        )
        self._starts = device.start[rows]
        self._queued = self._starts - timeline.ready[rows]
        self._launches = np.minimum(np.append(trace.host.end, last)[device.launch[rows]], self._starts)

    def saving_s(self, change: Change) -> float:
        """Per step."""
        overhead = self._profiler_overhead
        gain = self._gain(change, overhead) - self._baseline
        period = self._length - self._baseline
        return max(gain, 0.0) / period * self._run.step_time_s if period > 0 else 0.0

    def unhindered_s(self, shares: Shares) -> float:
        """Per step, what taking these shares off the device's work would save if the host kept up."""
        gain = float((self._device_gains(shares, self._end) - self._device_gains(None, self._end))[0])
        # A device that falls behind in some of the steps works for longer than they last.
        period = max(self._timeline.window.total, (self._device_time - self._starved).total, 1)
        return gain / period * self._run.profiled_step_s

    @cached_property
    def _baseline(self) -> float:
        return self._gain(Change(), self._profiler_overhead)

    @cached_property
    def _profiler_overhead(self) -> float:
        """The share of the host's work that has to go for the profiled steps to be as long as plain ones."""
        run = self._run
        if run.step_time_s >= run.profiled_step_s:
            return 0.0
        least, most = self._gain(Change(), 0.0), self._gain(Change(), 1.0)
        added = (self._length - least) * (1 - run.step_time_s / run.profiled_step_s)
        # A step that the device holds up hides the overhead, and noise must not be taken for it.
        target = least + min(added, 0.95 * (most - least))
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self._gain(Change(), middle) < target else (low, middle)
        return low

    def _gain(self, change: Change, overhead: float) -> float:
        """Nanoseconds by which the window shrinks."""
        waits = self._timeline.waits
        fences = np.append(waits.end[self._inside & ~np.isin(waits.rows, change.waits)], self._end)
        fences = np.minimum(fences, self._end)
        host_at_fence, host_at_launch = np.split(
            self._host_gains(change, overhead, np.append(fences, self._launches)), [len(fences)]
        )
        device_at_fence, device_at_start = np.split(
            self._device_gains(change.device, np.append(fences, self._starts)), [len(fences)]
        )

        # For each stretch, the launch at which crossing over gains least.
        stretch = fences.searchsorted(self._starts, "right")
        opened_host, opened_device = np.append(0, host_at_fence[:-1]), np.append(0, device_at_fence[:-1])
        to_launch = np.maximum(host_at_launch - opened_host[stretch], 0) + self._queued
        crossing = np.full(len(fences), np.inf)
        np.minimum.at(crossing, stretch, to_launch + device_at_fence[stretch] - device_at_start)
        host, device = host_at_fence - opened_host, device_at_fence - opened_device
        host[0] -= self._head_start
        crossing[0] -= self._head_start
        gains = np.minimum(np.minimum(host, device), crossing)
        if not self._timeline.period.steps:
            return float(gains.sum())
        if len(fences) == 1:
            return float(min(host[0], device[0]))
        # Steps repeat, so the stretch after the last wait goes on into the one before the first.
        joined = min(
            host[-1] + host[0], device[-1] + device[0], crossing[-1] + device[0], host[-1] + crossing[0]
        )
        return float(gains[1:-1].sum() + joined)

    def _host_gains(self, change: Change, overhead: float, times: Column) -> NDArray[np.float64]:
        """What the host could have gained by each time: its waiting, and the work that goes."""
        gains = self._waiting.before(times).astype(np.float64)
        if overhead:
            gains += self._working.before(times) * overhead
        for time, share in change.disjoint_host():
            gains += (time & self._working).before(times) * share * (1 - overhead)
        return gains

    def _device_gains(self, shares: Shares | None, times: Column) -> NDArray[np.float64]:
        """What the device could have gained by each time: its slack, and work with nothing beside it."""
        gains = self._starved.before(times).astype(np.float64)
        if shares is None or not shares.any():
            return gains
        device, chosen = self._run.trace.device, shares > 0
        alone = (Intervals.of(device, chosen) - Intervals.of(device, ~chosen)) & self._device_time
        # Where chosen events overlap, the time belongs to the one that began first.
        end = np.maximum.accumulate(device.end[chosen])
        start = np.maximum(device.start[chosen], np.append(0, end[:-1]))
        taken = np.append(0, np.cumsum(alone.between(start, end) * shares[chosen]))
        result: NDArray[np.float64] = gains + np.interp(
            alone.before(times), np.append(0, alone.before(end)), taken
        )
        return result
