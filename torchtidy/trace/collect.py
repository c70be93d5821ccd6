"""Turns blocks of records into unsorted columns, so that no object is kept per event."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Sequence
from decimal import Decimal, DecimalException
from itertools import count
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchtidy.trace.columns import ANNOTATION, KERNEL, MEMCPY, MEMSET, OP, RUNTIME, Column
from torchtidy.trace.memory import MEMORY_EVENT
from torchtidy.trace.records import DECODE_ERRORS, Record, device_arguments, host_arguments

# Early files do not tell ops from annotations.
UNSORTED_OP = 3

_HOST_KINDS = {
    "cpu_op": OP,
    "Operator": UNSORTED_OP,
    "user_annotation": ANNOTATION,
    "Runtime": RUNTIME,
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "mtia_runtime"), RUNTIME),
    **dict.fromkeys(("privateuse1_runtime", "privateuse1_driver"), RUNTIME),
}
_DEVICE_KINDS = {
    **dict.fromkeys(("kernel", "Kernel", "mtia_ccp_events"), KERNEL),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), MEMCPY),
    **dict.fromkeys(("gpu_memset", "Memset"), MEMSET),
}
_ASCEND_EVENTS = ("AscendCL@", "Node@", "Enqueue@", "Dequeue@", "aclnn", "hcom_")
_FLOAT_HOLDS_NS = 2.0**43  # microseconds
_MAX_US = 4e15  # the year 2096; twice this still fits in 64 bits as nanoseconds
_decode_floats = msgspec.json.Decoder(list[float], strict=False).decode
_decode_optional_floats = msgspec.json.Decoder(list[float | None], strict=False).decode


class Interner(defaultdict[Any, int]):
    """Numbers each distinct key, in order of arrival."""

    def __init__(self) -> None:
        super().__init__(count().__next__)

    def column(self, keys: Sequence[Hashable]) -> Column:
        return _packed("i", [*map(self.__getitem__, keys)])


class Table:
    """Columns that grow in place. Joining a list of blocks would leave their memory behind, unused."""

    def __init__(self) -> None:
        self.names = Interner()
        self.arguments = Interner()
        self._columns: dict[str, tuple[bytearray, np.dtype[Any]]] = {}

    def extend(self, columns: dict[str, Column]) -> None:
        for key, column in columns.items():
            data, dtype = self._columns.setdefault(key, (bytearray(), column.dtype))
            if column.itemsize > dtype.itemsize:
                data, dtype = bytearray(np.frombuffer(data, dtype).astype(column.dtype).data), column.dtype
                self._columns[key] = data, dtype
            data += column.astype(dtype, copy=False).data

    def take(self) -> dict[str, Column]:
        columns, self._columns = self._columns, {}
        return {key: np.frombuffer(data, dtype) for key, (data, dtype) in columns.items()}


class Collector:
    def __init__(self) -> None:
        self.host, self.device, self.frames, self.memory = Table(), Table(), Table(), Table()
        self.lanes = Interner()  # (pid, tid)
        self.seen = 0
        self.untimed = 0
        self.unread_device = ""
        self.add([])  # so that every column exists, however empty

    def add(self, records: list[Record]) -> None:
        host: list[Record] = []
        device: list[Record] = []
        frames: list[Record] = []
        memory: list[Record] = []
        groups = dict.fromkeys(_HOST_KINDS, host) | dict.fromkeys(_DEVICE_KINDS, device)
        groups["python_function"] = frames
        for record in records:
            if record.ph == "X":
                if (group := groups.get(record.cat)) is not None:
                    group.append(record)
                elif record.pid == "CPU functions":  # a build of torch without Kineto
                    record.cat = "Operator"
                    host.append(record)
                elif record.name.startswith(_ASCEND_EVENTS):
                    self.unread_device = "an Ascend NPU"
                elif record.name == MEMORY_EVENT:  # one exporter writes every event as a span
                    memory.append(record)
            elif record.name == MEMORY_EVENT:
                memory.append(record)
        self.seen += len(records)
        self._extend(self.host, host, self._host_columns(host))
        self._extend(self.device, device, self._device_columns(device))
        self._extend(self.frames, frames, {})
        self.memory.extend(self._memory_columns(memory))

    def _host_columns(self, records: list[Record]) -> dict[str, Column]:
        arguments = [record.args for record in records]
        return {
            "kind": _packed("b", [_HOST_KINDS[record.cat] for record in records]),
            "arguments": self.host.arguments.column(host_arguments(arguments)),
            "correlation": _ids([each.correlation for each in arguments]),
            "external_id": _ids(
                [e.external_id if e.external_id > 0 else e.old_external_id for e in arguments]
            ),
            "record_id": _ids([each.record_id for each in arguments]),
            "sequence": _ids([each.sequence for each in arguments]),
            "forward_thread": _ids([each.forward_thread for each in arguments]),
        }

    def _device_columns(self, records: list[Record]) -> dict[str, Column]:
        arguments = [record.args for record in records]
        return {
            "kind": _packed("b", [_DEVICE_KINDS[record.cat] for record in records]),
            "arguments": self.device.arguments.column(device_arguments(arguments)),
            "correlation": _ids([each.correlation for each in arguments]),
        }

    def _memory_columns(self, records: list[Record]) -> dict[str, Column]:
        arguments = [record.args for record in records]
        return {
            "time": _nanoseconds([record.ts for record in records]),
            "lane": self.lanes.column([(record.pid, record.tid) for record in records]),
            "change": _whole_numbers([each.allocated for each in arguments], 0),
            "address": _whole_numbers([each.address for each in arguments], -1),
            "total": _whole_numbers([each.total_allocated for each in arguments], -1),
            "device_type": _whole_numbers([each.device_type for each in arguments], 0),
            "device_id": _whole_numbers([each.device_id for each in arguments], 0),
        }

    def _extend(self, table: Table, records: list[Record], columns: dict[str, Column]) -> None:
        start = _nanoseconds([record.ts for record in records])
        duration_us = _packed("d", [record.dur for record in records])
        timed = (start >= 0) & (np.abs(duration_us) < _MAX_US) & ((start > 0) | (duration_us > 0))
        columns |= {
            "name": table.names.column([record.name for record in records]),
            "lane": self.lanes.column([(record.pid, record.tid) for record in records]),
            "start": start,
            "end": start + np.rint(np.where(timed, duration_us, 0).clip(0) * 1000).astype(np.int64),
        }
        if not timed.all():
            self.untimed += len(records) - int(timed.sum())
            columns = {key: column[timed] for key, column in columns.items()}
        table.extend(columns)


def _packed(code: str, values: Sequence[float]) -> NDArray[Any]:
    """Twice as fast as `np.array`."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


