"""What the timeline says about a run: where a step goes, and what taking work out of it would save."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from torchtidy.costs.breakdown import breakdown
from torchtidy.costs.critical_path import Change, CriticalPath
from torchtidy.costs.step_view import step_view
from torchtidy.model.run import Run
from torchtidy.trace.columns import Column, Mask
from torchtidy.trace.intervals import Intervals
from torchtidy.trace.kernels import mask_of
from torchtidy.trace.trace import Event

__all__ = ["Change", "breakdown", "critical_s", "removing", "saving_s", "step_view"]

# Of a step. Smaller changes are priced on the spot, so that a run with thousands takes linear time.
_SLIGHT_SHARE = 0.002
_PROBE_SHARE = 0.1


def critical_s(run: Run, events: Iterable[Event], *, host: float = 1.0, device: float = 1.0) -> float:
    """Seconds by which a step shortens if these shares of the events' host time and device work go away.

    The result is for a step without the profiler. With all of the host time go the syncs beneath the events.
    """
    rows = np.fromiter((event.row for event in events), np.int64)
    timeline = run.timeline
    if timeline.has_device:
        time, work_ns = Intervals.of(run.trace.host, rows), _launched_ns(run, rows)
        if time.total * host + work_ns * device < _SLIGHT_SHARE * timeline.window.total:
            gain = (time & run.shared(_starved)).total * host + work_ns * device * run.shared(_device_yield)
            return gain / timeline.window.total * run.step_time_s
    return saving_s(run, removing(run, rows, host=host, device=device))


def removing(run: Run, rows: Mask | Column, *, host: float = 1.0, device: float = 1.0) -> Change:
    """The change that `critical_s` prices, for host rows."""
    columns, timeline = run.trace.host, run.timeline
    time = ((Intervals.of(columns, rows), host),) if host else ()
    if not timeline.has_device:
        return Change(host=time)
    chosen = mask_of(columns, rows)
    waits = timeline.waits.rows
    return Change(
        host=time,
        device=np.where(timeline.kernels.launched_by(chosen), device, 0.0) if device else None,
        waits=waits[columns.within(chosen)[waits] & (host >= 1)],
    )


def saving_s(run: Run, change: Change, *, after: Change | None = None) -> float:
    """Seconds per step. With `after`, what the change adds once that one has been made."""
    if after is not None:
        return max(saving_s(run, after + change) - saving_s(run, after), 0.0)
    timeline = run.timeline
    if timeline.has_device:
        return run.shared(CriticalPath).saving_s(change)
    gone = sum((time & timeline.steady).total * share for time, share in change.disjoint_host())
    return gone / max(timeline.window.total, 1) * run.step_time_s


def _launched_ns(run: Run, rows: Column) -> int:
    trace = run.trace
    launched = {work for row in rows.tolist() for work in trace.launch_links.into(row, trace.host.stop[row])}
    work = np.fromiter(launched, np.int64)
    return int(trace.device.duration[work[run.timeline.steady_device[work]]].sum())


def _starved(run: Run) -> Intervals:
    return run.timeline.starved & run.timeline.steady


def _device_yield(run: Run) -> float:
    """How much of a little time taken off the device's work, anywhere, comes off the step."""
    shares = np.full(len(run.trace.device), _PROBE_SHARE)
    most_s = run.shared(CriticalPath).unhindered_s(shares)
    return min(saving_s(run, Change(device=shares)) / most_s, 1.0) if most_s else 0.0
