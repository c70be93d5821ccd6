"""Where the time of a trace goes: what the device did, and what the host was doing when it did nothing."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchtidy.trace import vocabulary
from torchtidy.trace.columns import RUNTIME, Column, Mask
from torchtidy.trace.gpu import Gpu
from torchtidy.trace.intervals import Intervals, share_out
from torchtidy.trace.kernels import Kernels, mask_of
from torchtidy.trace.startup import Period
from torchtidy.trace.trace import Trace

# Work that starts within this time of its launch was not queued behind anything.
_LAUNCH_LATENCY_NS = 10_000
# A call that outlasts this while the device is busy was waiting for it.
_BLOCKED_NS = 30_000
# A launch blocks once the queue is full, which takes hundreds of entries.
_DEEP_QUEUE = 256
# Up to this length, a gap is the host getting from one launch to the next.
_DISPATCH_GAP_NS = 1_000_000


@dataclass(frozen=True)
class Waits:
    """The runtime calls that hold the host until the device gets somewhere, in order of `end`."""

    rows: Column
    start: Column
    end: Column  # when the device let the host go: `start` if it was idle already
    is_sync: Mask  # false for a free, and for a call that found the launch queue full


@dataclass(frozen=True)
class Shadows:
    """Spans whose idle time is the doing of a sync."""

    rows: Column
    start: Column
    end: Column


class Timeline:
    """Worked out on first use. With several devices, the device is busy while any of them is."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.has_device = len(trace.device) > 0
        self.kernels = Kernels(trace)
        self.busy = Intervals.union(trace.device.start, trace.device.end)
        self.period = Period.of(trace, self.busy)

    @cached_property
    def gpu(self) -> Gpu:
        return Gpu.of(self.trace)

    @cached_property
    def window(self) -> Intervals:
        """The typical steps."""
        return self.period.bounds.time

    @cached_property
    def steady(self) -> Intervals:
        return self.window - self.period.startup

    @cached_property
    def steady_host(self) -> Mask:
        """Which host events belong to the steady state."""
        host = self.trace.host
        return self._in_typical_step(host.step) & ~self.period.startup.holds((host.start + host.end) // 2)

    @cached_property
    def steady_device(self) -> Mask:
        device = self.trace.device
        early = self.period.leftovers | self.period.startup.holds(device.start)
        return self._in_typical_step(device.step) & ~early

    def share(self, time: Intervals) -> float:
        """Of the steady state."""
        return (time & self.steady).total / max(self.steady.total, 1)

    @cached_property
    def parts(self) -> dict[str, Intervals]:
        """The window, in disjoint parts. Copies and communication count only where no compute hides them."""
        if not self.has_device:
            return self.host_phases
        device = self.trace.device
        claims = {
            "compute": Intervals.of(device, self.kernels.compute),
            "copies": Intervals.of(device, ~self.kernels.kernels),
            "communication": Intervals.of(device, self.kernels.collectives),
        }
        return share_out(self.window, claims, rest="idle")

    @cached_property
    def host_phases(self) -> dict[str, Intervals]:
        host = self.trace.host
        claims = {
            "data": self._host_time(host.matching(vocabulary.LOADER)),
            "communication": self.host_communication,
            "optimizer": self._optimizer_time(),
            "backward": self._host_time(host.is_backward_node),
            "forward": self._in_ops,
        }
        phases = share_out(self.window, claims, rest="python")
        order = ("forward", "backward", "optimizer", "data", "communication", "python")
        return {name: phases[name] for name in order}

    @cached_property
    def host_communication(self) -> Intervals:
        """When a collective runs on the host, as gloo's do, and no op runs beside it."""
        host = self.trace.host
        running = host.matching(vocabulary.HOST_COLLECTIVE)
        if not running.any():
            return Intervals.union()
        calls = host.matching(vocabulary.COLLECTIVE_CALL)
        computing = self._host_time(vocabulary.real_ops(host) & ~host.within(running | calls))
        return (self._host_time(running) - computing) | self._host_time(calls)

    @cached_property
    def idle_causes(self) -> dict[str, Intervals]:
        """The device's idle time, in disjoint parts. A cause comes before its symptoms."""
        host, device, starved = self.trace.host, self.trace.device, self.starved & self.window
        short = starved.lengths <= _DISPATCH_GAP_NS
        queued = self.parts["idle"] - starved
        upload_ops, read_ops = self.transfer_ops
        allocating = host.matching(vocabulary.MALLOC) | host.matching(vocabulary.FREE)
        feeds_upload = Intervals.of(device, self.kernels.uploads).holds(starved.end)
        claims = {
            "start-up": self.period.startup - self.period.unseen,
            # With work queued for this long, the device was running something that the trace lacks.
            "unrecorded work": queued.pick(queued.lengths > _DISPATCH_GAP_NS) | self.period.unseen,
            "between queued kernels": queued,
            "data loading": self._host_time(host.matching(vocabulary.LOADER)),
            "compilation": self._host_time(host.matching(vocabulary.COMPILATION)),
            "allocation": self._host_time(allocating),
            "communication": self.host_communication,
            "copying input": self._host_time(upload_ops),
            "syncs": Intervals.union(self.sync_shadows.start, self.sync_shadows.end)
            | self._host_time(read_ops),
            "preparing input": starved.pick(~short & feeds_upload),
            "optimizer": self._optimizer_time(),
            "launching kernels": starved.pick(short),
            "host ops": self._in_ops,
        }
        return share_out(self.parts["idle"], claims, rest="Python")

    @cached_property
    def ready(self) -> Column:
        """For each device event, from when it could have run had the device been free."""
        device = self.trace.device
        launched = np.append(self.trace.host.end, 0)[device.launch] + _LAUNCH_LATENCY_NS
        # With no launch on record, an event either follows another at once or was launched just then.
        follows = self.busy.between(device.start - _LAUNCH_LATENCY_NS, device.start) > 0
        unlinked = np.where(follows, self.trace.start, device.start)
        ready: Column = np.minimum(np.where(device.launch >= 0, launched, unlinked), device.start)
        return ready

    @cached_property
    def starved(self) -> Intervals:
        """When the device had nothing queued."""
        return Intervals.union([self.trace.start], [self.trace.end]) - Intervals.union(
            self.ready, self.trace.device.end
        )

    @cached_property
    def waits(self) -> Waits:
        host, device = self.trace.host, self.trace.device
        # A thread that only prefetches or logs can wait without holding up the launches.
        launches = self.kernels.calls_of(self.kernels.kernels)
        threads = np.unique(host.thread[launches if launches.any() else device.launch[device.launch >= 0]])
        # An asynchronous copy blocks all the same where the host's memory is pageable.
        copies = self.kernels.calls_of(self.kernels.pageable | self.kernels.blocking_copies)
        syncs = host.matching(vocabulary.SYNC_CALL) | copies
        long = (host.kind == RUNTIME) & (host.duration > _BLOCKED_NS)
        rows = np.flatnonzero((syncs | long) & np.isin(host.thread, threads))
        start, end = host.start[rows], host.end[rows]
        queued = np.sort(self.ready).searchsorted(start) - device.start.searchsorted(start)
        may_block = (syncs | host.matching(vocabulary.FREE))[rows] | (queued >= _DEEP_QUEUE)
        held = may_block & (self.busy.between(start, end) > _BLOCKED_NS)
        # A sync that returns at once while the device is busy was on another stream, and holds nobody back.
        kept = np.flatnonzero(held | (syncs[rows] & ~self.busy.holds(end)))
        if len(self.busy):
            end = np.maximum(self.busy.time_of(self.busy.before(end)), start)
        kept = kept[np.argsort(end[kept], kind="stable")]
        return Waits(rows[kept], start[kept], end[kept], syncs[rows[kept]])

    @cached_property
    def sync_shadows(self) -> Shadows:
        """The rest of each sync's call, and as much idle time after it as the host lost by waiting."""
        waits, starved = self.waits, self.starved & self.window
        syncs = waits.is_sync & (waits.start < self.period.on_host.end[-1])
        rows, start, lost = waits.rows[syncs], waits.end[syncs], (waits.end - waits.start)[syncs]
        returned = self.trace.host.end[rows]
        if not len(starved) or not len(rows):
            return Shadows(rows, start, returned)
        reach = starved.before(returned) + lost
        # A blocking copy is two waits in a row, so a shadow stops only at the next wait that took time.
        stops = np.append(start[lost > _BLOCKED_NS], np.iinfo(np.int64).max)
        stop = stops[stops.searchsorted(start, "right")]
        # Steps repeat, so what is left of the last shadow falls on the first step.
        left = np.where(stop == stops[-1], reach - starved.total, 0)
        if self.period.steps and left.max() > 0:
            opening = self.window.start[0]
            rows, reach = np.append(rows, rows[left.argmax()]), np.append(reach, left.max())
            start, returned = np.append(start, opening), np.append(returned, opening)
            stop = np.append(stop, stops[stops.searchsorted(opening)])
        return Shadows(rows, start, np.minimum(np.maximum(starved.time_of(reach), returned), stop))

    @cached_property
    def transfer_ops(self) -> tuple[Mask, Mask]:
        """The ops that do nothing but copy to the device, and those that only read from it and wait."""
        host = self.trace.host
        ops = host.outermost(vocabulary.aten_ops(host)) & host.matching(vocabulary.TRANSFER)
        uploads = ops & host.containing(self.kernels.calls_of(self.kernels.uploads))
        return uploads, ops & ~uploads & host.containing(mask_of(host, self.waits.rows[self.waits.is_sync]))

    @property
    def _in_ops(self) -> Intervals:
        host = self.trace.host
        compiled = host.matching(vocabulary.COMPILED)
        return self._host_time(host.outermost(vocabulary.real_ops(host) | compiled))

    def _optimizer_time(self) -> Intervals:
        rows, starts = vocabulary.optimizer_spans(self.trace.host)
        return Intervals.union(starts, self.trace.host.end[rows])

    def _host_time(self, rows: Mask | Column) -> Intervals:
        return Intervals.of(self.trace.host, rows)

    def _in_typical_step(self, step: Column) -> Mask:
        steps = self.period.steps
        return (step >= steps[0]) & (step <= steps[-1]) if steps else np.ones(len(step), np.bool_)