def _ids(values: list[int]) -> Column:
    """As narrow as they fit. Ids are only ever compared, so one that is too large for 64 bits may wrap."""
    try:
        return _packed("i", values)
    except struct.error:
        return np.array([value % 2**63 if value >= 0 else -1 for value in values], np.int64)


def _whole_numbers(texts: list[msgspec.Raw], missing: int) -> Column:
    try:
        numbers = np.array(_decode_optional_floats(b"[" + b",".join(texts) + b"]"), np.float64)
    except DECODE_ERRORS:
        numbers = np.full(len(texts), np.nan)
    return np.where(np.abs(numbers) < 2.0**53, numbers, missing).astype(np.int64)


def _nanoseconds(texts: list[msgspec.Raw]) -> Column:
    """Microseconds as JSON text to exact nanoseconds, or to a negative number where there is no time."""
    joined = b",".join(texts)
    try:
        times = _packed("d", _decode_floats(b"[" + joined + b"]"))
    except DECODE_ERRORS:
        times = np.array([np.nan])
    if (np.abs(times) < (_FLOAT_HOLDS_NS if b"." in joined else _MAX_US)).all():
        whole = np.floor(times)
        result: Column = whole.astype(np.int64) * 1000 + np.rint((times - whole) * 1000).astype(np.int64)
        return result
    return np.array([_exact_nanoseconds(bytes(text)) for text in texts], np.int64)


def _exact_nanoseconds(text: bytes) -> int:
    try:
        time = Decimal(text.strip(b'"').decode("latin-1"))
        return round(time * 1000) if 0 <= time < int(_MAX_US) else -1
    except DecimalException:
        return -1
