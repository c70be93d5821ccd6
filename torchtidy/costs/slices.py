"""Cuts the host's time into slices, each of which has one op, one line and one kind of work."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchtidy.costs import stacks
from torchtidy.graph.recording.file import MARK
from torchtidy.graph.recording.notes import BACKWARD_RANGE
from torchtidy.model.run import Run
from torchtidy.model.samples import Samples
from torchtidy.source.places import Site
from torchtidy.trace import vocabulary
from torchtidy.trace.collect import Interner
from torchtidy.trace.columns import ANNOTATION, OP, RUNTIME, Column, Mask
from torchtidy.trace.frames import site_of_call_stack
from torchtidy.trace.intervals import Intervals

FORWARD, BACKWARD, PYTHON = range(3)
NOWHERE = 0  # the number of the empty site

# Up to this length, the time before an op is Python on its way to that op, and needs no sample.
_APPROACH_NS = 30_000
_BOOKKEEPING = rf"^(?:ProfilerStep#|unfinished|{MARK}|{BACKWARD_RANGE})"


def pick(values: NDArray[Any], positions: Column, missing: int) -> NDArray[Any]:
    """With `missing` at position -1 and past the end. The dtype is kept, since a large trace has millions."""
    picked: NDArray[Any] = np.append(values, values.dtype.type(missing))[positions]
    return picked


class Succession:
    """Host events in order of time. Where threads overlap, the event that began first keeps the time."""

    def __init__(self, run: Run, chosen: Mask) -> None:
        host = run.trace.host
        rows = np.flatnonzero(host.outermost(chosen)).astype(np.int32)
        self.rows = rows[np.argsort(host.start[rows], kind="stable")]
        self.end = np.maximum.accumulate(host.end[self.rows])
        self.start = np.maximum(host.start[self.rows], np.append(0, self.end)[:-1])

    def at(self, times: Column) -> Column:
        """The position of the event that runs at each time, or -1."""
        following = self.end.searchsorted(times, "right").astype(np.int32)
        return np.where(self.start.searchsorted(times, "right") > following, following, -1)

    def time(self, chosen: Mask) -> Intervals:
        return Intervals.union(self.start[chosen], self.end[chosen])


class Slices:
    """Columns with a row for each slice. Get them with `run.shared(Slices)`.

    A call is an outermost event: an op, an autograd node, a custom function or a compiled region. The
    recorded step gives its line. What runs between calls, and within those that run Python, only the stack
    can tell.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        host = run.trace.host
        self._numbers = Interner()
        self._numbers[Site()]
        is_op = host.where(_is_operator) & (host.kind != ANNOTATION) & ~host.is_backward_node
        self.calls = calls = Succession(run, (host.kind == OP) | (host.kind == RUNTIME))
        self.ops = ops = Succession(run, is_op | (host.kind == RUNTIME))
        self._is_node = (host.is_backward_node | host.matching("^autograd::engine::"))[calls.rows]
        self._is_compiled = host.containing(host.matching(vocabulary.COMPILED))[calls.rows]
        self._may_run_python = ~(is_op | (host.kind == RUNTIME))[calls.rows] & ~self._is_compiled

        ranges = Succession(run, (host.kind == ANNOTATION) & ~host.matching(_BOOKKEEPING))
        spans = [times for each in (calls, ops, ranges) for times in (each.start, each.end)]
        stack_changes = [times for times, _ in self._stack_sources]
        bounds = run.timeline.period.on_host, run.timeline.period.bounds
        edges = np.concatenate((*spans, *stack_changes, *bounds[0], *bounds[1]))
        edges.sort(kind="stable")
        edges = edges[np.append(True, edges[1:] > edges[:-1])]
        self.start, self.end = edges[:-1], edges[1:]
        self.op = ops.at(self.start)  # a position in `ops`, or -1
        running = calls.at(self.start)
        approached = calls.end.searchsorted(self.start, "right").astype(np.int32)
        is_near = pick(self._approach <= _APPROACH_NS, approached, False)
        # A position in `calls`: of the one that runs or is just about to, or -1.
        self.call = np.where(running >= 0, running, np.where(is_near, approached, -1))
        # For time in no op, the row of the call or else of the annotation around it, or -1.
        around = pick(ranges.rows, ranges.at(self.start), -1)
        self.range = np.where(running >= 0, pick(calls.rows, running, -1), around)

        self.site = pick(self.call_sites, self.call, NOWHERE)
        is_python = self._place_by_stack(running) & (self.op < 0)
        is_backward = pick(self._is_node, self.call, False)
        is_python |= (running < 0) & ~is_backward
        self.kind = np.where(is_python, PYTHON, np.where(is_backward, BACKWARD, FORWARD)).astype(np.int8)
        del self._stack_sources, self._approach  # they are large, and have served
        vars(self).pop("_traced_stacks", None)

    @property
    def sites(self) -> list[Site]:
        return list(self._numbers)

    def at(self, times: Column) -> Column:
        """The slice that holds each time."""
        slices: Column = (self.start.searchsorted(times, "right") - 1).clip(0)
        return slices

    def passing(self, test: Callable[[Site], bool], sites: Column, chosen: Mask) -> Mask:
        """Which of the chosen slices have a site that passes the test."""
        every, passes = self.sites, np.zeros(len(self._numbers), np.bool_)
        for number in np.flatnonzero(np.bincount(sites[chosen])).tolist():
            passes[number] = test(every[number])
        return chosen & passes[sites]

    @cached_property
    def call_sites(self) -> Column:
        """For each call, the number of its site. Backward is at its forward op."""
        run, host, rows = self._run, self._run.trace.host, self.calls.rows
        if run.graph is not None:
            by_row = np.zeros(len(host), np.int32)
            numbers: dict[int, int] = {}  # by id, as hashing a site is slow
            for op in run.graph.ops:
                if id(op.site) not in numbers:
                    numbers[id(op.site)] = self._numbers[op.site]
                by_row[list(op.events)] = numbers[id(op.site)]
            own = by_row[rows]
        else:
            own = self._traced_sites(rows)
        forward = host.forward[rows]
        linked = np.flatnonzero(forward >= 0)
        maker = pick(own, self.calls.at(host.start[forward[linked]]), NOWHERE)
        own[linked] = np.where(maker != NOWHERE, maker, own[linked])
        return own

    @cached_property
    def _approach(self) -> Column:
        """The time between each call and the one before."""
        gaps: Column = self.calls.start - np.append(0, self.calls.end)[:-1]
        return gaps

    def _traced_sites(self, rows: Column) -> Column:
        trace = self._run.trace
        host = trace.host
        if trace.has_call_stacks:
            used, position = np.unique(host.arguments[rows], return_inverse=True)
            texts = (host.argument_table[index].get("Call stack") for index in used.tolist())
            sites = [site_of_call_stack(text) if isinstance(text, str) else Site() for text in texts]
            return self._numbered(sites)[position]
        found = np.full(len(rows), NOWHERE, np.int32)
        for thread, (times, sites_from) in self._traced_stacks.items():
            own = host.thread[rows] == thread
            found[own] = sites_from[times.searchsorted(host.start[rows[own]], "right") - 1]
        return found

    @cached_property
    def _traced_stacks(self) -> dict[int, tuple[Column, Column]]:
        """For each thread of a saved trace, when its stack changes and to which site."""
        frames = self._run.trace.frames.only(stacks.tells_the_place)
        stack, sites = frames.stacks()
        numbers = self._numbered(sites)[stack]
        changes = {thread: frames.changes(thread) for thread in np.unique(frames.thread).tolist()}
        return {thread: (times, pick(numbers, rows, NOWHERE)) for thread, (times, rows) in changes.items()}

    def _numbered(self, sites: list[Site]) -> Column:
        return np.array(
            [self._numbers[site] if site.frames or site.module else NOWHERE for site in sites], np.int32
        )

    @cached_property
    def _stack_sources(self) -> list[tuple[Column, Column]]:
        """When the stack changes, and to which site: between calls, in forward calls and in backward ones."""
        run, calls = self._run, self.calls
        if run.samples is not None:
            return self._sampled_sources(run.samples)
        host, frames = run.trace.host, run.trace.frames
        threads = host.thread[calls.rows]
        marked = host.thread[host.matching("^ProfilerStep#")]
        loop = _commonest(marked, threads[~self._is_node], frames.thread, np.zeros(1, np.int64))
        autograd = _commonest(threads[self._is_node], np.array([loop]))
        unknown = np.zeros(1, np.int64), np.full(1, NOWHERE)
        return [self._traced_stacks.get(thread, unknown) for thread in (loop, loop, autograd)]

    def _sampled_sources(self, samples: Samples) -> list[tuple[Column, Column]]:
        calls, trace = self.calls, self._run.trace
        numbers = np.append(self._numbered([Site(stack) for stack in samples.stacks]), NOWHERE)
        near = self._approach <= _APPROACH_NS
        called = Intervals.union(calls.start - np.where(near, self._approach, 0), calls.end)
        between = self._run.timeline.period.on_host.time & (
            Intervals.union([trace.start], [trace.end]) - called
        )
        unsure = self._may_run_python | (self.call_sites == NOWHERE)
        times = between, calls.time(unsure & ~self._is_node), calls.time(unsure & self._is_node)
        shared_out = (stacks.nearest_samples(samples, time) for time in times)
        return [(begins, numbers[stack]) for begins, stack in shared_out]

    def _place_by_stack(self, running: Column) -> Mask:
        """Moves slices to the line that the stack shows. Returns which of them are within Python code."""
        between, forward, backward = (
            pick(sites.astype(np.int32), times.searchsorted(self.start, "right") - 1, NOWHERE)
            for times, sites in self._stack_sources
        )
        is_node = pick(self._is_node, self.call, False)
        may_run_python = pick(self._may_run_python, running, False)
        is_unplaced = self.site == NOWHERE
        if self._run.samples is None:  # autograd's own thread has no frames outside a hook
            backward = np.where(backward == NOWHERE, forward, backward)
        in_callback = self.passing(stacks.is_called_by_autograd, backward, is_node & may_run_python)
        in_function = ~is_node & may_run_python & (forward != NOWHERE)
        # A saved trace knows the stack at every moment, so no time needs to go with the op that follows.
        is_free = (
            self.call < 0
            if self._run.samples is not None
            else (running < 0) & ~is_node & (between != NOWHERE)
        )
        seen = np.where(is_free, between, np.where(is_node, backward, forward))
        moved = is_free | in_callback | in_function | is_unplaced
        self.site = np.where(moved, self._with_modules(seen, moved), self.site)
        in_python: Mask = in_callback | in_function
        return in_python

    def _with_modules(self, seen: Column, moved: Mask) -> Column:
        """A sample does not say which module runs, so take the one that holds the calls on both sides."""
        if self._run.samples is None or not len(self.calls.rows):
            return seen
        sites, slices = self.sites, np.flatnonzero(moved)
        following = self.calls.end.searchsorted(self.start[slices], "right")
        padded = np.append(self.call_sites, NOWHERE)
        before = np.where(self.call[slices] < 0, padded[following - 1], padded[following])
        triples, position = np.unique(
            np.stack((seen[slices], before, padded[following])), axis=1, return_inverse=True
        )
        joined = [
            _in_common_module(sites[own], sites[left], sites[right])
            for own, left, right in triples.T.tolist()
        ]
        seen[slices] = self._numbered(joined)[position.ravel()]
        return seen


def _is_operator(name: str) -> bool:
    return "::" in name and not name.startswith(("autograd::", "torch::autograd::"))


def _commonest(*choices: Column) -> int:
    """Of the first that is not empty."""
    return int(np.bincount(next(values for values in choices if len(values))).argmax())


def _in_common_module(site: Site, left: Site, right: Site) -> Site:
    if left.model != right.model:
        return site
    pairs = zip(left.module.split("."), right.module.split("."), strict=False)
    shared = ".".join(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return site._replace(module=shared or left.model, model=left.model)
