"""What the timeline says about a run: where a step goes, and what taking work out of it would save."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from torchtidy.analysis.run import Run
from torchtidy.estimate.breakdown import breakdown
from torchtidy.estimate.critical_path import Change, CriticalPath
from torchtidy.estimate.step_view import step_view
from torchtidy.trace.columns import Column, Mask
from torchtidy.trace.intervals import Intervals
from torchtidy.trace.kernels import mask_of
from torchtidy.trace.trace import Event

__all__ = ["Change", "breakdown", "critical_s", "removing", "saving_s", "step_view"]


def critical_s(run: Run, events: Iterable[Event], *, host: float = 1.0, device: float = 1.0) -> float:
    """Seconds by which a step shortens if these shares of the events' host time and device work go away.

    The result is for a step without the profiler. With all of the host time go the syncs beneath the events.
    """
    rows = np.fromiter((event.row for event in events), np.int64)
    return saving_s(run, removing(run, rows, host=host, device=device))


def removing(run: Run, rows: Mask | Column, *, host: float = 1.0, device: float = 1.0) -> Change:
    """The change that `critical_s` prices, for host rows."""
    columns, timeline = run.trace.host, run.timeline
    chosen = mask_of(columns, rows)
    time = ((Intervals.of(columns, chosen), host),) if host else ()
    if not timeline.has_device:
        return Change(host=time)
    waits = timeline.waits.rows
    return Change(
        host=time,
        device=timeline.kernels.launched_by(chosen) * device if device else None,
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
