"""One rank, reduced to the little that a comparison with the other ranks needs."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from torchtidy.model.run import Run
from torchtidy.model.summary import Collectives, RankDetail, RankRow, Summary
from torchtidy.source.places import is_framework
from torchtidy.trace import vocabulary
from torchtidy.trace.columns import ANNOTATION, OP, Column, DeviceColumns, HostColumns, Mask, Spans
from torchtidy.trace.frames import parse_frame
from torchtidy.trace.intervals import Intervals
from torchtidy.trace.trace import Trace

MOST_COLLECTIVES = 4000
MOST_ACTIVITIES = 64
ONE_KERNEL = "the kernel"
ALL_KERNELS = "device kernels"
OUTSIDE_OPS = "Python code outside any op"

_PLUMBING = re.compile(r"^(?:ProfilerStep#|(?:nccl|gloo|mpi|ucc|c10d):|record_param_comms)")
# These pair up two ranks, so the n-th on one rank is not the n-th on every other.
_POINT_TO_POINT = re.compile(r"(?:\w+:)?(?:send|recv)")
_LONGEST_NAME = 80


def rank_row(run: Run, summary: Summary, *, rank: int, world_size: int | None = None) -> RankRow:
    trace = run.trace
    return RankRow(
        rank=rank,
        step_time_s=summary.step_time_s,
        steps=summary.steps,
        kernels=summary.kernels,
        device=summary.device,
        breakdown=summary.breakdown,
        detail=RankDetail(
            world_size=world_size or trace.header.world_size,
            start_ns=trace.header.base_ns + (trace.steps[0].start if trace.steps else trace.start),
            collectives=_collectives(run),
            activities_s=_largest(_activities_ns(run), run),
            functions_s=_largest(_functions_ns(trace), run),
        ),
    )


def _collectives(run: Run) -> Collectives:
    trace = run.trace
    host, device, kernels = trace.host, trace.device, run.timeline.kernels
    table: HostColumns | DeviceColumns
    if kernels.collectives.any():
        table, rows = device, np.flatnonzero(kernels.collectives)
        issued = np.where(device.launch >= 0, np.append(host.start, 0)[device.launch], device.start)[rows]
        alone = Intervals.of(device, rows) - Intervals.of(device, kernels.compute)
    else:
        table, rows = host, np.flatnonzero(host.outermost(host.matching(vocabulary.HOST_COLLECTIVE)))
        rows = rows[np.argsort(host.start[rows], kind="stable")]
        issued, alone = host.start[rows], run.timeline.host_communication
    rows, issued = _first_steps(table, rows, issued, has_steps=bool(trace.steps))
    # Where two run at once, the time counts for the earlier one.
    reach = np.maximum.accumulate(table.end[rows])
    exposed = alone.between(np.maximum(table.start[rows], np.append(0, reach)[:-1]), reach)

    lead_ups = _LeadUps(trace)
    kinds: dict[tuple[str, str], int] = {}
    result = Collectives()
    for row, issued_ns, exposed_ns in zip(rows.tolist(), issued.tolist(), exposed.tolist(), strict=True):
        arguments = table.argument_table[table.arguments.item(row)]
        name = table.names[table.name.item(row)].partition("(")[0]
        group, operation = (
            str(arguments.get("Process Group Name", "")),
            str(arguments.get("Collective name", name)),
        )
        step = table.step.item(row)
        if _POINT_TO_POINT.match(operation):
            continue
        result.kind.append(kinds.setdefault((group, operation), len(kinds)))
        result.step.append(trace.steps[step].number if trace.steps else -1)
        result.end_ns.append(trace.header.base_ns + table.end.item(row))
        result.duration_ns.append(table.duration.item(row))
        result.exposed_ns.append(exposed_ns)
        result.lead_up.append(lead_ups.until(issued_ns))
    result.kinds = list(kinds)
    return result


def _first_steps(
    table: HostColumns | DeviceColumns, rows: Column, issued: Column, *, has_steps: bool
) -> tuple[Column, Column]:
    """The collectives of as many whole steps as a summary has room for, or of the start of the first."""
    kept = np.flatnonzero((table.step[rows] >= 0) | (not has_steps))
    if len(kept) > MOST_COLLECTIVES:
        step = table.step[rows[kept]]
        in_whole_step = step < step[MOST_COLLECTIVES:].min()
        kept = kept[in_whole_step] if in_whole_step.any() else kept[:MOST_COLLECTIVES]
    return rows[kept], issued[kept]


class _LeadUps:
    """Walks forward in time, and names what took most of each stretch."""

    def __init__(self, trace: Trace) -> None:
        self._host = trace.host
        rows = np.flatnonzero(_activities(trace))
        self._rows = rows[np.argsort(trace.host.start[rows], kind="stable")]
        self._starts = trace.host.start[self._rows]
        self._passed = 0

    def until(self, time: int) -> str:
        host = self._host
        rows = self._rows[self._passed : self._starts.searchsorted(time)]
        self._passed += len(rows)
        spent = np.bincount(host.name[rows], np.minimum(host.end[rows], time) - host.start[rows])
        return _label(host.names[spent.argmax()]) if len(rows) else ""


def _activities(trace: Trace) -> Mask:
    """The annotations and the outermost ops that are the program's own work."""
    host = trace.host
    shown: Mask = (host.kind == ANNOTATION) | host.outermost(host.kind == OP)
    return shown & ((host.step >= 0) | (not trace.steps)) & ~host.matching(_PLUMBING)


def _activities_ns(run: Run) -> Counter[str]:
    trace, timeline = run.trace, run.timeline
    host, device = trace.host, trace.device
    totals = _totals(host, _activities(trace), _label)
    kernels = ((device.step >= 0) | (not trace.steps)) & timeline.kernels.compute
    totals.update(_totals(device, kernels, lambda name: f"{ONE_KERNEL} {_label(name)}"))
    totals[ALL_KERNELS] = int(device.duration[kernels].sum())
    is_step = host.matching("^ProfilerStep#")
    # The wait for a collective on the host is in no op either, but is not the program's own time.
    totals[OUTSIDE_OPS] = (Intervals.of(host, is_step) - Intervals.of(host, ~is_step)).total
    return totals


def _functions_ns(trace: Trace) -> Counter[str]:
    def is_users(name: str) -> bool:
        frame = parse_frame(name)
        return frame is not None and not is_framework(frame.file)

    return _totals(trace.frames, trace.frames.where(is_users), str)


def _totals(spans: Spans, chosen: Mask, label: Callable[[str], str]) -> Counter[str]:
    sums = np.bincount(spans.name[chosen], spans.duration[chosen])
    totals: Counter[str] = Counter()
    for index in np.flatnonzero(sums).tolist():
        totals[label(spans.names[index])] += int(sums[index])
    return totals


def _label(name: str) -> str:
    return f"`{name.removeprefix('autograd::engine::evaluate_function: ')[:_LONGEST_NAME]}`"


def _largest(totals_ns: Counter[str], run: Run) -> dict[str, float]:
    return {name: ns / 1e9 / run.step_count for name, ns in totals_ns.most_common(MOST_ACTIVITIES) if ns > 0}
