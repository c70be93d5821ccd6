"""Runs the schedule: which steps are timed, which are profiled and which are recorded."""

import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from torchtidy import compat
from torchtidy.capture.clock import Moment
from torchtidy.capture.foreign import is_collecting
from torchtidy.capture.heap import instances_of
from torchtidy.capture.kineto import KinetoSession
from torchtidy.capture.loops import Block
from torchtidy.capture.observer import CannotObserve
from torchtidy.capture.patches import wrapped
from torchtidy.capture.probes import Probes
from torchtidy.capture.quiet import filtered_stderr
from torchtidy.capture.rank import current_rank
from torchtidy.capture.recorder import TOO_LONG, Recorder
from torchtidy.capture.steps import Signal, StepDetector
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

_OTHER_PROFILER = (
    "Another profiler (torch.profiler or torch.autograd.profiler) was active. Only one can run at a time, so "
    "torchtidy stood back: remove it, or pass it to torchtidy.analyze()."
)

_running: list["Session"] = []


@dataclass(eq=False)
class Take:
    """One stretch of the run under the profiler."""

    kineto: KinetoSession
    recorder: Recorder | None
    is_entry: bool  # it began with the block, so it holds the warm-up
    is_superseded: bool = False  # its steps were marked by a weaker signal than the last
    steps: int = 0  # whole ones
    cut_off: str | None = None  # why


def check_skip(skip: int) -> int:
    if isinstance(skip, bool) or not isinstance(skip, int) or skip < 0:
        raise TorchtidyError(f"skip must be a number of steps, 0 or more, not {skip!r}")
    return skip


