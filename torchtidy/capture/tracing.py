"""A trace function that shares `sys.settrace` with a debugger or a coverage tool."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchtidy import compat

Tracer = Callable[[FrameType, str, Any], Any]


class TraceHook:
    """`on_call` hears of each new frame of this thread, and may return a tracer for that frame's events."""

    def __init__(self, on_call: Tracer) -> None:
        self._on_call = on_call
        self._other: Tracer | None = None
        self._installed: Tracer | None = None

    def install(self) -> None:
        self._other = sys.gettrace()
        self._installed = self._on_call if self._other is None else self._on_shared_call
        sys.settrace(self._installed)

    def remove(self) -> bool:
        """False where someone has put their own trace function in our place, which is then left there."""
        installed, self._installed = self._installed, None
        in_place = installed is not None and sys.gettrace() == installed
        if in_place:
            sys.settrace(self._other)
        return in_place

    def trace_running(self, frame: FrameType, tracer: Tracer) -> None:
        frame.f_trace = tracer if frame.f_trace is None else _Both(self, tracer, frame.f_trace)

    def call_other(self, other: Tracer, frame: FrameType, event: str, arg: Any) -> Any:
        result = other(frame, event, arg)
        # When it is called from Python, coverage's C tracer installs itself again.
        if self._installed is not None and sys.gettrace() is self._other:
            sys.settrace(self._installed)
        return result

    @compat.hide_from_dynamo
    def _on_shared_call(self, frame: FrameType, event: str, arg: Any) -> Tracer | None:
        assert self._other is not None
        theirs: Tracer | None = self.call_other(self._other, frame, event, arg)
        ours: Tracer | None = self._on_call(frame, event, arg)
        return _Both(self, ours, theirs) if ours and theirs else ours or theirs


class _Both:
    def __init__(self, hook: TraceHook, ours: Tracer, theirs: Tracer) -> None:
        self.hook, self.ours, self.theirs = hook, ours, theirs

    @compat.hide_from_dynamo
    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        self.theirs = self.hook.call_other(self.theirs, frame, event, arg) or self.theirs
        self.ours(frame, event, arg)


def release_running(innermost: FrameType, is_ours: Callable[[object], bool]) -> None:
    """Take our tracers off the frames that are still running, and give them back to whoever shared them."""
    for frame in frames_from(innermost):
        if isinstance(frame.f_trace, _Both):
            frame.f_trace = frame.f_trace.theirs
        elif is_ours(frame.f_trace):
            frame.f_trace = None


def frames_from(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back
