"""Python frames. They overlap ops without nesting in them, so they are kept apart and looked up by time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from torchtidy.source.places import Frame, Site
from torchtidy.trace.columns import Column, Spans
from torchtidy.trace.tree import nest

_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.*)", re.DOTALL)
_MODULE = "nn.Module: "
# A Windows path that was written unescaped can still be valid JSON: "src\train.py" then holds a tab.
_SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})


@dataclass(eq=False, repr=False)
class Frames(Spans):
    """Calls of Python functions, built-ins and modules, thread by thread, callers first."""

    thread: Column
    _sites: dict[int, Site] = field(default_factory=dict)
    _sites_by_stack: dict[tuple[str, ...], Site] = field(default_factory=dict)

    @cached_property
    def parent(self) -> Column:
        return nest(self.thread, self.start, self.end)[0]

    def site_at(self, thread: int, time: int) -> Site:
        row = self._innermost(thread, time)
        if row not in self._sites:
            stack = tuple(self._names_from(row))
            if stack not in self._sites_by_stack:
                self._sites_by_stack[stack] = _site(stack, exact=False)
            self._sites[row] = self._sites_by_stack[stack]
        return self._sites[row]

    def only(self, is_wanted: Callable[[Frame], bool]) -> Frames:
        """The modules, and the functions that pass the test."""

        def passes(name: str) -> bool:
            frame = parse_frame(name)
            return name.startswith(_MODULE) or (frame is not None and is_wanted(frame))

        rows = self.where(passes) & (self.end > self.start)
        return Frames(self.names, self.name[rows], self.start[rows], self.end[rows], self.thread[rows])

    def stacks(self) -> tuple[Column, list[Site]]:
        """For each row an index into the distinct stacks, and those."""
        numbers: dict[tuple[int, int], int] = {}
        stack = [-1] * (len(self) + 1)
        for row, (parent, name) in enumerate(zip(self.parent.tolist(), self.name.tolist(), strict=True)):
            stack[row] = numbers.setdefault((stack[parent], name), len(numbers))
        sites: list[Site] = []
        for caller, name in numbers:
            frames, module, *_ = sites[caller] if caller >= 0 else Site()
            if self.names[name].startswith(_MODULE):
                module = f"{module}.{self.names[name].removeprefix(_MODULE)}".lstrip(".")
            elif frame := parse_frame(self.names[name]):
                frames = (frame, *frames)
            sites.append(Site(frames, module, False))
        return np.array(stack[:-1], np.int64), sites

    def changes(self, thread: int) -> tuple[Column, Column]:
        """Each time at which a thread's innermost frame changes, and that frame's row from then on, or -1."""
        rows = np.flatnonzero(self.thread == thread)
        times = np.concatenate(([0], self.end[rows[::-1]], self.start[rows]))
        order = np.argsort(times, kind="stable")
        return times[order], np.concatenate(([-1], self.parent[rows[::-1]], rows))[order]

    @cached_property
    def _thread_rows(self) -> dict[int, tuple[int, Column]]:
        threads, firsts = np.unique(self.thread, return_index=True)
        starts = np.split(self.start, firsts[1:])
        return dict(zip(threads.tolist(), zip(firsts.tolist(), starts, strict=False), strict=False))

    def _innermost(self, thread: int, time: int) -> int:
        if thread not in self._thread_rows:
            return -1
        first, starts = self._thread_rows[thread]
        begun = int(starts.searchsorted(time, side="right"))
        row = first + begun - 1 if begun else -1
        while row >= 0 and self.end.item(row) <= time:
            row = self.parent.item(row)
        return row

    def _names_from(self, row: int) -> list[str]:
        names = []
        while row >= 0:
            names.append(self.names[self.name.item(row)])
            row = self.parent.item(row)
        return names


@lru_cache(maxsize=4096)
def site_of_call_stack(stack: str) -> Site:
    """From the "Call stack" argument of early traces, whose lines are those of the statements."""
    return _site(stack.split(";"), exact=True)


def _site(names: Iterable[str], *, exact: bool) -> Site:
    frames = []
    modules = []
    for name in names:
        if name.startswith(_MODULE):
            modules.append(name.removeprefix(_MODULE))
        elif frame := parse_frame(name):
            frames.append(frame)
    return Site(tuple(frames), ".".join(reversed(modules)), exact)


@lru_cache(maxsize=16384)
def parse_frame(name: str) -> Frame | None:
    found = _FRAME.fullmatch(name)
    return Frame(found[1].translate(_SEPARATORS), int(found[2]), found[3]) if found else None
