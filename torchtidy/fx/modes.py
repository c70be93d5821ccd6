"""The grad, inference and autocast state under which an op runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from torchtidy.graph.ops import Op

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


class Mode(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # by device type, where it is on
    region: int = 0  # counts the switches that we cannot follow, such as a choice of attention kernel

    @classmethod
    def current(cls) -> Mode:
        enabled = [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in sorted(enabled))
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @classmethod
    def of(cls, op: Op) -> Mode:
        """The mode that a recorded op ran under."""
        if op.autocast is None:
            return cls(op.grad_enabled, op.inference_mode, ())
        device = (op.inputs or op.outputs)[0].device.partition(":")[0]
        return cls(op.grad_enabled, op.inference_mode, ((device, getattr(torch, op.autocast)),))

    def with_autocast(
        self, device_type: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: Any, **__: Any
    ) -> Mode:
        by_device = dict(self.autocast)
        previous = by_device.pop(device_type, None)
        if enabled:
            by_device[device_type] = dtype or previous or torch.get_autocast_dtype(device_type)
        return self._replace(autocast=tuple(sorted(by_device.items())))

    def autocast_on(self, device: str) -> str | None:
        dtype = dict(self.autocast).get(device.partition(":")[0])
        return None if dtype is None else str(dtype).removeprefix("torch.")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Run ops as this mode would. Inference mode stands in as no_grad, so its tensors stay ordinary."""
        wanted = dict(self.autocast)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device in {*wanted, *dict(Mode.current().autocast)}:
                dtype = wanted.get(device)
                stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
            yield
