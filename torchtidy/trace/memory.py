"""The allocations and frees in a trace that was recorded with `profile_memory=True`."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from torchtidy.trace.columns import Column

MEMORY_EVENT = "[memory]"
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "cuda", 12: "xpu", 13: "mps"}  # ROCm goes by CUDA's name


@dataclass(eq=False, repr=False)
class MemoryEvents:
    """In order of time."""

    time: Column
    thread: Column  # index into `Trace.threads`, or -1
    change: Column  # bytes, negative for a free
    address: Column  # -1 in early traces
    total: Column  # what the allocator held afterwards, or -1
    device_type: Column
    device_id: Column

    def __len__(self) -> int:
        return len(self.time)

    def busiest(self) -> tuple[str, MemoryEvents]:
        """The accelerator on which the most was allocated, or else the CPU, with its events alone."""
        is_device = self.device_type != 0
        if not is_device.any():
            return "cpu", self
        keys = self.device_type * 1024 + self.device_id.clip(0, 1023)
        devices, which = np.unique(keys[is_device], return_inverse=True)
        key = int(devices[np.bincount(which, np.abs(self.change[is_device])).argmax()])
        name = f"{_DEVICE_TYPES.get(key // 1024, 'device')}:{key % 1024}"
        return name, MemoryEvents(*(getattr(self, each.name)[keys == key] for each in fields(self)))


def memory_events(columns: dict[str, Column], thread_of_lane: Column) -> MemoryEvents:
    columns["thread"] = thread_of_lane[columns.pop("lane")]
    usable = np.flatnonzero((columns["time"] >= 0) & (columns["change"] != 0))
    order = usable[np.argsort(columns["time"][usable], kind="stable")]
    return MemoryEvents(**{key: column[order] for key, column in columns.items()})
