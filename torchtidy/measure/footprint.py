"""The ops that a call runs, the bytes it copies and its peak memory, counted alike on every device."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchtidy import compat

_COPIES = frozenset(
    {"_to_copy", "cat", "clone", "copy_", "gather", "index", "index_select", "repeat", "stack"}
    | {"select_backward", "slice_backward"}
)


@dataclass
class Footprint:
    ops: int = 0
    copied_bytes: int = 0
    peak_bytes: int = 0  # of the tensors that ops return, so not a kernel's own scratch space


def footprint(function: Callable[[], object]) -> Footprint:
    meter = _Meter()
    with meter:
        function()
    return meter.total


class _Meter(compat.dispatch_mode_base()):  # type: ignore[misc]
    """Follows storages itself, since resetting an allocator's peak would spoil the user's own statistics."""

    def __init__(self) -> None:
        super().__init__()
        self.total = Footprint()
        self._live: dict[int, weakref.ref[Any]] = {}
        self._live_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.total.ops += 1
        if op.overloadpacket.__name__ in _COPIES:
            self.total.copied_bytes += sum(tensor.nbytes for tensor in tensors_in(result))
        if not op.is_view:
            given = [tensor.untyped_storage() for tensor in tensors_in(args)]
            for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
                if id(storage) not in self._live and all(storage is not other for other in given):
                    self._follow(storage)
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            self._live_bytes -= size
            del self._live[key]

        self._live[key] = weakref.ref(storage, release)
        self._live_bytes += size
        self.total.peak_bytes = max(self.total.peak_bytes, self._live_bytes)


def tensors_in(held: Any) -> Iterator[torch.Tensor]:
    if isinstance(held, torch.Tensor):
        if held.layout == torch.strided:
            yield held
    elif isinstance(held, (list, tuple)):
        for item in held:
            yield from tensors_in(item)
