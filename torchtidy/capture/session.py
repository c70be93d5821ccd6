"""One capture from start to end: it hears of each step, and has the schedule act on it."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch

from torchtidy import compat
from torchtidy.capture.clock import Moment
from torchtidy.capture.loops import Block
from torchtidy.capture.rank import current_rank
from torchtidy.capture.schedule import SCHEDULE, Schedule
from torchtidy.capture.signals import pass_on_if_the_users
from torchtidy.capture.steps import Signal, StepDetector
from torchtidy.errors import TorchtidyError, one_line

_running: list["Session"] = []


def check_skip(skip: int) -> int:
    if isinstance(skip, bool) or not isinstance(skip, int) or skip < 0:
        raise TorchtidyError(f"skip must be a number of steps, 0 or more, not {skip!r}")
    return skip


class Session:
    """Nothing here raises into the user's loop: a fault ends the capture and becomes a warning."""

    def __init__(
        self, *, skip: int, block: Block | None = None, on_step: Callable[[], None] | None = None
    ) -> None:
        self.warnings: list[str] = []
        self.detector = StepDetector(
            on_step=self._between_steps, on_fetch=self._on_fetch, on_fault=self._fail, block=block
        )
        self.schedule = Schedule(
            SCHEDULE, skip=skip, detector=self.detector, warn=self._warn, on_fault=self._fail
        )
        self.skip = skip
        self.was_interrupted = False
        self.threads = torch.get_num_threads()
        self.rank = current_rank()
        self.entered = self.left = Moment()
        self._on_step = on_step
        self._thread = threading.get_ident()
        self._is_open = False

    @property
    def steps(self) -> int:
        """How many have ended, by the present signal."""
        return self.schedule.steps

    @property
    def has_enough(self) -> bool:
        return self.schedule.is_done

    def open(self, *, detect_steps: bool = True) -> None:
        self._is_open = True
        self.detector.signal = Signal.NONE if detect_steps else Signal.EXPLICIT
        windows = self.schedule.windows
        if any(other.schedule.is_attached for other in _running):
            windows.may_profile = False
            self._warn("Another profiler of torchtidy's was active, such as `torchtidy run`: see its report.")
        try:
            _running.append(self)
            self.detector.start()
            self.schedule.attach()
            self.schedule.begin_step()
            if windows.current is None or windows.current.recorder is None:
                self.detector.scout()
            self.entered = Moment()
        except Exception as error:
            self._fail(error)

    @compat.hide_from_dynamo
    def step(self) -> None:
        if not self._is_open:
            return
        if threading.get_ident() == self._thread:
            self.detector.step(Signal.EXPLICIT)
        else:
            self._warn("step() was called from another thread than the one that entered profile(): ignored.")

    def close(self, *, interrupted: bool = False) -> None:
        if not self._is_open:
            return
        self._is_open, self.was_interrupted = False, interrupted
        with ExitStack() as cleanup:
            cleanup.callback(_running.remove, self)
            cleanup.callback(self.detector.stop)
            cleanup.callback(self.schedule.detach)  # in case of Ctrl-C
            try:
                if self.schedule.is_attached and self.detector.is_mid_step and not interrupted:
                    self.schedule.end_step()
                if not self.steps:
                    self._note_process()
                self.left = Moment()
                self.schedule.detach()
            except Exception as error:
                self._fail(error)

    def abandon_in_child(self) -> None:
        """A loader's worker inherits our hooks when it is forked, and must run as if it had not."""
        self._is_open = False
        self.detector.stop()
        self.schedule.abandon_in_child()

    def _between_steps(self, is_new_signal: bool) -> None:
        schedule = self.schedule
        try:
            if is_new_signal and self.steps > 0:
                self.detector.start()
                schedule.start_again()
            elif schedule.is_attached:
                schedule.end_step()
            schedule.steps += 1
            if schedule.is_attached:
                self._note_process()
                schedule.begin_step()
                if schedule.is_done and self._on_step is None:
                    self.detector.settle()
        except Exception as error:
            self._fail(error)
        if self._on_step is not None:
            self._on_step()

    def _on_fetch(self) -> None:
        self.schedule.end_if_overdue()

    def _note_process(self) -> None:
        """At each step, since the script may set its threads late, and leave its process group early."""
        self.threads, self.rank = torch.get_num_threads(), current_rank() or self.rank

    def _fail(self, error: Exception) -> None:
        pass_on_if_the_users(error)
        self._warn(f"The capture stopped early, and the run went on: {one_line(error)}")
        self.schedule.windows.may_profile = False
        with suppress(Exception):
            self.schedule.detach()

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def _abandon_in_child() -> None:
    while _running:
        _running.pop().abandon_in_child()


def _count_pause(change: int) -> None:
    """Other libraries' handlers run in a child before ours, and must not write to the parent's recording."""
    for session in _running:
        session.schedule.windows.count_pause(change)


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _count_pause(1),
        after_in_parent=lambda: _count_pause(-1),
        after_in_child=_abandon_in_child,
    )
