"""One timer for each kind of device. Everything else about measuring is the same on all of them."""

import platform
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from torchtidy.measure.paired import Timer


class HostTimer:
    def __init__(self) -> None:
        # With one thread, its own clock leaves out the time that other processes took from it.
        precise = sys.platform == "linux" and torch.get_num_threads() == 1
        self._clock = time.thread_time if precise else time.perf_counter

    def __call__(self, function: Callable[[], object], calls: int) -> float:
        start = self._clock()
        for _ in range(calls):
            function()
        return (self._clock() - start) / calls


class EventTimer:
    """Device events around the calls, so launch gaps count and the final wait does not."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backend = torch.get_device_module(device)

    def __call__(self, function: Callable[[], object], calls: int) -> float:
        start, end = self._backend.Event(enable_timing=True), self._backend.Event(enable_timing=True)
        stream = self._backend.current_stream(self._device)
        self._backend.synchronize(self._device)
        start.record(stream)
        for _ in range(calls):
            function()
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls


class ColdCacheTimer:
    """Times one call at a time, each after a write that outruns the device's cache and evicts the inputs."""

    def __init__(self, timer: Timer, device: torch.device, cache_bytes: int) -> None:
        self._timer = timer
        self._filler = torch.empty(2 * cache_bytes, dtype=torch.uint8, device=device)

    def __call__(self, function: Callable[[], object], calls: int) -> float:
        total = 0.0
        for _ in range(calls):
            self._filler.zero_()
            total += self._timer(function, 1)
        return total / calls


class SynchronizingTimer:
    """For an accelerator whose events we do not rely on."""

    def __init__(self, device: torch.device) -> None:
        self._backend = torch.get_device_module(device)

    def __call__(self, function: Callable[[], object], calls: int) -> float:
        self._backend.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        self._backend.synchronize()
        return (time.perf_counter() - start) / calls


def timer_for(device: str | torch.device, *, cold_cache: bool = False) -> Timer:
    where = torch.device(device)
    if where.type == "meta":
        raise ValueError("the meta device runs no kernels, so there is nothing to time")
    if where.type == "cpu":
        return HostTimer()
    if where.type != "cuda":
        return SynchronizingTimer(where)
    if cold_cache:
        return ColdCacheTimer(EventTimer(where), where, torch.cuda.get_device_properties(where).L2_cache_size)
    return EventTimer(where)


def hardware_name(device: str | torch.device) -> str:
    where = torch.device(device)
    if where.type == "cpu":
        threads = torch.get_num_threads()
        return f"{_processor_name()}, {threads} thread{'s' if threads > 1 else ''}"
    name_of = getattr(getattr(torch, where.type, None), "get_device_name", None)
    return str(name_of(where)) if name_of else where.type


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine() or "CPU"
