"""One session of torch's profiler, with samples of the Python stack beside it."""

import mmap
import tempfile
from pathlib import Path
from time import monotonic_ns
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torchtidy import compat
from torchtidy.capture.clock import Moment, active_device, made_current
from torchtidy.capture.quiet import filtered_stderr
from torchtidy.capture.sampler import Sampler
from torchtidy.model.samples import Samples
from torchtidy.trace.reader import read_trace
from torchtidy.trace.trace import Trace


class KinetoSession:
    def __init__(self) -> None:
        # Profiling a device that is not yet in use would initialise it, perhaps the wrong one, before a fork.
        self.device = active_device()
        kind = getattr(ProfilerActivity, self.device.type.upper(), None) if self.device else None
        activities = {ProfilerActivity.CPU, kind or ProfilerActivity.CPU}
        # With shapes on, the profiler also keeps the addresses of tensors from being used again.
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
        self.sampler = Sampler()
        self._step_starts: dict[str, int] = {}  # on the sampler's clock, by the name in the trace
        self._step: Any = None
        self._number = 0
        self._unfinished: int | None = None
        self._is_running = False
        self._path: Path | None = None

    def start(self) -> None:
        Moment().wait()  # or the first step's kernels would queue behind others that the trace lacks
        with made_current(self.device):
            self._profiler.start()
        self._is_running = True

    def begin_step(self, number: int) -> None:
        self._number = number
        self._step = compat.open_range(f"ProfilerStep#{number}")
        self._step_starts[f"ProfilerStep#{number}"] = self._step_starts["unfinished"] = monotonic_ns()

    def end_step(self, *, is_whole: bool = True) -> None:
        if self._step is not None:
            compat.close_range(self._step)
            self._step = None
            self._unfinished = None if is_whole else self._number

    def stop(self) -> None:
        self.end_step(is_whole=False)
        self.sampler.stop()
        if self._is_running:
            self._is_running = False
            with made_current(self.device):  # which it waits for
                self._profiler.stop()

    def export(self, folder: str) -> Path:
        """Moves the events to a file. In memory they hold weak references to tensors, which forbid a swap."""
        if self._path is None:
            self._path = Path(tempfile.mkdtemp(dir=folder), "trace.json")
            try:
                with filtered_stderr():
                    self._profiler.export_chrome_trace(str(self._path))
            finally:
                self.drop()
            if self._unfinished is not None:
                _rename(self._path, f'"ProfilerStep#{self._unfinished}"', '"unfinished"')
        return self._path

    def drop(self) -> None:
        self._profiler.profiler = None  # the outer object is in a cycle, and would wait for the collector

    def read(self, folder: str) -> Trace:
        return read_trace(self.export(folder))

    def samples(self, trace: Trace) -> Samples | None:
        """On the clock of this session's trace. The step whose start was noted soonest ties the two."""
        shifts = [step.start - self._step_starts[step.name] for step in trace.named(*self._step_starts)]
        return self.sampler.samples(max(shifts)) if shifts else None


def _rename(path: Path, old: str, new: str) -> None:
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
        while (start := text.find(old.encode(), 0)) >= 0:
            text[start : start + len(old)] = new.ljust(len(old)).encode()
