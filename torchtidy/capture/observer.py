"""Torch's ExecutionTraceObserver, kept clear of the two cases in which it crashes the process.

For each op whose arguments it cannot describe (sparse CSR, nested), it pops its stack once too often. So the
stack is kept padded with entries to lose. And for each autograd node it reads the stack of the thread that
made the node, which is empty if that thread has been idle. So it is off during backward.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torchtidy import compat
from torchtidy.capture.quiet import without_native_log
from torchtidy.dataflow.recording_file import MARK, UNREADABLE

_PADDING = 2048


class CannotObserve(Exception):
    """The message is a warning for the report."""


class Observer:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0  # of what has been read
        self._undo = ExitStack()
        self._lock = threading.Lock()
        self._pauses = 0
        self._is_running = False

    def start(self) -> None:
        self._undo.enter_context(without_native_log())
        compat.add_observer(str(self.path))
        if not self.path.exists():
            self._undo.close()
            raise CannotObserve("Another ExecutionTraceObserver was registered, so no dataflow was recorded.")
        self._undo.callback(compat.remove_observer)
        self._file = self._undo.enter_context(self.path.open("rb"))
        self._is_running = True
        compat.enable_observer(True)
        self._pad(_PADDING)

    def stop(self) -> None:
        with self._lock:
            self._is_running = False
            self._undo.close()

    def abandon_in_child(self) -> None:
        """A forked worker must not write to the parent's file."""
        self._lock = threading.Lock()
        self._is_running = False
        compat.enable_observer(False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For all threads, and from any."""
        self._count_pause(1)
        try:
            yield
        finally:
            self._count_pause(-1)

    def catch_up(self) -> bytes:
        """What has been written since the last call. Call it often: it makes up for lost padding."""
        text = self._file.read()
        self.size += len(text)
        if lost := text.count(UNREADABLE):
            self._pad(2 * lost)
        return text

    def _count_pause(self, change: int) -> None:
        with self._lock:
            self._pauses += change
            if self._is_running:
                compat.enable_observer(self._pauses == 0)

    def _pad(self, count: int) -> None:
        """A range that ends while the observer is off stays on its stack, and is never written."""
        ranges = [compat.open_range(MARK) for _ in range(count)]
        with self.paused():
            for opened in reversed(ranges):
                compat.close_range(opened)
