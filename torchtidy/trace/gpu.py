"""What the GPU of a trace can do."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torchtidy.trace.header import Device
from torchtidy.trace.trace import Trace

_LIBRARY_KERNEL = re.compile(r"(volta|turing|ampere|sm70|sm75|sm8\d|sm9\d|sm1\d\d)_|cutlass_(80)_")
# Kernels built for 8.0 also run on the smaller Ampere and Ada cards, so they prove no more than 8.6.
_GENERATIONS = {"volta": (7, 0), "sm70": (7, 0), "turing": (7, 5), "sm75": (7, 5), "sm90": (9, 0)}
_FLAGSHIPS = {(7, 0), (8, 0), (9, 0), (10, 0), (10, 3)}


@dataclass(frozen=True)
class Gpu:
    name: str
    is_amd: bool
    compute: tuple[int, int]  # (0, 0) where unknown

    @classmethod
    def of(cls, trace: Trace) -> Gpu:
        """The one that ran the first kernel. Without a header, library kernels give its generation away."""
        used = trace.device.device[:1].tolist()
        device = next((device for device in trace.header.devices if device.id in used), Device(0))
        is_amd = (
            device.warp_size == 64
            or "AMD" in device.name
            or any(re.match("hip[A-Z]", name) for name in trace.host.names)
        )
        return cls(device.name, is_amd, device.compute or _generation_of(trace.device.names))

    @property
    def has_tf32(self) -> bool:
        return not self.is_amd and self.compute >= (8, 0)

    @property
    def has_tensor_cores(self) -> bool:
        if self.is_amd:
            return (9, 4) <= self.compute < (10, 0) or bool(re.search(r"MI\d{3}", self.name))
        return self.compute >= (7, 0) and "GTX" not in self.name

    @property
    def has_bfloat16(self) -> bool:
        return self.has_tensor_cores and self.compute >= (8, 0)

    # The speedups of a large matmul over plain float32 are assumptions, set below the ratios of peak rates.

    @property
    def tf32_speedup(self) -> float:
        return 4.0 if self.compute in _FLAGSHIPS else 1.4

    @property
    def half_speedup(self) -> float:
        if self.is_amd or self.compute == (7, 0):
            return 4.0
        return 8.0 if self.compute in _FLAGSHIPS else 2.5

    @property
    def pinned_bytes_per_ns(self) -> float:
        """What PCIe 4 or 3 carries from pinned memory."""
        return 24.0 if self.compute >= (8, 0) else 12.0


def _generation_of(kernel_names: list[str]) -> tuple[int, int]:
    found = {match[1] or match[2] for name in kernel_names if (match := _LIBRARY_KERNEL.search(name[:80]))}
    return max((_GENERATIONS.get(prefix, (8, 6)) for prefix in found), default=(0, 0))
