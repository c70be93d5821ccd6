"""Finds the device that a program uses, and times steps without making the host wait for it."""

import ctypes
import sys
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any

import torch


def active_device() -> torch.device | None:
    """The accelerator that holds the program's tensors. Asking never initialises one."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    module = torch.get_device_module(accelerator)
    if accelerator.type == "mps":
        return accelerator if module.is_available() and module.current_allocated_memory() else None
    if not module.is_initialized():
        return None
    # After `model.to("cuda:1")` the current device is still the first, where an event would cost a context.
    indices = (module.current_device(), *range(module.device_count()))
    try:
        used = next((index for index in indices if module.memory_reserved(index)), None)
    except RuntimeError:  # a pluggable allocator keeps no statistics
        used = indices[0]
    return None if used is None else torch.device(accelerator.type, used)


def would_start_driver() -> bool:
    """Whether a profiler, even of the CPU alone, would start a driver that the program has not started."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "mps":
        return False
    if torch.version.cuda:
        try:
            ctypes.CDLL(
                "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
            )  # which does not start it
        except OSError:
            return False
    return not torch.get_device_module(accelerator).is_initialized()


def is_capturing_graph() -> bool:
    """Waiting for the device would then invalidate the program's CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def made_current(device: torch.device | None) -> AbstractContextManager[Any]:
    if device is None or device.index is None:
        return nullcontext()
    context: AbstractContextManager[Any] = torch.get_device_module(device).device(device.index)
    return context


class Moment:
    """Now, on the host and in the device's queue."""

    def __init__(self) -> None:
        self._device = active_device()
        self._event: Any = None
        if self._device is not None and self._device.type == "mps":
            torch.mps.synchronize()  # its events cannot be timed across an empty queue
        elif self._device is not None and not is_capturing_graph():
            module = torch.get_device_module(self._device)
            self._event = module.Event(enable_timing=True)
            self._event.record(module.current_stream(self._device))
        self.host_s = perf_counter()

    @property
    def is_queued(self) -> bool:
        """Whether the host may be running ahead of it."""
        return self._event is not None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits for the device to get here, so ask only once the steps are over."""
        if self._event is None or earlier._event is None or self._device != earlier._device:
            return self.host_s - earlier.host_s
        earlier.wait()
        self.wait()
        return float(earlier._event.elapsed_time(self._event)) / 1e3
