"""Events as numpy columns, one row each. Times are integer nanoseconds and -1 stands for none."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from torchtidy.trace.records import decode_arguments

Column = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]

HostKind = Literal["op", "annotation", "runtime"]
DeviceKind = Literal["kernel", "memcpy", "memset"]
HOST_KINDS: tuple[HostKind, ...] = ("op", "annotation", "runtime")
DEVICE_KINDS: tuple[DeviceKind, ...] = ("kernel", "memcpy", "memset")
OP, ANNOTATION, RUNTIME = range(3)
KERNEL, MEMCPY, MEMSET = range(3)


class ArgumentTable:
    """Each distinct set of arguments, decoded on first use."""

    def __init__(self, encoded: Sequence[bytes], keys: dict[str, str]) -> None:
        self._encoded = encoded
        self._keys = keys
        self._decoded: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return len(self._encoded)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index not in self._decoded:
            self._decoded[index] = decode_arguments(self._encoded[index], self._keys)
        return self._decoded[index]

    def any_has(self, key: str) -> bool:
        return any(decode_arguments(values, self._keys).get(key) for values in self._encoded)


@dataclass(eq=False, repr=False)
class Spans:
    names: list[str]  # each distinct name once
    name: Column  # index into `names`
    start: Column
    end: Column

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def duration(self) -> Column:
        return self.end - self.start

    def where(self, test: Callable[[str], object]) -> Mask:
        """Which rows have a name that passes the test, which runs once per distinct name."""
        passes = np.fromiter(map(bool, map(test, self.names)), np.bool_, len(self.names))
        return passes.take(self.name) if passes.any() else np.zeros(len(self), np.bool_)

    def named(self, *names: str) -> Mask:
        return self.where(frozenset(names).__contains__)

    def matching(self, regex: str | re.Pattern[str]) -> Mask:
        return self.where(re.compile(regex).search)


@dataclass(eq=False, repr=False)
class HostColumns(Spans):
    """Ops, annotations and runtime calls, thread by thread, with each event before those beneath it."""

    kind: Column  # OP, ANNOTATION or RUNTIME
    thread: Column  # index into `Trace.threads`
    parent: Column
    stop: Column  # the rows beneath row i are i + 1 to stop[i] - 1
    step: Column  # index into `Trace.steps`
    sequence: Column  # autograd's sequence number
    forward: Column  # on a backward node, the row of the op that made it
    is_backward_node: Mask
    record_id: Column  # "Record function id", which an execution trace has too
    arguments: Column  # index into `argument_table`
    argument_table: ArgumentTable

    def within(self, chosen: Mask) -> Mask:
        """Which rows are chosen or lie beneath one that is."""
        rows = np.flatnonzero(self.outermost(chosen))
        edges = np.zeros(len(self) + 1, np.int8)
        edges[rows] = 1
        edges[self.stop[rows]] -= 1
        return np.cumsum(edges[:-1], dtype=np.int8) > 0

    def outermost(self, chosen: Mask) -> Mask:
        """Which chosen rows lie beneath no other chosen row."""
        rows = np.flatnonzero(chosen)
        covered_until = np.maximum.accumulate(self.stop[rows])
        result = chosen.copy()
        result[rows[1:]] = rows[1:] >= covered_until[:-1]
        return result

    def containing(self, chosen: Mask) -> Mask:
        """Which rows are chosen or have a chosen row beneath them."""
        before = np.concatenate(([0], np.cumsum(chosen)))
        result: Mask = before[self.stop] > before[:-1]
        return result


@dataclass(eq=False, repr=False)
class DeviceColumns(Spans):
    """Kernels, copies and fills, in order of their start."""

    kind: Column  # KERNEL, MEMCPY or MEMSET
    device: Column
    stream: Column
    bytes: Column  # 0 where the trace does not say
    launch: Column  # the host row of the runtime call
    step: Column  # the step that launched it or, without a launch, in which it started
    arguments: Column
    argument_table: ArgumentTable


class Links:
    """Rows of one table, looked up by the range of host rows that they point at."""

    def __init__(self, targets: Column) -> None:
        linked = np.flatnonzero(targets >= 0)
        self._rows = linked[np.argsort(targets[linked], kind="stable")]
        self._targets = targets[self._rows].astype(np.int64)

    def into(self, first: int, stop: int) -> list[int]:
        rows: list[int] = self._rows[
            self._targets.searchsorted(first) : self._targets.searchsorted(stop)
        ].tolist()
        return rows
