"""Timing the user's own calls, together with the backward that follows them."""

import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

import torch

from torchtidy import compat

_MOST_CALLS = 10_000  # a hook that is never removed keeps a turn from ending
_DEEPEST_RESULT, _MOST_MEMBERS = 4, 1000


class Turn:
    """Calls in a row that all run one version of a function.

    It lasts until their backward is done. That way the backward's time is one version's alone, and a
    checkpoint recomputes with the version that saved its tensors.
    """

    def __init__(self, *, is_original: bool) -> None:
        self.is_original = is_original
        self.is_running = False
        self.is_fair = True  # whether its time is that of ordinary calls
        self.seconds = 0.0
        self.sizes: list[int] = []  # of each call's inputs
        self._devices = _devices_in_use()
        self._started: float | None = None
        self._awaited: Callable[[], object] = lambda: None  # alive while a backward may still come
        self._saving: list[Callable[[], object]] = []  # the caller's hooks, alive while they hold tensors

    @property
    def is_over(self) -> bool:
        while self._saving and self._saving[-1]() is None:
            self._saving.pop()
        return not (self.is_running or self._saving or self._awaited())

    def run(self, function: Callable[..., Any], size: int, args: Any, kwargs: Any) -> Any:
        pack = compat.saved_tensor_hook()
        if pack is not None and not (self._saving and self._saving[-1]() is pack):
            self._saving.append(_reference(pack))
        self.is_fair = self.is_fair and len(self.sizes) < _MOST_CALLS and not is_observed()
        if self.is_fair:
            self.sizes.append(size)
        self.is_running = True
        self._start()
        try:
            return function(*args, **kwargs)
        except BaseException:
            self.is_fair = False
            raise
        finally:
            self.is_running = False
            self._stop()

    def await_backward(self, inputs: Any, result: Any) -> None:
        """Also time backward, from where it reaches the result until it leaves through the first inputs."""

        def enter(_: Any) -> None:
            if self._started is None:
                self._start()
                compat.after_backward(finish)

        def finish() -> None:
            self._stop()
            self._awaited = lambda: None

        if not self.is_fair or not (nodes := set(_autograd_nodes(result))):
            return
        for node in nodes:
            node.register_prehook(enter)
        if len(self.sizes) == 1:
            self._awaited = weakref.ref(enter)
            for node in set(_autograd_nodes(inputs)) - nodes:
                node.register_prehook(lambda _: self._stop())

    def _start(self) -> None:
        self._started = self._now()

    def _stop(self) -> None:
        started, self._started = self._started, None
        if started is not None:
            self.seconds += self._now() - started

    def _now(self) -> float:
        for wait in self._devices if self.is_fair else ():
            wait()
        return time.perf_counter()


def is_observed() -> bool:
    """Whether a profiler, a mode or a CUDA graph's capture is on, so that times mean nothing."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or compat.is_profiler_enabled() or compat.has_dispatch_modes()


def _devices_in_use() -> list[Callable[[], None]]:
    """A way to wait for each. No device is started for it."""
    waits: list[Callable[[], None]] = [torch.mps.synchronize] if torch.backends.mps.is_available() else []
    backend: Any
    for backend in (torch.cuda, torch.xpu):
        for index in range(backend.device_count() if backend.is_initialized() else 0):
            if backend.memory_reserved(index):
                waits.append(partial(backend.synchronize, index))
    return waits


def _reference(hook: Any) -> Callable[[], object]:
    """Weak for a plain function, which a checkpoint makes anew for each region."""
    return weakref.ref(hook) if type(hook) is FunctionType else lambda: hook


def _autograd_nodes(held: Any, depth: int = _DEEPEST_RESULT) -> Iterator[Any]:
    """Those of the tensors in a tuple, a dict, a dataclass or the like."""
    kind = type(held)
    if issubclass(kind, torch.Tensor):
        with compat.without_torch_function():
            node = held.grad_fn
        if node is not None:
            yield node
    elif depth and not callable(held):
        if issubclass(kind, dict):
            members = dict.values(held)
        else:
            members = held if issubclass(kind, (list, tuple)) else getattr(held, "__dict__", {}).values()
        for member in islice(members, _MOST_MEMBERS):
            yield from _autograd_nodes(member, depth - 1)
