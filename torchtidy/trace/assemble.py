"""Sorts and links collected columns into a `Trace`."""

import re

import numpy as np

from torchtidy.trace.collect import UNSORTED_OP, Collector, Table
from torchtidy.trace.columns import (
    ANNOTATION,
    OP,
    RUNTIME,
    ArgumentTable,
    Column,
    DeviceColumns,
    HostColumns,
    Mask,
    Spans,
)
from torchtidy.trace.frames import Frames
from torchtidy.trace.header import Header, whole_number
from torchtidy.trace.memory import memory_events
from torchtidy.trace.records import DEVICE_KEYS, HOST_KEYS
from torchtidy.trace.trace import Step, Trace
from torchtidy.trace.tree import link_backward, look_up, nest

_STEP = re.compile(r"ProfilerStep#(\d{1,18})\Z")
_TORCH_ANNOTATION = re.compile(r"ProfilerStep#|Optimizer\.\w+#|enumerate\(DataLoader\)#|(?:nccl|gloo):\w")
_OP_NAME = re.compile(r"::|Backward|^record_param_comms$")

Columns = dict[str, Column]


def assemble(collected: Collector, header: Header, source: str, warnings: list[str]) -> Trace:
    host, device, frames = collected.host.take(), collected.device.take(), collected.frames.take()
    lanes = [(str(pid), str(tid)) for pid, tid in collected.lanes]
    threads, thread_of_lane = _number_threads(lanes, host, frames)
    _adopt_stray_calls(host)
    _sort(host, host["kind"] == RUNTIME, -host["end"], host["start"], host["thread"])
    _sort(frames, -frames["end"], frames["start"], frames["thread"])
    _sort(device, device["correlation"], device["end"], device["start"])

    launch = look_up(host.pop("correlation"), np.flatnonzero(host["kind"] == RUNTIME), device["correlation"])
    host_columns, steps = _host_columns(host, collected.host)
    device_columns = _device_columns(device, collected.device, lanes, launch, host_columns, steps)
    python = Frames(
        list(collected.frames.names), frames["name"], frames["start"], frames["end"], frames["thread"]
    )
    timed: list[Spans] = [spans for spans in (host_columns, device_columns) if len(spans)] or [python]
    return Trace(
        source=source,
        header=header,
        start=min((int(spans.start.min()) for spans in timed if len(spans)), default=0),
        end=max((int(spans.end.max()) for spans in timed if len(spans)), default=0),
        steps=steps,
        threads=threads,
        host=host_columns,
        device=device_columns,
        frames=python,
        memory=memory_events(collected.memory.take(), thread_of_lane),
        warnings=warnings,
        unread_device=collected.unread_device,
    )


def _sort(columns: Columns, *keys: Column | Mask) -> None:
    """By the last key first."""
    order = np.lexsort(keys)
    for key in columns:
        columns[key] = columns[key][order]


def _number_threads(lanes: list[tuple[str, str]], *tables: Columns) -> tuple[list[tuple[str, str]], Column]:
    """Number the threads by their ids, so that the order of events in the file does not matter."""
    used = {lanes[lane] for table in tables for lane in np.flatnonzero(np.bincount(table["lane"]))}
    threads = sorted(used, key=lambda ids: [(len(part), part) for part in ids])
    numbers = {ids: number for number, ids in enumerate(threads)}
    thread_of_lane = np.array([numbers.get(ids, -1) for ids in lanes], np.int32)
    for table in tables:
        table["thread"] = thread_of_lane[table.pop("lane")]
    return threads, thread_of_lane


