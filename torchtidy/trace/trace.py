"""A profiler trace: the host's event tree, its steps, its Python frames and the device's work."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchtidy.trace.columns import (
    DEVICE_KINDS,
    HOST_KINDS,
    KERNEL,
    Column,
    DeviceColumns,
    HostColumns,
    Links,
    Mask,
)
from torchtidy.trace.events import DeviceEvent, Event
from torchtidy.trace.frames import Frames
from torchtidy.trace.header import Header
from torchtidy.trace.memory import MemoryEvents

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["DeviceEvent", "Event", "Step", "Trace"]


class Step(NamedTuple):
    number: int
    start: int
    end: int


@dataclass(eq=False, repr=False)
class Trace:
    """Times are integer nanoseconds on the file's own clock."""

    source: str
    header: Header
    start: int
    end: int
    steps: list[Step]
    threads: list[tuple[str, str]]  # pid and tid
    host: HostColumns
    device: DeviceColumns
    frames: Frames
    memory: MemoryEvents
    warnings: list[str]
    unread_device: str = ""  # one whose events are in the file, in a form of its maker's own

    def __repr__(self) -> str:
        return f"<Trace {self.source}: {len(self.host)} host events, {self.kernel_count} kernels>"

    @cached_property
    def kernel_count(self) -> int:
        return int((self.device.kind == KERNEL).sum())

    @cached_property
    def has_shapes(self) -> bool:
        return self.host.argument_table.any_has("Input Dims")

    @cached_property
    def has_stacks(self) -> bool:
        return len(self.frames) > 0 or self.has_call_stacks

    @cached_property
    def has_call_stacks(self) -> bool:
        """Whether ops carry their own stacks, as in early traces."""
        return self.host.argument_table.any_has("Call stack")

    @cached_property
    def launch_links(self) -> Links:
        return Links(self.device.launch)

    @cached_property
    def backward_links(self) -> Links:
        return Links(self.host.forward)

    def event(self, row: int) -> Event:
        return Event(self, int(row))

    def events(self, rows: Mask | Column | None = None) -> list[Event]:
        """The host events that a mask or an array of rows picks, or all of them."""
        return [Event(self, row) for row in _row_list(rows, len(self.host))]

    def device_events(self, rows: Mask | Column | None = None) -> list[DeviceEvent]:
        return [DeviceEvent(self, row) for row in _row_list(rows, len(self.device))]

    def named(self, *names: str) -> list[Event]:
        return self.events(self.host.named(*names))

    def matching(self, regex: str | re.Pattern[str]) -> list[Event]:
        """The host events whose name has a match anywhere in it."""
        return self.events(self.host.matching(regex))

    def roots(self) -> list[Event]:
        return self.events(self.host.parent < 0)

    def to_dataframe(self) -> pd.DataFrame:
        """Host events at their rows, then device events, whose `parent` is the call that launched them."""
        import pandas as pd

        host, device = self.host, self.device
        tables = [
            pd.DataFrame(
                {
                    "name": np.array(table.names, object)[table.name],
                    "kind": np.array(kinds, object)[table.kind],
                    "start_ns": table.start,
                    "duration_ns": table.duration,
                    "step": table.step,
                    **extra,
                }
            )
            for table, kinds, extra in (
                (host, HOST_KINDS, {"parent": host.parent, "thread": host.thread}),
                (
                    device,
                    DEVICE_KINDS,
                    {"parent": device.launch, "device": device.device, "stream": device.stream},
                ),
            )
        ]
        frame = pd.concat(tables, ignore_index=True)
        for key in ("step", "parent", "thread", "device", "stream"):
            frame[key] = frame[key].where(frame[key] >= 0).astype("Int64")
        return frame


def _row_list(rows: Mask | Column | None, count: int) -> list[int]:
    if rows is None:
        return list(range(count))
    picked: list[int] = (np.flatnonzero(rows) if rows.dtype == np.bool_ else rows).tolist()
    return picked
