"""One typical step, thinned out for drawing."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from torchtidy.model.run import Run
from torchtidy.model.summary import Lane, StepView
from torchtidy.trace.columns import Column
from torchtidy.trace.intervals import Intervals

_SLICES = 400


def step_view(run: Run) -> StepView | None:
    timeline = run.timeline
    period = timeline.period
    typical = int(np.argmin(np.abs(period.bounds.end - period.bounds.start - period.step_ns)))
    start, end = int(period.bounds.start[typical]), int(period.bounds.end[typical])
    steady = timeline.steady & Intervals.union([start], [end])
    if not len(steady):
        return None
    start = int(steady.start[0])
    edges = start + np.arange(_SLICES + 1) * (end - start) // _SLICES

    lanes = {"host": timeline.host_phases}
    if timeline.has_device:
        waiting = Intervals.union(timeline.waits.start, timeline.waits.end)
        lanes["host"] = {name: time - waiting for name, time in lanes["host"].items()} | {"waiting": waiting}
        lanes["device"] = timeline.parts
    return StepView(
        start, (end - start) / 1e9, [Lane(name, _spans(parts, edges)) for name, parts in lanes.items()]
    )


def _spans(parts: dict[str, Intervals], edges: Column) -> list[tuple[float, float, str]]:
    """Each slice goes to the part that is owed most, so that finely mixed parts keep their proportions."""
    labels = list(parts)
    owed = [0] * len(labels)
    winners = []
    for amounts in np.array([np.diff(time.before(edges)) for time in parts.values()]).T.tolist():
        owed = [earlier + amount if amount else 0 for earlier, amount in zip(owed, amounts, strict=True)]
        winner = max(range(len(labels)), key=lambda index: (amounts[index] > 0, owed[index]))
        owed[winner] -= sum(amounts)
        winners.append(labels[winner])

    seconds = ((edges - edges[0]) / 1e9).tolist()
    spans, position = [], 0
    for label, slices in groupby(winners):
        after = position + len(list(slices))
        spans.append((seconds[position], round(seconds[after] - seconds[position], 9), label))
        position = after
    return spans
