"""Runs the schedule: which steps are timed, which are profiled and which are recorded."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum, auto
from time import monotonic
from typing import Any

import torch

from torchtidy import compat
from torchtidy.capture.clock import Moment
from torchtidy.capture.loops import Block
from torchtidy.capture.observer import Observer
from torchtidy.capture.patches import wrapped
from torchtidy.capture.probes.gather import Probes
from torchtidy.capture.rank import current_rank
from torchtidy.capture.recorder import TOO_MANY_OPS, Recorder
from torchtidy.capture.signals import pass_on_if_the_users
from torchtidy.capture.steps import Signal, StepDetector
from torchtidy.capture.takes import Takes
from torchtidy.errors import TorchtidyError, one_line


class Action(Enum):
    TIME = auto()
    PROFILE = auto()
    RECORD = auto()


# Wherever a short loop ends, it has given all that it could, and later steps supersede the first two.
# The last two recordings are seven steps apart, so that work done every few steps is in at most one.
SCHEDULE = (
    *(Action.RECORD, Action.RECORD, Action.TIME),
    *(Action.PROFILE, Action.PROFILE, Action.PROFILE),
    *(Action.TIME, Action.TIME, Action.RECORD, Action.TIME, Action.TIME),
)

# A profiled step that takes this long, and this many times a timed one, holds more, such as an evaluation.
OVERDUE_S = 5.0
OVERDUE_FACTOR = 20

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
        self.timed: list[tuple[Moment, Moment]] = []
        self.warnings: list[str] = []
        self.probes = Probes()
        self.detector = StepDetector(
            on_step=self._between_steps, on_fetch=self._end_if_overdue, on_fault=self._fail, block=block
        )
        self.takes = Takes(
            make_recorder=self._make_recorder, before_stopping=self.detector.end_open_ranges, warn=self._warn
        )
        self.steps = 0  # that have ended, by the present signal
        self.skip = skip
        self.was_interrupted = False
        self.threads = torch.get_num_threads()
        self.rank = current_rank()
        self.entered = self.left = Moment()
        self._began: Moment | None = None  # of this step, unless something has spoilt its time
        self._began_s = self._longest_s = 0.0
        self._on_step = on_step
        self._thread = threading.get_ident()
        self._hooks = ExitStack()
        self._is_open = False
        self._is_scheduling = False

    @property
    def has_enough(self) -> bool:
        return self.steps - self.skip >= len(SCHEDULE)

    def open(self, *, detect_steps: bool = True) -> None:
        self._is_open = True
        self.detector.signal = Signal.NONE if detect_steps else Signal.EXPLICIT
        if any(other._is_scheduling for other in _running):
            self.takes.may_profile = False
            self._warn("Another profiler of torchtidy's was active, such as `torchtidy run`: see its report.")
        try:
            _running.append(self)
            self._attach()
            if self.skip == 0:
                self.takes.begin(0, record=True)
            if self.takes.current is None or self.takes.current.recorder is None:
                self.detector.scout()
            self.entered = self._began = Moment()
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
            cleanup.callback(self._detach)  # in case of Ctrl-C
            try:
                if self._is_scheduling and self.detector.is_mid_step and not interrupted:
                    self._end_step()
                if self._is_scheduling and not self.steps:
                    self.threads, self.rank = torch.get_num_threads(), current_rank() or self.rank
                self.left = Moment()
                self._detach()
            except Exception as error:
                self._fail(error)

    def abandon_in_child(self) -> None:
        """A loader's worker inherits our hooks when it is forked, and must run as if it had not."""
        self._is_open = self._is_scheduling = False
        self.detector.stop()
        self.takes.abandon_in_child()

    def _between_steps(self, is_new_signal: bool) -> None:
        try:
            if is_new_signal and self.steps > 0:
                self._start_again()
            elif self._is_scheduling:
                self._end_step()
            self.steps += 1
            if self._is_scheduling:
                self._begin_step()
        except Exception as error:
            self._fail(error)
        if self._on_step is not None:
            self._on_step()

    def _start_again(self) -> None:
        """A better signal came, so the steps so far were not real ones."""
        self.takes.supersede()
        self.timed.clear()
        if not self._is_scheduling:
            self._attach()
            self.probes.step()
        elif self.steps > 1:
            self.probes.stop()
            self._start_probes()
            self.probes.step()
        self.steps = 0

    def _end_step(self) -> None:
        now = Moment()
        # Asked at each step, since the script may set its threads late, and leave its process group early.
        self.threads, self.rank = torch.get_num_threads(), current_rank() or self.rank
        is_timed = self.takes.current is None and self._began is not None and self.steps > self.skip
        if is_timed and self._began is not None:
            self.timed.append((self._began, now))
            self._longest_s = max(self._longest_s, monotonic() - self._began_s)
        self.takes.end_step()
        self.probes.step(timed=is_timed)
        if self.steps < self.skip:
            self.probes.forget()

    def _begin_step(self) -> None:
        if self.has_enough:
            self._detach()
            if self._on_step is None:
                self.detector.settle()
            return
        position = self.steps - self.skip
        action = SCHEDULE[position] if position >= 0 else Action.TIME
        take = self.takes.current
        if action is Action.PROFILE and take is not None and take.recorder is None:
            take.kineto.begin_step(self.steps)
        else:
            self.takes.end()
            if take is not None and take.recorder is not None and not take.is_entry:
                self.probes.look()
            if action is not Action.TIME:
                self.takes.begin(self.steps, record=action is Action.RECORD)
        self._began, self._began_s = Moment(), monotonic()

    def _make_recorder(self, observer: Observer) -> Recorder:
        return Recorder(
            observer,
            on_outermost_module=self.detector.on_outermost_module,
            on_cut_off=self._cut_off,
        )

    def _cut_off(self, reason: str) -> None:
        take = self.takes.current
        if take is None:
            return
        take.cut_off = reason if take.recorder is not None else None
        self._began = None
        try:
            self.takes.end()
            if take.is_entry:
                self.detector.scout()
            elif reason == TOO_MANY_OPS:  # the profiler alone could not be stopped in mid-step
                self.takes.may_profile = False
        except Exception as error:
            self._fail(error)

    def _end_if_overdue(self) -> None:
        take = self.takes.current
        if take is None or take.recorder is not None or not self.timed:
            return
        if monotonic() - self._began_s > max(OVERDUE_S, OVERDUE_FACTOR * self._longest_s):
            self._began = None
            self.takes.end()

    def _before_swap(self, swap: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        """`Module.to` swaps subclass parameters, and torch refuses to swap what a profiler has seen."""
        if threading.get_ident() == self._thread:
            self._cut_off("it swaps tensors, which torch refuses under a profiler")
            try:
                self.takes.export()
            except Exception as error:
                self._fail(error)
        return swap(*tensors)

    def _stand_back(self) -> None:
        self._began = None
        try:
            self.takes.stand_back()
        except Exception as error:
            self._fail(error)

    def _attach(self) -> None:
        self._is_scheduling = True
        self.detector.start()
        self._start_probes()
        self._hooks.callback(lambda: self.probes.stop())
        self._hooks.enter_context(self.takes.attached(self._stand_back))
        self._hooks.enter_context(wrapped(*compat.TENSOR_SWAP, self._before_swap))

    def _start_probes(self) -> None:
        self.probes = Probes()
        self.probes.start()

    def _detach(self) -> None:
        if self._is_scheduling:
            self._is_scheduling = False
            self._hooks.close()

    def _fail(self, error: Exception) -> None:
        pass_on_if_the_users(error)
        self._warn(f"The capture stopped early, and the run went on: {one_line(error)}")
        self.takes.may_profile = False
        with suppress(Exception):
            self._detach()

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def _abandon_in_child() -> None:
    while _running:
        _running.pop().abandon_in_child()


def _count_pause(change: int) -> None:
    """Other libraries' handlers run in a child before ours, and must not write to the parent's recording."""
    for session in _running:
        session.takes.count_pause(change)


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _count_pause(1),
        after_in_parent=lambda: _count_pause(-1),
        after_in_child=_abandon_in_child,
    )