def _adopt_stray_calls(host: Columns) -> None:
    """Some tracers file runtime calls under another id than their thread's. Move them to their op's."""
    external_id = host.pop("external_id")
    is_call = host["kind"] == RUNTIME
    has_ops = np.zeros(host["thread"].max(initial=0) + 1, np.bool_)
    has_ops[host["thread"][~is_call]] = True
    # For some years the external id of a call was just its correlation id.
    strays = np.flatnonzero(~has_ops[host["thread"]] & (external_id != host["correlation"]))
    if len(strays):
        ops = look_up(external_id, np.flatnonzero(~is_call), external_id[strays])
        start = host["start"][strays]
        inside = (ops >= 0) & (host["start"][ops] <= start) & (start <= host["end"][ops])
        host["thread"][strays[inside]] = host["thread"][ops[inside]]


def _host_columns(host: Columns, table: Table) -> tuple[HostColumns, list[Step]]:
    spans = Spans(list(table.names), host["name"], host["start"], host["end"])
    kind = host["kind"]
    unsorted = kind == UNSORTED_OP
    if unsorted.any():
        kind[unsorted] = np.where(spans.matching(_OP_NAME) | (host["sequence"] >= 0), OP, ANNOTATION)[
            unsorted
        ]
    kind[spans.where(_TORCH_ANNOTATION.match) & (kind == OP)] = ANNOTATION

    steps = _steps(spans)
    parent, stop = nest(host["thread"], spans.start, spans.end, is_leaf=kind == RUNTIME)
    is_node, forward = link_backward(
        host["thread"], spans.start, parent, host["sequence"], host["forward_thread"]
    )
    columns = HostColumns(
        names=spans.names,
        name=spans.name,
        start=spans.start,
        end=spans.end,
        kind=kind,
        thread=_shrunk(host["thread"]),
        parent=parent,
        stop=stop,
        step=_shrunk(_step_at(steps, spans.start)),
        sequence=_shrunk(host["sequence"]),
        forward=_shrunk(forward),
        is_backward_node=is_node,
        record_id=_shrunk(host["record_id"]),
        arguments=_shrunk(host["arguments"]),
        argument_table=ArgumentTable(list(table.arguments), HOST_KEYS),
    )
    return columns, steps


def _shrunk(column: Column) -> Column:
    """One value throughout takes no room, so that a trace of bare events still fits in less than its size."""
    is_constant = len(column) and column.min() == column.max()
    return np.broadcast_to(column[0], len(column)) if is_constant else column


def _steps(host: Spans) -> list[Step]:
    steps = [
        Step(int(host.names[host.name[row]].partition("#")[2]), int(host.start[row]), int(host.end[row]))
        for row in np.flatnonzero(host.where(_STEP.match))
    ]
    return sorted(steps, key=lambda step: step.start)


def _step_at(steps: list[Step], times: Column) -> Column:
    if not steps:
        return np.full(len(times), -1, np.int32)
    index = np.searchsorted([step.start for step in steps], times, side="right").astype(np.int32) - 1
    index[times > np.array([step.end for step in steps])[index]] = -1
    return index


def _device_columns(
    device: Columns,
    table: Table,
    lanes: list[tuple[str, str]],
    launch: Column,
    host: HostColumns,
    steps: list[Step],
) -> DeviceColumns:
    arguments = ArgumentTable(list(table.arguments), DEVICE_KEYS)

    def argument(key: str, default: Column | int) -> Column:
        values = (whole_number(arguments[index].get(key)) for index in range(len(arguments)))
        column = np.array([-1 if value is None else value for value in values], np.int64)[device["arguments"]]
        return np.where(column >= 0, column, default)

    def lane_part(part: int) -> Column:
        values = [whole_number(ids[part].removeprefix("stream ")) or 0 for ids in lanes]
        return np.array(values, np.int64)[device["lane"]]

    step = _step_at(steps, device["start"])
    step[launch >= 0] = host.step[launch[launch >= 0]]
    return DeviceColumns(
        names=list(table.names),
        name=device["name"],
        start=device["start"],
        end=device["end"],
        kind=device["kind"],
        device=argument("device", lane_part(0)),
        stream=argument("stream", lane_part(1)),
        bytes=argument("bytes", 0),
        launch=launch,
        step=step,
        arguments=device["arguments"],
        argument_table=arguments,
    )
