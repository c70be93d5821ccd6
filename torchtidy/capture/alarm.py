"""A timer signal for one thread, which shares nothing with `signal.alarm` or `signal.setitimer`."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

_CLOCK_MONOTONIC = 1
_SIGEV_THREAD_ID = 4
_TIMER_ABSTIME = 1


class _Event(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 12),
    )


class Alarm:
    """A POSIX timer that sends SIGURG. Neither fork nor exec passes it on, and a stray one is ignored."""

    def __init__(self, handler: Callable[[int, FrameType | None], None]) -> None:
        self._handler = handler
        self._timer: ctypes.c_void_p | None = None
        self._setting = (ctypes.c_long * 4)()  # the interval, which stays 0, and the time

    def open(self) -> None:
        """Does nothing where the signal cannot be had without the program's noticing."""
        if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGURG) is not signal.SIG_DFL or _has_wakeup_file():
            return
        # PyDLL keeps the GIL, so that setting the timer never hands over to another thread.
        self._library = ctypes.PyDLL(None)
        event = _Event(None, signal.SIGURG, _SIGEV_THREAD_ID, threading.get_native_id())
        timer = ctypes.c_void_p()
        create = getattr(self._library, "timer_create", None)
        if create is None or create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
            return
        self._timer = timer
        signal.signal(signal.SIGURG, self._handler)
        signal.siginterrupt(signal.SIGURG, False)

    def set(self, time_ns: int) -> None:
        """To ring once, at this reading of `time.monotonic_ns`."""
        if self._timer is not None:
            self._setting[2], self._setting[3] = divmod(time_ns, 10**9)
            self._library.timer_settime(self._timer, _TIMER_ABSTIME, self._setting, None)

    def close(self, *, in_child: bool = False) -> None:
        timer, self._timer = self._timer, None
        if timer is None:
            return
        if not in_child:
            self._library.timer_delete(timer)
        is_ours = signal.getsignal(signal.SIGURG) == self._handler
        if is_ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGURG, signal.SIG_DFL)


def _has_wakeup_file() -> bool:
    """An event loop that listens for signals would be sent a byte for each of ours."""
    file = signal.set_wakeup_fd(-1)
    if file != -1:
        signal.set_wakeup_fd(file, warn_on_full_buffer=False)
    return file != -1
