"""A trace function that shares `sys.settrace` with a debugger or a coverage tool."""

import ctypes
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import methodcaller
from types import FrameType
from typing import Any

from torchtidy import compat

Tracer = Callable[[FrameType, str, Any], Any]
_READS_LOCALS = frozenset({"locals", "vars", "eval", "exec", "f_locals"})


class TraceHook:
    """`on_call` hears of each new frame of this thread, and may return a tracer for that frame's events."""

    def __init__(self, on_call: Tracer) -> None:
        self._on_call = on_call
        self._other: Any = None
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
        ours: Tracer | None = self._on_call(frame, event, arg)
        theirs: Tracer | None = self.call_other(self._other, frame, event, arg)
        return _Both(self, ours, theirs) if ours and theirs else ours or theirs


class _Both:
    def __init__(self, hook: TraceHook, ours: Tracer, theirs: Tracer) -> None:
        self.hook, self.ours, self.theirs = hook, ours, theirs

    @compat.hide_from_dynamo
    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        self.ours(frame, event, arg)  # first, or reading the variables would undo a debugger's edits
        self.theirs = self.hook.call_other(self.theirs, frame, event, arg) or self.theirs


def release_running(innermost: FrameType, is_ours: Callable[[object], bool]) -> None:
    """Take our tracers off the frames that are still running, and give them back to whoever shared them."""
    running = list(frames_from(innermost))
    is_in_tracer = any(frame.f_code.co_name in ("on_event", "_on_call") for frame in running)
    for frame in running:
        tracer = frame.f_trace
        if isinstance(tracer, _Both):
            frame.f_trace = tracer.theirs
        elif is_ours(tracer):
            frame.f_trace = None
            # Python 3.10 copies a traced frame's variables at every line. It writes them back after a tracer.
            if sys.version_info < (3, 11) and not is_in_tracer and _has_private_copy(frame):
                frame.f_locals.clear()


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    """The names that the frame can see, without leaving a copy behind that would keep tensors alive."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED or not (3, 11) <= sys.version_info < (3, 13):
        return ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)
    if not _has_private_copy(frame):
        return {}
    # Written back now, the copy is not written back again when the tracer returns, and so can be emptied.
    # No bytecode runs between the two calls, so no other thread can change a shared variable meanwhile.
    read = partial(getattr, frame, "f_locals")
    write = partial(ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame), ctypes.c_int(0))
    copy, _ = map(methodcaller("__call__"), (read, write))
    variables = dict(copy)
    copy.clear()
    return ChainMap(variables, frame.f_globals, frame.f_builtins)


def refresh_variables(frame: FrameType) -> None:
    """Call it last: Python 3.10 writes its copy back after a tracer, undoing other threads' writes."""
    if sys.version_info < (3, 11):
        frame.f_locals  # noqa: B018


def _has_private_copy(frame: FrameType) -> bool:
    """Whether `f_locals` is a copy that the code itself never looks at."""
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and _READS_LOCALS.isdisjoint(code.co_names)


def frames_from(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back
