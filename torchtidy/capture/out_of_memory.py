"""What held the memory when an allocation failed. The error's traceback still keeps it all alive."""

import re
import traceback
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from torchtidy import compat
from torchtidy.capture.census import KINDS_ON_HEAP, Census
from torchtidy.capture.heap import instances_of
from torchtidy.model.memory import OutOfMemory
from torchtidy.source.places import Frame, Site, is_framework

_OF_HOST = re.compile(r"DefaultCPUAllocator: (?:can't allocate|not enough) memory.*?\d+ bytes")
_OF_DEVICE = re.compile(r"\w+(?: backend| error:)? out of memory(?:\. Tried to allocate [\d.]+ \w+)?")
_DEEPEST, _MOST_ITEMS = 2, 100_000


def out_of_memory(error: BaseException | None) -> OutOfMemory | None:
    """None for any other error. A library may have raised its own in the place of torch's."""
    for _ in range(8):
        if error is None:
            break
        text = str(error) if isinstance(error, RuntimeError) else ""
        if on_device := _OF_DEVICE.search(text):
            return _snapshot(error, on_device[0], is_host=False)
        if (on_host := _OF_HOST.search(text)) or isinstance(error, MemoryError):
            return _snapshot(error, on_host[0] if on_host else "MemoryError", is_host=True)
        error = error.__cause__ or error.__context__
    return None


def _snapshot(error: BaseException, message: str, *, is_host: bool) -> OutOfMemory:
    census = Census(instances_of(*KINDS_ON_HEAP))
    frames = list(traceback.walk_tb(error.__traceback__))
    with compat.without_torch_function():
        for frame in (frame for frame, _ in frames if not is_framework(frame.f_code.co_filename)):
            for name, value in list(frame.f_locals.items()):
                for path, tensor in _tensors_in(name, value, _DEEPEST):
                    if (held := census.entry_of(tensor)) and held.kind in ("activations", "other"):
                        held.variable = held.variable or path
    totals: Counter[str] = Counter()
    for held in census.held:
        totals[held.device] += held.size * ((held.device == "cpu") == is_host)
    device = "cpu" if is_host else max(+totals, key=totals.__getitem__, default="cuda")
    allocated = 0
    if device.startswith("cuda"):
        with suppress(RuntimeError):  # a pluggable allocator keeps no statistics
            allocated = torch.cuda.memory_allocated(device)
    places = (Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in reversed(frames))
    return OutOfMemory(
        message=message,
        site=Site(tuple(places)),
        device=device,
        held=[held for held in census.held if held.device == device],
        allocated=allocated,
    )


def _tensors_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    kind = type(value)  # `isinstance` would run code on lazy modules and proxies
    if issubclass(kind, torch.Tensor):
        yield name, value
    elif depth and kind in (list, tuple, deque, dict):
        for item in islice(value.values() if kind is dict else value, _MOST_ITEMS):
            yield from _tensors_in(name, item, depth - 1)
    elif depth == _DEEPEST and name == "self":
        for attribute, item in getattr(value, "__dict__", {}).items():
            yield from _tensors_in(f"self.{attribute}", item, depth - 1)
