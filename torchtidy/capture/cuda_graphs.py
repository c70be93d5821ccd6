"""Hears of CUDA graphs, whose replays run a whole step with no Python in it."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchtidy.capture.patches import wrapped
from torchtidy.source.places import is_framework


class GraphWatch:
    def __init__(self, on_replay: Callable[[object], None]) -> None:
        """`on_replay` hears of the program's own replays, and not of those by `torch.compile`."""
        self.has_captured_optimizer = False  # in the capture that is under way
        self.with_optimizer: weakref.WeakSet[Any] = weakref.WeakSet()
        self._on_replay = on_replay

    @contextmanager
    def attached(self) -> Iterator[None]:
        graph = torch.cuda.CUDAGraph
        with wrapped(graph, "capture_end", self._end_capture), wrapped(graph, "replay", self._replay):
            yield

    def _end_capture(self, end: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
        if self.has_captured_optimizer:
            self.with_optimizer.add(graph)
        self.has_captured_optimizer = False
        return end(graph, *args, **kwargs)

    def _replay(self, replay: Callable[..., Any], graph: object, *args: Any, **kwargs: Any) -> Any:
        result = replay(graph, *args, **kwargs)
        if not is_framework(sys._getframe(2).f_code.co_filename):
            self._on_replay(graph)
        return result