class Session:
    """Nothing here raises into the user's loop: a fault ends the capture and becomes a warning."""

    def __init__(self, *, skip: int, block: Block | None = None, on_step: Callable[[], None] | None = None) -> None:
        self.takes: list[Take] = []
        self.timed: list[tuple[Moment, Moment]] = []
        self.warnings: list[str] = []
        self.probes = Probes()
        self.detector = StepDetector(self._between_steps, self._fail, block)
        self.folder = ""
        self.steps = 0  # that have ended, by the present signal
        self.skip = skip
        self.threads = torch.get_num_threads()
        self.rank = current_rank()
        self.entered = self.left = Moment()
        self._began: Moment | None = None  # of this step, unless something has spoilt its time
        self._on_step = on_step
        self._thread = threading.get_ident()
        self._take: Take | None = None
        self._hooks = ExitStack()
        self._is_open = False
        self._is_scheduling = False
        self._may_profile = self._may_record = True
        self._is_starting_profiler = False

    @property
    def has_enough(self) -> bool:
        return self.steps - self.skip >= len(SCHEDULE)

    def open(self, *, detect_steps: bool = True) -> None:
        self._is_open = True
        self.detector.signal = Signal.NONE if detect_steps else Signal.EXPLICIT
        try:
            _running.append(self)
            self.folder = tempfile.mkdtemp(prefix="torchtidy-")
            weakref.finalize(self, _remove_folder, self.folder, os.getpid())
            self.detector.start()
            self._resume()
            if self.skip == 0:
                self._begin(Action.RECORD)
            if self._take is None:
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
        self._is_open = False
        with ExitStack() as cleanup:
            cleanup.callback(_running.remove, self)
            cleanup.callback(self.detector.stop)
            try:
                if self._is_scheduling and self.detector.is_mid_step and not interrupted:
                    self._end_step()
                self.left = Moment()
                self._detach()
            except Exception as error:
                self._warn_of(error)

    def discard_takes(self) -> None:
        self.takes.clear()
        _remove_folder(self.folder, os.getpid())

    def abandon_in_child(self) -> None:
        """A loader's worker inherits our hooks when it is forked, and must run as if it had not."""
        self._is_open = self._is_scheduling = False
        self.detector.stop()
        if self._take is not None:
            compat.observe_this_thread(False)
            if self._take.recorder is not None:
                self._take.recorder.abandon_in_child()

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
        """A better signal came. What the weaker one captured is kept only until there is something new."""
        self._end_take()
        for take in self.takes:
            take.is_superseded = not take.is_entry
        self.timed.clear()
        if self.steps > 1:
            self._detach()
            self._resume()
            self.probes.step()
        self.steps = 0

    def _end_step(self) -> None:
        now = Moment()
        is_timed = self._take is None and self._began is not None and self.steps > self.skip
        if is_timed and self._began is not None:
            self.timed.append((self._began, now))
        if self._take is not None:
            self._take.kineto.end_step()
            self._take.steps += 1
        self.probes.step(timed=is_timed)

    def _begin_step(self) -> None:
        position = self.steps - self.skip
        if self.has_enough:
            self._detach()
            if self.detector.signal >= Signal.OPTIMIZER and self._on_step is None:
                self.detector.stop()
            return
        action = SCHEDULE[position] if position >= 0 else Action.TIME
        if action is Action.PROFILE and self._take is not None and self._take.recorder is None:
            self._take.kineto.begin_step(self.steps)
        else:
            self._end_take()
            self._begin(action)
        self._began = Moment()

    def _begin(self, action: Action) -> None:
        if action is Action.TIME or not self._may_profile:
            return
        found = instances_of(torch.Tensor, torch.profiler.profile) if action is Action.RECORD else []
        profilers = [each for each in found if issubclass(type(each), torch.profiler.profile)]
        if compat.is_profiler_enabled() or any(map(is_collecting, profilers)):
            self._stand_back()
            return
        take = self._take = Take(KinetoSession(), None, is_entry=self.steps == 0)
        with filtered_stderr():
            if action is Action.RECORD and self._may_record:
                self._prepare_recorder(take, [each for each in found if issubclass(type(each), torch.Tensor)])
            self._is_starting_profiler = True
            take.kineto.start()
            self._is_starting_profiler = False
        take.kineto.begin_step(self.steps)
        if take.recorder is not None:
            take.recorder.start()

    def _prepare_recorder(self, take: Take, tensors: list[torch.Tensor]) -> None:
        take.recorder = Recorder(
            self.folder,
            watched=self.probes.watched,
            on_outermost_module=self.detector.on_outermost_module,
            on_cut_off=self._cut_off,
        )
        try:
            take.recorder.prepare(tensors)
        except CannotObserve as refusal:
            take.recorder.stop()
            take.recorder, self._may_record = None, False
            self._warn(str(refusal))

    def _end_take(self) -> None:
        take, self._take = self._take, None
        if take is None:
            return
        with filtered_stderr(), ExitStack() as stopping:
            stopping.callback(take.kineto.stop)
            stopping.callback(self.detector.end_open_ranges)
            if take.recorder is not None:
                stopping.callback(take.recorder.stop)
        self.threads, self.rank = torch.get_num_threads(), current_rank() or self.rank
        if take.steps and not take.is_entry:
            self.takes = [kept for kept in self.takes if not (kept.is_superseded or kept.is_entry)]
        if take.steps or take.is_entry or take.cut_off:
            self.takes.append(take)
        if take.steps and take.recorder is not None and not take.is_entry:
            self.probes.look()

    def _cut_off(self, reason: str) -> None:
        take = self._take
        if take is None:
            return
        take.cut_off = reason
        self._began = None
        try:
            self._end_take()
            if take.is_entry:
                self.detector.scout()
            elif reason == TOO_LONG:  # the profiler alone could not be stopped in mid-step
                self._may_profile = False
        except Exception as error:
            self._fail(error)

    def _before_other_profiler(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_starting_profiler:
            try:
                self._stand_back()
            except Exception as error:
                self._fail(error)
        return start(*args, **kwargs)

    def _stand_back(self) -> None:
        self._warn(_OTHER_PROFILER)
        self._may_profile = False
        self._began = None
        self._end_take()

    def _resume(self) -> None:
        if not self._is_scheduling:
            self._is_scheduling = True
            self.probes = Probes()
            self.probes.start()
            for owner, name in compat.profiler_start_methods():
                self._hooks.enter_context(wrapped(owner, name, self._before_other_profiler))

    def _detach(self) -> None:
        if self._is_scheduling:
            self._is_scheduling = False
            with self._hooks:
                self._hooks.callback(self.probes.stop)
                self._end_take()

    def _fail(self, error: Exception) -> None:
        self._warn_of(error)
        self._may_profile = False
        with suppress(Exception):
            self._detach()

    def _warn_of(self, error: Exception) -> None:
        self._warn(f"The capture stopped early, and the run went on: {one_line(error)}")

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _abandon_in_child() -> None:
    while _running:
        _running.pop().abandon_in_child()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_abandon_in_child)
