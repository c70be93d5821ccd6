"""A trace for Perfetto, in Chrome's JSON format, with a track for each finding.

It is written afresh from the parsed events, so nothing of the original file's header can reach it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from torchtidy.errors import TorchtidyError
from torchtidy.model.finding import Finding
from torchtidy.model.summary import StepView, Summary
from torchtidy.report import wording

if TYPE_CHECKING:
    from torchtidy.trace.columns import Column, Spans
    from torchtidy.trace.trace import Trace

Record = dict[str, Any]

_FINDINGS, _HOST, _PYTHON, _FIRST_DEVICE = range(1, 5)  # process ids, in the order in which they are shown
_CATEGORIES = {
    "op": "cpu_op",
    "annotation": "user_annotation",
    "runtime": "cuda_runtime",
    "kernel": "kernel",
    "memcpy": "gpu_memcpy",
    "memset": "gpu_memset",
}
_INPUTS = ("Input Dims", "Input type")


@dataclass(frozen=True)
class MarkedTrace:
    trace: Trace
    rows: Sequence[Sequence[int]]  # the host events of each finding, then of each minor one
    rename: Callable[[str], str] = str  # applied to every event's name


def render(summary: Summary, marked: MarkedTrace | None) -> bytes:
    """Without the trace, as after loading or for many ranks, it is the one step that the summary holds."""
    findings = summary.findings + summary.minor
    if marked is not None:
        records = _whole_trace(findings, marked)
    elif summary.step_view is not None:
        records = _one_step(findings, summary.step_view)
    else:
        raise TorchtidyError("this report holds no timeline to export")
    text = bytearray(b'{"displayTimeUnit":"ms","traceEvents":[\n')
    for record in records:
        text += msgspec.json.encode(record) + b",\n"
    return bytes(text[:-2] + b"\n]}\n")


def _one_step(findings: list[Finding], view: StepView) -> Iterator[Record]:
    yield from _process(_HOST, "One typical step")
    for track, lane in enumerate(view.lanes, 1):
        yield _track(_HOST, track, lane.name)
        for start, length, label in lane.spans:
            yield _slice(_HOST, track, "step", wording.one_line(label), start * 1e9, length * 1e9)
    spans = ([(start * 1e9, (start + length) * 1e9) for start, length in it.spans] for it in findings)
    yield from _marks(findings, spans)


def _whole_trace(findings: list[Finding], marked: MarkedTrace) -> Iterator[Record]:
    trace = marked.trace
    spans = []
    patterns: dict[int, str] = {}
    for finding, rows in zip(findings, marked.rows, strict=True):
        events = [trace.event(row) for row in rows]
        events += [node for event in events for node in event.backward]
        patterns |= {event.row: wording.one_line(finding.pattern) for event in events}
        spans.append([(event.start - trace.start, event.end - trace.start) for event in events])
    yield from _marks(findings, spans)
    host_tracks = _tracks(trace.host, trace.host.thread, may_nest=True)
    yield from _host(marked, patterns, host_tracks)
    yield from _python(marked)
    yield from _devices(marked, host_tracks)


def _marks(findings: list[Finding], spans: Iterable[Sequence[tuple[float, float]]]) -> Iterator[Record]:
    yield from _process(_FINDINGS, "torchtidy findings")
    for track, (finding, intervals) in enumerate(zip(findings, spans, strict=True), 1):
        name = wording.one_line(f"{finding.pattern} {wording.location(finding)}")
        yield _track(_FINDINGS, track, name)
        about = {"message": wording.one_line(finding.message), "saves": wording.saving(finding)}
        for start, end in _disjoint(intervals):
            yield _slice(_FINDINGS, track, "torchtidy", name, start, end - start) | {"args": about}


def _disjoint(intervals: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Perfetto drops slices of one track that overlap without nesting."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted(intervals):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def _tracks(spans: Spans, owners: Column, *, may_nest: bool) -> list[int]:
    """The track of each row: its thread's or stream's, or a further one where Perfetto would drop it."""
    tracks, stride = [0] * len(spans), int(owners.max(initial=0)) + 1
    open_ends: dict[int, list[int]] = defaultdict(list)
    for row in np.lexsort((-spans.end, spans.start)).tolist():
        start, end = spans.start.item(row), spans.end.item(row)
        for track in count(owners.item(row) + 1, stride):
            ends = open_ends[track]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (may_nest and end <= ends[-1]):
                ends.append(end)
                tracks[row] = track
                break
    return tracks


def _host(marked: MarkedTrace, patterns: dict[int, str], tracks: list[int]) -> Iterator[Record]:
    trace = marked.trace
    names = _names(trace.host.names, marked)
    yield from _process(_HOST, "Host")
    for event in map(trace.event, range(len(trace.host))):
        args = {key: event.args[key] for key in _INPUTS if key in event.args}
        if event.kind == "runtime":
            args["correlation"] = event.row + 1
        if event.row in patterns:
            args["torchtidy"] = patterns[event.row]
        category, start = _CATEGORIES[event.kind], event.start - trace.start
        record = _slice(_HOST, tracks[event.row], category, names[event.name], start, event.duration)
        yield record | {"args": args}


def _python(marked: MarkedTrace) -> Iterator[Record]:
    frames = marked.trace.frames
    names = _names(frames.names, marked)
    if len(frames):
        yield from _process(_PYTHON, "Python")
    for row, track in enumerate(_tracks(frames, frames.thread, may_nest=True)):
        name, start = names[frames.names[frames.name.item(row)]], frames.start.item(row) - marked.trace.start
        yield _slice(_PYTHON, track, "python_function", name, start, frames.duration.item(row))


def _devices(marked: MarkedTrace, host_tracks: list[int]) -> Iterator[Record]:
    trace = marked.trace
    names = _names(trace.device.names, marked)
    queues = np.stack([trace.device.device, trace.device.stream])
    tracks = _tracks(trace.device, np.unique(queues, axis=1, return_inverse=True)[1].ravel(), may_nest=False)
    named: set[int] = set()
    for work in trace.device_events():
        process, track = _FIRST_DEVICE + max(work.device, 0), tracks[work.row]
        if track not in named:
            named.add(track)
            yield from _process(process, f"Device {work.device}")
            yield _track(process, track, f"stream {work.stream}")
        start = work.start - trace.start
        args = {"device": work.device, "stream": work.stream} | ({"bytes": work.bytes} if work.bytes else {})
        if (launch := work.launch) is not None:
            args["correlation"] = launch.row + 1
            arrow = {"cat": "ac2g", "name": "launch", "id": work.row + 1}
            yield arrow | {
                "ph": "s",
                "pid": _HOST,
                "tid": host_tracks[launch.row],
                "ts": (launch.start - trace.start) / 1e3,
            }
            yield arrow | {"ph": "f", "bp": "e", "pid": process, "tid": track, "ts": start / 1e3}
        yield _slice(process, track, _CATEGORIES[work.kind], names[work.name], start, work.duration) | {
            "args": args
        }


def _names(names: list[str], marked: MarkedTrace) -> dict[str, str]:
    return {name: wording.printable(marked.rename(name)) for name in names}


def _slice(process: int, track: int, category: str, name: str, start_ns: float, length_ns: float) -> Record:
    times = {"ts": float(start_ns) / 1e3, "dur": float(length_ns) / 1e3}
    return {"ph": "X", "cat": category, "name": name, "pid": process, "tid": track, **times}


def _process(process: int, name: str) -> Iterator[Record]:
    yield {"ph": "M", "name": "process_name", "pid": process, "tid": 0, "args": {"name": name}}
    yield {"ph": "M", "name": "process_sort_index", "pid": process, "tid": 0, "args": {"sort_index": process}}


def _track(process: int, track: int, name: str) -> Record:
    return {
        "ph": "M",
        "name": "thread_name",
        "pid": process,
        "tid": track,
        "args": {"name": wording.one_line(name)},
    }
