"""Which steps are timed, which are profiled and which are recorded."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from time import monotonic
from typing import Any

import torch

from torchtidy import compat
from torchtidy.capture.clock import Moment
from torchtidy.capture.observer import Observer
from torchtidy.capture.patches import wrapped
from torchtidy.capture.probes.gather import Probes
from torchtidy.capture.recorder import TOO_MANY_OPS, Recorder
from torchtidy.capture.steps import StepDetector
from torchtidy.capture.windows import Windows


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


class Schedule:
    """Carries out `actions`, one for each step after the first `skip`, and holds what they captured."""

    def __init__(
        self,
        actions: Sequence[Action],
        *,
        skip: int,
        detector: StepDetector,
        warn: Callable[[str], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.timed: list[tuple[Moment, Moment]] = []
        self.probes = Probes()
        self.windows = Windows(
            make_recorder=self._make_recorder, before_stopping=detector.end_open_ranges, warn=warn
        )
        self.steps = 0  # that have ended
        self.is_attached = False
        self._actions = actions
        self._skip = skip
        self._detector = detector
        self._on_fault = on_fault
        self._began: Moment | None = None  # of this step, unless it can no longer be timed
        self._began_s = self._longest_s = 0.0
        self._thread = threading.get_ident()
        self._hooks = ExitStack()

    @property
    def is_done(self) -> bool:
        return self.steps - self._skip >= len(self._actions)

    def attach(self) -> None:
        self.is_attached = True
        self._start_probes()
        self._hooks.callback(lambda: self.probes.stop())
        self._hooks.enter_context(self.windows.attached(self._stand_back))
        self._hooks.enter_context(wrapped(*compat.TENSOR_SWAP, self._before_swap))

    def detach(self) -> None:
        if self.is_attached:
            self.is_attached = False
            self._hooks.close()

    def start_again(self) -> None:
        """The steps so far were not real ones."""
        self.windows.supersede()
        self.timed.clear()
        if not self.is_attached:
            self.attach()
            self.probes.step()
        elif self.steps > 1:
            self.probes.stop()
            self._start_probes()
            self.probes.step()
        self.steps = 0

    def begin_step(self) -> None:
        if self.is_done:
            self.detach()
            return
        position = self.steps - self._skip
        action = self._actions[position] if position >= 0 else Action.TIME
        window = self.windows.current
        if action is Action.PROFILE and window is not None and window.recorder is None:
            window.kineto.begin_step(self.steps)
        else:
            self.windows.end()
            if window is not None and window.recorder is not None and not window.is_entry:
                self.probes.look()
            if action is not Action.TIME:
                self.windows.begin(self.steps, record=action is Action.RECORD)
        self._began, self._began_s = Moment(), monotonic()

    def end_step(self) -> None:
        now = Moment()
        is_timed = self.windows.current is None and self._began is not None and self.steps > self._skip
        if is_timed and self._began is not None:
            self.timed.append((self._began, now))
            self._longest_s = max(self._longest_s, monotonic() - self._began_s)
        self.windows.end_step()
        self.probes.step(timed=is_timed)
        if self.steps < self._skip:
            self.probes.forget()

    def end_if_overdue(self) -> None:
        window = self.windows.current
        if window is None or window.recorder is not None or not self.timed:
            return
        if monotonic() - self._began_s > max(OVERDUE_S, OVERDUE_FACTOR * self._longest_s):
            self._began = None
            self.windows.end()

    def abandon_in_child(self) -> None:
        self.is_attached = False
        self.windows.abandon_in_child()

    def _start_probes(self) -> None:
        self.probes = Probes()
        self.probes.start()

    def _make_recorder(self, observer: Observer) -> Recorder:
        return Recorder(
            observer, on_outermost_module=self._detector.on_outermost_module, on_cut_off=self._cut_off
        )

    def _cut_off(self, reason: str) -> None:
        window = self.windows.current
        if window is None:
            return
        window.cut_off = reason if window.recorder is not None else None
        self._began = None
        try:
            self.windows.end()
            if window.is_entry:
                self._detector.scout()
            elif reason == TOO_MANY_OPS:  # the profiler alone could not be stopped in mid-step
                self.windows.may_profile = False
        except Exception as error:
            self._on_fault(error)

    def _before_swap(self, swap: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        """`Module.to` swaps subclass parameters, and torch refuses to swap what a profiler has seen."""
        if threading.get_ident() == self._thread:
            self._cut_off("it swaps tensors, which torch refuses under a profiler")
            try:
                self.windows.export()
            except Exception as error:
                self._on_fault(error)
        return swap(*tensors)

    def _stand_back(self) -> None:
        self._began = None
        try:
            self.windows.stand_back()
        except Exception as error:
            self._on_fault(error)
