"""Times steps without making the host wait for the device."""

from time import perf_counter
from typing import Any

import torch


def active_accelerator() -> str | None:
    """The kind of accelerator that the program has begun to use. Asking never initialises one."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    module = torch.get_device_module(accelerator)
    in_use = module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()
    return accelerator.type if in_use else None


class Moment:
    """Now, on the host and in the device's queue."""

    def __init__(self) -> None:
        self._event: Any = None
        if accelerator := active_accelerator():
            self._event = torch.get_device_module(accelerator).Event(enable_timing=True)
            self._event.record()
        self._host_s = perf_counter()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits for the device to get here, so ask only once the steps are over."""
        if self._event is None or earlier._event is None:
            return self._host_s - earlier._host_s
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1e3
